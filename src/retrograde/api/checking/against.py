"""Compares a gradient with the user's own backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from retrograde.api.checking.differences import Differences
from retrograde.api.checking.probe import Numbers, Probe, typical
from retrograde.dispatch.adjoints import new_gradient, pick, put
from retrograde.dispatch.arguments import mismatch
from retrograde.dispatch.floats import Doubles, Floats, Indices, to_doubles
from retrograde.errors import ArgumentError, Error
from retrograde.runtime.arrays.views import SCALARS, Array, view
from retrograde.runtime.device import get_device
from retrograde.suggestions import suggestion

Backward = Callable[[dict[str, Any]], Mapping[str, Any]]


class _Disagreement(NamedTuple):
    excess: float  # over what is allowed, as a factor
    floats: Floats
    at: int
    theirs: float
    elements: int


def compare(probe: Probe, seeds: Numbers, ours: Numbers, backward: Backward, random: np.random.Generator) -> list[str]:
    """Raises at the worst element. Gives the inputs for which `backward` has no gradient."""
    given = backward(_as_arrays(probe, seeds))
    names = list(dict.fromkeys(probe.slots[floats].parameter for floats in ours))
    if not isinstance(given, Mapping):
        raise mismatch("against", f"a function that gives a dict of the gradients of {', '.join(names)}", given)
    for name in given:
        if name not in probe.parameters:
            known = f"({', '.join(names)}){suggestion(str(name), names)}"
            raise ArgumentError(f"against gave a gradient for {name!r}, which is not a named input {known}")
    errors, missing, found, compared = probe.rounding_errors(seeds, ours), [], [], False
    for floats, claimed in ours.items():
        slot = probe.slots[floats]
        if (value := pick(slot, given.get(slot.parameter), "the gradient of", optional=True)) is None:
            if claimed.any() or floats not in probe.outputs:
                missing.append(slot.path)
            continue
        theirs, compared = _numbers(probe, floats, value), True
        allowed = probe.tolerance * (np.abs(claimed) + (typical(claimed) or typical(theirs))) + errors[floats]
        if not claimed.any():  # their rounding errors, if the truth is zero
            allowed = np.maximum(allowed, probe.tolerance * max(map(typical, ours.values())))
        excess = np.where(theirs == claimed, 0, np.nan_to_num(np.abs(theirs - claimed) / allowed, nan=np.inf))
        if (excess > 1).any():
            at = int(excess.argmax())
            found.append(_Disagreement(excess[at], floats, at, theirs[at], int((excess > 1).sum())))
    if not compared:
        raise Error(f"rg.check compared nothing: against gave no gradient for {', '.join(names)}")
    if not found:
        return list(dict.fromkeys(missing))
    _, floats, at, their_slope, _ = max(found, key=lambda each: each.excess)
    slope, own = Differences(probe, seeds, ours, random).slope(floats, at), ours[floats][at]
    if slope is None:
        verdict = "The kernel has a kink there, so both may be right"
    else:
        nearer = "against's" if abs(their_slope - slope) < abs(own - slope) else "retrograde's"
        verdict = f"Finite differences give {slope:.7g}, which is nearer to {nearer}"
    counts = ", ".join(
        f"{one.elements:,} of {len(ours[one.floats]):,} in {probe.slots[one.floats].path}" for one in found
    )
    raise Error(
        f"the gradients of {probe.function.signature.name} differ most at {probe.label(floats, at)} = "
        f"{probe.values[floats][at]:.9g}: with random seeds retrograde gives {own:.7g}, and against gives "
        f"{their_slope:.7g}. {verdict}. Elements that differ: {counts}"
    )


def _as_arrays(probe: Probe, seeds: Numbers) -> dict[str, Any]:
    """As `pullback` takes them, in the caller's library."""
    arrays: dict[str, Any] = {}
    for slot in dict.fromkeys(probe.slots[floats] for floats in seeds):
        array = new_gradient(slot, probe.call)
        assert array is not None
        probe.home(slot.position).write(
            array.address, probe.filled(seeds, slot.position, bytes(array.nbytes)), probe.stream
        )
        put(arrays, slot, array.object)
    return arrays


def _places(array: Array) -> Indices:
    """Of its elements in C order, in items from its lowest address."""
    places = np.zeros((), np.intp)
    for extent, stride in zip(array.shape, array.strides, strict=True):
        places = np.add.outer(places, np.arange(extent) * stride)
    return places.ravel() - int(places.min(initial=0))


def _numbers(probe: Probe, floats: Floats, value: Any) -> Doubles:
    """The user's gradient for these floats. It may have any layout and any type of float."""
    slot, primal, array = probe.slots[floats], probe.call.arrays[floats.position], view(value)
    needed = probe.size(floats) // floats.type.size if slot.is_array else slot.length
    if array is None:
        listed = np.asarray(list(value.values()) if isinstance(value, Mapping) else value).ravel()
        if listed.dtype.kind not in "fiuc":
            raise mismatch(f"against's gradient of '{slot.path}'", "an array or a number", value)
        numbers = listed.astype(complex).view(float) if listed.dtype.kind == "c" else listed.astype(float)
    else:
        low, high = array.extent()
        data = get_device(array.device).read(low, high - low, array.stream()) if array.nbytes else b""
        type = SCALARS.get(f"float{4 * array.itemsize}" if array.dtype.startswith("complex") else array.dtype)
        items = np.frombuffer(data, f"V{array.itemsize}")[_places(array)]
        numbers = to_doubles(items.tobytes(), type if type and type.is_float else floats.type)
    if len(numbers) != needed:
        raise mismatch(f"against's gradient of '{slot.path}'", f"{needed:,} numbers", value)
    if not slot.is_array:
        return numbers[[floats.position - slot.position]]
    if primal and not primal.contiguous:
        numbers = numbers.reshape(len(_places(primal)), -1)[np.argsort(_places(primal))].ravel()
    return numbers[probe.indices[floats]]
