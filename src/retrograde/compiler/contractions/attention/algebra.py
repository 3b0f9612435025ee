"""Sums of products, where a long one may be a score: a single formula, which other sums then have in their factors.

A loop's own sums may also be rescaled by `exp(a - b)`. That changes no addend, only the shift that the sum is under.

    for (d < 64) s += q[d] * k[j][d];  w = exp(s - top);   ->   w = exp(sum(q[d] * k[j][d], d, 64) - top)
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.flow import reachable
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.compiler.contractions.formulas import Formula, Formulas, NoContractionError
from retrograde.compiler.contractions.lattices import SumFolder
from retrograde.compiler.contractions.sums import Addend, Branching, Held, Lanes, RunningSum, SumAlgebra
from retrograde.ir.ops import Apply
from retrograde.ir.types import BOOL, Scalar, computed_as

_FEWEST_PRODUCTS = 9  # of a score


class Growth(NamedTuple):
    """`function(rate * x)`, for an exponential function."""

    function: str
    rate: Formula | None

    @property
    def key(self) -> Hashable:
        return rule_name(self.function), self.rate


class Exponential(NamedTuple):
    """The `growth` of `high - low`, in each lane."""

    growth: Growth
    high: Lanes
    low: Lanes


class Shifted(NamedTuple):
    """Marks a sum that the loop carries. It is now under `shift`. Each rescaling is with the shift that it met."""

    mark: object
    shift: Lanes
    rescalings: tuple[tuple[Exponential, Lanes], ...] = ()


def _exponential(lanes: Lanes, formulas: Formulas, is_fixed: Callable[[Formula], bool]) -> Exponential | None:
    """A rate may be spelled `exp2f((x - m) * c)` or `exp2f(x * c - m * c)`."""

    def scalings(product: Formula) -> dict[Formula, Formula]:
        factors = product.operands if product.function == "mul" else ()
        return {by: other for by, other in zip(factors, factors[::-1], strict=True) if is_fixed(by)}

    def sides(difference: Formula) -> Sequence[Formula]:
        operands = difference.operands
        if rule_name(difference.function) == "fma" and operands[2].function == "neg":
            return formulas.apply("mul", difference.type, *operands[:2]), operands[2].operands[0]
        return operands if difference.function == "sub" else ()

    def parts(power: Formula) -> tuple[Growth, Formula, Formula] | None:
        if rule_name(power.function) not in ("exp", "exp2", "exp10"):
            return None
        (exponent,) = power.operands
        for rate, difference in scalings(exponent).items():
            if found := sides(difference):
                return Growth(power.function, rate), found[0], found[1]
        if not (found := sides(exponent)):
            return None
        high, low = map(scalings, found)
        for rate in (rate for rate in high if rate in low):
            return Growth(power.function, rate), high[rate], low[rate]
        return Growth(power.function, None), found[0], found[1]

    each = [*filter(None, map(parts, lanes))] if parts(lanes[0]) else []
    if len(each) < len(lanes) or len({growth for growth, _, _ in each}) > 1:
        return None
    growths, highs, lows = zip(*each, strict=True)
    return Exponential(growths[0], uniform_or_each(highs), uniform_or_each([*map(_unreplaced, lows, highs)]))


def candidates_of(formula: Formula) -> Sequence[Formula]:
    """If it is the greatest of them."""
    if formula.function == "maximum" or rule_name(formula.function) == "fmax":
        return formula.operands
    if formula.function != "select" or not formula.type.is_float:
        return ()
    test, *arms = formula.operands
    return arms if test.function in ("lt", "le") and [*test.operands] == arms[::-1] else ()


def _unreplaced(low: Formula, high: Formula) -> Formula:
    """`m == -inf ? 0 : m` is as good as `m` if that is at least `high`, as the power is zero where they differ."""
    if low.function != "select" or (test := low.operands[0]).function not in ("eq", "ne", "lt"):
        return low
    stand_in, top = low.operands[1:] if test.function == "eq" else low.operands[:0:-1]
    orders = [test.operands] if test.function == "lt" else [test.operands, test.operands[::-1]]
    is_guard = stand_in.number == 0 and any(a.number == float("-inf") and b is top for a, b in orders)
    return top if is_guard and high in reachable([top], candidates_of) else low


def uniform_or_each(lanes: Sequence[Formula]) -> Lanes:
    return (lanes[0],) if lanes.count(lanes[0]) == len(lanes) else tuple(lanes)


class ScoreAlgebra(SumAlgebra):
    def __init__(self, formulas: Formulas, is_fixed: Callable[[Formula], bool]) -> None:
        """`is_fixed` says whether a formula is the same for the whole launch."""
        super().__init__(formulas)
        self.exponential = functools.cache(lambda lanes: _exponential(lanes, formulas, is_fixed))
        self.folder = SumFolder(formulas)

    def has_score(self, lanes: Lanes) -> bool:
        return self.folder.variable(0) in lanes[0].leaves

    def kind(self, addend: Addend) -> Hashable:
        return addend.loops, *((factor[0].type, factor[0].arrays) for factor in addend.factors)

    def ends_in_dot(self, held: Held) -> bool:
        """Whether its last addend is one of many products, none of which has a score."""
        if not isinstance(held, RunningSum) or held.start or not held.addends:
            return False
        last, latest = held.addends[-1], held.addends[-_FEWEST_PRODUCTS:]
        is_long = last.loops or [*map(self.kind, latest)] == [self.kind(last)] * _FEWEST_PRODUCTS
        return bool(is_long) and len(last.factors) > 1 and not any(map(self.has_score, last.factors))

    def as_score(self, held: RunningSum) -> Lanes:
        kinds: dict[Hashable, list[Addend]] = defaultdict(list)
        for addend in held.addends:
            kinds[self.kind(addend)].append(addend)
        floats = [each[0].type for each in held.addends[-1].factors if each[0].type.is_float]  # unknown ones are not
        dot = kinds.pop(self.kind(held.addends[-1]))
        others = [addend for addends in kinds.values() for addend in addends]
        if not floats or len(others) >= _FEWEST_PRODUCTS or any(addend.loops for addend in others):
            return self.unknown
        type = computed_as(floats[0])

        def folded(*lane: Formula) -> Formula:
            width = len(dot[0].factors)
            try:
                return self.folder.fold([lane[at::width] for at in range(width)], dot[0].loops, type)
            except NoContractionError:
                return self.formulas.unknown

        total = self.each(functools.cache(folded), *(factor for addend in dot for factor in addend.factors))
        for addend in others:
            term = self.each(lambda *factors: self.formulas.masked_product(factors, type), *addend.factors)
            total = self.each(functools.partial(self.formulas.apply, "add", type), total, term)
        return total

    def lanes(self, held: Held) -> Lanes:
        if isinstance(held, RunningSum) and not held.written_out and self.ends_in_dot(held):
            held.written_out = functools.cache(functools.partial(self.as_score, held))
        return super().lanes(held)

    def apply(self, op: Apply, operands: Sequence[Held]) -> Held:
        held = super().apply(op, operands)
        if not isinstance(held, RunningSum) or held.start:
            return held
        make = functools.partial(self.formulas.apply, op.function, op.result.type, pinned=op.pinned)
        is_dot = op.function != "cast" and self.ends_in_dot(held)
        held.written_out = None if is_dot else functools.cache(lambda: self.each(make, *map(self.lanes, operands)))
        return held

    def plus(self, left: Held, right: Held) -> RunningSum:
        """What is added to a carried sum gets a first factor that names the shift."""
        total, added = sorted(map(self.as_sum, (left, right)), key=lambda each: not each.start)
        if isinstance(total.start, Shifted) and not added.start:
            under = self.each(functools.partial(self.formulas.apply, "under", BOOL), total.start.shift)
            added = RunningSum([Addend((under, *factors), loops) for factors, loops in added.addends])
        return super().plus(total, added)

    def times(self, left: Held, right: Held) -> RunningSum:
        """A factor goes into each addend of a sum of scored terms. Any other sum is itself a factor."""
        for held, factor in (left, right), (right, left):
            if isinstance(held, RunningSum) and isinstance(held.start, Shifted):
                return self.rescaled(held.addends, held.start, self.lanes(factor))

        def factor_of(held: Held) -> Held:
            if not isinstance(held, RunningSum) or held.start:
                return held
            is_product = len(held.addends) == 1 and not held.addends[0].loops
            if is_product or all(any(map(self.has_score, addend.factors)) for addend in held.addends):
                return RunningSum(held.addends)
            return self.lanes(held)

        return super().times(factor_of(left), factor_of(right))

    def rescaled(self, addends: Sequence[Addend], start: Shifted, factor: Lanes) -> RunningSum:
        power = self.exponential(self.each(_unguarded, factor))
        if not power:
            return self.as_sum(self.unknown)
        return RunningSum(addends, Shifted(start.mark, power.low, (*start.rescalings, (power, start.shift))))

    def choose(self, test: Branching, type: Scalar, then: Held, otherwise: Held) -> Held:
        def select(*arms: Lanes) -> Lanes:
            return self.each(functools.partial(self.formulas.apply, "select", type), test.condition, *arms)

        if then is otherwise or (len(test.condition) == 1 and test.condition[0].number is not None):
            return super().choose(test, type, then, otherwise)
        first, second = self.as_sum(then), self.as_sum(otherwise)
        if isinstance(a := first.start, Shifted) and isinstance(b := second.start, Shifted) and a.mark is b.mark:
            start = Shifted(a.mark, select(a.shift, b.shift), tuple(dict.fromkeys(a.rescalings + b.rescalings)))
            return super().choose(test, type, RunningSum(first.addends, start), RunningSum(second.addends, start))
        goes_on = bool(first.addends and second.addends) and first.addends[0] is second.addends[0]
        if not goes_on and any(map(self.ends_in_dot, (then, otherwise))):
            return select(self.lanes(then), self.lanes(otherwise))
        held = super().choose(test, type, then, otherwise)
        if isinstance(held, RunningSum) and not held.start and not self.ends_in_dot(held):
            held.written_out = functools.cache(lambda: select(self.lanes(then), self.lanes(otherwise)))
        return held


def _unguarded(factor: Formula) -> Formula:
    """`m == -inf ? 0 : exp(m - next)` is what the exponential tends to."""
    if factor.function != "select" or factor.operands[0].function not in ("eq", "ne"):
        return factor
    test, *arms = factor.operands
    zero, power = arms if test.function == "eq" else arms[::-1]
    parts = power.parts()
    is_guard = any(a.number == float("-inf") and b in parts for a, b in (test.operands, test.operands[::-1]))
    return power if zero.number == 0 and is_guard else factor
