"""What both back ends offer. Addresses and streams are plain integers, and the CPU ignores streams."""

from __future__ import annotations

import ctypes
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from retrograde.errors import Error
from retrograde.ir.numbers import Number, convert, to_bytes
from retrograde.ir.types import BF16, Scalar
from retrograde.plan.plan import KernelCode, Triple
from retrograde.plan.target import Target
from retrograde.runtime.memo import unlocked_cached_property

CPU = -1  # in place of a GPU's ordinal
INCLUDE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "csrc")

Allocation = tuple[int, Callable[[int], object]]  # an address, and the function that frees it

_FORMATS = dict(zip(Scalar, "?bhiqBHIQeHfdQ", strict=True))


def layout(params: Sequence[Scalar]) -> str:
    """The `struct` format of a kernel's parameters, which both back ends lay out as C does."""
    return "".join(_FORMATS[param] for param in params)


def packable(params: Sequence[Scalar], values: Sequence[Number]) -> list[Number]:
    """`values` converted as C++ would, for when `struct` cannot take them as they are."""
    converted = [convert(value, param) for param, value in zip(params, values, strict=True)]
    return [
        int.from_bytes(to_bytes(value, BF16), "little") if param is BF16 else value
        for param, value in zip(params, converted, strict=True)
    ]


def device_name(index: int) -> str:
    return "the CPU" if index == CPU else f"GPU {index}"


class CompiledKernel(ABC):
    code: KernelCode

    @abstractmethod
    def launch(self, grid: Triple, block: Triple, shared: int, values: Sequence[Number], stream: int) -> None:
        """Run on a grid that is not empty. `values` has a number or an address for each of `code.params`."""

    @abstractmethod
    def prepare(self, block: Triple, shared: int) -> None:
        """Raise now, rather than in `launch`, if such a block does not fit."""

    @abstractmethod
    def resident_blocks(self, threads: int, shared: int) -> int:
        """How many blocks the whole device holds at once."""


class Device(ABC):
    index: int
    processors: int  # multiprocessors, or cores
    target: Target
    model = ""  # a GPU's name

    @unlocked_cached_property
    def constants(self) -> dict[int, bytes]:
        """By address, what lies in memory that nothing will write."""
        return {}

    @unlocked_cached_property
    def sent_counts(self) -> dict[int, Callable[[], bytes]]:
        """By their address, the counts of each `vjp` that still has its memory, as `read_later` gives them."""
        return {}

    @abstractmethod
    def load(self, code: KernelCode) -> CompiledKernel:
        """Compile a kernel, or fetch it from the disk cache. Keep the result: this is not for every call."""

    @abstractmethod
    def allocate(self, nbytes: int, stream: int) -> Allocation:
        """Scratch, aligned to 256 bytes. It may be freed as soon as the work that uses it is on `stream`."""

    @abstractmethod
    def allocate_lasting(self, nbytes: int) -> Allocation:
        """Memory for any stream. Freeing it waits for the device."""

    @abstractmethod
    def clear(self, address: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def read(self, address: int, nbytes: int, stream: int) -> bytes:
        """Wait for `stream`, and give the bytes."""

    def read_later(self, address: int, nbytes: int, stream: int) -> Callable[[], bytes]:
        """The bytes as they are after the work that is now on `stream`. Asking for them waits for that work alone."""
        data = self.read(address, nbytes, stream)
        return lambda: data

    def pinned_word(self) -> ctypes.c_int32:
        """A zero in host memory, for `send` to overwrite."""
        return ctypes.c_int32()

    def send(self, word: ctypes.c_int32, address: int, stream: int) -> None:
        """Copies to `word` after the work that is now on `stream`. A GPU does not wait for that."""
        word.value = ctypes.c_int32.from_buffer_copy(self.read(address, ctypes.sizeof(word), stream)).value

    @abstractmethod
    def write(self, address: int, data: bytes, stream: int) -> None:
        """Store the bytes after the work on `stream`, and wait."""

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    def is_capturing(self, stream: int) -> bool:
        """Whether work on `stream` goes into a CUDA graph."""
        return False

    def require_no_capture(self, stream: int) -> None:
        if self.is_capturing(stream):
            raise Error(
                "this call moves a value between the host and the GPU, which a CUDA graph cannot capture. "
                "Pass scalars as Python numbers, and make the same call once before capturing"
            )

    def out_of_memory(self, nbytes: int) -> Error:
        return Error(
            f"{device_name(self.index)} is out of memory: {nbytes:,} more bytes are needed. "
            "Free some, launch on less data, or bound a gradient's scratch with scratch_limit"
        )


@functools.cache
def get_device(index: int) -> Device:
    if index == CPU:
        from retrograde.runtime.cpu.backend import CpuDevice

        return CpuDevice()
    from retrograde.runtime.cuda.backend import CudaDevice

    return CudaDevice(index)
