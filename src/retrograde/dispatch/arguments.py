"""Binds Python arguments to a signature, as the flat numbers and addresses that a plan takes."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_float
from typing import Any

from retrograde.errors import ArgumentError
from retrograde.ir.numbers import Number, convert
from retrograde.ir.types import (
    BOOL,
    F32,
    F64,
    POINTER,
    U8,
    ArrayType,
    CType,
    PointerType,
    Scalar,
    Signature,
    StructType,
    is_untyped,
    leaves,
    sole_scalar,
)
from retrograde.runtime.arrays.views import Array, dtype_name, view
from retrograde.runtime.device import CPU, device_name, get_device
from retrograde.runtime.executor import Replayable
from retrograde.suggestions import suggestion

_COMPLEX = {2: "complex32", 4: "complex64", 8: "complex128"}  # by the size of a part


class Arguments:
    """The arguments of one call, flattened. `values`, `sizes` and `arrays` have an item for each leaf.

    Then come the addresses of the function's variables and of its result, and then any adjoints and seeds.
    """

    def __init__(self, stream: int | None = None) -> None:
        self.values: list[Number] = []
        self.sizes: list[int] = []  # the bytes behind each address; 0 for a number or a null pointer
        self.arrays: list[Array | None] = []  # an empty array and a scalar's array are here too
        self.written: Collection[int] = ()  # the positions last given to `note_writes`
        self.device = CPU
        self.like: Array | None = None  # the first array with a device. Results and scratch come from its library
        self.waits = False  # some array's library does not order its work on the stream
        self.check = False  # a gradient raises at a NaN or an infinity that it makes
        self.replayed: Replayable | None = None  # what was last run on these values
        self.settings: Sequence[object] = ()  # they own the variables' memory
        self._stream, self._first = stream, ""
        self._read_only: tuple[tuple[int, str], ...] = ()

    @property
    def stream(self) -> int:
        """The one that was given, or else the array library's current one."""
        if self._stream is not None:
            return self._stream
        return 0 if self.like is None else self.like.stream()

    def add(self, value: Number, size: int = 0, array: Array | None = None) -> None:
        self.values.append(value)
        self.sizes.append(size)
        self.arrays.append(array)

    def again(self, stream: int | None = None) -> Arguments:
        """A copy that may be added to."""
        twin = copy.copy(self)
        twin.values, twin.sizes, twin.arrays, twin._stream = [*self.values], [*self.sizes], [*self.arrays], stream
        return twin

    def run(self, replayable: Replayable) -> None:
        self.replayed = replayable
        replayable.run(self.values, self.stream, self.like)
        if self.waits:
            replayable.device.synchronize(self.stream)

    @contextmanager
    def scratch(self, place: int, size: int) -> Iterator[int]:
        """Puts the address of new memory at this place among the values, and gives it."""
        address, free = (self.like or get_device(self.device)).allocate(size, self.stream)
        try:
            self.values[place], self.sizes[place] = address, size
            yield address
        finally:
            free(address)

    def add_array(self, label: str, array: Array, size: int) -> None:
        if self.like is None:
            self.like, self.device, self._first = array, array.device, label
        elif array.device != self.device:
            raise ArgumentError(
                f"{label} is on {device_name(array.device)}, but {self._first} is on {device_name(self.device)}: "
                "all arrays must be on one device"
            )
        self.waits |= array.synchronous
        if not array.writable:
            self._read_only += ((len(self.values), label),)
        self.values.append(array.address)
        self.sizes.append(size)
        self.arrays.append(array)

    def note_writes(self, positions: Collection[int]) -> None:
        """Checks that these arrays may be written, and tells their libraries."""
        for position, label in self._read_only:
            if position in positions:
                array = self.arrays[position]
                is_jax = array is not None and type(array.object).__module__.startswith("jax")
                advice = "JAX arrays never change, so use rg.jax.function" if is_jax else "pass a writable copy"
                raise ArgumentError(f"{label} is written, but got a read-only array: {advice}")
        self.written = positions
        for position in positions:
            if position < len(self.arrays) and (array := self.arrays[position]):
                array.note_write()

    def read_number(self, label: str, needs: str, value: object) -> tuple[Any, Array | None]:
        """The Python number in a NumPy scalar or an array of one element, and that array."""
        array = view(value)
        if array is None:
            return (value.item() if hasattr(value, "dtype") and hasattr(value, "item") else value), None
        if array.nbytes != array.itemsize or array.dtype == "struct":
            raise mismatch(label, needs, value)
        return array.item(self._stream), array


Binder = Callable[[Arguments, Any], None]


def describe(value: object) -> str:
    array = view(value)
    if array is not None:
        return f"an array of {array.dtype} with shape {array.shape}"
    if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 256):
        return repr(value)
    return f"a {type(value).__name__}" + (f" of length {len(value)}" if isinstance(value, tuple | list) else "")


def mismatch(label: str, needs: str, value: object) -> ArgumentError:
    return ArgumentError(f"{label} needs {needs}, got {describe(value)}")


