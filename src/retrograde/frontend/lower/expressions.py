"""Lowers expressions. libclang does not say which are lvalues, so the context asks for a value or for a place."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Sequence
from typing import Any, cast

from retrograde.frontend.clang.categories import is_lvalue, is_substituted, names_same_object
from retrograde.frontend.clang.kinds import CASTS, FUNCTIONS, Kind, TypeKind
from retrograde.frontend.clang.layout import offset_within, refusal, scalar_of, stride_of
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.frame import Frame, Lvalue
from retrograde.frontend.lower.operators import binary, convert, promoted, updated
from retrograde.ir.core import FALSE, NULL, TRUE, Buffer, Const, Region, Space, Value, const
from retrograde.ir.ops import If, LaunchValue
from retrograde.ir.types import BOOL, I8, I32, POINTER, U32

_LITERALS = (
    *(Kind.INTEGER, Kind.FLOATING, Kind.CHARACTER, Kind.BOOLEAN),
    *(Kind.SIZEOF, Kind.SIZEOF_PACK, Kind.CONCEPT, Kind.REQUIRES),
)
_NAMES_OF_UNSUPPORTED = {
    Kind.NEW: "'new'",
    Kind.DELETE: "'delete'",
    Kind.THROW: "'throw'",
    Kind.TYPEID: "'typeid'",
    Kind.DYNAMIC_CAST: "'dynamic_cast'",
    Kind.IMAGINARY: "an imaginary literal",
}
_LAUNCH_VALUES = ("threadIdx", "blockIdx", "blockDim", "gridDim")
_MAY_HAVE_EFFECTS = (Kind.CALL, Kind.UNARY, Kind.BINARY, Kind.COMPOUND_ASSIGNMENT)
_LONG_CHAIN = 256


def value(f: Frame, node: Node) -> Value:
    result = _value(f, node)
    return f.detached(result) if node.kind != Kind.UNEXPOSED and f.program.markers.covers(node) else result


def _value(f: Frame, node: Node) -> Value:
    kind = node.kind
    if kind == Kind.UNEXPOSED:
        return _implicit(f, node)
    if kind == Kind.BINARY and node.operator != "=":
        return _binary(f, node)
    if kind == Kind.PARENTHESES or is_substituted(node):
        return value(f, node.operands[-1])
    if kind in _LITERALS:
        return _literal(f, node)
    if kind in (Kind.NAME, Kind.MEMBER) and (known := _named_value(f, node)):
        return known
    if kind in (Kind.BINARY, Kind.COMPOUND_ASSIGNMENT):
        return _assign(f, node)[1]
    if kind == Kind.UNARY and (node.operator != "*" or node.type.is_function):
        return _unary(f, node)
    if kind in CASTS and not is_lvalue(node):
        operand = node.operands[-1]
        result = value(f, operand)
        f.at(node)
        return convert(f, result, operand.type, node.type, reinterpret=kind == Kind.REINTERPRET_CAST)
    if kind == Kind.CONDITIONAL:
        return choose(f, node, lambda arm: value(f, arm))[0]
    if kind in (Kind.CALL, Kind.NEW) and not is_lvalue(node):
        result_of_call = f.call(node)
        assert result_of_call
        return result_of_call
    if kind in (Kind.NULLPTR, Kind.GNU_NULL):
        return const(scalar_of(node.type), 0)
    if kind == Kind.THIS:
        return f.this().address
    if kind == Kind.STATEMENT_EXPRESSION:
        return value(f, run_all_but_last(f, node))
    if kind in (Kind.BRACES, Kind.COMPOUND_LITERAL, Kind.BIT_CAST):
        return f.load(f.materialize(node))
    if not is_lvalue(node):
        raise unsupported(f, node)
    source = place(f, node)
    f.at(node)
    return f.load(source)


def unsupported(f: Frame, node: Node) -> Exception:
    f.at(node)
    return refusal(f"{_NAMES_OF_UNSUPPORTED.get(node.kind, f'this construct ({node.kind_name})')} is not supported")


def place(f: Frame, node: Node) -> Lvalue:
    kind = node.kind
    if kind == Kind.PARENTHESES or is_substituted(node):
        return place(f, node.operands[-1])
    if kind == Kind.UNEXPOSED and names_same_object(node):
        inner = place(f, node.operands[0])
        return f.as_base(inner, node.type) if node.type.is_record else Lvalue(inner.address, node.type)
    if kind == Kind.MEMBER and node.referenced and node.referenced.kind == Kind.FIELD:
        record = object_of(f, node)
        f.at(node)
        return Lvalue(f.dereference(f.field(record, node.referenced)).address, node.type)
    if not is_lvalue(node):
        f.at(node)
        return f.materialize(node)
    if kind in (Kind.NAME, Kind.MEMBER):
        return Lvalue(_variable(f, node), node.type)
    if kind == Kind.SUBSCRIPT:
        base, index = node.operands
        values = [value(f, base), value(f, index)]
        f.at(node)
        if values[0].type is not POINTER:
            base, values = index, values[::-1]
        return Lvalue(f.b.element(values[0], promoted(f, values[1]), stride_of(base.type)), node.type)
    if kind == Kind.UNARY:
        return Lvalue(value(f, node.operands[0]), node.type) if node.operator == "*" else _step(f, node)[0]
    if kind == Kind.BINARY and node.operator == ",":
        discard(f, node.operands[0])
        return place(f, node.operands[1])
    if kind in (Kind.BINARY, Kind.COMPOUND_ASSIGNMENT):
        return _assign(f, node)[0]
    if kind == Kind.CONDITIONAL:
        for arm in node.operands[1:]:
            if f.program.markers.covers(arm) and not arm.type.const:
                raise f.program.markers.escape(arm)
        return Lvalue(choose(f, node, lambda arm: place_to_read(f, arm).address)[0], node.type)
    if kind == Kind.STRING:
        if not node.name.startswith('"'):
            raise unsupported(f, node)
        data = codecs.escape_decode(node.name[1:-1].encode())[0].ljust(node.type.size, b"\0")
        return Lvalue(Buffer("text", Space.TABLE, I8, len(data), contents=data), node.type)
    if kind in CASTS:
        inner = place(f, node.operands[-1])
        if kind != Kind.REINTERPRET_CAST and offset_within(inner.type, node.type):
            return f.as_base(inner, node.type)
        down = 0 if kind == Kind.REINTERPRET_CAST else offset_within(node.type, inner.type) or 0
        return Lvalue(f.b.offset(inner.address, -down), node.type)
    address = f.call(node)
    assert address
    return Lvalue(address, node.type)


def place_to_read(f: Frame, node: Node) -> Lvalue:
    """For code that gets the object's address, and so cannot see that it is `non_differentiable`."""
    found = place(f, node)
    return f.detached_copy(found) if f.program.markers.needs_a_copy(node) else found


