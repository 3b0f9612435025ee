"""Gives a loop's tiles an array of their own, where the code after it only uses their memory again.

Activity is known only for whole arrays, so results that leave through the same memory would have the loop reversed.

    for (k) { pool[t] = x[..]; ... }  pool[t] = s;  y[..] = pool[u];   ->   for (k) { tiles[t] = x[..]; ... }  the same
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retrograde.compiler.analysis.flow import Places, pointed_at, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.contractions.formulas import Formulas, NoContractionError
from retrograde.compiler.contractions.sums import Held, Lanes, SumAlgebra
from retrograde.compiler.contractions.tracing import BlockTrace, State
from retrograde.compiler.memory.shared import has_room
from retrograde.ir.core import Buffer, Op, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Alloc, Load, Loop, Store
from retrograde.ir.types import I64


def separate_tiles(launch: Launch, loop: Loop, context: Context) -> None:
    places, tiles = Places(launch.body), written_in([loop])
    end = places.order[loop.walk()[-1]]
    for allocation in [op for op in launch.blocks.body.ops if isinstance(op, Alloc) and op.buffer in tiles]:
        pool = allocation.buffer
        users = [op for op in launch.body.walk() if pool in pointed_at(op)]
        later = {op for op in users if places.order[op] > end}
        if not later or places.loops(loop) or not all(isinstance(op, Load | Store) for op in users):
            continue
        if _Aftermath(launch, loop, pool, context).starts_afresh(later):
            move_to_twin(launch, allocation, set(users) - later, context)


def move_to_twin(launch: Launch, allocation: Alloc, accesses: Iterable[Op], context: Context) -> None:
    """If there is room for another such array."""
    pool = allocation.buffer
    if has_room(launch, allocation.operands[0] if allocation.operands else const(I64, pool.size or 0), context):
        twin = allocation.clone({})
        twin.buffer.same_memory_as = pool.same_memory_as or pool
        launch.blocks.body.ops.insert(0, twin)
        for op in accesses:
            op.operands[0] = twin.buffer


class _Aftermath(BlockTrace):
    def __init__(self, launch: Launch, loop: Loop, pool: Buffer, context: Context) -> None:
        super().__init__(launch, loop, SumAlgebra(Formulas()), context.oracle)
        self.pool, self.stored, self.met = pool, set[int](), set[Op]()

    def starts_afresh(self, accesses: set[Op]) -> bool:
        """Whether they read only bytes that every block has stored since the loop."""
        try:
            self.run(self.region.ops[self.region.ops.index(self.loop) + 1 :])
        except NoContractionError:
            return False
        return self.shares and accesses <= self.met

    def results(self, op: Op) -> Sequence[Held] | None:
        if not isinstance(op, Access) or op.buffer is not self.pool:
            is_float = bool(op.results) and not op.regions and op.result.type.is_float
            return [self.unknown] * len(op.results) if is_float and not op.writes else super().results(op)
        self.met.add(op)
        columns = map(self.spread, [self.lanes(op.index), *(test.condition for test in self.tests)])
        for index, *conditions in zip(*columns, strict=True):
            if self.formulas.false in conditions:
                continue
            if index.number is None:
                raise NoContractionError
            places = range(int(index.number) * op.type.size, int(index.number + 1) * op.type.size)
            if op.reads and not self.stored.issuperset(places):
                raise NoContractionError
            if all(each is self.formulas.true for each in conditions):
                self.stored.update(places)
        return [self.unknown] * len(op.results)

    def summed(self, loop: Loop, count: Lanes, state: State) -> State:
        """It might not run at all."""
        if self.pool in written_in([loop]):
            raise NoContractionError
        return super().summed(loop, count, state)
