"""Checks the array that a caller gives as `out`: its layout, and that it overlaps nothing in part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy

from retrograde.elementwise.layout import Shape
from retrograde.elementwise.operands import Operand, strided_view
from retrograde.errors import ArgumentError
from retrograde.runtime.arrays.views import Array

_OVERLAP_EFFORT = 1 << 20


def check_output_layout(function: str, out: Operand, dtype: str, shape: Shape) -> None:
    if out.array is None:
        raise ArgumentError(f"{function}: 'out' must be an array, got a number")
    if (out.dtype, out.shape) != (dtype, shape):
        raise ArgumentError(f"{function}: 'out' must be {dtype} of shape {shape}, got {out.dtype} of shape {out.shape}")
    if _repeats_elements(out.array):
        raise ArgumentError(
            f"{function}: elements of 'out' overlap each other: shape {shape}, strides {out.array.strides}"
        )


def claim_output_memory(function: str, target: object, inputs: Sequence[object], names: Sequence[str]) -> None:
    """Checks that `out` may be written, and tells its library.

    It may be exactly an input, as each element is read before it is written; it may not share only some.
    """
    out = strided_view(target)
    assert out is not None
    if not out.writable:
        raise ArgumentError(f"{function}: 'out' cannot be written: it is read-only, or has no plain memory of its own")
    low, high = out.extent()
    for name, value in zip(names, inputs, strict=True):
        if value is target or not (array := strided_view(value)):
            continue
        start, end = array.extent()
        may_overlap = start < high and low < end and _places(array) != _places(out)
        if may_overlap and _outlines_meet(_outline(array), _outline(out)):
            raise ArgumentError(
                f"{function}: 'out' (shape {out.shape}, strides {out.strides}) partly overlaps '{name}' "
                f"(shape {array.shape}, strides {array.strides}). Pass exactly an input, or memory of its own"
            )
    out.note_write()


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


def _repeats_elements(array: Array) -> bool:
    if array.contiguous or not math.prod(array.shape):
        return False
    outline = _outline(array)
    while outline.ndim > 1:  # if two positions meet, shifting both shows that one slice meets the first
        if len(outline) > 1 and _outlines_meet(outline[0], outline[1:]):
            return True
        outline = outline[0]
    return bool(len(outline) > 1 and outline.strides[0] == 0)
