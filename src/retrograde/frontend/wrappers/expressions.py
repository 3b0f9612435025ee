"""Translates expressions, each to one Python expression."""

from __future__ import annotations

import codecs

from retrograde.errors import SourceError
from retrograde.frontend.clang.categories import is_lvalue, is_substituted, names_same_object
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.declarations import kind_of
from retrograde.frontend.clang.kinds import CASTS, FUNCTIONS, Kind
from retrograde.frontend.clang.layout import offset_within, refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.wrappers import objects
from retrograde.frontend.wrappers.frame import Place, WrapperFrame, temporary
from retrograde.frontend.wrappers.representation import category, convert, element, fitted, literal, number_type
from retrograde.ir.types import I32

_LITERALS = (Kind.INTEGER, Kind.FLOATING, Kind.CHARACTER, Kind.BOOLEAN, Kind.SIZEOF, Kind.SIZEOF_PACK, Kind.CONCEPT)
_COMPARISONS = ("<", ">", "<=", ">=", "==", "!=")
_NAMES = {Kind.NEW: "'new'", Kind.DELETE: "'delete'", Kind.GOTO: "'goto'", Kind.ASM: "'asm'"}


def unsupported(node: Node) -> SourceError:
    advice = "Use a local variable, a std::vector or a tensor." if node.kind in (Kind.NEW, Kind.DELETE) else ""
    name = _NAMES.get(node.kind, f"this construct ({node.kind_name})")
    return refusal(f"{name} is not supported in a wrapper", advice or "Write this step another way, or in Python.")


def place(f: WrapperFrame, node: Node) -> Place:
    """That of a temporary, if it is no lvalue."""
    kind, operands = node.kind, node.operands
    if kind == Kind.PARENTHESES or is_substituted(node):
        return f.place(operands[-1])
    if kind == Kind.UNEXPOSED:
        return _implicit(f, node)
    if kind in (Kind.NAME, Kind.MEMBER):
        return _named(f, node)
    if kind == Kind.CALL:
        return f.call(node)
    if kind in CASTS:
        return _cast(f, node)
    if kind == Kind.SUBSCRIPT:
        base, index = operands if operands[0].type.is_pointer else operands[::-1]
        return Place(f.value(base), f.value(index))
    if kind == Kind.UNARY:
        return _unary(f, node)
    if kind in (Kind.BINARY, Kind.COMPOUND_ASSIGNMENT):
        return _binary(f, node)
    if kind == Kind.CONDITIONAL:
        test, first, second = operands
        if is_lvalue(node):
            return Place(f"({f.place(first).reference} if {f.value(test)} else {f.place(second).reference})")
        return temporary(f"({f.value(first)} if {f.value(test)} else {f.value(second)})")
    return temporary(_rvalue(f, node))


def _rvalue(f: WrapperFrame, node: Node) -> str:
    kind = node.kind
    if kind in _LITERALS:
        return _constant(node)
    if kind == Kind.STRING and node.name.startswith('"'):
        return f"Text({codecs.escape_decode(node.name[1:-1].encode())[0].decode(errors='replace')!r})"
    if kind in (Kind.NULLPTR, Kind.GNU_NULL):
        return "None"
    if kind == Kind.THIS:
        return f"address({this(f).reference}, 0)"
    if kind == Kind.LAMBDA:
        return objects.closure(f, node, lambda variable: _variable(f, variable), this)
    if kind in (Kind.BRACES, Kind.COMPOUND_LITERAL):
        return f.initial(node.type, node if kind == Kind.BRACES else node.operands[-1])
    if kind == Kind.THROW and node.operands:
        return f"fail({f.value(node.operands[0])}, 'an exception is thrown here')"
    raise unsupported(node)


def _constant(node: Node) -> str:
    number = node.evaluate()
    if number is None:
        raise unsupported(node)
    return literal(number, node.type)


