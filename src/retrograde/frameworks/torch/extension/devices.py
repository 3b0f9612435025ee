"""Where a wrapper believes its tensors to be, and PyTorch's small enumerations.

In a call that has no tensor on a GPU, the arguments pass for CUDA tensors, and the kernels run on the CPU.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retrograde.errors import SourceError
from retrograde.frameworks.torch.extension.cxx import Text
from retrograde.runtime.device import CPU, get_device

_SCALAR_TYPES = {
    0: "uint8 Byte,int8 Char,int16 Short,int32 Int,int64 Long,float16 Half,float32 Float,float64 Double,"
    "complex32 ComplexHalf,complex64 ComplexFloat,complex128 ComplexDouble,bool Bool",
    15: "bfloat16 BFloat16",
    23: "float8_e5m2 Float8_e5m2,float8_e4m3fn Float8_e4m3fn",
    27: "uint16 UInt16,uint32 UInt32,uint64 UInt64",
}
_NAMES = {at: pair.split() for first, run in _SCALAR_TYPES.items() for at, pair in enumerate(run.split(","), first)}
DTYPES: dict[int, torch.dtype] = {at: getattr(torch, name) for at, (name, _) in _NAMES.items()}
SCALAR_TYPES = {dtype: at for at, dtype in DTYPES.items()}
FORMATS = torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d
DEVICE_TYPES = {"cpu": 0, "cuda": 1, "hip": 6, "meta": 9, "xpu": 12, "mps": 13}
HOST, FIRST_GPU = torch.device("cpu"), torch.device("cuda", 0)


class _Running(threading.local):
    """The call that this thread is in."""

    gpu: torch.device = FIRST_GPU  # what `kCUDA` means
    stand_in: torch.device | None = None  # the device that passes for it, if it is not real
    variables: Any = None  # the device variables that the call has used
    repeat: Any = None  # the `Repeat` that is recording it
    observer: Any = None  # gets each launch's call and tensors


running = _Running()


def forbid_repeat() -> None:
    """The call depends on, or does, more than its arguments' metadata and its launches show."""
    if running.repeat:
        running.repeat.is_faithful = False


def place_call(tensors: list[Tensor], pretends: bool) -> None:
    for tensor in tensors:
        if tensor.is_cuda:
            running.gpu, running.stand_in = tensor.device, None
            return
    if not tensors and torch.cuda.is_available():
        running.gpu, running.stand_in = torch.device("cuda", torch.cuda.current_device()), None
    else:
        stand_in = next((tensor.device for tensor in tensors if tensor.is_meta), HOST)
        running.gpu, running.stand_in = FIRST_GPU, stand_in if pretends else None


def real(device: torch.device) -> torch.device:
    return (running.stand_in or device) if device.type == "cuda" else device


def apparent(tensor: Tensor) -> torch.device:
    device = tensor.device
    return running.gpu if device == running.stand_in else device


def device_of_type(kind: int, index: int) -> torch.device:
    name = next(name for name, number in DEVICE_TYPES.items() if number == kind)
    return device_named(name if index < 0 else f"{name}:{index}")


def device_named(name: str) -> torch.device:
    device = torch.device(str(name))
    return running.gpu if device.type == "cuda" and device.index is None else device


def device_index(device: torch.device) -> int:
    return -1 if device.index is None else device.index


def processors() -> int:
    return get_device(CPU if running.stand_in else running.gpu.index).processors


def dtype_text(scalar_type: int) -> Text:
    return Text(_NAMES[scalar_type][1])


class TensorOptions(NamedTuple):
    """`TensorOptions`."""

    dtype: int | None = None
    device: torch.device | None = None
    memory_format: int | None = None

    @property
    def scalar_type(self) -> int:
        return SCALAR_TYPES[torch.get_default_dtype()] if self.dtype is None else self.dtype

    def __or__(self, other: TensorOptions) -> TensorOptions:
        return TensorOptions(*(mine if theirs is None else theirs for mine, theirs in zip(self, other, strict=True)))  # type: ignore[arg-type]


def strided(options: TensorOptions, layout: int) -> TensorOptions:
    if layout:
        raise SourceError(None, "a sparse tensor is not supported in a wrapper", "Make it in Python.")
    return options
