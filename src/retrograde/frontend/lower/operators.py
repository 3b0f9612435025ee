"""C++'s built-in conversions and operators, on values that are already computed."""

from __future__ import annotations

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.layout import offset_within, refusal, scalar_of, stride_of
from retrograde.frontend.lower.frame import Frame
from retrograde.ir.core import NULL, Const, Value, const
from retrograde.ir.ops import Distance
from retrograde.ir.types import BF16, BOOL, F16, I32, I64, POINTER, computed_as

ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "rem", "&": "and", "|": "or", "^": "xor"}
SHIFTS = {"<<": "shl", ">>": "shr"}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne"}
_MIRRORED = {">": "lt", ">=": "le"}


def convert(f: Frame, value: Value, source: Type, target: Type, reinterpret: bool = False) -> Value:
    scalar = POINTER if target.is_array else scalar_of(target)
    if scalar is POINTER and value.type is POINTER:
        related = not reinterpret and source.is_pointer and target.is_pointer
        return _to_related_class(f, value, source.pointee, target.pointee) if related else value
    if value is NULL:
        return const(scalar, 0)
    if scalar is POINTER:
        if isinstance(value, Const) and value.value == 0:
            return NULL
        raise refusal(
            "an integer is turned into a pointer, so the array that it points into is not known",
            "Do the arithmetic on the pointer: `(float*)((char*)p + bytes)`.",
        )
    if value.type is POINTER and scalar is BOOL:
        return f.b.apply("ne", value, NULL)
    if {value.type, scalar} & {F16, BF16} and not (value.type.is_float and scalar.is_float):
        value = f.b.cast(value, computed_as(value.type if value.type.is_float else scalar))
    return f.b.cast(value, scalar)


def _to_related_class(f: Frame, pointer: Value, source: Type, target: Type) -> Value:
    offset = offset_within(source, target) or -(offset_within(target, source) or 0)
    if not offset:
        return pointer
    return f.b.apply("select", f.b.apply("eq", pointer, NULL), NULL, f.b.offset(pointer, offset))


def promoted(f: Frame, value: Value) -> Value:
    """As an operand of arithmetic."""
    return f.b.cast(value, computed_as(value.type) if value.type.is_float or value.type.size >= 4 else I32)


def binary(f: Frame, operator: str, left: Value, right: Value, left_type: Type, right_type: Type) -> Value:
    if operator in _COMPARISONS:
        return f.b.apply(_COMPARISONS[operator], promoted(f, left), promoted(f, right))
    if operator in _MIRRORED:
        return f.b.apply(_MIRRORED[operator], promoted(f, right), promoted(f, left))
    if operator in SHIFTS:
        return f.b.apply(SHIFTS[operator], promoted(f, left), right)
    if operator not in ARITHMETIC:
        raise refusal(f"the operator {operator} is not supported")
    if left.type is POINTER and right.type is POINTER:
        return f.b.add(Distance(left, right, stride_of(left_type), I64)).result
    if left.type is POINTER:
        return f.b.element(left, promoted(f, right), stride_of(left_type) * (-1 if operator == "-" else 1))
    if right.type is POINTER:
        return f.b.element(right, promoted(f, left), stride_of(right_type))
    return f.b.cast(f.b.apply(ARITHMETIC[operator], promoted(f, left), promoted(f, right)), left.type)


def updated(f: Frame, operator: str, old: Value, operand: Value, type: Type, operand_type: Type) -> Value:
    """What `x op= operand` stores. Clang has converted `operand` to the type in which the result is computed."""
    if old.type is POINTER:
        return binary(f, operator, old, operand, type, operand_type)
    left = old if operator in SHIFTS else f.b.cast(old, operand.type)
    return f.b.cast(binary(f, operator, left, operand, type, operand_type), old.type)
