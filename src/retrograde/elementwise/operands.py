"""Reads a call's operands: quickly for the key of its plan, and with every check when a plan must be made."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy

from retrograde.elementwise import dtypes
from retrograde.elementwise.layout import ALIGNMENT, Layout, Shape, broadcast
from retrograde.errors import ArgumentError
from retrograde.runtime.arrays import Array, NumpyArray, dtype_name, view
from retrograde.runtime.device import CPU, device_name

# PyTorch's types for Python's numbers.
_NUMBERS = {bool: "bool", int: "int64", float: "float32", complex: "complex64"}
_OVERLAP_EFFORT = 1 << 20


@functools.cache
def is_plain_tensor(kind: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter)


def is_tracked(values: Sequence[Any]) -> bool:
    """Whether PyTorch's autograd follows any of these."""
    forward_ad = sys.modules.get("torch.autograd.forward_ad")
    if forward_ad is None:
        return False
    torch = sys.modules["torch"]
    for value in values:
        if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
            return True
    if torch._C._are_functorch_transforms_active():
        return any(isinstance(value, torch.Tensor) for value in values)
    return forward_ad._current_level >= 0 and any(
        hasattr(value, "requires_grad") and forward_ad.unpack_dual(value).tangent is not None for value in values
    )


def stand_in(value: Any) -> Any:
    """For a tensor, which under torch.func has no memory to look at, an array that promotes as it does."""
    if not hasattr(value, "requires_grad"):
        return value
    dtype = str(value.dtype).removeprefix("torch.")
    return numpy.ones((1,) * value.ndim, dtypes.computed_as(dtype))


def read(values: Sequence[Any], key: list[object]) -> tuple[list[Any], list[Array | None]]:
    """Each value's address, or itself if it is no array; and its adapter. Adds to `key` all that a plan depends on.

    An ordinary tensor is read directly, and has no adapter here: that would be a quarter of a small call's time.
    """
    arguments: list[Any] = []
    arrays: list[Array | None] = []
    for value in values:
        kind: Any = type(value)
        array, address = None, 0
        if is_plain_tensor(kind) and not value.is_neg() and not value.is_conj():
            try:
                address, strides = value.data_ptr(), value.stride()
            except RuntimeError:  # it has no memory or no strides, which its adapter will explain
                address = 0
        if address:
            key += (value.dtype, value.device, value.shape, strides, address % ALIGNMENT)
        elif kind not in _NUMBERS and (array := _strided_view(value)):
            address = array.address
            key += (
                kind,
                array.device,
                array.dtype,
                array.shape,
                array.contiguous or array.strides,
                address % ALIGNMENT,
            )
        else:
            address = value
            key.append(kind)
        arguments.append(address)
        arrays.append(array)
    return arguments, arrays


def _strided_view(value: Any) -> Array | None:
    array = view(value)
    if isinstance(array, NumpyArray) and any(stride % (value.itemsize or 1) for stride in value.strides):
        array = NumpyArray(value.copy())  # a field of a packed record: its strides are not whole elements
        array.writable = False
    return array


class Operand:
    """One value of a call, under the name that errors give it."""

    def __init__(self, function: str, name: str, value: object) -> None:
        self.name = name
        self.array = array = _strided_view(value)
        self.is_number = type(value) in _NUMBERS  # Python's own, which has no precision to insist on
        if array is not None:
            self.layout = Layout(array.dtype, array.shape, array.strides, array.address % ALIGNMENT)
        elif isinstance(value, numpy.generic):
            self.layout = Layout(dtype_name(value.dtype), (), None)
        else:
            dtype = next((dtype for kind, dtype in _NUMBERS.items() if isinstance(value, kind)), None)
            if dtype is None:
                raise ArgumentError(f"{function}: '{name}' must be an array or a number, got {type(value).__name__}")
            self.layout, self.is_number = Layout(dtype, (), None), True
        self.dtype, self.shape = self.layout.dtype, self.layout.shape
        if self.dtype not in dtypes.KNOWN:
            raise ArgumentError(f"{function}: '{name}' must hold numbers in native byte order, got {self.dtype}")
        if array is not None and array.device != CPU and array.address % dtypes.parts_of(self.dtype)[0].size:
            raise ArgumentError(f"{function}: '{name}' is not aligned to its {self.dtype} elements, as a GPU needs")