def binder(path: str, ctype: CType, role: str = "") -> Binder:
    """A function that adds a value of this type to a call. Errors call it `role` and `path`: "the seed of 'y'"."""
    label = f"{role} '{path}'".lstrip()
    if isinstance(ctype, Scalar):
        return _float_binder(label, ctype) if ctype.is_float else _integer_binder(label, ctype)
    if isinstance(ctype, PointerType):
        return _pointer_binder(label, ctype.pointee)
    if isinstance(ctype, ArrayType):
        items = [binder(f"{path}[{index}]", ctype.element, role) for index in range(ctype.length)]
        return _sequence_binder(label, items)
    if ctype.kind == "accessor":
        return _accessor_binder(label, ctype)
    return _struct_binder(label, ctype, [binder(f"{path}.{field.name}", field.type, role) for field in ctype.fields])


class Binding:
    """Binds the arguments of one signature. Make it once: a call then only runs its binders."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._binders = [binder(parameter.name, parameter.type) for parameter in signature.parameters]
        self._hidden = range(len(signature.variables) + (signature.result is not None))

    def bind(self, arguments: Sequence[object], stream: int | None = None, call: Arguments | None = None) -> Arguments:
        if len(arguments) != len(self._binders):
            names = ", ".join(parameter.name for parameter in self.signature.parameters)
            raise ArgumentError(
                f"{self.signature.name} takes {len(self._binders)} arguments ({names}), got {len(arguments)}"
            )
        call = call or Arguments(stream)
        for bind, argument in zip(self._binders, arguments):  # noqa: B905
            bind(call, argument)
        for _ in self._hidden:  # their addresses depend on the device, which an adjoint may be the first to show
            call.add(0)
        return call


def _float_binder(label: str, scalar: Scalar) -> Binder:
    def bind(call: Arguments, value: Any) -> None:
        if type(value) is float and scalar is F32:
            return call.add(c_float(value).value)
        if type(value) is float and scalar is F64:
            return call.add(value)
        number, array = call.read_number(label, "a real number", value)
        if not isinstance(number, int | float):
            raise mismatch(label, "a real number", value)
        try:
            call.add(convert(number, scalar), 0, array)
        except OverflowError:
            raise mismatch(label, f"a number that fits {scalar.dtype}", value) from None

    return bind


def _integer_binder(label: str, scalar: Scalar) -> Binder:
    lowest, highest, needs = scalar.lowest, scalar.highest, "a bool" if scalar is BOOL else "an integer"

    def bind(call: Arguments, value: Any) -> None:
        if type(value) is not int:
            try:
                value = int(operator.index(call.read_number(label, needs, value)[0]))
            except TypeError:
                raise mismatch(label, needs, value) from None
        if not lowest <= value <= highest:
            raise mismatch(label, f"{needs} that fits {scalar.dtype}, from {lowest} to {highest}", value)
        call.values.append(value)
        call.sizes.append(0)
        call.arrays.append(None)

    return bind


def _dtypes_for(pointee: CType | None) -> tuple[str, ...] | None:
    """The dtypes of the arrays that a pointer takes, the natural one first. None means any."""
    if is_untyped(pointee):
        return None
    scalar = sole_scalar(pointee)
    if scalar is None:
        return "struct", "uint8"  # PyTorch has no structured arrays, so it passes their bytes
    dtypes = [scalar.dtype]
    if isinstance(pointee, StructType):
        if scalar.is_float and pointee.size == 2 * scalar.size:
            dtypes.insert(0 if pointee.kind == "complex" else 1, _COMPLEX[scalar.size])
        dtypes.append("struct")
    if scalar in (BOOL, U8):
        dtypes += ["bool", "uint8"]
    elif scalar.kind == "uint" or scalar is POINTER:
        dtypes.append(scalar.dtype[1:])  # PyTorch can do little with unsigned integers, so its users pass signed ones
    return tuple(dtypes)


def _numpy_layout(dtype: Any, offset: int = 0) -> list[tuple[int, str]]:
    if dtype.subdtype:
        count = dtype.itemsize // max(1, dtype.base.itemsize)
        return [leaf for at in range(count) for leaf in _numpy_layout(dtype.base, offset + at * dtype.base.itemsize)]
    if dtype.names:
        return [leaf for name in dtype.names for leaf in _numpy_layout(dtype[name], offset + dtype.fields[name][1])]
    if dtype.kind == "c":
        return [(offset + at, f"float{4 * dtype.itemsize}") for at in (0, dtype.itemsize // 2)]
    return [] if dtype_name(dtype).startswith("void") else [(offset, dtype_name(dtype))]  # void is padding


def _check_layout(label: str, struct: StructType, array: Array) -> None:
    wanted = [(leaf.offset, (leaf.type if isinstance(leaf.type, Scalar) else POINTER).dtype) for leaf in leaves(struct)]
    dtype: Any = getattr(array.object, "dtype", None)
    given = sorted(_numpy_layout(dtype)) if getattr(dtype, "names", None) else wanted
    if array.itemsize != struct.size or given != wanted:
        wanted_text, given_text = (", ".join(f"{name} at {at}" for at, name in fields) for fields in (wanted, given))
        raise ArgumentError(
            f"{label} needs a structured array laid out as {struct.name}, in {struct.size} bytes ({wanted_text}), "
            f"got one in {array.itemsize} ({given_text}). np.dtype(..., align=True) pads as C++ does"
        )


def _pointer_binder(label: str, pointee: CType | None, strided: bool = False) -> Binder:
    dtypes, element = _dtypes_for(pointee), pointee
    needs = (
        "an array" if dtypes is None else "a structured array" if dtypes[0] == "struct" else f"an array of {dtypes[0]}"
    )
    while isinstance(element, ArrayType):
        element = element.element
    alignment = element.size if isinstance(element, Scalar) else POINTER.size if element else 1
    if isinstance(element, StructType):
        alignment = min(element.alignment, 16)  # no access is wider

    def bind(call: Arguments, value: Any) -> None:
        try:
            array = view(value)
        except ArgumentError as error:
            raise ArgumentError(f"{label}: {error}") from None
        if array is None:
            if value is not None:
                raise mismatch(label, f"{needs} or None", value)
            return call.add(0)
        if not array.nbytes:
            return call.add(0, 0, array)
        if array.dtype == "object" or (dtypes is not None and array.dtype not in dtypes):
            raise mismatch(label, needs, value)
        if array.dtype == "struct" and dtypes is not None and isinstance(pointee, StructType):
            _check_layout(label, pointee, array)
        if array.address % alignment:
            raise ArgumentError(
                f"{label} needs an array aligned to {alignment} bytes, got one at {array.address:#x}: pass a copy"
            )
        if array.contiguous or (array := array.for_kernel()).contiguous:
            return call.add_array(label, array, array.nbytes)
        low, high = array.extent()
        if not strided or low < array.address:
            raise ArgumentError(
                f"{label} needs {'strides that are not negative' if strided else 'a contiguous array'}, got shape "
                f"{array.shape} with strides {array.strides}: pass a contiguous copy"
            )
        call.add_array(label, array, high - low)

    return bind


def _accessor_binder(label: str, accessor: StructType) -> Binder:
    data, sizes, _ = (field.type for field in accessor.fields)
    assert isinstance(data, PointerType) and isinstance(sizes, ArrayType) and isinstance(sizes.element, Scalar)
    bind_data = _pointer_binder(label, data.pointee, strided=True)
    bind_index = _integer_binder(f"each size and stride of {label}", sizes.element)

    def bind(call: Arguments, value: Any) -> None:
        bind_data(call, value)
        array = call.arrays[-1]
        if array is not None and array.nbytes and len(array.shape) != sizes.length:
            raise mismatch(label, f"an array of {sizes.length} dimensions", value)
        has_shape = array is not None and len(array.shape) == sizes.length
        for number in (*array.shape, *array.strides) if array and has_shape else [0] * 2 * sizes.length:
            bind_index(call, number)

    return bind


def _sequence_binder(label: str, items: Sequence[Binder], needs: str = "") -> Binder:
    def bind(call: Arguments, value: Any) -> None:
        given = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(given, tuple | list) or len(given) != len(items):
            raise mismatch(label, needs or f"a tuple of length {len(items)}", value)
        for bind_item, item in zip(items, given, strict=True):
            bind_item(call, item)

    return bind


def _wrong_fields(label: str, struct: str, names: Sequence[str], given: Mapping[Any, Any]) -> ArgumentError:
    for key in given:
        if key not in names:
            return ArgumentError(f"{label}, a {struct}, has no field {key!r}{suggestion(str(key), names)}")
    missing = ", ".join(name for name in names if name not in given)
    return ArgumentError(f"{label} needs every field of {struct}, but lacks {missing}")


def _struct_binder(label: str, struct: StructType, fields: Sequence[Binder]) -> Binder:
    names = [field.name for field in struct.fields]
    needs = {"struct": f"a dict with the keys {', '.join(names)}", "complex": "a complex number"}.get(struct.kind, "")
    bind_in_order, keys = _sequence_binder(label, fields, needs), set(names)
    if struct.kind == "vector" and len(fields) == 1 and isinstance(struct.fields[0].type, ArrayType):
        bind_in_order = fields[0]

    def bind(call: Arguments, value: Any) -> None:
        if isinstance(value, Mapping):
            if value.keys() != keys:
                raise _wrong_fields(label, struct.name, names, value)
            for name, bind_field in zip(names, fields, strict=True):
                bind_field(call, value[name])
            return
        if struct.kind == "complex" and not isinstance(value, tuple | list):
            number, array = call.read_number(label, needs, value)
            if not isinstance(number, int | float | complex):
                raise mismatch(label, needs, value)
            bind_in_order(call, (number.real, number.imag))
            call.arrays[-2] = None if isinstance(number, complex) else array  # a real scalar's array is its real part's
        else:
            bind_in_order(call, value)

    return bind
