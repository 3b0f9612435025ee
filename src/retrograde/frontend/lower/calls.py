"""Lowers calls. A callee takes the address of its result if that is an object, then `this`, then its arguments."""

from __future__ import annotations

from retrograde.frontend.clang.categories import callee_of
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import FUNCTIONS, Kind
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower import host_calls, intrinsics
from retrograde.frontend.lower.copying import CopyKind, copy_object
from retrograde.frontend.lower.expressions import object_of, unsupported
from retrograde.frontend.lower.frame import Frame, Lvalue
from retrograde.frontend.lower.objects import construct, initialize, pass_argument, pass_arguments
from retrograde.ir.core import Value


def has_this(function: Node) -> bool:
    return function.kind != Kind.FUNCTION and not function.ask("CXXMethod_isStatic")


def owner_of(method: Node) -> Type:
    assert method.parent
    return method.parent.type


def call(f: Frame, node: Node, into: Value | None) -> Value | None:
    f.at(node)
    if node.kind != Kind.CALL:
        if not (f.program.on_host or host_calls.is_placement_new(node)):
            raise unsupported(f, node)
        return host_calls.KEYWORDS[node.kind](f, node)
    callee = callee_of(node)
    if callee is None:
        return _construction(f, node, Lvalue(into, node.type) if into else f.allocate(node.type))
    function = callee.referenced if callee.kind in (Kind.NAME, Kind.MEMBER) else None
    if function is None or function.kind not in FUNCTIONS:
        return _through_pointer(f, node, into)
    if function.kind == Kind.DESTRUCTOR:
        raise refusal("calling a destructor is not supported")
    if function.ask("CXXMethod_isVirtual"):
        raise refusal(f"'{function.name}' is virtual, which is not supported", "Use a template or a switch.")
    if function.child(Kind.GLOBAL):
        host_calls.launch(f, function, node)
        return None
    if host_calls.covers(f, function, node):
        return host_calls.lower(f, function, node)
    if intrinsics.covers(f, function):
        return intrinsics.lower(f, function, node, into)
    arguments = list(node.arguments)
    if function.name == "operator=" and function.ask("CXXMethod_isDefaulted"):
        source = f.place(arguments[-1])
        target = object_of(f, callee) if callee.kind == Kind.MEMBER else f.place(arguments[0])
        f.at(node)
        copy_object(f, target, source, CopyKind.by(function))
        return target.address
    values = []
    if callee.kind == Kind.MEMBER and not has_this(function) and callee.operands:
        f.discard(callee.operands[0])
    receiver = arguments.pop(0) if has_this(function) and callee.kind != Kind.MEMBER else None
    is_assignment = function.name.startswith("operator") and function.name.endswith("=") and receiver is not None
    if is_assignment:  # its right side comes first
        values = pass_arguments(f, function, arguments)
    if has_this(function):
        assert function.parent
        this = f.as_base(f.place(receiver) if receiver else object_of(f, callee), function.parent.type)
        values.insert(0, this.address)
    if not is_assignment:
        values += pass_arguments(f, function, arguments)
    f.at(node)
    return f.invoke(function, values, into)


def _construction(f: Frame, node: Node, target: Lvalue) -> Value:
    if node.referenced and node.referenced.kind == Kind.CONSTRUCTOR:
        construct(f, target, node.referenced, node.arguments)
    elif len(node.arguments) == 1 and node.arguments[0].type.plain is node.type.plain:  # a copy that is elided
        initialize(f, target, node.arguments[0])
    else:
        raise unsupported(f, node)
    return target.address


def _through_pointer(f: Frame, node: Node, into: Value | None) -> Value | None:
    callee = node.operands[0]
    signature = callee.type.pointee if callee.type.is_pointer else callee.type
    if not signature.is_function or len(signature.parameters) != len(node.arguments):
        raise unsupported(f, node)
    number = f.value(callee)
    values = [pass_argument(f, *pair) for pair in zip(signature.parameters, node.arguments, strict=True)]
    f.at(node)
    return f.emit_call(f.program.dispatcher(signature), signature, [*values, number], into)
