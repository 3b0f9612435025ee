"""Works out what libclang leaves unsaid of an expression: whether it is an lvalue, and what a call calls."""

from __future__ import annotations

from retrograde.frontend.clang.kinds import CASTS, FUNCTIONS, Kind
from retrograde.frontend.clang.layout import offset_within
from retrograde.frontend.clang.tree import Node


def is_lvalue(node: Node) -> bool:
    """Whether it names an object that is there already."""
    kind = node.kind
    if kind in (Kind.SUBSCRIPT, Kind.STRING, Kind.COMPOUND_ASSIGNMENT):
        return True
    if kind in (Kind.NAME, Kind.MEMBER):
        named = node.referenced
        return named is not None and named.kind not in (Kind.ENUM_CONSTANT, Kind.VALUE_PARAMETER, *FUNCTIONS)
    if kind == Kind.UNARY:
        return node.operator in ("*", "++x", "--x")
    if kind == Kind.BINARY:
        return node.operator == "=" or (node.operator == "," and is_lvalue(node.operands[1]))
    if kind == Kind.PARENTHESES:
        return is_lvalue(node.operands[0])
    if kind == Kind.CONDITIONAL:
        return is_lvalue(node.operands[1]) and is_lvalue(node.operands[2])
    if kind == Kind.CALL:
        callee = callee_of(node)
        if callee is None:
            return False
        signature = callee.referenced.type if callee.kind == Kind.MEMBER and callee.referenced else callee.type
        signature = signature.referent
        return (signature.pointee if signature.is_pointer else signature).result.is_reference
    if kind == Kind.UNEXPOSED:  # reading a scalar drops its qualifiers; a cast that keeps the object does not
        keeps = node.type.is_aggregate or node.type.const or node.type.volatile
        return keeps and names_same_object(node) and is_lvalue(node.operands[0])
    return kind in CASTS and not node.type.is_void and is_lvalue(node.operands[-1])  # a cast to a reference


def callee_of(call: Node) -> Node | None:
    """What a call calls; None if it constructs an object."""
    if call.referenced and call.referenced.kind == Kind.CONSTRUCTOR:
        return None
    arguments = {argument.cursor.stmt for argument in call.arguments}
    callee = next((operand for operand in call.operands if operand.cursor.stmt not in arguments), None)
    return callee and callee.bare


def is_substituted(node: Node) -> bool:
    """Whether it is a template's value parameter, which holds its argument."""
    return node.kind == Kind.NAME and not node.name and bool(node.operands) and not is_lvalue(node)


def names_same_object(cast: Node) -> bool:
    if len(cast.operands) != 1:
        return False
    source, target = cast.operands[0].type, cast.type
    if target.is_aggregate:
        return source.is_array if target.is_array else offset_within(source, target) is not None
    if target.is_pointer and source.is_pointer:
        return target.pointee.plain is source.pointee.plain
    return source.plain is target.plain
