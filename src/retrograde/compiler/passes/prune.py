"""Removes whatever no kept result depends on. Each access must name its buffer. Barriers and fences always stay.

local[0] = sinf(a); b = a * a; y[i] = b;   ->   b = a * a; y[i] = b;
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress

from retrograde.compiler.analysis.flow import controls, merges, reachable, read_by, written_by
from retrograde.ir.core import AdjointOf, Buffer, Op, Region, Space
from retrograde.ir.ops import (
    Alloc,
    Apply,
    Barrier,
    Custom,
    Fence,
    If,
    Load,
    Loop,
    Opaque,
    Require,
    WarpAccumulate,
    WarpBarrier,
)

_ALWAYS_KEPT = (Barrier, WarpBarrier, Fence, WarpAccumulate, Require)
_SEEN_EFFECTS = ("report", "memory")


def prune(
    body: Region, kept: Callable[[Buffer], bool] = lambda b: b.space is Space.GLOBAL, reports: bool = True
) -> None:
    """Writes matter if their buffer is `kept` or read; `printf`, traps and loads that may be a wait if `reports`."""
    graph = _Graph(kept, reports)
    graph.link(body, None)
    _sweep(body, reachable([*body.yields, *graph.roots], graph.needs.__getitem__))


class _Graph:
    """What each operation, value, and buffer's contents, written `(buffer,)`, needs.

    Most operations are an `Apply`, so for speed its result stands for it.
    """

    def __init__(self, kept: Callable[[Buffer], bool], reports: bool) -> None:
        self.kept, self.reports = kept, reports
        self.needs: dict[object, Sequence[object]] = defaultdict(tuple)
        self.writers: dict[Buffer, list[Op]] = {}
        self.roots: list[object] = []

    def link(self, region: Region, outer: Op | None) -> None:
        needs = self.needs
        for op in region.ops:
            if type(op) is Apply:
                needs[op.results[0]] = op.operands
                continue
            for result in op.results:
                needs[result] = [op]
            needs[op] = [outer, *controls(op), *(self.structure(op) if op.regions else self.effects(op))]

    def effects(self, op: Op) -> list[object]:
        needed: list[object] = [(buffer,) for buffer in read_by(op)]
        for operand in op.operands:
            if isinstance(operand, AdjointOf):  # its adjoint flows through the stores to the primal
                needed += [operand.primal, (operand.primal,)]
        for buffer in written_by(op):
            self.needs[buffer,] = writers = self.writers.setdefault(buffer, [])
            writers.append(op)
            if not isinstance(buffer, AdjointOf) and self.kept(buffer):
                self.roots.append(op)
        is_seen = (isinstance(op, Opaque) and op.effect in _SEEN_EFFECTS) or (isinstance(op, Load) and op.is_fresh)
        if isinstance(op, _ALWAYS_KEPT) or (self.reports and is_seen):
            self.roots.append(op)
        return needed

    def structure(self, op: Op) -> list[object]:
        for region in op.regions:
            self.link(region, op)
            for param in region.params:
                self.needs[param] = [op]
        for value, sources in merges(op):
            self.needs[value] = [op, *sources]
        if isinstance(op, Loop):
            for row in op.carried():
                self.needs[row.result] = [row.param]
        if not isinstance(op, Custom):
            return []
        forward, backward = op.regions
        private = {inner.buffer for inner in backward.find(Alloc)}
        writers = [inner for inner in backward.walk() if set(written_by(inner)) - private]
        return [*forward.yields, *backward.yields, *writers, *filter(written_by, forward.walk())]


def _sweep(region: Region, live: set[object]) -> None:
    region.ops = [op for op in region.ops if (op.results[0] if type(op) is Apply else op) in live]
    for op in region.ops:
        if op.regions:
            _drop_results(op, live)
            for inner in op.regions:
                _sweep(inner, live)


def _drop_results(op: Op, live: set[object]) -> None:
    if isinstance(op, If) and not live.issuperset(op.results):
        kept = [result in live for result in op.results]
        for arm in op.regions:
            arm.yields = list(compress(arm.yields, kept))
        op.results = list(compress(op.results, kept))
    elif isinstance(op, Loop):
        op.keep([row for row in op.carried() if row.param in live])
