"""The floats in a call's arguments and adjoints, read into NumPy for the checks that look at them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from retrograde.dispatch.functions import Instantiation
from retrograde.ir.types import BF16, Scalar

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

Doubles = NDArray[np.float64]
Indices = NDArray[np.intp]


class Floats(NamedTuple):
    """Those of one type in one argument, which is an array or a number."""

    position: int
    type: Scalar
    stride: int  # the bytes of one of the array's elements
    offsets: tuple[int, ...]  # within an element

    def indices(self, nbytes: int) -> Indices:
        """Their places, if so many bytes are taken as an array of `type`."""
        indices = np.arange(nbytes // self.type.size)
        if len(self.offsets) * self.type.size == self.stride:
            return indices
        return indices[np.isin(indices * self.type.size % self.stride, self.offsets)]

    def non_finite(self, data: bytes) -> Indices:
        values = to_doubles(data, self.type)
        if np.isfinite(values).all():
            return np.zeros(0, np.intp)
        indices = self.indices(len(data))
        return indices[~np.isfinite(values[indices])]


def floats_of(function: Instantiation) -> tuple[list[Floats], set[Scalar]]:
    """The floats that a kernel is given, and the types that it computes with."""

    def find(entry: Entry) -> tuple[list[Floats], set[Scalar]]:
        from retrograde.compiler.diagnosis import find_floats

        found, types = find_floats(entry)
        return [Floats(position, type, stride, tuple(offsets)) for position, type, stride, offsets in found], types

    return function.cached(("floats",), find)


def to_doubles(data: bytes, type: Scalar) -> Doubles:
    count = len(data) // type.size
    with np.errstate(invalid="ignore"):  # an integer's bits may spell a signalling NaN
        if type is BF16:
            return (np.frombuffer(data, np.uint16, count).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        return np.frombuffer(data, type.dtype, count).astype(np.float64)


def replace_floats(data: bytes, type: Scalar, indices: Indices, values: Doubles) -> bytes:
    """`data` with `values`, rounded to `type`, at these places."""
    changed = bytearray(data)
    units = np.frombuffer(changed, f"u{type.size}", len(data) // type.size)
    if type is BF16:
        units[indices] = (values.astype(np.float32).view(np.uint32) + 0x8000) >> 16
    else:
        units[indices] = values.astype(type.dtype).view(units.dtype)
    return bytes(changed)
