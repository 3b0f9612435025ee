"""The CPU back end: the GPU's text, compiled against csrc/cpu/ and run by its scheduler."""

from __future__ import annotations

import _ctypes
import ctypes
import os
import signal
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from retrograde.errors import ArgumentError, Error, SourceError
from retrograde.ir.numbers import Number
from retrograde.ir.types import BF16
from retrograde.plan.plan import KernelCode, Triple
from retrograde.plan.target import Target
from retrograde.runtime.cpu.cxx import C_LIBRARY_ONLY, load_library
from retrograde.runtime.device import CPU, Allocation, CompiledKernel, Device, layout, packable

MOST_SHARED = 227 << 10  # as on the largest GPUs
_LONGEST_OPTIMISED = 100_000  # characters: optimising one long function takes more than linear time
FORWARD, REVERSED = 0, 1  # thread orders; any other number seeds a shuffle

_LAUNCH = struct.Struct("@3Q9I??256x0Q")  # the scheduler's Launch
_ALIGNMENT = 256

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.argtypes, _libc.aligned_alloc.restype = (ctypes.c_size_t, ctypes.c_size_t), ctypes.c_void_p
_libc.free.argtypes, _libc.free.restype = (ctypes.c_void_p,), None


def _load_scheduler() -> Any:
    text = '#include "cpu/scheduler.cpp"'
    launch = load_library("the scheduler", text, ("-O1", "-pthread", "-D_XOPEN_SOURCE", "-D_DARWIN_C_SOURCE")).rg_launch
    launch.restype = ctypes.c_char_p
    return launch


def _ctrl_c_raises_here() -> bool:
    """Any other thread, or a handler of the user's, may want the launch's results all the same."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler


class CpuDevice(Device):
    target = Target(shared_per_block=MOST_SHARED)  # a GPU's, so that it runs the code that one would

    index = CPU

    def __init__(self) -> None:
        self.processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._scheduler: Any = None

    def load(self, code: KernelCode) -> CompiledKernel:
        if code.gpu_only:
            cause = "textures and this inline PTX cannot run on the CPU"
            raise SourceError(code.gpu_only, cause, "Pass arrays that are on a GPU.")
        fibres = code.cooperative or code.sites is not None
        text = f"{code.text}\nRG_EXPORT({code.name}, {str(not fibres).lower()})\n"
        level = 0 if len(code.text) > _LONGEST_OPTIMISED else 2 if code.sites is None else 1
        flags = (f"-O{level}", *C_LIBRARY_ONLY)
        if self._scheduler is None:
            with ThreadPoolExecutor() as pool:  # the first kernel and the scheduler compile side by side
                scheduler = pool.submit(_load_scheduler)
                library = load_library(code.name, text, flags)
                self._scheduler = scheduler.result()
        else:
            library = load_library(code.name, text, flags)
        return CpuKernel(code, library, self._scheduler, fibres, self.processors)

    def allocate(self, nbytes: int, stream: int) -> Allocation:
        return self.allocate_lasting(nbytes)

    def allocate_lasting(self, nbytes: int) -> Allocation:
        address = _libc.aligned_alloc(_ALIGNMENT, nbytes + -nbytes % _ALIGNMENT)
        if not address:
            raise self.out_of_memory(nbytes)
        return address, _libc.free

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def read(self, address: int, nbytes: int, stream: int) -> bytes:
        return bytes((ctypes.c_char * nbytes).from_address(address))

    def write(self, address: int, data: bytes, stream: int) -> None:
        ctypes.memmove(address, data, len(data))

    def synchronize(self, stream: int) -> None:
        """A launch on the CPU has finished when it returns."""


class CpuKernel(CompiledKernel):
    def __init__(
        self, code: KernelCode, library: ctypes.CDLL, scheduler: Callable[..., bytes | None], fibres: bool, cores: int
    ) -> None:
        self.code, self._scheduler, self._fibres, self._cores = code, scheduler, fibres, cores
        self._entry = ctypes.addressof(ctypes.c_char.in_dll(library, "rg_kernel"))
        self._pack = struct.Struct("@" + layout(code.params)).pack
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False

    def prepare(self, block: Triple, shared: int) -> None:
        if shared > MOST_SHARED:
            raise ArgumentError(
                f"{self.code.name} needs {shared:,} bytes of dynamic shared memory, but only {MOST_SHARED:,} fit"
            )
        if not 0 < block[0] * block[1] * block[2] <= 1024:
            raise ArgumentError(f"a block must have 1 to 1024 threads, got {block}")

    def launch(self, grid: Triple, block: Triple, shared: int, values: Sequence[Number], stream: int) -> None:
        if self.code.sites is not None:
            raise Error(f"{self.code.name} is instrumented for checking mode, so it runs only through its Plan")
        self.run(grid, block, shared, values)

    def run(
        self,
        grid: Triple,
        block: Triple,
        shared: int,
        values: Sequence[Number],
        observer: int = 0,
        order: int = FORWARD,
    ) -> None:
        self.prepare(block, shared)
        try:
            packed = self._pack(*(packable(self.code.params, values) if BF16 in self.code.params else values))
        except (struct.error, OverflowError):
            packed = self._pack(*packable(self.code.params, values))
        arguments = ctypes.create_string_buffer(packed)
        cores = 1 if observer else self._cores
        addresses = self._entry, ctypes.addressof(arguments), observer
        launch = _LAUNCH.pack(*addresses, *grid, *block, shared, cores, order, self._fibres, _ctrl_c_raises_here())
        if failure := self._scheduler(ctypes.create_string_buffer(launch)):
            raise Error(f"{self.code.name} failed {failure.decode(errors='replace')}")

    def resident_blocks(self, threads: int, shared: int) -> int:
        return self._cores
