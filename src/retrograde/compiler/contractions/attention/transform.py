"""Takes sums that are weighted by scores out of a kernel's reverse. One launch after it makes all their gradients.

The loop still gives the values. Their slopes come from sums in scratch, which are under one shift for each row.

    for (j) { s = dot(q[i], k[j]); ... o += exp(s - m) * v[j]; }
    ->   the same;  top = shifts[i], which the first thread sets to its m;  o = with_slope(o, sums[i] * exp(top - m));
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.contractions.attention.finding import WeightedSum, find_weighted_sums, has_scores
from retrograde.compiler.contractions.attention.generator import TILES, Weighing, fitting_tile, generate_attention
from retrograde.compiler.contractions.attention.matching import match_scores
from retrograde.compiler.contractions.attention.tracing import Shift
from retrograde.compiler.contractions.axes import Group
from retrograde.compiler.contractions.building import FormulaBuilder
from retrograde.compiler.contractions.finding import does_enough_work, has_few_lines
from retrograde.compiler.contractions.formulas import Formula, Formulas
from retrograde.compiler.contractions.operands import Operands
from retrograde.compiler.contractions.scratch import Renewal, ScratchLayout
from retrograde.compiler.contractions.tracing import Cell
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Op, Region, Space, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Atomic, Clear, Loop, applied
from retrograde.ir.types import BOOL, UNSIGNED
from retrograde.plan.schedule import Factors


class Attention:
    """Offer a kernel's loops from the last to the first, so that a pass for the totals can join the one it serves."""

    def __init__(self, operands: Operands) -> None:
        self.operands, self.formulas, self.taken = operands, Formulas(), list[TakenAttention]()

    def offer(self, loop: Loop, activity: Activity) -> bool:
        launch, context, formulas = self.operands.launch, self.operands.context, self.formulas
        found = functools.cache(lambda: find_weighted_sums(launch, loop, formulas, activity, context))

        def heuristic() -> Factors | bool:
            if not does_enough_work(launch, loop, context) or not found():
                return False
            few = any(has_few_lines([each.tiled.rows, each.tiled.keys], context) for each in found())
            return not few and {"tile": TILES[-1]}

        def take(tile: int) -> bool:
            tiles = [fitting_tile(each.scores, each.columns, tile, context) for each in found()]
            if tile not in TILES or not tiles or not all(tiles):
                return False
            renewal = Renewal(launch, loop, dict.fromkeys(cell for each in found() for cell in each.cells), context)
            b, proxies = renewal.after, dict[Cell, Value]()
            for each in sorted(found(), key=lambda each: not each.columns):
                group = next((other for other in reversed(self.taken) if other.join(each, loop)), None)
                if not group:
                    self.taken.append(group := TakenAttention(each, loop, min(tiles), formulas, self.operands))
                proxies |= group.proxies(group.members[-1], renewal)
            renewal.install(
                lambda cell, _, result: b.apply("with_slope", b.cast(result, proxies[cell].type), proxies[cell])
            )
            return True

        formulas.start_anew()
        return has_scores(loop, activity) and context.attempt("attend", loop, heuristic, take)


class _ScoredSum(NamedTuple):
    found: WeightedSum
    layout: ScratchLayout
    sums: Buffer
    rows: ScratchLayout  # of the shifts
    weight: Formula  # this and `translated` are in the first member's variables
    translated: Callable[[Formula], Formula]


