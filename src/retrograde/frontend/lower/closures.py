"""Makes a lambda's closure."""

from __future__ import annotations

from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.copying import copy_object
from retrograde.frontend.lower.frame import Closure, Frame, Lvalue


def closure_of(node: Node) -> Closure:
    """A closure's fields have no names, but each has the location of the first mention of what it holds."""
    mentions: dict[int, list[Node]] = {}
    for inner in node.walk() if node.type.fields else ():
        named = inner.referenced if inner.kind in (Kind.NAME, Kind.VARIABLE_REF) else None
        if named and named.kind in (Kind.VARIABLE, Kind.PARAMETER, Kind.UNEXPOSED_DECL):
            mentions.setdefault(inner.location.identity, []).append(named)
    variables: dict[Node, Node] = {}
    this = None
    for field in node.type.fields:
        if variable := next((one for one in mentions.get(field.location.identity, ()) if one not in variables), None):
            variables[variable] = field
        else:
            this = field
    return Closure(variables, this)


def capture(f: Frame, target: Lvalue, node: Node) -> None:
    closure = closure_of(node)
    held = {field: variable for variable, field in closure.variables.items()}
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
    f.program.closures[target.type.plain] = closure
