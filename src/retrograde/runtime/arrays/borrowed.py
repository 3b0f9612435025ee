"""Arrays that no library stands behind."""

from __future__ import annotations

import math
from collections.abc import Sequence

from retrograde.ir.numbers import Number
from retrograde.runtime.arrays.views import ITEM_SIZES, Array, Shape, dense_strides


class BorrowedArray(Array):
    """Contiguous memory that someone else owns. With no address it only describes an array, holding `value`."""

    __slots__ = ("_shape", "value")

    def __init__(self, shape: Sequence[int], dtype: str, device: int, address: int = 0) -> None:
        self._shape, self.dtype, self.address, self.device = tuple(shape), dtype, address, device
        self.nbytes, self.object, self.contiguous, self.writable = math.prod(shape) * self.itemsize, None, True, True
        self.value: Number | complex | None = 0.0 if "float" in dtype else 0j if "complex" in dtype else 0

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def strides(self) -> Shape:
        return dense_strides(self._shape)

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES.get(self.dtype, 1)

    def item(self, stream: int | None = None) -> Number | complex | None:
        return super().item(stream) if self.address else self.value
