"""Clad's `non_differentiable`: whatever is read through a variable, field, class or function that has it is a constant.

That is decided where the expression is written. A pointer or a reference could carry the object to code that does not
know of the mark, so a const reference gets a copy, and any other is refused.
"""

from __future__ import annotations

from functools import cached_property

from retrograde.errors import SourceError
from retrograde.frontend.clang.categories import callee_of, is_lvalue
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import CASTS, FUNCTIONS, RECORDS, Kind
from retrograde.frontend.clang.parsing import Parse
from retrograde.frontend.clang.tree import Node

_MARK = "non_differentiable"
_MENTION = f"{_MARK}|CLAD_NONDIFFERENTIABLE"
_TAKE_NO_VALUE = ("free", "cudaFree", "cudaFreeHost")


def _has_mark(declaration: Node) -> bool:
    forms = (declaration, declaration.first_declaration, declaration.definition, declaration.template)
    return any(child.kind == Kind.ANNOTATION and child.name == _MARK for one in forms if one for child in one.children)


def _holds_floats(type: Type, seen: frozenset[Type] = frozenset()) -> bool:
    if type.is_pointer or type.is_reference or type.is_array:
        return type.pointee.is_void or _holds_floats(type.pointee, seen)
    if type.is_record and type not in seen:
        return any(_holds_floats(part, seen | {type}) for part in type.parts)
    return bool(type.scalar and type.scalar.is_float)


class Markers:
    def __init__(self, parse: Parse) -> None:
        self.parse = parse
        self.any = bool(parse.sources.code_with(_MENTION))

    @cached_property
    def _tagged(self) -> set[Node]:
        """The classes and templates that are marked from outside, by a specialisation of `clad::Tag`."""
        found = set()
        spaces = (node for node in self.parse.tree.root.children if node.kind == Kind.NAMESPACE and node.name == "clad")
        for tag in (node for space in spaces for node in space.children if node.name == "Tag" and _has_mark(node)):
            if tag.kind in RECORDS:
                found.add(tag.type.template_arguments[0].declaration.first_declaration)
            elif (family := tag.child(Kind.TEMPLATE_REF)) and family.referenced:
                found.add(family.referenced.first_declaration)
        return found

    def on_class(self, type: Type) -> bool:
        while type.is_pointer or type.is_reference or type.is_array:
            type = type.pointee
        forms = (type.declaration, type.declaration.template) if type.is_record else ()
        return any(one and (_has_mark(one) or one.first_declaration in self._tagged) for one in forms)

    def on(self, declaration: Node | None) -> bool:
        """Whether a function, a variable or a field is marked, itself or through its class."""
        if not self.any or declaration is None:
            return False
        owner = declaration.parent
        if _has_mark(declaration) or (owner and owner.kind in RECORDS and self.on_class(owner.type)):
            return True
        is_alias = declaration.kind == Kind.VARIABLE and declaration.type.is_reference
        return bool(is_alias and declaration.initializer and self.covers(declaration.initializer))

    def covers(self, node: Node) -> bool:
        """Whether an expression names, or points to, something that is marked."""
        if not self.any:
            return False
        if node.kind == Kind.CALL:
            return callee_of(node) is not None and self.on(node.referenced)
        named = node.referenced if node.kind in (Kind.NAME, Kind.MEMBER) else None
        if named and named.kind in FUNCTIONS:
            return False
        if node.kind == Kind.MEMBER and node.operands and self.on_class(node.operands[0].bare.type):
            return True
        return self.on(named) or any(map(self.covers, _leads_to(node)))

    def needs_a_copy(self, node: Node) -> bool:
        type = node.type
        return self.any and type.const and self.covers(node) and _holds_floats(type) and not self.on_class(type)

    def require_no_escape(self, function: Node) -> None:
        if not self.any or self.on(function):
            return
        for parent in function.walk():
            for node in parent.children:
                if node.is_expression and node not in _leads_to(parent) and self._escapes(node, parent):
                    raise self.escape(node)

    def escape(self, node: Node) -> SourceError:
        return SourceError(
            self.parse.span(node),
            f"this hands on a pointer or a reference to something that is {_MARK}",
            f"Pass it by value or by const reference, or mark what receives it {_MARK} too.",
        )

    def _escapes(self, node: Node, parent: Node) -> bool:
        type = node.type
        if not self.covers(node) or not _holds_floats(type) or self.on_class(type):
            return False
        if parent.kind == Kind.CALL:
            callee = parent.referenced
            if callee and (self.on(callee) or callee.name in _TAKE_NO_VALUE):
                return False
            if callee and callee.name == "operator=" and callee.ask("CXXMethod_isDefaulted"):
                return False
            pairs = zip(reversed(parent.arguments), reversed(callee.arguments) if callee else (), strict=False)
            if any(argument.cursor.stmt == node.cursor.stmt and self.on(taker) for argument, taker in pairs):
                return False
        elif parent.kind == Kind.MEMBER:  # the object of a method
            type = type.pointee if type.is_pointer else type
            return not self.on(parent.referenced) and (node.type.is_pointer or not type.const)
        elif parent.kind == Kind.VARIABLE and parent.name.startswith("__range"):
            return True
        elif parent.kind == Kind.VARIABLE or parent.kind == Kind.CONSTRUCTOR:
            before = parent.children[parent.children.index(node) - 1]
            if self.on(parent if parent.kind == Kind.VARIABLE else before.referenced):
                return False
        elif parent.kind in (Kind.BINARY, Kind.COMPOUND_ASSIGNMENT) and parent.operator != ",":
            return parent.operator == "=" and type.is_pointer and not self.covers(parent.operands[0])
        elif parent.kind not in (Kind.RETURN, Kind.BRACES, Kind.CONDITIONAL, Kind.RANGE_FOR, *CASTS):
            return False
        elif parent.kind in (Kind.BRACES, Kind.CONDITIONAL, *CASTS):
            return bool(type.is_pointer)
        is_copied = type.const or node.kind == Kind.UNEXPOSED or (node.kind == Kind.CALL and not is_lvalue(node))
        return type.is_pointer or parent.kind == Kind.RANGE_FOR or not is_copied


def _leads_to(node: Node) -> list[Node]:
    """The operands whose object, or a part of it, this expression names or points to."""
    kind = node.kind
    if kind == Kind.MEMBER:
        return node.operands if node.referenced and node.referenced.kind == Kind.FIELD else []
    if kind in (Kind.UNEXPOSED, Kind.PARENTHESES, *CASTS):
        return node.operands[-1:] if _holds_floats(node.type) else []
    if kind == Kind.UNARY:
        return node.operands if node.operator in ("*", "&") or "x" in node.operator else []
    if kind == Kind.SUBSCRIPT or (kind == Kind.BINARY and node.operator in "+-" and node.type.is_pointer):
        return [operand for operand in node.operands if operand.type.is_pointer]
    if kind == Kind.COMPOUND_ASSIGNMENT or (kind == Kind.BINARY and node.operator == "="):
        return node.operands[:1]
    return []
