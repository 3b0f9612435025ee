"""Masks a sum in place of its term. One multiply-add under a predicate then does the work of three instructions.

sum + (alive ? d * w : 0)   ->   alive ? sum + d * w : sum
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import use_counts
from retrograde.compiler.passes.algebra import literal
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import Op, Region, Value
from retrograde.ir.ops import Apply, applied


def predicate_sums(body: Region) -> bool:
    """Says whether there were any. It leaves dead code."""
    uses = use_counts(body)

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Apply) or op.function not in ("add", "sub") or op.pinned or not op.result.type.is_float:
            return None
        for total, term in (op.operands, op.operands[::-1])[: 2 if op.function == "add" else 1]:
            choice = applied(term, "select")
            if choice and uses[term] == 1 and [literal(arm) == 0 for arm in choice[1:]].count(True) == 1:
                arms = [total if literal(arm) == 0 else b.apply(op.function, total, arm) for arm in choice[1:]]
                return [b.apply("select", choice[0], *arms)]
        return None

    return rewrite(rule, body)