def discard(f: Frame, node: Node) -> None:
    kind = node.kind
    if kind in (Kind.CALL, Kind.DELETE, Kind.THROW) and not node.type.is_aggregate:
        f.call(node)
    elif kind == Kind.CONDITIONAL:
        choose(f, node, f.discard)
    elif kind == Kind.BINARY and node.operator == ",":
        for operand in node.operands:
            discard(f, operand)
    elif kind == Kind.STATEMENT_EXPRESSION:
        f.statement(run_all_but_last(f, node))
    elif kind == Kind.PARENTHESES or (node.type.is_void and kind in (Kind.UNEXPOSED, *CASTS)):
        if kind == Kind.UNEXPOSED and len(node.operands) != 1 and any(one.is_expression for one in node.children):
            raise unsupported(f, node)
        for operand in node.operands[-1:]:
            discard(f, operand)
    elif kind == Kind.NAME and node.type.kind != TypeKind.DEPENDENT:
        return
    elif node.type.is_aggregate or is_lvalue(node):
        place(f, node)
    else:
        value(f, node)


def object_of(f: Frame, member: Node) -> Lvalue:
    """The object before `.` or `->`. libclang hides an implicit `this`."""
    if not member.operands:
        f.at(member)
        return f.this()
    base = member.operands[0]
    if base.type.is_pointer:
        return Lvalue(value(f, base), base.type.pointee)
    return place(f, base) if member.referenced and member.referenced.kind == Kind.FIELD else place_to_read(f, base)


def _literal(f: Frame, node: Node) -> Const:
    number = node.evaluate()
    if number is None or node.type.scalar is None:
        raise unsupported(f, node)
    return const(node.type.scalar, number)


def _implicit(f: Frame, node: Node) -> Value:
    operands = node.operands
    if len(operands) == 1 and len(node.children) == 1:
        result = value(f, operands[0])
        if result.type is not node.type.scalar or result.type is POINTER:
            if not isinstance(result, Const):
                f.at(node)
            return result if node.type.scalar is None else convert(f, result, operands[0].type, node.type)
        return result
    if len(operands) == 4 and operands[0].extent == operands[2].extent:  # `a ?: b`
        first = value(f, operands[0])
        condition = f.b.apply("ne", first, const(first.type, 0))
        with f.b.inside() as otherwise:
            otherwise.yields = [value(f, operands[3])]
        then = Region(yields=[convert(f, first, operands[0].type, node.type)])
        return f.b.add(If(condition, then, otherwise)).result
    if any(inner.kind in _MAY_HAVE_EFFECTS for operand in operands for inner in operand.walk()):
        raise unsupported(f, node)
    if node.type.scalar is POINTER and not operands:
        return NULL
    return _literal(f, node)  # `float()`, `offsetof`, `__is_same` and the like


