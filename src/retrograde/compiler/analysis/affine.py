"""Integer values as polynomials over the values that are not sums or products."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Value, const
from retrograde.ir.ops import Apply, applied
from retrograde.ir.types import I64, UNSIGNED, Scalar

_MOST_TERMS = 24
_MOST_FACTORS = 6
_DIVISIONS = ("div", "exact_div")  # seen through where the divisor divides each term

Monomial = tuple[Value, ...]


class Polynomial:
    """Whole coefficients by product of atoms. Terms keep the order in which they arose, so output is repeatable."""

    def __init__(self, terms: Mapping[Monomial, int] | None = None) -> None:
        self.terms = {monomial: factor for monomial, factor in (terms or {}).items() if factor}

    @staticmethod
    def of(item: Polynomial | Value | int) -> Polynomial:
        if isinstance(item, Polynomial):
            return item
        return Polynomial({(): item} if isinstance(item, int) else {(item,): 1})

    @staticmethod
    def sum(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
        total: dict[Monomial, int] = {}
        for monomial, factor in terms:
            total[monomial] = total.get(monomial, 0) + factor
        return Polynomial(total)

    def __iter__(self) -> Iterator[tuple[Monomial, int]]:
        return iter(self.terms.items())

    def __add__(self, other: Polynomial | int) -> Polynomial:
        total = dict(self.terms)
        for monomial, factor in Polynomial.of(other).terms.items():
            total[monomial] = total.get(monomial, 0) + factor
        return Polynomial(total)

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + other * -1

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        if isinstance(other, int):
            return Polynomial({monomial: factor * other for monomial, factor in self.terms.items()})
        pairs = ((a + b, x * y) for a, x in self for b, y in other)
        return Polynomial.sum((tuple(sorted(atoms, key=_serial)), factor) for atoms, factor in pairs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    @property
    def constant(self) -> int:
        return self.terms.get((), 0)

    @property
    def atoms(self) -> list[Value]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    def replaced(self, atom: Value, meaning: Polynomial) -> Polynomial:
        total = Polynomial()
        for atoms, factor in self:
            term = Polynomial({tuple(other for other in atoms if other is not atom): factor})
            for _ in range(atoms.count(atom)):
                term *= meaning
            total += term
        return total

    def lesser_of(self) -> Value | None:
        """A `min` that it adds, or a `max` that it subtracts. It is the lesser of what it is at the two operands."""
        for atoms, factor in self:
            is_alone = len(atoms) == 1 and sum(atoms[0] in others for others in self.terms) == 1
            if is_alone and applied(atoms[0], "min" if factor > 0 else "max"):
                return atoms[0]
        return None

    def __bool__(self) -> bool:
        return bool(self.terms)

    def build(self, b: Builder, type: Scalar, value_of: Callable[[Value], Value] = lambda atom: atom) -> Value:
        """The code that computes it in `type`."""
        total: Value = const(type, 0)
        for atoms, factor in self:
            term: Value = const(type, factor)
            for atom in atoms:
                term = b.apply("mul", term, b.cast(value_of(atom), type))
            total = b.apply("add", total, term)
        return total

    def where(self, wanted: Callable[[Monomial], bool]) -> Polynomial:
        return Polynomial({monomial: factor for monomial, factor in self if wanted(monomial)})


def _serial(value: Value) -> int:
    return value.serial


class Fits(NamedTuple):
    """The claim that a polynomial stays within a type, so that the code that computes it never wraps."""

    polynomial: Polynomial
    type: Scalar


class _Expansion(NamedTuple):
    polynomial: Polynomial
    exact: bool  # otherwise it equals the value only modulo the type's range
    provided: tuple[Fits, ...] = ()


class Polynomials:
    """Signed arithmetic is taken not to overflow, as C++ allows. Unsigned arithmetic and narrowing may wrap."""

    def __init__(self, whole: Callable[[Value], bool] = lambda value: False) -> None:
        self.whole = whole  # values to keep as atoms
        self.forms: dict[Value, _Expansion] = {}

    def of(self, value: Value) -> Polynomial:
        """Equal to `value` where nothing wraps."""
        return self.form(value).polynomial

    def conditions(self, value: Value) -> tuple[Fits, ...]:
        """What must hold for nothing to wrap."""
        polynomial, exact, provided = self.form(value)
        return provided if exact else (*provided, Fits(polynomial, value.type))

    def form(self, value: Value) -> _Expansion:
        stack = [value]
        while stack:
            top = stack[-1]
            missing = [] if top in self.forms else [part for part in self.parts(top) if part not in self.forms]
            if missing:
                stack += missing
            elif stack.pop() not in self.forms:
                self.forms[top] = self.combine(top)
        return self.forms[value]

    def parts(self, value: Value) -> list[Value]:
        op = value.op
        if not isinstance(op, Apply) or self.whole(value) or not all(map(_is_index, (value, *op.operands))):
            return []
        by = op.operands[-1].value if isinstance(op.operands[-1], Const) else -1
        scales = 0 <= by < 63 if op.function == "shl" else op.function in _DIVISIONS and by > 0
        return op.operands if scales or op.function in ("add", "sub", "mul", "neg", "cast") else []

    def combine(self, value: Value) -> _Expansion:
        if isinstance(value, Const):
            signed = int(value.value)
            if value.type is UNSIGNED[value.type.size] and value.type.size >= 4 and signed > value.type.highest // 2:
                signed -= value.type.highest + 1  # `i + 0xffffffffu` means `i - 1`
            return _Expansion(Polynomial.of(signed), signed == value.value)
        parts, op = self.parts(value), value.op
        if not parts or not isinstance(op, Apply):
            return _Expansion(Polynomial.of(value), exact=True)
        forms = [self.forms[part] for part in parts]
        first, last = forms[0].polynomial, forms[-1].polynomial
        provided = tuple(dict.fromkeys(claim for form in forms for claim in form.provided))
        if op.function == "cast":
            source = parts[0].type
            if value.type.size > source.size:
                return _Expansion(first, value.type is I64 or not source.is_signed, self.conditions(parts[0]))
            return _Expansion(first, False, provided)
        if op.function in _DIVISIONS:
            may_wrap = not forms[0].exact and value.type.size < 8
            if may_wrap or last.constant <= 0 or any(factor % last.constant for _, factor in first):
                return _Expansion(Polynomial.of(value), exact=True)
            quotient = Polynomial({atoms: factor // last.constant for atoms, factor in first})
            return _Expansion(quotient, True, self.conditions(parts[0]))
        if op.function in ("add", "sub"):
            result = first + last if op.function == "add" else first - last
        else:
            result = first * (last if op.function == "mul" else -1 if op.function == "neg" else 1 << last.constant)
        if len(result.terms) + len(provided) > _MOST_TERMS or any(len(term) > _MOST_FACTORS for term in result.terms):
            return _Expansion(Polynomial.of(value), exact=True)
        exact = value.type.is_signed and op.function != "shl" and all(form.exact for form in forms)
        return _Expansion(result, exact, provided)


def _is_index(value: Value) -> bool:
    return value.type.is_integer and value.type.size >= 4
