"""Which fields an access reaches, in structs of floats and other scalars."""

from __future__ import annotations

import math

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.ir.ops import Access
from retrograde.ir.types import ArrayType, CType, Scalar, StructType, scalars_in, size_of


def _at(ctype: CType, offset: int) -> set[Scalar]:
    """The types of the scalars that hold a byte. A union has several."""
    if isinstance(ctype, ArrayType):
        return _at(ctype.element, offset % size_of(ctype.element))
    if isinstance(ctype, StructType):
        holders = [field for field in ctype.fields if 0 <= offset - field.offset < size_of(field.type)]
        return {scalar for field in holders for scalar in _at(field.type, offset - field.offset)}
    return scalars_in(ctype)


def _in_arrays(ctype: CType) -> set[Scalar]:
    if isinstance(ctype, StructType):
        return {scalar for field in ctype.fields for scalar in _in_arrays(field.type)}
    return scalars_in(ctype) if isinstance(ctype, ArrayType) else set()


def starts_in_its_own_type(op: Access, polynomials: Polynomials) -> bool:
    """Whether the field that its index counts from is declared as what it takes that for."""
    declared = op.buffer.record or op.buffer.layout
    if declared is None:
        return False
    return _at(declared, polynomials.of(op.index).constant * op.type.size % size_of(declared)) == {op.type}


def mistyped(op: Access, polynomials: Polynomials) -> set[Scalar]:
    """The types of the fields that it may reach, if it takes floats among them for something else."""
    record = op.buffer.record
    if record is None:
        return set()
    start, stride = polynomials.of(op.index) * op.type.size, size_of(record)
    if math.gcd(stride, *(factor for atoms, factor in start if atoms)) == stride:
        each_byte = [_at(record, (start.constant + byte) % stride) for byte in range(op.type.size)]
        fields, as_declared = set[Scalar]().union(*each_byte), all(op.type in types for types in each_byte)
    else:
        fields = scalars_in(record)
        as_declared = op.type in (fields if op.type.is_float else _in_arrays(record))
    return set() if as_declared or not any(field.is_float for field in fields) else fields
