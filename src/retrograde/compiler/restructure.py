"""Reshapes the way back, once it is whole: gathers, loops spread over threads, and short loops written out."""

from __future__ import annotations

from collections import Counter, defaultdict

from retrograde.compiler.analysis.flow import Places, cooperates, reachable
from retrograde.compiler.analysis.ownership import Ownership
from retrograde.compiler.context import Context
from retrograde.compiler.mapping import cells, coarsen
from retrograde.compiler.mapping.interior import find_interior
from retrograde.compiler.mapping.split import FEWEST_PASSES, split_loop
from retrograde.compiler.memory.shadows import Arrays
from retrograde.compiler.passes.ahead import issue_loads_early
from retrograde.compiler.passes.algebra import literal
from retrograde.compiler.passes.branches import sink_into_branches
from retrograde.compiler.passes.hoist import hoist_invariants
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.passes.unroll import is_bulky, unroll
from retrograde.compiler.prepare import tidy
from retrograde.compiler.reductions.accumulation import only_added_to
from retrograde.compiler.reductions.fission import put_off_stragglers
from retrograde.compiler.reductions.gather import Gather, gather
from retrograde.compiler.reductions.tiles import gather_tiles
from retrograde.ir.builder import rebuild
from retrograde.ir.core import Buffer, Const, Region, Space, Value, defined_in, regions_in, remove
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WARP, WRITE_OUT, Access, Accumulate, Apply, If, Load, Loop, Store, Take, applied

_USUAL_LOADS, _LOADS_OF_A_CHUNK = 8, 48  # in flight at once
_SHORT = 7  # passes of a loop over a filter's taps
_JOINING = ("add", "sub", "neg", "cast")


def restructure(launch: Launch, arrays: Arrays, seeds: set[Buffer], movable: bool, context: Context) -> list[Launch]:
    """The launches that replace `launch`, in order. Unless `movable`, its threads must stay as they are."""
    if context.oracle.inputs is None:
        return [launch]
    taps = context.uses("short loops") and any(map(_taps, launch.body.find(Loop)))
    if unroll(launch.body, lambda loop: loop.unroll == WRITE_OUT or (taps and _short(loop))):
        tidy(launch.body)
        issue_loads_early(launch.body, _LOADS_OF_A_CHUNK, seeds)
    stragglers = put_off_stragglers(launch, arrays, seeds, context)
    if context.uses("warp sums"):
        sink_into_branches(launch.body, _has_atomics)
        simplify(launch.body, distinct_buffers=True)
        remove(launch.body, {op for op in launch.body.find(Accumulate) if op.how != "store" and literal(op.value) == 0})
    hoist_invariants(launch.body)
    tidy(launch.body)
    launches, gathers = [launch], list[Gather]()
    if launch.shared or cooperates(launch.threads):
        if context.uses("gather"):
            gather_tiles(launch, context)
        if context.uses("short loops"):
            unroll(launch.body, _spreads_one_value)
        tidy(launch.body)
    elif movable:
        zeroing = launch.clone(f"{context.name}_zero_seeds", {})
        split, gathering = False, context.uses("gather")
        if _all_pairs(launch, context):
            split = _split(launch, arrays, seeds, context)
            gathering &= not coarsen.fills_device(launch, 1, context)
        gathers, fused = gather(launch, seeds, context) if gathering and not split else ([], False)
        launches = [*(each.launch for each in gathers), *([] if fused else [launch])]
        arrays.covered -= {total.buffer for each in gathers for total in each.sums}
        for each in launches if gathers else ():
            tidy(each.body)
            hoist_invariants(each.body)
            tidy(each.body)
        for each in () if split else launches:
            split |= _split(each, arrays, seeds, context)
        if fused or (split and (gathers or _seeds_outside_loops(launch, seeds))):
            launches = _zero_seeds_last(launches, zeroing, seeds)

    for each in launches:
        _zero_seeds_late(each.body, seeds)
        issue_loads_early(each.body, _USUAL_LOADS, seeds)
    for each in launches if context.uses("ownership") else ():
        _claim(each, launches, arrays, gathers, context)
    for number, built in enumerate(gathers):
        built.launch.blocks.name += f"_{number + 1}" * (len(gathers) > 1)
    doubtful = {built.launch: {total.buffer for total in built.sums} - arrays.covered for built in gathers}
    launches = [*launches, *stragglers] if context.request.fresh else [*stragglers, *launches]
    for each in launches:
        _speed_up_interior(each, doubtful.get(each), seeds, context)
    return launches


def _all_pairs(launch: Launch, context: Context) -> bool:
    """Whether many threads go through one long list. Coarsened, they compute each pair once; with a gather, twice."""
    loops = launch.body.find(Loop)
    if len(loops) != 1 or loops[0].count not in context.oracle.uniform or context.request.deterministic:
        return False
    alike = coarsen.sums_in_common(launch, context) and coarsen.reads_in_common(launch)
    return alike and coarsen.fills_device(launch, FEWEST_PASSES, context, context.on_host(loops[0].count))


