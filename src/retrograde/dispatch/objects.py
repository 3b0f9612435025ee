"""C++ objects in host memory, to and from Python values."""

from __future__ import annotations

from retrograde.dispatch.arguments import Arguments, binder, mismatch
from retrograde.errors import ArgumentError
from retrograde.ir.numbers import from_bytes, to_bytes
from retrograde.ir.types import POINTER, ArrayType, CType, PointerType, Scalar, StructType, leaves, scalars_in, size_of
from retrograde.runtime.arrays.views import view
from retrograde.runtime.device import get_device


def decode(ctype: CType, data: bytes, offset: int = 0) -> object:
    """A number, a tuple for a vector or an array, a complex number, or a dict for a struct."""
    if isinstance(ctype, ArrayType):
        stride = size_of(ctype.element)
        return tuple(decode(ctype.element, data, offset + index * stride) for index in range(ctype.length))
    if not isinstance(ctype, StructType):
        scalar = ctype if isinstance(ctype, Scalar) else POINTER
        return from_bytes(data[offset : offset + scalar.size], scalar)
    if ctype.kind in ("vector", "complex"):
        parts = [decode(leaf.type, data, offset + leaf.offset) for leaf in leaves(ctype)]
        return complex(*parts) if ctype.kind == "complex" else tuple(parts)  # type: ignore[call-overload]
    return {field.name: decode(field.type, data, offset + field.offset) for field in ctype.fields}


def ones(ctype: CType) -> bytes:
    """An object whose floats are 1, and all else 0."""
    data = bytearray(size_of(ctype) or 1)
    for _, offset, scalar in leaves(ctype):
        if isinstance(scalar, Scalar) and scalar.is_float:
            data[offset : offset + scalar.size] = to_bytes(1.0, scalar)
    return bytes(data)


def encode(name: str, ctype: CType, value: object) -> bytes:
    """The bytes of an object that is given as an argument would be, or as an array, which may be shorter."""
    if POINTER in scalars_in(ctype):
        raise ArgumentError(f"'{name}' holds a pointer, so it cannot be set: pass the array as a kernel's argument")
    call, size = Arguments(), size_of(ctype)
    if not isinstance(ctype, Scalar) and view(value) is not None:
        element: CType = ctype
        while isinstance(element, ArrayType):
            element = element.element
        binder(name, PointerType(element))(call, value)
        if not 0 < call.sizes[0] <= size:
            raise mismatch(f"'{name}'", f"an array of 1 to {size} bytes", value)
        return get_device(call.device).read(int(call.values[0]), call.sizes[0], call.stream)
    binder(name, ctype)(call, value)
    data = bytearray(size)
    for leaf, number in zip(leaves(ctype), call.values, strict=True):
        assert isinstance(leaf.type, Scalar)
        data[leaf.offset : leaf.offset + leaf.type.size] = to_bytes(number, leaf.type)
    return bytes(data)
