"""Values as formulas of a launch's numbers and arrays. Equal formulas are one object.

An integer of 32 or 64 bits is a polynomial modulo its type's range, so it equals what the source computes even where
that wraps round. A load's index is cut to 32 bits, which is exact for the arrays that a contraction may read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from retrograde.compiler.analysis.flow import breadth_first
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, TRUE, Buffer, Const, Value, const
from retrograde.ir.numbers import Number
from retrograde.ir.types import BOOL, I32, I64, Scalar

_MOST_FORMULAS = 400_000  # a few seconds' worth
_MOST_TERMS = 64
_MOST_STEP = 1 << 12  # of a counter that is taken not to wrap round

Terms = Mapping[tuple["Formula", ...], int]


class NoContractionError(Exception):
    """The loop is then reversed as it is written."""


class Formula:
    """`function` is an `Apply`'s, or "literal", "leaf", "load", "polynomial" or "unknown".

    `subject` is the literal, the leaf's value or the loaded buffer. A polynomial's operands are the atoms of its
    `terms`, each of which is converted to its type as C++ would.
    """

    def __init__(
        self, function: str, type: Scalar, operands: tuple[Formula, ...], subject: Value | None, pinned: bool, at: int
    ) -> None:
        self.function, self.type, self.operands, self.subject, self.pinned = function, type, operands, subject, pinned
        self.serial = at
        self.size: int = 1 + sum(operand.size for operand in operands)  # written out as a tree
        self.number = subject.value if isinstance(subject, Const) else None
        self.terms: Terms = {(self,): 1} if self.number is None else {}

    @functools.cached_property
    def leaves(self) -> frozenset[Formula]:
        """With "unknown", if any part is."""
        if self.function in ("leaf", "unknown"):
            return frozenset([self])
        return frozenset().union(*(operand.leaves for operand in self.operands))

    def parts(self) -> list[Formula]:
        """Itself and all that it is made of, outermost first."""
        return list(breadth_first([self], lambda part: part.operands))

    @functools.cached_property
    def arrays(self) -> frozenset[Buffer]:
        own = [self.subject] if self.function == "load" and isinstance(self.subject, Buffer) else []
        return frozenset(own).union(*(operand.arrays for operand in self.operands))

    def __repr__(self) -> str:
        if self.function == "polynomial":
            return f"({' + '.join('*'.join(map(str, [factor, *atoms])) for atoms, factor in self.terms.items())})"
        return f"{self.subject or self.function}{list(self.operands) or ''}"


def is_index(type: Scalar) -> bool:
    return type.is_integer and type.size >= 4


def _wrapped(number: int, type: Scalar) -> int:
    half = 1 << 8 * type.size - 1
    return (number + half) % (2 * half) - half


def _serial(formula: Formula) -> int:
    return formula.serial


def product(left: Terms, right: Terms) -> Terms:
    return total({tuple(sorted(a + b, key=_serial)): x * y} for a, x in left.items() for b, y in right.items())


def total(polynomials: Iterable[Terms]) -> Terms:
    found: dict[tuple[Formula, ...], int] = {}
    for terms in polynomials:
        for atoms, factor in terms.items():
            found[atoms] = found.get(atoms, 0) + factor
    return found


class Formulas:
    def __init__(self) -> None:
        self.most = _MOST_FORMULAS
        self.made: dict[object, Formula] = {}
        self.results: dict[object, Formula] = {}
        self.multiple_of: dict[Formula, int] = {}  # each loop's counter is one of this, and is not negative
        self.unknown = self._make("unknown", BOOL)
        self.true, self.false = self.leaf(TRUE), self.leaf(FALSE)

    def start_anew(self) -> None:
        """Allows as many more as at first."""
        self.most = len(self.made) + _MOST_FORMULAS

    def _make(
        self,
        function: str,
        type: Scalar,
        operands: tuple[Formula, ...] = (),
        subject: Value | None = None,
        pinned: bool = False,
        terms: Terms | None = None,
    ) -> Formula:
        key = (function, type, frozenset(terms.items())) if terms else (function, type, operands, subject, pinned)
        if key not in self.made:
            if len(self.made) > self.most:
                raise NoContractionError
            made = self.made[key] = Formula(function, type, operands, subject, pinned, len(self.made))
            if terms:
                made.terms = terms
            elif made.number and is_index(type):
                made.terms = {(): _wrapped(int(made.number), type)}
        return self.made[key]

    def leaf(self, value: Value) -> Formula:
        return self._make("literal" if isinstance(value, Const) else "leaf", value.type, subject=value)

    def literal(self, number: Number, type: Scalar = I32) -> Formula:
        return self.leaf(const(type, number))

    def load(self, buffer: Buffer, type: Scalar, index: Formula) -> Formula:
        index = self.apply("cast", I32, index)
        return index if index is self.unknown else self._make("load", type, (index,), buffer)

    def polynomial(self, terms: Terms, type: Scalar = I32) -> Formula:
        terms = {atoms: wrapped for atoms, factor in terms.items() if (wrapped := _wrapped(factor, type))}
        atoms = tuple(dict.fromkeys(atom for monomial in terms for atom in monomial))
        if not atoms:
            return self.literal(terms.get((), 0), type)
        if terms == {atoms[:1]: 1} and atoms[0].type is type:
            return atoms[0]
        return self._make("polynomial", type, atoms, terms=terms) if len(terms) <= _MOST_TERMS else self.unknown

    def apply(self, function: str, type: Scalar, *operands: Formula, pinned: bool = False) -> Formula:
        key = (function, type, operands, pinned)
        if key not in self.results:
            self.results[key] = self._simpler(function, type, operands) or self._make(
                function, type, operands, pinned=pinned
            )
        return self.results[key]

    def _simpler(self, function: str, type: Scalar, operands: tuple[Formula, ...]) -> Formula | None:
        if function == "select":
            return self._select(type, *operands)
        if type is BOOL and function in ("and", "or"):
            deciding, neutral = (self.false, self.true) if function == "and" else (self.true, self.false)
            if deciding in operands or neutral in operands:
                return deciding if deciding in operands else operands[operands[0] is neutral]
        if self.unknown in operands:
            return self.unknown
        first = operands[0]
        if function == "cast" and first.type is type:
            return first
        if function == first.function == "not":
            return first.operands[0]
        literals = [operand.subject for operand in operands if isinstance(operand.subject, Const)]
        if len(literals) == len(operands):
            folded = Builder().apply(function, *literals, type=type)
            return self.leaf(folded) if isinstance(folded, Const) else None
        if is_index(type) and all(is_index(operand.type) for operand in operands):
            return self._on_integers(function, type, first, operands[-1])
        return None

    def _select(self, type: Scalar, condition: Formula, then: Formula, otherwise: Formula) -> Formula:
        if condition.function == "not":
            return self._select(type, condition.operands[0], otherwise, then)
        then, otherwise = self.given(then, condition, True), self.given(otherwise, condition, False)
        if condition.number is not None or then is otherwise:
            return then if condition.number else otherwise
        return condition if condition is self.unknown else self._make("select", type, (condition, then, otherwise))

    def given(self, formula: Formula, condition: Formula, truth: bool = True) -> Formula:
        """What it is where `condition` is `truth`."""
        if condition.function == "not":
            return self.given(formula, condition.operands[0], not truth)
        if formula.function != "select":
            return formula
        chooses = formula.operands[0] is condition or (truth and self._implies(condition, formula.operands[0]))
        return formula.operands[2 - truth] if chooses else formula

    def _implies(self, known: Formula, wanted: Formula) -> bool:
        """As `j < min(32, n - start)`, round the loop over a tile, does `start + j < n`, round the store to it."""
        if known.function != "lt" or wanted.function != "lt" or known.operands[0].type is not I32:
            return False
        if not is_index(type := wanted.operands[0].type) or type.size > I32.size:
            return False
        (place, limit), (index, end) = known.operands, (self.apply("cast", I32, each) for each in wanted.operands)
        if limit.function == "trips" and (limit.operands[0].number, limit.operands[2].number) == (0, 1):
            limit = limit.operands[1]
        elif limit.function == "max" and limit.operands[1].number == 0:
            limit = limit.operands[0]
        limits = limit.operands if limit.function == "min" else [limit]
        gaps = [self.apply("sub", I32, each, place) for each in limits]
        is_natural = self._phase(place, 1) and self._phase(index, 1)
        return bool(is_natural) and self.apply("sub", I32, end, index) in gaps

    def _on_integers(self, function: str, type: Scalar, left: Formula, right: Formula) -> Formula | None:
        by = int(right.number or 0)
        if function == "cast":
            return self._cast(left, type)
        if function in ("add", "sub"):
            signed = right.terms if function == "add" else product(right.terms, {(): -1})
            return self.polynomial(total([left.terms, signed]), type)
        if function in ("mul", "neg"):
            return self.polynomial(product(left.terms, right.terms if function == "mul" else {(): -1}), type)
        if function == "shl" and 0 < by < 8 * type.size:
            return self.polynomial(product(left.terms, {(): 1 << by}), type)
        if function == "div" and by > 0 and type is I64 and all(factor % by == 0 for factor in left.terms.values()):
            return self.polynomial({atoms: factor // by for atoms, factor in left.terms.items()}, type)
        divisor = 1 << by if function == "shr" and 0 < by < 31 else by * (function == "div")
        if divisor > 0 and self._phase(left, divisor) and not any(f % divisor for a, f in left.terms.items() if a):
            return self.polynomial({atoms: factor // divisor for atoms, factor in left.terms.items()}, type)
        if function == "and" and by > 0 and by & (by + 1) == 0:
            return self._phase(left, by + 1)
        return self._phase(left, by) if function == "rem" and by > 0 else None

    def _cast(self, value: Formula, type: Scalar) -> Formula | None:
        if type.size > value.type.size:
            return self.polynomial(value.terms, type) if value.function != "polynomial" else None
        if type.size == value.type.size:
            return self.polynomial(value.terms, type)

        def low(atom: Formula) -> Terms:
            is_widened = atom.function == "cast" and is_index(atom.operands[0].type)
            return (atom.operands[0] if is_widened else atom).terms

        return self._expanded(value.terms, low, type)

    def _phase(self, count: Formula, period: int) -> Formula | None:
        """The remainder of a sum of counters, if their multiples settle it: the stage of a double buffer."""
        for atoms, factor in count.terms.items():
            multiple = self.multiple_of.get(atoms[0]) if len(atoms) == 1 else None
            if not 0 <= factor <= _MOST_STEP or (atoms and (not multiple or factor * multiple % period)):
                return None
        return self.literal(count.terms.get((), 0) % period, count.type)

    def _expanded(self, terms: Terms, meaning: Callable[[Formula], Terms], type: Scalar) -> Formula:
        expanded = total(
            functools.reduce(product, map(meaning, atoms), {(): factor}) for atoms, factor in terms.items()
        )
        return self.unknown if any(self.unknown in atoms for atoms in expanded) else self.polynomial(expanded, type)

    def masked_product(self, factors: Sequence[Formula], type: Scalar) -> Formula:
        """A factor that is a condition masks it."""
        numbers = [self.apply("cast", type, factor) for factor in factors if factor.type is not BOOL]
        times: Callable[[Formula, Formula], Formula] = functools.partial(self.apply, "mul", type)
        result = functools.reduce(times, numbers or [self.literal(1.0, type)])
        for mask in dict.fromkeys(factor for factor in factors if factor.type is BOOL):
            result = self.apply("select", type, mask, result, self.literal(0.0, type))
        return result

    def remade(self, like: Formula, operands: Iterable[Formula]) -> Formula:
        """A load or an operation, on other operands."""
        if isinstance(like.subject, Buffer):
            return self.load(like.subject, like.type, *operands)
        return self.apply(like.function, like.type, *operands, pinned=like.pinned)

    def substitution(
        self, meanings: Mapping[Formula, Formula] | Callable[[Formula], Formula | None], exact: bool = False
    ) -> Callable[[Formula], Formula]:
        """If `exact`, an integer's meaning equals it as a whole number, and not only modulo its type's range."""
        meaning_of = meanings if callable(meanings) else meanings.get

        def terms_of(atom: Formula, type: Scalar) -> Terms:
            new = substitute(atom)
            return (new if exact and meaning_of(atom) else self.apply("cast", type, new)).terms

        @functools.cache
        def substitute(formula: Formula) -> Formula:
            if meaning := meaning_of(formula):
                return self.apply("cast", formula.type, meaning)
            if all(substitute(operand) is operand for operand in formula.operands):
                return formula
            if formula.function == "polynomial":
                return self._expanded(formula.terms, lambda atom: terms_of(atom, formula.type), formula.type)
            return self.remade(formula, map(substitute, formula.operands))

        return substitute
