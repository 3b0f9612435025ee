"""The last steps for each kernel of a plan: its sums are scheduled, and it is bound to hardware."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from retrograde.compiler.analysis.flow import written_in
from retrograde.compiler.context import Context
from retrograde.compiler.mapping import persistent
from retrograde.compiler.mapping.coarsen import coarsen_loops, fills_device
from retrograde.compiler.memory.shadows import Arrays, allocate_shadows, for_each
from retrograde.compiler.memory.widths import mark_wide
from retrograde.compiler.passes.converge import converge
from retrograde.compiler.passes.hoist import hoist_divisions, hoist_invariants
from retrograde.compiler.passes.promote import promote
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.passes.unroll import keep_bulky_loops_rolled, keep_costly_loops_rolled
from retrograde.compiler.passes.vectorise import vectorise
from retrograde.compiler.prepare import tidy
from retrograde.compiler.reductions.accumulation import (
    keep_in_registers,
    lower_accumulations,
    shares_addresses,
    sum_over_warps,
    sum_where_lanes_agree,
)
from retrograde.compiler.reductions.exact_bins import Bins, add_exactly, racing_sums, total
from retrograde.compiler.reductions.last_writer import contested_tiles, elect_within_blocks
from retrograde.compiler.reductions.privatisation import crowded_arrays, spread_over_copies
from retrograde.compiler.reductions.shuffles import lower_warp_sums
from retrograde.compiler.reductions.triples import find_triples, join_triples, lower_triples
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Space, Tape, Value
from retrograde.ir.launch import Launch, volume
from retrograde.ir.ops import Access, Barrier, Clear, Loop, WarpBarrier

_MOST_THREADS = 1024
_LIGHT = 200  # operations in a pass


def lower(launch: Launch, slots: Mapping[Tape, Value], arrays: Arrays, context: Context) -> None:
    """Adds `launch` to the plan. `slots` has the length of each of its tapes that lies in scratch."""
    body = launch.body
    uneven = bool(slots) and any(loop.exits_early for loop in body.find(Loop))
    queued = uneven and context.uses("walking") and not context.request.deterministic
    crowded = crowded_arrays(launch, arrays, context)
    triples = context.uses("warp sums") and bool(find_triples(launch)) and fills_device(launch, 1, context)
    abreast = coarsen_loops(launch, context)
    slots = {tape: context.host.apply("mul", count, abreast) for tape, count in slots.items()}
    bins = {key: Bins(*key) for key in racing_sums(launch)} if context.request.deterministic else {}
    tiles = contested_tiles(launch) if context.request.deterministic else {}
    allocate_shadows(launch, [*bins.values(), *tiles.values()], context)
    lasting = [each for each in bins.values() if each.space is Space.GLOBAL]
    spilled = persistent.spill_shared(launch, context)

    # Scratch is for resident blocks only, so a kernel that needs any must walk.
    axes = (
        [0, 1, 2] if slots or spilled else persistent.axes_to_walk(launch, context) if context.uses("walking") else []
    )
    across_lanes = context.uses("warp sums") and (bool(axes) or triples or shares_addresses(launch.blocks))
    if across_lanes or persistent.has_warp_operations(launch):
        persistent.pad_to_whole_warps(launch, context)
    walked = persistent.walk(launch, axes, slots, spilled, queued, context) if axes else None
    _schedule_sums(launch, walked is not None, across_lanes, triples, context)
    if tiles:
        elect_within_blocks(launch, tiles)

    _unroll_light_loops(launch)
    keep_bulky_loops_rolled(body)
    keep_costly_loops_rolled(body, counted=True)
    totals = [_bins_in_scratch(each, arrays, context) for each in lasting]
    totals += spread_over_copies(launch, crowded, walked is not None, arrays, context)
    add_exactly(body, bins)
    persistent.relocate(launch, spilled, context)
    arrays.bind(body)
    mark_wide(body, context)
    vectorise(body, distinct_buffers=True)
    prune(body)
    # `__restrict__` would let the compiler hold other threads' writes in registers.
    if any(isinstance(op, Barrier | WarpBarrier) for op in body.walk()):
        for op in body.find(Access):
            op.buffer.restrict &= not op.writes

    persistent.size_shared(launch, context.host)
    threads = volume(Builder(), launch.block)
    launch.blocks.most_threads = int(threads.value) if isinstance(threads, Const) else _MOST_THREADS
    if walked:
        persistent.settle_walk(launch, walked, slots, context)
    if written_in(body.ops):
        context.host.add(launch.blocks)
    for add_total in totals:
        add_total()


def _schedule_sums(launch: Launch, walks: bool, across_lanes: bool, triples: bool, context: Context) -> None:
    """Registers first, as what they hold then crosses lanes once. Converging comes last, as sums add shuffles."""
    body = launch.body
    if context.uses("registers"):
        hoist_invariants(body)
        if walks:
            simplify(body, distinct_buffers=True)
            hoist_divisions(body)
            hoist_invariants(body)
        simplify(body, distinct_buffers=True)
        keep_in_registers(body, context)
        promote(body)
    if across_lanes:
        if walks:
            persistent.sum_over_blocks(launch, context)
        sum_over_warps(launch.blocks, context)
        sum_where_lanes_agree(launch.blocks, context)
    for op in join_triples(launch) if triples else ():
        context.note(
            op.buffer.name, op.span, "atomic, as data decide the address; three lanes add each triple together"
        )
    converge(launch.blocks)
    start = Builder()
    lane = launch.lane(start)
    lower_triples(body, lane)
    lower_warp_sums(body, lane)
    body.ops[:0] = start.region.ops
    lower_accumulations(body, context)
    tidy(body)


def _unroll_light_loops(launch: Launch) -> None:
    """The C++ compiler leaves a loop with a branch as it is, and its passes then wait for their loads one by one."""
    for loop in launch.body.find(Loop):
        ops = loop.body.walk()
        saves = any(isinstance(op, Access) and isinstance(op.buffer, Tape) for op in ops)
        if (
            saves
            and loop.unroll is None
            and len(ops) <= _LIGHT
            and not any(isinstance(op, Loop | Barrier) for op in ops)
        ):
            loop.unroll = 4


def _bins_in_scratch(bins: Bins, arrays: Arrays, context: Context) -> Callable[[], None]:
    """Allocates them, and gives what adds them to their array once the kernel has run."""
    host, summed = context.host, bins.primal
    count = arrays.length(summed, bins.summed)
    bins.widen_if_small(count, context)
    size, bins.size = host.apply("mul", count, bins.each), None
    host.add(Clear(context.allocate(bins, size), size))
    context.note(summed.name, None, "summed exactly, in bins that lie in scratch")
    array = arrays.placed.get(summed, summed)

    def element(b: Builder, index: Value) -> None:
        b.store(array, b.apply("add", b.load(array, bins.summed, index), total(b, bins, index)), index)

    return lambda: for_each(context, f"total_{summed.name}", count, element)
