"""Takes the sums of products out of a kernel's reverse, and makes their gradients as two more products.

A loop's sums come to be read from an array in scratch, `sums`, so that the reverse of what follows the loop adds their
adjoints to `d_sums`. A launch before the kernel fills `sums`, if its values are needed. Two after it take `d_sums` on.

for (k) s += x[m][k] * w[k][n];  y[m][n] = f(s);   ->   sums = x w;
                                                        y[m][n] = f(sums[m][n]);  reversed as usual
                                                        d_x += d_sums transpose(w);  d_w += transpose(x) d_sums;

Scratch has a place for each row with each column, and those that no thread computes keep an adjoint of zero. So the
branches round the loop need no analysis. Gradients are added atomically, so their addresses need none either.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.pairs import unmask
from retrograde.compiler.autodiff.reverse import Directions, reverse
from retrograde.compiler.context import Context
from retrograde.compiler.contractions.axes import unit_axis
from retrograde.compiler.contractions.building import FormulaBuilder
from retrograde.compiler.contractions.finding import FoundSum, find_sums, looks_promising, wins
from retrograde.compiler.contractions.formulas import Formula, Formulas, product, total
from retrograde.compiler.contractions.generator import TILES, Factor, TiledProduct, generate, size_of
from retrograde.compiler.contractions.tracing import Cell
from retrograde.compiler.memory.shadows import Arrays
from retrograde.compiler.passes.hoist import hoist_invariants
from retrograde.compiler.prepare import tidy
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Region, Space, Value, const, regions_in, substitute, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Alloc, Apply, If, Loop, MatrixProduct
from retrograde.ir.types import BF16, F16, F32, I32, I64, U32, Scalar, computed_as
from retrograde.plan.schedule import Factors


class Contractions:
    def __init__(self, launch: Launch, arrays: Arrays, context: Context) -> None:
        self.launch, self.arrays, self.context = launch, arrays, context
        self.taken: list[_Taken] = []
        self.names: list[str] = []  # of the launches so far

    def take_out(self, activity: Activity) -> bool:
        """Says whether it found any. It leaves the loops, for whatever else they do."""
        pending = list(_loops(self.launch.body))
        while pending:
            loop = pending.pop(0)
            if not looks_promising(loop, activity) or not self.offer(loop, activity):
                pending[:0] = _loops(loop.body)
        if self.taken:
            tidy(self.launch.body)
        return bool(self.taken)

    def offer(self, loop: Loop, activity: Activity) -> bool:
        launch, context, formulas = self.launch, self.context, Formulas()
        found = functools.cache(lambda: find_sums(launch, loop, formulas, activity, context))

        def heuristic() -> Factors | bool:
            return wins(launch, loop, found, context) and {"tile": TILES[-1]}

        def rewrite(tile: int) -> bool:
            if tile not in TILES or not found():
                return False
            taken = [_Taken(each, formulas, loop, tile, self) for each in found()]
            for each in taken:
                each.active = {array for array, type in each.loaded() if (array, type) in activity}
            _read_from_scratch(launch, loop, taken, context)
            self.taken += taken
            return True

        return context.attempt("contract", loop, heuristic, rewrite)

    def forward(self) -> list[Launch]:
        """The launches that fill the arrays of sums which the kernel still reads, once it has been reversed."""
        used = set(used_in(self.launch.body.ops))
        launches = [each.forward() for each in self.taken if each.sums in used]
        self.context.could_keep_results |= bool(launches)
        return launches

    def backward(self, launches: Sequence[Launch]) -> list[Launch]:
        """Those that follow `launches`."""
        used = {value for launch in launches for value in used_in(launch.body.ops)}
        reached = [each for each in self.taken if not used.isdisjoint(self.arrays.shadows_of(each.sums))]
        return [launch for each in reached for launch in each.backward()]


def _loops(region: Region) -> Iterator[Loop]:
    """The outermost, but for those of a function with a custom derivative."""
    for op in region.ops:
        if isinstance(op, Loop):
            yield op
        for arm in op.regions if isinstance(op, If) else ():
            yield from _loops(arm)


class _Taken:
    def __init__(self, found: FoundSum, formulas: Formulas, loop: Loop, tile: int, whole: Contractions) -> None:
        self.cells, self.contraction, self.formulas, self.tile = found.cells, found.contraction, formulas, tile
        self.launch, self.arrays, self.context = whole.launch, whole.arrays, whole.context
        self.names, self.length = whole.names, functools.cache(self._length)
        left, _, batches, rows, columns, _ = self.contraction
        self.type, self.active = left.type, set[Buffer]()
        operands = [_is_narrow(each) for each in self.contraction[:2]]
        self.in_tf32 = self.type is F32 and (all(operands) or bool(loop.body.find(MatrixProduct)))

        first_thread = formulas.leaf(self.launch.thread_index[0])
        moves = [any(first_thread in axis.places[0].leaves for axis in group) for group in (rows, columns)]
        self.layout = (*rows, *columns, *batches) if moves == [True, False] else (*columns, *rows, *batches)
        self.sums = Buffer("sums", Space.GLOBAL, None, restrict=True)
        self.size = self.context.host.apply("mul", size_of(self.layout, self.context), self.type.size)
        self.arrays.add_intermediate(self.sums, self.size)

    def loaded(self) -> list[tuple[Buffer, Scalar]]:
        parts = (*self.contraction.left.parts(), *self.contraction.right.parts())
        return [
            (part.subject, part.type) for part in parts if part.function == "load" and isinstance(part.subject, Buffer)
        ]

    def index(self, digits: Sequence[Formula]) -> Formula:
        terms, stride = [], self.formulas.literal(1).terms
        for axis, digit in zip(self.layout, digits, strict=True):
            terms.append(product(digit.terms, stride))
            stride = product(stride, axis.extent.terms)
        return self.formulas.polynomial(total(terms))

    def place(self, at: int) -> Formula:
        """Of a thread's sum."""
        return self.index([axis.places[at % len(axis.places)] for axis in self.layout])

    def element(self, array: Buffer) -> Formula:
        return self.formulas.load(array, self.type, self.index([axis.variable for axis in self.layout]))

    def _length(self, array: Buffer, type: Scalar) -> Value:
        host, primal = self.context.host, getattr(array, "primal", array)
        count = host.apply("div", host.cast(self.arrays.size(primal), I64), type.size)
        return host.apply("cast", count, type=U32, name=f"{primal.name}_length")

    def generated(self, product: TiledProduct, along: Formula | None) -> Launch:
        """`along` is the variable along which the results lie together."""
        if any(axis.variable is along for axis in product.rows.lines):
            product = product._replace(rows=product.columns, columns=product.rows)
        self.names.append(name := f"{product.name}_{len(self.names) + 1}")  # the arrays `x` and `x_` print alike
        launch = generate(product._replace(name=name), self.launch, self.tile, self.length, self.context)
        unmask(launch.body, Region())
        for stage in tidy, hoist_invariants, tidy:
            self.context.stages(launch)(stage, launch.body)
        return launch

    def forward(self) -> Launch:
        left, right, batches, rows, columns, summed = self.contraction
        element = self.element(self.context.allocate(self.sums, self.size))

        def finish(builder: FormulaBuilder, value: Value) -> None:
            builder.b.store(self.sums, value, builder.of(element.operands[0]))

        factors, name = (Factor(left, rows), Factor(right, columns)), f"{self.context.name}_sums"
        return self.generated(TiledProduct(name, *factors, summed, batches, finish, False, False), unit_axis(element))

    def backward(self) -> Iterator[Launch]:
        left, right, batches, rows, columns, summed = self.contraction
        adjoints = self.element(self.arrays.shadows[self.sums, self.type])
        for operand, own, other, theirs in (left, rows, right, columns), (right, columns, left, rows):
            if arrays := sorted(operand.arrays & self.active, key=lambda array: array.serial):
                name, finish = f"{self.context.name}_d_{arrays[0].name}", functools.partial(self.scatter, operand)
                factors = Factor(adjoints, own), Factor(other, summed)
                product = TiledProduct(name, *factors, theirs, batches, finish, True, self.in_tf32)
                yield self.generated(product, unit_axis(operand))

    def scatter(self, operand: Formula, builder: FormulaBuilder, adjoint: Value) -> None:
        """The operand's own reverse. Only a term that the source made can have left an adjoint that is not zero."""
        b = builder.b
        with b.when(b.apply("ne", adjoint, 0)):
            with b.inside() as forward:
                value = builder.fetch(operand)()
            activity = Activity(forward, self.active, [value], differentiable_operands)
            backward = reverse(forward, Directions(activity, self.arrays.shadows), [(value, adjoint)], [])
            for branch in backward.find(If):
                branch.mirror = None
            b.region.ops += [*forward.ops, *backward.ops]