def _implicit(f: WrapperFrame, node: Node) -> Place:
    operands, target = node.operands, node.type
    if len(operands) > 1 or (len(operands) == 1 and len(node.children) > 1):
        raise unsupported(node)
    if not operands:  # `float()`, `__is_same` and the like
        is_number = category(target) == "number" and node.evaluate() is not None
        return temporary(_constant(node) if is_number else objects.default(f, target))
    (operand,), source = operands, operands[0].type
    if source.is_array and target.is_pointer:
        named = operand.bare.referenced if operand.bare.kind == Kind.NAME else None
        if named and _is_on_the_device(named):
            return temporary(f"cast({f.place(operand).reference}, {element(target.pointee)}, None)")
        return temporary(f"decay({f.value(operand)})")
    if names_same_object(node) or target.is_aggregate or source.is_aggregate or source.is_void or target.is_void:
        return f.place(operand)
    return temporary(convert(f.value(operand), source, target))


def _cast(f: WrapperFrame, node: Node) -> Place:
    operand, target = node.operands[-1], node.type
    source = operand.type
    if target.is_void:
        return temporary(f.value(operand))
    if operand.kind == Kind.BRACES:
        return temporary(f.initial(target, operand))
    if offset_within(source, target) is not None or offset_within(target, source) is not None:
        return f.place(operand)
    if is_lvalue(node) or target.is_aggregate:
        raise refusal(f"reading '{source}' as '{target}' is not supported in a wrapper", "Convert the value.")
    return temporary(convert(f.value(operand), source, target))


# Names


def this(f: WrapperFrame) -> Place:
    if f.closure is None:
        return Place("this")
    if f.closure.this is None:
        raise refusal("cannot tell what this lambda captures", "Name each capture.")
    held = objects.captured(f.closure.this)
    return Place(held.value) if f.closure.this.type.is_pointer else held


def object_of(f: WrapperFrame, member: Node) -> Place:
    if not member.operands:
        return this(f)
    base = member.operands[0]
    return Place(f.value(base)) if base.type.is_pointer else f.place(base)


def _named(f: WrapperFrame, node: Node) -> Place:
    named = node.referenced
    if named is None:
        raise unsupported(node)
    if named.kind == Kind.ENUM_CONSTANT:
        return temporary(literal(named.evaluate() or 0, node.type))
    if named.kind in FUNCTIONS:
        return temporary(f.file.kernel(named) if kind_of(named) == "kernel" else f.file.function(named))
    if named.kind != Kind.FIELD:
        return _variable(f, named)
    if named.name == "__x":  # the one field of a 16-bit float
        return object_of(f, node)
    owner = node.operands[0].type if node.operands else None
    if owner and category(owner.pointee if owner.is_pointer else owner) == "sequence":
        return Place(object_of(f, node).value, str(int(named.name == "second")))
    field = Place(object_of(f, node).value, repr(named.name))
    return Place(field.value) if named.type.is_reference else field


def _is_on_the_device(variable: Node) -> bool:
    is_marked = variable.child(Kind.CONSTANT) or variable.child(Kind.DEVICE)
    return bool(is_marked) and not (variable.type.const and variable.initializer)


def _variable(f: WrapperFrame, variable: Node) -> Place:
    if variable in f.variables:
        return f.variables[variable]
    if f.closure and variable in f.closure.variables:
        field = f.closure.variables[variable]
        return Place(objects.captured(field).value) if field.type.is_reference else objects.captured(field)
    if variable.kind != Kind.VARIABLE:
        raise refusal(f"'{variable.name}' cannot be used here")
    variable = variable if variable.initializer else variable.definition or variable
    f.file.soundness.require(variable)
    type, initializer = variable.type, variable.initializer
    if _is_on_the_device(variable):
        return Place(f"variable({variable.qualified_name!r}, {element(type)})")
    if type.const and initializer and category(type) == "number" and (number := variable.evaluate()) is not None:
        return temporary(literal(number, type))
    if variable.ask("Cursor_hasVarDeclGlobalStorage") == 1:
        return Place(f.file.static(variable))
    if initializer is None:
        raise refusal(f"'{variable.name}' cannot be used here")
    found = f.initial(type, initializer)  # a constant, which a lambda may use without capturing it
    return Place(found) if type.is_reference else temporary(found)