class TakenAttention:
    """Sums over the same scores. Only the first may have columns."""

    def __init__(self, first: WeightedSum, loop: Loop, tile: int, formulas: Formulas, operands: Operands) -> None:
        self.tile, self.formulas, self.operands, self.context = tile, formulas, operands, operands.context
        self.loop, self.type, self.members = loop, first.weight.type, list[_ScoredSum]()
        self.shifts = Buffer("shifts", Space.GLOBAL, UNSIGNED[self.type.size])
        self.add(first, (*first.scores.rows, *first.scores.batches), first.weight, lambda formula: formula)

    def add(self, found: WeightedSum, rows: Group, weight: Formula, translated: Callable[[Formula], Formula]) -> None:
        layout = ScratchLayout((*found.columns, *found.scores.rows, *found.scores.batches), self.formulas)
        sums = layout.new_sums(self.type, self.operands.arrays)
        self.members.append(_ScoredSum(found, layout, sums, ScratchLayout(rows, self.formulas), weight, translated))

    def join(self, other: WeightedSum, loop: Loop) -> bool:
        """If its scores are the same, but for its variables. That of another loop must have the same shifts too."""
        first = self.members[0].found
        if other.columns or other.top.type is not self.type:
            return False
        if loop is not self.loop and _shifts(other) != _shifts(first):
            return False
        if same := match_scores(first, other, self.formulas, self.context):
            self.add(other, *same)
        return bool(same)

    def proxies(self, member: _ScoredSum, renewal: Renewal) -> dict[Cell, Value]:
        """For each cell, an equal value whose slope goes to scratch."""
        b, proxies, (found, layout, sums, rows, _, _) = renewal.after, {}, member
        builder = FormulaBuilder(b, outside=self.own_or_host)
        for at, (cell, traced) in enumerate(zip(found.cells, found.traced, strict=True)):
            scales = [b.cast(builder.of(scale), self.type) for scale in traced.scales]
            if traced.shift:
                scales.append(self.growth(renewal, builder, traced.shift, rows, at))
            proxy = b.load(sums, self.type, builder.of(layout.place(at)))
            if scales:
                scale = functools.reduce(functools.partial(b.apply, "mul"), scales)
                unscaled = b.apply("detach", b.apply("div", b.cast(renewal.result(cell), self.type), scale))
                proxy = b.apply("mul", b.apply("with_slope", unscaled, proxy), scale)
            proxies[cell] = proxy
        return proxies

    def own_or_host(self, value: Value) -> Value:
        return value if value.type.is_float else self.context.on_host(value)

    def growth(self, renewal: Renewal, builder: FormulaBuilder, shift: Shift, rows: ScratchLayout, at: int) -> Value:
        """From the row's shift to the thread's own. It is 1, unless the row's threads disagree."""
        b, context = renewal.after, self.context
        if self.shifts not in self.operands.sizes:
            size = self.operands.sizes[self.shifts] = rows.size(self.type, context)
            context.host.add(Clear(context.allocate(self.shifts, size), size))
        own = renewal.result(shift.cell)
        top = b.apply("elected", self.shifts, builder.of(rows.place(at)), own, name="top")
        exponent = b.apply("select", b.apply("eq", own, -math.inf), 0, b.apply("sub", top, own))
        if shift.growth.rate:
            exponent = b.apply("mul", exponent, builder.of(shift.growth.rate))
        return b.apply(shift.growth.function, exponent)

    def backward(self, used: Container[Value]) -> Launch | None:
        """If the kernel, which uses these, leaves an adjoint in any of the sums."""
        formulas, first, weighings = self.formulas, self.members[0].found, []
        bits = UNSIGNED[self.type.size]
        stored = self.members[0].rows.element(self.shifts, bits)
        under_top = formulas.substitution(
            {first.top: formulas.apply("bitcast", self.type, formulas.apply("not", bits, stored))}
        )
        for found, layout, sums, _, weight, translated in self.members:
            if (shadow := self.operands.arrays.shadows[sums, self.type]) in used:
                factors = [under_top(weight)]
                if found.traced[0].shift:
                    factors.append(formulas.apply("ne", BOOL, stored, formulas.literal(0, bits)))
                masked, adjoints = formulas.masked_product(factors, self.type), layout.element(shadow, self.type)
                weighings.append(Weighing(masked, found.value, found.columns, translated(adjoints)))
        if not weighings:
            return None
        return self.operands.finished(
            generate_attention(first.tiled, first.score, weighings, self.tile, formulas, self.operands)
        )


def _shifts(found: WeightedSum) -> set[Cell | None]:
    return {each.shift and each.shift.cell for each in found.traced}


def elect_shifts(body: Region) -> None:
    """The first thread of a row stores its shift, with the bits inverted so that zero means none."""

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if not op.results or not (operands := applied(op.result, "elected")):
            return None
        shifts, row, own = operands
        bits = UNSIGNED[own.type.size]
        mine = b.apply("not", b.apply("bitcast", own, type=bits))
        before = b.add(Atomic("atomicCAS", shifts, row, [const(bits, 0), mine])).result
        first = b.apply("select", b.apply("eq", before, 0), mine, before)
        return [b.apply("bitcast", b.apply("not", first), type=own.type)]

    rewrite(rule, body)
