"""Gives each tape that survived pruning its memory: registers where its length is small and known, otherwise scratch.

for (k < 8) tape[k] = a;   ->   float tape[8]; for (k < 8, unrolled) tape[k] = a;
for (k < n) tape[k] = a;   ->   for (k < n) scratch[start + k * threads] = a;
"""

from __future__ import annotations

from collections.abc import Mapping

from retrograde.compiler.analysis.flow import computed_from
from retrograde.compiler.context import Context
from retrograde.compiler.residuals.replay import Replay, Track
from retrograde.ir.builder import ZERO, Builder, rebuild
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Tape, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WARP, Access, Alloc, Atomic, Load, Loop
from retrograde.ir.types import I32, I64

_MOST_LOCAL_SLOTS = 64
_MOST_UNROLLED_SLOTS = 16


def _lineage(track: Track | None) -> list[Track]:
    """The tracks whose iterations multiply to give this one's slots. A counted track includes those around it."""
    return [] if track is None else [track, *(_lineage(track.parent) if track.iterations else [])]


class Tapes:
    def __init__(self, body: Region, storage: Replay, context: Context) -> None:
        self.context, self.storage = context, storage
        self.checkpoints: dict[Tape, int] = {}  # of windows, with their slots
        live = dict.fromkeys(op.buffer for op in body.find(Load) if isinstance(op.buffer, Tape))
        self.in_scratch: dict[Tape, list[Track]] = {}
        for tape in live:
            assert isinstance(tape, Tape) and tape.element
            lineage = _lineage(storage.track_of[tape])
            slots = 1
            for track in lineage:
                slots *= int(track.iterations.value) if isinstance(track.iterations, Const) else _MOST_LOCAL_SLOTS + 1
            if slots <= _MOST_LOCAL_SLOTS:
                tape.size = max(slots, 1) * tape.element.size
                body.ops.insert(0, Alloc(tape))
            else:
                tape.space = Space.GLOBAL
                self.in_scratch[tape] = lineage
            if lineage:
                where = "tape in scratch" if tape in self.in_scratch else "tape in registers"
                context.note(where, lineage[0].loop, value=tape.name.removesuffix("_saved"), size=tape.element.size)
        outermost = dict.fromkeys(tracks[-1] for tracks in self.in_scratch.values())
        self.counted = [track for track in outermost if not track.iterations]
        self.counts: dict[Track, Value] = {}
        self.most_iterations = Buffer("most_iterations", Space.GLOBAL, I32)
        self.by_warp = {  # the lanes of a warp save the same in the same slots, and fill each slot once
            tape
            for tape, tracks in self.in_scratch.items()
            if tape.group >= WARP and all(track.iterations and track.loop in storage.run_once for track in tracks)
        }
        _unroll_over_local_tapes(body)

    def slots(self, coarsening: int, in_kernel: Builder | None = None) -> dict[Tape, Value]:
        """How many a thread needs on each tape in scratch, by the counts that the host has or that a kernel reads."""
        b, slots = in_kernel or self.context.host, dict[Tape, Value]()
        counts = self._read(in_kernel) if in_kernel else self.counts
        for tape, tracks in self.in_scratch.items():
            slots[tape] = const(I64, coarsening)
            for track in tracks:
                slots[tape] = b.apply("mul", slots[tape], track.iterations or counts[track])
        return slots | {tape: const(I64, count) for tape, count in self.checkpoints.items()}

    def count(self, forward: Launch, copies: Mapping[Value, Value], outcome: str) -> None:
        """Makes `forward`, a copy of the forward kernel, record the most slots that any thread uses of each track."""
        start, end = Builder(), Builder()
        after: dict[Op, list[Op]] = {}
        for position, track in enumerate(self.counted):
            self.context.note(outcome, track.loop)
            most, update = start.cell("most_iterations", ZERO), Builder()
            loop = copies[track.loop.result].op
            assert isinstance(loop, Loop)
            # The limit of a loop over a list costs nothing to find, and is no longer than the list.
            listed = track.parent is None and loop.bounded and _comes_from_data(loop.count)
            so_far, used = update.load(most, I32), update.cast(loop.count if listed else loop.result, I32)
            update.store(most, update.apply("add" if track.parent else "max", so_far, used))
            after[loop] = update.region.ops
            end.add(Atomic("atomicMax", self.most_iterations, const(I32, position), [end.load(most, I32)]))
        for b, op in rebuild(forward.body):
            b.region.ops += [op, *after.get(op, ())]
        forward.body.ops = [*start.region.ops, *forward.body.ops, *end.region.ops]

    def read_counts(self) -> None:
        self.counts = self._read(self.context.host)

    def _read(self, b: Builder) -> dict[Track, Value]:
        return {
            track: b.cast(b.load(self.most_iterations, I32, const(I32, position)), I64)
            for position, track in enumerate(self.counted)
        }


def _comes_from_data(count: Value) -> bool:
    """Whether a loop runs from one loaded index to another."""
    loads = [value.op for value in computed_from([count]) if isinstance(value.op, Load)]
    return len(loads) == 2 and loads[0].buffer is loads[1].buffer


def _unroll_over_local_tapes(body: Region) -> None:
    """An array stays in registers only if its indices become literals."""
    for loop in body.find(Loop):
        if isinstance(loop.count, Const) and loop.count.value <= _MOST_UNROLLED_SLOTS and loop.unroll is None:
            buffers = [op.buffer for op in loop.body.find(Access)]
            loop.unroll = 0 if any(isinstance(b, Tape) and b.space is Space.LOCAL for b in buffers) else None


def interleave(body: Region, starts: Mapping[Tape, Value], savers: Mapping[Tape, Value]) -> None:
    """Lays scratch tapes out as [block][slot][saver], so that a warp's accesses coalesce."""
    for b, op in rebuild(body):
        if isinstance(op, Access) and isinstance(op.buffer, Tape) and op.buffer.space is Space.GLOBAL:
            op.operands[1] = b.apply("add", b.apply("mul", b.cast(op.index, I64), savers[op.buffer]), starts[op.buffer])
        b.add(op)