def _named_value(f: Frame, node: Node) -> Value | None:
    """A name's value, where that needs no memory."""
    named = node.referenced
    if named is None:
        raise unsupported(f, node)
    if named.kind == Kind.FIELD:
        launch = _launch_variable(f, node.operands[0].bare) if node.operands else None
        f.at(node)
        return _launch_value(f, launch, "xyz".index(named.name)) if launch else None
    if named in f.variables:
        return f.constants.get(named)
    f.at(node)
    if node.kind == Kind.MEMBER and node.operands:
        discard(f, node.operands[0])
    if named.kind == Kind.ENUM_CONSTANT:
        return const(scalar_of(node.type), named.evaluate() or 0)
    if named.kind in FUNCTIONS:
        return f.program.number_of(named, f.here)
    is_captured = f.closure and named in f.closure.variables
    return f.program.constant(named) if named.kind == Kind.VARIABLE and not is_captured else None


def _launch_variable(f: Frame, node: Node) -> str | None:
    named = node.referenced if node.kind == Kind.NAME else None
    return named.name if named and named.name in _LAUNCH_VALUES and f.parse.is_ours(named) else None


def _launch_value(f: Frame, name: str, axis: int) -> Value:
    return f.b.add(LaunchValue(cast(Any, name), axis)).result


def _variable(f: Frame, node: Node) -> Value:
    named = node.referenced
    assert named
    f.at(node)
    local = f.variable(named)
    if local:
        return local.address
    if launch := _launch_variable(f, node):
        copy = f.allocate(node.type.plain).address
        for axis in range(3):
            f.b.store(f.b.offset(copy, axis * U32.size), _launch_value(f, launch, axis))
        return copy
    if named.kind != Kind.VARIABLE:
        raise refusal(f"'{named.name}' cannot be used here")
    if named.type.is_reference and named.initializer:
        return place(f, named.initializer).address
    known = f.program.constant(named)
    return f.b.cell("", known) if known else f.program.buffer(named, f.here)


def _binary(f: Frame, node: Node) -> Value:
    left, right = node.operands
    if node.operator == ",":
        discard(f, left)
        return value(f, right)
    where = right if node.depth > _LONG_CHAIN else node  # clang finds where `a + b + ...` starts by walking down it
    first = value(f, left)
    if node.operator in ("&&", "||"):
        return _short_circuit(f, where, node.operator == "&&", first, right)
    second = value(f, right)
    f.at(where)
    return binary(f, node.operator, first, second, left.type, right.type)


def _short_circuit(f: Frame, where: Node, is_and: bool, left: Value, right: Node) -> Value:
    if isinstance(left, Const):
        return value(f, right) if bool(left.value) == is_and else left
    with f.nested() as rest:
        rest.yields = [value(f, right)]
    f.at(where)
    arms = (rest, Region(yields=[FALSE])) if is_and else (Region(yields=[TRUE]), rest)
    return f.b.add(If(left, *arms)).result


def choose(f: Frame, node: Node, lower: Callable[[Node], Value | None], parts: Sequence[Node] = ()) -> list[Value]:
    """`?:`, or an `if` with these `parts`: a test and its arms. `lower` gives an arm's value, if it has one."""
    test, *arms = parts or node.operands
    condition = value(f, test)
    if isinstance(condition, Const):
        return [result for arm in (arms[:1] if condition.value else arms[1:]) if (result := lower(arm))]
    f.at(node)
    regions = []
    for arm in arms:
        with f.nested() as region:
            region.yields = [result] if (result := lower(arm)) else []
        regions.append(region)
    return f.b.add(If(condition, *regions)).results


def _assign(f: Frame, node: Node) -> tuple[Lvalue, Value]:
    left, right = node.operands
    result = value(f, right)
    target = place(f, left)
    f.at(node)
    if node.operator != "=":
        result = updated(f, node.operator[:-1], f.load(target), result, left.type, right.type)
    f.store(target, f.detached(result) if f.program.markers.covers(left) else result)
    return target, result


def _step(f: Frame, node: Node) -> tuple[Lvalue, Value]:
    """`++` and `--`."""
    target = place(f, node.operands[0])
    f.at(node)
    old = f.load(target)
    one = const(I32 if old.type is POINTER or old.type.size < 4 else old.type, 1)
    new = updated(f, node.operator[1], old, one, target.type, target.type)
    f.store(target, new)
    return target, old if node.operator.startswith("x") else new


def _unary(f: Frame, node: Node) -> Value:
    operator, operand = node.operator, node.operands[0]
    if "x" in operator and len(operator) == 3:
        return _step(f, node)[1]
    if operator == "&" and not operand.type.is_function:
        return place(f, operand).address
    result = value(f, operand)
    f.at(node)
    if operator in ("+", "&", "*", "__extension__"):
        return result
    if operator not in ("-", "~", "!"):
        raise refusal(f"the operator {operator} is not supported")
    if operator == "!":
        return f.b.apply("not", f.b.cast(result, BOOL))
    return f.b.cast(f.b.apply("neg" if operator == "-" else "not", promoted(f, result)), result.type)


def run_all_but_last(f: Frame, node: Node) -> Node:
    """Of `({ ...; last; })`."""
    block = node.children[0]
    targets, f.targets = f.targets, {}
    destroys, f.destroys_temporaries = f.destroys_temporaries, False
    for statement in block.children[:-1]:
        f.statement(statement)
    f.targets, f.destroys_temporaries = targets, destroys
    return block.children[-1] if block.children else block
