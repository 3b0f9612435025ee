"""Sums a product over lanes too, where each lane makes a part and the kernel uses nothing but a group's total.

The code after the loop is traced for one block. Each float there is a set of the lanes' parts, until it has them all.

    for (k = lane; k < n; k += 32) s += a[k] * b[k];  y = warp_sum(s);   ->   s adds the whole product, in lane 0
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retrograde.compiler.analysis.flow import controls, pointed_at
from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.contractions.axes import Contraction
from retrograde.compiler.contractions.formulas import Formula, Formulas, NoContractionError
from retrograde.compiler.contractions.sums import Held, Lanes, SumAlgebra
from retrograde.compiler.contractions.tracing import BlockTrace, Cell, State, is_small, type_of
from retrograde.ir.core import Buffer, Op, Value, free_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WARP, Apply, If, Load, Loop, Shuffle, Store


def over_lanes(
    launch: Launch, loop: Loop, cells: Sequence[Cell], product: Contraction, formulas: Formulas, oracle: Oracle
) -> tuple[Contraction, Formula] | None:
    """The product with the lane among its summed axes, and a thread's lane."""
    threads = {formulas.leaf(index) for index in launch.thread_index}
    lanes = [axis for axis in product.batches if len(axis.places) == 1 and axis.places[0].leaves & threads]
    if not lanes or not (trace := _Totals(launch, loop, formulas, oracle)).in_lockstep:
        return None
    for lane in lanes:
        others = [axis for axis in (*product.batches, *product.rows, *product.columns) if axis is not lane]
        group = int(lane.extent.number or 0)
        if trace.are_lanes(group, lane.places[0], [place for axis in others for place in axis.places]):
            try:
                trace.follow(cells, group)
            except NoContractionError:
                return None
            batches = tuple(axis for axis in product.batches if axis is not lane)
            return product._replace(batches=batches, summed=(lane._replace(places=()), *product.summed)), lane.places[0]
    return None


class _Totals(BlockTrace):
    """A float is `whole`, which treats a group's parts alike, or "parts" of some leaves, or else unknown."""

    def __init__(self, launch: Launch, loop: Loop, formulas: Formulas, oracle: Oracle) -> None:
        super().__init__(launch, loop, SumAlgebra(formulas), oracle, in_lockstep=True)
        self.launch, self.groups = launch, dict[Formula, frozenset[Formula]]()  # for each part, those of its total
        self.whole = formulas.leaf(Value(formulas.unknown.type, "whole"))
        self.holding: set[Buffer] = set()  # the arrays in which parts were stored

    def are_lanes(self, group: int, lane: Formula, others: Iterable[Formula]) -> bool:
        """Whether each run of so many threads has one of each `lane`, and the same `others`."""
        if group < 2 or not (group == self.threads or WARP % group == self.threads % group == 0):
            return False
        uniformity, wanted = Uniformity(self.launch.blocks), group if WARP % group == 0 else BLOCK
        if any(uniformity.of(value) < wanted for outer, _ in self.around for value in controls(outer)):
            return False
        indices = {self.formulas.leaf(index): self.spread(self.lanes(index)) for index in self.launch.thread_index}
        ranks = range(self.threads)
        at = [self.formulas.substitution({leaf: each[rank] for leaf, each in indices.items()}, True) for rank in ranks]
        return all(at[rank](lane).number == rank % group for rank in ranks) and all(
            at[rank](other) is at[rank - rank % group](other) for other in others for rank in ranks
        )

    def follow(self, cells: Sequence[Cell], group: int) -> None:
        """Raises if anything but a total is used."""
        self.held |= {result: (self.whole,) for result in self.loop.results if result.type.is_float}
        for cell in cells:
            parts = tuple(self.formulas.leaf(Value(type_of(cell), "part")) for _ in range(self.threads))
            for first in range(0, self.threads, group):
                self.groups |= dict.fromkeys(parts[first : first + group], frozenset(parts[first : first + group]))
            if isinstance(cell, tuple):
                self.holding.add(cell[0])
                self.put(*cell, parts)
            else:
                self.held[cell] = parts
        inner: Op = self.loop
        for outer, region in reversed(self.around):
            self.run(region.ops[region.ops.index(inner) + 1 :])
            if isinstance(outer, If):
                self.held.update(zip(outer.results, map(self.of, region.yields), strict=True))
            else:
                self.require_whole(region.yields)
            self.require_apart(
                [op for arm in outer.regions for op in arm.walk() if arm is not region or isinstance(outer, Loop)]
            )
            inner = outer
        self.run(self.launch.body.ops[self.launch.body.ops.index(inner) + 1 :])

    def require_apart(self, ops: Sequence[Op]) -> None:
        if any(self.holding.intersection(pointed_at(op)) for op in ops):
            raise NoContractionError

    def of(self, value: Value) -> Held:
        """A float that is not yet known is from before the loop."""
        return self.held.get(value, (self.whole,)) if value.type.is_float else super().of(value)

    def is_whole(self, values: Iterable[Value]) -> bool:
        """For the threads that may be here."""
        tests = [self.spread(test.condition) for test in self.tests]
        columns = [self.spread(self.lanes(value)) for value in values if value.type.is_float]
        here = [rank for rank in range(self.threads) if all(test[rank] is not self.formulas.false for test in tests)]
        return all(column[rank] is self.whole for column in columns for rank in here)

    def require_whole(self, values: Iterable[Value]) -> None:
        if not self.is_whole(values):
            raise NoContractionError

    def results(self, op: Op) -> Sequence[Held] | None:
        is_held = any(self.holding.intersection(pointed_at(inner)) for inner in op.walk())
        if isinstance(op, Apply) and not any(value.type.is_float for value in (*op.operands, op.result)):
            return super().results(op)
        if not is_held and not isinstance(op, Shuffle | If | Store) and self.is_whole(free_in([op])):
            return [(self.whole,) if result.type.is_float else self.unknown for result in op.results]
        if isinstance(op, Apply) and op.function == "add":
            return [self.algebra.each(self.added, *map(self.lanes, op.operands))]
        if isinstance(op, Store):
            return self.stored(op)
        is_moved = isinstance(op, Shuffle | If | Loop | Load) or (isinstance(op, Apply) and op.function == "select")
        if not is_moved or (found := super().results(op)) is None:
            raise NoContractionError
        return found

    def stored(self, op: Store) -> Sequence[Held]:
        if not is_small(op):
            self.require_whole([op.value])
        elif op.buffer in self.holding or not self.is_whole([op.value]):
            self.holding.add(op.buffer)
            if not self.store(op):
                raise NoContractionError
        return []

    def added(self, *terms: Formula) -> Formula:
        parts = [
            part
            for term in terms
            if term is not self.whole
            for part in (term.operands if term.function == "parts" else [term])
        ]
        if len(set(parts)) < len(parts) or not all(part in self.groups for part in parts):
            return self.formulas.unknown
        left = sorted((part for part in parts if not self.groups[part].issubset(parts)), key=lambda part: part.serial)
        return self.formulas.apply("parts", terms[0].type, *left) if left else self.whole

    def summed(self, loop: Loop, count: Lanes, state: State) -> State:
        raise NoContractionError
