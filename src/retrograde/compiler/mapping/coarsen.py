"""Gives each thread of a large launch the work of several.

In a loop whose threads all add to the same addresses, they then share their loads and their sums, and far fewer terms
have to cross the warp. `cells.py` does the same for a launch without loops.
"""

from __future__ import annotations

from collections.abc import Callable

from retrograde.compiler.analysis.flow import cooperates
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.interior import Interior, find_interior
from retrograde.compiler.mapping.unroll_and_jam import Copy, jam
from retrograde.compiler.passes.branches import flatten_branches, sink_tests
from retrograde.compiler.prepare import tidy
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import TRUE, Const, Region, Tape, Value, clone_region, const, defined_in
from retrograde.ir.launch import UNIT, Launch, coordinates, triple
from retrograde.ir.ops import ALL_LANES, WARP, Access, Accumulate, Alloc, Ballot, If, Loop, Opaque
from retrograde.ir.types import I32, I64, U32

_LIGHT_THREADS, _HEAVY_THREADS = 8, 4  # that one stands for, by the work in its loops
_MOST_OPERATIONS = 1200  # of one thread
_MOST_CARRIED = 4  # through a loop, by a thread that is to be one of eight
_LEAST_FILLS = 2  # of the device, by a launch without loops; a smaller one takes less time than its host call
_PATCH = (8, 4)  # a warp's width and height

# The indices, block's and thread's, of the forward thread that has a given number within a real one.
Place = Callable[[Builder, Value], list[Value]]


def fills_device(launch: Launch, times: int, context: Context, each: Value | None = None) -> bool:
    """Whether its threads, each counted `each` times, are so many times those that the device holds."""
    host = context.host
    work = host.cast(each, I64) if each else const(I64, 1)
    for extent in (*launch.grid, *launch.block):
        work = host.apply("min", host.apply("mul", work, host.cast(extent, I64)), I32.highest)
    return context.prefers(host.apply("le", times * context.request.device_threads, work))


def is_large_and_independent(launch: Launch, context: Context, cells: Value | None = None) -> bool:
    """`cells`, on the host, stands for the number of its threads."""
    if not _independent(launch):
        return False
    if cells is None:
        return fills_device(launch, _LEAST_FILLS, context)
    return not context.is_few(cells, _LEAST_FILLS * context.request.device_threads - 1)


def _independent(launch: Launch) -> bool:
    ops = launch.body.walk()
    sized = all(isinstance(extent, Const) for extent in launch.block) and len(ops) <= _MOST_OPERATIONS
    private = any(isinstance(op, Alloc | Opaque) for op in ops)
    return sized and not (private or launch.shared or cooperates(launch.threads))


def block_sizes(launch: Launch) -> list[int]:
    return [int(extent.value) for extent in launch.block if isinstance(extent, Const)]


def sums_in_common(launch: Launch, context: Context) -> bool:
    """Whether its loops have atomics that move from pass to pass, and a whole block shares the address of each."""
    if not (
        context.uses("coarsening") and context.uses("warp sums") and launch.body.find(Loop) and _independent(launch)
    ):
        return False
    width, height, depth = block_sizes(launch)
    uniformity, found = Uniformity(launch.blocks), []
    for loop in launch.body.find(Loop):
        varying = defined_in([loop])
        found += [op for op in loop.body.find(Accumulate) if op.how == "atomic" and op.index in varying]
    whole_warps = width * height * depth % (2 * WARP) == 0
    return whole_warps and bool(found) and all(uniformity.of(op.index) >= BLOCK for op in found)


def reads_in_common(launch: Launch) -> bool:
    """Whether, tapes apart, a whole block shares every address in its loops."""
    uniformity = Uniformity(launch.blocks)
    accesses = [op for loop in launch.body.find(Loop) for op in loop.body.find(Access)]
    return all(isinstance(op.buffer, Tape) or uniformity.of(op.index) >= BLOCK for op in accesses)


