"""Where the scalars of a C++ object lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from retrograde.errors import SourceError
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import Kind, TypeKind
from retrograde.frontend.clang.soundness import Soundness
from retrograde.frontend.clang.tree import Node
from retrograde.ir.types import (
    POINTER,
    U8,
    ArrayType,
    CType,
    Field,
    PointerType,
    Scalar,
    StructType,
    scalars_in,
    size_of,
)

_KINDS = ("vector", "complex", "accessor")


def refusal(cause: str, advice: str = "") -> SourceError:
    """An error that takes the place of whatever is being lowered."""
    return SourceError(None, cause, advice)


def scalar_of(type: Type) -> Scalar:
    if type.scalar is None:
        raise refusal(f"values of type '{type}' are not supported")
    return type.scalar


def stride_of(pointer: Type) -> int:
    if pointer.pointee.is_void:
        return 1
    if pointer.pointee.size < 0:
        raise refusal(f"the size of '{pointer.pointee}' is not known when compiling")
    return pointer.pointee.size


def is_union(type: Type) -> bool:
    return type.is_record and type.declaration.kind == Kind.UNION


def is_anonymous(field: Node) -> bool:
    """Whether a field is a nameless struct or union, whose members count as the enclosing class's."""
    return field.type.is_record and bool(field.type.declaration.ask("Cursor_isAnonymousRecordDecl"))


def offset_within(outer: Type, inner: Type) -> int | None:
    """The offset of `inner` as `outer` itself, as a base of it, or as an anonymous member."""
    if outer.plain is inner.plain:
        return 0
    if not (outer.is_record and inner.is_record) or outer.size < 0:
        return None
    parts = [(base.type, offset) for base, offset in outer.bases]
    parts += [(field.type, field.field_offset) for field in outer.fields if is_anonymous(field)]
    for part, offset in parts:
        within = offset_within(part, inner)
        if within is not None:
            return offset + within
    return None


def own_destructor(type: Type) -> Node | None:
    """That of a class itself, unless it does nothing."""
    for method in type.methods:
        if method.kind == Kind.DESTRUCTOR and not method.ask("CXXMethod_isDefaulted"):
            written = method.definition or (method.template and method.template.definition)
            body = written and written.child(Kind.BLOCK)
            if not body or body.children:
                return method
    return None


def destructors_of(type: Type) -> list[Node]:
    """Those that do something, of an object and of its parts."""
    type = type.innermost
    if type.size < 0:
        return []
    return [*filter(None, [own_destructor(type)]), *(found for part in type.parts for found in destructors_of(part))]


def count_leaves(ctype: CType, weight: Callable[[CType], int] = lambda leaf: 1) -> int:
    if isinstance(ctype, ArrayType):
        return ctype.length * count_leaves(ctype.element, weight)
    if isinstance(ctype, StructType):
        return sum(count_leaves(field.type, weight) for field in ctype.fields)
    return weight(ctype)


class Layouts:
    def __init__(self, soundness: Soundness) -> None:
        self.soundness = soundness
        self._records: dict[Type, CType] = {}

    def of(self, type: Type) -> CType:
        """Pointers within it do not say what they point to: see `describe`."""
        if type.is_record:
            if type.plain not in self._records:
                self._records[type.plain] = self._record(type.plain, None)
            return self._records[type.plain]
        if type.is_array:
            return ArrayType(self.of(type.pointee), _length(type))
        return PointerType(None) if type.scalar is POINTER else scalar_of(type)

    def describe(self, type: Type, enclosing: frozenset[Type] = frozenset()) -> CType:
        """The layout as a caller needs it, with what each pointer points to."""
        if type.is_record:
            return self._record(type.plain, enclosing | {type.plain})
        if type.is_array:
            return ArrayType(self.describe(type.pointee, enclosing), _length(type))
        if not (type.is_pointer or type.is_reference):
            return self.of(type)
        target = type.pointee
        if target.is_function:
            raise refusal("a pointer to a function cannot come from Python", "Make it a template argument.")
        target = target.pointee if target.kind == TypeKind.OPEN_ARRAY else target
        opaque = target.is_void or target.size < 0 or target.plain in enclosing
        return PointerType(None if opaque else self.describe(target, enclosing), target.const, type.restrict)

    def _record(self, type: Type, enclosing: frozenset[Type] | None) -> CType:
        declaration = type.declaration
        self.soundness.require(declaration)
        if type.size < 0:
            raise refusal(f"'{type}' is declared but not defined")
        if any(m.ask("CXXMethod_isVirtual") for m in type.methods) or any(
            b.ask("isVirtualBase") for b, _ in type.bases
        ):
            raise refusal(f"'{type}' has virtual members, which are not supported", "Use a template or a switch.")
        members: list[list[Field]] = []
        parts = [(base.type, offset, "") for base, offset in type.bases]
        parts += [
            (field.type, field.field_offset, "" if is_anonymous(field) else field.name or "_") for field in type.fields
        ]
        for part, offset, name in parts:
            if part.alignment > type.alignment or (offset % part.alignment and not type.has_bit_fields):
                raise refusal(f"'{type}' is packed, which is not supported", "Read its parts with memcpy.")
            ctype = self.of(part) if enclosing is None else self.describe(part, enclosing)
            inherited = ctype.fields if isinstance(ctype, StructType) and not name else (Field(name, 0, ctype),)
            members.append([field._replace(offset=offset + field.offset) for field in inherited])
        fields = _widest(members) if is_union(type) else [field for member in members for field in member]
        if type.has_bit_fields:
            fields = [Field("bits", 0, ArrayType(U8, type.size))]
        if declaration.annotation == "scalar":
            return fields[0].type
        kind: Any = declaration.annotation if declaration.annotation in _KINDS else "struct"
        if kind == "accessor":
            fields = [field._replace(name=field.name.removesuffix("_")) for field in fields]
        elif kind == "complex":
            fields = [field._replace(name=field.name[:2]) for field in fields]  # `re` and `im`
        return StructType(str(type), type.size, type.alignment, tuple(fields), kind)


def _length(array: Type) -> int:
    if array.kind != TypeKind.ARRAY:
        raise refusal("an array's length must be known when compiling")
    return array.length


def _widest(members: list[list[Field]]) -> list[Field]:
    """The member through which a union is copied. Floats go as floats, so that they keep their derivatives."""

    def rank(member: list[Field]) -> tuple[int, bool]:
        has_floats = any(scalar.is_float for field in member for scalar in scalars_in(field.type))
        return sum(count_leaves(field.type, size_of) for field in member), has_floats

    return max(members, key=rank, default=[])
