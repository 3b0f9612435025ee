"""Gives the tapes of a loop whose length the data decide a fixed size, so that nothing has to count its iterations.

They hold a window of `w` iterations. A thread that makes more reverses them a window at a time, and first runs that
window again from a checkpoint. The state at window `j` is kept in slot `ffs(j)`, so a few slots serve any length, and
`m` windows take about `1 + log2(m) / 2` more runs of the loop.

    for (k...) tape[k] = a;         ->   for (k...) tape[min(k, w)] = a;
    for (k < n, down) f(tape[k]);        for (j < n / w, down) { if (n > w) refill(j); for (i < w, down) f(tape[i]); }
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.flow import Places, computed_from, cooperates, read_by, written_by, written_in
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.mapping.axes import strip
from retrograde.compiler.passes.prune import prune
from retrograde.ir.builder import ZERO, Builder, rebuild
from retrograde.ir.core import TRUE, Buffer, Op, Region, Space, Tape, Value, defined_in, free_in, replace, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WARP, Access, Apply, Barrier, Load, Loop, Opaque
from retrograde.ir.types import I32, POINTER

_LEVELS = 33  # the results of `__ffs`


class LoopPair(NamedTuple):
    """A loop that fills some tapes, and the one that reads them."""

    saving: Loop
    reading: Loop
    refilling: Loop  # a copy of the first, which does nothing else


def find_loop_pairs(
    launch: Launch, tapes: Collection[Tape], refilled: Container[Buffer], is_replay: bool
) -> list[LoopPair] | None:
    """None unless each saving loop can run again where it is read.

    It may store to the tiles that are `refilled` in each iteration. If it `is_replay`, its loads may be repeated there.
    """
    places = Places(launch.body)
    found = {(op.writes, _numbering(op, places)): None for op in launch.body.find(Access) if op.buffer in tapes}
    loops = [loop for _, loop in found if loop]
    if len(loops) < len(found) or [writes for writes, _ in found] != [True, False] * (len(loops) // 2):
        return None
    pairs = []
    for saving, reading in zip(loops[::2], loops[1::2], strict=True):
        are_mirrored = reading.descending and not saving.descending and not reading.exits_early
        if not are_mirrored or places.loops(saving) != places.loops(reading):
            return None
        prune(Region(ops=[refilling := saving.clone({})]), tapes.__contains__, reports=False)
        each = LoopPair(saving, reading, refilling)
        if not _can_meet(launch, each) or not _finds_the_same(each, places, tapes, refilled, is_replay):
            return None
        hidden = defined_in(launch.body.ops) - _visible_at(reading, launch.body, places)
        if not _carry_along(refilling, hidden):
            return None
        pairs.append(each)
    return pairs


def _numbering(access: Access, places: Places) -> Loop | None:
    """The outermost loop whose counter is part of the index, if it is so by arithmetic alone."""
    parts = computed_from([access.index])
    around = list(itertools.dropwhile(lambda loop: loop.counter not in parts, places.loops(access)))
    varying = (parts & defined_in(around[:1])) - {loop.counter for loop in around}
    return around[0] if around and all(isinstance(value.op, Apply) for value in varying) else None


def _can_meet(launch: Launch, pair: LoopPair) -> bool:
    """Threads that cooperate must refill together."""
    group = BLOCK if pair.refilling.body.find(Barrier) else WARP
    return not cooperates(pair.refilling) or Uniformity(launch.blocks).of(pair.reading.count) >= group


def _finds_the_same(
    pair: LoopPair, places: Places, tapes: Container[Buffer], refilled: Container[Buffer], is_replay: bool
) -> bool:
    """Whether the memory that the loop reads is, all through its reverse, as it was."""
    saving, reading, refilling = pair
    ops, own = refilling.walk(), defined_in([refilling])
    if any((isinstance(op, Opaque) and op.effect != "none") or (isinstance(op, Load) and op.is_fresh) for op in ops):
        return False
    start, end, within = places.order[saving], places.order[reading.walk()[-1]], set(saving.walk())

    def stays(buffer: Buffer) -> bool:
        if buffer in refilled and buffer in written_in([refilling]):
            return within.issuperset(op for op in places.order if buffer in (*read_by(op), *written_by(op)))
        writes = [op for op in places.order if buffer in written_by(op)]
        if is_replay or buffer.space is Space.LOCAL:
            return not any(start <= places.order[op] <= end for op in writes)
        return all(places.order[op] < start and places.outermost(op) is not places.outermost(saving) for op in writes)

    used = {buffer for op in ops for buffer in (*read_by(op), *written_by(op))}
    return all(buffer in tapes or buffer in own or stays(buffer) for buffer in used)


def _visible_at(op: Op, body: Region, places: Places) -> set[Value]:
    regions = [body, *(region for _, region in places.around[op])]
    steps = [*(outer for outer, _ in places.around[op]), op]
    earlier = [
        each for region, step in zip(regions, steps, strict=True) for each in region.ops[: region.ops.index(step)]
    ]
    return {*(value for each in earlier for value in each.results), *(p for region in regions for p in region.params)}


def _carry_along(loop: Loop, hidden: Container[Value]) -> bool:
    """What the loop takes from a branch that has ended becomes part of its state."""
    for value in dict.fromkeys([*free_in(loop.body.ops), *loop.body.yields[1:]]):
        if value in hidden:
            if value.type is POINTER:
                return False
            substitute(loop.body, {value: (param := value.fresh())})
            loop.carry(value, param, param)
    return True


def apply_window(body: Region, pair: LoopPair, tapes: Collection[Tape], length: Value) -> Counter[Tape]:
    """`tapes` then need `length + 1` iterations. Gives the tapes of the checkpoints, with their slots."""
    saving, reading, refilling = pair
    checkpoints, before = _Checkpoints(refilling.body.params[1:]), Builder(span=saving.span)
    checkpoints.store(before, ZERO, refilling.operands[2:])
    spare, start = before.cast(length, saving.count.type), Builder(span=saving.span)
    _renumber(saving, tapes, start.apply("min", saving.counter, spare, name="slot"))
    saving.body.ops[:0] = start.region.ops
    replace(body, saving, [*before.region.ops, saving])

    b, count = Builder(span=reading.span), reading.count
    length, rows = b.cast(length, count.type), reading.carried()
    windows = b.apply("trips", 0, count, length, name="windows")
    with b.inside(Region([Value(count.type, "window"), *(row.param.fresh() for row in rows)])) as outer:
        window, *state = outer.params
        _refill(b, refilling, tapes, checkpoints, _Window(window, windows, length, count))
        first, slot = b.apply("mul", window, length), Value(count.type, "slot")
        _renumber(reading, tapes, slot)
        start = Builder(span=reading.span)
        substitute(reading.body, {reading.counter: start.apply("add", first, slot, name=reading.counter.name)})
        reading.body.ops[:0], reading.body.params[0] = start.region.ops, slot
        inner = b.add(Loop(b.apply("min", b.apply("sub", count, first), length), TRUE, state, reading.body))
        inner.descending, inner.unroll, inner.mirror = True, reading.unroll, reading.mirror
        outer.yields = [TRUE, *inner.results[1:]]
    loop = b.add(Loop(windows, TRUE, reading.operands[2:], outer))
    loop.descending, loop.unroll, loop.usual_count = True, 1, 1
    replace(body, reading, b.region.ops)
    substitute(body, dict(zip(reading.results, [count, *loop.results[1:]], strict=True)))
    return checkpoints.slots


class _Checkpoints:
    """The values of one type share a tape, as the address of each tape takes registers."""

    def __init__(self, state: Sequence[Value]) -> None:
        self.slots, self.places = Counter[Tape](), list[tuple[Tape, int]]()
        tapes = {value.type: Tape(value, 1) for value in state}
        for value in state:
            tape = tapes[value.type]
            tape.name, tape.space = "checkpoints", Space.GLOBAL
            self.places.append((tape, self.slots[tape]))
            self.slots[tape] += _LEVELS

    def store(self, b: Builder, window: Value, state: Sequence[Value]) -> None:
        for (tape, slot), value in zip(self.at(b, window), state, strict=True):
            b.store(tape, value, slot)

    def at(self, b: Builder, window: Value) -> list[tuple[Tape, Value]]:
        level = ZERO if window is ZERO else b.apply("__ffs", b.cast(window, I32), type=I32)
        return [(tape, b.apply("add", level, first)) for tape, first in self.places]


class _Window(NamedTuple):
    number: Value
    windows: Value
    length: Value
    iterations: Value


def _refill(b: Builder, loop: Loop, tapes: Collection[Tape], checkpoints: _Checkpoints, at: _Window) -> None:
    """Runs from the last checkpoint that is sure to be there, to the end of this window."""
    following = b.apply("add", at.number, 1)
    start = b.apply("select", b.apply("eq", following, at.windows), 0, b.apply("and", following, at.number))
    count = b.apply("select", b.apply("lt", 1, at.windows), b.apply("sub", following, start), 0, name="replays")
    with b.repeat(count, "replay", unroll=1) as step:
        window = b.apply("add", start, step)
        places = zip(checkpoints.at(b, window), loop.carried(), strict=True)
        state = [b.load(tape, row.param.type, slot) for (tape, slot), row in places]
        if loop.body.find(Barrier):
            b.add(Barrier())
        first = b.apply("mul", window, at.length)
        length = b.apply("min", b.apply("sub", at.iterations, first), at.length)
        first, length = b.cast(first, loop.count.type), b.cast(length, loop.count.type)
        start_of_body = Builder(span=loop.span)
        _renumber(loop, tapes, start_of_body.apply("sub", loop.counter, first, name="slot"))
        loop.body.ops[:0], loop.body.yields[0] = start_of_body.region.ops, TRUE
        part = b.add(strip(loop, first, length, state))
        part.unroll = 1
        checkpoints.store(b, b.apply("add", window, 1), part.results[1:])
    replays = b.region.ops[-1]
    assert isinstance(replays, Loop)
    replays.usual_count = 0


def _renumber(loop: Loop, tapes: Container[Buffer], slot: Value) -> None:
    """The indices of these tapes take `slot` in place of the loop's counter."""

    def moved(b: Builder, value: Value) -> Value:
        if value is loop.counter:
            return slot
        if not isinstance(value.op, Apply) or loop.counter not in computed_from([value]):
            return value
        return b.apply(value.op.function, *(moved(b, each) for each in value.op.operands), type=value.type)

    for b, op in rebuild(loop.body):
        if isinstance(op, Access) and op.buffer in tapes:
            op.operands[1] = moved(b, op.index)
        b.add(op)
