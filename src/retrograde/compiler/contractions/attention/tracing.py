"""Traces one iteration of a loop whose sums have scores in their terms, and takes the running shift out of them.

Whatever the shifts are, the rescalings telescope. So each term is as if it had been made under the last shift.

    next = fmax(m, s);  sum = sum * exp(m - next) + exp(s - next) * v;  m = next;   ->   sum adds exp(s - top) * v
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.contractions.attention.algebra import (
    Exponential,
    Growth,
    ScoreAlgebra,
    Shifted,
    candidates_of,
    uniform_or_each,
)
from retrograde.compiler.contractions.formulas import Formula, Formulas, NoContractionError
from retrograde.compiler.contractions.sums import Addend, Held, Iteration, Lanes, RunningSum
from retrograde.compiler.contractions.tracing import BlockTrace, Cell, State, type_of
from retrograde.ir.core import Buffer, Space, Value, free_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Loop, Shuffle, Store, applied
from retrograde.ir.types import BOOL, Scalar


class Shift(NamedTuple):
    """A sum is under the `growth` of minus this cell's last value. That may be a float from before the loop."""

    cell: Cell
    growth: Growth


class Scored(NamedTuple):
    """A sum that starts at zero. Its addends are under the trace's `top`, and each is also times `scales`."""

    addends: Sequence[Addend]
    shift: Shift | None
    scales: tuple[Formula, ...]  # reciprocals of floats from before the loop


class ScoreTrace(BlockTrace):
    algebra: ScoreAlgebra

    def __init__(self, launch: Launch, loop: Loop, formulas: Formulas, oracle: Oracle) -> None:
        def is_fixed(formula: Formula) -> bool:
            values = [leaf.subject for leaf in formula.leaves]
            return not formula.arrays and all(v and (v in launch.params or v in oracle.uniform) for v in values)

        super().__init__(launch, loop, ScoreAlgebra(formulas, is_fixed), oracle)
        self.top = functools.cache(lambda type: formulas.leaf(Value(type, "top")))
        self.own_floats: set[Formula] = set()  # of unknown value, from before the loop. They may not leave their lane
        self.inherited: dict[tuple[Buffer, int], object] | None = None  # the elements read that were stored before it
        self.at_start: dict[Buffer, dict[int, tuple[Scalar, Held]]] = {}

    def scored(self) -> dict[Cell, Scored]:
        self.run(self.region.ops[: self.region.ops.index(self.loop)])
        for value in free_in([self.loop]):
            if value.type.is_float and any(self.formulas.unknown in lane.leaves for lane in self.lanes(value)):
                self.held[value] = (self.formulas.leaf(value),)
                self.own_floats.add(self.formulas.leaf(value))

        entry = {cell: self.algebra.lanes(held) for cell, held in self.entry(self.loop).items()}
        unknowns = {self.formulas.unknown, *self.own_floats}
        known = {cell: lanes[0] for cell, lanes in entry.items() if type_of(cell).is_float and len(lanes) == 1}
        known = {cell: start for cell, start in known.items() if not start.leaves & unknowns}
        firsts = functools.cache(self.new_leaves)  # for each type, the shift that a sum is under at first
        shifts = {cell: self.new_leaves(type_of(cell)) for cell, start in known.items() if start.number != 0}
        sums = {cell: RunningSum((), Shifted(object(), firsts(type_of(cell)))) for cell in known if cell not in shifts}
        iteration, masks, state = self.iterate_once(dict.fromkeys(entry, self.unknown) | shifts | sums)

        following = {cell: self.algebra.lanes(state[cell]) for cell in shifts}
        telescope = _Telescope(self, shifts, following)
        found = {}
        for cell, start in sums.items():
            held, first = self.algebra.as_sum(state[cell]), start.start
            if not isinstance(first, Shifted) or not isinstance(last := held.start, Shifted):
                continue
            if last.mark is first.mark and (scored := telescope.scored(held.addends, first.shift, last)):
                addends = [Addend(each.factors + masks, (iteration, *each.loops)) for each in scored.addends]
                found[cell] = scored._replace(addends=addends)
        return found

    def new_leaves(self, type: Scalar) -> Lanes:
        """A value of the loop's state, for each thread."""
        return tuple(self.formulas.leaf(Value(type, "state")) for _ in range(self.threads))

    def iterate_once(self, state: State) -> tuple[Iteration, tuple[Lanes, ...], State]:
        """From any iteration's start. What was stored before the loop must be left as it is, if the loop reads it."""
        formulas, counts = self.formulas, self.lanes(self.loop.count)
        counter = formulas.leaf(self.loop.counter.fresh())
        formulas.multiple_of[counter] = 1
        self.write(state)
        self.inherited = {}
        self.at_start = {buffer: dict(elements) for buffer, elements in self.memory.items()}
        for cell in (cell for cell in state if isinstance(cell, tuple)):
            del self.at_start[cell[0]][cell[2] * cell[1].size]
        state = self.iterate(self.loop, counter, state)
        if any(self.memory[buffer].get(first) is not held for (buffer, first), held in self.inherited.items()):
            raise NoContractionError
        most = functools.reduce(functools.partial(formulas.apply, "max", counter.type), dict.fromkeys(counts))
        return Iteration(counter, most), (self.compute("lt", BOOL, (counter,), counts),) * (len(counts) > 1), state

    def read(self, buffer: Buffer, type: Scalar, index: Formula) -> Held:
        if self.inherited is not None and index.number is not None and buffer in self.at_start:
            first = int(index.number) * type.size
            if (held := self.at_start[buffer].get(first)) and self.memory[buffer].get(first) is held:
                self.inherited[buffer, first] = held
        return super().read(buffer, type, index)

    def is_own(self, lanes: Lanes) -> bool:
        return bool(self.own_floats) and any(not self.own_floats.isdisjoint(lane.leaves) for lane in lanes)

    def store(self, op: Store) -> bool:
        return (op.buffer.space is Space.LOCAL or not self.is_own(self.lanes(op.value))) and super().store(op)

    def shuffle(self, op: Shuffle) -> list[Held] | None:
        """A sum moves with its addends, so that lanes may share out a score."""
        held, sources = self.of(op.operands[1]), self.sources(op)

        def moved(lanes: Lanes) -> Lanes:
            if not sources or self.is_own(lanes):
                return self.unknown
            return uniform_or_each([lanes[at] for at in sources]) if len(lanes) > 1 else lanes

        if not isinstance(held, RunningSum) or held.start:
            return [moved(self.algebra.lanes(held))]
        addends = [Addend(tuple(map(moved, factors)), loops) for factors, loops in held.addends]
        is_dot = self.algebra.ends_in_dot(held)
        return [RunningSum(addends, None, None if is_dot else functools.cache(lambda: moved(self.algebra.lanes(held))))]


