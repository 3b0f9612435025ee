"""Inverts an access map by delinearising it: `y * nx + x + 1` has the subscripts `y` and `x + 1`.

An element's owner is a value of each subscript, and can solve for the threads and iterations that reach it.
"""

from __future__ import annotations

from typing import NamedTuple

from retrograde.compiler.analysis.affine import Monomial, Polynomial
from retrograde.compiler.analysis.domain import Affine, Domain
from retrograde.compiler.context import Context
from retrograde.ir.core import Value, const
from retrograde.ir.ops import COMPARISONS, Accumulate, Apply, Loop, applied
from retrograde.ir.types import I32, I64

Range = tuple[Value, Value]  # the first and the last, on the host


class Subscript(NamedTuple):
    """`pivot + shift`, plus each other variable times its scale. It counts `stride` elements."""

    pivot: Value
    stride: Polynomial
    others: tuple[tuple[Value, Polynomial], ...]
    shift: Polynomial


class Split(NamedTuple):
    """A coordinate that the kernel takes apart, as in `blockIdx.z / channels`. Its two parts stand in for it."""

    axis: Value
    divisor: Value
    quotient: Value
    remainder: Value


class AccessMap(NamedTuple):
    """An `Accumulate` whose address is its subscripts and a residue.

    The variables are the counters of the loops around it, and the launch's coordinates: for each axis, the
    thread's index stands for `blockIdx * blockDim + threadIdx`.
    """

    op: Accumulate
    loops: tuple[Loop, ...]
    subscripts: tuple[Subscript, ...]
    residue: Polynomial
    ranges: dict[Value, Range]  # of each variable
    owners: dict[Value, Range]  # of each subscript, by its pivot
    certain: dict[Value, bool]  # what conditions are whenever the variables are in their ranges
    split: Split | None


