"""One view of the callers' arrays, whichever library made them. No library is imported until its array is seen."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from retrograde.errors import ArgumentError
from retrograde.ir.numbers import Number, from_bytes
from retrograde.ir.types import Scalar
from retrograde.runtime.device import CPU, Allocation, get_device

Shape = tuple[int, ...]

SCALARS = {scalar.dtype: scalar for scalar in reversed(Scalar)}  # reversed, so that uint64 is not the pointer

ITEM_SIZES = {
    name: size
    for size, names in {
        1: "bool int8 uint8",
        2: "int16 uint16 float16 bfloat16",
        4: "int32 uint32 float32 complex32",
        8: "int64 uint64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}


def dense_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


def is_dense(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape), strict=True))


def element_strides(shape: Shape, byte_strides: Shape, itemsize: int) -> Shape:
    if any(stride % itemsize and extent > 1 for extent, stride in zip(shape, byte_strides, strict=True)):
        raise ArgumentError(f"an array's strides {byte_strides} are not multiples of its item size, {itemsize}")
    return tuple(stride // itemsize for stride in byte_strides)


class Array:
    """Where an array's elements are. It keeps the array alive. Each library has a subclass; `view` picks it."""

    __slots__ = ("address", "contiguous", "device", "dtype", "nbytes", "object", "writable")

    address: int  # of the element whose indices are all 0
    contiguous: bool  # in C order
    device: int  # a GPU's ordinal, or CPU
    dtype: str  # NumPy's name for it, or "struct"
    nbytes: int  # elements times item size
    object: Any
    writable: bool
    synchronous: ClassVar[bool] = False  # its library does not order its work on `stream()`, so a call must wait

    @property
    def shape(self) -> Shape:
        return tuple(self.object.shape)

    @property
    def strides(self) -> Shape:
        """In elements."""
        return element_strides(self.shape, self.object.strides, self.itemsize)

    @property
    def itemsize(self) -> int:
        return int(self.object.dtype.itemsize)

    def extent(self) -> tuple[int, int]:
        """The lowest address of any element, and the first address past them all."""
        if self.contiguous or not self.nbytes:
            return self.address, self.address + self.nbytes
        itemsize = self.itemsize
        reaches = [(extent - 1) * stride * itemsize for extent, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.address + low, self.address + high + itemsize

    def stream(self) -> int:
        """The handle of the library's current stream on this array's device."""
        return 0

    def note_write(self) -> None:
        """Tells its library, if that keeps count, that its elements are being changed."""

    def for_kernel(self) -> Array:
        """What a kernel's pointer takes: this, unless its library and not the caller chose an order in memory."""
        return self

    def item(self, stream: int | None = None) -> Number | complex | None:
        """The first element, once the work on `stream` is done. None if it is not a number."""
        is_complex = self.dtype.startswith("complex")
        scalar = SCALARS.get(f"float{4 * self.itemsize}" if is_complex else self.dtype)
        if scalar is None:
            return None
        data = get_device(self.device).read(self.address, self.itemsize, self.stream() if stream is None else stream)
        first = from_bytes(data[: scalar.size], scalar)
        return complex(first, from_bytes(data[scalar.size :], scalar)) if is_complex else first

    def empty(
        self, shape: Shape, dtype: str | None = None, strides: Shape | None = None, stream: int | None = None
    ) -> Array:
        """A new array of this one's library and device, and by default its dtype, for use on `stream`.

        `strides` must leave no gaps. A library that has no strides ignores them, so read the result's.
        """
        raise ArgumentError(f"cannot make a new array like a {type(self.object).__name__}")

    def empty_like(self, stream: int | None = None) -> Array:
        """A new contiguous array of this one's shape and dtype."""
        return self.empty(self.shape, stream=stream)

    def allocate(self, nbytes: int, stream: int) -> Allocation:
        """Scratch on this array's device, from its library's pool if it has one."""
        return get_device(self.device).allocate(nbytes, stream)


_dtype_names: dict[Any, str] = {}


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy dtype. Asking NumPy each time would take microseconds."""
    name = _dtype_names.get(dtype)
    if name is None:
        name = _dtype_names[dtype] = "struct" if dtype.names else dtype.name if dtype.isnative else dtype.str
    return name


def numpy_dtype(name: str) -> Any:
    import numpy

    if name != "bfloat16":
        return numpy.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentError("NumPy needs ml_dtypes for bfloat16 arrays: pip install ml_dtypes") from None
    return numpy.dtype(ml_dtypes.bfloat16)


def _restrided(module: Any, shape: Shape, dtype: Any, strides: Shape | None) -> Any:
    if strides is None:
        return module.empty(shape, dtype)
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    dense = module.empty([shape[axis] for axis in order], dtype)
    return dense.transpose([order.index(axis) for axis in range(len(shape))])


class NumpyArray(Array):
    __slots__ = ()

    def __init__(self, array: Any) -> None:
        flags = array.flags
        self.object, self.address, self.device, self.nbytes = array, array.ctypes.data, CPU, array.nbytes
        self.dtype, self.contiguous, self.writable = dtype_name(array.dtype), flags.c_contiguous, flags.writeable

    def empty(
        self, shape: Shape, dtype: str | None = None, strides: Shape | None = None, stream: int | None = None
    ) -> Array:
        kind = numpy_dtype(dtype) if dtype else self.object.dtype
        return NumpyArray(_restrided(sys.modules["numpy"], shape, kind, strides))


class CupyArray(Array):
    __slots__ = ()

    def __init__(self, array: Any) -> None:
        memory = array.data
        self.object, self.address, self.device, self.nbytes = array, memory.ptr, memory.device_id, array.nbytes
        self.dtype, self.contiguous, self.writable = dtype_name(array.dtype), array.flags.c_contiguous, True

    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.device).ptr)

    def _on(self, stream: int | None) -> AbstractContextManager[object]:
        if stream is None or stream == self.stream():
            return nullcontext()
        context: AbstractContextManager[object] = sys.modules["cupy"].cuda.ExternalStream(stream, self.device)
        return context

    def empty(
        self, shape: Shape, dtype: str | None = None, strides: Shape | None = None, stream: int | None = None
    ) -> Array:
        cupy, kind = sys.modules["cupy"], numpy_dtype(dtype) if dtype else self.object.dtype
        try:
            with self.object.device, self._on(stream):
                return CupyArray(_restrided(cupy, shape, kind, strides))
        except cupy.cuda.memory.OutOfMemoryError:
            raise get_device(self.device).out_of_memory(math.prod(shape) * kind.itemsize) from None

    def allocate(self, nbytes: int, stream: int) -> Allocation:
        scratch = self.empty((nbytes,), "uint8", stream=stream)
        return scratch.address, lambda _: scratch  # holding the array is what keeps the memory


class JaxArray(Array):
    """Always read-only to callers. One from `empty` is filled before JAX or the caller can look at it."""

    __slots__ = ("_strides",)
    synchronous = True

    def __init__(self, array: Any) -> None:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentError("a traced JAX array has no memory; under jit, grad or vmap use rg.jax.function")
        if array.is_deleted():
            raise ArgumentError("a JAX array has been deleted or donated")
        place, *others = array.devices()
        if others or place.platform not in ("cpu", "gpu"):
            raise ArgumentError("a JAX array must lie on one CPU or GPU; under shard_map use rg.jax.function")
        self.object, self.address = array, array.block_until_ready().unsafe_buffer_pointer()
        self.device = CPU if place.platform == "cpu" else place.local_hardware_id
        self.dtype, self.nbytes, self.writable = dtype_name(array.dtype), array.nbytes, False
        shape = self.shape
        order = array.format.layout.major_to_minor if len(shape) > 1 else range(len(shape))
        strides = dict(zip(order, dense_strides([shape[axis] for axis in order]), strict=True))
        self._strides = tuple(strides[axis] for axis in range(len(shape)))
        self.contiguous = is_dense(shape, self._strides)

    @property
    def strides(self) -> Shape:
        return self._strides

    def for_kernel(self) -> Array:
        from jax.experimental.layout import Format, Layout

        jax, row_major = sys.modules["jax"], Layout(tuple(range(len(self.shape))))
        with jax.ensure_compile_time_eval():
            return JaxArray(jax.device_put(self.object, Format(row_major, self.object.sharding)))

    def empty(
        self, shape: Shape, dtype: str | None = None, strides: Shape | None = None, stream: int | None = None
    ) -> Array:
        jax, dtype = sys.modules["jax"], dtype or self.dtype
        if jax.dtypes.canonicalize_dtype(dtype).name != dtype:
            raise ArgumentError(f"JAX makes {dtype} arrays only after jax.config.update('jax_enable_x64', True)")
        # A transfer or a computation, never a constant that JAX might share with another array.
        (place,) = self.object.devices()
        with jax.ensure_compile_time_eval():
            fresh = JaxArray(jax.numpy.zeros(shape, dtype, device=place).copy())
        fresh.writable = True
        return fresh


_adapters: dict[type, Callable[[Any], Array] | None] = {}


def _find_adapter(kind: type) -> Callable[[Any], Array] | None:
    def is_a(library: str, *path: str) -> bool:
        base: Any = sys.modules.get(library)
        for name in path:
            base = getattr(base, name, None)
        return base is not None and issubclass(kind, base)

    if issubclass(kind, Array):
        return lambda array: array
    if is_a("numpy", "ndarray"):
        return NumpyArray
    if is_a("torch", "Tensor"):
        from retrograde.runtime.arrays.torch import TorchArray

        return TorchArray
    if is_a("cupy", "ndarray"):
        return CupyArray
    if is_a("jax", "Array") or is_a("jax", "core", "Tracer") or hasattr(kind, "unsafe_buffer_pointer"):
        return JaxArray
    return None


def view(value: Any) -> Array | None:
    """The adapter for an array; None for anything else, such as a Python or NumPy scalar."""
    try:
        adapter = _adapters[type(value)]
    except KeyError:
        adapter = _adapters[type(value)] = _find_adapter(type(value))
    if adapter is not None:
        return adapter(value)
    if hasattr(value, "__cuda_array_interface__") or hasattr(value, "__dlpack__"):
        from retrograde.runtime.arrays.foreign import ForeignArray

        return ForeignArray(value)
    return None
