"""The array in scratch that a loop's sums come to be read from, so that the kernel's reverse leaves their adjoints.

It has a place for each row with each column, and those that no thread computes keep an adjoint of zero. So the branches
round the loop need no analysis.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from retrograde.compiler.context import Context
from retrograde.compiler.contractions.axes import Group
from retrograde.compiler.contractions.formulas import Formula, Formulas, product, total
from retrograde.compiler.contractions.tiling import size_of
from retrograde.compiler.contractions.tracing import Cell
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.memory.shadows import Arrays
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Space, Value, const, region_of, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Alloc, Loop
from retrograde.ir.types import I32, Scalar


class ScratchLayout:
    """Of an array with an element for each point of some axes, the fastest first."""

    def __init__(self, axes: Group, formulas: Formulas) -> None:
        self.axes, self.formulas = axes, formulas

    def index(self, digits: Sequence[Formula]) -> Formula:
        terms, stride = [], self.formulas.literal(1).terms
        for axis, digit in zip(self.axes, digits, strict=True):
            terms.append(product(digit.terms, stride))
            stride = product(stride, axis.extent.terms)
        return self.formulas.polynomial(total(terms))

    def place(self, at: int) -> Formula:
        """Of a thread's sum."""
        return self.index([axis.places[at % len(axis.places)] for axis in self.axes])

    def own_index(self) -> Formula:
        return self.index([axis.variable for axis in self.axes])

    def element(self, array: Buffer, type: Scalar) -> Formula:
        return self.formulas.load(array, type, self.own_index())

    def size(self, type: Scalar, context: Context) -> Value:
        return context.host.apply("mul", size_of(self.axes, context), type.size)

    def new_sums(self, type: Scalar, arrays: Arrays) -> Buffer:
        sums = Buffer("sums", Space.GLOBAL, None, restrict=True)
        arrays.add_intermediate(sums, self.size(type, arrays.context))
        return sums


class Renewal:
    """The code round a loop that gives some of its `cells` other values. Build those with `after`."""

    def __init__(self, launch: Launch, loop: Loop, cells: Collection[Cell], context: Context) -> None:
        self.launch, self.loop, self.cells, self.bounds = launch, loop, cells, Bounds(launch, context)
        self.before, self.after = Builder(span=loop.span), Builder(span=loop.span)
        # What an array holds within the loop moves to another, as activity is known only for whole arrays.
        self.within = {cell[:2]: cell[0].fresh() for cell in cells if isinstance(cell, tuple)}

    def result(self, cell: Cell) -> Value:
        """What the loop itself leaves."""
        if not isinstance(cell, tuple):
            return cell
        return self.after.load(self.within.get(cell[:2], cell[0]), cell[1], const(I32, cell[2]))

    def install(self, renewed: Callable[[Cell, Value, Value], Value]) -> None:
        """`renewed` takes a cell, with its values before and after the loop."""
        launch, loop, before, after = self.launch, self.loop, self.before, self.after

        def new(cell: Cell, start: Value) -> Value:
            result = self.result(cell)
            if cell not in self.cells:
                return result
            value = after.cast(renewed(cell, start, result), result.type)
            value.name = result.name
            return value

        replaced = {row.result: new(row.result, row.init) for row in loop.carried()}
        for (array, type), within in self.within.items():
            launch.body.ops.insert(0, Alloc(within))
            ends = [self.bounds.upper(op.index) for op in loop.body.find(Access) if op.buffer is array]
            length = (array.size or 0) // type.size
            substitute(loop.body, {array: within})
            for at in range(min(length, max(int(end.value) + 1 if isinstance(end, Const) else length for end in ends))):
                index = const(I32, at)
                before.store(within, start := before.load(array, type, index), index)
                after.store(array, new((array, type, at), start), index)
        substitute(launch.body, replaced)
        region = region_of(loop, launch.body)
        at = region.ops.index(loop)
        region.ops[at : at + 1] = [*before.region.ops, loop, *after.region.ops]
