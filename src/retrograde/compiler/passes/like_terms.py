"""Collects the like terms that the product rule makes of a power, and joins the small literals of a product.

What decides a branch or an address stays as it is.

    d * (w * r) + (d * r) * w    ->   2 * (d * (w * r))
    t = a * (-0.5 * b); t + t    ->   -1 * (a * b)
"""

from __future__ import annotations

import itertools
import math
from collections import Counter

from retrograde.compiler.analysis.flow import use_counts
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.passes.rounding import deciding_in
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Op, Region, Value, regions_in
from retrograde.ir.ops import Apply, applied
from retrograde.ir.types import F32, F64

_MOST_FACTORS = 16
_SMALL = 16.0  # moving a larger literal, or its inverse, could cost a product its range


def collect_like_terms(body: Region) -> bool:
    """Says whether there were any. It leaves dead code."""
    uses, deciding = use_counts(body), deciding_in(body)
    homes = {op.result: region for region in regions_in(body) for op in region.ops if isinstance(op, Apply)}
    products: dict[tuple[Region, frozenset[Value]], Value] = {}  # so far

    def is_free(value: Value) -> bool:
        return isinstance(value.op, Apply) and not value.op.pinned and value not in deciding

    def product(b: Builder, first: Value, second: Value) -> Value:
        """`(d * p) * r` is `d * (p * r)` where the forward has made `p * r`."""
        for outer, inner in itertools.permutations(applied(first, "mul") or (), 2):
            if made := products.get((b.region, frozenset([inner, second]))):
                return b.apply("mul", outer, made)
        return b.apply("mul", first, second)

    def split(b: Builder, value: Value, depth: int, own_uses: int = 1) -> tuple[list[float], Value]:
        """A product's literals, and the rest. Only what nothing else uses is taken apart."""
        is_own = depth < _MOST_FACTORS and uses[value] <= own_uses and homes.get(value, b.region) is b.region
        if not is_own or not is_free(value) or not (operands := applied(value, "mul")):
            return [], value
        literals, rest = list[float](), list[Value]()
        for operand in operands:
            if isinstance(operand, Const) and _is_small(operand) and not literals:
                literals.append(float(operand.value))
            else:
                found, other = split(b, operand, depth + 1)
                literals, rest = [*literals, *found], [*rest, other]
        return literals, value if not literals else rest[0] if len(rest) == 1 else product(b, *rest)

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if isinstance(op, Apply) and op.function == "mul":
            products[b.region, frozenset(op.operands)] = op.result
        if not isinstance(op, Apply) or op.function != "add" or op.result.type not in (F32, F64):
            return None
        first, second = op.operands
        (times, factors), (other_times, others) = _monomial(first), _monomial(second)
        if not is_free(op.result) or factors != others or factors.total() < 2 or times * other_times <= 0:
            return None
        literals, rest = split(b, first, 0, op.operands.count(first))  # it has the forward's own partial product
        if first is second and not literals:
            return None
        total = b.apply("mul", (times + other_times) / times * math.prod(literals), rest)
        uses[total] = uses[op.result]
        return [total]

    return rewrite(rule, body)


def _is_small(literal: Const) -> bool:
    return 1 / _SMALL <= abs(literal.value) <= _SMALL


def _monomial(value: Value) -> tuple[float, Counter[Value]]:
    times, factors, pending = 1.0, Counter[Value](), [value]
    while pending:
        factor = pending.pop()
        if isinstance(factor, Const) and _is_small(factor):
            times *= factor.value
        elif (operands := applied(factor, "mul")) and factors.total() + len(pending) < _MOST_FACTORS:
            pending += operands
        else:
            factors[factor] += 1
    return times, factors
