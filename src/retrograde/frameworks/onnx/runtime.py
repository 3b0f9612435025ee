"""DivGrad in ONNX Runtime: csrc/onnx/library.cpp calls back with the session's own buffers and stream."""

from __future__ import annotations

import ctypes
import functools
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from retrograde import ops
from retrograde.errors import ArgumentError, Error
from retrograde.runtime.arrays.borrowed import BorrowedArray
from retrograde.runtime.arrays.views import Array, Shape
from retrograde.runtime.cpu.cxx import C_LIBRARY_ONLY, library_image, loading
from retrograde.runtime.device import INCLUDE

_OLDEST = (1, 17)  # which tells operators of one name apart by their types
_DTYPES = {1: "float32", 10: "float16", 11: "float64"}
_registered: weakref.WeakSet[Any] = weakref.WeakSet()


class _OrtTensor(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_size_t),
        ("rank", ctypes.c_size_t),
        ("shape", ctypes.c_int64 * 64),
        ("type", ctypes.c_int),
    )


class _OrtRun(ctypes.Structure):
    _fields_ = (
        ("inputs", _OrtTensor * 3),
        ("outputs", ctypes.c_size_t * 2),
        ("needed", ctypes.c_bool * 2),
        ("stream", ctypes.c_size_t),
        ("device", ctypes.c_int),
        ("failure", ctypes.c_char * 1024),
    )


class _SessionArray(BorrowedArray):
    __slots__ = ("_stream",)

    def __init__(self, shape: Sequence[int], dtype: str, device: int, address: int, stream: int) -> None:
        super().__init__(shape, dtype, device, address)
        self._stream = stream

    def stream(self) -> int:
        return self._stream

    def empty(
        self, shape: Shape, dtype: str | None = None, strides: Shape | None = None, stream: int | None = None
    ) -> Array:
        """Only a description, as the session allocates the results."""
        return BorrowedArray(shape, dtype or self.dtype, self.device)


def _compute(pointer: Any) -> None:
    run = pointer.contents
    dy, a, b = (
        _SessionArray(tensor.shape[: tensor.rank], _DTYPES[tensor.type], run.device, tensor.address, run.stream)
        for tensor in run.inputs
    )
    outputs = [address for address, needed in zip(run.outputs, run.needed, strict=True) if needed]
    try:
        ops._operator("div_grad")._pullback(dy, (a, b), tuple(run.needed), out=outputs)
        run.failure = b""
    except Error as error:
        run.failure = str(error).encode()[:1023]


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.POINTER(_OrtRun))(_compute)


@functools.cache
def _library() -> IO[bytes]:
    """A file that lasts as long as the process, since ONNX Runtime loads a library only by its path."""
    name, text = "the operators for ONNX Runtime", Path(INCLUDE, "onnx", "library.cpp").read_text(encoding="utf-8")
    with loading(name):
        file = tempfile.NamedTemporaryFile(prefix="retrograde-onnx-", suffix=".so")  # noqa: SIM115
        file.write(library_image(name, text, ("-O1", *C_LIBRARY_ONLY)))
        file.flush()
        ctypes.CDLL(file.name).set_compute(_CALLBACK)
    return file


def register(options: Any) -> None:
    """Gives each session that is made with these `onnxruntime.SessionOptions` the operator com.microsoft::DivGrad."""
    runtime = sys.modules.get("onnxruntime")
    if runtime is None or not isinstance(options, runtime.SessionOptions):
        raise ArgumentError(f"rg.onnx.register takes an onnxruntime.SessionOptions, got {type(options).__name__}")
    if tuple(map(int, runtime.__version__.split(".")[:2])) < _OLDEST:
        raise Error(f"rg.onnx.register needs ONNX Runtime {'.'.join(map(str, _OLDEST))}, got {runtime.__version__}")
    if options not in _registered:
        options.register_custom_ops_library(_library().name)
        _registered.add(options)
