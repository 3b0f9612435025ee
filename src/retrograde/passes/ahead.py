"""Lets a thread have many loads in flight at once: the C++ compiler moves none past the branch within a division."""

from __future__ import annotations

from retrograde.analysis.flow import is_cheap, written_in
from retrograde.ir.core import Buffer, Op, Region, Space, Value, regions_in
from retrograde.ir.ops import Load


def issue_loads_early(body: Region, most: int, read_first: set[Buffer]) -> None:
    """Moves the first `most` loads from memory that never changes to the top of their region.

    No two buffers may overlap. Each element of those in `read_first` is loaded before it is written.
    """
    written = written_in(body.ops) - read_first
    for region in regions_in(body):
        late: set[Value] = set()
        early: list[Op] = []
        rest: list[Op] = []
        loads = 0
        for op in region.ops:
            stable = isinstance(op, Load) and op.buffer.space is Space.GLOBAL and op.buffer not in written
            if (is_cheap(op) or (stable and loads < most)) and late.isdisjoint(op.operands):
                early.append(op)
                loads += stable
                if isinstance(op, Load):  # a named value is printed where it stands
                    op.result.name = op.result.name or f"{op.buffer.name}_value"
            else:
                rest.append(op)
                late.update(op.results)
        region.ops = early + rest if loads > 1 else region.ops
