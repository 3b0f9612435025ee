"""Sees through copies that move floats as some other type, such as eight halves as an `int4`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from retrograde.analysis.affine import Polynomials
from retrograde.analysis.fields import mistyped
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value, const, substitute
from retrograde.ir.ops import Access, Apply, Load, Store, Wide, applied
from retrograde.ir.types import I32, I64, Scalar


def split(b: Builder, value: Value, piece: Scalar) -> list[Value]:
    if value.type.size == piece.size:
        return [join(b, [value], piece)]
    count = value.type.size // piece.size
    return [b.apply("part", value, const(I32, position), type=piece) for position in range(count)]


def join(b: Builder, pieces: Sequence[Value], type: Scalar) -> Value:
    if len(pieces) > 1:
        return b.apply("pack", *pieces, type=type)
    return pieces[0] if pieces[0].type is type else b.apply("bitcast", pieces[0], type=type)


def access_floats_as_floats(body: Region) -> bool:
    """Splits each load and store whose bytes are really floats of another type. Says whether it found any."""
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in body.walk():
        for value in (*op.operands, *(value for region in op.regions for value in region.yields)):
            users[value].append(op)
    partners = {Store: types_read(body), Load: _types_written(body)}
    polynomials = Polynomials()
    replaced: dict[Value, Value] = {}
    found = False
    for b, op in rebuild(body):
        piece = None
        if isinstance(op, Load | Store) and op.buffer.record:
            fields = mistyped(op, polynomials)
            piece = fields.pop() if len(fields) == 1 else None
        if isinstance(op, Load | Store) and not piece:
            piece = _true_type(op, users, partners[type(op)][op.buffer])
        if isinstance(op, Access) and piece and piece is not op.type and piece.size <= op.type.size:
            found = True
            _split_access(b, op, piece, replaced)
        else:
            b.add(op)
    substitute(body, replaced)
    return found


def types_read(body: Region) -> dict[Buffer, set[Scalar]]:
    found: dict[Buffer, set[Scalar]] = defaultdict(set)
    for op in body.find(Access):
        found[op.buffer] |= {op.type} if op.reads else set()
    return found


def _types_written(body: Region) -> dict[Buffer, set[Scalar]]:
    """A copy within one buffer says nothing of what that holds."""
    found: dict[Buffer, set[Scalar]] = defaultdict(set)
    for op in body.find(Access):
        copies = isinstance(op, Store) and isinstance(source := op.value.op, Load) and source.buffer is op.buffer
        found[op.buffer] |= {op.type} if op.writes and not copies else set()
    return found


def _true_type(op: Access, users: dict[Value, list[Op]], partners: set[Scalar]) -> Scalar | None:
    """`partners` has the types that the buffer is read as, for a store, and for a load those it is written as."""
    declared = op.buffer.element
    if op.buffer.space is Space.GLOBAL and declared and declared.is_float:
        return declared
    if isinstance(op, Store):
        types = {value.type for value in applied(op.value, "pack", "bitcast") or ()}
        only_moved = isinstance(op.value, Const)  # as where a tile is zeroed through an `int4`
    else:
        only_split = all(isinstance(user, Apply) and user.function in ("part", "bitcast") for user in users[op.result])
        types = {user.result.type for user in users[op.result]} if only_split else set()
        only_moved = all(isinstance(user, Store) and user.index is not op.result for user in users[op.result])
    if not types and only_moved and op.buffer.space in (Space.LOCAL, Space.SHARED) and op.type not in partners:
        types = {type for type in partners if type.is_float}
    piece = types.pop() if len(types) == 1 else None
    return piece if piece and piece.is_float and (piece.size < op.type.size or not op.type.is_float) else None


def _split_access(b: Builder, op: Access, piece: Scalar, replaced: dict[Value, Value]) -> None:
    count = op.type.size // piece.size
    first = b.apply("mul", b.cast(op.index, I64), count) if count > 1 else op.index
    values = split(b, op.value, piece) if isinstance(op, Store) else []
    wide = op.wide or Wide(op.type.size, 0)
    parts: list[Access] = []
    for position in range(count):
        index = b.apply("add", first, position)
        part = b.add(Store(op.buffer, index, values[position]) if values else Load(op.buffer, index, piece))
        part.wide, part.volatile, part.hint = Wide(wide.size, wide.offset + position * piece.size), op.volatile, op.hint
        if isinstance(part, Store) and isinstance(op, Store):
            part.blind = op.blind
        parts.append(part)
    if not values:
        replaced[op.result] = join(b, [part.result for part in parts], op.type)
