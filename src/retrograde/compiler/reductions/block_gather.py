"""The gather within a block (see gather.py), where a row of threads all add to one shared element in each iteration.

Thread `t` then owns the element of iteration `t`, and loops over the threads of its row. What it needs of their values
it reads from shared memory.

    for (p...) atomicAdd(&d_a[y][p], d * b[p][x]);    ->    d_of[y][x] = d;  __syncthreads();
                                                            for (t...) sum += d_of[y][t] * b[x][t];  d_a[y][x] += sum;
"""

from __future__ import annotations

import functools
from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import Places, controls, cooperates, is_cheap, reachable, written_in
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.context import Context
from retrograde.compiler.passes.speculation import drop_masks, has_masks, unless_not_finite
from retrograde.compiler.reductions.gather import TermSlice
from retrograde.compiler.reductions.reduction import Accumulator, atomic_reductions
from retrograde.ir.builder import Builder
from retrograde.ir.core import (
    TRUE,
    Buffer,
    Const,
    Op,
    Region,
    Space,
    Tape,
    Value,
    const,
    defined_in,
    free_in,
    regions_in,
)
from retrograde.ir.launch import Launch, linear_index, volume
from retrograde.ir.ops import Accumulate, Alloc, Barrier, Load, Loop, applied
from retrograde.ir.types import I32, U32

_MOST_STAGED = 12
_RESIDENT_THREADS = 1024  # on each processor, to hide the barriers, however many values are held
_MOST_HELD = 32  # other threads' values that a thread keeps in registers


def gather_in_block(launch: Launch, context: Context) -> None:
    threads = volume(Builder(), launch.block)
    if not isinstance(threads, Const) or not launch.shared or not context.allows("gather"):
        return
    swapper = _Swapper(launch, int(threads.value), context)
    for loop in launch.body.find(Loop):
        swapper.swap(loop)
    for region in regions_in(launch.body):
        region.ops = [new for op in region.ops for new in (*swapper.before.get(op, ()), op)]


