"""A call's work, decided once for arrays that are only described, and then replayed on real addresses."""

from __future__ import annotations

import math
from collections.abc import Sequence

from retrograde.dispatch.arguments import Arguments
from retrograde.ir.numbers import Number
from retrograde.runtime.arrays.views import ITEM_SIZES, Array, Shape, dense_strides
from retrograde.runtime.device import Triple, get_device
from retrograde.runtime.executor import Executable

_SPAN = 1 << 50  # between the made-up addresses of two buffers, so that none is a real address


class BorrowedArray(Array):
    """Contiguous memory that someone else owns, or a stand-in for it, which may know its one `value`."""

    __slots__ = ("_shape", "value")

    def __init__(self, shape: Sequence[int], dtype: str, device: int, address: int = _SPAN) -> None:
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
        return self.value if self.address >= _SPAN else super().item(stream)


class Script:
    """Fills and copies, then at most one program. Buffers are numbered as they are declared, scratch last."""

    def __init__(self, device: int) -> None:
        self.device, self._count = device, 0
        self._scratch: list[int] = []
        self._fills: list[tuple[int, int, int | None, int]] = []
        self._executable: Executable | None = None

    def buffer(self, shape: Sequence[int], dtype: str, device: int | None = None) -> BorrowedArray:
        self._count += 1
        return BorrowedArray(shape, dtype, self.device if device is None else device, self._count * _SPAN)

    def scratch(self, shape: Sequence[int], dtype: str) -> BorrowedArray:
        buffer = self.buffer(shape, dtype)
        self._scratch.append(buffer.nbytes or 1)
        return buffer

    def fill(self, target: Array, source: Array | None, offset: int = 0) -> None:
        """With a copy of `source`, or with zeros."""
        if nbytes := (source or target).nbytes:
            origin = None if source is None else source.address // _SPAN - 1
            self._fills.append((target.address // _SPAN - 1, offset, origin, nbytes))

    def launch(self, executable: Executable, shape: tuple[Triple, Triple, int], call: Arguments) -> None:
        self._executable, self._shape, self._values, self._sizes = executable, shape, call.values, call.sizes
        self._patches = [(at, *divmod(int(call.values[at]) - _SPAN, _SPAN)) for at, n in enumerate(call.sizes) if n]

    def run(self, addresses: list[int], stream: int, like: Array) -> None:
        """`addresses`, which this extends, has each buffer's but scratch. That comes from the library of `like`."""
        device, allocations = get_device(self.device), []
        try:
            for nbytes in self._scratch:
                allocations.append(like.allocate(nbytes, stream))
                addresses.append(allocations[-1][0])
            for target, offset, source, nbytes in self._fills:
                if source is None:
                    device.clear(addresses[target], nbytes, stream)
                else:
                    device.copy(addresses[target] + offset, addresses[source], nbytes, stream)
            if self._executable:
                values = self._values.copy()
                for at, index, offset in self._patches:
                    values[at] = addresses[index] + offset
                self._executable.run(*self._shape, values, self._sizes, stream, like)
        finally:
            for address, free in allocations:
                free(address)
