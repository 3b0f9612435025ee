"""Reads the names by which users pick a function: `ns::k`, `k<auto, 4>`, `f(float, int)`."""

from __future__ import annotations

import re
from typing import NamedTuple

from retrograde.errors import Error
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.deduction import Candidate, Deduced, Expected
from retrograde.ir.types import BF16, F16, Scalar

_TEMPLATE_PARAMETERS = (Kind.TYPE_PARAMETER, Kind.VALUE_PARAMETER, Kind.TEMPLATE_PARAMETER)
_WRAPPED_SCALARS = {"__half": F16, "__nv_bfloat16": BF16, "c10::Half": F16, "c10::BFloat16": BF16}


class Name(NamedTuple):
    base: str
    arguments: tuple[str, ...] | None  # a template's
    selector: str  # an overload's parameter types, in their parentheses

    @property
    def without_selector(self) -> str:
        return self.base if self.arguments is None else f"{self.base}<{', '.join(self.arguments)}>"


def _split_off(text: str, opening: str, closing: str) -> tuple[str, str]:
    """The text before the brackets that end it, and those brackets."""
    if not text.endswith(closing):
        return text, ""
    depth = 0
    for at in reversed(range(len(text))):
        depth += (text[at] == closing) - (text[at] == opening)
        if depth == 0:
            return text[:at].strip(), text[at:]
    return text, ""


def _split_at_commas(text: str) -> tuple[str, ...]:
    parts, depth = [""], 0
    for character in text:
        depth += (character in "<([") - (character in ">)]")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return tuple(part.strip() for part in parts) if text.strip() else ()


def parse_name(text: str) -> Name:
    if re.search(r"""[;{}#"\\\n\0]|//|/\*""", text):
        raise Error(f"{text!r} is not the name of a function")
    rest, selector = _split_off(text.strip().removeprefix("::"), "(", ")")
    base, brackets = _split_off(rest, "<", ">")
    return Name(base, _split_at_commas(brackets[1:-1]) if brackets else None, selector)


def selector_of(function: Node) -> str:
    return f"({', '.join(parameter.written_type for parameter in function.arguments)})"


def selects(selector: str, function: Node) -> bool:
    spellings = (selector_of(function), f"({', '.join(map(str, function.type.parameters))})")
    return "".join(selector.split()) in ("".join(spelling.split()) for spelling in spellings)


def template_parameters(template: Node) -> list[Node]:
    return [child for child in template.children if child.kind in _TEMPLATE_PARAMETERS]


def candidate(function: Node, name: Name, is_overloaded: bool) -> Candidate | None:
    """None for a template that needs arguments which no call can decide."""
    parameters = tuple(_expected(parameter, at) for at, parameter in enumerate(function.arguments))
    selector = selector_of(function) if is_overloaded else ""
    if function.kind != Kind.FUNCTION_TEMPLATE:
        return Candidate(name.base, parameters, None, selector)
    given = name.arguments or ()
    arguments: list[str | Deduced] = []
    for at, parameter in enumerate(template_parameters(function)):
        default = parameter.printed.partition("=")[2].strip()
        positions = _positions_made_of(parameter, function)
        if at < len(given) and given[at] != "auto":
            arguments.append(given[at])
        elif positions:
            arguments.append(Deduced(parameter.name, positions, default))
        elif at >= len(given) and (default or "..." in parameter.printed):
            break
        else:
            return None
    return Candidate(name.base, parameters, (*arguments, *given[len(arguments) :]), selector)


def _positions_made_of(parameter: Node, template: Node) -> tuple[int, ...]:
    """The function's parameters that are a `T`, point to one, or are a `complex<T>`, an accessor or the like."""

    def is_made_of(type: Type) -> bool:
        type = type.referent
        type = (type.pointee if type.is_pointer else type).innermost.plain
        return any(part.plain is parameter.type for part in (type, *type.template_arguments[:1]))

    if parameter.kind != Kind.TYPE_PARAMETER:
        return ()
    return tuple(at for at, node in enumerate(template.arguments) if is_made_of(node.type))


def _expected(parameter: Node, at: int) -> Expected:
    type = parameter.type
    is_array = type.is_pointer or (type.is_reference and not type.pointee.const) or "Accessor" in str(type)
    target = (type.pointee if type.is_pointer or type.is_reference else type).innermost.plain
    scalar: Scalar | None = target.scalar or _WRAPPED_SCALARS.get(str(target))
    return Expected(parameter.name or f"arg{at}", is_array, scalar)
