"""Parts the taps of a stencil over a shared tile by barriers. Each tap alone has an owner for every element.

That leaves phases.py to make plain adds of what would be shared atomics, which are compare-and-swap loops.

    for (k < 2) atomicAdd(&d_tile[t + k], d * w[k]);   ->   d_tile[t] += d * w[0];  __syncthreads();
                                                            d_tile[t + 1] += d * w[1];
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container

from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import Places, accesses_by_buffer, computed_from
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.memory.phases import phases_of
from retrograde.compiler.memory.rows import run_exactly
from retrograde.compiler.passes.unroll import unroll
from retrograde.compiler.prepare import tidy
from retrograde.ir.core import Buffer, Const, Op, Region, Space
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Accumulate, Barrier, Loop

_MOST_TAPS = 128
_FEWEST_TAPS = 3


def stagger_taps(launch: Launch, unruly: Container[Buffer], context: Context) -> None:
    """The shadows in `unruly` are left alone."""
    if context.oracle.inputs is None or context.request.deterministic or not context.allows("ownership"):
        return
    taps = _Taps(launch, context)
    chosen: dict[Buffer, set[Loop]] = {}
    for tile, ops in accesses_by_buffer(launch.body).items():
        terms = [op for op in ops if isinstance(op, Accumulate) and op.how == "atomic"]
        if tile.space is not Space.SHARED or tile in unruly or not terms or not all(map(taps.has_owners, terms)):
            continue
        count = sum(math.prod(map(_count, taps.loops(op))) for op in terms)
        meet = count <= _MOST_TAPS and not all(
            taps.domain.holds("owned", each) for each in phases_of(launch.body, terms)
        )
        if meet and context.accepts("stagger", tile, count >= _FEWEST_TAPS):
            chosen[tile] = {loop for op in terms for loop in taps.loops(op)}
    if chosen:
        unroll(launch.body, set[Loop]().union(*chosen.values()).__contains__)
        tidy(launch.body)
        _Stagger(launch, chosen, context).part(launch.body)


def _count(loop: Loop) -> int:
    assert isinstance(loop.count, Const)
    return int(loop.count.value)


class _Taps:
    def __init__(self, launch: Launch, context: Context) -> None:
        self.domain, self.places = Domain(launch, context.oracle), Places(launch.body)

    def loops(self, op: Accumulate) -> list[Loop]:
        """Those that move its address by the same steps in all threads."""
        sources = computed_from([op.index])
        return [
            loop
            for loop in self.places.loops(op)
            if isinstance(loop.count, Const) and not loop.exits_early and loop.counter in sources
            if not loop.body.find(Barrier) and self.domain.polynomials.of(op.index).terms.get((loop.counter,))
        ]

    def has_owners(self, op: Accumulate) -> bool:
        return self.domain.is_owned_during(op, [loop.counter for loop in self.loops(op)])


class _Stagger:
    def __init__(self, launch: Launch, tiles: Container[Buffer], context: Context) -> None:
        self.tiles, self.domain, self.bounds = tiles, Domain(launch, context.oracle), Bounds(launch, context)
        self.uniformity = Uniformity(launch.blocks)
        self.phase: dict[Buffer, list[Access]] = defaultdict(list)

    def part(self, region: Region) -> bool:
        """Says whether it added a barrier."""
        ops: list[Op] = []
        parted = False
        for op in region.ops:
            if isinstance(op, Accumulate) and op.buffer in self.tiles:
                if not self.domain.holds("owned", [*self.phase[op.buffer], op]):
                    parted = self.wait(ops, op)
                self.phase[op.buffer].append(op)
            elif isinstance(op, Barrier):
                self.phase.clear()
            ops.append(op)
            if [inner for inner in op.regions if self.part(inner)]:
                parted = self.wait(op.body.ops if isinstance(op, Loop) else ops, op)
                if isinstance(op, Loop):
                    self.align(op)
        region.ops = ops
        return parted

    def wait(self, ops: list[Op], beside: Op) -> bool:
        ops.append(Barrier())
        ops[-1].span = beside.span
        self.phase.clear()
        return True

    def align(self, loop: Loop) -> None:
        """Threads would otherwise have to vote on how often to run it."""
        limit = self.bounds.limit(loop)
        if isinstance(limit, Const) and self.uniformity.of(loop.count) < BLOCK and not loop.exits_early:
            run_exactly(loop, int(limit.value))
