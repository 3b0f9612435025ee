"""Sums the adjoint of a block's or a warp's row in shared memory, where several sweeps add to it.

The sweeps may share out the row differently. Each element is then stored once, with no atomic, and a 16-bit gradient
needs no float copy in scratch.

for (j...) atomicAdd(&d_x[row + f(j)], a);     ->     zero(tile);  for (j...) tile[f(j)] += a;  __syncthreads();
for (j...) atomicAdd(&d_x[row + g(j)], b);            for (j...) tile[g(j)] += b;  __syncthreads();
                                                      for (j...) d_x[row + j] = tile[j];
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial
from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import accesses_by_buffer, controls
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.autodiff.adjoints import ShadowBuffer
from retrograde.compiler.context import Context
from retrograde.compiler.memory.shadows import Arrays
from retrograde.compiler.memory.shared import has_room
from retrograde.compiler.memory.widths import WIDEST, divisible
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value, const, defined_in
from retrograde.ir.launch import Launch, linear_index, volume
from retrograde.ir.ops import ALL_LANES, WARP, Access, Accumulate, Alloc, Barrier, Load, Loop, WarpBarrier, Wide
from retrograde.ir.types import I32, I64
from retrograde.plan.schedule import TRANSFORMS, Factors

_MOST_SWEEPS = 6
_MOST_BYTES = 32 * 1024


class _Row(NamedTuple):
    region: Region  # that all of a block's threads run, or all of a warp's
    sweeps: dict[Op, list[Access]]  # its operations that add to the row, in order
    start: Polynomial
    length: Polynomial


def stage_rows(launch: Launch, arrays: Arrays, context: Context) -> None:
    for buffer, ops in accesses_by_buffer(launch.body).items():
        only_sums = all(isinstance(op, Accumulate) and op.how != "store" and not op.gathered for op in ops)
        if len(ops) < 2 or not only_sums or not arrays.is_named(buffer) or buffer in arrays.unruly:
            continue
        for stager in (_Stager(launch, ops, context, group) for group in (BLOCK, WARP)):
            if row := stager.find_row():
                proposal = partial(stager.propose, row, arrays.starts_empty(buffer))
                if context.attempt("stage row", buffer, proposal, partial(stager.rewrite, row)):
                    break


class _Stager:
    def __init__(self, launch: Launch, ops: Sequence[Access], context: Context, group: int) -> None:
        self.launch, self.ops, self.context, self.group = launch, ops, context, group
        threads = volume(Builder(), launch.block)
        whole_warps = int(threads.value) // WARP if isinstance(threads, Const) and threads.value % WARP == 0 else 0
        self.rows = 1 if group == BLOCK else whole_warps  # in a block
        self.shadow, self.type = ops[0].buffer, ops[0].type
        self.domain = Domain(launch, context.oracle)

    def find_row(self) -> _Row | None:
        """It starts where the terms that the group's threads agree on say, and goes on to the next group's."""
        domain, nests = self.domain, [self.domain.places.around[op] for op in self.ops]
        depth = next((at for at, level in enumerate(zip(*nests, strict=False)) if len(set(level)) > 1), None)
        if depth is None or not self.rows:
            return None
        region, sweeps = nests[0][depth - 1][1] if depth else self.launch.body, dict[Op, list[Access]]()
        for op, nest in zip(self.ops, nests, strict=True):
            sweeps.setdefault(nest[depth][0], []).append(op)
        if not 1 < len(sweeps) <= _MOST_SWEEPS or not any(isinstance(sweep, Loop) for sweep in sweeps):
            return None
        uniformity, inside = Uniformity(self.launch.blocks), defined_in(list(sweeps))
        if any(uniformity.of(value) < self.group for outer, _ in nests[0][:depth] for value in controls(outer)):
            return None

        def is_common(atoms: Sequence[Value]) -> bool:
            return bool(atoms) and all(uniformity.of(atom) >= self.group and atom not in inside for atom in atoms)

        first, *others = (domain.polynomials.of(op.index).where(is_common) for op in self.ops)
        start = first.where(lambda atoms: all(other.terms.get(atoms) == first.terms[atoms] for other in others))
        strides = [scale for axis, scale in (domain.affine(start) or {}).items() if axis]
        if not strides:
            return None
        return _Row(region, sweeps, start, min(strides, key=lambda each: max((len(a), abs(f)) for a, f in each)))

    def holds(self, row: _Row, capacity: int) -> bool:
        length, size = row.length.build(Builder(), I64), self.rows * capacity * self.type.size
        long_enough = size <= _MOST_BYTES and self.context.oracle.at_most(length, capacity)
        return long_enough and has_room(self.launch, size, self.context)

    def propose(self, row: _Row, starts_empty: bool) -> Factors | bool:
        capacities = map(int, TRANSFORMS["stage row"].factors["capacity"])
        is_narrow = isinstance(self.shadow, ShadowBuffer) and self.shadow.scale > 1
        pays = starts_empty and (is_narrow or not self.domain.holds("owned", self.ops))
        return pays and next(({"capacity": each} for each in capacities if self.holds(row, each)), False)

    def rewrite(self, row: _Row, capacity: int) -> bool:
        domain, context = self.domain, self.context
        places = {op: domain.polynomials.of(op.index) - row.start for op in self.ops}
        if not self.holds(row, capacity) or not domain.stay_below(places, row.length):
            return False
        contested = {sweep for sweep, ops in row.sweeps.items() if not domain.holds("owned", ops)}
        if any(isinstance(op, Loop) for sweep in contested for op in sweep.walk()):  # a tail's few atomics may stay
            return False
        atomic = {op for sweep in contested for op in row.sweeps[sweep]}
        size = self.rows * capacity * self.type.size
        tile = Buffer(f"{self.shadow.name}_row", Space.SHARED, self.type, size, alignment=WIDEST)
        self.launch.blocks.body.ops[-1:-1] = [Alloc(tile)]
        run = WIDEST // self.type.size
        run = run if row.length.constant % run == 0 and divisible(row.length, run, context) else 1
        aligned = run > 1 and divisible(row.start, run, context)

        def in_tile(b: Builder, index: Value) -> Value:
            if self.group == BLOCK:
                return index
            warp = b.apply("div", linear_index(b, self.launch.thread_index, self.launch.block), WARP)
            return b.apply("add", b.apply("mul", b.cast(warp, I32), capacity), index)

        for b, op in rebuild(row.region):
            if isinstance(op, Accumulate) and op in places:
                op.operands[:2], op.how = (
                    [tile, in_tile(b, places[op].build(b, I32))],
                    "atomic" if op in atomic else "add",
                )
                op.wide = op.wide if aligned else None
            b.add(op)

        def zero(b: Builder, index: Value, wide: Wide) -> None:
            b.store(tile, const(self.type, 0), in_tile(b, index)).wide = wide

        def deliver(b: Builder, index: Value, wide: Wide) -> None:
            load = b.add(Load(tile, in_tile(b, index), self.type))
            element = b.apply("add", row.start.build(b, I64), b.cast(index, I64))
            load.wide = wide
            b.add(Accumulate(self.shadow, element, load.result)).gathered = True

        (first, *_, last), ops, row.region.ops = row.sweeps, row.region.ops, []
        b = Builder(row.region, self.ops[0].span)
        for op in ops:
            if op is first:
                self.for_each(b, row, run, zero)
                b.add(self.barrier())
            b.add(op)
            if op in row.sweeps:
                b.add(self.barrier())
            if op is last:
                self.for_each(b, row, run, deliver)
        return True

    def barrier(self) -> Op:
        return Barrier() if self.group == BLOCK else WarpBarrier(ALL_LANES)

    def for_each(self, b: Builder, row: _Row, run: int, build: Callable[[Builder, Value, Wide], None]) -> None:
        """Each thread takes the same runs of elements each time, so the next row need not wait for this one."""
        launch, size = self.launch, self.type.size
        rank, threads = linear_index(b, launch.thread_index, launch.block), volume(b, launch.block)
        if self.group == WARP:
            rank, threads = b.apply("rem", rank, WARP), const(rank.type, WARP)
        first, step = (b.apply("mul", b.cast(value, I32), run) for value in (rank, threads))
        with b.stride(first, row.length.build(b, I32), step) as index:
            for at in range(run):
                build(b, b.apply("add", index, at), Wide(run * size, at * size))
