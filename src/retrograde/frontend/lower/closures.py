"""Makes a lambda's closure."""

from __future__ import annotations

from collections import defaultdict

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import FUNCTIONS, Kind
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.copying import copy_object
from retrograde.frontend.lower.frame import Closure, Frame, Lvalue


def closure_called_by(method: Node) -> Closure | None:
    """None unless `method` is the body of a lambda that captures something."""
    record = method.parent
    if not (record and record.parent and record.type.fields and record.is_lambda):
        return None
    expression = record.parent.lambdas.get(record.type) if record.parent.kind in FUNCTIONS else None
    return closure_of(record.type, expression or method)  # outside a function, there is no variable to capture by name


def closure_of(type: Type, code: Node) -> Closure:
    """Its fields have no names. Each has the location of the first mention of what it holds, or of `y` in `[y = 1]`."""
    mentions: dict[int, list[Node]] = defaultdict(list)
    for inner in code.walk():
        named = inner.referenced if inner.kind in (Kind.NAME, Kind.VARIABLE_REF) else None
        if named and named.kind in (Kind.VARIABLE, Kind.PARAMETER, Kind.UNEXPOSED_DECL):
            for place in inner, named:
                mentions[place.location.identity].append(named)
    variables: dict[Node, Node] = {}
    this = None
    for field in type.fields:
        if variable := next((one for one in mentions[field.location.identity] if one not in variables), None):
            variables[variable] = field
        else:
            this = field
    return Closure(variables, this)


def capture(f: Frame, target: Lvalue, node: Node) -> None:
    held = {field: variable for variable, field in closure_of(node.type, node).variables.items()}
    for field in target.type.fields:
        kept, variable = f.field(target, field), held.get(field)
        if variable is None:
            source = f.this()
            if (field.type.pointee if field.type.is_pointer else field.type).plain is not source.type.plain:
                raise refusal("cannot tell what this lambda captures", "Name each capture.")
        elif variable.location.identity == field.location.identity and variable.initializer:  # `[y = x + 1]`
            f.initialize(kept, variable.initializer)
            continue
        elif found := f.variable(variable):
            source = found
        else:
            raise refusal(f"capturing '{variable.name}' is not supported")
        if field.type.is_reference or (variable is None and field.type.is_pointer):
            f.store(kept, source.address)
        else:
            copy_object(f, kept, source)
