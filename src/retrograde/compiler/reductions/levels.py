"""Makes reductions in a register through a loop, and across lanes. What is left becomes plain accesses or atomics.

for (j...) atomicAdd(&d_w[0], f(j));     ->     for (j...) sum += f(j);
                                                sum = warp_sum(sum);  if (lane == 0) atomicAdd(&d_w[0], sum);
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Container
from itertools import takewhile

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import Places, controls, cooperates, reachable
from retrograde.compiler.context import Context
from retrograde.compiler.passes.algebra import literal
from retrograde.compiler.passes.branches import sink_into_branches
from retrograde.compiler.passes.promote import promote
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.reductions.reduction import (
    Accumulator,
    Reduction,
    atomic_reductions,
    only_added_to,
    redirect,
    touched_by,
)
from retrograde.compiler.reductions.shuffles import butterfly
from retrograde.ir.builder import ZERO, Builder, rebuild, rebuild_inside_out
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value, const, defined_in, regions_in, remove, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import (
    ALL_LANES,
    WARP,
    Accumulate,
    Apply,
    Atomic,
    Ballot,
    Barrier,
    If,
    Load,
    Loop,
    Shuffle,
    Store,
    WarpAccumulate,
    WarpBarrier,
    applied,
)
from retrograde.ir.types import I32

_SMALLEST_GROUP = 4  # fewer lanes than this gain nothing by reducing first
_LONGEST_RUN = 4
_MOST_SHARING = 32  # reductions that share their shuffles
_MOST_REGISTERS = 64  # reductions held through one loop


def sink_atomics(body: Region) -> None:
    """Within the branch that makes their terms, a warp can skip atomics at varying addresses together."""

    def has_atomics(region: Region) -> bool:
        ops = [op for op in region.find(Accumulate) if op.how == "atomic" and not isinstance(op.index, Const)]
        return any(literal(op.value) != 0 for op in ops)

    sink_into_branches(body, has_atomics)
    simplify(body, distinct_buffers=True)
    remove(body, {op for op in body.find(Accumulate) if op.how != "store" and literal(op.value) == 0})


def reduce_in_registers(body: Region, context: Context) -> None:
    """A reduction whose address ignores a loop is added once, after it."""
    unordered = only_added_to(body)
    # One sum runs through all of a loop's windows, so that their length does not change its rounding.
    windows = {op for outer in body.find(Loop) if outer.usual_count == 1 for op in outer.body.ops}
    for b, loop in rebuild_inside_out(body):
        totals: dict[tuple[Buffer, Value], Accumulator] = {}
        if isinstance(loop, Loop) and loop not in windows:
            varying, touched, ordered = defined_in([loop]), touched_by(loop), cooperates(loop)
            held: dict[Op, Accumulator] = {}
            for op in loop.body.find(Accumulate):
                key, room = (op.buffer, op.index), len(totals) < _MOST_REGISTERS
                commutes = op.buffer in unordered or not (ordered or op.buffer in touched)
                if not commutes or not varying.isdisjoint(key) or op.buffer.space is Space.LOCAL:
                    continue
                if key not in totals and context.accepts("register reduction", op, room):
                    totals[key] = Accumulator(b, op)
                if key in totals:
                    held[op] = totals[key]
                    held[op].op.how = "atomic" if op.how == "atomic" else held[op].op.how
            if held:
                redirect(loop.body, held)
        b.add(loop)
        for each in totals.values():
            total = each.total(b)
            # A loop that never got there may have an address that is not valid.
            with b.when(b.apply("ne", total, 0)):
                b.add(each.op.clone({each.op.value: total}))
    promote(body)


def shares_addresses(launch: Launch) -> bool:
    found = atomic_reductions(launch).values()
    return any(each.group >= _SMALLEST_GROUP or _collides_by_rows(each) or _moves_slowly(each) for each in found)


def _collides_by_rows(reduction: Reduction) -> bool:
    """A shared atomic is a compare-and-swap loop, which goes round once for each lane at the same address."""
    return reduction.op.buffer.space is Space.SHARED and 1 < reduction.period < WARP


def reduce_over_rows(launch: Launch, context: Context) -> None:
    """Where a whole warp is present, and its rows add to the same addresses, the first row adds for all."""
    reductions, places, ordered = atomic_reductions(launch), Places(launch.body), _ordered_terms(launch.body)
    for b, op in rebuild(launch.body):
        each = reductions.get(op)
        legal = each and each.op.buffer.space is not Space.LOCAL and 1 < each.period < WARP
        deciding = (value for outer, _ in places.around[op] for value in controls(outer))
        if not each or not legal or any(each.uniformity.of(value) < WARP for value in deciding):
            b.add(op)
        elif context.accepts("row reduction", op, _collides_by_rows(each)):
            op.operands[2] = butterfly(b, each.op.value, WARP, each.period)
            first = If(b.apply("lt", launch.lane(b), each.period), Region(ops=[op]))
            b.region.ops += [WarpBarrier(ALL_LANES), first, WarpBarrier(ALL_LANES)] if op in ordered else [first]
        else:
            b.add(op)


def _moves_slowly(reduction: Reduction) -> bool:
    """Whether lanes differ in its address only through a quotient, as in `i / size`. Most warps then agree on it."""
    op, group, thread = reduction.op, reduction.uniformity.of, reduction.launch.thread_index[0]

    def sources(value: Value) -> list[Value]:
        if group(value) >= WARP or is_quotient(value) or not isinstance(value.op, Apply | Load):
            return []
        return [value.op.index] if isinstance(value.op, Load) else value.op.operands

    def is_quotient(value: Value) -> bool:
        operands = applied(value, "div")
        if not operands or group(operands[1]) < WARP:
            return False
        large = not isinstance(operands[1], Const) or operands[1].value >= WARP
        return large and Polynomials().of(operands[0]).terms.get((thread,)) == 1

    ends = [value for value in reachable([op.index], sources) if not sources(value) and group(value) < WARP]
    return op.buffer.space is Space.GLOBAL and bool(ends) and all(map(is_quotient, ends))


def reduce_where_lanes_agree(launch: Launch, context: Context) -> None:
    """Where lanes are only likely to share an address, they look."""
    reductions = atomic_reductions(launch)
    for region in regions_in(launch.body):
        groups: dict[object, list[Accumulate]] = defaultdict(list)
        for each in filter(None, map(reductions.get, region.ops)):
            legal = each.commutes and each.op.buffer.space is not Space.LOCAL
            if legal and context.accepts("matched warp reduction", each.op, functools.partial(_moves_slowly, each)):
                groups[each.op.index, each.op.type].append(each.op)
        for ops in groups.values():
            b, index = Builder(region, ops[0].span), ops[0].index
            region.ops = [op for op in region.ops if op not in ops]
            first = b.add(Shuffle("index", ALL_LANES, index, ZERO, const(I32, WARP))).result
            differing = b.add(Ballot(ALL_LANES, b.apply("ne", index, first))).result
            together = _sharing_shuffles([op.clone({index: first}) for op in ops], WARP)
            b.add(If(b.apply("eq", differing, 0), Region(ops=together), Region(ops=ops)))


def _sharing_shuffles(ops: list[Accumulate], lanes: int) -> list[Op]:
    size = min(lanes, _MOST_SHARING)
    return [WarpAccumulate(ops[at : at + size], lanes) for at in range(0, len(ops), size)]


def reduce_over_warps(launch: Launch, context: Context) -> None:
    """Lanes that add to one address reduce first. Reductions that stand together share their shuffles."""
    reductions, ordered = atomic_reductions(launch), _ordered_terms(launch.body)
    waiting: dict[tuple[int, object], list[Accumulate]] = defaultdict(list)

    def waits(each: Reduction) -> bool:
        def wait(lanes: int) -> bool:
            if lanes <= each.group:
                waiting[lanes, each.op.type].append(each.op)
            return lanes <= each.group

        proposed = each.group >= _SMALLEST_GROUP and {"lanes": min(each.group, WARP)}
        return each.op.buffer.space is not Space.LOCAL and context.attempt("warp reduction", each.op, proposed, wait)

    def flush() -> list[Op]:
        made = [op for (lanes, _), ops in waiting.items() for op in _sharing_shuffles(ops, lanes)]
        fenced = any(op in ordered for ops in waiting.values() for op in ops)
        waiting.clear()
        return [WarpBarrier(ALL_LANES), *made, WarpBarrier(ALL_LANES)] if fenced else made

    for region in regions_in(launch.body):
        ops, region.ops = region.ops, []
        for op in ops:
            if op in reductions and waits(reductions[op]):
                continue
            buffers = {entry.buffer for entries in waiting.values() for entry in entries}
            if waiting and (cooperates(op) or buffers & touched_by(op)):
                region.ops += flush()
            region.ops.append(op)
        region.ops += flush()


def _ordered_terms(body: Region) -> set[Op]:
    """The terms whose thread may also read or overwrite their array, with no barrier between the two.

    Another lane can add such a term on the thread's behalf only if the warp waits for it.
    """
    ordered: set[Op] = set()

    @functools.cache
    def touched_last(op: Op, direction: int) -> set[Buffer]:
        """What `op` may touch after its last barrier."""
        if not op.regions or not cooperates(op):
            return touched_by(op)
        touched: set[Buffer] = set()
        for region in op.regions:
            for inner in takewhile(
                lambda inner: not isinstance(inner, Barrier | WarpBarrier), region.ops[::-direction]
            ):
                touched |= touched_last(inner, direction)
        return touched

    def sweep(ops: list[Op], touched: set[Buffer], direction: int) -> None:
        for op in ops[::direction]:
            if isinstance(op, Barrier | WarpBarrier):
                touched = set()
            elif not isinstance(op, Apply):
                before, touched = touched, touched | touched_last(op, direction)
                if op.regions and cooperates(op):
                    for region in op.regions:  # an iteration also meets its neighbour
                        sweep(region.ops, touched if isinstance(op, Loop) else before, direction)
                else:
                    ordered.update(one for one in op.walk() if isinstance(one, Accumulate) and one.buffer in touched)

    for direction in 1, -1:
        sweep(body.ops, set(), direction)
    return ordered


def skip_zero_terms(body: Region) -> None:
    """`atomicAdd(p, c ? v : 0)` becomes `if (c) atomicAdd(p, v)`."""
    used = {*used_in(body.ops), *body.yields}
    for b, op in rebuild_inside_out(body):
        if isinstance(op, Atomic) and op.adds and op.result not in used and (chosen := applied(op.value, "select")):
            condition, *terms = chosen
            if len(kept := [term for term in terms if literal(term) != 0]) == 1:
                op.operands[2] = kept[0]
                op = If(condition if kept[0] is terms[0] else b.apply("not", condition), Region(ops=[op]))
        b.add(op)


def lower_accumulations(body: Region, context: Context, spaces: Container[Space] = tuple(Space)) -> None:
    runs = Counter(
        (region, op.buffer) for region in regions_in(body) for op in region.ops if isinstance(op, Accumulate)
    )
    for b, op in rebuild(body):
        if not isinstance(op, Accumulate) or op.buffer.space not in spaces:
            b.add(op)
            continue
        # In a run of plain adds to one array each load waits for the store before it. An atomic waits for nothing.
        may_race = (
            op.buffer.space is Space.GLOBAL
            and getattr(op.buffer, "scale", 1) == 1
            and not context.request.deterministic
        )
        if op.how == "atomic" or (op.how == "add" and may_race and runs[b.region, op.buffer] > _LONGEST_RUN):
            b.add(Atomic("atomicAdd", op.buffer, op.index, [op.value]).like(op))
        else:
            old = b.add(Load(op.buffer, op.index, op.type).like(op)).result if op.how == "add" else None
            b.add(Store(op.buffer, op.index, b.apply("add", old, op.value) if old else op.value).like(op))
        if op.buffer.space is not Space.LOCAL:
            context.note(op.how, op)
