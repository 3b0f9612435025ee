"""An operator's work on tensors: directly, or where PyTorch must see it, as `retrograde::elementwise`.

Here a call has `values`, which are the operands, or with a `need`, a seed and the operands. Its `variables` are a copy
of the module's, or None for their present values. It gives each result or None, and last the variables that it read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from retrograde.dispatch.variables import copy_settings, lay_out
from retrograde.elementwise.layout import Layout, memory_order
from retrograde.elementwise.operator import Need, Operator, find_operator
from retrograde.errors import ArgumentError
from retrograde.runtime.arrays.torch import DTYPES, TorchArray


def dispatch(operator: Operator, need: Need, variables: Tensor | None, values: Sequence[Any]) -> tuple[Any, ...]:
    dtypes = operator._outline(need, values)[1]
    results = torch.ops.retrograde.elementwise(operator._key, *_pack(values), [*map(int, need or ())], variables)
    return *[dtype and results.pop(0) for dtype in dtypes], results[0] if results else variables


def copy_variables(operator: Operator, need: Need, values: Sequence[Any]) -> Tensor | None:
    """None if the call reads none."""
    function = operator._outline(need, values)[0] if operator._function.may_read_variables else None
    if function is None or not function.signature.variables:
        return None
    copy = torch.zeros(lay_out(function.signature.variables)[1], dtype=torch.uint8, device=_device(values))
    copy_settings(function.signature.variables, function.settings(), TorchArray(copy))
    return copy


def compute(operator: Operator, need: Need, variables: Tensor | None, values: Sequence[Any]) -> tuple[Any, ...]:
    if variables is None:
        variables = copy_variables(operator, need, values)
    copy = None if variables is None else TorchArray(variables)
    if need is None:
        return operator._value(values, None, copy), variables
    return *operator._pullback(values[0], values[1:], need, copy), variables


def _device(values: Sequence[Any]) -> torch.device:
    """Only an empty tensor may be on the CPU beside others that are not."""
    devices = [value.device for value in values if isinstance(value, Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _pack(values: Sequence[Any]) -> tuple[str, list[Tensor], list[Any], list[float]]:
    """A letter for each value, and the values by their kinds. Another library's array is a constant."""
    kinds, tensors, integers, floats = "", [], [], []
    for value in values:
        if type(value) in (bool, torch.SymBool):
            kinds += "b"
            integers.append(int(value))
        elif type(value) in (int, torch.SymInt):
            kinds += "i"
            integers.append(value)
        elif type(value) in (float, torch.SymFloat):
            kinds += "f"
            floats.append(float(value))
        elif type(value) is complex:
            kinds += "c"
            floats += value.real, value.imag
        else:
            kinds += "t"
            tensors.append(value if isinstance(value, Tensor) else torch.as_tensor(value, device=_device(values)))
    return kinds, tensors, integers, floats


def unpack(
    key: str,
    kinds: str,
    tensors: Sequence[Tensor],
    integers: Sequence[Any],
    floats: Sequence[float],
    need: Sequence[int],
    variables: Tensor | None,
) -> tuple[Operator, Need, Tensor | None, list[Any]]:
    """The call that `retrograde::elementwise` has these arguments for."""
    whole, real = iter(integers), iter(floats)
    sources = {"t": iter(tensors), "i": whole, "b": map(bool, whole), "f": real, "c": map(complex, real, real)}
    return find_operator(key), tuple(map(bool, need)) or None, variables, [next(sources[kind]) for kind in kinds]


def listed(results: Sequence[Tensor | None], given_variables: Tensor | None) -> list[Tensor]:
    """A call's results as `retrograde::elementwise` gives them: none is absent, and none is an argument."""
    return [result for result in results if result is not None and result is not given_variables]


def _real(*arguments: Any) -> list[Tensor]:
    return listed(compute(*unpack(*arguments)), arguments[-1])


def _fake(*arguments: Any) -> list[Tensor]:
    operator, need, variables, values = unpack(*arguments)
    function, dtypes = operator._outline(need, values)
    shapes, device = [getattr(value, "shape", ()) for value in values], _device(values)
    try:
        shape = torch.broadcast_shapes(*shapes)  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise ArgumentError(f"{operator._function.name}: the shapes do not broadcast: {shapes}") from error
    order = memory_order(shape, [_layout(value) for value in values if isinstance(value, Tensor)])
    results = []
    for own, dtype in zip([shape] if need is None else shapes[1:], dtypes, strict=True):
        axes = [axis - len(shape) + len(own) for axis in reversed(order) if axis >= len(shape) - len(own)]
        results += [torch.empty_permuted(own, axes, dtype=DTYPES[dtype], device=device)] if dtype else []
    if variables is None and (size := lay_out(function.signature.variables)[1]):
        results.append(torch.empty(size, dtype=torch.uint8, device=device))
    return results


def _layout(tensor: Tensor) -> Layout:
    """As much as decides the order in memory. An extent that the data decide is taken not to be 1."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return Layout("", tuple(1 if guard_or_false(extent == 1) else 2 for extent in tensor.shape), tensor.stride())


library: Any = torch.library.Library("retrograde", "FRAGMENT")  # type: ignore[no-untyped-call]
library.define(
    "elementwise(str function, str kinds, Tensor[] tensors, SymInt[] integers, float[] floats, int[] need, "
    "Tensor? variables) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
library.impl("elementwise", _disable_dynamo(_real), "CompositeExplicitAutograd")
torch.library.register_fake("retrograde::elementwise", _fake, lib=library)
