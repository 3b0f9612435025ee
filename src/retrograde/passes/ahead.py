"""Rewrites that let a thread have many loads in flight at once."""

from __future__ import annotations

from retrograde.analysis.flow import is_cheap, written_in
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Op, Region, Space, Value, clone_region, regions_in
from retrograde.ir.ops import If, Load, Loop

_MOST_IN_FLIGHT = 48


def issue_loads_early(body: Region) -> None:
    """Moves loads from memory that never changes to the top of their region. No two buffers may overlap."""
    written = written_in(body.ops)
    for region in regions_in(body):
        late: set[Value] = set()
        early: list[Op] = []
        rest: list[Op] = []
        loads = 0
        for op in region.ops:
            stable = isinstance(op, Load) and op.buffer.space is Space.GLOBAL and op.buffer not in written
            if (is_cheap(op) or (stable and loads < _MOST_IN_FLIGHT)) and late.isdisjoint(op.operands):
                early.append(op)
                loads += stable
                if isinstance(op, Load):  # a named value is printed where it stands
                    op.result.name = op.result.name or f"{op.buffer.name}_value"
            else:
                rest.append(op)
                late.update(op.results)
        region.ops = early + rest if loads > 1 else region.ops


def add_interior_path(body: Region) -> None:
    """Gives the threads for which every bounds test passes a copy of the code with no branches."""
    if body.find(Loop):
        return
    late: set[Value] = set()
    tests: list[Op] = []
    conditions: dict[Value, bool] = {}

    def visit(region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            if is_cheap(op) and late.isdisjoint(op.operands):
                tests.append(op)
                continue
            region.ops.append(op)
            late.update(op.results)
            if isinstance(op, If):
                for arm in op.regions:
                    visit(arm)
                busy = [bool(arm.find(Load)) for arm in op.regions]
                if op.condition not in late and busy[0] != busy[1]:
                    conditions.setdefault(op.condition, busy[0])

    visit(body)
    b = Builder(Region(ops=tests))
    if len(conditions) < 2:
        body.ops[:0] = tests
        return
    interior: Value = TRUE
    for condition, truth in conditions.items():
        interior = b.apply("and", interior, condition if truth else b.apply("not", condition))
    interior.name = "interior"
    edge = Region(ops=body.ops)
    b.add(If(interior, clone_region(edge, {}), edge))
    body.ops = b.region.ops
