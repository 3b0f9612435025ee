"""Joins accesses that are parts of one aligned access into a single wide one."""

from __future__ import annotations

from typing import Literal

from retrograde.analysis.affine import Polynomials
from retrograde.analysis.flow import pointed_at, written_by
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Op, Region, Space, Value, regions_in, used_in
from retrograde.ir.ops import Access, Atomic, Load, Store, Vector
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


def _groups(region: Region, polynomials: Polynomials, used: set[Value], distinct: bool) -> dict[Op, list[Access]]:
    """The whole groups, in program order, under each of their members."""
    whole: dict[Op, list[Access]] = {}
    unfinished: dict[object, dict[int, Access]] = {}

    def overlap(a: Buffer, b: Buffer) -> bool:
        return a is b or (a.space is b.space is Space.GLOBAL and not (distinct or a.restrict or b.restrict))

    for op in region.ops:
        key: object = None
        if _joinable(op, used) and isinstance(op, Access):
            position, length = _position(op)
            key = (type(op), op.buffer, op.type, length, polynomials.of(op.index) - position)
        for inner in op.walk() if unfinished else ():
            for other, members in list(unfinished.items()):
                first = next(iter(members.values()))
                touched = written_by(inner) if isinstance(first, Load) else pointed_at(inner)
                if other != key and (inner.collective or any(overlap(first.buffer, buffer) for buffer in touched)):
                    del unfinished[other]
        if key and isinstance(op, Access) and length > 1:
            members = unfinished.setdefault(key, {})
            if position in members:
                members.clear()
            members[position] = op
            if len(members) == length:
                group = list(unfinished.pop(key).values())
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
