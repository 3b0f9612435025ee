"""Runs a loop without the tests that mask dead adjoints, and again with them only if a sum is then not finite.

A dead term that is not masked is zero or NaN, so a finite sum is right.

    for (k...) s += d != 0 ? d * f(k) : 0;   ->   for (k...) s += d * f(k);  if (!isfinite(s)) the loop as it was
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from retrograde.compiler.analysis.flow import reachable, written_in
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Const, Op, Region, Value, substitute, used_in
from retrograde.ir.ops import ALL_LANES, Ballot, If, Loop, applied
from retrograde.ir.types import BOOL

_FEWEST_ITERATIONS = 16


def has_masks(code: Region) -> bool:
    return any(applied(value, "alive") for value in used_in(code.ops))


def drop_masks(code: Region) -> bool:
    """Says whether it had any. They may be made outside it."""
    tests = [value for value in used_in(code.ops) if applied(value, "alive")]
    substitute(code, dict.fromkeys(tests, TRUE))
    return bool(tests)


def unless_not_finite(
    b: Builder, sums: Sequence[Value], again: Callable[[], Sequence[Value]], by_warp: bool = False
) -> list[Value]:
    """With `by_warp`, all of a warp go `again` if any must."""
    total = functools.reduce(functools.partial(b.apply, "add"), [b.cast(each, sums[0].type) for each in sums])
    is_finite = b.apply("isfinite", total, type=BOOL)
    if by_warp:
        is_finite = b.apply("eq", b.add(Ballot(ALL_LANES, b.apply("not", is_finite))).result, 0)
    with b.inside() as masked:
        masked.yields = list(again())
    return b.add(If(is_finite, Region(yields=sums), masked)).results


def speculate(body: Region, wanted: Callable[[Loop], bool]) -> bool:
    """On the innermost loops that do nothing but sum. Says whether there were any."""

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if (
            not isinstance(op, Loop)
            or not _only_sums(op)
            or not drop_masks((fast := op.clone({})).body)
            or not wanted(op)
        ):
            return None

        def again() -> list[Value]:
            masked = b.add(op.clone({}))
            masked.unroll = 1
            return masked.results[1:]

        return [op.count, *unless_not_finite(b, b.add(fast).results[1:], again)]

    return rewrite(rule, body)


def _only_sums(loop: Loop) -> bool:
    """A NaN that any term makes must reach a result."""
    is_short = isinstance(loop.count, Const) and loop.count.value < _FEWEST_ITERATIONS
    if is_short or loop.exits_early or loop.unroll == 1 or not loop.carried() or written_in([loop]):
        return False
    if any(op.collective or isinstance(op, Loop) for op in loop.body.walk()):
        return False
    return all(
        row.param.type.is_float
        and row.param in reachable([row.next], lambda value: applied(value, "add", "sub", "select") or ())
        for row in loop.carried()
    )
