"""The device, as a host function's run asks for it (csrc/host/backend.h)."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from retrograde.errors import Error
from retrograde.host_ad.bridge import TO_HOST, WITHIN_DEVICE
from retrograde.host_ad.code import FLOATS
from retrograde.host_ad.launches import Launcher, Plan
from retrograde.ir.types import BOOL, I64, POINTER, U8, Scalar, computed_as
from retrograde.plan.plan import KernelCode
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.cuda.backend import CudaDevice
from retrograde.runtime.device import CompiledKernel, get_device

_TYPES = {number: type for type, number in FLOATS.items()}
_THREADS = 256
_SWEEP = """#include "retrograde.cuh"
extern "C" __global__ void {name}({type}* to, {operand}, long long count) {{
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < count) to[i] = {value};
}}
"""
_CONVERT = """#include "host/widening.cuh"
extern "C" __global__ void convert_adjoints(float* floats, {type}* narrow, long long count, bool widens) {{
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < count) rg::host::widen_or_round(floats + i, narrow + i, widens);
}}
"""


@functools.cache
def _converter(device: int, type: Scalar) -> CompiledKernel:
    text = _CONVERT.format(type=type.cuda)
    return get_device(device).load(KernelCode("convert_adjoints", text, (POINTER, POINTER, I64, BOOL), False))


@functools.cache
def _sweep(device: int, type: Scalar) -> CompiledKernel:
    """Adds one array of floats to another, or fills bytes."""
    name, wide = "add_adjoints" if type.is_float else "fill_bytes", computed_as(type).cuda
    operand = f"const {type.cuda}* from" if type.is_float else "unsigned char byte"
    value = f"{type.cuda}({wide}(to[i]) + {wide}(from[i]))" if type.is_float else "byte"
    text = _SWEEP.format(name=name, type=type.cuda, operand=operand, value=value)
    return get_device(device).load(KernelCode(name, text, (POINTER, POINTER if type.is_float else U8, I64), False))


class Backend:
    """For one run. `serve` is the callback, which numbers the services as the bridge does."""

    def __init__(self, device: int, stream: int, like: Array | None, launcher: Callable[[int], Launcher]) -> None:
        self.device, self.stream, self.like, self.launcher = get_device(device), stream, like, launcher
        self.frees: dict[int, Callable[[int], object]] = {}
        self.plans: list[Plan] = []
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

    def release(self, address: int, *_: int) -> None:
        self.frees.pop(address)(address)

    def release_all(self) -> None:
        """What an interrupt kept the run from releasing."""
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
        self.sweep(U8, target, byte, nbytes) if byte else self.device.clear(target, nbytes, self.stream)

    def add(self, target: int, source: int, nbytes: int, floats: int) -> None:
        self.sweep(_TYPES[floats], target, source, nbytes)

    def sweep(self, type: Scalar, target: int, operand: int, nbytes: int) -> None:
        if count := nbytes // type.size:
            self.for_each(count, _sweep(self.device.index, type), [target, operand, count])

    def convert(self, floats: int, narrow: int, count: int, type: int, *, widens: bool) -> None:
        if count:
            self.for_each(count, _converter(self.device.index, _TYPES[type]), [floats, narrow, count, widens])

    def for_each(self, count: int, kernel: CompiledKernel, arguments: list[int]) -> None:
        kernel.launch((-(-count // _THREADS), 1, 1), (_THREADS, 1, 1), 0, arguments, self.stream)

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
