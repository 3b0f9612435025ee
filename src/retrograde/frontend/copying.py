"""Copies and assigns objects as C++ does: member by member, through any copy constructor of the user's."""

from __future__ import annotations

from retrograde.frontend.cxx_types import Type
from retrograde.frontend.frame import Frame, Place
from retrograde.frontend.layout import refusal
from retrograde.frontend.tree import Node
from retrograde.ir.core import const
from retrograde.ir.types import I32


def _written_copier(record: Type, assigning: bool) -> Node | None:
    question = "CXXMethod_isCopyAssignmentOperator" if assigning else "CXXConstructor_isCopyConstructor"
    written = (m for m in record.methods if not m.ask("CXXMethod_isDefaulted") and not m.ask("CXXMethod_isDeleted"))
    return next((m for m in written if m.ask(question) and not m.type.parameters[0].referent.volatile), None)


def _copies_as_bytes(type: Type, assigning: bool) -> bool:
    record = type.innermost
    if not record.is_record:
        return True
    parts = (*(base for base, _ in record.bases), *record.fields)
    return not _written_copier(record, assigning) and all(_copies_as_bytes(part.type, assigning) for part in parts)


def copy_object(f: Frame, target: Place, source: Place, assigning: bool = False) -> None:
    type = target.type
    if _copies_as_bytes(type, assigning):
        f.b.copy(target.address, source.address, f.layouts.of(type), (type.volatile, source.type.volatile))
    elif type.is_array:
        with f.b.count(const(I32, type.length)) as index:
            copy_object(f, f.element(target, index), f.element(source, index), assigning)
    elif copier := _written_copier(type, assigning):
        if not copier.type.parameters[0].is_reference or copier.type.result.is_aggregate:
            raise refusal(f"'{type}' is assigned through a copy, which is not supported for a member")
        f.invoke_declared(copier, [target.address, source.address])
    else:
        for base, _ in type.bases:
            copy_object(f, f.as_base(target, base.type), f.as_base(source, base.type), assigning)
        for field in type.fields:
            copy_object(f, f.field(target, field), f.field(source, field), assigning)
