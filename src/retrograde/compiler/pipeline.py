"""The stages from a normalised launch to a plan, one a line. The IR is verified after each."""

from __future__ import annotations

from functools import partial

from retrograde.compiler.analysis.flow import cooperates, written_in
from retrograde.compiler.autodiff.communication import refuse_reads_between_blocks, refuse_waits
from retrograde.compiler.autodiff.counters import record_counters
from retrograde.compiler.autodiff.custom import recognise_accumulations
from retrograde.compiler.autodiff.pairs import mask_self_differences
from retrograde.compiler.autodiff.refusals import refuse_the_undifferentiable
from retrograde.compiler.autodiff.sums import recognise_sums
from retrograde.compiler.autodiff.ties import break_ties
from retrograde.compiler.backward import Reversal
from retrograde.compiler.context import Context
from retrograde.compiler.contractions.transform import Contractions
from retrograde.compiler.mapping import persistent, unrolling
from retrograde.compiler.mapping.alignment import align_tests
from retrograde.compiler.mapping.boundaries import peel_edges
from retrograde.compiler.mapping.coarsen import coarsen
from retrograde.compiler.mapping.coarsening_heuristics import is_all_pairs
from retrograde.compiler.mapping.delinearise import delinearise, split_block
from retrograde.compiler.mapping.divisions import chain_divisions, divide_by_block
from retrograde.compiler.mapping.fusion import fuse_loops
from retrograde.compiler.mapping.look_ahead import look_ahead
from retrograde.compiler.mapping.specialisation import specialise_numbers
from retrograde.compiler.mapping.split import split_loops
from retrograde.compiler.memory.elements import hold_elements
from retrograde.compiler.memory.held_rows import hold_rows
from retrograde.compiler.memory.phases import own_between_barriers
from retrograde.compiler.memory.rows import hold_columns
from retrograde.compiler.memory.seeds import zero_seeds_last, zero_seeds_late
from retrograde.compiler.memory.shadows import Arrays, allocate_shadows
from retrograde.compiler.memory.shared import relocate_spilled, size_shared, spill_shared
from retrograde.compiler.memory.staggering import stagger_taps
from retrograde.compiler.memory.staging import stage_rows
from retrograde.compiler.memory.widths import mark_wide
from retrograde.compiler.occupancy import limit_registers
from retrograde.compiler.passes.atomic_extrema import lower_atomic_extrema
from retrograde.compiler.passes.branches import join_stores, pair_warp_operations
from retrograde.compiler.passes.breaks import restore_breaks
from retrograde.compiler.passes.converge import converge
from retrograde.compiler.passes.hoist import hoist_divisions, hoist_invariants
from retrograde.compiler.passes.lockstep import existing_lanes, synchronise_volatile
from retrograde.compiler.passes.masks import predicate_sums
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.quotients import approximate_quotients, scaling_quotients
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.passes.speculation import speculate
from retrograde.compiler.passes.unroll import keep_bulky_loops_rolled, keep_costly_loops_rolled
from retrograde.compiler.passes.vectorise import vectorise
from retrograde.compiler.prepare import (
    find_loops,
    is_output,
    sign_long_indices,
    specialise,
    subtracts_from_long_indices,
    tidy,
)
from retrograde.compiler.reductions import levels
from retrograde.compiler.reductions.atomic_winners import contest_launches, credit_winners
from retrograde.compiler.reductions.block_gather import gather_in_block
from retrograde.compiler.reductions.exact_bins import add_exactly, bins_for
from retrograde.compiler.reductions.fission import fission
from retrograde.compiler.reductions.grid_gather import gather
from retrograde.compiler.reductions.last_writer import contested_tiles, last_writers_in_blocks
from retrograde.compiler.reductions.owners import claim, skip_empty_owners
from retrograde.compiler.reductions.privatisation import crowded_arrays, privatise_crowded
from retrograde.compiler.reductions.rotation import rotate
from retrograde.compiler.reductions.shuffles import lower_warp_reductions
from retrograde.compiler.reductions.triples import find_triples, join_triples
from retrograde.compiler.residuals.forecasting import report_once, use_windows
from retrograde.compiler.residuals.tapes import Tapes
from retrograde.compiler.stages import Stages
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Function, Region, Space
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WarpOp
from retrograde.ir.verify import verify
from retrograde.plan.request import Request, Usage


def plan_forward(launch: Launch) -> Function:
    """The plan that runs `launch` itself."""
    host, body = Builder(), launch.body
    run = Stages(launch, host.region)
    run(dissolve_custom_calls, body)
    run(lower_atomic_extrema, body)
    if run(synchronise_volatile, body):
        start = Builder()
        lanes = existing_lanes(start, launch.thread_index, launch.block)
        body.ops[:0] = start.region.ops
        run(converge, launch.blocks, lanes)
    run(simplify, body, resolved=True)
    run(prune, body)
    run(vectorise, body, distinct_buffers=False)
    run(prune, body)
    run(restore_breaks, body)
    run(keep_costly_loops_rolled, body, counted=False)
    if len(launch.shared) > 1:
        run(size_shared, launch, host)
    launch.function.body.ops[-1:-1] = host.region.ops
    launch.blocks.name += "_forward"
    return launch.function


