"""PyTorch's tensors. Every call here is counted in tenths of a microsecond, hence PyTorch's raw entry points."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from retrograde.errors import ArgumentError
from retrograde.runtime.arrays.views import Array, Shape
from retrograde.runtime.device import CPU, Allocation, get_device

NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
DTYPES = {name: dtype for dtype, name in NAMES.items()}
_native: Any = torch._C


def stream_getter(device: int) -> Callable[[], int]:
    """Gives the device's current stream whenever it is called."""
    return int if device == CPU else functools.partial(_native._cuda_getCurrentRawStream, device)


def layout_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Says of as many tensors whether they have these ones' types, devices, shapes, strides and lazy signs."""
    with contextlib.suppress(AttributeError, TypeError):  # it is private, and five times as fast
        guards = _native._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guards.check
        if check(*tensors):  # it takes no tensor twice
            return check
    wanted = _layouts(*tensors)
    return lambda *others: _layouts(*others) == wanted


def _layouts(*tensors: torch.Tensor) -> list[object]:
    return [(t.dtype, t.device, t.shape, t.stride(), t.is_neg(), t.is_conj()) for t in tensors]


def _refuse_tracing() -> None:
    """`make_fx` would record a tensor's allocation, and not what fills it."""
    if _native._len_torch_dispatch_stack() and _native._get_dispatch_mode(_native._TorchDispatchModeKey.PROXY):
        raise ArgumentError("PyTorch is tracing this call, and cannot record its writes: use rg.torch.function")


def note_writes(tensors: Sequence[torch.Tensor]) -> None:
    _refuse_tracing()
    _native._increment_version(tensors)


class TorchArray(Array):
    """A tensor with a lazy conjugation or negation is read through a copy, and cannot be written."""

    __slots__ = ()

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype = dtype = NAMES[tensor.dtype]
        self.writable = True
        if tensor.is_neg() or (dtype[0] == "c" and tensor.is_conj()):
            tensor, self.writable = tensor.detach().resolve_conj().resolve_neg(), False
        self.object = tensor
        if tensor.is_cuda:
            self.device = tensor.get_device()
        elif tensor.is_cpu:
            self.device = CPU
        else:
            raise ArgumentError(f"a tensor must be on the CPU or a CUDA device, not on '{tensor.device}'")
        try:
            self.address, self.nbytes, self.contiguous = tensor.data_ptr(), tensor.nbytes, tensor.is_contiguous()
        except RuntimeError:
            self.address, self.nbytes = 0, 1
        if not self.address and self.nbytes:
            raise ArgumentError(
                "a tensor has no memory of its own: it is sparse, or is being traced. "
                "Under torch.compile and torch.func use rg.torch.function"
            )

    @property
    def strides(self) -> Shape:
        strides: Shape = self.object.stride()
        return strides

    def stream(self) -> int:
        return 0 if self.device == CPU else _native._cuda_getCurrentRawStream(self.device)

    def note_write(self) -> None:
        note_writes((self.object,))

    def empty(
        self, shape: Shape, dtype: str | None = None, strides: Shape | None = None, stream: int | None = None
    ) -> Array:
        like = self.object
        if stream is not None and self.device != CPU and stream != self.stream():
            external: Any = torch.cuda.ExternalStream
            with torch.cuda.stream(external(stream, like.device) if stream else torch.cuda.default_stream(like.device)):
                return self.empty(shape, dtype, strides)
        kind = DTYPES[dtype or self.dtype]
        try:
            if strides is None:
                return self._fresh(like.new_empty(shape, dtype=kind), True)
            tensor = like.new_empty_strided(shape, strides, dtype=kind)
        except torch.cuda.OutOfMemoryError:
            raise get_device(self.device).out_of_memory(math.prod(shape) * kind.itemsize) from None
        return self._fresh(tensor, tensor.is_contiguous())

    def empty_like(self, stream: int | None = None) -> Array:
        if not self.contiguous or (stream is not None and stream != self.stream()):
            return self.empty(self.shape, stream=stream)
        try:
            return self._fresh(torch.empty_like(self.object), True)
        except torch.cuda.OutOfMemoryError:
            raise get_device(self.device).out_of_memory(self.nbytes) from None

    def _fresh(self, tensor: torch.Tensor, contiguous: bool) -> Array:
        _refuse_tracing()
        fresh = object.__new__(TorchArray)
        fresh.object, fresh.address, fresh.nbytes = tensor, tensor.data_ptr(), tensor.nbytes
        fresh.dtype, fresh.device, fresh.contiguous, fresh.writable = (
            NAMES[tensor.dtype],
            self.device,
            contiguous,
            True,
        )
        return fresh

    def allocate(self, nbytes: int, stream: int) -> Allocation:
        if self.device == CPU:
            return super().allocate(nbytes, stream)
        try:
            if _native._cuda_getDevice() == self.device:
                address = _native._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream)
            else:
                with torch.cuda.device(self.device):
                    address = _native._cuda_cudaCachingAllocator_raw_alloc(nbytes, stream)
        except torch.cuda.OutOfMemoryError:
            raise get_device(self.device).out_of_memory(nbytes) from None
        return address, _native._cuda_cudaCachingAllocator_raw_delete
