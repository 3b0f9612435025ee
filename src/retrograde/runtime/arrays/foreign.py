"""Arrays of any other library, read through the CUDA array interface or DLPack."""

from __future__ import annotations

import ctypes
import math
import weakref
from typing import Any

import numpy

from retrograde.errors import ArgumentError
from retrograde.runtime.arrays.views import (
    Array,
    NumpyArray,
    Shape,
    dense_strides,
    dtype_name,
    element_strides,
    is_dense,
    numpy_dtype,
)
from retrograde.runtime.device import CPU, get_device

_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # plain and pinned; plain and managed
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = 6
_LEGACY_STREAM = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dlpack_place(capsule: object) -> tuple[int, int]:
    """The device and the address of the array in a capsule from before DLPack 1.0."""
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return CPU if tensor.device_type in _DLPACK_HOST else tensor.device_id, tensor.data + tensor.byte_offset


class GpuArray:
    """A result for a caller whose library offers no way to make one. It has the CUDA array interface."""

    def __init__(self, shape: Shape, dtype: Any, device: int, stream: int) -> None:
        self.shape, self.dtype = shape, dtype
        address, free = get_device(device).allocate_lasting(max(1, math.prod(shape) * dtype.itemsize))
        weakref.finalize(self, free, address).atexit = False
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "descr": dtype.descr,
            "data": (address, False),
            "stream": stream or _LEGACY_STREAM,
        }


class ForeignArray(Array):
    __slots__ = ("_capsule", "_itemsize", "_shape", "_stream", "_strides")
    synchronous = True
    _itemsize: int

    def __init__(self, array: Any) -> None:
        self.object, self._stream = array, 0
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is None:
            self._read_dlpack(array)
        else:
            self._read_interface(interface)
        self.nbytes = math.prod(self._shape) * self._itemsize
        self.contiguous = is_dense(self._shape, self._strides)

    def _read_interface(self, interface: dict[str, Any]) -> None:
        from retrograde.runtime.cuda.driver import device_holding

        if interface.get("mask") is not None:
            raise ArgumentError("a masked array cannot be passed to a kernel")
        dtype = numpy.dtype(interface["typestr"])
        self.address, read_only = interface["data"]
        self.writable, self._shape, self._itemsize = not read_only, tuple(interface["shape"]), dtype.itemsize
        self.dtype = "struct" if dtype.kind == "V" else dtype_name(dtype)
        strides = interface.get("strides")
        self._strides = element_strides(self._shape, strides, dtype.itemsize) if strides else dense_strides(self._shape)
        self.device = device_holding(self.address) if self.address else 0
        self._stream = interface.get("stream") or 0
        if self._stream and self.address:  # the call may run on another array's stream
            get_device(self.device).synchronize(self._stream)

    def _read_dlpack(self, array: Any) -> None:
        try:
            try:
                capsule = array.__dlpack__(max_version=(1, 0))
            except TypeError:  # a producer from before DLPack 1.0
                capsule = array.__dlpack__()
        except BufferError as error:
            raise ArgumentError(f"a {type(array).__name__} cannot be read through DLPack: {error}") from None
        self._capsule, name = capsule, _capsule_name(capsule)  # left unconsumed, it frees itself
        if name == b"dltensor_versioned":
            versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
            tensor, self.writable = versioned.tensor, not versioned.flags & 3  # read-only, or a copy
        else:
            tensor, self.writable = _Tensor.from_address(_capsule_pointer(capsule, name)), True
        if tensor.device_type not in _DLPACK_HOST + _DLPACK_CUDA:
            raise ArgumentError(f"an array must be on the CPU or a CUDA device, not DLPack's {tensor.device_type}")
        self.device = CPU if tensor.device_type in _DLPACK_HOST else tensor.device_id
        self.address, self._itemsize = tensor.data + tensor.byte_offset, max(1, tensor.bits * tensor.lanes // 8)
        kind = "bool" if tensor.code == _DLPACK_BOOL else f"{_DLPACK_KINDS.get(tensor.code, 'opaque')}{tensor.bits}"
        self.dtype = kind if tensor.lanes == 1 else f"{kind}x{tensor.lanes}"
        self._shape = tuple(tensor.shape[: tensor.ndim])
        self._strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(self._shape)
        get_device(self.device).synchronize(0)  # the producer made only the default stream wait

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def strides(self) -> Shape:
        return self._strides

    @property
    def itemsize(self) -> int:
        return self._itemsize

    def stream(self) -> int:
        return self._stream

    def empty(
        self, shape: Shape, dtype: str | None = None, strides: Shape | None = None, stream: int | None = None
    ) -> Array:
        dtype = dtype or self.dtype
        if hasattr(self.object, "__array_namespace__"):
            library = self.object.__array_namespace__()
            return ForeignArray(library.empty(shape, dtype=getattr(library, dtype), device=self.object.device))
        kind = numpy.dtype(f"V{self._itemsize}") if dtype == "struct" else numpy_dtype(dtype)
        if self.device == CPU:
            return NumpyArray(numpy.empty(shape, kind))
        fresh = ForeignArray(GpuArray(shape, kind, self.device, self._stream if stream is None else stream))
        fresh.dtype = dtype  # the interface has no name for bfloat16
        return fresh
