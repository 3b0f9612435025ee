"""Moves the test that opens each iteration of a loop with barriers to the end of the one before.

The loop then fills its tiles under no branch, so the backward pass can refill them. Each thread meets the same
barriers in the same order.

    for (k < n) { if (vote()) break; f(k); }   ->   if (0 < n && !vote()) do f(k); while (++k < n && !vote());
"""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.flow import computed_from, use_counts, written_in
from retrograde.ir.builder import Builder, rebuild_inside_out
from retrograde.ir.core import Op, Region, Value, const, defined_in, free_in, substitute
from retrograde.ir.ops import Apply, Barrier, If, Loop, applied


def move_leading_tests(body: Region) -> bool:
    uses, moved = use_counts(body), False
    for b, op in rebuild_inside_out(body):
        if isinstance(op, Loop) and op.exits_early and op.bounded and not uses[op.result]:
            moved |= _move(b, op)
        b.add(op)
    return moved


def _move(b: Builder, loop: Loop) -> bool:
    body, go = loop.body, loop.body.yields[0]
    condition = (applied(go, "not") or [go])[0]
    branch = next((op for op in reversed(body.ops) if not isinstance(op, Apply)), None)
    if not isinstance(branch, If) or branch.condition is not condition:
        return False
    staying, leaving = branch.regions if condition is go else branch.regions[::-1]
    left, at = dict(zip(branch.results, leaving.yields, strict=True)), body.ops.index(branch)
    if leaving.ops or not staying.find(Barrier) or any(left.get(row.next) is not row.param for row in loop.carried()):
        return False
    head = body.ops[:at]
    only_in_test = defined_in([op for op in head if not isinstance(op, Apply)])
    needed = computed_from([*free_in(staying.ops), *staying.yields])
    if written_in(head) or not only_in_test.isdisjoint(needed):
        return False

    def stays(b: Builder, counter: Value, state: Sequence[Value], may_start: Sequence[Value] = ()) -> Value:
        def test() -> list[Value]:
            copies = dict(zip(body.params, [counter, *state], strict=True))
            b.region.ops += [op.clone(copies) for op in head]
            found = copies.get(condition, condition)
            return [found if condition is go else b.apply("not", found)]

        return b.guarded(b.all([*may_start, b.apply("lt", counter, loop.count)]), test)[0]

    loop.operands[1] = stays(b, const(loop.count.type, 0), loop.operands[2:], loop.operands[1:2])
    arithmetic: list[Op] = [op for op in head if isinstance(op, Apply) and op.result in needed]
    body.ops = [*arithmetic, *staying.ops]
    substitute(body, dict(zip(branch.results, staying.yields, strict=True)))
    end = Builder(body, loop.span)
    body.yields[0] = stays(end, end.apply("add", loop.counter, 1), body.yields[1:])
    return True
