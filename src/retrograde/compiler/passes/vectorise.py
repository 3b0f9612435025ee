"""Joins accesses that are marked as all the parts of one aligned access, if nothing between them may conflict.

a = x[2 * i]; b = x[2 * i + 1];   ->   a, b = ((float2*)x)[i];
"""

from __future__ import annotations

from collections.abc import Iterator

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import pointed_at, written_by
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Op, Region, Space, Value, regions_in, used_in
from retrograde.ir.ops import Access, Apply, Atomic, Load, Store, Vector
from retrograde.ir.types import F32

_WIDEST = 16


def vectorise(body: Region, *, distinct_buffers: bool) -> None:
    polynomials = Polynomials()
    used = {*used_in(body.ops), *body.yields}
    groups = [group for region in regions_in(body) for group in _groups(region, polynomials, used, distinct_buffers)]
    group_of: dict[Op, list[Access]] = {op: group for group in groups for op in group}
    for b, op in rebuild(body):
        if op not in group_of:
            b.add(op)
        elif op is group_of[op][0 if isinstance(op, Load) else -1]:
            _join(b, op, group_of[op])


def _position(op: Access) -> tuple[int, int]:
    """Which element of its wide access this is, and how many that has."""
    assert op.wide
    size = min(op.wide.size, _WIDEST)
    return op.wide.offset % size // op.type.size, size // op.type.size


def _joinable(op: Op, used: set[Value]) -> bool:
    if not isinstance(op, Access) or op.wide is None or op.volatile or op.buffer.space in (Space.LOCAL, Space.TABLE):
        return False
    if isinstance(op, Atomic):
        return (op.function, op.type) == ("atomicAdd", F32) and op.result not in used
    return isinstance(op, Load | Store)


class _PartsSeen:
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
            if not distance.atoms:
                seen, within = distance.constant in self.members, 0 <= distance.constant < _position(self.first)[1]
                return op.writes and within and not seen if loads else seen
        return op.collective or any(
            other is own
            or (other.space is own.space is Space.GLOBAL and not (distinct or other.restrict or own.restrict))
            for other in (written_by(op) if loads else pointed_at(op))
        )


def _groups(region: Region, polynomials: Polynomials, used: set[Value], distinct: bool) -> Iterator[list[Access]]:
    """The whole groups, each in program order."""
    runs: dict[object, _PartsSeen] = {}
    for op in region.ops:
        if runs and not isinstance(op, Apply):
            for inner in op.walk():
                runs = {key: run for key, run in runs.items() if not run.blocked_by(inner, polynomials, distinct)}
        if isinstance(op, Access) and _joinable(op, used) and _position(op)[1] > 1:
            position, length = _position(op)
            start = polynomials.of(op.index) - position
            key = (type(op), op.buffer, op.type, op.hint, length, start)
            if key not in runs or position in runs[key].members:
                runs[key] = _PartsSeen(op, start)
            runs[key].members[position] = op
            if len(runs[key].members) == length:
                yield list(runs.pop(key).members.values())


def _join(b: Builder, at: Access, group: list[Access]) -> None:
    """Loads join at the first of them and stores at the last, where all that they take is defined."""
    members = sorted(group, key=_position)
    position, first = _position(at)[0], members[0].index
    if isinstance(at, Load):
        vector = Vector("load", at, len(members), [])
        first = b.apply("sub", at.index, position) if position else at.index
        for member in members:
            vector.add_result(member.result)
    else:
        vector = Vector("store" if isinstance(at, Store) else "add", at, len(members), [op.value for op in members])
    vector.operands[1] = first
    b.add(vector)
