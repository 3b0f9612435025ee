"""Replaces a compare-and-swap loop that adds to a float by the atomic add that it is. Pointers must be resolved.

do { was = seen; seen = atomicCAS(p, was, bits(real(was) + v)); } while (seen != was);   ->   atomicAdd(p, v);
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import computed_from, use_counts
from retrograde.compiler.analysis.moves import before_casts
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Op, Region, Value
from retrograde.ir.ops import Apply, Atomic, Loop, applied
from retrograde.ir.types import F32, F64


def recognise_atomic_adds(body: Region) -> None:
    if not any(op.function.startswith("atomicCAS") for op in body.find(Atomic)):
        return
    uses = use_counts(body)

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Loop) or op.bounded or op.operands[1] is not TRUE or uses[op.result]:
            return None
        effects = [inner for inner in op.body.ops if not isinstance(inner, Apply)]
        if len(effects) != 1 or not isinstance(swap := effects[0], Atomic) or (term := _added_by(op, swap)) is None:
            return None
        invariant = computed_from([swap.index, term])
        if not invariant.isdisjoint(op.body.params):
            return None
        b.region.ops += [inner for inner in op.body.ops if inner.result in invariant]
        old = b.add(Atomic(swap.function.replace("CAS", "Add"), swap.buffer, swap.index, [term])).result
        return [op.count, *(b.apply("bitcast", old, type=row.result.type) for row in op.carried())]

    rewrite(rule, body)


def _added_by(loop: Loop, swap: Atomic) -> Value | None:
    """The float that it adds, if it tries again with what it saw until the swap succeeds, and carries nothing else."""
    if not swap.function.startswith("atomicCAS"):
        return None
    expected, new = map(before_casts, swap.operands[2:])
    go_on = loop.body.yields[0]
    compared = applied(go_on, "ne") or applied((applied(go_on, "not") or [go_on])[0], "eq") or []
    retries = not applied(go_on, "eq") and {*map(before_casts, compared)} == {expected, swap.result}
    following = {row.param: _on_failure(row.next, {expected, swap.result}) for row in loop.carried()}
    if not retries or following.get(expected) is not swap.result or {*following.values()} - {expected, swap.result}:
        return None
    terms = applied(new, "add") if new.type in (F32, F64) else None
    for old, term in (terms, terms[::-1]) if terms else ():
        if before_casts(old) is expected:
            return term
    return None


def _on_failure(value: Value, compared: set[Value]) -> Value:
    """What a choice between the two compared values gives where they differ. Where they are equal, either will do."""
    test, *arms = applied(before_casts(value), "select") or [value]
    if {*map(before_casts, applied(test, "eq", "ne") or ())} == compared == {*map(before_casts, arms)}:
        value = arms[1] if applied(test, "eq") else arms[0]
    return before_casts(value)
