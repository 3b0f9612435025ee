"""Removes whatever no kept result depends on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from retrograde.analysis.flow import controls, merges, reachable, read_by, written_by
from retrograde.ir.core import AdjointOf, Buffer, Op, Region, Space, Value, regions_in
from retrograde.ir.ops import (
    Alloc,
    Barrier,
    Custom,
    Fence,
    If,
    Loop,
    Opaque,
    Require,
    WarpAccumulate,
    WarpBarrier,
)


def _seen_by_caller(buffer: Buffer) -> bool:
    return buffer.space is Space.GLOBAL


def prune(body: Region, kept: Callable[[Buffer], bool] = _seen_by_caller, reports: bool = True) -> None:
    """Writes matter if their buffer is `kept` or read; `printf` and traps if `reports`."""
    needs: dict[object, list[object]] = defaultdict(list)  # of operations, values, and contents as (buffer,)
    roots: list[object] = list(body.yields)
    for op in body.walk():
        _link(op, needs)
        written = written_by(op)
        for buffer in written:
            needs[buffer,].append(op)
        seen = any(kept(buffer) for buffer in written if not isinstance(buffer, AdjointOf))
        reported = reports and isinstance(op, Opaque) and op.effect in ("report", "memory")
        if seen or reported or isinstance(op, Barrier | WarpBarrier | Fence | WarpAccumulate | Require):
            roots.append(op)
    live = reachable(roots, needs.__getitem__)
    for region in regions_in(body):
        region.ops = [op for op in region.ops if op in live]
        for op in region.ops:
            _drop_results(op, live)


def _link(op: Op, needs: dict[object, list[object]]) -> None:
    needs[op] += controls(op)
    needs[op] += [(buffer,) for buffer in read_by(op)]
    for operand in op.operands:
        if isinstance(operand, AdjointOf):  # its adjoint flows through the stores to the primal
            needs[op] += [operand.primal, (operand.primal,)]
    for region in op.regions:
        for inner in (*region.ops, *region.params):
            needs[inner].append(op)
    for result in op.results:
        needs[result].append(op)
    for value, sources in merges(op):
        needs[value] += sources
    if isinstance(op, Loop):
        for row in op.carried():
            needs[row.result].append(row.param)
    elif isinstance(op, Custom):
        forward, backward = op.regions
        private = {inner.buffer for inner in backward.find(Alloc)}
        needs[op] += [*forward.yields, *backward.yields]
        needs[op] += [inner for inner in backward.walk() if set(written_by(inner)) - private]
        needs[op] += [inner for inner in forward.walk() if written_by(inner)]


def _drop_results(op: Op, live: set[object]) -> None:
    def only_live(values: Iterable[Value]) -> list[Value]:
        return [value for value, result in zip(values, op.results, strict=True) if result in live]

    if isinstance(op, If):
        for arm in op.regions:
            arm.yields = only_live(arm.yields)
        op.results = only_live(op.results)
    elif isinstance(op, Loop):
        op.keep([row for row in op.carried() if row.param in live])
