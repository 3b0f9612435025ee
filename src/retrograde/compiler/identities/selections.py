"""Finds the floats that a loop only ever keeps or replaces, such as a running maximum and what is chosen with it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.analysis.flow import merges, reachable
from retrograde.ir.core import Const, Value
from retrograde.ir.ops import Apply, Carried, Custom, Loop, applied

EXTREMA = ("fmax", "fmaxf", "fmin", "fminf")
_SHORT = 16  # iterations of a nest whose state registers hold, and whose addresses are better left affine
_FEW = 4  # iterations, of which to repeat one costs more than to save their state


class Selection(NamedTuple):
    row: Carried
    chain: set[Value]  # the values within an iteration that may be a copy of the carried one
    candidates: set[Value]  # what may replace it

    @property
    def shares_ties(self) -> bool:
        return any(applied(value, *EXTREMA) for value in self.chain)


def selections(loop: Loop, activity: Activity) -> list[Selection]:
    """Those that have a slope, and whose candidates take none from an earlier iteration."""
    rows = [
        row for row in loop.carried() if row.param.type.is_float and (row.param in activity or row.result in activity)
    ]
    if not rows or loop.body.find(Custom):
        return []
    choices = {value: inputs for op in loop.body.walk() for value, inputs in merges(op)}
    choices |= {op.result: _choices(op) for op in loop.body.find(Apply)}
    chosen_by: dict[Value, list[Value]] = defaultdict(list)
    for value, inputs in choices.items():
        for each in inputs:
            chosen_by[each].append(value)
    inside = {*choices}
    from_state = reachable(
        (param for param in loop.body.params if param in activity),
        lambda node: [each for each in activity.after[node] if each in inside],
    )
    found = []
    for row in rows:
        chain = reachable([row.param], chosen_by.__getitem__) & reachable([row.next], lambda v: choices.get(v, ()))
        candidates = {each for value in chain for each in choices.get(value, ())} - chain
        exact = all(value.type.size >= row.param.type.size for value in chain)
        if chain and exact and from_state.isdisjoint(candidates):
            found.append(Selection(row, chain, candidates))
    return found


def is_long(loop: Loop, found: Iterable[Selection]) -> bool:
    """Whether to save their state would cost more than a second loop."""
    chosen = {value for each in found for value in each.chain}
    nest = [loop, *(inner for inner in loop.body.find(Loop) if not chosen.isdisjoint(inner.results))]
    counts = [each.count.value if isinstance(each.count, Const) else math.inf for each in nest]
    return counts[0] > _FEW and math.prod(counts) > _SHORT


def _choices(op: Apply) -> list[Value]:
    if op.function == "select":
        return op.operands[1:]
    converts = op.function == "cast" and op.result.type.is_float and op.operands[0].type.is_float
    return op.operands if converts or op.function in EXTREMA else []
