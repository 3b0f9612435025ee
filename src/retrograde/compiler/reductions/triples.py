"""Lets three neighbouring lanes add one lane's triple, such as a point's x, y and z.

No vector atomic fits a triple. Done lane by lane, each of its three atomics would visit the same sector again.

    lane 0: d_p[a], d_p[a + 1], d_p[a + 2]     ->     lane 0: d_p[a];  lane 1: d_p[a + 1];  lane 2: d_p[a + 2]
"""

from __future__ import annotations

from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.context import Context
from retrograde.compiler.reductions.reduction import Reduction, atomic_reductions
from retrograde.ir.builder import Builder
from retrograde.ir.core import Region, Space, Value, const, regions_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import ALL_LANES, WARP, Accumulate, Atomic, Ballot, Load, Shuffle, WarpAccumulate
from retrograde.ir.types import I32

_THREE = 3


class Triple(WarpAccumulate):
    """Three `Accumulate`s to consecutive elements, in order. Every lane attends, as for its base."""


def find_triples(launch: Launch) -> list[tuple[Region, list[Accumulate]]]:
    """The atomics that come in threes, at addresses that data decide and lanes do not share."""
    found, polynomials, reductions = [], Polynomials(), atomic_reductions(launch)
    for region in regions_in(launch.body):
        runs: dict[object, list[Accumulate]] = defaultdict(list)
        for each in filter(None, map(reductions.get, region.ops)):
            if _is_scattered(each):
                index = polynomials.of(each.op.index)
                runs[each.op.buffer, each.op.type, index - index.constant].append(each.op)
        for ops in runs.values():
            ops.sort(key=lambda op: polynomials.of(op.index).constant)
            if [polynomials.of(op.index).constant - polynomials.of(ops[0].index).constant for op in ops] == [0, 1, 2]:
                found.append((region, ops))
    return found


def _is_scattered(each: Reduction) -> bool:
    alone = each.commutes and each.op.buffer.space is Space.GLOBAL and each.group == 1
    return alone and any(isinstance(source.op, Load) for source in each.sources)


def join_triples(launch: Launch, wanted: bool, context: Context) -> None:
    for region, ops in find_triples(launch):
        if context.accepts("triples", ops[0], wanted):
            region.ops = [*(op for op in region.ops if op not in ops), Triple(ops, 1)]


def lower_triple(b: Builder, op: WarpAccumulate, lane: Value) -> None:
    """In each of three rounds, the warp adds the next 32 of its 96 terms."""
    live, buffer, first = op.operands[1:4]
    present = b.add(Ballot(ALL_LANES, live)).result
    for start in range(0, _THREE * WARP, WARP):
        term = b.apply("add", lane, start)
        source, part = b.apply("div", term, _THREE, name="source"), b.apply("rem", term, _THREE, name="part")
        x, y, z = (_from_lane(b, value, source) for value in op.operands[4::3])
        value = b.apply("select", b.apply("eq", part, 0), x, b.apply("select", b.apply("eq", part, 1), y, z))
        index = b.apply("add", _from_lane(b, first, source), b.cast(part, first.type))
        with b.when(b.apply("ne", b.apply("and", b.apply("shr", present, source), 1), 0)):
            b.add(Atomic("atomicAdd", buffer, index, [value]))


def _from_lane(b: Builder, value: Value, source: Value) -> Value:
    return b.add(Shuffle("index", ALL_LANES, value, source, const(I32, WARP))).result
