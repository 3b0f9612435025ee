"""Lowers reductions across lanes, and across a block, to shuffles. Every lane must be present.

s = warp_sum<4>(v);     ->     v += __shfl_xor_sync(~0, v, 2);  s = v + __shfl_xor_sync(~0, v, 1);
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.reductions.triples import Triple, lower_triple
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, TRUE, Buffer, Op, Space, Value, const, regions_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import ALL_LANES, WARP, Alloc, Atomic, Ballot, BlockSums, If, Shuffle, WarpAccumulate, WarpSum
from retrograde.ir.types import I32, I64, U32


def _exchange(b: Builder, value: Value, distance: int) -> Value:
    return b.add(Shuffle("xor", ALL_LANES, value, const(I32, distance), const(I32, WARP))).result


def butterfly(b: Builder, value: Value, width: int, period: int = 1) -> Value:
    """The sum over each group of `width` lanes, of those that are a multiple of `period` apart."""
    while width > period:
        width //= 2
        value = b.apply("add", value, _exchange(b, value, width))
    return value


def lower_warp_reductions(launch: Launch) -> None:
    start = Builder()
    lane = launch.lane(start)

    def lower(b: Builder, op: Op) -> list[Value] | None:
        if isinstance(op, Triple):
            lower_triple(b, op, lane)
            return []
        return [butterfly(b, op.operands[1], op.width)] if isinstance(op, WarpSum) else None

    for region in regions_in(launch.body):
        region.ops = [op for _, run in groupby(region.ops, _is_plain) for op in _shuffles_first(list(run), lane)]
    rewrite(lower, launch.body)
    launch.body.ops[:0] = start.region.ops


def _is_plain(op: Op) -> bool:
    return type(op) is WarpAccumulate


def _shuffles_first(run: list[Op], lane: Value) -> list[Op]:
    """The branch round an atomic would end the block of code in which the C++ compiler can interleave the rest."""
    if not _is_plain(run[0]):
        return run
    b = Builder()
    for op in run:
        assert isinstance(op, WarpAccumulate)
        b.span = op.span
        _accumulate(b, op, lane)
    return sorted(b.region.ops, key=lambda op: isinstance(op, If))


def _accumulate(b: Builder, op: WarpAccumulate, lane: Value) -> None:
    """Each exchange halves the sums that a lane holds, so that n sums take about n shuffles, not 5 n."""
    live, width = op.operands[1], op.width
    buffers, indices = op.operands[2::3], op.operands[3::3]
    same = len(set(op.operands[4::3])) == 1  # then one sum serves all
    values = [b.apply("select", live, value, 0) for value in op.operands[4 : 5 if same else None : 3]]
    values += [const(values[0].type, 0)] * ((1 << (len(values) - 1).bit_length()) - len(values))
    distance = width
    while len(values) > 1:
        distance //= 2
        upper = b.apply("ne", b.apply("and", lane, distance), 0)
        pairs = zip(values[: len(values) // 2], values[len(values) // 2 :], strict=True)
        values = [
            b.apply("add", b.apply("select", upper, y, x), _exchange(b, b.apply("select", upper, x, y), distance))
            for x, y in pairs
        ]
    total = butterfly(b, values[0], distance)

    anyone: Value = TRUE
    if live is not TRUE:
        present = b.add(Ballot(ALL_LANES, live)).result
        if width < WARP:
            group = b.apply("shl", const(U32, (1 << width) - 1), b.apply("and", lane, -width))
            present = b.apply("and", present, group)
        anyone = TRUE if op.occupied and width == WARP else b.apply("ne", present, 0)
        leader = b.apply("sub", b.apply("__ffs", b.cast(present, I32), type=I32), 1, name="leader")
        known: dict[Value, Value] = {}
        indices = [
            _from_leader(b, i, leader, known) if partial else i for i, partial in zip(indices, op.partial, strict=True)
        ]
    place = b.apply("and", lane, width - 1)
    for buffer in dict.fromkeys(buffers):  # the lanes that hold one array's sums share an instruction
        writes: Value = FALSE
        own = [position for position, each in enumerate(buffers) if each is buffer]
        index = indices[own[0]]
        for position in own:
            holds = b.apply("eq", place, position if same else position * distance)
            type = index.type if index.type is indices[position].type else I64
            index = b.apply("select", holds, b.cast(indices[position], type), b.cast(index, type))
            writes = b.apply("or", writes, holds)
        with b.when(b.apply("and", anyone, writes)):
            b.add(Atomic("atomicAdd", buffer, index, [total]))


def _from_leader(b: Builder, value: Value, leader: Value, known: dict[Value, Value]) -> Value:
    if value not in known:
        known[value] = b.add(Shuffle("index", ALL_LANES, value, leader, const(I32, WARP))).result
    return known[value]


def sum_over_block(b: Builder, values: Sequence[Value], rank: Value, threads: Value) -> tuple[list[Value], list[Op]]:
    """The block's sum of each value, which only thread 0 gets, and the shared memory that this needs."""
    totals, shared = dict[Value, Value](), list[Op]()
    for type in dict.fromkeys(value.type for value in values):
        alike = [value for value in dict.fromkeys(values) if value.type is type]
        partial = Buffer("warp_sums", Space.SHARED, type, len(alike) * WARP * type.size)
        totals.update(zip(alike, b.add(BlockSums(alike, partial, rank, threads)).results, strict=True))
        shared.append(Alloc(partial))
    return [totals[value] for value in values], shared
