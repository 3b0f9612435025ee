"""Lets three neighbouring lanes add one lane's triple, such as a point's x, y and z.

No vector atomic fits a triple. Done lane by lane, each of its three atomics would visit the same sector again.
"""

from __future__ import annotations

from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import reachable
from retrograde.compiler.analysis.uniformity import Uniformity
from retrograde.compiler.reductions.accumulation import only_added_to
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Region, Space, Value, const, regions_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import ALL_LANES, WARP, Accumulate, Apply, Atomic, Ballot, Load, Shuffle, WarpAccumulate
from retrograde.ir.types import I32

_THREE = 3


class _Triple(WarpAccumulate):
    """Three `Accumulate`s to consecutive elements, in order. Every lane attends, as for its base."""


def find_triples(launch: Launch) -> list[tuple[Region, list[Accumulate]]]:
    """The atomics that come in threes, at addresses that data decide and lanes do not share."""
    found, polynomials = [], Polynomials()
    uniformity, unordered = Uniformity(launch.blocks), only_added_to(launch.body)
    for region in regions_in(launch.body):
        runs: dict[object, list[Accumulate]] = defaultdict(list)
        for op in region.ops:
            if isinstance(op, Accumulate) and op.how == "atomic" and op.buffer in unordered:
                index = polynomials.of(op.index)
                runs[op.buffer, op.type, index - index.constant].append(op)
        for ops in (ops for ops in runs.values() if len(ops) == _THREE and ops[0].buffer.space is Space.GLOBAL):
            ops.sort(key=lambda op: polynomials.of(op.index).constant)
            offsets = [polynomials.of(op.index).constant - polynomials.of(ops[0].index).constant for op in ops]
            if offsets == [0, 1, 2] and uniformity.of(ops[0].index) == 1 and _comes_from_data(ops[0].index):
                found.append((region, ops))
    return found


def _comes_from_data(index: Value) -> bool:
    parts = reachable([index], lambda value: value.op.operands if isinstance(value.op, Apply) else ())
    return any(isinstance(part.op, Load) for part in parts)


def join_triples(launch: Launch) -> list[Accumulate]:
    """Gives the first sum of each."""
    triples = find_triples(launch)
    for region, ops in triples:
        region.ops = [*(op for op in region.ops if op not in ops), _Triple(ops, 1)]
    return [ops[0] for _, ops in triples]


def lower_triples(body: Region, lane: Value) -> None:
    """In each of three rounds, the warp adds the next 32 of its 96 terms."""
    for b, op in rebuild(body):
        if not isinstance(op, _Triple):
            b.add(op)
            continue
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