def divided(monomial: Monomial, factor: int, stride: Polynomial) -> Polynomial | None:
    (atoms, size), *more = stride
    rest = list(monomial)
    for atom in atoms:
        if atom not in rest:
            return None
        rest.remove(atom)
    return None if more or factor % size else Polynomial({tuple(rest): factor // size})


def _weight(stride: Polynomial) -> tuple[int, int]:
    """Orders strides as their sizes most likely are."""
    return max((len(atoms), abs(factor)) for atoms, factor in stride)


class AccessMaps:
    def __init__(self, domain: Domain, context: Context) -> None:
        self.domain, self.context, self.host = domain, context, context.host
        self.uniform, self.polynomials = domain.uniform, domain.polynomials
        self.divisions = {(op.function, *op.operands): op.result for op in domain.launch.body.find(Apply)}
        self.splits: dict[tuple[Value, ...], Split] = {}

    def on_host(self, polynomial: Polynomial) -> Value:
        return polynomial.build(self.host, I64, self.context.on_host)

    def extent(self, coordinate: Value) -> Value:
        return self.domain.coordinates[coordinate].extent(self.host)

    def expanded(self, value: Value) -> Polynomial:
        """With `i % n` as `i - i / n * n`, so that a flat index taken apart and put together is itself again."""
        polynomial = self.polynomials.of(value)
        for atom in polynomial.atoms:
            operands = None if atom in self.uniform else applied(atom, "rem")
            if operands and (quotient := self.divisions.get(("div", *operands))):
                meaning = self.expanded(operands[0]) - self.polynomials.of(operands[1]) * Polynomial.of(quotient)
                polynomial = polynomial.replaced(atom, meaning)
        return polynomial

    def split_in(self, index: Polynomial) -> Split | None:
        """The division of a coordinate that an address rests on, if it leaves nothing over."""
        for atom in index.atoms:
            operands = None if atom in self.uniform else applied(atom, "div", "rem")
            if not operands or operands[1] not in self.uniform:
                continue
            terms = self.domain.over_coordinates(self.polynomials.of(operands[0]))
            axes = [variable for variable, scale in terms.items() if scale] if terms else []
            if terms and len(axes) == 1 and (axis := axes[0]) and terms[axis] == Polynomial.of(1):
                host, extent, by = self.host, self.extent(axis), self.host.cast(self.context.on_host(operands[1]), I64)
                needs = [host.apply("lt", 0, by), host.apply("le", extent, I32.highest)]
                if self.context.oracle.holds(host.all([*needs, host.apply("eq", host.apply("rem", extent, by), 0)])):
                    # A stand-in serves for a part that the kernel does not compute.
                    parts = [self.divisions.get((name, *operands)) or Value(I32, name) for name in ("div", "rem")]
                    return self.splits.setdefault(tuple(operands), Split(axis, operands[1], *parts))
        return None

    def linear(self, polynomial: Polynomial, loops: tuple[Loop, ...], split: Split | None = None) -> Affine | None:
        counters = [loop.counter for loop in loops]
        terms = self.domain.over_coordinates(polynomial, [*counters, *split[2:]] if split else counters)
        if terms and split and (whole := terms.pop(split.axis, None)):
            divisor = self.polynomials.of(split.divisor)
            terms[split.quotient] = terms.get(split.quotient, Polynomial()) + whole * divisor
            terms[split.remainder] = terms.get(split.remainder, Polynomial()) + whole
        return terms

    def comparisons(
        self, op: Accumulate, loops: tuple[Loop, ...], holding: bool, split: Split | None = None
    ) -> list[tuple[Affine, Value, bool]]:
        """Each condition around `op`, and its truth, with a sum that is never negative there.

        If not `holding`, those that say that a sum is not zero instead.
        """
        found = []
        for value, truth in self.domain.facts(op).items():
            gaps = self.domain.inequalities(value, truth == holding)
            terms = self.linear(gaps[0], loops, split) if len(gaps) == (1 if holding else 2) else None
            if terms and self.domain.fits(self.domain.claims(*applied(value, *COMPARISONS) or ()), loops):
                found.append((terms, value, truth))
        return found

    def trim(self, ranges: dict[Value, Range], op: Accumulate, loops: tuple[Loop, ...]) -> None:
        """A test such as `x != 0` takes an end off a range."""
        host = self.host
        for terms, _, _ in self.comparisons(op, loops, holding=False):
            moving = [variable for variable in terms if variable]
            if len(moving) != 1 or moving[0] not in ranges or terms[moving[0]] not in map(Polynomial.of, (1, -1)):
                continue
            shunned, (low, high) = self.on_host(terms[None] * -terms[moving[0]].constant), ranges[moving[0]]
            if self.context.oracle.holds(host.apply("eq", low, shunned)):
                ranges[moving[0]] = host.apply("add", low, 1), high
            elif self.context.oracle.holds(host.apply("eq", high, shunned)):
                ranges[moving[0]] = low, host.apply("sub", high, 1)

    def of(self, op: Accumulate) -> AccessMap | None:
        host, loops = self.host, tuple(self.domain.places.loops(op))
        terms, split = self.linear(self.expanded(op.index), loops), None
        if terms is None and (split := self.split_in(self.polynomials.of(op.index))):
            terms = self.linear(self.polynomials.of(op.index), loops, split)
        if terms is None or any(loop.exits_early or loop.count not in self.uniform for loop in loops):
            return None
        ends = {variable: self.extent(variable) for variable in self.domain.coordinates}
        if split:
            divisor = host.cast(self.context.on_host(split.divisor), I64)
            ends |= {split.remainder: divisor, split.quotient: host.apply("div", ends.pop(split.axis), divisor)}
        ends |= {loop.counter: host.cast(self.context.on_host(loop.count), I64) for loop in loops}
        ranges: dict[Value, Range] = {v: (const(I64, 0), host.apply("sub", end, 1)) for v, end in ends.items()}
        tests, certain = self.comparisons(op, loops, holding=True, split=split), {}
        for variable in ranges:
            for test, condition, truth in tests:
                narrowed = self.narrowed(ranges[variable], {variable: Polynomial.of(1)}, test)
                if narrowed:
                    ranges[variable], certain[condition] = narrowed, truth
        self.trim(ranges, op, loops)

        constant = terms.pop(None)
        subscripts = self.subscripts({v: terms[v] for v in ranges if v in terms and terms[v].terms}, ranges)
        subscripts, residue = _shifted(subscripts, constant)
        if subscripts and (planes := self.planes(subscripts[-1], ranges[subscripts[-1].pivot])):
            residue += planes * subscripts[-1].stride
            subscripts[-1] = subscripts[-1]._replace(shift=subscripts[-1].shift - planes)
        owners = {}
        for subscript in subscripts:
            low, high = ranges[subscript.pivot]
            for variable, scale in subscript.others:
                both = [host.apply("mul", self.on_host(scale), end) for end in ranges[variable]]
                low = host.apply("add", low, host.apply("min", *both))
                high = host.apply("add", high, host.apply("max", *both))
            if subscript.others:
                form = {subscript.pivot: Polynomial.of(1), **dict(subscript.others)}
                for test, _, _ in tests:
                    low, high = self.narrowed((low, high), form, test) or (low, high)
            shift = self.on_host(subscript.shift)
            owners[subscript.pivot] = host.apply("add", low, shift), host.apply("add", high, shift)
        return AccessMap(op, loops, tuple(subscripts), residue, ranges, owners, certain, split)

    def planes(self, subscript: Subscript, bounds: Range) -> Polynomial:
        """The part of a shift that goes past its range, as in `x[n + i]`. One owner then serves every plane."""
        length = self.host.apply("sub", bounds[1], bounds[0])

        def is_far(atoms: Monomial) -> bool:
            size = self.host.apply("abs", self.on_host(Polynomial({atoms: subscript.shift.terms[atoms]})))
            return self.context.prefers(self.host.apply("lt", length, size))

        return subscript.shift.where(lambda atoms: bool(atoms) and is_far(atoms))

    def narrowed(self, bounds: Range, form: dict[Value, Polynomial], test: Affine) -> Range | None:
        """The range of the sum `form`, if `test` is about just that."""
        moving = {variable: scale for variable, scale in test.items() if variable is not None}
        if moving == form:
            return self.host.apply("max", bounds[0], self.on_host(test[None] * -1)), bounds[1]
        if moving == {variable: scale * -1 for variable, scale in form.items()}:
            return bounds[0], self.host.apply("min", bounds[1], self.on_host(test[None]))
        return None

    def subscripts(self, strides: dict[Value, Polynomial], ranges: dict[Value, Range]) -> list[Subscript]:
        """A variable whose steps fall within an earlier one's range joins that one's subscript."""
        host, subscripts = self.host, list[Subscript]()
        for variable, stride in sorted(strides.items(), key=lambda item: _weight(item[1])):
            for position, subscript in enumerate(subscripts):
                scale = divided(*next(iter(stride)), subscript.stride) if len(stride.terms) == 1 else None
                length = host.apply("sub", *ranges[subscript.pivot][::-1])
                if scale and self.context.oracle.holds(
                    host.apply("le", host.apply("abs", self.on_host(scale)), length)
                ):
                    subscripts[position] = subscript._replace(others=(*subscript.others, (variable, scale)))
                    break
            else:
                subscripts.append(Subscript(variable, stride, (), Polynomial()))
        return sorted(subscripts, key=lambda subscript: _weight(subscript.stride))


def _shifted(subscripts: list[Subscript], constant: Polynomial) -> tuple[list[Subscript], Polynomial]:
    """Shares the constant part of an address among its subscripts, the largest first. Gives what is left too."""
    residue = Polynomial()
    for atoms, factor in constant:
        for position, subscript in reversed(list(enumerate(subscripts))):
            size = subscript.stride.constant if subscript.stride.terms.keys() == {()} and not atoms else 0
            if size > 0:  # the nearest multiple, if a smaller subscript can take the rest
                steps = round(factor / size) if position else factor // size
                shift, factor = Polynomial.of(steps), factor - steps * size
            elif shift := divided(atoms, factor, subscript.stride) or Polynomial():
                factor = 0
            subscripts[position] = subscript._replace(shift=subscript.shift + shift)
        residue += Polynomial({atoms: factor})
    return subscripts, residue
