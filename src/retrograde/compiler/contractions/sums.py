"""What the threads of a block hold while a loop is traced: a formula for each, or a sum of products of those."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from retrograde.compiler.contractions.formulas import Formula, Formulas
from retrograde.ir.ops import WARP, Apply
from retrograde.ir.types import Scalar

Lanes = tuple[Formula, ...]  # for each thread, or one for all

_MOST_WRITTEN_OUT = 8  # products, in a sum that is itself a factor


class Iteration(NamedTuple):
    """A loop that is summed over as a whole."""

    counter: Formula
    trips: Formula


class Addend(NamedTuple):
    """A product, summed over `loops`. A factor that is a condition masks it."""

    factors: tuple[Lanes, ...]
    loops: tuple[Iteration, ...] = ()


class RunningSum:
    """`addends`, added to what `start` marks or else to zero. `written_out` gives it as a formula, if it has one."""

    def __init__(
        self, addends: Sequence[Addend], start: object = None, written_out: Callable[[], Lanes] | None = None
    ) -> None:
        self.addends, self.start, self.written_out = tuple(addends), start, written_out


Held = Lanes | RunningSum


class SumAlgebra:
    def __init__(self, formulas: Formulas) -> None:
        self.formulas, self.unknown = formulas, (formulas.unknown,)

    def each(self, function: Callable[..., Formula], *operands: Lanes) -> Lanes:
        if self.unknown in operands[:1] and len(operands) == 1:
            return self.unknown
        count = max(map(len, operands))
        results = tuple(map(function, *(lanes * (count // len(lanes)) for lanes in operands)))
        return results[:1] if results.count(results[0]) == count else results

    def lanes(self, held: Held) -> Lanes:
        if not isinstance(held, RunningSum):
            return held
        return held.written_out() if held.written_out else self.unknown

    def marked(self, held: Held) -> RunningSum:
        """The start of a new sum."""
        return RunningSum((), object(), lambda: self.lanes(held))

    def as_sum(self, held: Held) -> RunningSum:
        if isinstance(held, RunningSum):
            return held
        return RunningSum([] if all(lane.number == 0 for lane in held) else [Addend((held,))])

    def apply(self, op: Apply, operands: Sequence[Held]) -> Held:
        function, type = op.function, op.result.type

        def written_out() -> Lanes:
            make = functools.partial(self.formulas.apply, function, type, pinned=op.pinned)
            return self.each(make, *map(self.lanes, operands))

        if function == "cast" and type.is_float and isinstance(inner := operands[0], RunningSum):
            return RunningSum(inner.addends, inner.start, inner.written_out and functools.cache(written_out))
        if not type.is_float or function not in ("add", "sub", "mul", "fma", "fmaf", "__fmaf_rn"):
            return written_out()
        if function == "mul":
            found = self.times(*operands)
        elif function == "add":
            found = self.plus(*operands)
        elif function == "sub":
            found = self.plus(operands[0], self.times((self.formulas.literal(-1.0, type),), operands[1]))
        else:
            found = self.plus(operands[2], self.times(*operands[:2]))
        is_short = len(found.addends) <= _MOST_WRITTEN_OUT
        return RunningSum(found.addends, found.start, functools.cache(written_out) if is_short else None)

    def plus(self, left: Held, right: Held) -> RunningSum:
        left, right = self.as_sum(left), self.as_sum(right)
        if right.start and not left.start:
            left, right = right, left
        if right.start:
            right = self.as_sum(self.lanes(right))
        return RunningSum(left.addends + right.addends, left.start)

    def times(self, left: Held, right: Held) -> RunningSum:
        """A factor goes into a product, or into each of a long sum's."""

        def addends(held: Held) -> Sequence[Addend]:
            if isinstance(held, RunningSum) and not held.start and (len(held.addends) == 1 or not held.written_out):
                return held.addends
            return [Addend((self.lanes(held),))]

        firsts, seconds = addends(left), addends(right)
        if all(len(each) > 1 or any(addend.loops for addend in each) for each in (firsts, seconds)):
            return self.as_sum(self.unknown)
        return RunningSum([Addend(a.factors + b.factors, a.loops + b.loops) for a in firsts for b in seconds])

    def choose(self, test: Branching, type: Scalar, then: Held, otherwise: Held) -> Held:
        def written_out() -> Lanes:
            select = functools.partial(self.formulas.apply, "select", type)
            return self.each(select, test.condition, self.lanes(then), self.lanes(otherwise))

        if then is otherwise or test.condition in ((self.formulas.true,), (self.formulas.false,)):
            return then if test.condition[0].number else otherwise
        if not isinstance(then, RunningSum) and not isinstance(otherwise, RunningSum):
            return written_out()
        first, second = self.as_sum(then), self.as_sum(otherwise)
        if first.start is not second.start:
            return written_out()
        pairs = zip(first.addends, second.addends, strict=False)
        addends = [each for each, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs)]
        common = len(addends)
        for arm, masks in (first, test.if_true), (second, test.if_false):
            addends += [Addend(addend.factors + masks, addend.loops) for addend in arm.addends[common:]]
        is_short = len(addends) <= _MOST_WRITTEN_OUT
        return RunningSum(addends, first.start, functools.cache(written_out) if is_short else None)

    def matrix_product(self, a: Sequence[Lanes], b: Sequence[Lanes], c: Sequence[Held], threads: int) -> list[Held]:
        """See csrc/retrograde_mma.cuh."""

        def moved(lanes: Lanes, source: Callable[[int], int]) -> Lanes:
            return tuple(lanes[(at - at % WARP + source(at % WARP)) % len(lanes)] for at in range(threads))

        @functools.cache
        def left(element: int, t: int) -> Lanes:
            return moved(a[element], lambda lane: lane - lane % 4 + t)

        @functools.cache
        def right(element: int, t: int, column: int) -> Lanes:
            return moved(b[element], lambda lane: lane % 4 * 8 + 4 * column + t)

        places = list(itertools.product(range(4), range(len(b))))
        return [
            self.plus(
                start, RunningSum([Addend((left(at // 2 * len(b) + k, t), right(k, t, at % 2))) for t, k in places])
            )
            for at, start in enumerate(c)
        ]


class Branching(NamedTuple):
    """A condition, and for each outcome the conditions that together mean it."""

    condition: Lanes
    if_true: tuple[Lanes, ...]
    if_false: tuple[Lanes, ...]
