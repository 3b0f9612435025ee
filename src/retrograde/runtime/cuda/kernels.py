"""A compiled kernel on a GPU, and its launch."""

from __future__ import annotations

import ctypes
import math
import struct
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from retrograde.errors import ArgumentError
from retrograde.ir.numbers import Number
from retrograde.ir.types import BF16
from retrograde.plan.plan import KernelCode, Triple
from retrograde.runtime.cuda import driver
from retrograde.runtime.cuda.nvrtc import compile_cubin
from retrograde.runtime.cuda.textures import texel_scale
from retrograde.runtime.device import CompiledKernel, layout, packable
from retrograde.runtime.memo import unlocked_cached_property

if TYPE_CHECKING:
    from retrograde.runtime.cuda.backend import CudaDevice

_CONFIG = "@7IQ16xQ"  # a CUlaunchConfig with no attributes, then the size of the parameters that follow it
_HEAD = struct.calcsize(_CONFIG)
_MOST_PARAMETER_BYTES = 32764
_REGISTERS = 1 << 16  # of a block
_THREADS_TOGETHER, _REGISTERS_TOGETHER = 128, 8  # they are given out to four warps at once, eight for each thread
_GRID_CONSTANTS = 700  # the first architecture that reads a parameter in place


class _LaunchBuffer(threading.local):
    """Each thread packs a launch into memory of its own, so that the driver call has nothing left to convert."""

    def __init__(self) -> None:
        memory, context = (ctypes.c_uint64 * ((_HEAD + _MOST_PARAMETER_BYTES) // 8 + 1))(), ctypes.c_void_p()
        start = ctypes.addressof(memory)
        extra = (ctypes.c_void_p * 5)(1, start + _HEAD, 2, start + _HEAD - 8, 0)  # CU_LAUNCH_PARAM_BUFFER_*
        self.parts = memory, ctypes.byref(memory), ctypes.byref(extra), context, ctypes.byref(context)


launch_buffer = _LaunchBuffer()


def load_kernel(code: KernelCode, device: CudaDevice) -> CompiledKernel:
    return _Completed(code, device) if code.texel_scales or code.by_value else CudaKernel(code, device)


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
        memory, config, extra, context, context_pointer = launch_buffer.parts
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
