"""The words for a NaN or an infinity in a gradient: the operation, its operands, and the usual cure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from retrograde.errors import Error, SourceError

if TYPE_CHECKING:
    from retrograde.compiler.autodiff.watch import Operation

_SYMBOLS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "rcp": "1 / {}",
    "fma": "{} * {} + {}",
}
_FLOOR = "put a floor under the operand, as in fmaxf(x, 1e-12f)"
_CURES = {
    rule: cure
    for rules, cure in {
        "sqrt": f"For a length, use hypotf or norm3df, whose slope at zero is zero. Otherwise {_FLOOR}",
        "rsqrt cbrt rcbrt log log2 log10 log1p lgamma tgamma y0 y1 yn": f"To avoid it, {_FLOOR}",
        "div rcp": "Keep the divisor from zero with a floor, as in fmaxf(x, 1e-12f), or branch round the division",
        "rhypot rnorm3d rnorm4d": "Put a floor under the length before dividing by it, as in fmaxf(length, 1e-12f)",
        "pow": "Put a floor under the base, as in fmaxf(x, 1e-12f)",
        "asin acos acosh atanh erfinv erfcinv normcdfinv": "Clamp the operand to just within the function's domain",
        "exp exp2 exp10 expm1 sinh cosh": "Subtract the maximum first, or clamp the operand",
        "cast": "Keep the value in a wider type, or scale it down",
    }.items()
    for rule in rules.split()
}
_INFINITE_OPERAND = "Use a large finite number, such as -1e30f, in place of the infinity, or branch round it"
_OVERFLOW = "Scale the values or the seeds down, or compute in a wider type"


class Culprit(NamedTuple):
    """One thread's operation, `result = f(operands)`, which turned `adjoint` into `term`."""

    site: Operation
    thread: str
    adjoint: float
    term: float
    result: float
    operands: Sequence[float]

    @property
    def call(self) -> str:
        site, numbers = self.site, [f"{value:.7g}" for value in self.operands]
        if site.rule in _SYMBOLS:
            return _SYMBOLS[site.rule].format(*(f"({text})" if text[0] == "-" else text for text in numbers))
        return f"{site.function}({', '.join(numbers)})" if numbers else site.function

    @property
    def names(self) -> str:
        named = {name: value for name, value in zip(self.site.operands, self.operands, strict=True) if name}
        return f", where {' and '.join(f'{name} = {value:.7g}' for name, value in named.items())}" if named else ""

    @property
    def cure(self) -> str:
        if any(map(math.isinf, self.operands)):
            return _INFINITE_OPERAND
        return _CURES.get(self.site.rule or "", _OVERFLOW)


def blame(kernel: str, culprit: Culprit, origin: Culprit | None, effect: str) -> SourceError:
    """`origin` is the forward's operation that made `culprit`'s operand a NaN or an infinity."""
    site = culprit.site
    if site.custom:
        cause = f"the custom derivative of '{site.custom}' makes {culprit.term} here, in {culprit.thread}"
        lines = [f"It computes {culprit.call}{culprit.names}."]
    else:
        assert site.by is not None
        operand = site.operands[site.by] or ("its operand" if len(site.operands) == 1 else f"operand {site.by + 1}")
        cause = f"the gradient of {kernel} makes {culprit.term} here, in {culprit.thread}"
        lines = [
            f"{culprit.call} = {culprit.result:.7g}{culprit.names}. "
            f"Its slope turns the adjoint {culprit.adjoint:.7g} into {culprit.term} for {operand}."
        ]
    if origin:
        lines = [f"{origin.call} = {origin.result}{origin.names}.", str(SourceError(site.span, cause)), *lines]
        cause = f"{kernel} itself makes {origin.result} here, in {origin.thread}, and that spoils its gradient"
    first = origin or culprit
    lines.append(f"{effect}.")
    if first.operands and not any(map(math.isnan, first.operands)):
        lines.append(f"{first.cure}.")
    if not site.custom:
        lines.append("If the function as a whole has a finite slope there, give it a custom derivative.")
    return SourceError(first.site.span, cause, "\n".join(lines))


def unexplained(kernel: str, effect: str) -> Error:
    return Error(f"a sum in the gradient of {kernel} overflows, though each term is finite. {effect}. {_OVERFLOW}.")
