"""`rg.check`: a gradient against central differences of its kernel, promoted to double."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retrograde.api.gradient import Gradient
from retrograde.dispatch.adjoints import Slot
from retrograde.dispatch.arguments import Arguments, mismatch
from retrograde.dispatch.instances import Instance
from retrograde.dispatch.launching import launch_shape
from retrograde.errors import Error
from retrograde.ir.types import BF16, F32, F64, Scalar, sole_scalar
from retrograde.plan.plan import LaunchShape, Plan
from retrograde.runtime.device import get_device
from retrograde.runtime.executor import Executable

Doubles = NDArray[np.float64]

_STEP = 2.0**-20
_TOLERANCES = {2: 2e-2, 4: 2e-4, 8: 1e-5}  # by the size of the narrowest float; relative to an element and its array
_GROUPS = 256  # elements are tried in this many groups, and a group that fails is halved
_MOST_PROBES = 2048  # for one array: groups with a kink are halved only until then


def check(gradient: object, grid: Any, block: Any, /, *args: Any, shared_mem: int = 0) -> None:
    """Raise `rg.Error` if the gradient at these arguments differs from finite differences. Changes nothing.

    An element at a kink, where the two one-sided differences disagree, is skipped.
    """
    if not isinstance(gradient, Gradient):
        raise mismatch("rg.check", "what rg.gradient gives", gradient)
    gradient._require(True, "rg.check")
    shape, instance = launch_shape(grid, block, shared_mem), gradient._resolve(args)
    call = instance.function.bind(args)
    if 0 not in shape[0]:
        with ExitStack() as stack, np.errstate(all="ignore"):
            _Checker(instance, shape, call, stack).run()


def _doubles(data: bytes, type: Scalar) -> Doubles:
    data = data[: len(data) - len(data) % type.size]
    if type is BF16:
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return np.frombuffer(data, type.dtype).astype(np.float64)


def _bytes(values: Doubles, type: Scalar) -> bytes:
    if type is BF16:
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return values.astype(type.dtype).tobytes()


def _compile(entry: Any) -> tuple[Plan, list[tuple[int, Scalar]]]:
    from retrograde.compiler.driver import compile_in_double

    return compile_in_double(entry)


class _Checker:
    def __init__(self, instance: Instance, shape: LaunchShape, call: Arguments, stack: ExitStack) -> None:
        self.instance, self.shape, self.call, self.stack = instance, shape, call, stack
        self.device, self.stream = get_device(call.device), call.stream
        instance.function.place_variables(call)
        plan, twins = instance.function.cached(("in double",), _compile)
        self.random = np.random.default_rng(0)

        # The kernel runs on copies: of each array that it writes, and in double of each array of floats.
        self.values, self.sizes = list(call.values), list(call.sizes)
        self.initial: dict[int, bytes] = {}
        for position in instance.usage.written:
            self.values[position] = self.upload(self.download(call.values[position], call.sizes[position]), keep=True)
        self.floats: dict[tuple[int, Scalar], tuple[int, Doubles]] = {}
        for position, type in twins:
            values = _doubles(self.download(call.values[position], call.sizes[position]), type)
            self.floats[position, type] = self.upload(values.tobytes(), keep=position in instance.usage.written), values
            self.values.append(self.floats[position, type][0])
            self.sizes.append(values.nbytes)
        self.in_double = Executable(plan, call.device).specialised(shape, self.values, self.sizes)
        self.tolerance = max(_TOLERANCES[type.size] for type in (F64, *(type for _, type in twins)))
        self.seeds: dict[tuple[int, Scalar], Doubles] = {}

    def download(self, address: float, size: int) -> bytes:
        return self.device.read(int(address), size, self.stream) if size else b""

    def upload(self, data: bytes, keep: bool = False) -> int:
        if not data:
            return 0
        address, free = self.device.allocate(len(data), self.stream)
        self.stack.callback(free, address)
        self.device.write(address, data, self.stream)
        self.initial |= {address: data} if keep else {}
        return address

    def elements(self, slot: Slot) -> Iterator[tuple[Scalar, NDArray[np.intp]]]:
        """The indices of an array's floats of each type."""
        for position, type in self.floats:
            if position == slot.position:
                indices = np.arange(len(self.floats[position, type][1]))
                stride, offsets = slot.layout(type)
                yield type, indices[np.isin(indices * type.size % stride, offsets)]

    def draw_seed(self, slot: Slot, adjoint: bytearray) -> None:
        for type, indices in self.elements(slot):
            seed = self.seeds[slot.position, type] = np.zeros(len(self.floats[slot.position, type][1]))
            seed[indices] = _doubles(_bytes(self.random.standard_normal(len(indices)), type), type)
            units = np.frombuffer(adjoint, f"u{type.size}", len(seed))
            units[indices] = np.frombuffer(_bytes(seed, type), units.dtype)[indices]

    def run(self) -> None:
        call, slots = self.call, [s for s in self.instance.slots if not s.is_array or self.call.values[s.position]]
        places, adjoints = {}, {}
        for slot in slots:
            scalar = sole_scalar(slot.type)
            for position in slot.positions:
                data = bytearray(call.sizes[position] if slot.is_array or not scalar else scalar.size)
                if position in self.instance.usage.written:
                    self.draw_seed(slot, data)
                places[position] = len(call.values)
                adjoints[position] = self.upload(bytes(data)), len(data)
                call.add(*adjoints[position])
        self.instance.run(self.shape, call, places)

        self.centre = self.outputs()
        for slot in slots:
            if not slot.is_array:
                self.check_scalars(slot, adjoints)
            elif slot.position in self.instance.usage.loaded:
                for type, indices in self.elements(slot):
                    self.check_array(slot, type, indices, _doubles(self.download(*adjoints[slot.position]), type))

    def outputs(self, changed: tuple[int, Doubles] | None = None) -> Doubles:
        """Each output element times its seed."""
        for address, data in self.initial.items():
            self.device.write(address, data, self.stream)
        if changed:
            self.device.write(changed[0], changed[1].tobytes(), self.stream)
        self.in_double.run(self.values, self.stream, self.call.like)
        found = [
            np.where(seed != 0, seed * _doubles(self.download(self.floats[key][0], seed.nbytes), F64), 0)
            for key, seed in self.seeds.items()
        ]
        return np.concatenate([np.zeros(0), *found])

    def compare(self, above: Doubles, below: Doubles, claimed: float, allowed: float) -> tuple[bool, float] | None:
        """Whether the claimed change is right, and the true one. None at a kink."""
        finite = np.isfinite(self.centre)
        up, down = float((above - self.centre)[finite].sum()), float((self.centre - below)[finite].sum())
        moved = finite & ((above != self.centre) | (below != self.centre))
        noise = 64 * np.finfo(float).eps * np.linalg.norm(self.centre[moved if moved.any() else finite])
        allowed += self.tolerance * abs(up + down) / 2 + noise
        if not abs(up - down) <= 2 * allowed:
            return None
        return bool(abs(claimed - (up + down) / 2) <= allowed + abs(up - down)), (up + down) / 2

    def check_scalars(self, slot: Slot, adjoints: dict[int, tuple[int, int]]) -> None:
        type = sole_scalar(slot.type) or F32
        for position in slot.positions:
            value, claimed = self.values[position], float(_doubles(self.download(*adjoints[position]), type)[0])
            step, sides = _STEP * (abs(value) or 1), []
            for moved in (value + step, value - step):
                self.values[position] = moved
                sides.append(self.outputs())
            self.values[position] = value
            terms = np.linalg.norm(np.nan_to_num(sides[0] - sides[1], posinf=0, neginf=0)) / 2
            verdict = self.compare(sides[0], sides[1], claimed * step, self.tolerance * float(terms))
            if verdict and not verdict[0]:
                index = f"[{position - slot.position}]" if slot.length > 1 else ""
                raise self.failure(f"{slot.path}{index}", value, claimed, verdict[1] / step)

    def check_array(self, slot: Slot, type: Scalar, indices: NDArray[np.intp], claimed: Doubles) -> None:
        address, values = self.floats[slot.position, type]
        typical = _typical(values[indices]) or 1
        steps = _STEP * np.where(values == 0, typical, np.maximum(np.abs(values), 1e-3 * typical))
        indices = indices[np.argsort(steps[indices], kind="stable")]  # in a group, a long step would hide a short one
        steps *= self.random.choice([-1.0, 1.0], len(steps))
        sizes = np.abs(np.nan_to_num(claimed, posinf=0, neginf=0)) + _typical(claimed[indices])
        indices = indices[np.isfinite(values[indices])]
        waiting, probes = [group for group in np.array_split(indices, _GROUPS) if len(group)][::-1], 0
        while waiting:
            group, probes, shift = waiting.pop(), probes + 1, np.zeros_like(values)
            shift[group] = steps[group]
            allowed = self.tolerance * float(np.linalg.norm(sizes[group] * steps[group]))
            sides = self.outputs((address, values + shift)), self.outputs((address, values - shift))
            verdict = self.compare(*sides, float(claimed[group] @ steps[group]), allowed)
            if verdict and not verdict[0] and len(group) == 1:
                (at,) = group
                raise self.failure(self.label(slot, at, type), values[at], claimed[at], verdict[1] / steps[at])
            if len(group) > 1 and (not verdict[0] if verdict else probes < _MOST_PROBES):
                waiting += np.array_split(group, 2)[::-1]
        self.device.write(address, values.tobytes(), self.stream)

    def label(self, slot: Slot, index: int, type: Scalar) -> str:
        array = self.call.arrays[slot.position]
        if array and array.contiguous and array.itemsize == type.size and len(array.shape) > 1:
            return f"{slot.path}[{', '.join(map(str, np.unravel_index(index, array.shape)))}]"
        return f"{slot.path}[{index}]"

    def failure(self, element: str, value: float, claimed: float, true: float) -> Error:
        return Error(
            f"the gradient of {self.instance.function.signature.name} is wrong at {element} = {value:.9g}: with random "
            f"seeds it gives {claimed:.7g}, and finite differences give {true:.7g}. Look at the custom derivatives "
            "on the way, and for a branch or fabs that is exactly on its boundary there"
        )


def _typical(values: Doubles) -> float:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if len(sizes) else 0.0