# Operators


def _arithmetic(operator: str, first: str, second: str, left: Type, right: Type) -> str:
    """The result has the left operand's type, unless that is an integer that is added to a pointer."""
    if category(left) == "pointer" or category(right) == "pointer":
        if operator in ("==", "!=") and "None" in (first, second):
            return f"({first} {'is' if operator == '==' else 'is not'} {second})"
        if operator in _COMPARISONS or (left.is_pointer and right.is_pointer):
            return f"({first} {operator} {second})"
        pointer, count = (first, second) if left.is_pointer else (second, first)
        return f"advance({pointer}, {'-' if operator == '-' else ''}{count})"
    scalar = number_type(left)
    if operator in _COMPARISONS:
        return f"{'bool' if scalar.is_float else ''}({first} {operator} {second})"
    if operator == "/" and scalar.is_float:
        return fitted(f"divide({first}, {second})", scalar)
    if operator in ("/", "%") and scalar.is_signed:
        return f"{'quotient' if operator == '/' else 'remainder'}({first}, {second})"
    text = f"{first} {'//' if operator == '/' else operator} {second}"
    return f"wrap({text}, {8 * scalar.size}, {scalar.is_signed})" if operator == "<<" else fitted(text, scalar)


def _binary(f: WrapperFrame, node: Node) -> Place:
    (left, right), operator = node.operands, node.operator
    if operator == ",":
        return Place(f"({f.value(left)}, {f.place(right).reference})[1]")
    if operator in ("&&", "||"):
        return temporary(f"({f.value(left)} {'and' if operator == '&&' else 'or'} {f.value(right)})")
    if operator == "=":
        return Place(f"assign({f.value(right)}, {f.place(left).reference})")
    if node.kind == Kind.BINARY:
        if operator in (".*", "->*", "<=>"):
            raise unsupported(node)
        return temporary(_arithmetic(operator, f.value(left), f.value(right), left.type, right.type))
    operator, target, operand = operator[:-1], f.file.fresh("target"), f.file.fresh("operand")
    computed = left.type if left.type.is_pointer or operator in ("<<", ">>") else right.type
    result = _arithmetic(operator, convert(f"{target}[0]", left.type, computed), operand, computed, right.type)
    before = f"({operand} := {f.value(right)}), ({target} := {f.place(left).reference})"
    return Place(f"({before}, assign({convert(result, computed, left.type)}, {target}))[2]")


def _unary(f: WrapperFrame, node: Node) -> Place:
    operator, (operand,) = node.operator, node.operands
    if operator in ("+", "__extension__") or (operator in "*&" and (node.type.is_function or operand.type.is_function)):
        return temporary(f.value(operand))
    if operator == "*":
        return Place(f.value(operand))
    if operator == "&":
        return temporary(f"address({f.place(operand).reference}, 0)")
    if operator == "!":
        return temporary(f"(not {f.value(operand)})")
    if operator in ("-", "~"):
        return temporary(fitted(f"{operator}{f.value(operand)}", number_type(node.type)))
    if operator not in ("++x", "--x", "x++", "x--"):
        raise unsupported(node)
    target, old, type = f.file.fresh("target"), f.file.fresh("old"), operand.type
    if type.is_pointer:
        new = f"advance({old}, {operator[1]}1)"
    elif (scalar := number_type(type)).is_integer and scalar.size < I32.size:
        new = f"wrap({old} {operator[1]} 1, {8 * scalar.size}, {scalar.is_signed})"
    else:
        new = fitted(f"{old} {operator[1]} 1", scalar)
    steps = f"(({old} := ({target} := {f.place(operand).reference})[0]), assign({new}, {target}))"
    return temporary(f"{steps}[0]") if operator.startswith("x") else Place(f"{steps}[1]")
