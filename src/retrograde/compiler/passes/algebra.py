"""Identities on single operations. None changes a float's rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from retrograde.compiler.passes.exact import cancelled
from retrograde.ir.core import FALSE, NULL, TRUE, Const, Value, const
from retrograde.ir.numbers import Number, evaluate
from retrograde.ir.ops import COMPARISONS, If, applied
from retrograde.ir.types import BOOL, I32, POINTER, Scalar

COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne", "min", "max")
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1, "exact_div": 1}


class Make(Protocol):
    def __call__(self, function: str, *operands: Value, type: Scalar) -> Value: ...


def literal(value: Value) -> Number | None:
    return value.value if isinstance(value, Const) else None


def simpler(make: Make, function: str, operands: list[Value], type: Scalar) -> Value | None:
    """A simpler value that equals `function(operands)`, if there is one."""
    if operands and isinstance(operands[0], Const):
        literals = [value.value for value in operands if isinstance(value, Const)]
        if len(literals) == len(operands):
            folded = evaluate(function, literals, operands[-1].type, type)
            return None if folded is None else const(type, folded)
        if function in COMMUTATIVE and not type.is_float:
            return make(function, *operands[::-1], type=type)
    if function in _RULES:
        return _RULES[function](make, operands, type)
    if function in COMPARISONS:
        return _comparison(make, function, *operands)
    if len(operands) == 2 and operands[0].type is type:
        return (_float if type.is_float else _integer)(make, function, *operands)
    return None


def _float(make: Make, function: str, a: Value, b: Value) -> Value | None:
    if function in ("mul", "div", "pow", "powf") and literal(b) == 1:
        return a
    if function in ("add", "sub") and (negated := applied(b, "neg")):
        return make("sub" if function == "add" else "add", a, negated[0], type=a.type)
    if function == "add" and (negated := applied(a, "neg")):
        return make("sub", b, negated[0], type=a.type)
    return b if function == "mul" and literal(a) == 1 else None


def _integer(make: Make, function: str, a: Value, b: Value) -> Value | None:
    type, number = a.type, literal(b)
    if a is b and function in ("and", "or", "min", "max", "sub", "xor"):
        return const(type, 0) if function in ("sub", "xor") else a
    if type is BOOL and function in ("and", "or"):
        if applied(a, "not") == [b] or applied(b, "not") == [a]:
            return const(BOOL, function == "or")
        for whole_test, part in ((a, b), (b, a)):
            if part in (applied(whole_test, function) or ()):
                return whole_test
    flags = [source for side in (a, b) for source in applied(side, "cast") or () if source.type is BOOL]
    if function in ("and", "or") and len(flags) == 2:  # `p & q`, written for `p && q`
        return make("cast", make(function, *flags, type=BOOL), type=type)
    if function == "sub" and b in (terms := applied(a, "add") or []):
        return terms[terms[0] is b]
    if function == "add" and (whole := _recombined(a, b) or _recombined(b, a)):
        return whole
    if function == "sub" and (divisor := _rounded_down(b, a)):
        return make("rem", a, divisor, type=type)
    if number is None:
        return None
    ones = -1 if type.is_signed else type.highest
    if number == (ones if function == "and" else _NEUTRAL.get(function)):
        return a
    if (function, number) in (("mul", 0), ("and", 0), ("rem", 1)):
        return const(type, 0)
    if (function, number) == ("or", ones):
        return b
    if function == "mul" and type.is_signed and (product := cancelled(make, a, int(number), type)):
        return product
    if function == "sub" and type.is_signed and number != type.lowest:
        return make("add", a, const(type, -number), type=type)
    inner = applied(a, function) if function in ("add", "mul") else None
    if inner and isinstance(inner[1], Const):
        exact = inner[1].value + number if function == "add" else inner[1].value * number
        if type.lowest <= exact <= type.highest:
            return make(function, inner[0], const(type, exact), type=type)
    return None


def _recombined(multiple: Value, remainder: Value) -> Value | None:
    """`x / n * n + x % n` is `x`."""
    division = applied(remainder, "rem")
    return division[0] if division and _rounded_down(multiple, division[0]) is division[1] else None


def _rounded_down(multiple: Value, x: Value) -> Value | None:
    """`n`, if `multiple` is `x / n * n`."""
    factors = applied(multiple, "mul")
    return next((n for q, n in (factors, factors[::-1]) if applied(q, "div") == [x, n]), None) if factors else None


def _comparison(make: Make, function: str, a: Value, b: Value) -> Value | None:
    if a.type.is_float:
        return None
    if a is b:
        return const(BOOL, function in ("eq", "le"))
    if function not in ("eq", "ne"):
        return None
    for step in ("add", "mul"):
        left, right = applied(a, step), applied(b, step)
        if a.type.is_signed and left and right and left[1] is right[1] and literal(left[1]):
            return make(function, left[0], right[0], type=BOOL)
    if isinstance(b, Const) and b is not NULL:
        source = applied(a, "cast")
        flag = a if a.type is BOOL else source[0] if source and source[0].type is BOOL else None
        if flag and b.value in (0, 1):
            return flag if (function == "eq") == bool(b.value) else make("not", flag, type=BOOL)
        if choice := _between_literals(a):
            return make("select", choice[0], *(make(function, arm, b, type=BOOL) for arm in choice[1:]), type=BOOL)
    return None


def _between_literals(value: Value, depth: int = 4) -> list[Value] | None:
    """A condition, and the literals that `value` is when it holds and when it does not."""
    if value.type is BOOL:
        return [value, TRUE, FALSE]
    if choice := applied(value, "select"):
        return choice if all(isinstance(arm, Const) for arm in choice[1:]) else None
    for function in ("cast", "sub", "mul") if depth and value.type.is_integer else ():
        operands = applied(value, function) or []
        varying = [operand for operand in operands if not isinstance(operand, Const)]
        if len(varying) == 1 and (choice := _between_literals(varying[0], depth - 1)):
            rows = ([literal(arm if each is varying[0] else each) or 0 for each in operands] for arm in choice[1:])
            numbers = (evaluate(function, row, operands[-1].type, value.type) or 0 for row in rows)
            return [choice[0], *(const(value.type, number) for number in numbers)]
    return None


def _select(make: Make, operands: list[Value], type: Scalar) -> Value | None:
    condition, a, b = operands
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    if inverse := applied(condition, "not"):
        return make("select", inverse[0], b, a, type=type)
    for position, (value, other) in enumerate(((b, a), (a, b))):
        branch = value.op
        same = isinstance(branch, If) and branch.condition is condition
        if branch and same and branch.regions[position].yields[branch.results.index(value)] is other:
            return value
    if (inner := applied(a, "select")) and inner[0] is condition:
        return make("select", condition, inner[1], b, type=type)
    if inner and type.is_float and b in inner[1:]:  # both must agree for the value to change
        changes, new = (inner[0], inner[1]) if inner[2] is b else (make("not", inner[0], type=BOOL), inner[2])
        return make("select", make("and", condition, changes, type=BOOL), new, b, type=type)
    if type is BOOL and (isinstance(a, Const) or isinstance(b, Const)):
        if a is TRUE or b is FALSE:
            return make("or", condition, b, type=type) if a is TRUE else make("and", condition, a, type=type)
        inverted = make("not", condition, type=BOOL)
        return make("and", inverted, b, type=type) if a is FALSE else make("or", inverted, a, type=type)
    return None


def _holds_all(wide: Scalar, narrow: Scalar) -> bool:
    if wide.is_float or narrow.is_float:
        return wide.is_float and narrow.is_float and wide.size > narrow.size
    return POINTER not in (wide, narrow) and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest


def _cast(make: Make, operands: list[Value], type: Scalar) -> Value | None:
    (value,) = operands
    if value.type is type:
        return value
    for source in applied(value, "cast") or ():
        integers = source.type.is_integer and value.type.is_integer and type.is_integer
        if _holds_all(value.type, source.type) or (integers and type.size <= value.type.size):
            return make("cast", source, type=type)
    return None


def _bitcast(make: Make, operands: list[Value], type: Scalar) -> Value | None:
    (value,) = operands
    if value.type is type:
        return value
    if value.type.is_integer and type.is_integer:
        return make("cast", value, type=type)
    if parts := applied(value, "pack"):
        return make("pack", *parts, type=type)
    if whole := applied(value, "part"):
        return make("part", *whole, type=type)
    source = _same_bits(value)
    return None if source is value else make("bitcast", source, type=type)


def _same_bits(value: Value) -> Value:
    while inner := applied(value, "bitcast", "cast"):
        resigned = inner[0].type.is_integer and value.type.is_integer and inner[0].type.size == value.type.size
        if not resigned and not applied(value, "bitcast"):
            break
        value = inner[0]
    return value


def _part(make: Make, operands: list[Value], type: Scalar) -> Value | None:
    whole, position = _same_bits(operands[0]), int(literal(operands[1]) or 0)
    parts = applied(whole, "pack")
    if not parts:
        return None if whole is operands[0] else make("part", whole, operands[1], type=type)
    size = parts[0].type.size
    first, within = divmod(position * type.size, size)
    if size > type.size:
        return make("part", parts[first], const(I32, within // type.size), type=type)
    return make("bitcast" if size == type.size else "pack", *parts[first : first + type.size // size], type=type)


def _pack(make: Make, operands: list[Value], type: Scalar) -> Value | None:
    sources = [applied(_same_bits(part), "part") for part in operands]
    whole = sources[0][0] if sources[0] else None
    if whole and whole.type.size == type.size and sources == [[whole, const(I32, n)] for n in range(len(sources))]:
        return make("bitcast", whole, type=type)
    return None


def _trips(make: Make, operands: list[Value], type: Scalar) -> Value | None:
    start, stop, step = operands
    beyond = applied(stop, "add")
    if type.is_signed and literal(step) == 1 and literal(start) == 0 and (count := applied(stop, "trips")):
        return make("trips", *count, type=type)
    if type.is_signed and beyond and beyond[0] is start and literal(start) != 0:
        return make("trips", const(type, 0), beyond[1], step, type=type)
    return None


_RULES: dict[str, Callable[[Make, list[Value], Scalar], Value | None]] = {
    "select": _select,
    "cast": _cast,
    "bitcast": _bitcast,
    "part": _part,
    "pack": _pack,
    "trips": _trips,
    "not": lambda make, operands, type: next(iter(applied(operands[0], "not") or ()), None),
    "neg": lambda make, operands, type: next(iter(applied(operands[0], "neg") or ()), None),
}
