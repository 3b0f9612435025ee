"""Proves integer inequalities from the loops and branches around an operation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import implied, ranges_of
from retrograde.compiler.analysis.oracle import Oracle
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Op, Region, Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import If, Loop, applied
from retrograde.ir.types import I64

_MOST_STEPS = 4
_MOST_FACTS = 40


class Inequalities:
    """What is at least zero within `around`. No index overflows, but an unsigned one may wrap below 0.

    With an `oracle`, what is left to prove of the launch's numbers becomes a guard.
    """

    def __init__(self, launch: Launch, around: Sequence[tuple[Op, Region]], oracle: Oracle | None = None) -> None:
        self.of, self.oracle = Polynomials().of, oracle
        self.facts: list[Polynomial] = []
        for index, extent in zip(
            [*launch.block_index, *launch.thread_index], [*launch.grid, *launch.block], strict=True
        ):
            self.facts += [self.of(index), self.of(extent) - self.of(index) - 1]
        self.digits: dict[Value, list[Polynomial]] = {}
        self.natural = {*launch.block_index, *launch.thread_index}
        for outer, region in around:
            if isinstance(outer, Loop):
                self.natural.add(outer.counter)
                self.facts.append(self.of(outer.counter))
                for start, stop, step in ranges_of(outer.count):
                    if isinstance(step, Const) and step.value > 0:
                        self.assume(self.of(start) + self.of(outer.counter) * int(step.value) + 1, stop)
            elif isinstance(outer, If):
                for fact, truth in implied(outer.condition, region is outer.regions[0]).items():
                    if found := _ordered(fact, truth):
                        self.assume(self.of(found[0]) + found[2], found[1])

    def assume(self, low: Polynomial, high: Value) -> None:
        if sides := applied(high, "min"):
            for side in sides:
                self.assume(low, side)
        unsigned = all(
            factor > 0 and all(not a.type.is_signed or a in self.natural for a in atoms)
            for atoms, factor in self.of(high)
        )
        if high.type.is_signed or unsigned:
            self.facts.append(self.of(high) - low)

    def holds(self, condition: Value, truth: bool, meaning: Callable[[Value], Polynomial]) -> bool:
        """Whether a comparison would be `truth`, if its operands had this `meaning`."""
        if parts := applied(condition, "and" if truth else "or"):
            return all(self.holds(part, truth, meaning) for part in parts)
        if parts := applied(condition, "not"):
            return self.holds(parts[0], not truth, meaning)
        if not (found := _ordered(condition, truth)):
            return False
        low, high = map(meaning, found[:2])
        return self.proves(high - low - found[2]) and (found[0].type.is_signed or self.proves(low))

    def proves(self, goal: Polynomial, steps: int = _MOST_STEPS) -> bool:
        """Whether `goal` is at least zero. Each step takes away a multiple of a fact, to cancel its first term."""
        askable = self.oracle.uniform if self.oracle else ()
        first = next(((atoms, factor) for atoms, factor in goal if not all(atom in askable for atom in atoms)), None)
        if not first and self.oracle and goal.atoms:
            b = Builder()
            return self.oracle.holds(b.apply("le", 0, goal.build(b, I64)))
        if not first or not steps:
            return not first and goal.constant >= 0
        atoms, factor = first
        for fact in self.about(atoms):
            times, left = divmod(factor, fact.terms[atoms])
            if times > 0 and not left and self.proves(goal - fact * times, steps - 1):
                return True
        sides = applied(atoms[0], "min") if len(atoms) == 1 and atoms[0].type.is_signed else None
        return bool(sides) and all(self.proves(goal.replaced(atoms[0], self.of(s)), steps - 1) for s in sides or ())

    def about(self, atoms: tuple[Value, ...]) -> Iterable[Polynomial]:
        yield from (fact for fact in self.facts[-_MOST_FACTS:] if atoms in fact.terms)
        if len(atoms) == 1 and atoms[0].type.is_signed:
            yield from (self.of(side) - self.of(atoms[0]) for side in applied(atoms[0], "min") or ())
        if len(atoms) == 1 and (parts := applied(atoms[0], "rem", "div", "shr", "and")):
            if atoms[0] not in self.digits:
                self.digits[atoms[0]] = []  # their proof may meet the digit again, as in `j < n - n % 4`
                self.digits[atoms[0]] = [*self.of_a_digit(atoms[0], *parts)]
            yield from self.digits[atoms[0]]

    def of_a_digit(self, digit: Value, whole: Value, by: Value) -> Iterator[Polynomial]:
        """Such as a thread's lane or warp."""
        is_natural = not digit.type.is_signed or self.proves(self.of(whole), 2)
        if is_natural and by.type.size >= 4 and self.proves(self.of(by) - 1, 1):
            yield self.of(digit)
            if applied(digit, "rem", "and"):
                yield self.of(by) - self.of(digit) - bool(applied(digit, "rem"))


def _ordered(condition: Value, truth: bool) -> tuple[Value, Value, int] | None:
    """`low, high, gap`, where it says that `low + gap <= high`."""
    sides = applied(condition, "lt", "le")
    if not sides or not sides[0].type.is_integer:
        return None
    low, high = sides if truth else sides[::-1]
    return low, high, int(bool(applied(condition, "lt")) == truth)
