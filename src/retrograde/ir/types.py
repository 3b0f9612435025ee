"""The types of IR values, and the C++ layouts that callers' arguments must match."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from typing import Literal, NamedTuple


class Scalar(Enum):
    """The type of an IR value. Structs and arrays exist only in memory."""

    BOOL = ("bool", 1, "bool", "bool")
    I8 = ("int", 1, "signed char", "int8")
    I16 = ("int", 2, "short", "int16")
    I32 = ("int", 4, "int", "int32")
    I64 = ("int", 8, "long long", "int64")
    U8 = ("uint", 1, "unsigned char", "uint8")
    U16 = ("uint", 2, "unsigned short", "uint16")
    U32 = ("uint", 4, "unsigned", "uint32")
    U64 = ("uint", 8, "unsigned long long", "uint64")
    F16 = ("float", 2, "rg::half", "float16")
    BF16 = ("float", 2, "rg::bfloat16", "bfloat16")
    F32 = ("float", 4, "float", "float32")
    F64 = ("float", 8, "double", "float64")
    POINTER = ("pointer", 8, "void*", "uint64")

    __hash__ = object.__hash__  # Enum's own hash is a slow Python call

    def __init__(self, kind: str, size: int, cuda: str, dtype: str) -> None:
        self.kind, self.size, self.cuda, self.dtype = kind, size, cuda, dtype
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")
        self.is_signed = kind == "int"
        bits = 1 if kind == "bool" else 8 * size
        self.lowest = -(1 << bits - 1) if self.is_signed else 0
        self.highest = self.lowest + (1 << bits) - 1

    def __repr__(self) -> str:
        return self.name.lower()


BOOL, POINTER = Scalar.BOOL, Scalar.POINTER
I8, I16, I32, I64 = Scalar.I8, Scalar.I16, Scalar.I32, Scalar.I64
U8, U16, U32, U64 = Scalar.U8, Scalar.U16, Scalar.U32, Scalar.U64
F16, BF16, F32, F64 = Scalar.F16, Scalar.BF16, Scalar.F32, Scalar.F64
UNSIGNED = {1: U8, 2: U16, 4: U32, 8: U64}


def computed_as(scalar: Scalar) -> Scalar:
    """The type that arithmetic and adjoints use: 16-bit floats are only stored, moved and cast."""
    return F32 if scalar in (F16, BF16) else scalar


class PointerType(NamedTuple):
    pointee: CType | None  # None for void, and for a type that is never defined
    const: bool = False
    restrict: bool = False


class ArrayType(NamedTuple):
    element: CType
    length: int


class Field(NamedTuple):
    name: str
    offset: int
    type: CType


class StructType(NamedTuple):
    """`kind` says what Python passes by value: a dict, a tuple, a complex number or a tensor.

    An accessor has the fields `data`, `sizes` and `strides`, in that order.
    """

    name: str
    size: int
    alignment: int
    fields: tuple[Field, ...]
    kind: Literal["struct", "vector", "complex", "accessor"] = "struct"


CType = Scalar | PointerType | ArrayType | StructType


class Leaf(NamedTuple):
    """A scalar or pointer within a C++ object. `path` is such as `.position.x` or `[2]`."""

    path: str
    offset: int
    type: Scalar | PointerType


def is_vector(ctype: CType) -> bool:
    """Whether it is the accessor that stands for a parameter such as a `std::vector`."""
    return isinstance(ctype, StructType) and ctype.name.startswith("__rg_elements<")


def size_of(ctype: CType) -> int:
    if isinstance(ctype, ArrayType):
        return ctype.length * size_of(ctype.element)
    return POINTER.size if isinstance(ctype, PointerType) else ctype.size


def leaves(ctype: CType, path: str = "", offset: int = 0) -> Iterator[Leaf]:
    if isinstance(ctype, StructType):
        for field in ctype.fields:
            yield from leaves(field.type, f"{path}.{field.name}", offset + field.offset)
    elif isinstance(ctype, ArrayType):
        stride = size_of(ctype.element)
        for index in range(ctype.length):
            yield from leaves(ctype.element, f"{path}[{index}]", offset + index * stride)
    else:
        yield Leaf(path, offset, ctype)


def scalars_in(ctype: CType | None) -> set[Scalar]:
    """Each type of scalar that an object holds."""
    if ctype is None:
        return set()
    if isinstance(ctype, ArrayType):
        return scalars_in(ctype.element)
    if isinstance(ctype, StructType):
        return {scalar for field in ctype.fields for scalar in scalars_in(field.type)}
    return {POINTER if isinstance(ctype, PointerType) else ctype}


def sole_scalar(ctype: CType | None) -> Scalar | None:
    """The one type of scalar that an object is made of, or None if it mixes several."""
    scalars = scalars_in(ctype)
    return scalars.pop() if len(scalars) == 1 else None


def is_untyped(pointee: CType | None) -> bool:
    """Whether a pointer to it stands for bytes of any type. `int4` is how kernels move 16 of them."""
    if isinstance(pointee, StructType):
        return pointee.kind == "vector" and pointee.size == 16 and sole_scalar(pointee) in (I32, U32)
    return pointee is None or pointee is I8


class Parameter(NamedTuple):
    name: str
    type: CType  # a reference is a PointerType here


class VariableInfo(NamedTuple):
    """A `__constant__` or `__device__` variable that Python can set, and a kernel takes as a hidden argument."""

    name: str  # qualified
    type: CType
    initial: bytes
    on_host: bool = False  # a host function's global, which Python cannot set
    is_constant: bool = False  # declared `__constant__`


class Signature(NamedTuple):
    """A function as its callers see it. Plain data, so that the cache can keep it without the IR."""

    name: str  # qualified, with template arguments
    kind: Literal["kernel", "device", "host"]
    parameters: tuple[Parameter, ...]
    result: CType | None = None
    variables: tuple[VariableInfo, ...] = ()  # those that it reaches
    is_program: bool = False  # a host function that launches kernels, manages memory or uses the host's library

    def leaves(self) -> list[Leaf]:
        """The parameters flattened, as the IR function takes them. Each path starts with a parameter's name."""
        return [leaf for parameter in self.parameters for leaf in leaves(parameter.type, parameter.name)]
