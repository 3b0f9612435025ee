"""The device, as a host function's run asks for it (csrc/host_ad/backend.h)."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from retrograde.errors import Error
from retrograde.host_ad.bridge import TO_HOST, WITHIN_DEVICE
from retrograde.host_ad.code import FLOATS
from retrograde.host_ad.launches import Backward, Launcher
from retrograde.ir.types import BOOL, I64, POINTER, U8, Scalar, computed_as
from retrograde.plan.plan import KernelCode
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.cuda.backend import CudaDevice
from retrograde.runtime.device import CompiledKernel, get_device

_TYPES = {number: type for type, number in FLOATS.items()}
_THREADS = 256
_FOR_EACH = """#include "host_ad/widening.cuh"
extern "C" __global__ void {name}({parameters}, long long count) {{
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < count) {statement};
}}
"""
# The parameters, their types, and the statement of each kernel. `T` is the type of an element, `Sum` of a sum.
_KERNELS = {
    "fill_bytes": ("{T}* to, {T} byte", (POINTER, U8), "to[i] = byte"),
    "add_adjoints": ("{T}* to, const {T}* from", (POINTER, POINTER), "to[i] = {T}({Sum}(to[i]) + {Sum}(from[i]))"),
    "convert_adjoints": (
        "float* floats, {T}* narrow, bool widens",
        (POINTER, POINTER, BOOL),
        "rg::host_ad::widen_or_round(floats + i, narrow + i, widens)",
    ),
}


@functools.cache
def _kernel(device: int, name: str, type: Scalar) -> CompiledKernel:
    parameters, types, statement = _KERNELS[name]
    parameters, statement = (text.format(T=type.cuda, Sum=computed_as(type).cuda) for text in (parameters, statement))
    text = _FOR_EACH.format(name=name, parameters=parameters, statement=statement)
    return get_device(device).load(KernelCode(name, text, (*types, I64), False))


class Backend:
    """For one run. `serve` is the callback, which numbers the services as the bridge does."""

    def __init__(self, device: int, stream: int, like: Array | None, launcher: Callable[[int], Launcher]) -> None:
        self.device, self.stream, self.like, self.launcher = get_device(device), stream, like, launcher
        self.frees: dict[int, Callable[[int], object]] = {}
        self.plans: list[Backward | Error] = []
        self.answer = ctypes.c_int64()  # the bridge makes it negative before each call
        self.failure: BaseException | None = None
        self.services: tuple[Callable[[int, int, int, int], int | None], ...] = (
            *(self.allocate, self.release, self.copy, self.fill, self.add),
            *(functools.partial(self.convert, widens=True), functools.partial(self.convert, widens=False)),
            *(self.synchronize, self.launch, self.prepare, self.pull_back, self.poll),
        )

    def serve(self, service: int, a: int, b: int, c: int, d: int) -> None:
        try:
            self.answer.value = self.services[service](a, b, c, d) or 0
        except BaseException as failure:  # noqa: BLE001  it cannot pass through C++, and is raised once that unwinds
            self.failure = self.failure or failure

    def allocate(self, nbytes: int, *_: int) -> int:
        if nbytes >> 48:
            raise self.device.out_of_memory(nbytes)
        address, free = (self.like or self.device).allocate(nbytes, self.stream)
        self.frees[address] = free
        return address

    def lend(self, nbytes: int, device: int) -> int:
        """Memory on the host or on this device, which lasts until `release_all`."""
        if device == self.device.index:
            return self.allocate(nbytes or 1)
        address, self.frees[address] = get_device(device).allocate(nbytes or 1, 0)
        return address

    def release(self, address: int, *_: int) -> None:
        self.frees.pop(address)(address)

    def release_all(self) -> None:
        """What the run was lent, and what an interrupt kept it from releasing."""
        for address in list(self.frees):
            self.release(address)

    def copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        if direction == WITHIN_DEVICE or not isinstance(self.device, CudaDevice):
            self.device.copy(target, source, nbytes, self.stream)
        else:
            self.device.require_no_capture(self.stream)
            function = "cuMemcpyDtoHAsync" if direction == TO_HOST else "cuMemcpyHtoDAsync"
            self.device.call(function, target, source, nbytes, self.stream)
            self.device.synchronize(self.stream)

    def fill(self, target: int, byte: int, nbytes: int, *_: int) -> None:
        if byte:
            self.for_each(nbytes, "fill_bytes", U8, target, byte)
        else:
            self.device.clear(target, nbytes, self.stream)

    def add(self, target: int, source: int, nbytes: int, floats: int) -> None:
        self.for_each(nbytes // _TYPES[floats].size, "add_adjoints", _TYPES[floats], target, source)

    def convert(self, floats: int, narrow: int, count: int, type: int, *, widens: bool) -> None:
        self.for_each(count, "convert_adjoints", _TYPES[type], floats, narrow, widens)

    def for_each(self, count: int, name: str, type: Scalar, *arguments: int) -> None:
        if count:
            kernel = _kernel(self.device.index, name, type)
            kernel.launch((-(-count // _THREADS), 1, 1), (_THREADS, 1, 1), 0, [*arguments, count], self.stream)

    def synchronize(self, *_: int) -> None:
        if isinstance(self.device, CudaDevice):
            self.device.call("cuCtxSynchronize")

    def poll(self, *_: int) -> None:
        """Any call into Python runs its signal handlers."""

    def launch(self, kernel: int, shape: int, arguments: int, *_: int) -> None:
        self.launcher(kernel).launch(shape, arguments, self.device.index, self.stream, self.like)

    def prepare(self, kernel: int, shape: int, arguments: int, *_: int) -> int:
        """Twice the plan's number, and one more if it is a gradient."""
        self.plans.append(self.launcher(kernel).prepare(shape, arguments, self.device.index))
        return 2 * (len(self.plans) - 1) + (not isinstance(self.plans[-1], Error))

    def pull_back(self, kernel: int, shape: int, arguments: int, plan: int) -> None:
        self.launcher(kernel).pull_back(self.plans[plan // 2], shape, arguments, self.stream, self.like)
