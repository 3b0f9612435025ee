"""A tile's element may have one owner between two barriers, and another between the next two. Neither needs an atomic.

atomicAdd(&d_tile[t + 1], a);  __syncthreads();     ->     d_tile[t + 1] += a;  __syncthreads();
atomicAdd(&d_tile[t], b);                                  d_tile[t] += b;
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import accesses_by_buffer, containing
from retrograde.compiler.context import Context
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Op, Region, Space, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Accumulate, Barrier, Load, Loop, Store, Take


def own_between_barriers(launch: Launch, unruly: Container[Buffer], context: Context) -> None:
    """The shadows in `unruly` are left alone."""
    tiles = accesses_by_buffer(launch.body)
    tiles = {tile: ops for tile, ops in tiles.items() if tile.space is Space.SHARED and tile not in unruly}
    domain, plain = Domain(launch, context.oracle), set[Op]()

    def owned(phases: Iterable[Sequence[Access]]) -> bool:
        return all(domain.holds("owned", phase) for phase in phases)

    for tile, ops in tiles.items():
        takes: list[Access] = [op for op in ops if isinstance(op, Take)]
        terms = [op for op in ops if isinstance(op, Accumulate)]
        if not takes and all(op.how != "atomic" for op in terms):
            continue
        if not context.accepts("ownership", tile) or not owned(phases_of(launch.body, takes)):
            continue
        plain.update(takes)
        phases = phases_of(launch.body, terms)
        # Another lane may make an atomic on a thread's behalf, so no plain add may meet one. Bins take all or none.
        for linked in [phases] if context.request.deterministic else _linked(phases):
            if owned(linked):
                for op in (op for op in terms if op.how == "atomic" and any(op in phase for phase in linked)):
                    op.how = "add"

    def lower(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Take) or op not in plain:
            return None
        load = b.add(Load(op.buffer, op.index, op.type).like(op))
        b.add(Store(op.buffer, op.index, const(op.type, 0)).like(op))
        return [load.result]

    rewrite(lower, launch.body)


def _linked(phases: list[list[Access]]) -> list[list[list[Access]]]:
    """Phases that have an access in common go together."""
    groups: list[list[list[Access]]] = []
    for phase in phases:
        met = [group for group in groups if any(not set(phase).isdisjoint(other) for other in group)]
        groups = [group for group in groups if group not in met]
        groups.append([*(other for group in met for other in group), phase])
    return groups


class _Ends(NamedTuple):
    """Of a stretch of code."""

    first: set[Op]  # the accesses that may come before any of its barriers
    last: set[Op]  # and after all
    passable: bool  # without meeting a barrier


def phases_of(body: Region, accesses: Sequence[Access]) -> list[list[Access]]:
    """Any two of the accesses that threads may make with no barrier between them lie in one of these together."""
    wanted, waiting = set[Op](accesses), containing(body, lambda op: isinstance(op, Barrier))
    found: list[set[Op]] = []

    def of_region(region: Region) -> _Ends:
        first, last, passable = set[Op](), set[Op](), True
        for op in region.ops:
            inner = of_op(op)
            if op in waiting:
                found.append(last | inner.first)
            if passable:
                first |= inner.first
            last = last | inner.last if inner.passable else inner.last
            passable &= inner.passable
        return _Ends(first, last, passable)

    def of_op(op: Op) -> _Ends:
        if op not in waiting:
            inside = wanted.intersection(op.walk())
            return _Ends(inside, inside, True)
        arms = [of_region(region) for region in op.regions]
        first, last = set[Op]().union(*(arm.first for arm in arms)), set[Op]().union(*(arm.last for arm in arms))
        if isinstance(op, Loop):  # an iteration meets the next, and there may be none
            found.append(first | last)
            return _Ends(first, last, True)
        if arms and all(not wanted.isdisjoint(region.walk()) for region in op.regions):  # threads may part here
            found.append(wanted.intersection(op.walk()))
        return _Ends(first, last, any(arm.passable for arm in arms))

    found.append(of_region(body).last)
    distinct = dict.fromkeys(map(frozenset, filter(None, found)))
    return [[op for op in accesses if op in each] for each in distinct if not any(each < other for other in distinct)]
