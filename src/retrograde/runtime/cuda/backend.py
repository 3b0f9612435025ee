"""The CUDA back end. All work happens in the device's primary context, which the array libraries use too."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from retrograde.plan.plan import KernelCode
from retrograde.plan.target import Target
from retrograde.runtime.cuda import driver
from retrograde.runtime.cuda.kernels import launch_buffer, load_kernel
from retrograde.runtime.cuda.mailboxes import Mailboxes
from retrograde.runtime.device import Allocation, CompiledKernel, Device

_POOL_KEEPS = 256 << 20


def _entry_point(name: str) -> Callable[..., int]:
    """A driver function that takes ready-made ctypes values: faster to call than its binding."""
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(driver.call("cuGetProcAddress", name.encode(), 12000, 0)))


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = driver.call("cuDeviceGet", index)
        self.model = driver.call("cuDeviceGetName", 128, self._handle).split(b"\0")[0].decode()
        self._context = driver.call("cuDevicePrimaryCtxRetain", self._handle)
        self.context = int(self._context)
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")
        threads, shared = map(self._attribute, ("MAX_THREADS_PER_MULTIPROCESSOR", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        major, minor = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.target = Target(self.processors, threads, shared, 100 * major + 10 * minor)
        self.architecture = f"sm_{major}{minor}"
        self._has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))  # some virtual GPUs have none
        self.launch_kernel, self.get_context = _entry_point("cuLaunchKernelEx"), _entry_point("cuCtxGetCurrent")
        self._kernels: dict[KernelCode, CompiledKernel] = {}  # never unloaded: a captured graph may still name one
        self._mailboxes = Mailboxes(self.call)

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call("cuDeviceGetAttribute", attribute, self._handle))

    def in_context(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call `function` in this device's context, and leave the thread's own as it was."""
        _, _, _, context, context_pointer = launch_buffer.parts
        self.get_context(context_pointer)
        if context.value == self.context:
            return function(*arguments)
        driver.call("cuCtxPushCurrent", self._context)
        try:
            return function(*arguments)
        finally:
            driver.api().cuCtxPopCurrent()

    def call(self, function: str, *arguments: object) -> Any:
        return self.in_context(driver.call, function, *arguments)

    def load(self, code: KernelCode) -> CompiledKernel:
        return self._kernels.get(code) or self._kernels.setdefault(code, load_kernel(code, self))

    @functools.cached_property
    def _pool(self) -> Any:
        """A pool of our own: the default one hands its memory back at every synchronisation."""
        api = driver.api()
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        pool = self.call("cuMemPoolCreate", properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self.call("cuMemPoolSetAttribute", pool, threshold, api.cuuint64_t(_POOL_KEEPS))
        return pool

    def _allocate(self, function: Callable[..., Any], nbytes: int, *rest: object) -> int:
        result, address = self.in_context(function, nbytes, *rest)
        if result == driver.api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise self.out_of_memory(nbytes)
        if result:
            raise driver.failure(result, f"to allocate {nbytes:,} bytes")
        return int(address)

    def allocate(self, nbytes: int, stream: int) -> Allocation:
        if not self._has_pools:
            return self.allocate_lasting(nbytes)
        address = self._allocate(driver.api().cuMemAllocFromPoolAsync, nbytes, self._pool, stream)
        return address, lambda address: self.in_context(driver.api().cuMemFreeAsync, address, stream)

    def allocate_lasting(self, nbytes: int) -> Allocation:
        address = self._allocate(driver.api().cuMemAlloc, nbytes)
        return address, functools.partial(self.in_context, driver.api().cuMemFree)

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        self.call("cuMemsetD8Async", address, 0, nbytes, stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.call("cuMemcpyDtoDAsync", target, source, nbytes, stream)

    def read(self, address: int, nbytes: int, stream: int) -> bytes:
        self.require_no_capture(stream)
        data = ctypes.create_string_buffer(nbytes)
        self.call("cuMemcpyDtoHAsync", ctypes.addressof(data), address, nbytes, stream)
        self.synchronize(stream)
        return data.raw

    def read_later(self, address: int, nbytes: int, stream: int) -> Callable[[], bytes]:
        return self._mailboxes.post(address, nbytes, stream)

    def pinned_word(self) -> ctypes.c_int32:
        return self._mailboxes.word()

    def send(self, word: ctypes.c_int32, address: int, stream: int) -> None:
        self.call("cuMemcpyDtoHAsync", ctypes.addressof(word), address, ctypes.sizeof(word), stream)

    def write(self, address: int, data: bytes, stream: int) -> None:
        self.require_no_capture(stream)
        self.call("cuMemcpyHtoDAsync", address, data, len(data), stream)
        self.synchronize(stream)

    def is_capturing(self, stream: int) -> bool:
        return bool(stream and self.call("cuStreamIsCapturing", stream))

    def synchronize(self, stream: int) -> None:
        self.call("cuStreamSynchronize", stream)