def _speed_up_interior(launch: Launch, doubtful: set[Buffer] | None, seeds: set[Buffer], context: Context) -> None:
    """`doubtful` is given for a gather: the arrays whose owners may stand for elements that do not exist."""
    interior = find_interior(launch, range(3), context) if cells.has_cells(launch, context) else None
    if doubtful:
        _skip_zeros(launch.body, doubtful)
    if doubtful and interior:
        _skip_zeros(interior.code, doubtful)
    if interior and not cells.coarsen_cells(launch, interior, seeds, context) and doubtful is not None:
        cells.add_interior_path(launch, interior)


def _has_atomics(region: Region) -> bool:
    """Atomics at addresses that vary. Within the branch that makes their terms, a warp can skip them together."""
    sums = [op for op in region.find(Accumulate) if op.how == "atomic" and not isinstance(op.index, Const)]
    return any(literal(op.value) != 0 for op in sums)


def _taps(loop: Loop) -> bool:
    """A short loop of atomics. Written out, its addresses are plain enough for a gather or for registers."""
    sums = [op for op in loop.body.find(Accumulate) if op.how == "atomic" and op.buffer.space is Space.GLOBAL]
    return bool(sums) and _short(loop)


def _spreads_one_value(loop: Loop) -> bool:
    """The reverse of summing a few partial sums. Written out, its adds share one sum across the warp."""
    sums, varying = loop.body.find(Accumulate), defined_in([loop])
    few = isinstance(loop.count, Const) and loop.count.value <= WARP and len(loop.body.ops) <= 4
    return few and bool(sums) and all(op.how == "atomic" and op.value not in varying for op in sums)


def _short(loop: Loop) -> bool:
    few = isinstance(loop.count, Const) and loop.count.value <= _SHORT
    return few and not cooperates(loop) and not is_bulky(loop)


def _split(launch: Launch, arrays: Arrays, seeds: set[Buffer], context: Context) -> bool:
    if not context.uses("split") or not split_loop(launch, seeds, context):
        return False
    demoted = {op.buffer for op in launch.body.find(Accumulate) if op.how == "atomic"}
    arrays.covered -= demoted
    for op in launch.body.find(Accumulate):
        op.how = "atomic" if op.buffer in demoted else op.how
    return True


def _seeds_outside_loops(launch: Launch, seeds: set[Buffer]) -> bool:
    """All the threads that share a loop read those. Each pass's own seeds are still read by one."""
    places = Places(launch.body)
    return any(op.buffer in seeds and not places.loops(op) for op in launch.body.find(Access))


def _zero_seeds_late(body: Region, seeds: set[Buffer]) -> None:
    """A store straight after the load of its address waits for that load, and holds up the accesses behind it."""
    for region in regions_in(body):
        region.ops.sort(key=lambda op: isinstance(op, Store) and op.buffer in seeds)


def _zero_seeds_last(launches: list[Launch], zeroing: Launch, seeds: set[Buffer]) -> list[Launch]:
    """Several threads now read each seed, so a launch of its own zeroes them afterwards."""
    for each in launches:
        remove(each.body, {op for op in each.body.find(Store) if op.buffer in seeds})
    tidy(zeroing.body, seeds.__contains__)
    return [*launches, zeroing]


def _claim(launch: Launch, launches: list[Launch], arrays: Arrays, gathers: list[Gather], context: Context) -> None:
    """Asks again who owns what, now that sums have moved."""
    ownership = Ownership(launch, context.oracle)
    sums: dict[Buffer, list[Accumulate]] = defaultdict(list)
    for op in launch.body.find(Accumulate):
        sums[op.buffer].append(op)
    contested = {op.buffer for op in launch.body.find(Take)} | arrays.unruly
    writers = Counter(buffer for each in launches for buffer in {op.buffer for op in each.body.find(Access)})
    gathered = {total.buffer for each in gathers for total in each.sums}
    for buffer, ops in sums.items():
        alone = writers[buffer] == 1 and arrays.starts_empty(buffer)
        if buffer in contested or all(op.how != "atomic" for op in ops):
            continue
        if alone and buffer in gathered & only_added_to(launch.body) and ownership.holds("once", ops):
            arrays.covered |= {buffer} if arrays.whole(buffer) and ownership.holds("covered", ops) else set()
            for op in ops:
                op.how = "store"
        elif ownership.holds("owned", ops):
            for op in ops:
                op.how = "add"


def _skip_zeros(body: Region, doubtful: set[Buffer]) -> None:
    """An owner that got no term may stand for an element that does not exist."""
    for b, op in rebuild(body):
        if isinstance(op, Accumulate) and op.buffer in doubtful and not _surely_has_term(op.value):
            b.add(If(b.apply("ne", op.value, 0), Region(ops=[op])))
        else:
            b.add(op)


def _surely_has_term(total: Value) -> bool:
    """What a branch, a loop, a cell or other lanes give may be an empty sum."""
    terms = reachable([total], lambda value: applied(value, *_JOINING) or ())
    computed = any(isinstance(term.op, Apply) and not applied(term, *_JOINING, "select") for term in terms)
    return computed or any(isinstance(term.op, Load) and term.op.buffer.space is Space.GLOBAL for term in terms)