def prepare(launch: Launch, request: Request, context: Context | None = None) -> None:
    """Keeps only what the seeded outputs depend on. From here on, no two buffers overlap unless both are only read."""
    run, body = context.stages(launch) if context else Stages(launch, Region()), launch.body
    every_output = bool(context and context.keeps_results)
    seeded = {launch.arguments[position] for position in request.named if position not in request.unseeded}
    kept = is_output if every_output else seeded.__contains__
    run(recognise_accumulations, body)
    run(specialise, launch, request)
    run(hold_elements, body)
    run(recognise_sums, body, every_output)  # before a load is replaced by what was stored there
    run(tidy, body, kept)
    if subtracts_from_long_indices(body):
        run(sign_long_indices, body)
    if run(break_ties, launch):
        run(tidy, body, kept)
    if run(mask_self_differences, launch):
        run(tidy, body, kept)
    run(find_loops, body, kept)
    while context and any(run(stage, launch, context) for stage in (chain_divisions, specialise_numbers, hold_rows)):
        run(tidy, body, kept)
        run(find_loops, body, kept)
    run(join_stores, body)
    run(synchronise_volatile, body)
    run(pair_warp_operations, body)


def plan_gradient(launch: Launch, usage: Usage, context: Context) -> Function:
    run, arrays, one_block = context.stages(launch), Arrays(launch, usage, context), context.request.grid == (1, 1, 1)
    refuse_waits(launch, one_block)  # before pruning, as no output uses what a wait reads
    if context.request.keeps:
        run(record_counters, launch, context)
    prepare(launch, context.request, context)
    context.estimate_forward(launch)
    for earlier in contest_launches(run(credit_winners, launch, context.request), arrays, context):
        _bind(earlier, None, arrays, context)
    backward = Reversal(launch, arrays, context)
    refuse_the_undifferentiable(launch, backward.activity)
    if not one_block:
        refuse_reads_between_blocks(launch)
    contractions = Contractions(launch, arrays, backward.activity, context)
    if run(contractions.take_out, backward.find_activity):
        backward.find_activity()
    for reshape in fuse_loops, split_block, delinearise, divide_by_block, peel_edges:
        if run(reshape, launch, context):
            run(simplify, launch.body, distinct_buffers=True)
            run(prune, launch.body, reports=False)
            backward.find_activity()
    run(backward.analyse)
    run(backward.promote_arrays)
    run(backward.apply_identities)
    run(backward.choose_residuals)
    run(backward.append)
    for each in contractions.forward():
        _bind(each, None, arrays, context)
    for each in run(backward.first_launches):
        _bind(each, None, arrays, context)
    if writers := run(backward.last_writer_launch):
        _bind(writers, None, arrays, context)
    run(backward.declare_shadows)
    launches = [launch] if context.oracle.inputs is None else _restructure(launch, backward, context)
    if backward.tapes.counted:
        run(use_windows, launch, backward.tapes, context)  # late, so that no heuristic weighs the code that seldom runs
    if backward.tapes.counted:
        if not run(backward.count_in_forward):
            _bind(run(backward.counting_launch), None, arrays, context)
        run(backward.tapes.read_counts)
    launches += contractions.backward(launches)
    run(arrays.place, launches)
    run(arrays.copy_arguments, launches)
    for each in launches:
        _bind(each, backward.tapes if each is launch else None, arrays, context)
    for finish in arrays.afterwards:
        finish()

    plan = Function(context.name, context.host.region, launch.function.span)
    plan.body.params = [*context.params, *context.kept, *arrays.params, context.scratch_limit]
    prune(plan.body)
    verify(plan)
    return plan


def _restructure(launch: Launch, backward: Reversal, context: Context) -> list[Launch]:
    """Chooses who makes each reduction. Gives the launches that replace `launch`, in order."""
    run, body, seeds, launches = context.stages(launch), launch.body, backward.seeds, [launch]
    run(unrolling.unroll_short_loops, launch, seeds, context)
    run(stagger_taps, launch, backward.arrays.unruly, context)
    atomics = run(fission, launch, seeds, context)
    if context.allows("cross lanes"):
        run(levels.sink_atomics, body)
    run(hoist_invariants, body)
    run(tidy, body)
    if launch.shared or cooperates(launch.threads):
        if run(rotate, launch, context):
            run(tidy, body)
        run(gather_in_block, launch, context)
        run(unrolling.unroll_broadcasts, launch, context)
        run(stage_rows, launch, backward.arrays, context)
    elif not backward.tapes.in_scratch:  # a tape ties each thread to its place
        launches = _redistribute(launch, seeds, context)
    for each in launches:
        run = context.stages(each)
        run(zero_seeds_late, each.body, seeds)
        run(claim, each, launches, backward.arrays, context)
        run(own_between_barriers, each, backward.arrays.unruly, context)
    launches = [*launches, *atomics] if context.request.fresh else [*atomics, *launches]
    for each in launches:
        run = context.stages(each)
        if cooperates(each.threads):
            run(hold_columns, each, seeds, context)
        run(coarsen, each, seeds, context)  # after the last guard of ownership, as it obscures the addresses
        run(skip_empty_owners, each.body)
    return launches


