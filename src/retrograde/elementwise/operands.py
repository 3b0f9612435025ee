"""Reads a call's operands: quickly for the key of its plan, and with every check when a plan must be made."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy

from retrograde.elementwise import dtypes
from retrograde.elementwise.layout import ALIGNMENT, Layout, Shape
from retrograde.errors import ArgumentError
from retrograde.frameworks.tracing import is_traced
from retrograde.runtime.arrays.borrowed import BorrowedArray
from retrograde.runtime.arrays.views import Array, NumpyArray, dtype_name, view
from retrograde.runtime.device import CPU, device_name

# PyTorch's types for Python's numbers.
_NUMBERS = {bool: "bool", int: "int64", float: "float32", complex: "complex64"}


@functools.cache
def is_plain_tensor(kind: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter)


def is_followed(values: Sequence[Any]) -> bool:
    """Whether PyTorch must be told of a call on these: to compile, trace, transform or differentiate it."""
    forward_ad = sys.modules.get("torch.autograd.forward_ad")
    if forward_ad is None:
        return False
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling() or is_traced(torch._C):
        return any(isinstance(value, torch.Tensor) for value in values)
    tensor = torch.Tensor
    for value in values:
        kind: Any = type(value)
        if kind is tensor or is_plain_tensor(kind):
            if value.requires_grad and torch.is_grad_enabled():
                return True
        elif isinstance(value, tensor):
            return True
    return forward_ad._current_level >= 0 and any(
        isinstance(value, tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values
    )


def are_plain(values: Sequence[Any]) -> bool:
    """Whether these may be used behind the back of PyTorch, which must be loaded, but for its autograd."""
    torch = sys.modules["torch"]
    kinds: list[Any] = [type(value) for value in values if isinstance(value, torch.Tensor)]
    return not kinds or (all(map(is_plain_tensor, kinds)) and not is_traced(torch._C))


def stand_in(value: Any) -> Any:
    """For a tensor or a symbolic number, which may have no contents to look at, what promotes as it does."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return BorrowedArray((1,) * value.ndim, str(value.dtype).removeprefix("torch."), CPU)
    return {torch.SymBool: True, torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(value), value)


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
        elif kind not in _NUMBERS and (array := strided_view(value)):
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


def strided_view(value: Any) -> Array | None:
    array = view(value)
    if isinstance(array, NumpyArray) and any(stride % (value.itemsize or 1) for stride in value.strides):
        array = NumpyArray(value.copy())  # a field of a packed record: its strides are not whole elements
        array.writable = False
    return array


class Operand:
    """One value of a call, under the name that errors give it."""

    def __init__(self, function: str, name: str, value: object) -> None:
        self.name = name
        self.array = array = strided_view(value)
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
    axes = [set(extents) - {1} for extents in zip_longest(*(one.shape[::-1] for one in operands), fillvalue=1)]
    if any(len(extents) > 1 for extents in axes):
        shapes = ", ".join(f"'{operand.name}' is {operand.shape}" for operand in operands)
        raise ArgumentError(f"{function}: the shapes do not broadcast: {shapes}")
    return tuple(max(extents, default=1) for extents in reversed(axes))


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
