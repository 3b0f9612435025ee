"""How each sum is made: in a register through a loop, by a warp together, by a plain add, or atomically."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from itertools import takewhile

from retrograde.compiler.analysis.activity import Contents
from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import cooperates, reachable
from retrograde.compiler.analysis.uniformity import Uniformity
from retrograde.compiler.autodiff.adjoints import ShadowBuffer
from retrograde.compiler.context import Context
from retrograde.compiler.memory.facts import ArrayFacts
from retrograde.ir.builder import ZERO, Builder, rebuild, rebuild_inside_out
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value, const, defined_in, regions_in
from retrograde.ir.launch import threads_of
from retrograde.ir.ops import (
    ALL_LANES,
    WARP,
    Access,
    Accumulate,
    Apply,
    Atomic,
    Ballot,
    Barrier,
    If,
    Load,
    Loop,
    Parallel,
    Shuffle,
    Store,
    Take,
    WarpAccumulate,
    WarpBarrier,
    applied,
)
from retrograde.ir.types import I32

_SMALLEST_GROUP = 4  # fewer lanes than this gain nothing by summing first
_LONGEST_RUN = 4
_MOST_SHARING = 16  # sums that share their shuffles
_MOST_REGISTERS = 64  # sums held through one loop


def apply_ownership(body: Region, facts: Mapping[Contents, ArrayFacts], seeds: set[Buffer]) -> None:
    """Marks each `Accumulate` with what suffices, and lowers each `Take` that needs no atomic.

    The shadows in `seeds` are only read.
    """
    for b, op in rebuild(body):
        if not isinstance(op, Accumulate | Take) or not isinstance(shadow := op.buffer, ShadowBuffer):
            b.add(op)
            continue
        known = facts.get((shadow.primal, shadow.stored_as), ArrayFacts())
        if isinstance(op, Accumulate):
            b.add(op).how = (
                "store" if known.loaded_once and not op.straggles else "add" if known.loads_owned else "atomic"
            )
        elif shadow in seeds or known.stores_owned:
            load = b.add(Load(shadow, op.index, op.type).like(op))
            load.results = []
            load.add_result(op.result)
            if shadow not in seeds:
                b.add(Store(shadow, op.index, const(op.type, 0)).like(op))
        else:
            b.add(op)


def _touches(op: Op) -> set[Buffer]:
    """The buffers that `op` does anything to but add."""
    accesses = Region(ops=[op]).find(Access)
    return {inner.buffer for inner in accesses if not isinstance(inner, Accumulate) or inner.how == "store"}


def only_added_to(body: Region) -> set[Buffer]:
    """The buffers whose sums may be made at any time."""
    return {op.buffer for op in body.find(Accumulate)} - _touches(Op(regions=[body]))


def keep_in_registers(body: Region, context: Context) -> None:
    """Sums whose address is the same on every pass of a loop are added once, after it."""
    unordered = only_added_to(body)
    for b, op in rebuild_inside_out(body):
        if not isinstance(op, Loop):
            b.add(op)
            continue
        varying, touched, ordered = defined_in([op]), _touches(op), cooperates(op)
        movable = [
            inner
            for inner in op.body.find(Accumulate)
            if inner.index not in varying and inner.buffer not in varying and inner.buffer.space is not Space.LOCAL
            if inner.buffer in unordered or not (ordered or inner.buffer in touched)
        ]
        sums = _into_cells(b, op.body, movable)
        b.add(op)
        for first, cell in sums:
            context.note(first.buffer.name, first.span, "summed in a register through a loop")
            total = b.load(cell, first.type)
            # A loop that never got there may have an address that is not valid.
            with b.when(b.apply("ne", total, 0)):
                b.add(first.clone({first.value: total}))


def _into_cells(b: Builder, body: Region, movable: list[Accumulate]) -> list[tuple[Accumulate, Buffer]]:
    sums: dict[tuple[Buffer, Value], tuple[Accumulate, Buffer]] = {}
    cells: dict[Op, Buffer] = {}
    for op in movable:
        key = (op.buffer, op.index)
        if key not in sums and len(sums) < _MOST_REGISTERS:
            sums[key] = (op, b.cell(f"{op.buffer.name}_sum", const(op.type, 0)))
        if key in sums:
            cells[op] = sums[key][1]
            sums[key][0].how = "atomic" if op.how == "atomic" else sums[key][0].how
    for region in regions_in(body) if cells else ():
        ops, region.ops = region.ops, []
        for inner in ops:
            inside = Builder(region, inner.span)
            if isinstance(inner, Accumulate) and inner in cells:
                inside.store(cells[inner], inside.apply("add", inside.load(cells[inner], inner.type), inner.value))
            else:
                inside.add(inner)
    return list(sums.values())


def shares_addresses(blocks: Parallel) -> bool:
    uniformity, sums = Uniformity(blocks), threads_of(blocks).body.find(Accumulate)
    sums = [op for op in sums if op.how == "atomic"]
    return any(uniformity.of(op.index) >= _SMALLEST_GROUP or _moves_slowly(op, blocks, uniformity) for op in sums)


def _moves_slowly(op: Accumulate, blocks: Parallel, uniformity: Uniformity) -> bool:
    """Whether lanes differ in its address only through a quotient, as in `i / size`. Most warps then agree on it."""

    def sources(value: Value) -> list[Value]:
        if uniformity.of(value) >= WARP or is_quotient(value):
            return []
        return (
            value.op.operands
            if isinstance(value.op, Apply)
            else value.op.operands[1:]
            if isinstance(value.op, Load)
            else []
        )

    def is_quotient(value: Value) -> bool:
        operands = applied(value, "div")
        if not operands or uniformity.of(operands[1]) < WARP:
            return False
        large = not isinstance(operands[1], Const) or operands[1].value >= WARP
        return large and Polynomials().of(operands[0]).terms.get((threads_of(blocks).body.params[0],)) == 1

    ends = [value for value in reachable([op.index], sources) if not sources(value) and uniformity.of(value) < WARP]
    return op.buffer.space is Space.GLOBAL and bool(ends) and all(map(is_quotient, ends))


def sum_where_lanes_agree(blocks: Parallel, context: Context) -> None:
    """Where lanes are only likely to share an address, they look."""
    uniformity, body = Uniformity(blocks), threads_of(blocks).body
    unordered = only_added_to(body)
    for region in regions_in(body):
        groups: dict[object, list[Accumulate]] = {}
        for op in region.ops:
            racing = isinstance(op, Accumulate) and op.how == "atomic" and op.buffer in unordered
            if isinstance(op, Accumulate) and racing and _moves_slowly(op, blocks, uniformity):
                groups.setdefault((op.index, op.type), []).append(op)
        for sums in groups.values():
            b, index = Builder(region, sums[0].span), sums[0].index
            region.ops = [op for op in region.ops if op not in sums]
            first = b.add(Shuffle("index", ALL_LANES, index, ZERO, const(I32, WARP))).result
            differing = b.add(Ballot(ALL_LANES, b.apply("ne", index, first))).result
            shared = [op.clone({index: first}) for op in sums]
            together = [
                WarpAccumulate(shared[at : at + _MOST_SHARING], WARP) for at in range(0, len(sums), _MOST_SHARING)
            ]
            b.add(If(b.apply("eq", differing, 0), Region(ops=together), Region(ops=sums)))
            for op in sums:
                context.note(op.buffer.name, op.span, "a warp whose lanes find that they share an address sums first")


def sum_over_warps(blocks: Parallel, context: Context) -> None:
    """Lanes that add to one address sum first. Sums that stand together share their shuffles."""
    uniformity, body = Uniformity(blocks), threads_of(blocks).body
    ordered = _ordered_sums(body)
    for region in regions_in(body):
        ops, region.ops = region.ops, []
        waiting: dict[tuple[int, object], list[Accumulate]] = {}
        for op in [*ops, None]:
            width = min(uniformity.of(op.index), WARP) if isinstance(op, Accumulate) and op.how == "atomic" else 1
            if isinstance(op, Accumulate) and width >= _SMALLEST_GROUP and op.buffer.space is not Space.LOCAL:
                waiting.setdefault((width, op.type), []).append(op)
                context.note(op.buffer.name, op.span, f"{width} lanes share an address: shuffles, then one atomic")
                continue
            buffers = {entry.buffer for entries in waiting.values() for entry in entries}
            if waiting and (op is None or cooperates(op) or not buffers.isdisjoint(_touches(op))):
                fenced = any(entry in ordered for entries in waiting.values() for entry in entries)
                region.ops += [WarpBarrier(ALL_LANES)] if fenced else []
                for (width, _), entries in waiting.items():
                    size = min(width, _MOST_SHARING)
                    region.ops += [
                        WarpAccumulate(entries[at : at + size], width) for at in range(0, len(entries), size)
                    ]
                region.ops += [WarpBarrier(ALL_LANES)] if fenced else []
                waiting = {}
            region.ops += [op] if op else []


def _ordered_sums(body: Region) -> set[Op]:
    """The sums whose thread may also read or overwrite their array, with no barrier between the two.

    Another lane can make such a sum on the thread's behalf only if the warp waits for it.
    """
    ordered: set[Op] = set()

    @functools.cache
    def touched_last(op: Op, direction: int) -> set[Buffer]:
        """What `op` may touch after its last barrier."""
        if not op.regions or not cooperates(op):
            return _touches(op)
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


def lower_accumulations(body: Region, context: Context) -> None:
    # In a run of plain adds to one array each load waits for the store before it. An atomic waits for nothing.
    runs = Counter(
        (region, op.buffer) for region in regions_in(body) for op in region.ops if isinstance(op, Accumulate)
    )
    queued = {
        op
        for region in regions_in(body)
        for op in region.ops
        if isinstance(op, Accumulate) and op.how == "add" and op.buffer.space is Space.GLOBAL
        if runs[region, op.buffer] > _LONGEST_RUN
        and getattr(op.buffer, "scale", 1) == 1
        and not context.request.deterministic
    }
    for b, op in rebuild(body):
        if not isinstance(op, Accumulate):
            b.add(op)
        elif op.how == "atomic" or op in queued:
            b.add(Atomic("atomicAdd", op.buffer, op.index, [op.value]).like(op))
        else:
            old = b.add(Load(op.buffer, op.index, op.type).like(op)).result if op.how == "add" else None
            b.add(Store(op.buffer, op.index, b.apply("add", old, op.value) if old else op.value).like(op))
        if isinstance(op, Accumulate) and op.buffer.space is not Space.LOCAL:
            context.note(op.buffer.name, op.span, _EXPLANATIONS[op.how])


_EXPLANATIONS = {
    "store": "one thread owns each element and has one term for it: a plain store",
    "add": "one thread owns each element: a plain add",
    "atomic": "atomic: no one thread is proved to own each element",
}
