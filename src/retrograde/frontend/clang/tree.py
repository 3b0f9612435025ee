"""Clang's typed syntax tree, as Python objects that ask libclang once for each fact."""

from __future__ import annotations

from collections.abc import Iterator
from ctypes import byref, c_uint, c_void_p
from functools import cached_property
from typing import NamedTuple

from retrograde.errors import SourceError
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.depth import MAX_DEPTH, SHORTEN
from retrograde.frontend.clang.kinds import BINARY_OPERATORS, RECORDS, UNARY_OPERATORS, Kind
from retrograde.frontend.clang.libclang import CXCursor, CXLocation, CXString, CXType, children_of, clang, text_of
from retrograde.ir.numbers import Number

_INVALID_KINDS = range(70, 74)
_INTEGER_RESULT, _FLOAT_RESULT = 1, 2
_TYPE_ARGUMENT, _INTEGER_ARGUMENT = 1, 4


class Position(NamedTuple):
    file: int  # libclang's handle; 0 for text that is in no file
    line: int
    column: int
    offset: int


def position(location: CXLocation, spelled: bool = False) -> Position:
    """Where the macro that made a token was used, or, if `spelled`, where the token was written."""
    file, line, column, offset = c_void_p(), c_uint(), c_uint(), c_uint()
    read = clang.getSpellingLocation if spelled else clang.getExpansionLocation
    read(location, byref(file), byref(line), byref(column), byref(offset))
    return Position(file.value or 0, line.value, column.value, offset.value)


class Tree:
    """Owns one parse. Equal declarations and equal types are the same object."""

    def __init__(self, handle: c_void_p) -> None:
        self.handle = handle
        self._declarations: dict[int, Node] = {}
        self._types: dict[int, Type] = {}

    @property
    def root(self) -> Node:
        return Node(self, clang.getTranslationUnitCursor(self.handle))

    def node(self, cursor: CXCursor) -> Node:
        if cursor.kind >= Kind.TYPE_REF and cursor.kind < Kind.ALIAS_TEMPLATE:
            return Node(self, cursor)
        known = self._declarations.get(cursor.decl)
        return known or self._declarations.setdefault(cursor.decl, Node(self, cursor))

    def optional(self, cursor: CXCursor) -> Node | None:
        return None if cursor.kind in _INVALID_KINDS else self.node(cursor)

    def type(self, raw: CXType) -> Type:
        known = self._types.get(raw.identity)
        if known is None:
            canonical = clang.getCanonicalType(raw)
            known = self._types.get(canonical.identity) or Type(self, canonical)
            self._types[raw.identity] = self._types[canonical.identity] = known
        return known


