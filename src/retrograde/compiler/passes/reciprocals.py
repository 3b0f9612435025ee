"""Divides once by what many terms of a gradient are divided by. A quotient that decides something stays as it is.

    for (k...)                      ->     inverse = 1 / (total * scale);
      d_x[k] = d_y[k] / total;             for (k...) d_x[k] = d_y[k] * inverse * scale;

`scale` is 1 unless the divisor is so large or so small that its reciprocal would lose its range.
"""

from __future__ import annotations

from collections import defaultdict

from retrograde.compiler.analysis.flow import Places
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.passes.rounding import deciding_in
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Op, Region, Value, const, regions_in
from retrograde.ir.ops import Apply
from retrograde.ir.types import F32, F64

_FEWEST_SHARING = 8
_EXTREME, _SCALE = 2.0**100, 2.0**64


def shared_divisors(body: Region) -> dict[Value, list[Op]]:
    """Each with the divisions that may use its reciprocal."""
    deciding, places, divisions = deciding_in(body), Places(body), defaultdict[Value, list[Op]](list)
    for op in body.find(Apply):
        is_plain = op.function == "div" and op.result.type in (F32, F64) and not op.pinned
        if is_plain and op.result not in deciding and not isinstance(op.operands[1], Const):
            divisions[op.operands[1]].append(op)
    depths = {param: len(places.loops(op)) + 1 for op in body.walk() for inner in op.regions for param in inner.params}

    def is_worthwhile(divisor: Value, ops: list[Op]) -> bool:
        depth = len(places.loops(divisor.op)) if divisor.op in places.order and divisor.op else depths.get(divisor, 0)
        return len(ops) >= _FEWEST_SHARING or any(len(places.loops(op)) > depth for op in ops)

    return {divisor: ops for divisor, ops in divisions.items() if is_worthwhile(divisor, ops)}


def share_reciprocals(body: Region, divisors: dict[Value, list[Op]]) -> None:
    factors: dict[Op, tuple[Value, Value]] = {}
    waiting = dict(divisors)

    def invert(b: Builder, values: list[Value]) -> None:
        for divisor in (value for value in values if value in waiting):
            b.span, size = waiting[divisor][0].span, b.apply("fabsf" if divisor.type is F32 else "fabs", divisor)
            scale = b.apply("select", b.apply("lt", _EXTREME, size), 1 / _SCALE, const(size.type, 1))
            scale = b.apply("select", b.apply("lt", size, 1 / _EXTREME), _SCALE, scale, name="range")
            inverse = b.apply("div", 1, b.apply("mul", divisor, scale), name=f"inverse_{divisor.name}".rstrip("_"))
            factors.update(dict.fromkeys(waiting.pop(divisor), (inverse, scale)))

    for region in reversed(regions_in(body)):
        ops, region.ops = region.ops, []
        b = Builder(region)
        invert(b, region.params)
        for op in ops:
            region.ops.append(op)
            invert(b, op.results)
    start = Builder()
    invert(start, list(waiting))
    body.ops[:0] = start.region.ops

    def multiply(b: Builder, op: Op) -> list[Value] | None:
        if op not in factors:
            return None
        inverse, scale = factors[op]
        return [b.apply("mul", b.apply("mul", op.operands[0], inverse), scale)]

    rewrite(multiply, body)