def _is_narrow(operand: Formula) -> bool:
    """Whether it is a 16-bit float, or else zero."""
    if operand.function == "select":
        return all(map(_is_narrow, operand.operands[1:]))
    is_widened = operand.function == "cast" and operand.operands[0].type in (F16, BF16)
    return is_widened or operand.number == 0


def _read_from_scratch(launch: Launch, loop: Loop, taken: Sequence[_Taken], context: Context) -> None:
    """Where the loop rounds in a way of its own, or that decides a branch, it still gives the value."""
    before, after = Builder(span=loop.span), Builder(span=loop.span)
    keeps_value = context.keeps_results or any(
        isinstance(op, MatrixProduct)
        or (
            isinstance(op, Apply)
            and (op.pinned or op.function.startswith(("fma", "__fma")) or op.result.type in (F16, BF16))
        )
        for op in loop.walk()
    )
    places, added = FormulaBuilder(after, outside=context.on_host), dict[Cell, list[Value]]()
    for each in taken:
        for at, cell in enumerate(each.cells):
            added.setdefault(cell, []).append(after.load(each.sums, each.type, places.of(each.place(at))))

    def renewed(cell: Cell, start: Value, result: Value) -> Value:
        if cell not in added:
            return result
        value = functools.reduce(
            functools.partial(after.apply, "add"), added[cell], after.cast(start, computed_as(start.type))
        )
        if keeps_value:
            value = after.apply("with_slope", after.cast(result, value.type), value)
        value = after.cast(value, result.type)
        value.name = result.name
        return value

    replaced = {row.result: renewed(row.result, row.init, row.result) for row in loop.carried()}
    # What an array holds within the loop moves to another, as activity is known only for whole arrays.
    for array, type in dict.fromkeys(cell[:2] for cell in added if isinstance(cell, tuple)):
        within = array.fresh()
        launch.body.ops.insert(0, Alloc(within))
        substitute(loop.body, {array: within})
        for at in range((array.size or 0) // type.size):
            index = const(I32, at)
            before.store(within, start := before.load(array, type, index), index)
            after.store(array, renewed((array, type, at), start, after.load(within, type, index)), index)
    substitute(launch.body, replaced)
    region = next(region for region in regions_in(launch.body) if loop in region.ops)
    at = region.ops.index(loop)
    region.ops[at : at + 1] = [*before.region.ops, loop, *after.region.ops]
