"""Copies, moves and assigns objects as C++ does: member by member, through any such method of the user's."""

from __future__ import annotations

from typing import NamedTuple

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import TypeKind
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.frame import Frame, Lvalue
from retrograde.ir.core import const
from retrograde.ir.types import I32


class CopyKind(NamedTuple):
    assigns: bool = False
    moves: bool = False

    @classmethod
    def by(cls, method: Node) -> CopyKind:
        return cls(method.name == "operator=", method.type.parameters[0].kind == TypeKind.RVALUE_REFERENCE)

    def written_method(self, record: Type) -> Node | None:
        """The method that does it, unless that is the compiler's."""
        query = "CXXMethod_is{}AssignmentOperator" if self.assigns else "CXXConstructor_is{}Constructor"
        usable = [method for method in record.methods if not method.ask("CXXMethod_isDeleted")]
        for how in ("Move", "Copy") if self.moves else ("Copy", "Move"):
            for method in usable:
                if method.ask(query.format(how)) and not method.type.parameters[0].referent.volatile:
                    return None if method.ask("CXXMethod_isDefaulted") else method
        return None

    def is_of_bytes(self, type: Type) -> bool:
        record = type.innermost
        return not self.written_method(record) and all(map(self.is_of_bytes, record.parts))


COPY = CopyKind()


def copy_object(f: Frame, target: Lvalue, source: Lvalue, how: CopyKind = COPY) -> None:
    type = target.type
    if how.is_of_bytes(type):
        f.b.copy(target.address, source.address, f.layouts.of(type), (type.volatile, source.type.volatile))
    elif type.is_array:
        with f.b.count(const(I32, type.length)) as index:
            copy_object(f, f.element(target, index), f.element(source, index), how)
    elif method := how.written_method(type):
        if not method.type.parameters[0].is_reference or method.type.result.is_aggregate:
            raise refusal(f"'{type}' is assigned through a copy, which is not supported for a member")
        f.invoke(method, [target.address, source.address])
    else:
        for base, _ in type.bases:
            copy_object(f, f.as_base(target, base.type), f.as_base(source, base.type), how)
        for field in type.fields:
            copy_object(f, f.field(target, field), f.field(source, field), how)
