"""What an iteration adds to its sums, where earlier iterations fetched its operands: double buffers and prefetching.

It is proved by induction. After any `period` iterations from a multiple of `period`, whatever came before, each of the
next `period` must add one formula of its counter. So must the first `period`, from the loop's real start.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.contractions.building import FormulaBuilder, is_uniform
from retrograde.compiler.contractions.formulas import Formula
from retrograde.compiler.contractions.sums import Addend, Held, Iteration, Lanes, RunningSum, SumAlgebra
from retrograde.ir.builder import Builder
from retrograde.ir.types import BOOL

_MOST_STAGES = 5

Place = TypeVar("Place", bound=Hashable)


def steady_addends(
    algebra: SumAlgebra,
    oracle: Oracle,
    loop: Iteration,
    sums: Sequence[Place],
    resume: Callable[[bool], dict[Place, Held]],
    iterate: Callable[
        [Formula, dict[Place, Held], Iterable[Place]], tuple[dict[Place, Held], dict[Place, Sequence[Addend]]]
    ],
) -> dict[Place, Sequence[Addend]]:
    """Nothing, if no period serves. `resume` gives the state at the loop's start, or else at any iteration's."""
    formulas, type = algebra.formulas, loop.counter.type

    def changed(
        added: Mapping[Place, Sequence[Addend]], change: Callable[[Formula], Formula]
    ) -> dict[Place, Sequence[Addend]]:
        each: Callable[[Lanes], Lanes] = functools.cache(lambda lanes: algebra.each(change, lanes))
        return {
            cell: [
                Addend(tuple(map(each, factors)), tuple(Iteration(counter, change(count)) for counter, count in loops))
                for factors, loops in addends
            ]
            for cell, addends in added.items()
        }

    def step(
        base: Formula, offset: int, state: dict[Place, Held]
    ) -> tuple[dict[Place, Held], dict[Place, Sequence[Addend]]]:
        state, added = iterate(formulas.apply("add", type, base, formulas.literal(offset, type)), state, sums)
        return state, changed(added, _Fetched(algebra, oracle, loop, base, offset).settled)

    def at(
        added: Mapping[Place, Sequence[Addend]], old: Formula, new: Formula, offset: int
    ) -> dict[Place, Sequence[Addend]]:
        return changed(
            added, formulas.substitution({old: formulas.apply("add", type, new, formulas.literal(offset, type))})
        )

    def is_known(added: Mapping[Place, Sequence[Addend]]) -> bool:
        factors = {factor for addends in added.values() for addend in addends for factor in addend.factors}
        return bool(added) and not any(formulas.unknown in lane.leaves for factor in factors for lane in factor)

    zero = formulas.literal(0, type)
    for period in range(1, _MOST_STAGES + 1):
        state = start = resume(True)
        firsts = []
        for offset in range(period):
            state, added = step(zero, offset, state)
            if not is_known(added):
                return {}
            firsts.append(added)
        periodic = {cell: held for cell, held in start.items() if _is_numbered(held) and state[cell] == held}
        assert loop.counter.subject
        base = formulas.leaf(loop.counter.subject.fresh())
        formulas.multiple_of[base] = period
        state = resume(False) | periodic
        for offset in range(period):
            state = iterate(formulas.apply("add", type, base, formulas.literal(offset, type)), state, sums)[0]
        if any(state[cell] != held for cell, held in periodic.items()):
            continue
        state, added = step(base, period, state)
        if not is_known(added):
            continue
        steady = at(added, base, loop.counter, -period)
        proved = all(at(steady, loop.counter, zero, offset) == first for offset, first in enumerate(firsts))
        for offset in range(period + 1, 2 * period):
            if proved:
                state, added = step(base, offset, state)
                proved = at(steady, loop.counter, base, offset) == added
        if proved:
            return steady
    return {}


def _is_numbered(held: Held) -> bool:
    return not isinstance(held, RunningSum) and all(lane.number is not None for lane in held)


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
