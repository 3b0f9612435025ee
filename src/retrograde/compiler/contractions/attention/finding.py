"""Which of a loop's sums are weighted by a function of a score, and whether a tiled gradient would be faster."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity, Node
from retrograde.compiler.analysis.flow import reachable
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.compiler.context import Context
from retrograde.compiler.contractions.attention.tracing import Scored, ScoreTrace
from retrograde.compiler.contractions.axes import Group
from retrograde.compiler.contractions.building import is_uniform
from retrograde.compiler.contractions.finding import by_kind, multiplies, product_space, require_legal
from retrograde.compiler.contractions.formulas import Formula, Formulas, NoContractionError
from retrograde.compiler.contractions.lattices import ProductAxis
from retrograde.compiler.contractions.tiling import size_of
from retrograde.compiler.contractions.tracing import Cell, type_of
from retrograde.ir.core import Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, Loop
from retrograde.ir.types import computed_as

MOST_DEPTH = 128  # of a score's sum, and of a row of results: a tile holds either whole


class Scores(NamedTuple):
    """For each batch, row and key, the sum over `depth` of `of_row * of_key`."""

    of_row: Formula
    of_key: Formula
    batches: Group
    rows: Group
    keys: Group
    depth: Group


class WeightedSum(NamedTuple):
    """Each of a thread's `cells` is a sum over the keys of `weight * value`. Without columns, the value is 1."""

    cells: Sequence[Cell]
    traced: Sequence[Scored]
    scores: Scores
    weight: Formula  # of the leaves `score` and `top`, and of the batch, the row and the key
    value: Formula
    columns: Group
    score: Formula
    top: Formula

    @property
    def tiled(self) -> Scores:
        """Partial totals, each over some of a row's keys, share its tiles."""
        scores = self.scores
        lanes = [axis for axis in scores.batches if not self.columns and axis.variable not in scores.of_row.leaves]
        batches = tuple(axis for axis in scores.batches if axis not in lanes)
        return scores._replace(batches=batches, keys=(*lanes, *scores.keys))


def has_scores(loop: Loop, activity: Activity) -> bool:
    """Whether the sum of an inner loop's products goes on to more than other sums."""
    products = {op.result for inner in loop.body.find(Loop) for op in inner.walk() if multiplies(op, activity)}
    ops = [(rule_name(op.function), op) for op in loop.body.find(Apply) if op.result in activity]
    sums: list[Node] = [
        op.result for name, op in ops if name in ("add", "fma") and products & {op.result, *op.operands}
    ]
    scores = reachable(sums, activity.after.__getitem__)
    return any(
        name not in ("add", "sub", "cast", "select")
        and not scores.isdisjoint(op.operands[: 2 if name == "fma" else None])
        for name, op in ops
    )


def find_weighted_sums(
    launch: Launch, loop: Loop, formulas: Formulas, activity: Activity, context: Context
) -> list[WeightedSum]:
    if context.oracle.inputs is None:
        return []
    try:
        trace = ScoreTrace(launch, loop, formulas, context.oracle)
        scored, alike = trace.scored(), defaultdict[Hashable, list[Cell]](list)
        for cell, each in scored.items():
            if (cell[:2] if isinstance(cell, tuple) else cell) in activity:
                (kind, addends), *others = by_kind(each.addends).items()
                if others:
                    raise NoContractionError
                alike[type_of(cell), kind, len(addends), each.shift and each.shift.growth].append(cell)
        return [_weighted(launch, trace, cells, [scored[cell] for cell in cells], context) for cells in alike.values()]
    except NoContractionError:
        return []


def _weighted(
    launch: Launch, trace: ScoreTrace, cells: Sequence[Cell], traced: Sequence[Scored], context: Context
) -> WeightedSum:
    formulas, type = trace.formulas, computed_as(type_of(cells[0]))
    space = product_space(launch, trace, [each.addends for each in traced], context)
    dots = {part for factor in space.factors for part in factor.parts() if part.function == "sum"}
    if len(dots) != 1 or (dot := dots.pop()).type is not type:
        raise NoContractionError
    product, *axes = dot.operands
    depth = [ProductAxis(*pair) for pair in zip(axes[::2], axes[1::2], strict=True)]
    if not all(is_uniform(axis.extent, context.oracle) for axis in depth):
        raise NoContractionError

    score, top, count = formulas.leaf(Value(type, "score")), trace.top(type), len(space.factors)
    space.factors = [*map(formulas.substitution({dot: score}), space.factors), *product.operands]
    space.simplify()
    outer, inner = space.factors[:count], space.factors[count:]
    keys = {variable for variable, axis in space.axes.items() if not axis.places}

    def kept(factors: Iterable[Formula]) -> frozenset[Formula]:
        return frozenset().union(*map(space.kept, factors))

    columns = kept(outer) - kept(inner) - kept(factor for factor in outer if factor.leaves & {score, top})
    of_row, of_key = (
        formulas.masked_product([f for f in inner if bool(f.leaves & keys) is side], type) for side in (False, True)
    )
    weight, value = (
        formulas.masked_product([f for f in outer if bool(f.leaves & columns) is side], type) for side in (False, True)
    )
    batches = kept([of_key, value]) - columns
    rows = kept([of_row, weight]) - batches
    scores = Scores(
        of_row,
        of_key,
        space.ordered(batches, of_key),
        space.ordered(rows, of_row),
        space.ordered(keys, of_key),
        tuple(depth),
    )
    found = WeightedSum(cells, traced, scores, weight, value, space.ordered(columns, value), score, top)

    given = {score, top, *(axis.variable for axis in depth)}
    space.require_computable([of_row, of_key, weight, value])
    sums = (*scores.batches, *scores.rows, *found.columns)
    require_legal(launch, [of_row, of_key, weight, value], sums, scores.keys, context, given)
    if not scores.rows or not all(
        context.oracle.at_most(size_of(g, context), MOST_DEPTH) for g in (scores.depth, found.columns)
    ):
        raise NoContractionError
    return found