class _Telescope:
    """Each thread has a leaf of its own for each shift. Those that start alike, and then change alike, are one."""

    def __init__(self, trace: ScoreTrace, shifts: dict[Cell, Lanes], following: dict[Cell, Lanes]) -> None:
        self.trace, self.formulas, self.algebra = trace, trace.formulas, trace.algebra
        self.same = {leaf: leaves[0] for leaves in shifts.values() for leaf in leaves}
        while True:
            canonical, first = self.canonical({}), dict[Hashable, Formula]()
            refined = {
                leaf: first.setdefault((self.same[leaf], canonical(then) or leaf), leaf)
                for cell, leaves in shifts.items()
                for leaf, then in zip(leaves, trace.spread(following[cell]), strict=True)
            }
            if refined == self.same:
                break
            self.same = refined
        self.candidates = {cell: (leaves, following[cell]) for cell, leaves in shifts.items()}
        for leaf in sorted(trace.own_floats, key=lambda leaf: leaf.serial):
            assert leaf.subject
            self.candidates[leaf.subject] = (leaf,), (leaf,)
        self.factors, self.equality = functools.cache(self._factors), functools.cache(self._equality)
        self.under_top = functools.cache(self._under_top)

    def canonical(self, firsts: dict[Formula, Formula]) -> Callable[[Formula], Formula | None]:
        """Gives equal shifts one formula, in whatever order their maxima were taken. None for an unknown one."""
        formulas = self.formulas
        renamed = formulas.substitution(self.same | {leaf: self.same.get(it, it) for leaf, it in firsts.items()})

        def maximum(formula: Formula) -> Formula | None:
            parts = {part for each in map(ordered, candidates_of(formula)) for part in candidates_of(each) or [each]}
            if len(parts) <= 1:
                return next(iter(parts), None)
            return formulas.apply("maximum", formula.type, *sorted(parts, key=lambda part: part.serial))

        ordered = formulas.substitution(maximum)
        return lambda formula: None if formulas.unknown in formula.leaves else ordered(renamed(formula))

    def _equality(self, first: Lanes, cell: Cell) -> Callable[[Lanes, Lanes], bool]:
        """If sums start under this cell."""
        spread = self.trace.spread
        canonical = self.canonical(dict(zip(first, spread(self.candidates[cell][0]), strict=True)))
        each = functools.cache(lambda lanes: tuple(map(canonical, spread(lanes))))
        return lambda a, b: each(a) == each(b) and None not in each(a)

    def _factors(self, lanes: Lanes) -> tuple[Lanes, ...]:
        """Takes products and masks apart, where a score or a float from before the loop is in them."""
        return tuple(self.parted(lanes)) if self.algebra.has_score(lanes) or self.trace.is_own(lanes) else (lanes,)

    def parted(self, lanes: Lanes) -> Iterator[Lanes]:
        like, compute = lanes[0], self.trace.compute
        columns = [*map(uniform_or_each, zip(*(lane.operands for lane in lanes), strict=False))]
        zeros = [all(each.number == 0 for each in column) for column in columns]
        function = like.function if all(lane.function == like.function for lane in lanes) and like.type.is_float else ""
        if function == "mul" or (function == "cast" and like.operands[0].type.is_float):
            yield from (factor for column in columns for factor in self.factors(column))
        elif function == "div" and like.operands[0].number != 1 and self.trace.is_own(columns[1]):
            yield from self.factors(columns[0])
            yield compute("div", like.type, (self.formulas.literal(1.0, like.type),), columns[1])
        elif function == "select" and any(zeros[1:]):
            yield columns[0] if zeros[2] else compute("not", BOOL, columns[0])
            yield from self.factors(columns[1 if zeros[2] else 2])
        else:
            yield lanes

    def is_scale(self, factor: Lanes) -> bool:
        """Its sum can be divided by it again, as only an infinity has a reciprocal of zero."""
        like, own = factor[0], self.trace.own_floats
        if len(factor) > 1 or like.leaves.isdisjoint(own):
            return False
        if like.subject and like in own:
            return any(getattr(each, "value", 0) == 1 for each in (applied(like.subject, "div") or [])[:1])
        return like.function == "div" and like.operands[0].number == 1 and like.operands[1] in own

    def scored(self, addends: Sequence[Addend], first: Lanes, last: Shifted) -> Scored | None:
        parted = [
            Addend(tuple(part for factor in factors for part in self.factors(factor)), loops)
            for factors, loops in addends
        ]
        scales = {tuple(each[0] for each in factors if self.is_scale(each)) for factors, _ in parted}
        parted = [Addend(tuple(f for f in factors if not self.is_scale(f)), loops) for factors, loops in parted]
        if len(scales) != 1 or any(factors[0][0].function != "under" for factors, _ in parted):
            return None
        for cell, (_, following) in self.candidates.items():
            equal = self.equality(first, cell) if type_of(cell) is first[0].type else None
            if equal and equal(last.shift, following) and all(equal(p.high, met) for p, met in last.rescalings):
                chains = [self.chain(addend, equal) for addend in parted]
                growths = [each.growth for each, _ in last.rescalings] + [each[1] for each in chains if each]
                if all(chains) and len({growth.key for growth in growths}) == 1:
                    return Scored([each[0] for each in chains if each], Shift(cell, growths[0]), scales.pop())
        plain = [Addend(factors[1:], loops) for factors, loops in parted]
        return None if last.rescalings else Scored(plain, None, scales.pop())

    def chain(self, addend: Addend, equal: Callable[[Lanes, Lanes], bool]) -> tuple[Addend, Growth] | None:
        """Joins `exp(x - a) * exp(a - b)`, and so on up to the addend's shift, into `exp(x - top)`."""
        under, *factors = addend.factors
        shift, used = tuple(lane.operands[0] for lane in under), list[Exponential]()
        for _ in range(len(factors)):
            powers = ((factor, self.algebra.exponential(factor)) for factor in factors)
            for factor, power in powers:
                if power and equal(power.low, shift) and all(power.growth.key == each.growth.key for each in used):
                    factors.remove(factor)
                    used.append(power)
                    shift = power.high
                    break
        if not used:
            return None
        return Addend((self.under_top(used[-1].growth, shift), *factors), addend.loops), used[-1].growth

    def _under_top(self, growth: Growth, high: Lanes) -> Lanes:
        type, compute = high[0].type, self.trace.compute
        exponent = compute("sub", type, high, (self.trace.top(type),))
        return compute(
            growth.function, type, compute("mul", type, exponent, (growth.rate,)) if growth.rate else exponent
        )
