"""Scalar operations and literals as C++ expressions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from retrograde.ir.core import Const, Value
from retrograde.ir.numbers import convert, from_bytes, to_bytes
from retrograde.ir.ops import Apply
from retrograde.ir.types import BF16, BOOL, F16, F32, F64, I32, I64, POINTER, U32, U64, UNSIGNED, Scalar

# How tightly an expression binds; C++'s order.
ATOM, UNARY, PRODUCT, SUM, SHIFT, ORDER, EQUALITY, BITS, LOGIC, CHOICE = range(10)

_INFIX = {
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "rem": ("%", PRODUCT),
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "shl": ("<<", SHIFT),
    "shr": (">>", SHIFT),
    "and": ("&", BITS),
    "or": ("|", BITS),
    "xor": ("^", BITS),
}
# Each with its opposite, and both again for operands that change places.
_RELATIONS = {
    "lt": (("<", ">="), (">", "<=")),
    "le": (("<=", ">"), (">=", "<")),
    "eq": (("==", "!="),) * 2,
    "ne": (("!=", "=="),) * 2,
}
_LOGICAL = {"and": ("&&", LOGIC), "or": ("||", LOGIC), "xor": ("!=", EQUALITY)}
_SUFFIXES = {U32: "u", I64: "ll", U64: "ull", F32: "f"}

TRIPS = """\
// How often `for (i = start; i < stop; i += step)` runs.
template <class Unsigned, class T>
__device__ __forceinline__ T rg_trips(T start, T stop, T step) {
  return start < stop ? T((Unsigned(stop) - Unsigned(start) - 1) / Unsigned(step) + 1) : T(0);
}
"""


class Expression(NamedTuple):
    text: str
    binding: int = ATOM
    opposite: str = ""  # of a comparison, its negation if that is one too

    def __str__(self) -> str:
        return self.text

    def within(self, loosest: int) -> str:
        return self.text if self.binding <= loosest else f"({self.text})"


def call(function: str, *arguments: object) -> Expression:
    return Expression(f"{function}({', '.join(map(str, arguments))})")


def pack(scalar: Scalar, length: int) -> str:
    return f"rg::Pack<{scalar.cuda}, {length}>"


def literal(constant: Const) -> Expression:
    type, value = constant.type, constant.value
    if type in (BOOL, POINTER):
        return Expression("nullptr" if type is POINTER else str(bool(value)).lower())
    if type in (F16, BF16):
        return call(type.cuda, literal(Const(F32, value)))
    if not math.isfinite(value):
        bits = from_bytes(to_bytes(value, type), UNSIGNED[type.size])
        return call("__uint_as_float" if type is F32 else "__longlong_as_double", f"{bits:#x}")
    if type.is_integer and type.size < 4:
        return Expression(f"({type.cuda}){value}", UNARY)
    if type.is_signed and value == type.lowest:
        return Expression(f"{value + 1}{_SUFFIXES.get(type, '')} - 1", SUM)
    if type is F32:
        value = next(short for digits in range(1, 10) if convert(short := float(f"{value:.{digits}g}"), F32) == value)
    text = f"{value:#x}" if type is U32 and value > I32.highest else repr(value)
    return Expression(text + _SUFFIXES.get(type, ""), UNARY if text.startswith("-") else ATOM)


def cast(value: Expression, source: Scalar, type: Scalar) -> Expression:
    if source in (F16, BF16):
        value, source = Expression(f"(float){value.within(UNARY)}", UNARY), F32
    if type in (F16, BF16):
        return call(type.cuda, value if source.is_float else cast(value, source, F64))
    return value if source is type else Expression(f"({type.cuda}){value.within(UNARY)}", UNARY)


def negation(condition: Expression) -> Expression:
    if condition.opposite:
        return Expression(condition.opposite, condition.binding, condition.text)
    if condition.binding == UNARY and condition.text.startswith("!"):
        return Expression(condition.text[1:], UNARY)
    return Expression(f"!{condition.within(UNARY)}", UNARY)


def expression(op: Apply, operands: Sequence[Expression], divide: str = "") -> Expression:
    function, type = op.function, op.result.type
    if function in ("cast", "detach"):
        return cast(operands[0], op.operands[0].type, type)
    if function == "alive":
        return _comparison("ne", operands[0], Expression("0"), is_total=True)
    if function in _RELATIONS:
        is_total = function in ("eq", "ne") or not op.operands[0].type.is_float  # a NaN is neither less nor more
        left, right = op.operands
        is_turned = _fixedness(left) > _fixedness(right)
        return _comparison(function, *operands, is_total=is_total, is_turned=is_turned)
    if function == "select" and operands[0].binding == UNARY and operands[0].text.startswith("!"):
        operands = [negation(operands[0]), operands[2], operands[1]]
    if function == "select":
        return Expression("{} ? {} : {}".format(*(operand.within(LOGIC) for operand in operands)), CHOICE)
    if function == "bitcast":
        return call(f"rg::bit_cast<{type.cuda}>", operands[0])
    if function == "tf32":
        x, rounded = operands[0].within(SUM), f"(rg::bit_cast<unsigned>({operands[0]}) + 0x1000u) & 0xffffe000u"
        return Expression(f"{x} != {x} ? {x} : rg::bit_cast<float>({rounded})", CHOICE)
    if function == "pack":
        parts = f"{pack(op.operands[0].type, len(operands))}{{{{{', '.join(map(str, operands))}}}}}"
        return call(f"rg::bit_cast<{type.cuda}>", parts)
    if function == "part":
        parts = pack(type, op.operands[0].type.size // type.size)
        return Expression(f"rg::bit_cast<{parts}>({operands[0]}).v[{operands[1]}]")
    if function == "trips":
        if [getattr(value, "value", None) for value in op.operands[::2]] == [0, 1]:
            return call("max", operands[1], operands[0])
        return call(f"rg_trips<{UNSIGNED[type.size].cuda}>", *operands)
    number = getattr(op.operands[-1], "value", 0) if op.operands else 0
    if function == "add" and type in (I32, I64) and type.lowest < number < 0:
        return Expression(f"{operands[0].within(SUM)} - {operands[1].text[1:]}", SUM)
    if op.pinned:
        return call(f"__{'f' if type is F32 else 'd'}{function}_rn", *operands)
    if divide and function == "div" and type is F32:
        return call(divide, *operands)
    result = _operator(function, type, operands) or call(function, *operands)
    promoted = type.is_integer and type.size < 4
    return cast(result, I32, type) if promoted else result


def _fixedness(value: Value) -> int:
    """A comparison reads best with its bound on the right."""
    return 2 if isinstance(value, Const) else value.op is None and value.name != ""


def _comparison(
    function: str, left: Expression, right: Expression, *, is_total: bool, is_turned: bool = False
) -> Expression:
    symbol, opposite = _RELATIONS[function][is_turned]
    a, b = (side.within(SUM) for side in ((right, left) if is_turned else (left, right)))
    binding = EQUALITY if function in ("eq", "ne") else ORDER
    return Expression(f"{a} {symbol} {b}", binding, f"{a} {opposite} {b}" if is_total else "")


def _operator(function: str, type: Scalar, operands: Sequence[Expression]) -> Expression | None:
    if function == "not" and type is BOOL:
        return negation(operands[0])
    if function in ("neg", "not"):
        return Expression(("-" if function == "neg" else "~") + operands[0].within(ATOM), UNARY)
    if function not in _INFIX:
        return None
    symbol, binding = (_LOGICAL if type is BOOL and function in _LOGICAL else _INFIX)[function]
    left, right = operands
    if binding == SUM and type.is_float and right.binding <= PRODUCT and right.text.startswith("-"):
        symbol, right = "-" if symbol == "+" else "+", Expression(right.text[1:], right.binding)
    if binding in (PRODUCT, SUM):
        return Expression(f"{left.within(binding)} {symbol} {right.within(binding - 1)}", binding)
    # Brackets wherever a reader would have to look the order up.
    loosest = EQUALITY if binding == LOGIC else SUM if binding == EQUALITY else UNARY
    chained = binding == left.binding == LOGIC and ("||" if symbol == "&&" else "&&") not in left.text
    return Expression(f"{left if chained else left.within(loosest)} {symbol} {right.within(loosest)}", binding)
