"""Gives the threads of a gather for which every bounds test passes a copy of the code with no branches."""

from __future__ import annotations

from retrograde.analysis.affine import Polynomial
from retrograde.analysis.flow import is_cheap
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Op, Region, Value, clone_region, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import If, Load, Loop, applied
from retrograde.ir.types import BOOL, I64
from retrograde.schedule.context import Context
from retrograde.schedule.digits import Addresses


def add_interior_path(launch: Launch, context: Context) -> None:
    body = launch.body
    if body.find(Loop):
        return
    tests, conditions = _hoist_tests(body)
    b = Builder(Region(ops=tests))
    if len(conditions) > 1:
        interior = _all_hold(b, conditions, Addresses(launch, context), context)
        edge = Region(ops=body.ops)
        known: dict[Value, Value] = {condition: const(BOOL, truth) for condition, truth in conditions.items()}
        body.ops = [If(interior, clone_region(edge, known), edge)]
    body.ops[:0] = b.region.ops


def _hoist_tests(body: Region) -> tuple[list[Op], dict[Value, bool]]:
    """Takes out the index arithmetic. Gives it, and for each branch that it decides, the side that loads."""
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
    return tests, conditions


def _all_hold(b: Builder, conditions: dict[Value, bool], addresses: Addresses, context: Context) -> Value:
    """All the bounds on one coordinate become one interval, which the host works out."""
    host = context.host
    ends: dict[tuple[Polynomial, bool], Value] = {}  # by the coordinate, and whether it is the lower end
    others: dict[Value, bool] = {}
    for condition, truth in conditions.items():
        stack = [(condition, truth)]
        while stack:
            value, holds = stack.pop()
            if operands := applied(value, "not", "and" if holds else "or"):
                stack += [(operand, holds != bool(applied(value, "not"))) for operand in operands]
            elif (gap := addresses.gap(value, holds)) and _is_plain(gap, addresses):
                moving = gap.where(lambda atoms: any(atom not in addresses.uniform for atom in atoms))
                lower = next(iter(moving.terms.values()), 1) > 0
                key, limit = (
                    (moving if lower else moving * -1, lower),
                    addresses.on_host((gap - moving) * (-1 if lower else 1)),
                )
                ends[key] = host.apply("max" if lower else "min", ends.get(key, limit), limit)
            else:
                others[value] = holds

    interior: Value = TRUE
    for (coordinate, lower), end in ends.items():
        place = coordinate.build(b, I64)
        end.name = end.name or (end.op and f"{'first' if lower else 'last'}_inside") or ""
        interior = b.apply("and", interior, b.apply("le", *((end, place) if lower else (place, end))))
    for value, holds in others.items():
        interior = b.apply("and", interior, value if holds else b.apply("not", value))
    interior.name = "interior"
    return interior


def _is_plain(gap: Polynomial, addresses: Addresses) -> bool:
    """Whether it is about the launch's own coordinates, which are known to fit an int."""
    own = {*addresses.launch.block_index, *addresses.launch.thread_index}
    moving = [(atoms, factor) for atoms, factor in gap if any(atom not in addresses.uniform for atom in atoms)]
    return all(len(atoms) == 1 and atoms[0] in own and abs(factor) <= 256 for atoms, factor in moving)