def coarsen_loops(launch: Launch, context: Context) -> int:
    """Gives how many forward threads a real one now stands for. Each needs its own slots on a tape."""
    if launch in context.coarsened or not sums_in_common(launch, context) or not fills_device(launch, 1, context):
        return 1
    (width, height, depth), loops = block_sizes(launch), launch.body.find(Loop)
    threads = width * height * depth
    light = len(loops) == 1 and len(loops[0].carried()) <= _MOST_CARRIED and not loops[0].body.find(If)
    most = _LIGHT_THREADS if light else _HEAVY_THREADS
    count = next(count for count in (8, 4, 2) if count <= most and threads % (count * WARP) == 0)
    # Patches of an image agree on a branch more often than rows do.
    patches = width == 2 * _PATCH[0] and height % _PATCH[1] == 0 and reads_in_common(launch)
    index, block = triple("thread"), list(launch.block)
    blocks = [each.fresh() for each in launch.block_index]

    def place(b: Builder, copy: Value) -> list[Value]:
        lane, first = b.apply("rem", index[0], WARP), b.apply("mul", b.apply("div", index[0], WARP), count)
        if not patches:
            rank = b.apply("add", b.apply("add", b.apply("mul", first, WARP), lane), b.apply("mul", copy, WARP))
            return [*blocks, *coordinates(b, rank, block)]
        row = b.apply("add", b.apply("div", first, 2), b.apply("div", copy, 2))
        down, z, _ = coordinates(b, row, [const(U32, height // _PATCH[1]), block[2], UNIT])
        x = b.apply("add", b.apply("rem", lane, _PATCH[0]), b.apply("mul", b.apply("rem", copy, 2), _PATCH[0]))
        return [*blocks, x, b.apply("add", b.apply("div", lane, _PATCH[0]), b.apply("mul", down, _PATCH[1])), z]

    interior = find_interior(launch, [axis for axis, extent in enumerate(block) if extent is not UNIT], context)
    run_abreast(launch, interior, count, place)
    launch.blocks.body.params, launch.body.params = blocks, index
    launch.threads.operands = [const(U32, threads // count), UNIT, UNIT]
    tidy(launch.body)
    context.note("loop", loops[0].span, f"each thread does the work of {count}, which share their loads and sums")
    return count


def run_abreast(launch: Launch, interior: Interior, count: int, place: Place) -> If:
    """Threads in the interior run abreast. Others do too if they loop, or else one after another, in less code."""
    b, indices, loops = Builder(), [*launch.block_index, *launch.thread_index], bool(launch.body.find(Loop))
    copies: list[Copy] = [dict(zip(indices, place(b, const(U32, at)), strict=True)) for at in range(count)]
    inside: Value = TRUE
    for copy in copies:
        test = clone_region(interior.test, dict(copy))
        b.region.ops += test.ops
        inside = b.apply("and", inside, test.yields[0]) if test.yields[0] is not TRUE else inside
    if loops and inside is not TRUE:  # a warp keeps together for its sums
        inside = b.apply("eq", b.add(Ballot(ALL_LANES, inside)).result, ALL_LANES)
    if inside is not TRUE:
        inside.name = "interior"

    def abreast(code: Region) -> Region:
        sink_tests(code)
        _number_slots(code, count, number := Value(I32))
        with b.inside() as region:
            jam(b, code, [copy | {number: const(I32, at)} for at, copy in enumerate(copies)])
        return region

    def in_turn(code: Region) -> Region:
        flatten_branches(code)
        with b.inside() as region, b.repeat(const(U32, count), "cell", unroll=1) as cell:
            own = dict(zip(indices, place(b, cell), strict=True))
            b.region.ops += [op.clone(own) for op in code.ops]
        return region

    fast, edge = abreast(interior.code), Region() if inside is TRUE else (abreast if loops else in_turn)(launch.body)
    branch = b.add(If(inside, fast, edge))
    launch.body.ops = b.region.ops
    return branch


def _number_slots(body: Region, count: int, number: Value) -> None:
    for b, op in rebuild(body):
        if isinstance(op, Access) and isinstance(op.buffer, Tape):
            op.operands[1] = b.apply("add", b.apply("mul", b.cast(op.index, I64), count), b.cast(number, I64))
            op.buffer.group = op.buffer.group if op.buffer.group >= BLOCK else 1
        b.add(op)
