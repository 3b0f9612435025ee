"""Which forward loads the backward pass may simply repeat, and which stores it must undo for that.

A load can be repeated at any time if nothing wrote there before it, or nothing writes there after it. A tile that each
iteration fills afresh is filled again. If an iteration may read what an earlier one left, its stores are undone.
A loop that only reads any other tile can be repeated at its mirrored place, if the later stores to the tile are undone.
That saves each element once, rather than each time that it is read. A shuffle can be repeated by the same lanes.

    for (k...) s += tile[k]; tile[t] = v;   ->   for (k...) s += tile[k]; before = tile[t]; tile[t] = v;
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping

from retrograde.compiler.analysis.activity import Contents, Node
from retrograde.compiler.analysis.flow import (
    Places,
    accesses_by_buffer,
    computed_from,
    containing,
    controls,
    reachable,
    read_by,
    written_by,
    written_in,
)
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.identities.tiles import reads_only_what_it_stores
from retrograde.compiler.memory.facts import ArrayFacts
from retrograde.errors import SourceError
from retrograde.ir.builder import rebuild
from retrograde.ir.core import AdjointOf, Buffer, Const, Op, Region, Space, Value, defined_in, free_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import (
    UNROLL,
    Access,
    Alloc,
    Apply,
    Barrier,
    Custom,
    Load,
    Loop,
    Offset,
    Opaque,
    Shuffle,
    Store,
    WarpBarrier,
)

_MOST_UNROLLED = 200  # operations


class Reloads:
    def __init__(
        self,
        launch: Launch,
        facts: Mapping[Contents, ArrayFacts],
        active: Container[Node],
        keep_tiles: bool,
        repeat_shuffles: bool = False,
    ) -> None:
        body = self.body = launch.body
        self.facts = facts
        self.places = Places(body)
        self.writes: dict[Buffer, list[Op]] = defaultdict(list)
        for op in body.walk():
            for buffer in written_by(op):
                self.writes[buffer].append(op)
        self.loops_that_write = {b: {self.places.outermost(op) for op in ops} for b, ops in self.writes.items()}
        self.undone: set[Op] = set()
        self.restored: set[Buffer] = set()
        self.tile_readers: set[Op] = set()
        self.reloadable: set[Op] = set()
        self.restore_for_custom_derivatives()
        self.refills: dict[Op, list[Store]] = defaultdict(list)  # by loop
        self.refilled: set[Buffer] = set()
        self.rewound: dict[Buffer, Loop] = {}  # each is as it was read when the reverse of an iteration starts
        self.shuffles = {op for op in body.find(Shuffle) if repeat_shuffles and self.is_worth_repeating(op)}
        if keep_tiles:
            self.reversed = containing(body, lambda op: _has_reverse(op, active))
            self.renew_tiles(launch)
            self.restore_tiles()
        self.once_only = {op for op in body.walk() if op.results and not op.regions and not self.repeatable(op)}
        self.stretches = {op for op in self.refills if isinstance(op, Loop) and op.is_stretch and self.can_replay(op)}

    def is_worth_repeating(self, shuffle: Shuffle) -> bool:
        """To save it, the forward would have to run its branch or loop as well as the replay.

        But a tape spares an inner loop, where the forward must run anyway for an outer loop's state.
        """
        loops = self.places.loops(shuffle)
        if not any(row.param.type.is_float for loop in loops for row in loop.carried()):
            return bool(self.places.around[shuffle])
        inside = defined_in(loops[-1].body.ops)
        sources = reachable([shuffle.result], lambda v: free_in([v.op]) if v.op and v in inside else ())
        return not any(isinstance(v.op, Loop) and v.op.unroll != UNROLL for v in sources & inside)

    def short_loops_in_nests(self) -> list[Loop]:
        """Those that cannot be replayed, and would save their state in scratch. Unrolled, they save what they read."""
        return [
            loop
            for loop in self.body.find(Loop)
            if isinstance(loop.count, Const)
            and loop.count.value * len(loop.walk()) <= _MOST_UNROLLED
            and self.places.loops(loop)
            and any(row.param.type.is_float for row in loop.carried())
            and not self.once_only.isdisjoint(loop.walk())
        ]

    def can_replay(self, loop: Loop) -> bool:
        """Whether it gives the same when it is run again from its carried values, with the tiles that it refills."""
        own = {store.buffer for store in self.refills.get(loop, ())}
        return not any(
            op in self.once_only
            or op in self.reloadable
            or (isinstance(op, Barrier) and not own)
            or (op is not loop and op in self.refills)
            or op in self.rewound.values()
            for op in loop.walk()
        )

    def writes_after(self, op: Op, buffer: Buffer) -> list[Op]:
        start = self.places.order[self.places.outermost(op)]
        return [write for write in self.writes[buffer] if self.places.order[write] >= start]

    def can_undo(self, write: Op) -> bool:
        return isinstance(write, Store) and self.facts[write.buffer, write.type].stores_owned

    def restore(self, buffer: Buffer, writes: list[Op]) -> None:
        self.undone.update(writes)
        if writes:
            self.restored.add(buffer)

    def restore_for_custom_derivatives(self) -> None:
        for call in self.body.find(Custom):
            backward = call.regions[1]
            own = {op.buffer for op in backward.find(Alloc)}
            for op in backward.walk():
                for buffer in read_by(op):
                    if isinstance(buffer, AdjointOf) or buffer in own or (isinstance(op, Load) and op.original):
                        continue
                    if isinstance(op, Load) and self.untouched_before(call, buffer):
                        op.original = True
                        continue
                    writes = self.writes_after(call, buffer)
                    if not all(map(self.can_undo, writes)):
                        raise SourceError(
                            op.span,
                            f"the custom derivative of '{call.name}' reads '{buffer.name}', which is later written "
                            "in a way that cannot be taken back",
                            "Pass the values that it needs by value.",
                        )
                    self.restore(buffer, writes)

    def untouched_before(self, call: Custom, buffer: Buffer) -> bool:
        first, outermost = self.places.order[self.writes[buffer][0]], self.places.outermost(call)
        in_loop = outermost is not call and outermost in self.loops_that_write[buffer]
        return buffer.space is Space.GLOBAL and first > self.places.order[call] and not in_loop

    def renew_tiles(self, launch: Launch) -> None:
        """In the order of their first writes, as one tile may be filled from another."""
        accesses, uniformity = accesses_by_buffer(self.body), Uniformity(launch.blocks)
        for tile, writes in list(self.writes.items()):
            stores = [op for op in writes if isinstance(op, Store)]
            if tile.space is not Space.SHARED or tile in self.restored or not stores or stores != writes:
                continue
            loop = self.filled_first_by(accesses[tile])
            if not loop or loop not in self.reversed or any(uniformity.of(value) < BLOCK for value in controls(loop)):
                continue
            if any(isinstance(op, Custom | Opaque) for op in loop.walk()):
                continue
            afresh = all(map(self.is_always_alike, stores)) or reads_only_what_it_stores(launch, loop, tile)
            if afresh and all(self.can_repeat(store, loop) for store in stores):
                self.refills[loop] += stores
                self.refilled.add(tile)
            elif all(map(self.can_undo, stores)):
                self.restore(tile, writes)
                self.rewound[tile] = loop

    def filled_first_by(self, accesses: list[Access]) -> Loop | None:
        """The innermost loop with all these accesses, if each iteration makes its stores before its loads."""
        around = [[outer for outer, _ in self.places.around[op]] for op in accesses]
        common = [outers[0] for outers in zip(*around, strict=False) if len(set(outers)) == 1]
        if not common or not isinstance(loop := common[-1], Loop):
            return None
        tops = [self.places.order[self.within(op, loop)] for op in accesses]
        last_store = max(top for top, op in zip(tops, accesses, strict=True) if op.writes)
        return loop if all(top > last_store for top, op in zip(tops, accesses, strict=True) if op.reads) else None

    def within(self, op: Op, loop: Loop) -> Op:
        """The statement of the loop's body that `op` is part of."""
        return [*(outer for outer, _ in self.places.around[op]), op][len(self.places.around[loop]) + 1]

    def is_always_alike(self, store: Store) -> bool:
        """Whether a thread stores to the same elements each time round the loops that cooperate."""
        around = [outer for outer, _ in self.places.around[store]]
        together = [at for at, outer in enumerate(around) if isinstance(outer, Loop) and outer.body.find(Barrier)]
        if not together:
            return False
        own = around[together[-1] + 1 :]
        counters = {outer.counter for outer in own if isinstance(outer, Loop)}
        sources = computed_from([store.index, *(value for outer in own for value in controls(outer))])
        changing = sources & defined_in([around[together[0]]])
        return all(value in counters or isinstance(value.op, Apply) for value in changing)

    def can_repeat(self, store: Store, loop: Loop) -> bool:
        """A value from outside its statement may come from a tape."""
        ops = self.within(store, loop).walk()
        if any(op.collective and not isinstance(op, WarpBarrier) for op in ops):
            return False
        return all(self.repeatable(op) for op in ops if op.results and not op.regions)

    def restore_tiles(self) -> None:
        shared = {b for b in self.writes if b.space is Space.SHARED and not isinstance(b, AdjointOf)}
        tiles = {b for b in shared - self.refilled - self.rewound.keys() if all(map(self.can_undo, self.writes[b]))}
        changing = containing(self.body, lambda op: op.collective or not tiles.isdisjoint(written_by(op)))
        readers: dict[Load, Loop] = {}
        for load in self.body.find(Load):
            around = [outer for outer, _ in self.places.around[load]]
            loop = next((outer for outer in around if isinstance(outer, Loop) and outer not in changing), None)
            if (
                loop
                and loop in self.reversed
                and load.buffer in tiles
                and not any(isinstance(outer, Custom) for outer in around)
            ):
                readers[load] = loop
        for loop, buffer in {(loop, load.buffer) for load, loop in readers.items()}:
            self.restore(buffer, self.writes_after(loop, buffer))
        self.reloadable.update(load for load in readers if load.buffer in self.restored)
        self.tile_readers.update(loop for load, loop in readers.items() if load in self.reloadable)

    def repeatable(self, op: Op) -> bool:
        if isinstance(op, Load):
            renewed = op.buffer in self.refilled or op.buffer in self.rewound
            if op.original or op in self.reloadable or renewed or not self.writes[op.buffer]:
                return True
            last = self.places.order[self.writes[op.buffer][-1]] < self.places.order[op]
            looped = self.places.outermost(op) in self.loops_that_write[op.buffer]
            return last and not looped and op.buffer not in self.restored
        if isinstance(op, Opaque):
            return op.effect == "none" and not any(self.writes[buffer] for buffer in read_by(op))
        return isinstance(op, Apply | Offset | Alloc) or op in self.shuffles

    def remember_overwritten(self) -> dict[Op, Value]:
        """Loads what each store to undo overwrites."""
        overwritten: dict[Op, Value] = {}
        for b, op in rebuild(self.body):
            if isinstance(op, Store) and op in self.undone:
                load = b.add(Load(op.buffer, op.index, op.type))
                overwritten[op], load.result.name = load.result, f"{op.buffer.name}_before"
                self.once_only.add(load)
            b.add(op)
        return overwritten


def _has_reverse(op: Op, active: Container[Node]) -> bool:
    stores = isinstance(op, Access) and op.writes and (op.buffer, op.type) in active
    return stores or isinstance(op, Custom) or any(result in active for result in op.results)


def privatise(regions: list[Region], arguments: list[Value]) -> dict[Buffer, Buffer]:
    """Sends each write to an argument, and each load that may see it, to a copy. Gives the original of each copy."""
    written = {buffer for region in regions for buffer in written_in(region.ops)}
    copies = {
        buffer: Buffer(f"{buffer.name}_replayed", Space.GLOBAL, buffer.element)
        for buffer in arguments
        if isinstance(buffer, Buffer) and buffer in written
    }
    for op in (op for region in regions for op in region.walk()):
        if not (isinstance(op, Load) and op.original) and not isinstance(op, Apply):
            op.operands = [copies.get(value, value) if isinstance(value, Buffer) else value for value in op.operands]
    return {copy: buffer for buffer, copy in copies.items()}
