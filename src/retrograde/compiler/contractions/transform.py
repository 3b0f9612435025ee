"""Takes the sums of products out of a kernel's reverse, and makes their gradients as two more products.

A loop's sums come to be read from an array in scratch, `sums`, so that the reverse of what follows the loop adds their
adjoints to `d_sums`. A launch before the kernel fills `sums`, if its values are needed. Two after it take `d_sums` on.

for (k) s += x[m][k] * w[k][n];  y[m][n] = f(s);   ->   sums = x w;
                                                        y[m][n] = f(sums[m][n]);  reversed as usual
                                                        d_x += d_sums transpose(w);  d_w += transpose(x) d_sums;
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.context import Context
from retrograde.compiler.contractions.attention.transform import Attention, elect_shifts
from retrograde.compiler.contractions.axes import unit_axis
from retrograde.compiler.contractions.building import FormulaBuilder
from retrograde.compiler.contractions.draining import draining, together
from retrograde.compiler.contractions.finding import FoundSum, find_sums, looks_promising, multiplies, wins
from retrograde.compiler.contractions.formulas import Formula, Formulas
from retrograde.compiler.contractions.generator import TILES, generate
from retrograde.compiler.contractions.lifetimes import separate_tiles
from retrograde.compiler.contractions.operands import Operands
from retrograde.compiler.contractions.rows import SeenThrough
from retrograde.compiler.contractions.scratch import Renewal, ScratchLayout
from retrograde.compiler.contractions.tensor_cores import (
    Scaled,
    generate_on_tensor_cores,
    measure_largest,
    suits_tensor_cores,
)
from retrograde.compiler.contractions.tiling import Factor, TiledProduct
from retrograde.compiler.contractions.tracing import Cell
from retrograde.compiler.contractions.webs import separate_webs
from retrograde.compiler.memory.shadows import Arrays
from retrograde.compiler.prepare import tidy
from retrograde.ir.core import Op, Region, Value, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Loop, MatrixProduct
from retrograde.ir.types import BF16, F16, F32, Scalar, computed_as
from retrograde.plan.schedule import Factors


class Contractions:
    def __init__(self, launch: Launch, arrays: Arrays, activity: Activity, context: Context) -> None:
        self.launch, self.arrays, self.activity, self.context = launch, arrays, activity, context
        self.operands = Operands(launch, arrays, activity, context)
        self.products: list[_Taken] = []
        self.attention, self.attended = Attention(self.operands), set[Loop]()

    def take_out(self, find_activity: Callable[[], Activity]) -> bool:
        """Says whether it found any. It leaves the loops, for whatever else they do."""
        launch, context = self.launch, self.context
        has_rows = self.take_through_rows(find_activity)
        self.take_from(lambda loop: loop not in self.attended)
        if self.products or self.attended:
            tidy(launch.body)
        if has_rows:
            separate_webs(launch, context)
        return bool(self.products or self.attended)

    def take_through_rows(self, find_activity: Callable[[], Activity]) -> bool:
        """Says whether it found any loop whose factors the kernel has first stored in a row."""
        launch, context = self.launch, self.context
        is_allowed = context.oracle.inputs is not None and (context.allows("contract") or context.allows("attend"))
        if not is_allowed or not any(looks_promising(loop, self.activity) for loop in launch.body.find(Loop)):
            return False
        rows = SeenThrough(launch, context.oracle)
        if recomputed := rows.recomputed:
            self.activity = find_activity()
            self.take_from(lambda loop: loop not in recomputed and not recomputed.isdisjoint(loop.walk()))
        rows.restore(but_for_maxima=bool(self.attended))
        if recomputed:
            self.activity = find_activity()
        return bool(self.products or self.attended)

    def take_from(self, is_wanted: Callable[[Loop], bool]) -> None:
        self.take_attention(is_wanted)
        self.take_products(lambda loop: is_wanted(loop) and loop not in self.attended)

    def take_attention(self, is_wanted: Callable[[Loop], bool]) -> None:
        pending = list(_loops(self.launch.body))
        while pending:
            if not is_wanted(loop := pending.pop()):
                continue
            if looks_promising(loop, self.activity) and self.attention.offer(loop, self.activity):
                self.attended.add(loop)
                separate_tiles(self.launch, loop, self.context)
            else:
                pending += _loops(loop.body)

    def take_products(self, is_wanted: Callable[[Loop], bool]) -> None:
        pending = list(_loops(self.launch.body))
        while pending:
            if not is_wanted(loop := pending.pop(0)):
                continue
            if not looks_promising(loop, self.activity):
                pending[:0] = _loops(loop.body)
            elif drained := self.offer_drained(loop):
                pending = [other for other in pending if other not in drained]
            elif not self.offer(loop):
                pending[:0] = _loops(loop.body)

    def offer_drained(self, loop: Loop) -> set[Op]:
        """Gives the operations after it that were taken with it."""
        if not (after := draining(self.launch, loop, lambda op: multiplies(op, self.activity))):
            return set()
        with together(self.launch, loop, after) as once:
            for row in once.carried():
                self.activity.count_as(row.result, row.next)
            is_taken = self.offer(once)
        return set(Region(ops=after).walk()) if is_taken else set()

    def offer(self, loop: Loop) -> bool:
        launch, context, formulas = self.launch, self.context, Formulas()
        found = functools.cache(lambda: find_sums(launch, loop, formulas, self.activity, context))

        def heuristic() -> Factors | bool:
            return wins(launch, loop, found, context) and {"tile": TILES[-1]}

        def rewrite(tile: int) -> bool:
            if tile not in TILES or not found():
                return False
            taken = [_Taken(each, formulas, loop, tile, self.operands) for each in found()]
            _read_from_scratch(launch, loop, taken, context)
            separate_tiles(launch, loop, context)
            self.products += taken
            return True

        return context.attempt("contract", loop, heuristic, rewrite)

    def forward(self) -> list[Launch]:
        """The launches that fill the arrays of sums which the kernel still reads, once it has been reversed."""
        if self.attended:
            self.context.stages(self.launch)(elect_shifts, self.launch.body)
        used = set(used_in(self.launch.body.ops))
        launches = [each.forward() for each in self.products if each.sums in used]
        self.context.could_keep_results |= bool(launches)
        return launches

    def backward(self, launches: Sequence[Launch]) -> list[Launch]:
        """Those that follow `launches`."""
        used = {value for launch in launches for value in used_in(launch.body.ops)}
        reached = [each for each in self.products if not used.isdisjoint(self.arrays.shadows_of(each.sums))]
        following = [launch for each in reached for launch in each.backward()]
        return following + [launch for each in self.attention.taken if (launch := each.backward(used))]


def _loops(region: Region) -> Iterator[Loop]:
    """The outermost, but for those of a function with a custom derivative."""
    for op in region.ops:
        if isinstance(op, Loop):
            yield op
        for arm in op.regions if isinstance(op, If) else ():
            yield from _loops(arm)


class _Taken:
    def __init__(self, found: FoundSum, formulas: Formulas, loop: Loop, tile: int, operands: Operands) -> None:
        self.cells, self.contraction, self.tile, self.operands = found.cells, found.contraction, tile, operands
        self.lane, (left, _, batches, rows, columns, _) = found.lane, self.contraction
        self.type, narrow = left.type, all(F32 not in _held_as(operand) for operand in self.contraction[:2])
        self.is_coarse = self.type is F32 and (narrow or bool(loop.body.find(MatrixProduct)))  # TF32 would lose nothing
        first_thread = formulas.leaf(operands.launch.thread_index[0])
        moves = [any(first_thread in axis.places[0].leaves for axis in group) for group in (rows, columns)]
        lines = (*rows, *columns) if moves == [True, False] else (*columns, *rows)
        self.layout = ScratchLayout((*lines, *batches), formulas)
        self.sums = self.layout.new_sums(self.type, operands.arrays)

    def own_sum(self, places: FormulaBuilder, at: int) -> Value:
        b, index = places.b, places.of(self.layout.place(at))
        if not self.lane:
            return b.load(self.sums, self.type, index)
        return b.guarded(b.apply("eq", places.of(self.lane), 0), lambda: [b.load(self.sums, self.type, index)])[0]

    def generated(self, product: TiledProduct) -> Launch:
        operands = self.operands
        return operands.finished(generate(product, operands.launch, self.tile, operands.length, operands.context))

    def forward(self) -> Launch:
        left, right, batches, rows, columns, summed = self.contraction
        context = self.operands.context
        element = self.layout.element(context.allocate(self.sums, self.layout.size(self.type, context)), self.type)

        def finish(builder: FormulaBuilder, value: Value) -> None:
            builder.b.store(self.sums, value, builder.of(element.operands[0]))

        factors, name = (Factor(left, rows), Factor(right, columns)), self.operands.name("sums")
        return self.generated(_turned(TiledProduct(name, *factors, summed, batches, finish, False), unit_axis(element)))

    def backward(self) -> Iterator[Launch]:
        left, right, batches, rows, columns, summed = self.contraction
        operands, context, shadow = (
            self.operands,
            self.operands.context,
            self.operands.arrays.shadows[self.sums, self.type],
        )
        adjoints, scaled = self.layout.element(shadow, self.type), None
        for operand, own, other, theirs in (left, rows, right, columns), (right, columns, left, rows):
            if not (active := operands.active_in(operand)):
                continue
            name, finish = operands.name(f"d_{active[0].name}"), functools.partial(operands.scatter, operand)
            factors = Factor(adjoints, own), Factor(other, summed)
            product = _turned(TiledProduct(name, *factors, theirs, batches, finish, True), unit_axis(operand))
            if not (self.is_coarse and self.tile == TILES[-1] and suits_tensor_cores(product, context)):
                yield self.generated(product)
                continue
            element = _packed_as(operand, other)
            if element is F16 and not scaled:
                count, name = operands.length(shadow, self.type), operands.name("largest")
                measuring, largest = measure_largest(name, shadow, count, operands.launch, context)
                scaled = Scaled(adjoints, largest)
                yield operands.finished(measuring)
            scaling = scaled if element is F16 else None
            launches = generate_on_tensor_cores(product, operands.launch, element, scaling, operands.length, context)
            yield from map(operands.finished, launches)


def _turned(product: TiledProduct, along: Formula | None) -> TiledProduct:
    """`along` is the variable along which the results lie together."""
    is_of_rows = any(axis.variable is along for axis in product.rows.lines)
    return product._replace(rows=product.columns, columns=product.rows) if is_of_rows else product


def _held_as(operand: Formula) -> set[Scalar]:
    """The types that its values were widened from, or else have. Zero has any."""
    if operand.function == "select":
        return _held_as(operand.operands[1]) | _held_as(operand.operands[2])
    if operand.function == "cast" and operand.operands[0].type in (F16, BF16):
        return {operand.operands[0].type}
    return set() if operand.number == 0 else {operand.type}


def _packed_as(operand: Formula, other: Formula) -> Scalar:
    """A 16-bit type serves if it holds `other`, and the gradient of `operand` is to have no more precision or range."""
    sources = {part.type for part in operand.parts() if part.type.is_float and part.subject and part.number is None}
    types = _held_as(other) | sources
    return types.pop() if len(types) == 1 else F32


def _read_from_scratch(launch: Launch, loop: Loop, taken: Sequence[_Taken], context: Context) -> None:
    """Where the loop rounds in a way of its own, or that decides a branch, it still gives the value."""
    keeps_value = context.keeps_results or any(
        isinstance(op, MatrixProduct)
        or (
            isinstance(op, Apply)
            and (op.pinned or op.function.startswith(("fma", "__fma")) or op.result.type in (F16, BF16))
        )
        for op in loop.walk()
    )
    renewal = Renewal(launch, loop, dict.fromkeys(cell for each in taken for cell in each.cells), context)
    b = renewal.after
    places, added = FormulaBuilder(b, outside=context.on_host), dict[Cell, list[Value]]()
    for each in taken:
        for at, cell in enumerate(each.cells):
            added.setdefault(cell, []).append(each.own_sum(places, at))

    def renewed(cell: Cell, start: Value, result: Value) -> Value:
        value = functools.reduce(functools.partial(b.apply, "add"), added[cell], b.cast(start, computed_as(start.type)))
        return b.apply("with_slope", b.cast(result, value.type), value) if keeps_value else value

    renewal.install(renewed)
