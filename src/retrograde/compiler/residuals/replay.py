"""Makes each forward value that the backward pass names available there, so that the two together are valid IR.

On entering the reverse of a branch or of a loop's iteration, the forward code of that scope is replayed. What cannot
be replayed comes from a tape: a loop's carried values, and what was read from memory that has since changed, or from
another lane. All of it is replayed and taped here; pruning then keeps the little that is needed.

    for (k...) a = sin(a);           ->   for (k...) { tape[k] = a; a = sin(a); }
    for (k, downwards) d *= cos(a);       for (k, downwards) d *= cos(tape[k]);

Replaying every scope makes a nest of d branches d * d long. So in a deep nest every few levels are checkpoints: the
first replay keeps their results in variables, and the later ones stop there.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from retrograde.compiler.analysis.flow import containing, cooperating
from retrograde.compiler.analysis.uniformity import Uniformity
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.residuals.reloads import Reloads
from retrograde.ir.builder import ZERO, Builder, rebuild
from retrograde.ir.core import Buffer, Op, Region, Tape, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Alloc, Barrier, If, Load, Loop, Store, WarpBarrier
from retrograde.ir.types import I32

_LEVELS_BETWEEN_CHECKPOINTS = 8


class Track:
    """How one forward loop numbers its iterations on its tapes.

    A loop that can be replayed is replayed just before it is reversed, and counts from zero. Any other is run once,
    so it numbers its iterations through all the iterations of the loops around it.
    """

    def __init__(self, loop: Loop, parent: Track | None, iterations: Value | None) -> None:
        self.loop, self.parent = loop, parent
        self.iterations = iterations  # at most, each time that it runs; None if they must be counted
        self.slot = loop.counter
        self.numbering: list[Op] = []  # computes `slot`


class Replay:
    def __init__(self, launch: Launch, memory: Reloads, bounds: Bounds) -> None:
        self.forward, self.memory, self.bounds = launch.body, memory, bounds
        self.uniformity = Uniformity(launch.blocks)
        self.b = Builder()
        self.available: dict[Value, Value] = {}
        self.tracks: dict[Loop, Track] = {}
        self.tapes: dict[Value, Tape] = {}
        self.track_of: dict[Tape, Track | None] = {}
        self.cooperating = cooperating(self.forward)
        # Their results can only come from the one run.
        self.run_once = {*memory.once_only, *memory.rewound.values(), *(memory.refills.keys() - memory.stretches)}
        unrepeatable = containing(self.forward, (self.run_once | memory.tile_readers).__contains__)
        self.run_once.update(loop for loop in self.forward.find(Loop) if not unrepeatable.isdisjoint(loop.body.ops))
        self.saves: dict[Op, list[Op]] = defaultdict(list)  # what to add after an operation of the forward
        self.cursors: list[Op] = []
        self.replayed_as: dict[Region, Region] = {}  # most recently
        self.saving_arms: dict[Region, tuple[Region, Loop]] = {}  # of a loop's body: as they run when the loop saves
        self.arm_tapes: dict[Buffer, tuple[Tape, If]] = {}  # each with the tape for every iteration, and its branch
        self.refills: set[Op] = set()  # the stores that the present replay repeats
        self.in_full: set[Op] = set()  # the stores and barriers of a stretch that is being replayed
        self.shared = launch.blocks.body
        self.checkpoints: dict[Op, list[Buffer]] = {}  # the variables that have their results, in the present scope
        self.unsaved: dict[Op, list[Buffer]] = {}  # those that the present replay is to fill
        self.number(self.forward, None)
        self.forward.ops[:0] = self.cursors

    def number(self, region: Region, parent: Track | None) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            b, track = Builder(region, op.span), parent
            if not isinstance(op, Loop):
                b.add(op)
            else:
                track = self.tracks[op] = Track(op, parent if op in self.run_once else None, self.bounds.iterations(op))
                self.number_iterations(b, track)
            for inner in op.regions:
                self.number(inner, track)

    def number_iterations(self, b: Builder, track: Track) -> None:
        loop, start = track.loop, Builder(span=track.loop.span)
        if track.parent is None:
            b.add(loop)
            return
        if track.iterations:
            first = start.apply("mul", start.cast(track.parent.slot, I32), start.cast(track.iterations, I32))
            b.add(loop)
        else:
            top = Builder()
            cursor = top.cell("cursor", ZERO)
            self.cursors += top.region.ops
            first = b.load(cursor, I32)
            self.run_once.add(b.region.ops[-1])
            b.add(loop)
            b.store(cursor, b.apply("add", first, b.cast(loop.result, I32)))
        track.slot = start.apply("add", first, start.cast(loop.counter, I32), name="slot")
        track.numbering = start.region.ops
        loop.body.ops[:0] = track.numbering

    def materialise(self, backward: Region) -> None:
        """Rewrites `backward` to follow the forward in the same region, and adds the forward's saves."""
        outermost = {*self.forward.ops} - self.memory.tile_readers
        for loop in self.forward.find(Loop):
            if loop in outermost or loop in self.run_once:
                self.save_carried(loop, loop)
        # The backward pass has tiles of its own, so that the forward's are pruned if nothing else needs them.
        for tile in [op for op in self.shared.ops if isinstance(op, Alloc) and op.buffer in self.memory.refilled]:
            self.shared.ops.insert(0, tile.clone(self.available))
        self.scope(backward, None, [])
        for b, op in rebuild(self.forward):
            b.region.ops += [op, *self.saves.get(op, ())]

    def tape(self, value: Value, track: Track | None) -> Tape:
        if value not in self.tapes:
            self.tapes[value] = Tape(value, self.uniformity.of(value))
            self.track_of[self.tapes[value]] = track
        return self.tapes[value]

    def save_carried(self, loop: Loop, instance: Loop) -> None:
        track = self.tracks[loop]
        slot = track.slot if instance is loop else instance.counter
        pairs = zip(loop.body.params[1:], instance.body.params[1:], strict=True)
        saves = [Store(self.tape(param, track), slot, value) for param, value in pairs]
        instance.body.ops[len(track.numbering) : len(track.numbering)] = saves
        for arm in (arm for op in loop.body.ops if isinstance(op, If) for arm in op.regions if arm.ops):
            self.saving_arms[arm] = arm if instance is loop else self.replayed_as[arm], instance

    def of(self, value: Value) -> Value:
        return self.available.get(value, value)

    def recall(self, value: Value, track: Track | None) -> None:
        recalled = self.b.load(self.tape(value, track), value.type, self.of(track.slot) if track else ZERO)
        recalled.name = value.name
        self.available[value] = recalled

    def scope(self, backward: Region, track: Track | None, replayed: Sequence[Op], loop: Loop | None = None) -> None:
        ops, backward.ops = backward.ops, []
        with self.b.inside(backward):
            self.unsaved = {
                branch: [self.b.cell(result.name or "checkpoint", const(result.type, 0)) for result in branch.results]
                for branch in self.find_checkpoints(replayed, 1)
            }
            self.refills = {*self.memory.refills.get(loop, ())} if loop else set()
            if loop in self.memory.rewound.values():
                self.b.add(Barrier())
            self.replay(replayed, track, saving=True)
            self.refills = set()
            outside = self.checkpoints
            self.checkpoints, self.unsaved = outside | self.unsaved, {}
            for op in ops:
                self.b.span = op.span
                self.reverse_operation(op, track)
        backward.yields = [self.of(value) for value in backward.yields]
        self.checkpoints = outside

    def find_checkpoints(self, ops: Sequence[Op], level: int) -> Iterator[If]:
        """Those within a loop are left to the replay of its iteration."""
        for op in ops:
            if isinstance(op, If) and op not in self.checkpoints:
                if level % _LEVELS_BETWEEN_CHECKPOINTS == 0:
                    yield op
                for arm in op.regions:
                    yield from self.find_checkpoints(arm.ops, level + 1)

    def arm(self, backward: Region, forward: Region, branch: If, track: Track | None) -> None:
        """An arm in a loop's body has tapes of its own for the loop's state, in case nothing else needs that."""
        if not track or forward not in self.saving_arms:
            self.scope(backward, track, forward.ops)
            return
        saving, instance = self.saving_arms[forward]
        outside, saves = {param: self.available[param] for param in track.loop.body.params[1:]}, []
        with self.b.inside() as start:
            for param, value in zip(outside, instance.body.params[1:], strict=True):
                tape = Tape(param, self.tapes[param].group)
                self.track_of[tape], self.arm_tapes[tape] = track, (self.tapes[param], branch)
                saves.append(Store(tape, track.slot if instance is track.loop else instance.counter, value))
                self.available[param] = self.b.load(tape, param.type, self.of(track.slot))
                self.available[param].name = param.name
        self.scope(backward, track, forward.ops)
        backward.ops[:0], saving.ops[:0] = start.ops, saves
        self.available |= outside

    def choose_tapes(self, needed: set[Buffer]) -> list[If]:
        """An arm keeps its own tape if no other of that value is `needed`. Gives the branches where one does."""
        users = Counter(self.arm_tapes[tape][0] if tape in self.arm_tapes else tape for tape in needed)
        kept = [tape for tape, (whole, _) in self.arm_tapes.items() if tape in needed and users[whole] == 1]
        for op in self.forward.find(Load):
            if op.buffer in self.arm_tapes and op.buffer not in kept:
                op.operands[0] = self.arm_tapes[op.buffer][0]
        return [self.arm_tapes[tape][1] for tape in kept]

    def reverse_operation(self, op: Op, track: Track | None) -> None:
        op.operands = [self.of(value) for value in op.operands]
        if isinstance(op, If) and op.mirror:
            for arm, forward in zip(op.regions, op.mirror.regions, strict=True):
                self.arm(arm, forward, op.mirror, track)
        elif isinstance(op, Loop) and (loop := op.mirror):
            if loop in self.memory.tile_readers and loop not in self.run_once:
                self.save_carried(loop, self.replay_loop(loop, track))
            own = self.tracks[loop]
            self.available[loop.counter] = op.counter
            with self.b.inside() as start:
                self.replay(own.numbering, own, saving=False)
                for param in loop.body.params[1:]:
                    self.recall(param, own)
            self.scope(op.body, own, loop.body.ops[len(own.numbering) :], loop)
            op.body.ops[:0] = start.ops
        else:
            for region in op.regions:
                self.scope(region, track, [])
        self.b.add(op)

    def replay(self, ops: Sequence[Op], track: Track | None, saving: bool) -> None:
        """With `saving`, the loops among `ops` fill their tapes, as their reverse comes next."""
        filling = False
        for op in ops:
            self.b.span = op.span
            fills = saving and bool(self.refills) and not self.refills.isdisjoint(op.walk())
            if filling and op in self.cooperating:
                self.b.add(Barrier())
                filling = False
            filling |= fills
            if op in self.refills or op in self.in_full:
                self.b.add(op.clone(self.available))
            elif op in self.run_once or op in self.memory.tile_readers:
                for result in op.results:
                    if result not in self.tapes:
                        self.saves[op].append(Store(self.tape(result, track), track.slot if track else ZERO, result))
                    self.recall(result, track)
            elif isinstance(op, Loop):
                instance = self.replay_loop(op, track)
                self.available.update(zip(op.results, instance.results, strict=True))
                if saving:
                    self.save_carried(op, instance)
            elif op in self.checkpoints:
                for result, cell in zip(op.results, self.checkpoints[op], strict=True):
                    self.available[result] = self.b.load(cell, result.type)
            elif isinstance(op, If):
                branch = self.b.add(If(self.of(op.condition), *(self.replay_region(arm, track) for arm in op.regions)))
                for result, copy in zip(op.results, branch.results, strict=True):
                    self.available[result], copy.name = copy, result.name
                for cell, copy in zip(self.unsaved.get(op, ()), branch.results, strict=False):
                    self.b.store(cell, copy)
            elif op.results and not isinstance(op, Alloc):
                self.b.add(op.clone(self.available))

    def replay_region(self, forward: Region, track: Track | None) -> Region:
        with self.b.inside(Region(param.fresh() for param in forward.params)) as region:
            self.available.update(zip(forward.params, region.params, strict=True))
            self.replay(forward.ops, track, saving=False)
            region.yields = [self.of(value) for value in forward.yields]
        self.replayed_as[forward] = region
        return region

    def replay_loop(self, loop: Loop, track: Track | None) -> Loop:
        count, start, *inits = map(self.of, loop.operands)
        if is_stretch := loop in self.memory.stretches:
            self.in_full = {*self.memory.refills[loop], *loop.body.find(Barrier), *loop.body.find(WarpBarrier)}
            self.b.add(Barrier())
        instance = Loop(count, start, inits, self.replay_region(loop.body, track))
        instance.span, instance.unroll = loop.span, loop.unroll
        for result, copy in zip(loop.results, instance.results, strict=True):
            copy.name = result.name
        self.b.add(instance)
        if is_stretch:
            self.in_full = set()
            self.b.add(Barrier())
        return instance