class Node:
    """A declaration, statement, expression, reference or attribute."""

    def __init__(self, tree: Tree, cursor: CXCursor) -> None:
        self.tree, self.cursor = tree, cursor
        self.kind: int = cursor.kind
        self.depth = 0  # within its declaration
        if self.kind == Kind.UNEXPOSED_DECL and self.ask("Cursor_hasVarDeclGlobalStorage") == 1:
            self.kind = Kind.VARIABLE  # an instance of a variable template

    def ask(self, query: str) -> int:
        """The result of one of libclang's many functions from a cursor to a flag or a count."""
        return int(getattr(clang, query)(self.cursor))

    @cached_property
    def children(self) -> list[Node]:
        return [self._below(cursor) for cursor in children_of(self.cursor)]

    def _below(self, cursor: CXCursor) -> Node:
        if self.depth > MAX_DEPTH:
            raise SourceError(None, f"an expression here is more than {MAX_DEPTH:,} operations deep", SHORTEN)
        node = self.tree.node(cursor)
        node.depth = self.depth + 1
        return node

    def walk(self) -> Iterator[Node]:
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(node.children)

    @cached_property
    def lambdas(self) -> dict[Type, Node]:
        """The lambda expressions within a function, by their types."""
        found = {}
        for node in self.walk():
            captured = node.referenced if node.kind == Kind.VARIABLE_REF else None
            if node.kind == Kind.LAMBDA:
                found[node.type.plain] = node
            elif captured and captured.initializer and captured.location.identity == node.location.identity:
                found |= captured.initializer.lambdas  # in `[f = [x] {}]`, the inner one is no child of the outer
        return found

    def child(self, kind: int) -> Node | None:
        return next((child for child in self.children if child.kind == kind), None)

    @property
    def is_expression(self) -> bool:
        return Kind.UNEXPOSED <= self.kind < Kind.ATTRIBUTED or self.kind == Kind.BIT_CAST

    @property
    def is_lambda(self) -> bool:
        """Whether it is the class that a lambda expression makes."""
        return self.name.startswith("(lambda at ")

    @cached_property
    def operands(self) -> list[Node]:
        found = [child for child in self.children if child.is_expression]
        if self.kind == Kind.UNEXPOSED and len(self.children) == len(found) == 1:
            is_wrapper = self.location.identity == found[0].location.identity or self.extent == found[0].extent
            return found if is_wrapper else []  # the `x` of `decltype(x)()` is no operand
        if self.kind == Kind.MEMBER:  # template arguments are children too
            return [one for one in found if (one.type.pointee if one.type.is_pointer else one.type).is_record][:1]
        return found

    @cached_property
    def arguments(self) -> list[Node]:
        """A call's arguments, or a function's parameters."""
        if self.kind == Kind.FUNCTION_TEMPLATE:
            return [child for child in self.children if child.kind == Kind.PARAMETER]
        count = self.ask("Cursor_getNumArguments")
        return [self._below(clang.Cursor_getArgument(self.cursor, at)) for at in range(count)]

    @cached_property
    def name(self) -> str:
        return text_of(clang.getCursorSpelling(self.cursor))

    @property
    def display_name(self) -> str:
        return text_of(clang.getCursorDisplayName(self.cursor))

    @property
    def symbol(self) -> str:
        """A function's name to the linker."""
        return text_of(clang.Cursor_getMangling(self.cursor))

    @property
    def printed(self) -> str:
        """A declaration as clang prints it."""
        return text_of(clang.getCursorPrettyPrinted(self.cursor, None))

    @property
    def kind_name(self) -> str:
        return text_of(clang.getCursorKindSpelling(self.kind))

    @cached_property
    def scopes(self) -> tuple[str, ...]:
        """The named namespaces and classes round a declaration."""
        parent = self.parent
        if parent is None or parent.kind == Kind.UNIT:
            return ()
        if parent.kind in RECORDS:
            return (*parent.scopes, parent.display_name)
        named = parent.kind == Kind.NAMESPACE and parent.name and not parent.ask("Cursor_isInlineNamespace")
        return (*parent.scopes, parent.name) if named else parent.scopes

    @property
    def qualified_name(self) -> str:
        return "::".join((*self.scopes, self.name))

    @cached_property
    def type(self) -> Type:
        reported = self.tree.type(clang.getCursorType(self.cursor))
        return reported.decayed if reported.is_array and self._is_pointer() else reported

    def _is_pointer(self) -> bool:
        """libclang gives a parameter `float a[3]`, and whatever takes its type from it, the type as written."""
        if self.kind == Kind.PARAMETER or self.kind == Kind.COMPOUND_ASSIGNMENT:
            return True
        if self.kind == Kind.VARIABLE:
            return self.initializer is not None and self.initializer.type.is_pointer
        if self.kind in (Kind.NAME, Kind.MEMBER, Kind.CALL):
            named = self.referenced.type if self.referenced else None
            return named is not None and (named.result if named.is_function else named).referent.is_pointer
        if self.kind == Kind.SUBSCRIPT or (self.kind == Kind.UNARY and self.operator == "*"):
            return any(operand.type.is_pointer and operand.type.pointee.is_pointer for operand in self.operands)
        if self.kind == Kind.BINARY and self.operator != ",":
            return True
        inherits = self.is_expression and self.kind not in (Kind.BRACES, Kind.PARENTHESISED_LIST)
        return inherits and bool(self.operands) and self.operands[-1].type.is_pointer

    @property
    def bare(self) -> Node:
        """An expression without its parentheses and implicit conversions."""
        node = self
        while node.kind in (Kind.UNEXPOSED, Kind.PARENTHESES) and len(node.operands) == 1:
            node = node.operands[0]
        return node

    @property
    def written_type(self) -> str:
        return text_of(clang.getTypeSpelling(clang.getCursorType(self.cursor)))

    @property
    def written_result(self) -> str:
        return text_of(clang.getTypeSpelling(clang.getCursorResultType(self.cursor)))

    @cached_property
    def referenced(self) -> Node | None:
        return self.tree.optional(clang.getCursorReferenced(self.cursor))

    @cached_property
    def definition(self) -> Node | None:
        return self.tree.optional(clang.getCursorDefinition(self.cursor))

    @cached_property
    def first_declaration(self) -> Node:
        return self.tree.node(clang.getCanonicalCursor(self.cursor))

    @cached_property
    def parent(self) -> Node | None:
        return self.tree.optional(clang.getCursorSemanticParent(self.cursor))

    @cached_property
    def template(self) -> Node | None:
        """What this was instantiated or specialised from."""
        return self.tree.optional(clang.getSpecializedCursorTemplate(self.cursor))

    @property
    def template_arguments(self) -> list[str | None]:
        """Those of a function template's instance, as text; None for any but a type or an integer."""
        texts: list[str | None] = []
        for at in range(self.ask("Cursor_getNumTemplateArguments")):
            kind = clang.Cursor_getTemplateArgumentKind(self.cursor, at)
            if kind == _TYPE_ARGUMENT:
                texts.append(str(self.tree.type(clang.Cursor_getTemplateArgumentType(self.cursor, at))))
            elif kind == _INTEGER_ARGUMENT:
                signed = clang.Cursor_getTemplateArgumentValue(self.cursor, at)
                is_true = clang.Cursor_getTemplateArgumentUnsignedValue(self.cursor, at) == 1  # as a signed bit, -1
                texts.append("1" if is_true else str(signed))
            else:
                texts.append(None)
        return texts

    @cached_property
    def initializer(self) -> Node | None:
        return self.tree.optional(clang.Cursor_getVarDeclInitializer(self.cursor))

    @cached_property
    def operator(self) -> str:
        if self.kind == Kind.UNARY:
            return UNARY_OPERATORS[self.ask("getCursorUnaryOperatorKind")]
        return BINARY_OPERATORS[self.ask("getCursorBinaryOperatorKind")]

    @cached_property
    def annotation(self) -> str:
        """The text of `__attribute__((annotate(...)))`, by which our headers mark their types."""
        pattern = self.template or self
        attribute = self.child(Kind.ANNOTATION) or pattern.child(Kind.ANNOTATION)
        return attribute.name if attribute else ""

    @property
    def location(self) -> CXLocation:
        location: CXLocation = clang.getCursorLocation(self.cursor)
        return location

    @cached_property
    def position(self) -> Position:
        return position(self.location)

    @cached_property
    def extent(self) -> tuple[Position, Position]:
        extent = clang.getCursorExtent(self.cursor)
        return position(clang.getRangeStart(extent)), position(clang.getRangeEnd(extent))

    @property
    def field_offset(self) -> int:
        return int(clang.Cursor_getOffsetOfField(self.cursor)) // 8

    def evaluate(self) -> Number | None:
        """Clang's value for a constant. It ignores side effects, so ask only where there can be none."""
        if self.kind == Kind.ENUM_CONSTANT:
            return int(clang.getEnumConstantDeclValue(self.cursor))
        result = clang.Cursor_Evaluate(self.cursor)
        if not result:
            return None
        read = {_INTEGER_RESULT: clang.EvalResult_getAsLongLong, _FLOAT_RESULT: clang.EvalResult_getAsDouble}
        kind = clang.EvalResult_getKind(result)
        value: Number | None = read[kind](result) if kind in read else None
        clang.EvalResult_dispose(result)
        return value

    def assembly_operands(self, side: str) -> list[tuple[str, Node]]:
        """The constraint and expression of each "Input" or "Output" of an `asm` statement."""
        found = []
        for at in range(self.ask(f"Cursor_getGCCAssemblyNum{side}s")):
            constraint, cursor = CXString(), CXCursor()
            getattr(clang, f"Cursor_getGCCAssembly{side}")(self.cursor, at, byref(constraint), byref(cursor))
            found.append((text_of(constraint), self.tree.node(cursor)))
        return found