class _Swapper:
    def __init__(self, launch: Launch, threads: int, context: Context) -> None:
        self.launch, self.threads, self.context = launch, threads, context
        self.places, self.uniformity = Places(launch.body), Uniformity(launch.blocks)
        self.reductions = atomic_reductions(launch)
        self.before: dict[Op, list[Op]] = defaultdict(list)
        self.staged: dict[tuple[Op, Value], Buffer] = {}

    def swap(self, loop: Loop) -> None:
        around = [outer for outer, _ in self.places.around[loop]]
        together = all(self.uniformity.of(value) >= BLOCK for outer in around for value in controls(outer))
        if not together or not isinstance(loop.count, Const) or loop.exits_early or cooperates(loop):
            return
        count, inside = loop.count.value, defined_in([loop])
        for axis, extent in enumerate(self.launch.block):
            if not isinstance(extent, Const) or extent.value < count:
                continue
            found = [self.reductions[op] for op in loop.body.ops if op in self.reductions]
            found = [
                each
                for each in found
                if each.op.buffer.space is Space.SHARED and each.sources & inside == {loop.counter}
            ]
            busy = count > extent.value // 4  # enough of the row's threads own an element
            offers = [each.op for each in found if each.ignores(self.launch.thread_index[axis])]
            steps = {op: step for op in offers if (step := self.context.offer("gather", op, busy))}
            if steps and self.swap_axis(loop, [*steps], axis):
                loop.body.ops = [op for op in loop.body.ops if op not in steps]
                for step in steps.values():
                    self.context.take(step, scope="block")

    def swap_axis(self, loop: Loop, sums: list[Accumulate], axis: int) -> bool:
        launch, own = self.launch, self.launch.thread_index[axis]
        term, changing = TermSlice(Region(ops=loop.body.ops), sums), written_in([loop])
        if any(buffer in changing or buffer.space is Space.LOCAL or isinstance(buffer, Tape) for buffer in term.reads):
            return False
        needed = [value for value in free_in(term.code.ops) if value is not loop.counter]
        recomputed, staged = self.inputs(needed)
        if not set(loop.body.params).isdisjoint(needed) or len(staged) > _MOST_STAGED:
            return False

        extent = launch.block[axis]
        assert isinstance(extent, Const) and isinstance(loop.count, Const)
        count, rotated = const(I32, extent.value), _strides_across_banks(term.code, loop, int(extent.value))

        def other(b: Builder, step: Value) -> tuple[Value, Value]:
            """The thread that this step is for, and its rank. Lanes start apart, or they would share a bank."""
            index = b.apply("xor", b.cast(step, U32), own) if rotated else b.cast(step, U32)
            moved = [index if each is own else each for each in launch.thread_index]
            return index, linear_index(b, moved, launch.block)

        site = self.earliest(loop, staged)
        in_shared = {value: self.stage(site, value) for value in staged}
        in_registers: dict[Value, Buffer] = {}
        early = Builder(span=loop.span)
        if site is not loop and len(staged) * extent.value <= _MOST_HELD:
            for value in staged:
                row = in_registers[value] = early.local(
                    f"{value.name or 'value'}_of_row", value.type, int(extent.value)
                )
                with early.repeat(count, unroll=0) as step:
                    early.store(row, early.load(in_shared[value], value.type, other(early, step)[1]), step)
                self.launch.keep_resident(_RESIDENT_THREADS)
        self.before[site] += early.region.ops

        b = Builder(span=loop.span)
        here = b.cast(own, loop.counter.type)

        def collect(masked: bool) -> list[Value]:
            totals = [Accumulator(b, op) for op in sums]
            with b.repeat(count, "other", unroll=1 if masked else 0 if count.value <= _MOST_HELD else None) as step:
                index, rank = other(b, step)
                theirs: dict[Value, Value] = {own: index, loop.counter: here}
                for value in staged:
                    held = value in in_registers and not masked
                    theirs[value] = b.load(
                        (in_registers if held else in_shared)[value], value.type, step if held else rank
                    )
                code = Region(ops=[op.clone(theirs) for op in recomputed])
                code.ops += term.collect(b, theirs, totals).ops
                if not masked:
                    drop_masks(code)
                b.region.ops += code.ops
            return [total.total(b) for total in totals]

        with b.when(b.apply("lt", here, loop.count) if loop.count.value < extent.value else TRUE):
            totals = collect(masked=False)
            if has_masks(Region(ops=[*recomputed, *term.code.ops])):
                totals = unless_not_finite(b, totals, functools.partial(collect, masked=True))
            mine: dict[Value, Value] = {loop.counter: here}
            addressing = reachable([op.index for op in sums], lambda value: value.op.operands if value.op else ())
            b.region.ops += [op.clone(mine) for op in loop.body.ops if op.results and op.result in addressing]
            for op, total in zip(sums, totals, strict=True):
                b.add(Accumulate(op.buffer, mine.get(op.index, op.index), total)).span = op.span
        self.before[loop] += b.region.ops
        return True

    def inputs(self, needed: list[Value]) -> tuple[list[Op], list[Value]]:
        """Of what differs between threads: the index arithmetic to repeat, in order, and the values to pass on."""
        indices = set(self.launch.thread_index)

        def differs(value: Value) -> bool:
            return not isinstance(value, Buffer) and self.uniformity.of(value) < BLOCK and value not in indices

        def repeatable(value: Value) -> bool:
            return value.op is not None and (is_cheap(value.op) or applied(value, "alive") is not None)

        found = reachable(needed, lambda v: v.op.operands if differs(v) and v.op and repeatable(v) else ())
        values = sorted(filter(differs, found), key=lambda value: value.serial)
        ops = [value.op for value in values if value.op and repeatable(value)]
        return sorted(ops, key=self.places.order.__getitem__), [value for value in values if value.op not in ops]

    def earliest(self, loop: Loop, values: list[Value]) -> Op:
        """The outermost loop in which `values` never change."""
        return next((outer for outer in self.places.loops(loop) if defined_in([outer]).isdisjoint(values)), loop)

    def stage(self, site: Op, value: Value) -> Buffer:
        if (site, value) not in self.staged:
            name, size = f"{value.name or 'value'}_of_thread", self.threads * value.type.size
            buffer = self.staged[site, value] = Buffer(name, Space.SHARED, value.type, size, alignment=16)
            self.launch.blocks.body.ops.insert(0, Alloc(buffer))
            b = Builder(span=site.span)
            b.add(Barrier())
            b.store(buffer, value, linear_index(b, self.launch.thread_index, self.launch.block))
            b.add(Barrier())
            ops = self.before[site]
            ops[:] = [*ops[:-1], *b.region.ops[1:]] if ops and isinstance(ops[-1], Barrier) else [*ops, *b.region.ops]
        return self.staged[site, value]


def _strides_across_banks(term: Region, loop: Loop, extent: int) -> bool:
    strides = [Polynomials().of(op.index).terms.get((loop.counter,), 1) for op in term.find(Load)]
    return extent & (extent - 1) == 0 and any(stride % 8 == 0 for stride in strides)
