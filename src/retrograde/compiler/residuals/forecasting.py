"""Sizes windows by a forecast. The kernel reports how long its loops were, for the next call's sake."""

from __future__ import annotations

from retrograde.compiler.analysis.flow import Places
from retrograde.compiler.context import Context
from retrograde.compiler.residuals.tapes import Tapes
from retrograde.compiler.residuals.windows import LoopPair, apply_window, find_loop_pairs
from retrograde.ir.builder import ZERO, Builder, rebuild
from retrograde.ir.core import Buffer, Region, Tape, Value, const, replace
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Atomic, Clear
from retrograde.ir.types import F64, I32, I64

_LONGEST_WINDOW = 1 << 22
_LARGEST_BLOCK = 1024
_RESIDENT_THREADS = 768
_LIGHT = 600  # operations


def use_windows(launch: Launch, tapes: Tapes, context: Context) -> None:
    """For all the tracks that would be counted, or for none."""
    # The number of blocks, and so the order of a sum, may then depend on earlier calls.
    if context.oracle.inputs is None or context.request.deterministic or any(each.parent for each in tapes.counted):
        return
    host, replay, found = context.host, tapes.storage, []
    for track in tapes.counted:
        own = [tape for tape, tracks in tapes.in_scratch.items() if tracks[-1] is track]
        pairs = find_loop_pairs(launch, own, replay.memory.refilled, track.loop not in replay.run_once)
        if not pairs or not (step := context.offer("window", track.loop)):
            return
        found.append((track, own, pairs, step))
    _spare_registers(launch)
    size = const(I64, I32.size * len(found))
    host.add(Clear(context.allocate(tapes.most_iterations, size), size))
    tapes.read_counts()
    tapes.counted = []
    windows: list[tuple[LoopPair, list[Tape], Value]] = []
    for position, (track, own, pairs, step) in enumerate(found):
        context.take(step)
        iteration = host.apply("mul", host.sum(_iteration_bytes(tape, tapes, context) for tape in own), len(found))
        length = host.apply("min", tapes.counts[track], _longest_window(launch, iteration, context))
        tapes.counts[track] = host.apply("add", length, 1)
        for pair in pairs:
            b = Builder(span=pair.reading.span)
            b.add(Atomic("atomicMax", tapes.most_iterations, const(I32, position), [b.cast(pair.reading.count, I32)]))
            replace(launch.body, pair.reading, [*b.region.ops, pair.reading])
            windows.append((pair, own, host.apply("cast", length, type=I32, name="window_length")))
    places = Places(launch.body)
    for window in sorted(windows, key=lambda window: -len(places.loops(window[0].reading))):  # inner ones first
        tapes.checkpoints |= apply_window(launch.body, *window)


def _spare_registers(launch: Launch) -> None:
    """Where threads are jammed, the code that seldom runs would cost the device many of them."""
    ops = launch.body.walk()
    if launch.coarsening > 1 and len(ops) <= _LIGHT and not any(v.type is F64 for op in ops for v in op.results):
        launch.keep_resident(_RESIDENT_THREADS)


def _iteration_bytes(tape: Tape, tapes: Tapes, context: Context) -> Value:
    assert tape.element
    size: Value = const(I64, tape.element.size)
    for track in tapes.in_scratch[tape]:
        size = context.host.apply("mul", size, track.iterations or 1)
    return size


def _longest_window(launch: Launch, iteration_bytes: Value, context: Context) -> Value:
    """With which a quarter of the threads that the device holds fit in half of the scratch."""
    host, quarter = context.host, max(context.target.threads // 4, _LARGEST_BLOCK) * launch.coarsening
    size = host.apply("mul", iteration_bytes, host.apply("min", context.threads(launch), quarter))
    fitting = host.apply("div", host.apply("div", context.scratch_budget(), 2), host.apply("max", size, 1))
    return host.apply("max", host.apply("min", fitting, _LONGEST_WINDOW), 1)


def report_once(body: Region, counts: Buffer) -> None:
    """A persistent thread makes one atomic for each count, at its end."""
    start, end, cells = Builder(), Builder(), dict[Value, Buffer]()
    for b, op in rebuild(body):
        if not isinstance(op, Atomic) or op.buffer is not counts:
            b.add(op)
            continue
        if op.index not in cells:
            cells[op.index] = start.cell("iterations", ZERO)
            end.add(Atomic("atomicMax", counts, op.index, [end.load(cells[op.index], I32)]))
        b.store(cells[op.index], b.apply("max", b.load(cells[op.index], I32), op.operands[2]))
    body.ops = [*start.region.ops, *body.ops, *end.region.ops]
