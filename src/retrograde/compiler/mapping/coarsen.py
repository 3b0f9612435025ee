"""Thread coarsening: each thread does the work of several, which share their loads and their reductions.

The threads must be independent. They are neighbours `along` an axis of the block, in which case the block takes
neighbouring blocks along `wider` to keep its size; or one lane of neighbouring "warps", of "patches" of an image, or
of "blocks" along `wider`. Away from the edges they are unrolled and jammed.

    y[i] = x[i] + x[i + 1];     ->     y[2 * i] = x[2 * i] + x[2 * i + 1];  y[2 * i + 1] = x[2 * i + 1] + x[2 * i + 2];
"""

from __future__ import annotations

from collections import Counter
from functools import cached_property

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.uniformity import BLOCK
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.axes import Remapping
from retrograde.compiler.mapping.coarsening_heuristics import (
    PATCH,
    block_sizes,
    is_independent,
    is_large,
    propose_for_cells,
    propose_for_loops,
    resident_threads,
)
from retrograde.compiler.mapping.interior import Interior, find_interior
from retrograde.compiler.mapping.unroll_and_jam import jam
from retrograde.compiler.passes.ahead import issue_loads_early
from retrograde.compiler.passes.branches import flatten_branches, sink_tests
from retrograde.compiler.prepare import sign_long_indices, tidy
from retrograde.compiler.reductions.owners import skip_empty_owners
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import TRUE, Buffer, Region, Tape, Value, clone_region, const
from retrograde.ir.launch import AXES, UNIT, Launch, parallel, threads_of
from retrograde.ir.ops import ALL_LANES, WARP, Access, Accumulate, Ballot, If, Load, Loop, Store
from retrograde.ir.types import I32, I64, U32
from retrograde.plan.schedule import Factors

_MOST_LOADS = 64  # in flight at once


def coarsen(launch: Launch, seeds: set[Buffer], context: Context) -> None:
    """Failing that, it may only partition the launch."""
    if not launch.body.ops or not is_independent(launch):
        return
    coarsener = _Coarsener(launch, seeds, context)
    subject = next(iter(launch.body.find(Loop)), launch)
    gathers = not coarsener.loops and any(op.gathered for op in launch.body.find(Accumulate))
    if not context.attempt("coarsen", subject, coarsener.propose, coarsener.rewrite):
        context.attempt("partition", launch, lambda: gathers and is_large(launch, context), coarsener.partition)


