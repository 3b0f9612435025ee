"""Sorts a product's variables into rows, columns, batches and those that are summed over.

The two factors share a batch's variables, and each has the rows' or the columns' to itself. So an index that both take
apart is first replaced by its parts. Variables that only ever appear together are then joined.

    x[i / n * K + k] * w[k * n + i % n]   ->   x[m * K + k] * w[k * n + c],  where m = i / n and c = i % n
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.contractions.building import FormulaBuilder, is_uniform
from retrograde.compiler.contractions.formulas import Formula, Formulas, NoContractionError, Terms, product, total
from retrograde.compiler.contractions.lattices import ProductAxis
from retrograde.compiler.contractions.sums import Lanes
from retrograde.compiler.passes.folding import FoldingBuilder
from retrograde.ir.core import Value, const
from retrograde.ir.types import I32, I64, Scalar

_MOST_DIVISIONS = 32
_MOST_KINDS = 10  # of factors, by their variables

Group = tuple[ProductAxis, ...]  # the fastest first


class Contraction(NamedTuple):
    """For each batch, row and column, the sum of `left * right`. The source need not make all of those sums."""

    left: Formula
    right: Formula
    batches: Group
    rows: Group
    columns: Group
    summed: Group


class ProductSpace:
    """Each change of variables keeps `factors`, and the `facts` that hold wherever a sum is made, true."""

    def __init__(self, formulas: Formulas, oracle: Oracle) -> None:
        self.formulas, self.oracle, self.b = formulas, oracle, FoldingBuilder()
        self.value = FormulaBuilder(self.b).of
        self.axes: dict[Formula, ProductAxis] = {}
        self.factors: list[Formula] = []
        self.facts: list[Formula] = []

    def add_axis(self, variable: Formula, count: Formula, places: Lanes = ()) -> None:
        """Of at most `count`, which earlier axes may decide."""
        if not is_uniform(count, self.oracle):
            count = self.formulas.leaf(self.b.cast(self.bounds(count)[1], I32))
        self.require(self.b.apply("le", self.b.cast(self.value(count), I64), I32.highest))
        self.axes[variable] = ProductAxis(variable, self.formulas.apply("cast", I32, count), places)

    def require(self, *conditions: Value) -> None:
        if not self.oracle.holds(self.b.all(conditions)):
            raise NoContractionError

    def bounds(self, formula: Formula) -> tuple[Value, Value]:
        """Its least and greatest value. No part of it wraps round, and it fits an `int`."""
        b, function = self.b, formula.function
        low: Value
        if is_uniform(formula, self.oracle):
            low = high = b.cast(self.value(formula), I64)
        elif formula in self.axes:
            return const(I64, 0), b.apply("sub", self.bounds(self.axes[formula].extent)[1], 1)
        elif function == "polynomial":
            ends = [self._term_bounds(atoms, factor) for atoms, factor in formula.terms.items()]
            low, high = b.sum(end for end, _ in ends), b.sum(end for _, end in ends)
        elif function in ("cast", "min", "max") and all(operand.type.is_integer for operand in formula.operands):
            lows, highs = zip(*map(self.bounds, formula.operands), strict=True)
            low, high = (b.apply(function, *each) if len(each) > 1 else each[0] for each in (lows, highs))
        elif function in ("div", "rem", "trips") and is_uniform(formula.operands[-1], self.oracle):
            (least, most), *stop, (by, _) = map(self.bounds, formula.operands)
            self.require(b.apply("lt", 0, by), b.apply("le", 0, by if stop else least))
            low = const(I64, 0)
            high = b.apply("trips", least, stop[0][1], by) if stop else b.apply("div", most, by)
            high = b.apply("sub", by, 1) if function == "rem" else high
        else:
            raise NoContractionError
        lowest, highest = max(formula.type.lowest, I32.lowest), min(formula.type.highest, I32.highest)
        self.require(b.apply("le", lowest, low), b.apply("le", high, highest))
        return low, high

    def _term_bounds(self, atoms: Sequence[Formula], factor: int) -> tuple[Value, Value]:
        b = self.b
        if abs(factor) > I32.highest:
            raise NoContractionError
        low: Value = const(I64, factor)
        high = low
        for atom in atoms:
            corners = [b.apply("mul", own, theirs) for own in (low, high) for theirs in self.bounds(atom)]
            low, high = (functools.reduce(functools.partial(b.apply, pick), corners) for pick in ("min", "max"))
            self.require(b.apply("le", I32.lowest, low), b.apply("le", high, I32.highest))
        return low, high

    def change(self, meanings: dict[Formula, Formula]) -> None:
        substitute = self.formulas.substitution(meanings, exact=True)
        self.factors, self.facts = [*map(substitute, self.factors)], [*map(substitute, self.facts)]

    def places(self, formula: Formula) -> Lanes:
        axes = [self.axes[leaf] for leaf in formula.leaves if leaf in self.axes]
        return tuple(
            self.formulas.substitution({axis.variable: axis.places[at % len(axis.places)] for axis in axes}, True)(
                formula
            )
            for at in range(max((len(axis.places) for axis in axes), default=1))
        )

    def kept(self, formula: Formula) -> frozenset[Formula]:
        """Its variables that are not summed over."""
        return frozenset(leaf for leaf in formula.leaves if leaf in self.axes and self.axes[leaf].places)

    def simplify(self) -> None:
        self.take_apart()
        self.change({v: self.formulas.literal(0) for v, axis in self.axes.items() if axis.extent.number == 1})
        while any(self.join(*pair) for pair in itertools.permutations(list(self.axes.values()), 2)):
            pass
        for fact in self.facts:
            self.tighten(fact)

    def require_computable(self, operands: Iterable[Formula]) -> None:
        for part in (part for operand in operands for part in operand.parts()):
            if part.function in ("div", "rem", "trips") and not part.type.is_float:  # it is made even where masked
                if not is_uniform(part.operands[-1], self.oracle):
                    raise NoContractionError
                self.require(self.b.apply("lt", 0, self.value(part.operands[-1])))
            if not part.operands and part not in self.axes and not part.subject:
                raise NoContractionError

    def contraction(self, type: Scalar) -> Contraction:
        self.simplify()
        left, right = (self.formulas.masked_product(side, type) for side in self.sides())
        self.require_computable([left, right])
        firsts, seconds = self.kept(left), self.kept(right)
        summed = [axis.variable for axis in self.axes.values() if not axis.places]
        along_sum = left if unit_axis(left) in summed or unit_axis(right) not in summed else right
        groups = [(firsts & seconds, left), (firsts - seconds, left), (seconds - firsts, right), (summed, along_sum)]
        return Contraction(left, right, *(self.ordered(variables, operand) for variables, operand in groups))

    def take_apart(self) -> None:
        passed: set[Formula] = set()
        for _ in range(_MOST_DIVISIONS):
            users = Counter(leaf for factor in self.factors if factor.type.is_float for leaf in self.kept(factor))
            divisions = (
                part
                for factor in self.factors
                for part in factor.parts()[::-1]
                if part not in passed and self.divisor(part) and any(users[leaf] > 1 for leaf in part.leaves)
            )
            divided = next((part for part in divisions if self.divide(part, passed) is not False), None)
            if divided is None:
                return

    def divisor(self, part: Formula) -> Formula | None:
        if len(part.operands) != 2 or not part.type.is_integer or not is_uniform(by := part.operands[1], self.oracle):
            return None
        number = int(by.number or 0)
        if part.function == "shr" and 0 < number < 31:
            return self.formulas.literal(1 << number)
        if part.function == "and" and 0 < number < I32.highest and number & (number + 1) == 0:
            return self.formulas.literal(number + 1)
        return by if part.function in ("div", "rem") and len(by.terms) == 1 else None

    def divide(self, part: Formula, passed: set[Formula]) -> bool:
        """Replaces a quotient or a remainder by what it is, or else makes variables of the two."""
        formulas, b, divisor = self.formulas, self.b, self.divisor(part)
        assert divisor
        dividend, by = (formulas.apply("cast", I32, each) for each in (part.operands[0], divisor))
        atoms = [atom for atoms in dividend.terms for atom in atoms if not is_uniform(atom, self.oracle)]
        if not all(atom in self.axes and self.axes[atom].places for atom in atoms) or len(by.terms) != 1:
            passed.add(part)
            return False
        whole, rest = self.parted(dividend, by.terms)
        self.require(*(b.apply("le", 0, self.bounds(each)[0]) for each in (part.operands[0], dividend, rest)))
        self.require(b.apply("lt", 0, self.bounds(divisor)[0]))
        is_quotient = part.function in ("div", "shr")
        if rest.number == 0 or self.is_below(rest, by):
            self.change({part: whole if is_quotient else rest})
            return True
        if shortened := self.shortened(rest, by):
            upper, unit, lower = shortened
            parts = [
                formulas.apply(function, I32, upper, formulas.polynomial(_quotient(by.terms, unit) or {}))
                for function in ("div", "rem")
            ]
            terms = [whole.terms, parts[0].terms] if is_quotient else [product(parts[1].terms, unit), lower.terms]
            self.change({part: formulas.polynomial(total(terms))})
            return True
        pivot = next(
            (a[0] for a, factor in rest.terms.items() if factor == 1 and len(a) == 1 and a[0] in self.axes), None
        )
        if pivot is None or sum(pivot in atoms for atoms in rest.terms) > 1:
            passed.add(part)
            return False
        high, low = (formulas.leaf(Value(I32, name)) for name in ("quotient", "remainder"))
        quotient, remainder = (formulas.apply(function, I32, rest, by) for function in ("div", "rem"))
        count = formulas.leaf(b.cast(b.apply("add", self.bounds(quotient)[1], 1), I32))
        self.axes[high] = ProductAxis(high, count, self.places(quotient))
        self.axes[low] = ProductAxis(low, by, self.places(remainder))
        meaning = total([product(high.terms, by.terms), low.terms, pivot.terms, product(rest.terms, {(): -1})])
        self.change({pivot: formulas.polynomial(meaning)})
        return True

    def parted(self, dividend: Formula, by: Terms) -> tuple[Formula, Formula]:
        """The quotient of the terms that `by` divides, and the other terms."""
        quotients = {atoms: _quotient({atoms: factor}, by) for atoms, factor in dividend.terms.items()}
        rest = {atoms: factor for atoms, factor in dividend.terms.items() if not quotients[atoms]}
        return self.formulas.polynomial(total(filter(None, quotients.values()))), self.formulas.polynomial(rest)

    def shortened(self, dividend: Formula, by: Formula) -> tuple[Formula, Terms, Formula] | None:
        """As `upper * unit + lower`, where `unit` divides `by` and exceeds `lower`. Only `upper` is then divided."""
        units = [{tuple(a for a in atoms if a not in self.axes): factor} for atoms, factor in dividend.terms.items()]
        for unit in sorted(units, key=lambda unit: [(-len(atoms), -factor) for atoms, factor in unit.items()]):
            if unit != {(): 1} and min(unit.values()) > 0 and _quotient(by.terms, unit):
                upper, lower = self.parted(dividend, unit)
                natural = self.b.all(self.b.apply("le", 0, self.bounds(each)[0]) for each in (upper, lower))
                if self.oracle.holds(natural) and self.is_below(lower, self.formulas.polynomial(unit)):
                    return upper, unit, lower
        return None

    def is_below(self, value: Formula, limit: Formula) -> bool:
        return self.oracle.holds(self.b.apply("lt", self.bounds(value)[1], self.bounds(limit)[0]))

    def join(self, low: ProductAxis, high: ProductAxis) -> bool:
        """If the two appear only as `low + extent * high`."""
        formulas, used = self.formulas, frozenset().union(*(factor.leaves for factor in self.factors))
        if bool(low.places) != bool(high.places) or not {low.variable, high.variable} <= used:
            return False
        joint, offset = formulas.leaf(Value(I32, "joint")), product(low.extent.terms, high.variable.terms)
        meanings = {low.variable: formulas.polynomial(total([joint.terms, product(offset, {(): -1})]))}
        substitute = formulas.substitution(meanings, exact=True)
        if any(high.variable in substitute(factor).leaves for factor in self.factors):
            return False
        extent = formulas.apply("mul", I32, low.extent, high.extent)
        self.require(
            self.b.apply("le", self.b.apply("mul", *(self.bounds(a.extent)[1] for a in (low, high))), I32.highest)
        )
        places = self.places(formulas.polynomial(total([low.variable.terms, offset]))) if low.places else ()
        self.change(meanings)
        del self.axes[low.variable], self.axes[high.variable]
        self.axes[joint] = ProductAxis(joint, extent, places)
        return True

    def tighten(self, fact: Formula) -> None:
        """By a test such as `row < m`, round the whole loop."""
        is_denied = fact.function == "not"
        test = fact.operands[0] if is_denied else fact
        if test.function != ("le" if is_denied else "lt") or not test.operands[0].type.is_integer:
            return
        below, limit = test.operands[::-1] if is_denied else test.operands
        for variable, axis in self.axes.items():
            if below.terms == variable.terms and axis.places and is_uniform(limit, self.oracle):
                extent = self.b.apply("min", self.bounds(axis.extent)[1], self.bounds(limit)[1])
                self.axes[variable] = axis._replace(extent=self.formulas.leaf(self.b.cast(extent, I32)))

    def sides(self) -> tuple[list[Formula], list[Formula]]:
        """The parting of the factors that leaves the two sides the fewest variables in common."""
        kinds = list(dict.fromkeys(map(self.kept, self.factors)))
        if len(kinds) > _MOST_KINDS:
            raise NoContractionError
        partings = []
        for choice in itertools.product((0, 1), repeat=len(kinds)):
            left, right = ([f for f in self.factors if choice[kinds.index(self.kept(f))] == side] for side in (0, 1))
            firsts, seconds = (frozenset().union(*map(self.kept, side)) for side in (left, right))
            if firsts - seconds and seconds - firsts:
                partings.append((len(firsts & seconds), left, right))
        if not partings:
            raise NoContractionError
        return min(partings, key=lambda parting: parting[0])[1:]

    def ordered(self, variables: Iterable[Formula], operand: Formula) -> Group:
        strides, wanted = _strides(operand), set(variables)
        axes = [axis for axis in self.axes.values() if axis.variable in wanted and axis.extent.number != 1]
        return tuple(sorted(axes, key=lambda axis: strides.get(axis.variable, (_MOST_KINDS, 0))))


def _quotient(term: Terms, by: Terms) -> Terms | None:
    ((atoms, factor),), ((theirs, divisor),) = term.items(), by.items()
    if factor % divisor or Counter(theirs) - Counter(atoms):
        return None
    return {tuple((Counter(atoms) - Counter(theirs)).elements()): factor // divisor}


def _strides(operand: Formula) -> dict[Formula, tuple[int, int]]:
    """In the load with the most variables: for each, how many unknown numbers multiply it, and what literal."""
    loads = [part for part in operand.parts() if part.function == "load"]
    index = max(loads, key=lambda load: len(load.leaves)).operands[0] if loads else operand
    terms = sorted(
        ((len(atoms) - 1, abs(factor)), atom.serial, atom) for atoms, factor in index.terms.items() for atom in atoms
    )
    return {leaf: stride for stride, _, atom in reversed(terms) for leaf in atom.leaves}


def unit_axis(operand: Formula) -> Formula | None:
    """The variable along which its elements lie nearest each other."""
    strides = _strides(operand)
    return min(strides, key=lambda leaf: (strides[leaf], leaf.serial), default=None)
