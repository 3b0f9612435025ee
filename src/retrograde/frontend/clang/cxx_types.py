"""C++ types, as Python objects that ask libclang once for each fact."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from retrograde.frontend.clang.kinds import ARRAYS, TypeKind
from retrograde.frontend.clang.libclang import CXType, clang, members_of, text_of
from retrograde.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, POINTER, U8, U16, U32, U64, Scalar

if TYPE_CHECKING:
    from retrograde.frontend.clang.tree import Node, Tree

_SCALARS = {
    **{TypeKind.BOOL: BOOL, TypeKind.CHAR_S: I8, TypeKind.SCHAR: I8, TypeKind.CHAR_U: U8, TypeKind.UCHAR: U8},
    **{TypeKind.SHORT: I16, TypeKind.USHORT: U16, TypeKind.CHAR16: U16},
    **{TypeKind.INT: I32, TypeKind.WCHAR: I32, TypeKind.UINT: U32, TypeKind.CHAR32: U32},
    **{TypeKind.LONG: I64, TypeKind.LONGLONG: I64, TypeKind.ULONG: U64, TypeKind.ULONGLONG: U64},
    **{TypeKind.HALF: F16, TypeKind.FLOAT16: F16, TypeKind.BFLOAT16: BF16, TypeKind.FLOAT: F32, TypeKind.DOUBLE: F64},
    TypeKind.LONG_DOUBLE: F64,  # as in CUDA's device code
    TypeKind.NULLPTR: POINTER,
}


class Type:
    """A canonical type with its qualifiers."""

    def __init__(self, tree: Tree, raw: CXType) -> None:
        self.tree, self.raw = tree, raw
        self.kind: int = raw.kind
        self.is_void = self.kind == TypeKind.VOID
        self.is_pointer = self.kind == TypeKind.POINTER
        self.is_reference = self.kind in (TypeKind.REFERENCE, TypeKind.RVALUE_REFERENCE)
        self.is_record = self.kind == TypeKind.RECORD
        self.is_array = self.kind in ARRAYS
        self.is_function = self.kind == TypeKind.FUNCTION
        self.is_aggregate = self.is_record or self.is_array
        self.const = bool(clang.isConstQualifiedType(raw))
        self.volatile = bool(clang.isVolatileQualifiedType(raw))
        self.restrict = bool(clang.isRestrictQualifiedType(raw))

    def __str__(self) -> str:
        return text_of(clang.getTypeSpelling(self.raw))

    @cached_property
    def scalar(self) -> Scalar | None:
        """How a value of this type is held. A function's address is held as its number."""
        if self.is_pointer or self.is_reference:
            return U64 if self.pointee.is_function else POINTER
        if self.kind == TypeKind.ENUM:
            return self.tree.type(clang.getEnumDeclIntegerType(self.declaration.cursor)).scalar
        if self.kind == TypeKind.UNEXPOSED and str(self.plain) == "__bf16":
            return BF16
        return U64 if self.is_function else _SCALARS.get(self.kind)

    @cached_property
    def plain(self) -> Type:
        """Without `const`, `volatile` and `restrict`."""
        is_type = self.kind != TypeKind.INVALID  # libclang would crash
        return self.tree.type(clang.getUnqualifiedType(self.raw)) if is_type else self

    @cached_property
    def pointee(self) -> Type:
        """What a pointer or reference leads to, or an array's element."""
        return self.tree.type((clang.getArrayElementType if self.is_array else clang.getPointeeType)(self.raw))

    @cached_property
    def decayed(self) -> Type:
        """The pointer that an array becomes. libclang cannot make one, so this stands in for it."""
        pointer = Type(self.tree, self.raw)
        pointer.kind, pointer.is_pointer, pointer.is_array, pointer.is_aggregate = TypeKind.POINTER, True, False, False
        pointer.const = pointer.volatile = False
        pointer.pointee, pointer.plain = self.pointee, pointer
        pointer.size = pointer.alignment = POINTER.size
        return pointer

    @property
    def referent(self) -> Type:
        return self.pointee if self.is_reference else self

    @property
    def innermost(self) -> Type:
        """The element of an array of any rank."""
        return self.pointee.innermost if self.is_array else self

    @cached_property
    def size(self) -> int:
        """In bytes; negative where the type is incomplete."""
        return POINTER.size if self.is_reference else int(clang.Type_getSizeOf(self.raw))

    @cached_property
    def alignment(self) -> int:
        return POINTER.size if self.is_reference else max(1, int(clang.Type_getAlignOf(self.raw)))

    @cached_property
    def length(self) -> int:
        return int(clang.getArraySize(self.raw))

    @cached_property
    def declaration(self) -> Node:
        return self.tree.node(clang.getTypeDeclaration(self.raw))

    @cached_property
    def result(self) -> Type:
        return self.tree.type(clang.getResultType(self.raw))

    @cached_property
    def parameters(self) -> list[Type]:
        """A function type's parameters, with arrays and functions already made pointers."""
        return [self.tree.type(clang.getArgType(self.raw, at)) for at in range(clang.getNumArgTypes(self.raw))]

    @property
    def template_arguments(self) -> list[Type]:
        """An argument that is no type has an invalid one."""
        count = clang.Type_getNumTemplateArguments(self.raw)
        return [self.tree.type(clang.Type_getTemplateArgumentAsType(self.raw, at)) for at in range(count)]

    def _members(self, visit: Any) -> list[Node]:
        return [self.tree.node(cursor) for cursor in members_of(self.raw, visit)] if self.is_record else []

    @property
    def parts(self) -> list[Type]:
        """Those of a class's bases and fields."""
        return [part.type for part in (*(base for base, _ in self.bases), *self.fields)]

    @cached_property
    def fields(self) -> list[Node]:
        return self._members(clang.Type_visitFields)

    @cached_property
    def has_bit_fields(self) -> bool:
        return any(field.ask("Cursor_isBitField") for field in self.fields)

    @cached_property
    def methods(self) -> list[Node]:
        return self._members(clang.visitCXXMethods)

    @cached_property
    def bases(self) -> list[tuple[Node, int]]:
        """Each direct base's specifier, and its offset in bytes."""
        bases = self._members(clang.visitCXXBaseClasses)
        return [(base, clang.getOffsetOfBase(self.declaration.cursor, base.cursor) // 8) for base in bases]
