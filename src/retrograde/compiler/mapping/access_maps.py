"""An address as digits: `y * nx + x + 1` has the digits `y` and `x + 1`. An element's owner is a value of each."""

from __future__ import annotations

from typing import NamedTuple

from retrograde.compiler.analysis.affine import Monomial, Polynomial, Polynomials
from retrograde.compiler.analysis.flow import Places, implied
from retrograde.compiler.context import Context
from retrograde.ir.core import Op, Value, const
from retrograde.ir.launch import UNIT, Launch
from retrograde.ir.ops import Accumulate, Apply, If, Loop, applied
from retrograde.ir.types import I32, I64

MOST_BLOCKS = 65535  # along y and z

Range = tuple[Value, Value]  # the first and the last, on the host


class Digit(NamedTuple):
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
    """An `Accumulate` whose address is its digits and a residue.

    The variables are the counters of the loops around it, and the launch's coordinates: for each axis, the
    thread's index stands for `blockIdx * blockDim + threadIdx`.
    """

    op: Accumulate
    loops: tuple[Loop, ...]
    digits: tuple[Digit, ...]
    residue: Polynomial
    ranges: dict[Value, Range]  # of each variable
    owners: dict[Value, Range]  # of each digit, by its pivot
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


class Addresses:
    def __init__(self, launch: Launch, context: Context) -> None:
        self.launch, self.context, self.host = launch, context, context.host
        self.uniform = context.oracle.uniform
        self.places = Places(launch.body)
        self.polynomials = Polynomials(lambda v: v in self.uniform and not applied(v, "mul", "neg", "cast"))
        self.quotients = {tuple(op.operands): op.result for op in launch.body.find(Apply) if op.function == "div"}
        self.splits: dict[tuple[Value, ...], Split] = {}
        self.axes = {
            thread: (block, blocks, threads)
            for thread, block, blocks, threads in zip(
                launch.thread_index, launch.block_index, launch.grid, launch.block, strict=True
            )
            if blocks is not UNIT or threads is not UNIT
        }

    def on_host(self, polynomial: Polynomial) -> Value:
        return polynomial.build(self.host, I64, self.context.on_host)

    def extent(self, variable: Value) -> Value:
        _, blocks, threads = self.axes[variable]
        return self.host.apply("mul", self.host.cast(blocks, I64), self.host.cast(threads, I64))

    def expanded(self, value: Value) -> Polynomial:
        """With `i % n` as `i - i / n * n`, so that a flat index taken apart and put together is itself again."""
        polynomial = self.polynomials.of(value)
        for atom in polynomial.atoms:
            operands = None if atom in self.uniform else applied(atom, "rem")
            if operands and (quotient := self.quotients.get(tuple(operands))):
                meaning = self.expanded(operands[0]) - self.polynomials.of(operands[1]) * Polynomial.of(quotient)
                polynomial = polynomial.replaced(atom, meaning)
        return polynomial

    def split_in(self, index: Polynomial) -> Split | None:
        """The division of a coordinate that an address rests on, if it leaves nothing over."""
        for atom in index.atoms:
            operands = None if atom in self.uniform else applied(atom, "div", "rem")
            terms = operands and operands[1] in self.uniform and self.linear(self.polynomials.of(operands[0]), ())
            axes = [variable for variable, scale in terms.items() if scale] if terms else []
            if operands and terms and len(axes) == 1 and (axis := axes[0]) and terms[axis] == Polynomial.of(1):
                host, extent, by = self.host, self.extent(axis), self.host.cast(self.context.on_host(operands[1]), I64)
                needs = host.apply("and", host.apply("lt", 0, by), host.apply("le", extent, I32.highest))
                if self.context.oracle.holds(
                    host.apply("and", needs, host.apply("eq", host.apply("rem", extent, by), 0))
                ):
                    return self.splits.setdefault(tuple(operands), Split(axis, operands[1], *self.parts(operands)))
        return None

    def parts(self, operands: list[Value]) -> list[Value]:
        """The quotient and the remainder. A stand-in serves for one that the kernel does not compute."""
        made = {op.function: op.result for op in self.launch.body.find(Apply) if op.operands == operands}
        return [
            made.get(function) or Value(I32, name) for function, name in (("div", "quotient"), ("rem", "remainder"))
        ]

    def linear(
        self, polynomial: Polynomial, loops: tuple[Loop, ...], split: Split | None = None
    ) -> dict[Value | None, Polynomial] | None:
        """The coefficient of each variable, and under None the rest."""
        terms: dict[Value | None, Polynomial] = {None: Polynomial()}
        for atoms, factor in polynomial:
            moving = [atom for atom in atoms if atom not in self.uniform]
            if len(moving) > 1:
                return None
            key = moving[0] if moving else None
            terms[key] = terms.get(key, Polynomial()) + Polynomial({tuple(a for a in atoms if a is not key): factor})
        for thread, (block, blocks, threads) in self.axes.items():
            of_block = terms.pop(block, Polynomial())
            if threads is UNIT and of_block.terms:
                terms[thread] = of_block
            elif blocks is not UNIT and of_block != terms.get(thread, Polynomial()) * self.polynomials.of(threads):
                return None
        if split and (whole := terms.pop(split.axis, None)):
            for part, scale in (
                (split.quotient, self.polynomials.of(split.divisor)),
                (split.remainder, Polynomial.of(1)),
            ):
                terms[part] = terms.get(part, Polynomial()) + whole * scale
        variables = {None, *self.axes, *(split[2:] if split else ()), *(loop.counter for loop in loops)}
        return terms if terms.keys() <= variables else None

    def guards(
        self, op: Accumulate, loops: tuple[Loop, ...]
    ) -> list[tuple[dict[Value | None, Polynomial], Value, bool]]:
        """Sums that are never negative where `op` runs, each with the condition that says so."""
        found = []
        for value, truth in self.facts(op).items():
            gap = self.gap(value, truth)
            if gap is not None and (terms := self.linear(gap, loops)):
                found.append((terms, value, truth))
        return found

    def facts(self, op: Op) -> dict[Value, bool]:
        """What the branches around it say."""
        around = [(outer, arm) for outer, arm in self.places.around[op] if isinstance(outer, If)]
        return {v: t for outer, arm in around for v, t in implied(outer.condition, arm is outer.regions[0]).items()}

    def trim(self, ranges: dict[Value, Range], op: Accumulate, loops: tuple[Loop, ...]) -> None:
        """A test such as `x != 0` takes an end off a range."""
        host = self.host
        for value, truth in self.facts(op).items():
            operands = applied(value, "ne" if truth else "eq")
            if not operands or not all(map(self.never_wraps, operands)):
                continue
            terms = self.linear(self.polynomials.of(operands[0]) - self.polynomials.of(operands[1]), loops) or {}
            moving = [(variable, scale) for variable, scale in terms.items() if variable]
            for variable, scale in moving if len(moving) == 1 else ():
                if variable in ranges and not scale.atoms and abs(scale.constant) == 1:
                    shunned, (low, high) = self.on_host(terms[None] * -scale.constant), ranges[variable]
                    if self.context.oracle.holds(host.apply("eq", low, shunned)):
                        ranges[variable] = host.apply("add", low, 1), high
                    elif self.context.oracle.holds(host.apply("eq", high, shunned)):
                        ranges[variable] = low, host.apply("sub", high, 1)

    def gap(self, condition: Value, holds: bool) -> Polynomial | None:
        """What is at least zero exactly where a comparison is `holds`."""
        operands = applied(condition, "lt", "le")
        if not operands or not all(map(self.never_wraps, operands)):
            return None
        gap = self.polynomials.of(operands[1]) - self.polynomials.of(operands[0]) - bool(applied(condition, "lt"))
        return gap if holds else gap * -1 - 1

    def never_wraps(self, value: Value) -> bool:
        """Given that the gather's own variables fit an int: no unsigned part of it can go below zero."""
        unsigned = [terms for terms, type in self.polynomials.conditions(value) if not type.is_signed]
        return value.type.is_integer and all(
            factor > 0 and not any(atom in self.uniform and atom.type.is_signed for atom in atoms)
            for terms in unsigned
            for atoms, factor in terms
        )

    def site(self, op: Accumulate) -> AccessMap | None:
        host, loops = self.host, tuple(self.places.loops(op))
        terms, split = self.linear(self.expanded(op.index), loops), None
        if terms is None and (split := self.split_in(self.polynomials.of(op.index))):
            terms = self.linear(self.polynomials.of(op.index), loops, split)
        if terms is None or any(loop.exits_early or loop.count not in self.uniform for loop in loops):
            return None
        ends = {variable: self.extent(variable) for variable in self.axes}
        if split:
            divisor = host.cast(self.context.on_host(split.divisor), I64)
            ends |= {split.remainder: divisor, split.quotient: host.apply("div", ends.pop(split.axis), divisor)}
        ends |= {loop.counter: host.cast(self.context.on_host(loop.count), I64) for loop in loops}
        ranges: dict[Value, Range] = {v: (const(I64, 0), host.apply("sub", end, 1)) for v, end in ends.items()}
        guards, certain = self.guards(op, loops), {}
        for variable in ranges:
            for guard, condition, truth in guards:
                narrowed = self.narrowed(ranges[variable], {variable: Polynomial.of(1)}, guard)
                if narrowed:
                    ranges[variable], certain[condition] = narrowed, truth
        self.trim(ranges, op, loops)

        constant = terms.pop(None)
        digits = self.digits({v: terms[v] for v in ranges if v in terms and terms[v].terms}, ranges)
        digits, residue = _shifted(digits, constant)
        if digits and (planes := self.planes(digits[-1], ranges[digits[-1].pivot])):
            residue += planes * digits[-1].stride
            digits[-1] = digits[-1]._replace(shift=digits[-1].shift - planes)
        owners = {}
        for digit in digits:
            low, high = ranges[digit.pivot]
            for variable, scale in digit.others:
                both = [host.apply("mul", self.on_host(scale), end) for end in ranges[variable]]
                low, high = (
                    host.apply("add", low, host.apply("min", *both)),
                    host.apply("add", high, host.apply("max", *both)),
                )
            for guard, _, _ in guards if digit.others else ():
                form = {digit.pivot: Polynomial.of(1), **dict(digit.others)}
                low, high = self.narrowed((low, high), form, guard) or (low, high)
            shift = self.on_host(digit.shift)
            owners[digit.pivot] = host.apply("add", low, shift), host.apply("add", high, shift)
        return AccessMap(op, loops, tuple(digits), residue, ranges, owners, certain, split)

    def planes(self, digit: Digit, bounds: Range) -> Polynomial:
        """The part of a shift that goes past the digit's range, as in `x[n + i]`. One owner then serves every plane."""
        length = self.host.apply("sub", bounds[1], bounds[0])

        def is_far(atoms: Monomial) -> bool:
            size = self.host.apply("abs", self.on_host(Polynomial({atoms: digit.shift.terms[atoms]})))
            return self.context.prefers(self.host.apply("lt", length, size))

        return digit.shift.where(lambda atoms: bool(atoms) and is_far(atoms))

    def narrowed(
        self, bounds: Range, form: dict[Value, Polynomial], guard: dict[Value | None, Polynomial]
    ) -> Range | None:
        """The range of the sum `form`, if `guard` is about just that."""
        moving = {variable: scale for variable, scale in guard.items() if variable is not None}
        if moving == form:
            return self.host.apply("max", bounds[0], self.on_host(guard[None] * -1)), bounds[1]
        if moving == {variable: scale * -1 for variable, scale in form.items()}:
            return bounds[0], self.host.apply("min", bounds[1], self.on_host(guard[None]))
        return None

    def digits(self, strides: dict[Value, Polynomial], ranges: dict[Value, Range]) -> list[Digit]:
        """A variable whose steps fall within an earlier one's range joins that one's digit."""
        host, digits = self.host, list[Digit]()
        for variable, stride in strides.items():
            for position, digit in enumerate(digits):
                scale = divided(*next(iter(stride)), digit.stride) if len(stride.terms) == 1 else None
                length = host.apply("sub", *ranges[digit.pivot][::-1])
                if scale and self.context.oracle.holds(
                    host.apply("le", host.apply("abs", self.on_host(scale)), length)
                ):
                    digits[position] = digit._replace(others=(*digit.others, (variable, scale)))
                    break
            else:
                digits.append(Digit(variable, stride, (), Polynomial()))
        return sorted(digits, key=lambda digit: _weight(digit.stride))


def _shifted(digits: list[Digit], constant: Polynomial) -> tuple[list[Digit], Polynomial]:
    """Shares the constant part of an address among its digits, the largest first. Gives what is left too."""
    residue = Polynomial()
    for atoms, factor in constant:
        for position, digit in reversed(list(enumerate(digits))):
            size = digit.stride.constant if digit.stride.terms.keys() == {()} and not atoms else 0
            if size > 0:  # the nearest multiple, if a smaller digit can take the rest
                steps = round(factor / size) if position else factor // size
                shift, factor = Polynomial.of(steps), factor - steps * size
            elif shift := divided(atoms, factor, digit.stride) or Polynomial():
                factor = 0
            digits[position] = digit._replace(shift=digit.shift + shift)
        residue += Polynomial({atoms: factor})
    return digits, residue
