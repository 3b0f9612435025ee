"""The CUDA back end. All work happens in the device's primary context, which the array libraries use too."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from retrograde.errors import ArgumentError
from retrograde.ir.numbers import Number
from retrograde.ir.types import BF16
from retrograde.plan.plan import RESERVE_BYTES, KernelCode, Triple
from retrograde.plan.target import Target
from retrograde.runtime.cuda import driver
from retrograde.runtime.cuda.nvrtc import compile_cubin
from retrograde.runtime.cuda.textures import texel_scale
from retrograde.runtime.device import Allocation, CompiledKernel, Device, layout, packable
from retrograde.runtime.memo import unlocked_cached_property

_CONFIG = "@7IQ16xQ"  # a CUlaunchConfig with no attributes, then the size of the parameters that follow it
_HEAD = struct.calcsize(_CONFIG)
_MOST_PARAMETER_BYTES = 32764
_REGISTERS = 1 << 16  # of a block
_THREADS_TOGETHER, _REGISTERS_TOGETHER = 128, 8  # they are given out to four warps at once, eight for each thread
_POOL_KEEPS = 256 << 20
_PER_THREAD_STREAM, _MOST_RESERVES, _MAILBOXES = 2, 64, 1 << 14
_GRID_CONSTANTS = 700  # the first architecture that reads a parameter in place


class _LaunchBuffer(threading.local):
    """Each thread packs a launch into memory of its own, so that the driver call has nothing left to convert."""

    def __init__(self) -> None:
        memory, context = (ctypes.c_uint64 * ((_HEAD + _MOST_PARAMETER_BYTES) // 8 + 1))(), ctypes.c_void_p()
        start = ctypes.addressof(memory)
        extra = (ctypes.c_void_p * 5)(1, start + _HEAD, 2, start + _HEAD - 8, 0)  # CU_LAUNCH_PARAM_BUFFER_*
        self.parts = memory, ctypes.byref(memory), ctypes.byref(extra), context, ctypes.byref(context)


_buffer = _LaunchBuffer()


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
        self._reserves: dict[int, int] = {}  # by stream
        self._kernels: dict[KernelCode, CompiledKernel] = {}  # never unloaded: a captured graph may still name one

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call("cuDeviceGetAttribute", attribute, self._handle))

    def in_context(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call `function` in this device's context, and leave the thread's own as it was."""
        _, _, _, context, context_pointer = _buffer.parts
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
        if code not in self._kernels:
            is_plain = not (code.texel_scales or (code.by_value and self.target.architecture >= _GRID_CONSTANTS))
            self._kernels.setdefault(code, CudaKernel(code, self) if is_plain else _Completed(code, self))
        return self._kernels[code]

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

    def write(self, address: int, data: bytes, stream: int) -> None:
        self.require_no_capture(stream)
        self.call("cuMemcpyHtoDAsync", address, data, len(data), stream)
        self.synchronize(stream)

    def is_capturing(self, stream: int) -> bool:
        return bool(stream and self.call("cuStreamIsCapturing", stream))

    def reserve(self, stream: int) -> int:
        if stream == _PER_THREAD_STREAM or self.is_capturing(stream):  # two launches could then share one
            return 0
        if stream not in self._reserves:
            flags, address = driver.api().CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL, 0
            if len(self._reserves) < _MOST_RESERVES and self._attribute("CONCURRENT_MANAGED_ACCESS"):
                failed, address = self.in_context(driver.api().cuMemAllocManaged, RESERVE_BYTES, flags)
                address = 0 if failed else address
            self._reserves.setdefault(stream, int(address))
        return self._reserves[stream]

    @unlocked_cached_property
    def _mailboxes(self) -> Iterator[int]:
        start = int(self.call("cuMemAllocHost", 4 * _MAILBOXES))
        return itertools.cycle(range(start, start + 4 * _MAILBOXES, 4))

    def mailbox(self) -> ctypes.c_int32:
        mailbox = ctypes.c_int32.from_address(next(self._mailboxes))
        mailbox.value = 0
        return mailbox

    def post(self, address: int, mailbox: ctypes.c_int32, stream: int) -> None:
        self.call("cuMemcpyDtoHAsync", ctypes.addressof(mailbox), address, 4, stream)

    def synchronize(self, stream: int) -> None:
        self.call("cuStreamSynchronize", stream)