def broadcast_shape(function: str, operands: Sequence[Operand]) -> Shape:
    shape = broadcast([operand.shape for operand in operands])
    if shape is None:
        shapes = ", ".join(f"'{operand.name}' is {operand.shape}" for operand in operands)
        raise ArgumentError(f"{function}: the shapes do not broadcast: {shapes}")
    return shape


def promoted_type(function: str, operands: Sequence[Operand]) -> str:
    numbers = [operand.dtype for operand in operands if operand.is_number]
    typed = [operand for operand in operands if not operand.is_number]
    if not typed:  # with no array to follow, keep Python's own precision
        numbers = [dtypes.common(dtype, "float64") if dtypes.is_inexact(dtype) else dtype for dtype in numbers]
    ranked = [operand.dtype for operand in typed if operand.shape]
    dtype = dtypes.promote([ranked, [operand.dtype for operand in typed if not operand.shape], numbers])
    if dtype is None:
        types = ", ".join(f"'{operand.name}' is {operand.dtype}" for operand in operands)
        raise ArgumentError(f"{function} needs a floating-point or complex operand, but all are integers: {types}")
    return dtype


def leading_operand(function: str, operands: Sequence[Operand]) -> int:
    """Which decides the device, the stream and the results' library: the first array, if possible one not empty."""
    arrays = {at: operand.array for at, operand in enumerate(operands) if operand.array}
    devices = {at: array.device for at, array in arrays.items() if array.nbytes}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"'{operands[at].name}' is on {device_name(device)}" for at, device in devices.items())
        raise ArgumentError(f"{function} needs its arrays on one device, but {places}")
    return min(devices or arrays, default=0)


def check_output_layout(function: str, out: Operand, dtype: str, shape: Shape) -> None:
    if out.array is None:
        raise ArgumentError(f"{function}: 'out' must be an array, got a number")
    if (out.dtype, out.shape) != (dtype, shape):
        raise ArgumentError(f"{function}: 'out' must be {dtype} of shape {shape}, got {out.dtype} of shape {out.shape}")
    if _repeats_elements(out.array):
        raise ArgumentError(
            f"{function}: elements of 'out' overlap each other: shape {shape}, strides {out.array.strides}"
        )


def check_output_memory(function: str, target: object, inputs: Sequence[object], names: Sequence[str]) -> None:
    """`out` may be exactly an input, as each element is read before it is written; it may not share only some."""
    out = _strided_view(target)
    assert out is not None
    if not out.writable:
        raise ArgumentError(f"{function}: 'out' cannot be written: it is read-only, or has no plain memory of its own")
    low, high = out.extent()
    for name, value in zip(names, inputs, strict=True):
        if value is target or not (array := _strided_view(value)):
            continue
        start, end = array.extent()
        if start < high and low < end and _places(array) != _places(out) and _share_memory(array, out):
            raise ArgumentError(
                f"{function}: 'out' (shape {out.shape}, strides {out.strides}) partly overlaps '{name}' "
                f"(shape {array.shape}, strides {array.strides}). Pass exactly an input, or memory of its own"
            )


def _places(array: Array) -> tuple[object, ...]:
    axes = enumerate(zip(reversed(array.shape), reversed(array.strides), strict=True))
    return array.address, array.itemsize, [(axis, extent, stride) for axis, (extent, stride) in axes if extent > 1]


def _outline(array: Array) -> Any:
    """A NumPy array at the same addresses, for reasoning about them. Its elements must never be touched."""
    interface = {
        "version": 3,
        "typestr": f"|V{array.itemsize}",
        "data": (array.address, True),
        "shape": array.shape,
        "strides": tuple(stride * array.itemsize for stride in array.strides),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


def _outlines_meet(first: Any, second: Any) -> bool:
    try:
        return bool(numpy.shares_memory(first, second, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return True


def _share_memory(first: Array, second: Array) -> bool:
    return _outlines_meet(_outline(first), _outline(second))


def _repeats_elements(array: Array) -> bool:
    if array.contiguous or not math.prod(array.shape):
        return False
    outline = _outline(array)
    while outline.ndim > 1:  # if two positions meet, shifting both shows that one slice meets the first
        if len(outline) > 1 and _outlines_meet(outline[0], outline[1:]):
            return True
        outline = outline[0]
    return bool(len(outline) > 1 and outline.strides[0] == 0)
