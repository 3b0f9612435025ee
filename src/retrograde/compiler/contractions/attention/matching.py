"""Whether two sums run over the same scores, so that one launch can compute those once for both.

Each sum has variables of its own. Where lanes keep partial totals, the lane is a batch of the totals, and a digit of
the other sum's keys.

    o[d] adds w(j) * v[j][d];  total[lane] adds w(32 * tile + lane)   ->   lane = j % 32,  tile = j / 32
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from retrograde.compiler.context import Context
from retrograde.compiler.contractions.attention.finding import Scores, WeightedSum
from retrograde.compiler.contractions.axes import Group
from retrograde.compiler.contractions.formulas import Formula, Formulas
from retrograde.compiler.contractions.scratch import ScratchLayout
from retrograde.compiler.contractions.tiling import size_of
from retrograde.ir.types import I32

_MOST_AXES = 5  # whose orders are tried


class SameScores(NamedTuple):
    rows: Group  # the second sum's axes that stand for the first one's rows and batches
    weight: Formula  # the second one's, in the first one's variables
    translated: Callable[[Formula], Formula]  # into those


def match_scores(first: WeightedSum, second: WeightedSum, formulas: Formulas, context: Context) -> SameScores | None:
    own, host = first.scores, context.host
    axes = (*own.rows, *own.batches, *own.keys, *own.depth)
    for groups in _groupings(own, second.scores):
        pairs = [*zip(axes, groups, strict=True)]
        meanings = {axis.variable: ScratchLayout(group, formulas).own_index() for axis, group in pairs}
        renamed = formulas.substitution(meanings | {first.score: second.score, first.top: second.top}, exact=True)
        if [*map(renamed, own[:2])] != [*second.scores[:2]]:
            continue
        alike = (host.apply("eq", size_of((axis,), context), size_of(group, context)) for axis, group in pairs)
        if not context.oracle.holds(host.all(alike)):
            continue
        digits = {second.score: first.score, second.top: first.top}
        for axis, group in pairs:
            rest = axis.variable
            for part in group[:-1]:
                digits[part.variable], rest = (formulas.apply(name, I32, rest, part.extent) for name in ("rem", "div"))
            digits[group[-1].variable] = rest
        translated = formulas.substitution(digits, exact=True)
        weight = first.weight if renamed(first.weight) is second.weight else translated(second.weight)
        return SameScores(tuple(group[0] for group in groups[: len(own.rows) + len(own.batches)]), weight, translated)
    return None


def _groupings(own: Scores, theirs: Scores) -> Iterator[Sequence[Group]]:
    """For each of its `own` axes, those of `theirs` that might be its digits."""
    spare = len(theirs.batches) - len(own.batches)
    is_alike = (len(theirs.rows), len(theirs.depth)) == (len(own.rows), len(own.depth))
    if not is_alike or not own.keys or not 0 <= spare <= _MOST_AXES - len(theirs.keys):
        return
    for lanes in itertools.combinations(theirs.batches, spare):
        lines = [(axis,) for axis in (*theirs.rows, *theirs.batches) if axis not in lanes]
        for order in itertools.permutations((*lanes, *theirs.keys)):
            for cuts in itertools.combinations(range(1, len(order)), len(own.keys) - 1):
                keys = [order[start:stop] for start, stop in itertools.pairwise((0, *cuts, len(order)))]
                yield [*lines, *keys, *((axis,) for axis in theirs.depth)]