class CudaKernel(CompiledKernel):
    def __init__(self, code: KernelCode, device: CudaDevice, arrays: Sequence[int] = ()) -> None:
        """`arrays` has the bytes of each array that it takes by value, after its parameters."""
        self.code, self._device, format = code, device, _CONFIG + layout(code.params)
        for size in arrays:
            format += f"{-struct.calcsize(format) % 16}x{size}s{-size % 16}x"
        packer = struct.Struct(format)
        self._pack, self._size = packer.pack_into, packer.size - _HEAD
        self._has_bfloat16 = BF16 in code.params
        self._load()

    def _load(self, most_registers: int = 0) -> None:
        code, device = self.code, self._device
        module = device.call("cuModuleLoadData", compile_cubin(code, device.architecture, most_registers))
        self._function = device.call("cuModuleGetFunction", module, code.name.encode())
        self._handle = ctypes.c_void_p(int(self._function))
        self._most_threads = self._attribute("MAX_THREADS_PER_BLOCK")
        self._most_shared = device.target.shared_per_block - self._attribute("SHARED_SIZE_BYTES")
        self._allowed_shared = self._attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        self._resident: dict[tuple[int, int], int] = {}

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(self._device.call("cuFuncGetAttribute", attribute, self._function))

    def _allow_shared(self, shared: int) -> None:
        if shared > self._most_shared:
            raise ArgumentError(
                f"{self.code.name} needs {shared:,} bytes of dynamic shared memory, "
                f"but only {self._most_shared:,} fit on this GPU"
            )
        attribute = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._device.call("cuFuncSetAttribute", self._function, attribute, self._most_shared)
        self._allowed_shared = self._most_shared

    def prepare(self, block: Triple, shared: int) -> None:
        if math.prod(block) > self._most_threads:  # a forward is compiled before its block is known
            threads = -(-math.prod(block) // _THREADS_TOGETHER) * _THREADS_TOGETHER
            self._load(_REGISTERS // threads // _REGISTERS_TOGETHER * _REGISTERS_TOGETHER)
        if shared > self._allowed_shared:
            self._allow_shared(shared)

    def launch(self, grid: Triple, block: Triple, shared: int, values: Sequence[Any], stream: int) -> None:
        if shared > self._allowed_shared:
            self._allow_shared(shared)
        memory, config, extra, context, context_pointer = _buffer.parts
        if self._has_bfloat16:
            self._pack(memory, 0, *grid, *block, shared, stream, self._size, *self._packable(values))
        else:
            try:
                self._pack(memory, 0, *grid, *block, shared, stream, self._size, *values)
            except (struct.error, OverflowError):
                self._pack(memory, 0, *grid, *block, shared, stream, self._size, *self._packable(values))
        device = self._device
        device.get_context(context_pointer)
        if context.value == device.context:
            result = device.launch_kernel(config, self._handle, None, extra if values else None)
        else:
            result = device.in_context(device.launch_kernel, config, self._handle, None, extra if values else None)
        if result:
            self.prepare(block, shared)
            raise driver.failure(result, f"to launch {self.code.name} on a grid of {grid} and blocks of {block}")

    def _packable(self, values: Sequence[Any]) -> list[Any]:
        params = self.code.params
        return [*packable(params, values[: len(params)]), *values[len(params) :]]

    def resident_blocks(self, threads: int, shared: int) -> int:
        count = self._resident.get((threads, shared))
        if count is None:
            self.prepare((threads, 1, 1), shared)
            each = self._device.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", self._function, threads, shared)
            count = self._resident[threads, shared] = max(1, each) * self._device.processors
        return count


class _Completed(CompiledKernel):
    """A kernel that takes what is looked up at each launch: its textures' scales, and the values of its constants."""

    def __init__(self, code: KernelCode, device: CudaDevice) -> None:
        self.code, self._device = code, device
        if code.by_value and device.target.architecture >= _GRID_CONSTANTS:
            text, self._arrays = code.by_value
            self._usual = CudaKernel(code._replace(text=text), device, [size for _, size in self._arrays])
        else:
            self._arrays, self._usual = (), CudaKernel(code, device)

    @unlocked_cached_property
    def _by_address(self) -> CudaKernel:
        """For constants whose values only the device has."""
        return CudaKernel(self.code, self._device)

    def launch(self, grid: Triple, block: Triple, shared: int, values: Sequence[Number], stream: int) -> None:
        device, values = self._device, list(values)
        for at, axis in self.code.texel_scales:
            values[at] = device.in_context(texel_scale, values[at], axis)
        arrays = [device.constants.get(int(values[at])) for at, _ in self._arrays]
        if all(arrays):
            self._usual.launch(grid, block, shared, [*values, *arrays], stream)
        else:
            self._by_address.prepare(block, shared)
            self._by_address.launch(grid, block, shared, values, stream)

    def prepare(self, block: Triple, shared: int) -> None:
        self._usual.prepare(block, shared)

    def resident_blocks(self, threads: int, shared: int) -> int:
        return self._usual.resident_blocks(threads, shared)
