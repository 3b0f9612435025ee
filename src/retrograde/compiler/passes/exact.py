"""Divisions that leave no remainder, as of an aligned byte offset by the size of what is accessed there.

They last only while normalising. Until then a multiplication cancels them, so that halves which were moved as ints get
the addresses that they would have had as halves.

    (exact_div(i, 2) + 1) * 2   ->   i + 2
"""

from __future__ import annotations

import math
from collections.abc import Callable

from retrograde.ir.core import Const, Region, Value, const
from retrograde.ir.ops import Apply, applied
from retrograde.ir.types import Scalar

_DEEPEST = 8  # sums and casts between a multiplication and its division


def cancelled(make: Callable[..., Value], value: Value, factor: int, type: Scalar, depth: int = 0) -> Value | None:
    """`value * factor` in `type`, if that cancels an exact division. The offsets are signed, so do not wrap round."""

    def times(term: Value, by: int) -> Value:
        return make("mul", make("cast", term, type=type), const(type, by), type=type)

    op = value.op
    if not isinstance(op, Apply) or not value.type.is_signed or value.type.size > type.size or depth == _DEEPEST:
        return None
    if op.function == "exact_div" and isinstance(divisor := op.operands[1], Const):
        common = math.gcd(factor, int(divisor.value))
        rest = make("exact_div", op.operands[0], const(value.type, int(divisor.value) // common), type=value.type)
        return times(rest, factor // common) if common > 1 else None
    if not value.type.is_integer or not applied(value, "add", "cast") or op.operands[0].type.size > value.type.size:
        return None
    parts = [cancelled(make, term, factor, type, depth + 1) for term in op.operands]
    if not any(parts):
        return None
    terms = [part or times(term, factor) for part, term in zip(parts, op.operands, strict=True)]
    return make("add", *terms, type=type) if op.function == "add" else terms[0]


def forget_exactness(body: Region) -> None:
    for op in body.find(Apply):
        if op.function == "exact_div":
            op.function = "div"
