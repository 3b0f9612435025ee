"""Joins accesses that are parts of one aligned access into a single wide one."""

from __future__ import annotations

from typing import Literal

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import pointed_at, written_by
from retrograde.ir.builder import Builder
from retrograde.ir.core import Op, Region, Space, Value, regions_in, used_in
from retrograde.ir.ops import Access, Apply, Atomic, Load, Store, Vector
from retrograde.ir.types import F32

_WIDEST = 16


def vectorise(body: Region, *, distinct_buffers: bool) -> None:
    polynomials = Polynomials()
    used = {*used_in(body.ops), *body.yields}
    for region in regions_in(body):
        groups = _groups(region, polynomials, used, distinct_buffers)
        ops, region.ops = region.ops, []
        for op in ops:
            group = groups.get(op)
            if group is None:
                region.ops.append(op)
            elif op is group[0 if isinstance(op, Load) else -1]:
                _join(Builder(region, op.span), op, group)


def _position(op: Access) -> tuple[int, int]:
    """Which element of its wide access this is, and how many that has."""
    assert op.wide
    size = min(op.wide.size, _WIDEST)
    return op.wide.offset % size // op.type.size, size // op.type.size


def _joinable(op: Op, used: set[Value]) -> bool:
    if not isinstance(op, Access) or op.wide is None or op.volatile or op.buffer.space in (Space.LOCAL, Space.TABLE):
        return False
    if isinstance(op, Atomic):
        return (
            op.function == "atomicAdd" and op.type is F32 and op.buffer.space is Space.GLOBAL and op.result not in used
        )
    return isinstance(op, Load | Store)


class _Run:
    """The parts of one wide access that have been seen so far, by position."""

    def __init__(self, first: Access, start: Polynomial) -> None:
        self.first, self.start = first, start
        self.members: dict[int, Access] = {}

    def blocked_by(self, op: Op, polynomials: Polynomials, distinct: bool) -> bool:
        """Whether `op` keeps later loads from moving up to the first, or earlier writes down to the last."""
        own, loads = self.first.buffer, isinstance(self.first, Load)
        if isinstance(op, Access) and op.buffer is own and op.type is self.first.type:
            distance = polynomials.of(op.index) - self.start
            if isinstance(op, Atomic) and isinstance(self.first, Atomic) and op.adds:
                return False
            if not distance.atoms and loads:
                return (
                    op.writes
                    and distance.constant in range(_position(self.first)[1])
                    and distance.constant not in self.members
                )
            if not distance.atoms:
                return distance.constant in self.members
        return op.collective or any(
            other is own
            or (other.space is own.space is Space.GLOBAL and not (distinct or other.restrict or own.restrict))
            for other in (written_by(op) if loads else pointed_at(op))
        )


def _groups(region: Region, polynomials: Polynomials, used: set[Value], distinct: bool) -> dict[Op, list[Access]]:
    """The whole groups, in program order, under each of their members."""
    whole: dict[Op, list[Access]] = {}
    runs: dict[object, _Run] = {}
    for op in region.ops:
        for inner in op.walk() if runs and not isinstance(op, Apply) else ():
            runs = {key: run for key, run in runs.items() if not run.blocked_by(inner, polynomials, distinct)}
        if isinstance(op, Access) and _joinable(op, used) and _position(op)[1] > 1:
            position, length = _position(op)
            start = polynomials.of(op.index) - position
            key = (type(op), op.buffer, op.type, length, start)
            if key not in runs or position in runs[key].members:
                runs[key] = _Run(op, start)
            runs[key].members[position] = op
            if len(runs[key].members) == length:
                group = list(runs.pop(key).members.values())
                whole |= dict.fromkeys(group, group)
    return whole


def _join(b: Builder, at: Access, group: list[Access]) -> None:
    """Loads join at the first of them and stores at the last, where all that they take is defined."""
    members = sorted(group, key=_position)
    how: Literal["load", "store", "add"] = (
        "load" if isinstance(at, Load) else "store" if isinstance(at, Store) else "add"
    )
    vector = Vector(how, at, len(members), [] if how == "load" else [member.value for member in members])
    position = _position(at)[0]
    if position:
        vector.operands[1] = members[0].index if how != "load" else b.apply("sub", at.index, position)
    for member in members if how == "load" else ():
        vector.add_result(member.result)
    b.add(vector)
