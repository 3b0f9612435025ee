"""The gather within a block: where a row of threads all add to one shared element in each pass, swap the two.

Thread `t` then owns the element of pass `t`, and loops over the threads of its row. What it needs of their values
it reads from shared memory.
"""

from __future__ import annotations

from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import Places, controls, cooperates, is_cheap, reachable, read_by, written_in
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.context import Context
from retrograde.compiler.passes.prune import prune
from retrograde.ir.builder import Builder
from retrograde.ir.core import (
    FALSE,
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
    substitute,
)
from retrograde.ir.launch import Launch, linear_index, volume
from retrograde.ir.ops import Accumulate, Alloc, Apply, Barrier, If, Load, Loop, applied
from retrograde.ir.types import I32, U32

_MOST_STAGED = 12
_RESIDENT_THREADS = 1024  # on each processor, to hide the barriers, however many values are held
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
        term = Region(ops=[op.clone(mapping) for op in loop.body.ops if op.results])
        term.yields = [mapping.get(op.value, op.value) for op in sums]
        prune(term, lambda buffer: False, reports=False)
        changing = written_in([loop])
        read = [buffer for op in term.walk() for buffer in read_by(op)]
        if any(buffer in changing or buffer.space is Space.LOCAL or isinstance(buffer, Tape) for buffer in read):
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
        in_shared = {value: self.stage(site, value) for value in staged}
        in_registers: dict[Value, Buffer] = {}
        early = Builder(span=loop.span)
        for value in staged if site is not loop and len(staged) * extent.value <= _MOST_HELD else ():
            in_registers[value] = early.local(f"{value.name or 'value'}_of_row", value.type, int(extent.value))
            with early.repeat(count, unroll=0) as step:
                early.store(in_registers[value], early.load(in_shared[value], value.type, other(early, step)[1]), step)
            self.launch.keep_resident(_RESIDENT_THREADS)
        self.before[site] += early.region.ops

        b = Builder(span=loop.span)
        here = b.cast(own, loop.counter.type)

        def collect(masked: bool) -> list[Value]:
            cells = [b.cell(f"{op.buffer.name}_sum", const(op.type, 0)) for op in sums]
            with b.repeat(count, "other", unroll=1 if masked else 0 if count.value <= _MOST_HELD else None) as step:
                index, rank = other(b, step)
                theirs: dict[Value, Value] = {own: index, loop.counter: here}
                for value in staged:
                    held = value in in_registers and not masked
                    theirs[value] = b.load(
                        (in_registers if held else in_shared)[value], value.type, step if held else rank
                    )
                code = Region(ops=[op.clone(theirs) for op in (*recomputed, *term.ops)])
                code.yields = [theirs.get(value, value) for value in term.yields]
                substitute(
                    code, {} if masked else {op.result: TRUE for op in code.find(Apply) if op.function == "alive"}
                )
                b.region.ops += code.ops
                for cell, value in zip(cells, code.yields, strict=True):
                    b.store(cell, b.apply("add", b.load(cell, value.type), value))
            return [b.load(cell, op.type) for cell, op in zip(cells, sums, strict=True)]

        with b.when(b.apply("lt", here, loop.count) if loop.count.value < extent.value else TRUE):
            # A dead term that is not masked is zero or NaN, so the masks are needed only if a sum is NaN.
            totals = collect(masked=False)
            if any(
                isinstance(op, Apply) and op.function == "alive" for op in Region(ops=[*recomputed, *term.ops]).walk()
            ):
                doubtful: Value = FALSE
                for total in totals:
                    doubtful = b.apply("or", doubtful, b.apply("ne", total, total))
                with b.inside() as again:
                    again.yields = collect(masked=True)
                totals = b.add(If(doubtful, again, Region(yields=totals))).results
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
