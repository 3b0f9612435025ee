"""The conditions under which a plan holds, as plain data, and how a launch's numbers decide them.

The compiler writes each address as a sum of bounded variables times coefficients that only a launch knows. Whether
two threads can meet at an address is then a little arithmetic, so that a new size needs no new compilation.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from retrograde.ir.numbers import Number, evaluate
from retrograde.ir.types import Scalar

ONE = -1  # the "variable" of a constant term
_UNBOUNDED = 1 << 31


class Symbol(NamedTuple):
    """A value that is the same for the whole launch: an input, a literal, or a function of earlier symbols."""

    function: str
    operands: tuple[int, ...]
    source: Scalar
    type: Scalar


# Terms of (variable, factor, symbols that multiply it).
Linear = tuple[tuple[int, int, tuple[int, ...]], ...]
# A sum that must stay within the bounds, or the code that computes it wraps round.
Within = tuple[Linear, int, int]


class Inequality(NamedTuple):
    at_least_zero: Linear
    provided: tuple[Within, ...]


class Division(NamedTuple):
    quotient: int
    remainder: int
    dividend: Linear
    divisor: Linear
    provided: tuple[Within, ...]


class Reach(NamedTuple):
    """The elements that one access reaches. Variables 0 to 5 are the block's and the thread's indices."""

    element: Linear
    provided: tuple[Within, ...]
    steps: tuple[Inequality | Division, ...]  # outermost first
    loops: tuple[int, ...]
    whole: bool  # the inequalities say exactly when it runs
    arms: tuple[tuple[int, int], ...]  # the branches around it, and which arm


class Guard(NamedTuple):
    """Whether each element is reached by: one thread ("owned"); one iteration of one thread ("in step"); one
    execution of one access ("once"); or exactly that, over all of argument `array` ("covered"). Or whether no
    address wraps round ("plain"), `symbol` is "true", or argument `array` has at most `size` bytes ("small").
    """

    kind: Literal["owned", "in step", "once", "covered", "plain", "true", "small"]
    reaches: tuple[Reach, ...] = ()
    extents: tuple[int, ...] = ()  # the symbols of the grid and the block
    per_block: bool = False
    array: int = 0
    size: int = 1  # if "covered", of an element
    symbol: int = 0
    advisory: bool = False  # the plan is right whatever the answer, which only guides its speed


class Guards(NamedTuple):
    symbols: tuple[Symbol, ...] = ()
    each: tuple[Guard, ...] = ()

    def answer(self, inputs: Sequence[Number], sizes: Sequence[int]) -> tuple[bool, ...]:
        numbers = self.numbers(inputs)
        return tuple(_answer(guard, numbers, sizes) for guard in self.each)

    def numbers(self, inputs: Sequence[Number]) -> list[int]:
        numbers: list[int] = []
        for function, operands, source, type in self.symbols:
            if function in ("input", "literal"):
                numbers.append(int(inputs[operands[0]]) if function == "input" else operands[0])
            else:
                numbers.append(int(evaluate(function, [numbers[at] for at in operands], source, type) or 0))
        return numbers


_Form = dict[int, int]  # coefficients by variable


def _answer(guard: Guard, numbers: list[int], sizes: Sequence[int]) -> bool:
    if guard.kind == "true":
        return bool(numbers[guard.symbol])
    if guard.kind == "small":
        return 0 < sizes[guard.array] <= guard.size
    alike: dict[object, list[_Box]] = {}
    for reach in guard.reaches:
        space = _Box(reach, numbers, [numbers[at] for at in guard.extents], guard.per_block)
        if not space.known:
            return False
        if not space.empty and guard.kind != "plain":
            alike.setdefault((_moving(space.index), tuple(space.divisions)), []).append(space)
    spans = []
    for spaces in alike.values():
        span = _span(guard.kind, spaces)
        if span is None:
            return False
        spans.append(span)
    spans.sort()
    if guard.kind == "covered":
        starts = [0, *(high + 1 for _, high in spans)]
        return starts == [*(low for low, _ in spans), -(-sizes[guard.array] // guard.size)]
    return all(high < low for (_, high), (low, _) in itertools.pairwise(spans))


def _moving(form: _Form) -> frozenset[tuple[int, int]]:
    return frozenset((variable, factor) for variable, factor in form.items() if variable != ONE and factor)


class _Box:
    """The variables under one access, with their ranges and inequalities, for one launch."""

    def __init__(self, reach: Reach, numbers: list[int], extents: list[int], per_block: bool) -> None:
        self.numbers, self.arms, self.whole, self.known = numbers, reach.arms, reach.whole, True
        self.ranges = {at: (0, extent - 1) for at, extent in enumerate(extents)}
        self.ranges |= dict.fromkeys(reach.loops, (0, _UNBOUNDED))
        self.threads = set(range(3 if per_block else 0, 6))
        self.fixed = {at for at, extent in enumerate(extents) if extent == 1}
        self.inequalities: list[_Form] = []
        self.divisions: list[tuple[int, int, frozenset[tuple[int, int]], int, int]] = []
        self.meanings: dict[int, _Form] = {}  # of the quotients and remainders that a common factor simplifies
        for step in reach.steps:
            if isinstance(step, Division):
                self.divide(step)
            elif all(v == ONE or v in self.ranges or v in self.meanings for v, _, _ in step.at_least_zero):
                self.assume(step)
            else:
                self.whole = False
        self.index = self.form(reach.element)
        self.known &= self.defined(self.index) and self.holds(reach.provided)
        self.empty = any(low > high for low, high in self.ranges.values())

    def form(self, linear: Linear) -> _Form:
        form = {ONE: 0}
        for variable, factor, symbols in linear:
            times = factor * math.prod(self.numbers[at] for at in symbols)
            if variable in self.meanings:
                for part, scale in self.meanings[variable].items():
                    form[part] = form.get(part, 0) + times * scale
            else:
                form[variable] = form.get(variable, 0) + times
        return {v: factor for v, factor in form.items() if v == ONE or (factor and v not in self.fixed)}

    def defined(self, form: _Form) -> bool:
        return all(variable == ONE or variable in self.ranges for variable in form)

    def interval(self, form: _Form) -> tuple[int, int]:
        ends = [sorted(factor * end for end in self.ranges.get(v, (1, 1))) for v, factor in form.items()]
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    def holds(self, claims: Iterable[Within]) -> bool:
        for linear, lowest, highest in claims:
            form = self.form(linear)
            negated = {variable: -factor for variable, factor in form.items()}
            if not (self.defined(form) and self.at_least(form, lowest) and self.at_least(negated, -highest)):
                return False
        return True

    def at_least(self, form: _Form, bound: int) -> bool:
        """To take off a multiple of an inequality only lowers a sum, but may cancel the variables that it ties."""
        least = self.interval(form)[0]
        for inequality in self.inequalities:
            if least >= bound or not _moving(inequality):
                continue
            size = math.gcd(*(factor for _, factor in _moving(inequality)))
            unit = {variable: factor // size for variable, factor in _moving(inequality)}
            times = min((form[v] // factor for v, factor in unit.items() if form.get(v)), default=0)
            if times > 0:  # its variables are whole, so its constant rounds down
                rest = form | {v: form.get(v, 0) - times * (factor // size) for v, factor in inequality.items()}
                if (raised := self.interval(rest)[0]) > least:
                    form, least = rest, raised
        return least >= bound

    def assume(self, inequality: Inequality) -> None:
        if self.holds(inequality.provided):
            self.inequalities.append(self.form(inequality.at_least_zero))
            self.tighten(self.inequalities[-1])
        else:
            self.whole = False

    def tighten(self, inequality: _Form) -> None:
        slack = self.interval(inequality)[1]
        for variable, factor in _moving(inequality):
            low, high = self.ranges[variable]
            reach = slack // abs(factor)
            self.ranges[variable] = (max(low, high - reach), high) if factor > 0 else (low, min(high, low + reach))

    def divide(self, step: Division) -> None:
        dividend, divisor = self.form(step.dividend), self.form(step.divisor)[ONE]
        low, high = self.interval(dividend)
        if step.quotient in self.ranges or step.quotient in self.meanings:  # the same division, written another way
            self.known &= self.holds(step.provided)
        elif divisor > 0 and low >= 0 and self.defined(dividend) and self.holds(step.provided):
            common = math.gcd(divisor, *(factor for _, factor in _moving(dividend))) if _moving(dividend) else 1
            if common > 1:
                self.meanings[step.remainder] = {ONE: dividend[ONE] % common}
                dividend = {variable: factor // common for variable, factor in dividend.items()}
                divisor, low, high = divisor // common, low // common, high // common
                if divisor == 1:
                    self.meanings[step.quotient] = dividend
                    return
                self.meanings[step.remainder][step.remainder] = common
            self.ranges[step.quotient] = (low // divisor, high // divisor)
            self.ranges[step.remainder] = (0, divisor - 1) if _moving(dividend) else (low % divisor, low % divisor)
            self.divisions.append((step.quotient, step.remainder, _moving(dividend), dividend[ONE], divisor))

    def merge(self, group: frozenset[tuple[int, int]], into: int, forms: list[_Form]) -> bool:
        """Makes one variable of a sum of several, where the index and `forms` only ever use them as that sum."""
        size = math.gcd(*(factor for _, factor in group))
        unit = {variable: factor // size for variable, factor in group}
        subscripts = [(abs(factor), self.ranges[v][1] - self.ranges[v][0], True) for v, factor in unit.items()]
        if not all(_multiple(form, unit) is not None for form in (self.index, *forms)) or not _distinct(subscripts):
            return False
        kept = [inequality for inequality in self.inequalities if _multiple(inequality, unit) is not None]
        self.whole &= _dense(subscripts) and all(self.interval(g)[0] >= 0 for g in self.inequalities if g not in kept)
        self.inequalities = kept
        for form in (self.index, *forms, *kept):
            form[into] = _multiple(form, unit) or 0
            for variable in unit:
                form.pop(variable, None)
        self.ranges[into] = self.interval(unit)
        self.threads |= {into} if self.threads & unit.keys() else set()
        for variable in unit:
            del self.ranges[variable]
        self.settle()
        return True

    def settle(self) -> None:
        """Inequalities on one variable become its range."""
        for inequality in self.inequalities:
            if len(_moving(inequality)) == 1:
                self.tighten(inequality)
        self.inequalities = [inequality for inequality in self.inequalities if self.interval(inequality)[0] < 0]

    def untangle(self) -> bool:
        """Changes variables until they are independent subscripts. Says whether it could."""
        self.settle()
        dividends = [{**dict(moving), ONE: constant} for _, _, moving, constant, _ in self.divisions]
        for at, (quotient, remainder, _, _, divisor) in enumerate(self.divisions):
            dividend, merged = dividends[at], ONE - 1 - at
            if not _moving(dividend):
                continue
            if not self.merge(_moving(dividend), merged, dividends[at:]) or dividend[merged] != 1:
                return False
            low, high = (end + dividend[ONE] for end in self.ranges.pop(merged))
            self.whole &= low % divisor == 0 and (high + 1) % divisor == 0
            first, last = self.ranges[quotient]
            self.ranges[quotient] = (max(first, low // divisor), min(last, high // divisor))
            self.threads |= {quotient, remainder} if merged in self.threads else set()
            for form in (self.index, *dividends[at + 1 :], *self.inequalities):
                factor = form.pop(merged, 0)
                for variable, scale in ((quotient, divisor), (remainder, 1), (ONE, -dividend[ONE])):
                    form[variable] = form.get(variable, 0) + factor * scale
            self.settle()
        while self.inequalities:
            inequality = min(self.inequalities, key=lambda form: len(_moving(form)))
            into = min(ONE - len(self.divisions), *self.ranges) - 1
            if len(_moving(inequality)) < 2 or not self.merge(_moving(inequality), into, []):
                self.inequalities.remove(inequality)
                self.whole = False
        return True


def _multiple(form: _Form, unit: _Form) -> int | None:
    variable, factor = next(iter(unit.items()))
    multiple = form.get(variable, 0) // factor
    return multiple if all(form.get(v, 0) == multiple * f for v, f in unit.items()) else None


_Subscript = tuple[int, int, bool]  # its stride, its last value, and whether two values of it must not meet


def _distinct(subscripts: list[_Subscript]) -> bool:
    span, matters = 0, False
    for stride, last, must in sorted(subscript for subscript in subscripts if subscript[1] > 0):
        matters |= must
        if matters and stride <= span:
            return False
        span += stride * last
    return True


def _dense(subscripts: list[_Subscript]) -> bool:
    span = 0
    for stride, last, _ in sorted(subscript for subscript in subscripts if subscript[1] > 0):
        if stride != span + 1:
            return False
        span += stride * last
    return True


def _lattice(offsets: list[int]) -> list[tuple[int, int]]:
    """Strides, each with its last value, that reach these rising offsets from the first, as in a register tile."""
    if len(offsets) == 1:
        return []
    stride = offsets[1] - offsets[0]
    run = next((at for at, offset in enumerate(offsets) if offset != offsets[0] + at * stride), len(offsets))
    starts = offsets[::run]
    if offsets == [start + at * stride for start in starts for at in range(run)]:
        return [(stride, run - 1), *_lattice(starts)]
    stride = math.gcd(*(offset - offsets[0] for offset in offsets))
    return [(stride, (offsets[-1] - offsets[0]) // stride)]


def _span(kind: str, spaces: list[_Box]) -> tuple[int, int] | None:
    """The first and last element of accesses that differ only by constants, if they keep apart as `kind` asks."""
    offsets = [space.index[ONE] for space in spaces]
    if kind in ("once", "covered"):
        by_offset: dict[int, list[_Box]] = {}
        for offset, space in zip(offsets, spaces, strict=True):
            rivals = by_offset.setdefault(offset, [])
            if not all(any((branch, 1 - arm) in rival.arms for branch, arm in space.arms) for rival in rivals):
                return None
            rivals.append(space)

    # Judge them as one, under what all their inequalities agree on.
    joint, *others = spaces
    for other in others:
        weakest = {_moving(inequality): inequality[ONE] for inequality in other.inequalities}
        joint.whole &= other.whole and joint.inequalities == other.inequalities and joint.ranges == other.ranges
        joint.inequalities = [
            g | {ONE: max(g[ONE], weakest[_moving(g)])} for g in joint.inequalities if _moving(g) in weakest
        ]
        for variable, (low, high) in other.ranges.items():
            first, last = joint.ranges.get(variable, (low, high))
            joint.ranges[variable] = (min(first, low), max(last, high))
    joint.index[ONE] = 0
    if not joint.untangle():
        return None

    subscripts = [(stride, last, kind != "owned") for stride, last in _lattice(sorted(set(offsets)))]
    is_filled = len(set(offsets)) == math.prod(last + 1 for _, last, _ in subscripts)
    for variable, (low, high) in joint.ranges.items():
        subscripts.append((abs(joint.index.get(variable, 0)), high - low, kind != "owned" or variable in joint.threads))
    full = joint.whole and _dense(subscripts) and is_filled
    if not _distinct(subscripts) or (kind == "covered" and not full):
        return None
    low, high = joint.interval(joint.index)
    return low + min(offsets), high + max(offsets)