def _redistribute(launch: Launch, seeds: set[Buffer], context: Context) -> list[Launch]:
    """Gives the work of independent threads to others."""
    run, zeroing = context.stages(launch), launch.clone(f"{context.name}_zero_seeds", {})
    all_pairs = is_all_pairs(launch, context)
    if all_pairs and (shares_seeds := run(split_loops, launch, seeds, context)) is not None:
        return run(zero_seeds_last, [launch], zeroing, seeds) if shares_seeds else [launch]
    launches = run(gather, launch, seeds, not (all_pairs and context.fills_device(launch)), context)
    shares_seeds = launch not in launches
    for each in launches:
        run = context.stages(each)
        if launches != [launch]:
            run(tidy, each.body)
            run(hoist_invariants, each.body)
            run(tidy, each.body)
        shares_seeds |= bool(run(split_loops, each, seeds, context))
    return run(zero_seeds_last, launches, zeroing, seeds) if shares_seeds else launches


def _bind(launch: Launch, tapes: Tapes | None, arrays: Arrays, context: Context) -> None:
    """Gives each reduction its level and each array its memory, and adds `launch` to the plan."""
    run, body, deterministic = context.stages(launch), launch.body, context.request.deterministic
    run(lower_atomic_extrema, body)
    if run(align_tests, launch, context):
        run(tidy, body)
    slots = tapes.slots(launch.coarsening) if tapes else {}
    crowded = crowded_arrays(launch, arrays, context)
    triples = bool(find_triples(launch)) and context.fills_device(launch)
    divides = not context.watcher and bool(scaling_quotients(body))
    approximates = divides and context.accepts("approximate quotients", launch, partial(context.is_large, launch))
    bins, winners = (bins_for(launch), contested_tiles(launch)) if deterministic else ({}, {})
    run(allocate_shadows, launch, [*bins.values(), *winners.values()], context)
    lasting_bins = [each for each in bins.values() if each.space is Space.GLOBAL]
    spilled = run(spill_shared, launch, context)
    axes = persistent.persistent_axes(launch, bool(slots or spilled), context)
    across_lanes = context.accepts(
        "cross lanes", launch, lambda: bool(axes) or triples or levels.shares_addresses(launch)
    )
    if across_lanes or body.find(WarpOp):
        run(persistent.pad_to_whole_warps, launch, context)
    grid = run(persistent.persist, launch, axes, slots, spilled, context, tapes) if axes else None
    if tapes and tapes.in_scratch:
        run(report_once, body, tapes.most_iterations)
    if context.allows("register reduction"):  # first, as what registers hold then crosses lanes once
        run(hoist_invariants, body)
        if grid:
            run(simplify, body, distinct_buffers=True)
            run(hoist_divisions, body)
            run(hoist_invariants, body)
        run(simplify, body, distinct_buffers=True)
        run(levels.reduce_in_registers, body, context)
    if across_lanes:
        if grid:
            run(persistent.reduce_over_blocks, launch, context)
        run(levels.reduce_over_rows, launch, context)
        run(levels.reduce_over_warps, launch, context)
        run(levels.reduce_where_lanes_agree, launch, context)
        run(join_triples, launch, triples, context)
    run(converge, launch.blocks)  # after the last stage that adds a shuffle in a branch
    run(lower_warp_reductions, launch)
    run(levels.lower_accumulations, body, context)
    run(tidy, body)
    if approximates:
        run(approximate_quotients, body)
    if not context.watcher and run(speculate, body, partial(context.accepts, "speculate")):
        run(tidy, body)
    if context.allows("predicate sums") and run(predicate_sums, body):
        run(prune, body)
    run(last_writers_in_blocks, launch, winners)
    if run(look_ahead, launch, context):
        run(tidy, body)
    run(unrolling.unroll_light_loops, body)
    run(keep_bulky_loops_rolled, body)
    run(keep_costly_loops_rolled, body, counted=True)
    totals = [run(arrays.allocate_bins, each) for each in lasting_bins]
    totals += run(privatise_crowded, launch, crowded, bool(grid), arrays, context)
    run(add_exactly, body, bins)
    run(relocate_spilled, launch, spilled, context)
    run(arrays.bind, body)
    run(mark_wide, body, context)
    run(vectorise, body, distinct_buffers=True)
    run(levels.skip_zero_terms, body)
    run(prune, body)
    run(size_shared, launch, context.host)
    run(limit_registers, launch, context)
    launch.declare_bounds()
    if grid:
        run(persistent.size_grid, launch, grid, context)
    if written_in(body.ops):
        context.host.add(launch.blocks)
    for add_total in totals:
        add_total()
