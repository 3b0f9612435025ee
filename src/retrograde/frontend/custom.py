"""Finds a function's custom derivative, checks its signature, and adapts it to `Function.pullback`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from retrograde.errors import SourceError, Span
from retrograde.frontend.calls import has_this
from retrograde.frontend.declarations import Declarations, kind_of
from retrograde.frontend.flattening import Slot, call, flattened
from retrograde.frontend.kinds import Kind
from retrograde.frontend.layout import Layouts, count_leaves
from retrograde.frontend.memory import MAX_UNROLLED_LEAVES, Memory, held_as
from retrograde.frontend.tree import Node, Type
from retrograde.ir.core import Function, Region, Value, const
from retrograde.ir.ops import Shadow
from retrograde.ir.types import POINTER, PointerType, computed_as, leaves

_OPERATOR_NAMES = {
    **{"+": "plus", "-": "minus", "*": "star", "/": "slash", "=": "equal", "()": "call", "[]": "subscript"},
    **{"+=": "plus_equal", "-=": "minus_equal", "*=": "star_equal", "/=": "slash_equal"},
}


class Input(NamedTuple):
    """A parameter of the function, `this` included. Its adjoint is a pointer to `target`."""

    name: str
    type: Type
    is_this: bool = False

    @property
    def is_pointer(self) -> bool:
        return self.is_this or self.type.is_pointer

    @property
    def target(self) -> Type:
        return self.type.pointee if self.type.is_pointer or self.type.is_reference else self.type

    def is_taken_by(self, parameter: Type) -> bool:
        if self.is_pointer:
            return parameter.is_pointer and parameter.pointee.plain is self.target.plain
        return parameter.referent.plain is self.target.plain


def _inputs(function: Node) -> list[Input]:
    pairs = enumerate(zip(function.arguments, function.type.parameters, strict=True))
    inputs = [Input(parameter.name or f"arg{at}", type) for at, (parameter, type) in pairs]
    return [Input("self", function.parent.type, True), *inputs] if has_this(function) and function.parent else inputs


def _custom_name(function: Node) -> str:
    """Within `custom_derivatives`, as Clad names it."""
    symbol = function.name.removeprefix("operator")
    name = f"operator_{_OPERATOR_NAMES[symbol]}" if symbol in _OPERATOR_NAMES else function.name
    is_member = function.kind != Kind.FUNCTION
    return "::".join((*(["class_functions"] if is_member else function.scopes), f"{name}_pullback"))


def _parameter_list(function: Node) -> list[tuple[str, str]]:
    inputs, result = _inputs(function), function.type.result
    is_const = "const " * function.ask("CXXMethod_isConst")
    pairs = [(f"{is_const}{one.type}*" if one.is_this else str(one.type), one.name) for one in inputs]
    if not result.is_void:
        pairs.append((str(result.referent.plain), "d_result" if any(one.name == "y" for one in inputs) else "d_y"))
    pairs += [(f"{one.target.plain}*", f"d_{one.name}") for one in inputs]
    return [(re.sub(r" (?=[*&])", "", type), name) for type, name in pairs]


def advice_for(function: Node) -> str:
    """The custom derivative to write; nothing if the function cannot have one."""
    *namespaces, name = _custom_name(function).split("::")
    if function.kind not in (Kind.FUNCTION, Kind.METHOD) or not name.isidentifier() or _is_lambda(function):
        return ""
    if kind_of(function) == "kernel":
        return ""
    parameters = ", ".join(f"{type} {name}" for type, name in _parameter_list(function))
    return (
        f"Write a custom derivative for '{function.name}' that adds to each adjoint:\n"
        f"    namespace {'::'.join(('clad', 'custom_derivatives', *namespaces))} {{\n"
        f"    {'__device__ ' * (kind_of(function) == 'device')}void {name}({parameters});\n"
        "    }"
    )


def _is_lambda(function: Node) -> bool:
    return function.parent is not None and "(lambda at " in function.parent.name


def _fits(function: Node, pullback: Node) -> bool:
    inputs, result, given = _inputs(function), function.type.result, pullback.type.parameters
    if len(given) != 2 * len(inputs) + (not result.is_void) or not pullback.type.result.is_void:
        return False
    adjoints = given[len(given) - len(inputs) :]
    return (
        all(one.is_taken_by(type) for one, type in zip(inputs, given, strict=False))
        and (result.is_void or given[len(inputs)].referent.plain is result.referent.plain)
        and all(
            type.is_pointer and type.pointee.plain is one.target.plain and not type.pointee.const
            for one, type in zip(inputs, adjoints, strict=True)
        )
    )


class Finder:
    """A template must be instantiated by another parse: `wanted` has the C++ that does so, by the name of its probe."""

    def __init__(self, declarations: Declarations, layouts: Layouts, probed: dict[str, str]) -> None:
        self.declarations, self.soundness, self.parse = declarations, layouts.soundness, declarations.parse
        self.probed = probed
        self.wanted: dict[str, str] = {}

    def pullback_of(self, function: Node) -> Node | None:
        if not self.declarations.custom_namespaces or function.kind not in (Kind.FUNCTION, Kind.METHOD):
            return None
        name = _custom_name(function)
        is_library = self.parse.is_ours(function.first_declaration)
        names = [name, f"std::{name}"] if is_library else [name]
        candidates = [one for name in names for one in self.declarations.custom.get(name, ())]
        self._require_none_lost(name.rpartition("::")[2], candidates)
        plain = [one for one in candidates if one.kind != Kind.FUNCTION_TEMPLATE]
        for candidate in plain:
            if candidate.ask("isInvalidDeclaration"):
                self.soundness.require(candidate)
        found = next((one for one in plain if _fits(function, one)), None)
        templates = [one for one in candidates if one.kind == Kind.FUNCTION_TEMPLATE]
        if found is None and templates:
            found = self._instance(function, templates[0])
            if self.wanted:
                return None
        if found is None:
            self._require_meant_for_others(function, candidates, is_library)
        elif (
            kind_of(found) == "host" and (is_library or kind_of(function) == "device") and not self.parse.is_ours(found)
        ):
            raise SourceError(self.parse.span(found), f"'{found.name}' must be __device__", self._advice(function))
        return found

    def _advice(self, function: Node) -> str:
        advice = advice_for(function)
        return (
            advice
            if "__device__" in advice or kind_of(function) == "host"
            else advice.replace("void", "__device__ void", 1)
        )

    def _require_none_lost(self, name: str, candidates: list[Node]) -> None:
        """An error can make a declaration vanish from the tree."""
        for namespace in self.declarations.custom_namespaces if self.parse.errors and not candidates else ():
            errors = [error for error in self.parse.errors if self.parse.holds(namespace, error.position)]
            if errors and re.search(rf"\b{re.escape(name)}\b", self.parse.text(namespace)):
                raise self.soundness.explain(errors[0])

    def _instance(self, function: Node, template: Node) -> Node | None:
        pairs = _parameter_list(function)
        head = ", ".join(f"__rg_type<{type}> {name}" for type, name in pairs)
        given = ", ".join(name for _, name in pairs)
        explicit = function.template_arguments
        spellings = ["", *([f"<{', '.join(map(str, explicit))}>"] if explicit and None not in explicit else [])]
        for spelling in spellings:
            text = f"({head}) {{ ::{template.qualified_name}{spelling}({given}); }}"
            text = f"{'__device__ ' * (kind_of(template) == 'device')}void {{name}}{text}"
            probe = self.declarations.probes.get(self.probed.get(text, ""))
            if text not in self.probed:
                self.wanted[text] = f"__rg_pullback_{len(self.probed) + len(self.wanted)}"
            elif probe and not self.soundness.error_in(probe):
                instance = next((node.referenced for node in probe.walk() if node.kind == Kind.CALL), None)
                if instance and _fits(function, instance):
                    return instance
        return None

    def _require_meant_for_others(self, function: Node, candidates: list[Node], is_library: bool) -> None:
        """A pullback that does not fit is a mistake, unless it serves another overload or instance."""
        overloads = self.declarations.functions.get(function.qualified_name, [])
        has_siblings = is_library or function.template or function.kind == Kind.METHOD or len(overloads) > 1
        inputs = _inputs(function)
        for candidate in candidates:
            given = [parameter.type for parameter in candidate.arguments]
            begins_alike = len(given) >= len(inputs) and all(map(Input.is_taken_by, inputs, given))
            is_other = any(other.kind == Kind.FUNCTION and _fits(other, candidate) for other in overloads)
            if not is_other and not (has_siblings and not begins_alike and _is_well_formed(given)):
                self.soundness.require(candidate)
                cause = f"'{candidate.name}' does not have the signature of a pullback of '{function.display_name}'"
                raise SourceError(self.parse.span(candidate), cause, self._advice(function))


def _is_well_formed(parameters: list[Type]) -> bool:
    """Whether it could be the pullback of some function."""
    count = len(parameters) // 2
    pairs = zip(parameters[:count], parameters[len(parameters) - count :], strict=True)
    return count > 0 and all(d.is_pointer and d.pointee.plain is Input("", x).target.plain for x, d in pairs)


class Adapter:
    """Builds a function of scalars round the user's, so that objects passed by value need no adjoints in memory."""

    def __init__(self, layouts: Layouts, function: Node, span: Span | None) -> None:
        self.layouts, self.span = layouts, span
        self.inputs, self.result_type = _inputs(function), function.type.result
        self.slots = [self._slot(one) for one in self.inputs]
        result = self.result_type
        if result.is_reference or result.is_pointer:
            raise SourceError(span, "a function that returns a pointer or a reference cannot have a custom derivative")
        self.result = None if result.is_void else Slot("d_y", layouts.of(result), result.is_aggregate)

    def _slot(self, one: Input) -> Slot:
        if not one.is_pointer and (one.target.const or not one.type.is_reference):
            ctype = self.layouts.of(one.target)
            if count_leaves(ctype) <= MAX_UNROLLED_LEAVES:
                return Slot(one.name, ctype, one.type.is_reference or one.type.is_aggregate)
        return Slot(one.name, PointerType(None), False)

    def _params(self) -> list[Value]:
        return [value for slot in self.slots for value in slot.new_values()]

    def attach(self, outer: Function, inner: Function, pullback: Function, signature: Type) -> None:
        """Make `outer` run `inner` forwards and `pullback`, a function of type `signature`, backwards."""
        core = flattened(inner, self.slots, self.result, self._params())
        core.pullback = self._backward(pullback, signature)
        b = Memory(outer.body)
        params = list(outer.body.params)
        made = params.pop(0) if self.result and self.result.by_address else None
        arguments: list[Value] = []
        for slot, param in zip(self.slots, params, strict=True):
            arguments += b.load_leaves(param, slot.ctype) if slot.by_address else [param]
        results = call(b, core, arguments)
        if made and self.result:
            b.store_leaves(made, self.result.ctype, results)
        else:
            outer.body.yields = results

    def _backward(self, pullback: Function, signature: Type) -> Function:
        params = self._params()
        b = Memory(Region(params), pullback.span)
        wanted, values = iter(signature.parameters), iter(params)
        arguments: list[Value] = []
        adjoints: list[Value] = []
        for one, slot in zip(self.inputs, self.slots, strict=True):
            held = [next(values) for _ in leaves(slot.ctype)]
            shadows = [b.add(Shadow(value)).result if value.type is POINTER else const(value.type, 0) for value in held]
            type = next(wanted)
            if isinstance(slot.ctype, PointerType):
                by_value = not (one.is_pointer or type.is_reference or type.is_aggregate)
                arguments += b.load_leaves(held[0], self.layouts.of(type)) if by_value else held
                adjoints += shadows
            else:
                arguments.append(_passed(b, slot, type, iter(held)))
                adjoints.append(Slot(f"d_{slot.name}", slot.ctype, True).gather(b, iter(shadows)))
        if self.result:
            arguments.append(_passed(b, self.result, next(wanted), self._seeds(b, self.result)))
        call(b, pullback, arguments + adjoints)
        for slot, adjoint in zip(self.slots, adjoints, strict=True):
            found = [] if isinstance(slot.ctype, PointerType) else b.load_leaves(adjoint, slot.ctype)
            b.region.yields += [b.cast(value, computed_as(value.type)) for value in found if value.type.is_float]
        return Function(pullback.name, b.region, pullback.span)

    def _seeds(self, b: Memory, result: Slot) -> Iterator[Value]:
        for leaf in leaves(result.ctype, result.name):
            scalar = held_as(leaf)
            if scalar.is_float:
                b.region.params.append(Value(computed_as(scalar), leaf.path))
            yield b.cast(b.region.params[-1], scalar) if scalar.is_float else const(scalar, 0)


def _passed(b: Memory, slot: Slot, parameter: Type, values: Iterator[Value]) -> Value:
    return slot._replace(by_address=parameter.is_reference or parameter.is_aggregate).gather(b, values)