class _Coarsener:
    def __init__(self, launch: Launch, seeds: set[Buffer], context: Context) -> None:
        self.launch, self.seeds, self.context = launch, seeds, context
        self.loops = bool(launch.body.find(Loop))

    @cached_property
    def interior(self) -> Interior:
        launch = self.launch
        # Along an axis that only the grid has, a loop may have been split into uneven parts.
        moving = [i for i, n in zip(launch.thread_index, launch.block, strict=True) if n is not UNIT or not self.loops]
        interior = find_interior(Domain(launch, self.context.oracle), moving, self.context)
        skip_empty_owners(interior.code)
        if not self.loops:
            sign_long_indices(interior.code)
        return interior

    @cached_property
    def never_wraps(self) -> bool:
        """Whether the interior's addresses are what their polynomials say."""
        launch, (test, code) = self.launch, self.interior
        blocks = parallel("", launch.grid, launch.block)
        blocks.body.params = launch.block_index
        threads_of(blocks).regions = [Region(launch.thread_index, [*test.ops, If(test.yields[0], code)])]
        return Domain(launch.with_blocks(blocks), self.context.oracle).holds("plain", code.find(Access))

    def propose(self) -> Factors | bool:
        launch, context = self.launch, self.context
        if self.loops:
            return propose_for_loops(launch, context)
        factors = is_large(launch, context) and propose_for_cells(launch, self.interior.code, context)
        return factors and self.never_wraps and factors

    def partition(self) -> bool:
        (test, code), body = self.interior, self.launch.body
        skip_empty_owners(body)
        body.ops = [*test.ops, If(test.yields[0], code, Region(ops=body.ops))]
        tidy(body)
        return True

    def remapped(self, count: int, along: str, wider: int) -> Remapping | None:
        """With one serial axis, of `count` threads."""
        axes, (width, height, depth) = Remapping(self.launch, self.context), block_sizes(self.launch)
        grid, block = list(axes.grid), list(axes.block)
        if along == "blocks":
            grid[wider], copies = axes.split(grid[wider], count)
        elif along in AXES and block[axis := AXES.index(along)].multiple % count == 0:
            block[axis], copies = axes.split(block[axis], count)
            grid[wider], neighbours = axes.split(grid[wider], count)
            block[wider] = axes.fuse(neighbours, block[wider])
        elif along == "warps" and width * height * depth % (count * WARP) == 0:
            warps, lanes = axes.split(axes.fuse(*reversed(block)), WARP)
            warps, copies = axes.split(warps, count)
            block = [axes.fuse(warps, lanes)]
        elif along == "patches" and width == 2 * PATCH[0] and height % (count // 2 * PATCH[1]) == 0:
            (across, x), (down, y) = map(axes.split, block, PATCH)
            warps, down = axes.split(axes.fuse(block[2], down), count // 2)
            block, copies = [axes.fuse(warps, y, x)], axes.fuse(down, across)
        else:
            return None
        axes.bind(grid, block, [copies])
        return axes if axes.fits() else None

    def rewrite(self, count: int, along: str, wider: str = "x") -> bool:
        launch, body = self.launch, self.launch.body
        axes = self.remapped(count, along, AXES.index(wider))
        if axes is None:
            return False
        code, exact = self.interior.code, not self.loops and self.never_wraps
        skip_empty_owners(body)
        if self.loops:
            self.unroll_and_jam(axes, count)
        else:
            sign_long_indices(body)
            added_to = _adds_as_stores(code)
            fast, edge = (branch := self.unroll_and_jam(axes, count)).regions
            if exact and branch in body.ops:  # it is gone if its test was a literal
                _share_addresses(fast)
                tidy(body)
            issue_loads_early(fast, _MOST_LOADS, self.seeds | added_to)
            issue_loads_early(edge, _MOST_LOADS, set())
            launch.keep_resident(resident_threads(code))
        launch.coarsening = count
        return True

    def unroll_and_jam(self, axes: Remapping, count: int) -> If:
        """At the edges too if the threads loop. Otherwise those run one after another, in less code."""
        b, body, (test, code) = Builder(), self.launch.body, self.interior
        if axes.padded:  # the last block may reach past the forward's grid
            start, end = Builder(), Builder(test)
            test.yields = [end.all([*test.yields, *(end.apply("lt", *each) for each in axes.padded)])]
            start.add(If(start.all(start.apply("lt", *each) for each in axes.padded), Region(ops=body.ops)))
            body.ops = start.region.ops
        number = Value(I32)
        copies = [axes.locate(b, const(U32, at)).indices | {number: const(I32, at)} for at in range(count)]
        tests = [clone_region(test, dict(copy)) for copy in copies]
        b.region.ops += [op for each in tests for op in each.ops]
        inside = b.all(each.yields[0] for each in tests)
        if self.loops and inside is not TRUE and axes.whole_warps:  # a warp keeps together for its reductions
            inside = b.apply("eq", b.add(Ballot(ALL_LANES, inside)).result, ALL_LANES)
        if inside.op:
            inside.name = "interior"

        def jammed(code: Region) -> Region:
            sink_tests(code)
            _number_slots(code, count, number)
            with b.inside() as region:
                jam(b, code, [dict(copy) for copy in copies])
            return region

        def in_turn(code: Region) -> Region:
            flatten_branches(code)
            with b.inside() as region, b.repeat(const(U32, count), "cell", unroll=1) as cell:
                own = axes.locate(b, cell).indices
                b.region.ops += [op.clone(own) for op in code.ops]
            return region

        fast, edge = jammed(code), Region() if inside is TRUE else (jammed if self.loops else in_turn)(body)
        branch = b.add(If(inside, fast, edge))
        body.ops = b.region.ops
        axes.install()
        tidy(body)
        return branch


def _number_slots(body: Region, count: int, number: Value) -> None:
    """Each of the forward's threads has its own on a tape."""
    for b, op in rebuild(body):
        if isinstance(op, Access) and isinstance(op.buffer, Tape):
            op.operands[1] = b.apply("add", b.apply("mul", b.cast(op.index, I64), count), b.cast(number, I64))
            op.buffer.group = 1 if op.buffer.group < BLOCK else op.buffer.group
        b.add(op)


def _adds_as_stores(body: Region) -> set[Buffer]:
    """Spells out the one plain add to an array, so that its load can be in flight with the others. Gives the arrays."""
    accesses, found = Counter(op.buffer for op in body.find(Access)), set()
    for b, op in rebuild(body):
        if isinstance(op, Accumulate) and op.how == "add" and accesses[op.buffer] == 1:
            old = b.add(Load(op.buffer, op.index, op.type).like(op)).result
            b.add(Store(op.buffer, op.index, b.apply("add", old, op.value)).like(op))
            found.add(op.buffer)
        else:
            b.add(op)
    return found


def _share_addresses(body: Region) -> None:
    """Indices a constant apart are written so. Equal loads are then seen to be, and each address costs nothing."""
    polynomials, first = Polynomials(), dict[object, Value]()
    for b, op in rebuild(body):
        if isinstance(op, Access):
            index = polynomials.of(op.index)
            base = first.setdefault((b.region, op.index.type, index - index.constant), op.index)
            op.operands[1] = b.apply("add", base, index.constant - polynomials.of(base).constant)
        b.add(op)
