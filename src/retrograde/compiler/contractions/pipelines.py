"""What an iteration adds to its sums, where earlier iterations fetched its operands: double buffers and prefetching.

It is proved by induction. After any `period` iterations from a multiple of `period`, whatever came before, each of the
next `period` must add one formula of its counter. So must the first `period`, from the loop's real start.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.contractions.building import FormulaBuilder, is_uniform
from retrograde.compiler.contractions.formulas import Formula
from retrograde.compiler.contractions.sums import Addend, Held, Iteration, Lanes, SumAlgebra
from retrograde.ir.builder import Builder
from retrograde.ir.types import BOOL

_MOST_STAGES = 5
_MOST_FORMULAS = 1_000_000  # as a proof runs each stage three times

Place = TypeVar("Place", bound=Hashable)
Saved = TypeVar("Saved")
Addends = dict[Place, Sequence[Addend]]


class Steady(NamedTuple, Generic[Place, Saved]):
    addends: Addends[Place]
    base: Formula  # any multiple of the period
    ends: Sequence[Saved]  # all that the block holds after `base + period` iterations, and after each of the next


class Stepper(Protocol[Place, Saved]):
    """Runs a loop's iterations, and holds the block's state between them."""

    def forget(self, known: Mapping[Place, Held]) -> None:
        """Goes to the start of any iteration of which this is `known`."""

    def step(self, counter: Formula) -> Addends[Place]: ...

    def numbers(self) -> dict[Place, Held]:
        """The integers that the loop carries, where they are known, as the number of a stage is."""

    def save(self) -> Saved: ...

    def restore(self, saved: Saved) -> None: ...


def changed(algebra: SumAlgebra, added: Addends[Place], change: Callable[[Formula], Formula]) -> Addends[Place]:
    each: Callable[[Lanes], Lanes] = functools.cache(lambda lanes: algebra.each(change, lanes))
    return {
        cell: [
            Addend(tuple(map(each, factors)), tuple(Iteration(counter, change(count)) for counter, count in loops))
            for factors, loops in addends
        ]
        for cell, addends in added.items()
    }


def steady_addends(
    algebra: SumAlgebra, oracle: Oracle, loop: Iteration, stepper: Stepper[Place, Saved]
) -> Steady[Place, Saved] | None:
    """None if no period serves. `stepper` is at the loop's start."""
    formulas, type = algebra.formulas, loop.counter.type

    def plus(base: Formula, offset: int) -> Formula:
        return formulas.apply("add", type, base, formulas.literal(offset, type))

    def step(base: Formula, offset: int) -> Addends[Place]:
        return changed(algebra, stepper.step(plus(base, offset)), _Fetched(algebra, oracle, loop, base, offset).settled)

    def at(added: Addends[Place], old: Formula, new: Formula, offset: int) -> Addends[Place]:
        return changed(algebra, added, formulas.substitution({old: plus(new, offset)}))

    def is_known(added: Addends[Place]) -> bool:
        factors = {factor for addends in added.values() for addend in addends for factor in addend.factors}
        return bool(added) and not any(formulas.unknown in lane.leaves for factor in factors for lane in factor)

    zero, formulas.most = formulas.literal(0, type), _MOST_FORMULAS
    firsts, so_far, start = list[Addends[Place]](), stepper.save(), stepper.numbers()
    for period in range(1, _MOST_STAGES + 1):
        stepper.restore(so_far)
        firsts.append(step(zero, period - 1))
        if not is_known(firsts[-1]):
            return None
        so_far, numbers = stepper.save(), stepper.numbers()
        periodic = {cell: held for cell, held in start.items() if cell in numbers}
        if not periodic.items() <= numbers.items():
            continue
        assert loop.counter.subject
        base = formulas.leaf(loop.counter.subject.fresh())
        formulas.multiple_of[base] = period
        stepper.forget(periodic)
        for offset in range(period):
            stepper.step(plus(base, offset))
        if not periodic.items() <= stepper.numbers().items():
            continue
        ends = [stepper.save()]
        if not is_known(added := step(base, period)):
            continue
        steady = at(added, base, loop.counter, -period)
        proved = all(at(steady, loop.counter, zero, offset) == first for offset, first in enumerate(firsts))
        for offset in range(period + 1, 2 * period):
            if proved:
                ends.append(stepper.save())
                proved = at(steady, loop.counter, base, offset) == step(base, offset)
        if proved:
            return Steady(steady, base, ends)
    return None


class _Fetched:
    """A fetch is skipped where no iteration will use it. So it was made, given that iteration `base + offset` runs."""

    def __init__(self, algebra: SumAlgebra, oracle: Oracle, loop: Iteration, base: Formula, offset: int) -> None:
        self.formulas, self.oracle, self.loop, self.base, self.offset = algebra.formulas, oracle, loop, base, offset
        self.settled = self.formulas.substitution(self.chosen)
        self.always = functools.cache(self._always)

    def chosen(self, formula: Formula) -> Formula | None:
        if formula.function != "select" or any(arm.number is not None for arm in formula.operands[1:]):
            return None
        condition, then, otherwise = formula.operands
        if self.always(condition, True):
            return self.settled(then)
        return self.settled(otherwise) if self.always(condition, False) else None

    def _always(self, condition: Formula, truth: bool) -> bool:
        """A comparison of straight lines holds throughout if it does at both ends."""
        formulas, base, count = self.formulas, self.base, self.loop.trips
        if base in condition.leaves:
            if condition.function in ("eq", "ne") and truth == (condition.function == "ne"):
                orders = (condition.operands, condition.operands[::-1])
                return any(self.always(formulas.apply("lt", BOOL, *sides), True) for sides in orders)
            moving = [
                atoms for side in condition.operands for atoms in side.terms if any(base in a.leaves for a in atoms)
            ]
            if condition.function not in ("lt", "le") or any(atoms != (base,) for atoms in moving):
                return False
        last = formulas.apply("sub", count.type, count, formulas.literal(self.offset + 1, count.type))
        holds = formulas.true
        for end in formulas.literal(0, count.type), last:
            there = formulas.substitution({base: end} if base.number is None else {})(condition)
            holds = formulas.apply("and", BOOL, holds, there if truth else formulas.apply("not", BOOL, there))
        never_runs = formulas.apply("le", BOOL, count, formulas.literal(self.offset, count.type))
        claim = formulas.apply("or", BOOL, never_runs, holds)
        return is_uniform(claim, self.oracle) and self.oracle.holds(FormulaBuilder(Builder()).of(claim))
