"""Gives each thread of a large launch without loops several neighbouring cells, which share their loads."""

from __future__ import annotations

from collections import Counter

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import Places, accesses_by_buffer, reachable
from retrograde.compiler.analysis.ownership import Ownership
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.access_maps import Addresses
from retrograde.compiler.mapping.coarsen import block_sizes, is_large_and_independent, run_abreast
from retrograde.compiler.mapping.interior import Interior
from retrograde.compiler.memory.widths import divisible
from retrograde.compiler.passes.ahead import issue_loads_early
from retrograde.compiler.passes.unroll import is_costly
from retrograde.compiler.prepare import sign_long_indices, tidy
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Region, Value, free_in, regions_in
from retrograde.ir.launch import UNIT, Launch
from retrograde.ir.ops import WARP, Access, Accumulate, If, Load, Loop, Parallel, Store
from retrograde.ir.types import F64, I64, U32

_CELLS = 4
_MOST_COSTLY = 6  # other functions in a thread, past which its cells would crowd the registers
_DEEPEST = 64  # threads along z
_MOST_LOADS = 64  # in flight at once
_SMALL_CELL, _FEW_SUMS = 300, 12  # operations, and sums that a thread holds for its whole walk
_ONE = Polynomial.of(1)


def has_cells(launch: Launch, context: Context) -> bool:
    """Whether it is a large launch of threads that neither loop nor cooperate."""
    plain = context.uses("coarsening") and bool(launch.body.ops) and not launch.body.find(Loop)
    return plain and is_large_and_independent(launch, context)


def coarsen_cells(launch: Launch, interior: Interior, seeds: set[Buffer], context: Context) -> bool:
    """Says whether it did."""
    costly = sum(map(is_costly, interior.code.walk()))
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
    fast, edge = run_abreast(launch, interior, count, place).regions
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
    launch.keep_resident(_resident_threads(interior.code, costly))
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
    width, height, _ = block_sizes(launch)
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
    addresses, (width, _, depth), (_, y, z) = Addresses(launch, context), block_sizes(launch), launch.thread_index
    if y not in addresses.axes or width < WARP or context.is_few(launch.grid[1], 2 * count - 1):
        return 0
    for loads in accesses_by_buffer(code).values() if z in addresses.axes and depth * count <= _DEEPEST else ():
        indices = [addresses.polynomials.of(op.index) for op in loads]
        plane = (addresses.linear(indices[0], ()) or {}).get(z)
        if plane and any(index + plane in indices for index in indices):
            return 2
    return 1


def _resident_threads(code: Region, costly: int) -> int:
    """How many a processor can hold without spilling. Left alone, the C++ compiler spends registers on the edges."""
    sums, ops = [op for op in code.find(Accumulate) if op.how == "atomic"], code.walk()
    double = any(value.type is F64 for op in ops for value in op.results)
    if double or costly > _MOST_COSTLY or len(sums) > _FEW_SUMS or len(ops) > _SMALL_CELL:
        return 0
    return 1024 if costly or len(sums) > 1 or len(ops) > _SMALL_CELL // 4 else 1280


def _never_wraps(launch: Launch, interior: Interior, context: Context) -> bool:
    """Whether the interior's addresses are what their polynomials say."""
    body = Region(launch.thread_index, [*interior.test.ops, If(interior.test.yields[0], interior.code)])
    blocks = Parallel("blocks", launch.grid, Region(launch.block_index, [Parallel("threads", launch.block, body)]))
    return Ownership(launch.with_blocks(blocks), context.oracle).holds("plain", interior.code.find(Access))


def _operands(value: Value) -> list[Value]:
    return free_in([value.op]) if value.op else []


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
