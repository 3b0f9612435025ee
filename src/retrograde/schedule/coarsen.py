"""Gives each thread of a large launch the work of several.

Without loops, neighbouring cells then share their loads and move 16 bytes at a time. In a loop whose threads all add
to the same addresses, they share their loads and their sums, and far fewer terms have to cross the warp.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from retrograde.analysis.affine import Polynomial, Polynomials
from retrograde.analysis.flow import Places, accesses_by_buffer, cooperates, reachable
from retrograde.analysis.ownership import Ownership
from retrograde.analysis.uniformity import BLOCK, Uniformity
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import (
    TRUE,
    Buffer,
    Const,
    Region,
    Tape,
    Value,
    clone_region,
    const,
    defined_in,
    free_in,
    regions_in,
)
from retrograde.ir.launch import UNIT, Launch, coordinates, triple
from retrograde.ir.ops import (
    ALL_LANES,
    WARP,
    Access,
    Accumulate,
    Alloc,
    Apply,
    Ballot,
    If,
    Load,
    Loop,
    Opaque,
    Parallel,
    Store,
)
from retrograde.ir.types import I32, I64, U32
from retrograde.passes.ahead import issue_loads_early
from retrograde.passes.branches import flatten_branches, sink_tests
from retrograde.schedule.context import Context
from retrograde.schedule.digits import Addresses
from retrograde.schedule.interior import Interior, find_interior
from retrograde.schedule.jam import Copy, jam
from retrograde.schedule.prepare import sign_long_indices, tidy
from retrograde.schedule.widths import divisible

_CELLS = 4
_LIGHT_THREADS, _HEAVY_THREADS = 8, 4  # that one stands for, by the work in its loops
_PLAIN = (
    "add",
    "sub",
    "mul",
    "neg",
    "select",
    "cast",
    "fma",
    "fmaf",
    "fmin",
    "fminf",
    "fmax",
    "fmaxf",
    "fabs",
    "fabsf",
)
_MOST_COSTLY = 6  # other functions in a thread, past which its cells would crowd the registers
_DEEPEST = 64  # threads along z
_MOST_OPERATIONS = 1200  # of one thread
_MOST_LOADS = 64  # in flight at once
_MOST_CARRIED = 4  # through a loop, by a thread that is to be one of eight
_LEAST_FILLS = 2  # of the device, by a launch without loops; a smaller one takes less time than its host call
_ONE = Polynomial.of(1)
_PATCH = (8, 4)  # a warp's width and height

# The indices, block's and thread's, of the forward thread that has a given number within a real one.
_Place = Callable[[Builder, Value], list[Value]]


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


def _sizes(launch: Launch) -> list[int]:
    return [int(extent.value) for extent in launch.block if isinstance(extent, Const)]


def sums_in_common(launch: Launch, context: Context) -> bool:
    """Whether its loops have atomics that move from pass to pass, and a whole block shares the address of each."""
    if not (
        context.uses("coarsening") and context.uses("warp sums") and launch.body.find(Loop) and _independent(launch)
    ):
        return False
    width, height, depth = _sizes(launch)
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
    (width, height, depth), loops = _sizes(launch), launch.body.find(Loop)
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
    _rewrite(launch, interior, count, place)
    launch.blocks.body.params, launch.body.params = blocks, index
    launch.threads.operands = [const(U32, threads // count), UNIT, UNIT]
    tidy(launch.body)
    context.note("loop", loops[0].span, f"each thread does the work of {count}, which share their loads and sums")
    return count


def has_cells(launch: Launch, context: Context) -> bool:
    """Whether it is a large launch of threads that neither loop nor cooperate."""
    plain = context.uses("coarsening") and bool(launch.body.ops) and not launch.body.find(Loop)
    return plain and is_large_and_independent(launch, context)


def coarsen_cells(launch: Launch, interior: Interior, seeds: set[Buffer], context: Context) -> bool:
    """Says whether it did."""
    costly = sum(op.result.type.is_float and op.function not in _PLAIN for op in interior.code.find(Apply))
    host, count = context.host, _CELLS if costly <= _MOST_COSTLY else _CELLS // 2
    sign_long_indices(interior.code)
    sign_long_indices(launch.body)
    axis = _axis_of_cells(launch, interior, count, context)
    if axis is None:
        return False
    wider = axis or _axis_to_widen(launch, interior.code, count, context)  # along which a block takes `count` blocks
    fresh, block = [each.fresh() for each in (*launch.block_index, *launch.thread_index)], list(launch.block)
    blocks = launch.grid[wider]

    def place(b: Builder, copy: Value) -> list[Value]:
        index, first, thread = list(fresh), b.apply("mul", fresh[wider], count), fresh[3 + wider]
        if wider != axis:
            index[3 + axis] = b.apply("add", b.apply("mul", fresh[3 + axis], count), copy)
            index[wider] = b.apply("add", first, b.apply("div", thread, block[wider]))
            index[3 + wider] = b.apply("rem", thread, block[wider])
        elif block[axis] is UNIT:
            index[axis] = b.apply("add", first, copy)
        else:
            span = b.apply("div", block[axis], count)
            index[axis] = b.apply("add", first, b.apply("div", thread, span))
            index[3 + axis] = b.apply("add", b.apply("mul", b.apply("rem", thread, span), count), copy)
        return index

    # The last real block may reach past the forward's grid.
    start, b = Builder(), Builder(interior.test)
    b.region.yields = [b.apply("and", b.region.yields[0], b.apply("lt", launch.block_index[wider], blocks))]
    start.add(If(start.apply("lt", launch.block_index[wider], blocks), Region(ops=launch.body.ops)))
    launch.body.ops = start.region.ops

    added_to = _adds_as_stores(interior.code)
    fast, edge = _rewrite(launch, interior, count, place).regions
    launch.blocks.body.params, launch.body.params = fresh[:3], fresh[3:]
    launch.grid[wider] = host.cast(host.apply("trips", 0, host.cast(blocks, I64), count), U32)
    if wider != axis:
        launch.block[axis], launch.block[wider] = (
            b.apply("div", block[axis], count),
            b.apply("mul", block[wider], count),
        )
    tidy(launch.body)
    _share_addresses(fast)
    tidy(launch.body)
    issue_loads_early(fast, _MOST_LOADS, seeds | added_to)
    issue_loads_early(edge, _MOST_LOADS, set())
    context.coarsened.add(launch)
    context.note("launch", None, f"each thread does the work of {count} neighbours along {'xyz'[axis]}")
    return True


def add_interior_path(launch: Launch, interior: Interior) -> None:
    inside = interior.test.yields[0]
    launch.body.ops = [*interior.test.ops, If(inside, interior.code, Region(ops=launch.body.ops))]
    tidy(launch.body)


def _axis_of_cells(launch: Launch, interior: Interior, count: int, context: Context) -> int | None:
    """Along x if a thread's cells then lie in whole vectors. Otherwise along y, which keeps a warp's accesses dense."""
    code = interior.code
    addresses, places, (x, y, _) = Addresses(launch, context), Places(code), launch.thread_index
    plane = {x, y, *launch.block_index[:2]}
    rows: list[Polynomial] = []  # where each access that moves along x starts
    for op in code.find(Access):
        index = addresses.polynomials.of(op.index)
        moving = index.where(lambda atoms: not plane.isdisjoint(reachable(atoms, _operands)))
        terms = addresses.linear(moving, ())
        if terms is None or any(outer.operands[0] not in addresses.uniform for outer, _ in places.around[op]):
            return None
        if (moving and isinstance(op, Accumulate) and op.how == "atomic") or terms.get(x, _ONE) != _ONE:
            return None
        rows += [index.where(lambda atoms: x not in atoms and launch.block_index[0] not in atoms)] if x in terms else []
    width, height, _ = _sizes(launch)
    if not code.ops:  # only the edges have work
        return 0 if width % count == 0 else None
    if not rows or not _never_wraps(launch, interior, context):
        return None
    wide = context.uses("wide") and context.request.aligned and width % count == 0
    if wide and all(divisible(row, count, context) for row in rows):
        return 0
    return 1 if y in addresses.axes and (height == 1 or height % count == 0) else None


def _axis_to_widen(launch: Launch, code: Region, count: int, context: Context) -> int:
    """A warp that stays narrow seldom holds an edge, and a block that is deep finds its neighbours in its cache."""
    addresses, (width, _, depth), (_, y, z) = Addresses(launch, context), _sizes(launch), launch.thread_index
    if y not in addresses.axes or width < WARP or context.is_few(launch.grid[1], 2 * count - 1):
        return 0
    for loads in accesses_by_buffer(code).values() if z in addresses.axes and depth * count <= _DEEPEST else ():
        indices = [addresses.polynomials.of(op.index) for op in loads]
        plane = (addresses.linear(indices[0], ()) or {}).get(z)
        if plane and any(index + plane in indices for index in indices):
            return 2
    return 1


def _never_wraps(launch: Launch, interior: Interior, context: Context) -> bool:
    """Whether the interior's addresses are what their polynomials say."""
    body = Region(launch.thread_index, [*interior.test.ops, If(interior.test.yields[0], interior.code)])
    blocks = Parallel("blocks", launch.grid, Region(launch.block_index, [Parallel("threads", launch.block, body)]))
    return Ownership(launch.with_blocks(blocks), context.oracle).holds("plain", interior.code.find(Access))


def _operands(value: Value) -> list[Value]:
    return free_in([value.op]) if value.op else []


def _rewrite(launch: Launch, interior: Interior, count: int, place: _Place) -> If:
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


def _adds_as_stores(body: Region) -> set[Buffer]:
    """Writes out the one plain add to an array, so that its load can be in flight with the others. Gives the arrays."""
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
    polynomials = Polynomials()
    for region in regions_in(body):
        first: dict[object, Value] = {}
        ops, region.ops = region.ops, []
        for op in ops:
            if isinstance(op, Access):
                index = polynomials.of(op.index)
                base = first.setdefault((op.index.type, index - index.constant), op.index)
                distance = index.constant - polynomials.of(base).constant
                op.operands[1] = Builder(region, op.span).apply("add", base, distance)
            region.ops.append(op)
