"""The gather within a block: where a row of threads all add to one shared element in each pass, swap the two.

Thread `t` then owns the element of pass `t`, and loops over the threads of its row. What it needs of their values
it reads from shared memory.
"""

from __future__ import annotations

from collections import defaultdict

from retrograde.analysis.affine import Polynomials
from retrograde.analysis.flow import Places, controls, cooperates, is_cheap, reachable, read_by, written_in
from retrograde.analysis.uniformity import BLOCK, Uniformity
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Buffer, Const, Op, Region, Space, Value, const, defined_in, free_in, regions_in
from retrograde.ir.launch import Launch, linear_index, volume
from retrograde.ir.ops import Accumulate, Alloc, Barrier, Load, Loop
from retrograde.ir.types import I32, U32
from retrograde.passes.prune import prune
from retrograde.schedule.context import Context

_MOST_STAGED = 12
_MOST_HELD = 32  # other threads' values that a thread keeps in registers


def gather_tiles(launch: Launch, context: Context) -> None:
    threads = volume(Builder(), launch.block)
    if not isinstance(threads, Const):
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
        self.polynomials = Polynomials()
        self.before: dict[Op, list[Op]] = defaultdict(list)
        self.staged: dict[tuple[Op, Value], Buffer] = {}

    def swap(self, loop: Loop) -> None:
        around = [outer for outer, _ in self.places.around[loop]]
        together = all(self.uniformity.of(value) >= BLOCK for outer in around for value in controls(outer))
        if not together or not isinstance(loop.count, Const) or loop.exits_early or cooperates(loop):
            return
        for axis, extent in enumerate(self.launch.block):
            fits = isinstance(extent, Const) and extent.value >= loop.count.value > extent.value // 4
            sums = [op for op in loop.body.ops if isinstance(op, Accumulate) and fits and self.along(op, loop, axis)]
            if sums and self.swap_axis(loop, sums, axis):
                loop.body.ops = [op for op in loop.body.ops if op not in sums]

    def along(self, op: Accumulate, loop: Loop, axis: int) -> bool:
        """Whether the address follows the pass, and is the same all along this axis of the block."""
        atoms, indices = self.polynomials.of(op.index).atoms, self.launch.thread_index
        others = {loop.counter, *indices[:axis], *indices[axis + 1 :]}
        inside = defined_in([loop])
        plain = all(a in others or (a not in inside and self.uniformity.of(a) >= BLOCK) for a in atoms)
        return op.how == "atomic" and op.buffer.space is Space.SHARED and loop.counter in atoms and plain

    def swap_axis(self, loop: Loop, sums: list[Accumulate], axis: int) -> bool:
        launch, own = self.launch, self.launch.thread_index[axis]
        mapping: dict[Value, Value] = {}
        term = Region(ops=[op.clone(mapping) for op in loop.body.ops if not op.writes])
        term.yields = [mapping.get(op.value, op.value) for op in sums]
        prune(term, lambda buffer: False, reports=False)
        changing = written_in([loop])
        if any(b in changing or b.space is Space.LOCAL for op in term.walk() for b in read_by(op)):
            return False
        needed = [*free_in(term.ops), *(value for value in term.yields if value not in defined_in(term.ops))]
        if not set(loop.body.params[1:]).isdisjoint(needed):
            return False
        recomputed, staged = self.inputs([value for value in needed if value is not loop.counter])
        if len(staged) > _MOST_STAGED:
            return False
        for op in sums:
            self.context.note(op.buffer.name, op.span, "a gather within the block: threads and passes change places")

        extent = launch.block[axis]
        assert isinstance(extent, Const) and isinstance(loop.count, Const)
        count, rotated = const(I32, extent.value), self.strides_across_banks(term, loop, int(extent.value))

        def other(b: Builder, step: Value) -> tuple[Value, Value]:
            """The thread that this step is for, and its rank. Lanes start apart, or they would share a bank."""
            index = b.apply("xor", b.cast(step, U32), own) if rotated else b.cast(step, U32)
            moved = [index if each is own else each for each in launch.thread_index]
            return index, linear_index(b, moved, launch.block)

        site = self.earliest(loop, staged)
        sources = {value: self.stage(site, value) for value in staged}
        early = Builder(span=loop.span)
        held = site is not loop and len(staged) * extent.value <= _MOST_HELD
        for value in staged if held else ():
            registers = early.local(f"{value.name or 'value'}_of_row", value.type, int(extent.value))
            with early.repeat(count, unroll=0) as step:
                early.store(registers, early.load(sources[value], value.type, other(early, step)[1]), step)
            sources[value] = registers
        self.before[site] += early.region.ops

        b = Builder(span=loop.span)
        here = b.cast(own, loop.counter.type)
        with b.when(b.apply("lt", here, loop.count) if loop.count.value < extent.value else TRUE):
            cells = [b.cell(f"{op.buffer.name}_sum", const(op.type, 0)) for op in sums]
            with b.repeat(count, "other", unroll=0 if extent.value <= _MOST_HELD else None) as step:
                index, rank = other(b, step)
                theirs = {value: b.load(sources[value], value.type, step if held else rank) for value in staged}
                theirs |= {own: index, loop.counter: here}
                b.region.ops += [op.clone(theirs) for op in (*recomputed, *term.ops)]
                for cell, value in zip(cells, term.yields, strict=True):
                    b.store(cell, b.apply("add", b.load(cell, value.type), theirs.get(value, value)))
            mine: dict[Value, Value] = {loop.counter: here}
            addressing = reachable([op.index for op in sums], lambda value: value.op.operands if value.op else ())
            b.region.ops += [op.clone(mine) for op in loop.body.ops if op.results and op.result in addressing]
            for op, cell in zip(sums, cells, strict=True):
                b.add(Accumulate(op.buffer, mine.get(op.index, op.index), b.load(cell, op.type))).span = op.span
        self.before[loop] += b.region.ops
        return True

    def inputs(self, needed: list[Value]) -> tuple[list[Op], list[Value]]:
        """Of what differs between threads: the index arithmetic to repeat, in order, and the values to pass on."""
        indices = set(self.launch.thread_index)

        def differs(value: Value) -> bool:
            return not isinstance(value, Buffer) and self.uniformity.of(value) < BLOCK and value not in indices

        found = reachable(needed, lambda v: v.op.operands if differs(v) and v.op and is_cheap(v.op) else ())
        values = sorted(filter(differs, found), key=lambda value: value.serial)
        ops = [value.op for value in values if value.op and is_cheap(value.op)]
        return sorted(ops, key=self.places.order.__getitem__), [value for value in values if value.op not in ops]

    def strides_across_banks(self, term: Region, loop: Loop, extent: int) -> bool:
        strides = [self.polynomials.of(op.index).terms.get((loop.counter,), 1) for op in term.find(Load)]
        return extent & (extent - 1) == 0 and any(stride % 8 == 0 for stride in strides)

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
