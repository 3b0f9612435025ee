"""The signatures that Clad gives to a function's two kinds of custom derivative."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import NamedTuple

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.declarations import kind_of
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.calls import has_this

_OPERATOR_NAMES = {
    **{"+": "plus", "-": "minus", "*": "star", "/": "slash", "=": "equal", "()": "call", "[]": "subscript"},
    **{"+=": "plus_equal", "-=": "minus_equal", "*=": "star_equal", "/=": "slash_equal"},
}


class RuleParameter(NamedTuple):
    """A parameter of the function, `this` included."""

    name: str
    type: Type
    is_this: bool = False
    spelling: str = ""

    @property
    def is_pointer(self) -> bool:
        return self.is_this or self.type.is_pointer

    @property
    def target(self) -> Type:
        """The type that has a derivative."""
        return self.type.pointee if self.type.is_pointer or self.type.is_reference else self.type

    def is_taken_by(self, parameter: Type) -> bool:
        if self.is_pointer:
            return parameter.is_pointer and parameter.pointee.plain is self.target.plain
        return parameter.referent.plain is self.target.plain

    def has_adjoint(self, parameter: Type) -> bool:
        return parameter.is_pointer and parameter.pointee.plain is self.target.plain and not parameter.pointee.const

    def has_tangent(self, parameter: Type) -> bool:
        is_written = self.type.is_reference and not self.target.const
        return self.is_taken_by(parameter) and (parameter.is_reference or not is_written)


def inputs_of(function: Node) -> list[RuleParameter]:
    pairs = enumerate(zip(function.arguments, function.type.parameters, strict=True))
    inputs = [RuleParameter(parameter.name or f"arg{at}", type, False, str(type)) for at, (parameter, type) in pairs]
    if has_this(function) and function.parent:
        spelling = f"{'const ' if function.ask('CXXMethod_isConst') else ''}{function.parent.type}*"
        inputs.insert(0, RuleParameter("self", function.parent.type, True, spelling))
    return inputs


class Rule(ABC):
    """What a custom derivative of `function` must look like."""

    kind: str

    def __init__(self, function: Node) -> None:
        self.function, self.inputs, self.result = function, inputs_of(function), function.type.result
        symbol = function.name.removeprefix("operator")
        base = f"operator_{_OPERATOR_NAMES[symbol]}" if symbol in _OPERATOR_NAMES else function.name
        self.name = f"{base}_{self.kind}"
        self.scopes = function.scopes if function.kind == Kind.FUNCTION else ("class_functions",)

    @abstractmethod
    def derivatives(self) -> list[tuple[str, str]]:
        """The type and name of each parameter that follows the function's own."""

    @abstractmethod
    def returned(self) -> str: ...

    @abstractmethod
    def fits(self, signature: Type) -> bool: ...

    @staticmethod
    @abstractmethod
    def pairs_up(parameter: RuleParameter, derivative: Type, /) -> bool: ...

    def parameters(self) -> list[tuple[str, str]]:
        pairs = [*((one.spelling, one.name) for one in self.inputs), *self.derivatives()]
        return [(re.sub(r" (?=[*&])", "", type), name) for type, name in pairs]

    def begins(self, given: list[Type]) -> bool:
        """Whether these parameters start with the function's own."""
        return len(given) >= len(self.inputs) and all(map(RuleParameter.is_taken_by, self.inputs, given))

    def could_fit_another(self, given: list[Type]) -> bool:
        count = len(given) // 2
        pairs = zip(given[:count], given[len(given) - count :], strict=True)
        return count > 0 and not self.begins(given) and all(self.pairs_up(RuleParameter("", x), d) for x, d in pairs)

    def advice(self) -> str:
        """The declaration to write; nothing if the function cannot have one."""
        function = self.function
        is_plain = function.kind in (Kind.FUNCTION, Kind.METHOD) and kind_of(function) != "kernel"
        if (function.parent and function.parent.is_lambda) or not is_plain or not self.name.isidentifier():
            return ""
        space = "__device__ " if kind_of(function) == "device" else ""
        parameters = ", ".join(f"{type} {name}" for type, name in self.parameters())
        return (
            f"Write a custom derivative for '{function.name}':\n"
            f"    namespace {'::'.join(('clad', 'custom_derivatives', *self.scopes))} {{\n"
            f"    {space}{self.returned()} {self.name}({parameters});\n"
            "    }"
        )


class PullbackRule(Rule):
    kind = "pullback"
    pairs_up = staticmethod(RuleParameter.has_adjoint)

    def derivatives(self) -> list[tuple[str, str]]:
        name = "d_result" if any(one.name == "y" for one in self.inputs) else "d_y"
        seed = [] if self.result.is_void else [(str(self.result.referent.plain), name)]
        return [*seed, *((f"{one.target.plain}*", f"d_{one.name}") for one in self.inputs)]

    def returned(self) -> str:
        return "void"

    def fits(self, signature: Type) -> bool:
        given, count = signature.parameters, len(self.inputs)
        if len(given) != 2 * count + (not self.result.is_void) or not signature.result.is_void:
            return False
        has_seed = self.result.is_void or given[count].referent.plain is self.result.referent.plain
        return (
            has_seed
            and self.begins(given)
            and all(map(RuleParameter.has_adjoint, self.inputs, given[len(given) - count :]))
        )


class PushforwardRule(Rule):
    kind = "pushforward"
    pairs_up = staticmethod(RuleParameter.has_tangent)

    def derivatives(self) -> list[tuple[str, str]]:
        return [(one.spelling, f"d_{one.name}") for one in self.inputs]

    def returned(self) -> str:
        return "void" if self.result.is_void else f"clad::ValueAndPushforward<{self.result}, {self.result}>"

    def fits(self, signature: Type) -> bool:
        given, count, pair = signature.parameters, len(self.inputs), signature.result
        if len(given) != 2 * count or not self.begins(given):
            return False
        parts = [field.type.plain for field in pair.fields] if pair.is_record else []
        returns_both = pair.is_void if self.result.is_void else parts == [self.result.plain] * 2
        return returns_both and all(map(RuleParameter.has_tangent, self.inputs, given[count:]))
