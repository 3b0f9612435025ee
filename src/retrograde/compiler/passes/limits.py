"""Puts a counted loop's second limit into its count, so that it no longer exits early.

for (j = 0; j < n; ++j) { if (j >= m) break; f(j); }   ->   for (j = 0; j < min(n, m); ++j) f(j);
for (j = 0; j < n && j < m; ++j) f(j);                 ->   the same
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import computed_from, use_counts
from retrograde.compiler.passes.algebra import literal
from retrograde.compiler.passes.counting import LoopTest, never_negative, readings_of
from retrograde.ir.builder import ZERO, Builder, rebuild_inside_out
from retrograde.ir.core import FALSE, TRUE, Const, Region, Value, const, defined_in
from retrograde.ir.ops import Apply, If, Loop, applied
from retrograde.ir.types import I32

_MOST_UNROLLED = 32  # a shorter loop is better off with its literal count


def join_limits(body: Region) -> bool:
    uses, joined = use_counts(body), False
    for b, op in rebuild_inside_out(body):
        if isinstance(op, Loop) and op.exits_early and op.bounded and op.counter.type is I32 and not uses[op.result]:
            joined |= (literal(op.count) or _MOST_UNROLLED + 1) > _MOST_UNROLLED and _join(b, op)
        b.add(op)
    return joined


def _join(b: Builder, loop: Loop) -> bool:
    go, inside = loop.body.yields[0], defined_in([loop])
    condition = (applied(go, "not") or [go])[0]
    test = next(iter(readings_of(condition, condition is go)), None)
    if not test or test.unequal or test.low.type is not I32 or test.high in inside:
        return False
    if any(value.op and not isinstance(value.op, Apply) for value in computed_from([test.high])):
        return False  # where data decide, tapes are sized by use and not by the first limit
    if branch := _leading_exit(loop, condition, condition is go):
        line = _line(test.low, loop.counter, inside)
    else:
        line = _line_before_step(loop, test, inside)
    if not line or not never_negative(line[0]):  # or the count could overflow
        return False

    stop = test.high if test.strict else b.apply("add", b.apply("min", test.high, I32.highest - 1), 1)
    loop.operands[0] = b.apply("min", loop.count, b.apply("trips", line[0], stop, line[1]))
    loop.body.yields[0] = TRUE
    if branch:
        branch.operands[0] = TRUE if condition is go else FALSE
    else:
        loop.operands[1] = TRUE
    return True


def _line(value: Value, counter: Value, inside: set[Value]) -> tuple[Value, int] | None:
    """The start and the step, if `value` is `start + counter * step`."""
    start: Value = ZERO
    if (terms := applied(value, "add")) and (terms[0] in inside) != (terms[1] in inside):
        start, value = sorted(terms, key=inside.__contains__)
    factors = applied(value, "mul")
    step = literal(factors[1]) if factors and factors[0] is counter else int(value is counter)
    return (start, int(step)) if step and step > 0 else None


def _leading_exit(loop: Loop, condition: Value, stays_if: bool) -> If | None:
    """The branch round all that an iteration does, if the last one does nothing."""
    work = [op for op in loop.body.ops if not isinstance(op, Apply)]
    if len(work) != 1 or not isinstance(branch := work[0], If) or branch.condition is not condition:
        return None
    leaving = branch.regions[stays_if]
    left = dict(zip(branch.results, leaving.yields, strict=True))
    return branch if not leaving.ops and all(left.get(row.next) is row.param for row in loop.carried()) else None


def _line_before_step(loop: Loop, test: LoopTest, inside: set[Value]) -> tuple[Value, int] | None:
    """If the test is of the next value, and the loop starts by the same test of the first."""
    terms, line = applied(test.low, "add"), _line(test.low, loop.counter, inside)
    if line and isinstance(line[0], Const):
        line = const(I32, line[0].value - line[1]), line[1]
    elif not terms or not (line := _line(terms[0], loop.counter, inside)) or literal(terms[1]) != line[1]:
        return None
    return line if readings_of(loop.operands[1], True) == [test._replace(low=line[0])] else None
