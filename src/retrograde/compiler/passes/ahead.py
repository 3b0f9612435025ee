"""Lets a thread have many loads in flight at once: the C++ compiler moves none past the branch within a division.

a = x[i] / s; b = x[j] / s;   ->   u = x[i]; v = x[j]; a = u / s; b = v / s;
"""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.flow import is_cheap, written_in
from retrograde.ir.core import Buffer, Op, Region, Space, Value, regions_in, used_in
from retrograde.ir.ops import If, Load


def issue_loads_early(body: Region, most: int, read_first: set[Buffer]) -> None:
    """Moves the first `most` loads from memory that never changes to the top of their region.

    No two buffers may overlap. Each element of those in `read_first` is loaded before it is written.
    """
    written = written_in(body.ops) - read_first
    for region in regions_in(body):
        early, rest = loads_first(region.ops, written, most)
        loads = [op for op in early if isinstance(op, Load)]
        for op in loads:  # a named value is printed where it stands
            op.result.name = op.result.name or f"{op.buffer.name}_value"
        region.ops = early + rest if sum(not is_cheap(op) for op in early) > 1 else region.ops


def loads_first(ops: Sequence[Op], written: set[Buffer], most: int) -> tuple[list[Op], list[Op]]:
    """The index arithmetic and the loads that need nothing else, and the rest."""
    late: set[Value] = set()
    early: list[Op] = []
    rest: list[Op] = []
    for op in ops:
        inner = [each for arm in op.regions for each in arm.ops] if isinstance(op, If) else [op]
        load = inner[0] if len(inner) == 1 else None
        stable = isinstance(load, Load) and load.buffer.space is Space.GLOBAL and load.buffer not in written
        if (is_cheap(op) or (stable and most > 0)) and late.isdisjoint(used_in([op]) if op.regions else op.operands):
            early.append(op)
            most -= stable
        else:
            rest.append(op)
            late.update(op.results)
    return early, rest
