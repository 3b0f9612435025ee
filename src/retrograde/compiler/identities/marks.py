"""Computes after a loop what it would otherwise note in each iteration that wins, given that it notes which that was.

for (j < n) if (wins) at = start + j, winner = j;   ->   for (j < n) if (wins) winner = j;
                                                         if (winner != -1) at = start + winner;
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import computed_from, is_cheap, use_counts
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import Op, Region, Value, const, defined_in
from retrograde.ir.ops import Loop, applied


def derive_from_winners(body: Region) -> None:
    """It leaves dead code."""

    def rule(b: Builder, loop: Op) -> list[Value] | None:
        if not isinstance(loop, Loop):
            return None
        uses, none = use_counts(loop.body), const(loop.count.type, -1)
        chosen = {row: choice for row in loop.carried() if (choice := applied(row.next, "select"))}
        noted = {row: choice[:2] for row, choice in chosen.items() if choice[2] is row.param and uses[row.param] == 1}
        winners = {wins: row for row, (wins, value) in noted.items() if value is loop.counter and row.init is none}
        if not winners:
            return None
        b.add(loop)
        inside, derived = defined_in([loop]), {}
        for row, (wins, value) in noted.items():
            parts = computed_from([value]) & inside - {loop.counter}
            if winners.get(wins, row) != row and all(part.op and is_cheap(part.op) for part in parts):
                known = {loop.counter: winners[wins].result}
                b.region.ops += [op.clone(known) for op in loop.body.ops if op.results and op.result in parts]
                has_won = b.apply("ne", known[loop.counter], none)
                derived[row.result] = b.apply("select", has_won, known.get(value, value), row.init)
        return [derived.get(result, result) for result in loop.results]

    rewrite(rule, body)
