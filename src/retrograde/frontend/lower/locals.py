"""Lowers the declarations within a function."""

from __future__ import annotations

import re

from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.layout import destructors_of, refusal, scalar_of
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.expressions import place
from retrograde.frontend.lower.frame import Frame, Lvalue, Reference
from retrograde.frontend.lower.lifetimes import full_expression
from retrograde.frontend.lower.objects import bind, default_initialize
from retrograde.ir.core import Const, const
from retrograde.ir.ops import Store

_WIDEST_ALIGNMENT = 16


def requested_alignment(variable: Node) -> int:
    """libclang shows that a variable has `alignas`, but not its value. No access needs more than 16."""
    return _WIDEST_ALIGNMENT if variable.child(Kind.ALIGNED) else 1


def declare(f: Frame, node: Node) -> None:
    """Types, aliases and static variables need no code."""
    if node.kind == Kind.UNEXPOSED_DECL and node.initializer:
        _decompose(f, node, node.initializer)
    elif node.kind == Kind.VARIABLE and node.ask("Cursor_hasVarDeclGlobalStorage") != 1:
        _variable(f, node)


def _variable(f: Frame, node: Node) -> None:
    f.at(node)
    type, initializer = node.type, node.initializer
    if type.is_reference and initializer and not type.pointee.is_function:
        is_alias = f.program.markers.covers(initializer) and initializer.type.plain is type.pointee.plain
        address = place(f, initializer).address if is_alias else bind(f, type, initializer)
        f.variables[node] = Reference(f.b.cell(node.name, address), type.pointee)
        return
    if f.program.on_host and destructors_of(type):
        variable = Lvalue(f.b.allocate(node.name, f.layouts.of(type), requested_alignment(node)), type)
        f.objects.append(variable)
    else:
        variable = f.allocate(type, node.name, requested_alignment(node))
    f.variables[node] = variable
    if initializer is None:
        return
    if _is_left_as_it_is(node, initializer):
        default_initialize(f, variable)
    elif type.const and type.scalar and not type.is_pointer and (number := _constexpr_value(f, node)) is not None:
        f.store(variable, const(scalar_of(type), number))
    elif initializer.bare.kind == Kind.BRACES:  # a reference among its members keeps a temporary alive
        f.initialize(variable, initializer)
    else:
        with full_expression(f):
            f.initialize(variable, initializer)
    last = f.b.region.ops[-1]
    if type.const and type.scalar and not type.volatile and isinstance(last, Store) and isinstance(last.value, Const):
        f.constants[node] = last.value


def _constexpr_value(f: Frame, variable: Node) -> float | None:
    return variable.evaluate() if re.match(r"[^=({]*\bconstexpr\b", f.parse.text(variable)) else None


def _is_left_as_it_is(variable: Node, initializer: Node) -> bool:
    """Whether it is `T x;` with no constructor of the user's. `T x{};` has the same tree."""
    constructor = initializer.referenced if initializer.kind == Kind.CALL and not initializer.arguments else None
    if not constructor or constructor.kind != Kind.CONSTRUCTOR or not constructor.ask("CXXMethod_isDefaulted"):
        return False
    return not variable.printed.endswith((")", "}"))


def _decompose(f: Frame, node: Node, initializer: Node) -> None:
    """`auto [a, b] = whole;`"""
    f.at(node)
    if node.type.is_reference:
        whole = Lvalue(bind(f, node.type, initializer), node.type.pointee)
    else:
        whole = f.allocate(node.type)
        f.initialize(whole, initializer)
    names = [child for child in node.children if child.kind == Kind.UNEXPOSED_DECL]
    parts = _parts(f, whole)
    if [part.type.size for part in parts] != [name.type.referent.size for name in names]:
        raise refusal(f"binding names to the parts of '{whole.type}' is not supported", "Read each part by itself.")
    for name, part in zip(names, parts, strict=True):
        f.variables[name] = Reference(f.b.cell(name.name, part.address), part.type)


def _parts(f: Frame, whole: Lvalue) -> list[Lvalue]:
    type = whole.type
    if type.is_array:
        return [Lvalue(f.b.offset(whole.address, at * type.pointee.size), type.pointee) for at in range(type.length)]
    if type.declaration.qualified_name == "std::tuple":  # libc++ keeps each element in a base of its one field
        inner = f.field(whole, type.fields[0])
        return [part for base, _ in inner.type.bases for part in _parts(f, f.as_base(inner, base.type))]
    if type.declaration.qualified_name == "std::array":
        return _parts(f, f.field(whole, type.fields[0]))
    inherited = [part for base, _ in type.bases for part in _parts(f, f.as_base(whole, base.type))]
    return inherited + [f.dereference(f.field(whole, field)) for field in type.fields]
