"""Picks a template's arguments, or one of several overloads, from what a call passes. Plain data, for the cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from retrograde.errors import ArgumentError
from retrograde.ir.types import BF16, F16, F32, F64, I32, I64, U64, Scalar

_SPELLINGS = {F16: "__half", BF16: "__nv_bfloat16", I64: "long", U64: "unsigned long"}
_AUTHORITY = ("array", "scalar", "number")


class ArgumentKind(NamedTuple):
    """What a call passed for one parameter.

    A "scalar" is NumPy's, which has a type. A "number" is Python's, with the `scalar` BOOL, I32 (or I64) or F64: it
    decides only where nothing else does. "none" is a null pointer, and "other" a tuple, a dict or the like.
    """

    form: Literal["array", "scalar", "number", "none", "other"]
    scalar: Scalar | None = None


class Deduced(NamedTuple):
    """A template's type parameter, and the positions of the function's parameters that are made of it."""

    name: str
    positions: tuple[int, ...]
    default: str = ""


class Expected(NamedTuple):
    """A parameter, as far as overloads differ: whether it takes an array, and its type of scalar if that is fixed."""

    name: str
    is_array: bool
    scalar: Scalar | None


class Candidate(NamedTuple):
    """A function or a template. `selector`, a list of parameter types, tells it from its overloads."""

    name: str
    parameters: tuple[Expected, ...]
    template_arguments: tuple[str | Deduced, ...] | None = None
    selector: str = ""

    def full_name(self, kinds: Sequence[ArgumentKind]) -> str:
        if self.template_arguments is None:
            return self.name + self.selector
        texts = [item if isinstance(item, str) else self._deduce(item, kinds) for item in self.template_arguments]
        return f"{self.name}<{', '.join(texts)}>{self.selector}"

    def _deduce(self, parameter: Deduced, kinds: Sequence[ArgumentKind]) -> str:
        for form in _AUTHORITY:
            votes = {
                scalar: at for at in parameter.positions if kinds[at].form == form and (scalar := kinds[at].scalar)
            }
            if form == "number" and votes:
                return _spell(F64 if F64 in votes else max(votes, key=lambda scalar: scalar.size))
            if len(votes) > 1:
                got = " and ".join(f"'{self.parameters[at].name}' is {scalar.dtype}" for scalar, at in votes.items())
                raise ArgumentError(f"{self.name} needs one type for {parameter.name}, but {got}")
            if votes:
                return _spell(next(iter(votes)))
        if parameter.default:
            return parameter.default
        raise ArgumentError(
            f'the arguments do not decide {parameter.name} of {self.name}: name it, as in module["{self.name}<float>"]'
        )

    def distance(self, kinds: Sequence[ArgumentKind]) -> int | None:
        """How many conversions a call needs; None if it cannot be made."""
        if len(kinds) != len(self.parameters):
            return None
        costs = [_cost(expected, kind) for expected, kind in zip(self.parameters, kinds, strict=True)]
        if None in costs:
            return None
        return 2 * sum(cost for cost in costs if cost) + (self.template_arguments is not None)


def _spell(scalar: Scalar) -> str:
    return _SPELLINGS.get(scalar, scalar.cuda)


def _cost(expected: Expected, kind: ArgumentKind) -> int | None:
    if kind.form == "none":
        return 0 if expected.is_array else None
    if kind.form == "other":
        return 0 if expected.scalar is None and not expected.is_array else 4
    if expected.is_array and kind.form != "array":
        return None
    extra = 8 if kind.form == "array" and not expected.is_array else 0
    if expected.scalar is None or kind.scalar is None or expected.scalar is kind.scalar:
        return extra
    if kind.form == "array" or (kind.scalar.is_float and not expected.scalar.is_float):
        return None
    return 1 if (kind.scalar, expected.scalar) in ((F64, F32), (I32, I64), (I64, I32)) else 2


class Open(NamedTuple):
    """A name that picks one function only once the arguments are known."""

    candidates: tuple[Candidate, ...]
    kind: Literal["kernel", "device", "host"]

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.candidates[0].parameters)

    def resolve(self, kinds: Sequence[ArgumentKind]) -> str:
        """The full name of the function that a call with such arguments means."""
        first = self.candidates[0]
        if len(self.candidates) == 1:
            if len(kinds) != len(first.parameters):
                names = ", ".join(self.parameter_names)
                raise ArgumentError(f"{first.name} takes {len(first.parameters)} arguments ({names}), got {len(kinds)}")
            return first.full_name(kinds)
        fits = [(cost, one) for one in self.candidates if (cost := one.distance(kinds)) is not None]
        best = [one for cost, one in fits if cost == min(cost for cost, _ in fits)]
        if len(best) == 1:
            return best[0].full_name(kinds)
        choices = ", ".join(f'module["{one.name}{one.selector}"]' for one in best or self.candidates)
        problem = "several overloads" if best else "no overload"
        raise ArgumentError(f"the arguments fit {problem} of {first.name}: choose one of {choices}")
