"""The iteration domain of a launch, and its addresses as quasi-affine maps of it.

The axes are the block's and the thread's indices, and the counter of each loop. A loop that data decide is an axis of
unknown extent. An integer is quasi-affine if it is a sum of axes, and of quotients and remainders of such sums, each
times a factor that is the same for the whole launch. Who reaches what, and that nothing wraps round on the way, is
then a guard that a launch's numbers answer (plan/guards.py).
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from retrograde.compiler.analysis.affine import Fits, Polynomial, Polynomials
from retrograde.compiler.analysis.flow import MOST_IMPLIED, Places, implied, ranges_of
from retrograde.compiler.analysis.oracle import Oracle
from retrograde.ir.builder import Builder
from retrograde.ir.core import AnyOp, Const, Op, Space, Value
from retrograde.ir.launch import UNIT, Launch
from retrograde.ir.ops import COMPARISONS, Access, Apply, If, Loop, applied
from retrograde.ir.types import I64, U32
from retrograde.plan.guards import ONE, Division, Guard, Inequality, Linear, Reach, Within

_MOST_ACCESSES = 512  # to one array; past this the answer is not worth a launch's time

Affine = dict[Value | None, Polynomial]  # the factor of each variable, and under None the rest


class Coordinate(NamedTuple):
    """`blockIdx * blockDim + threadIdx` along one axis, which the thread's index stands for."""

    block: Value
    blocks: Value
    threads: Value

    def extent(self, host: Builder) -> Value:
        return host.apply("mul", host.cast(self.blocks, I64), host.cast(self.threads, I64))


class Domain:
    """Of a launch as it stands."""

    def __init__(self, launch: Launch, oracle: Oracle) -> None:
        self.launch, self.oracle, self.uniform = launch, oracle, oracle.uniform
        self.places = Places(launch.body)
        self.polynomials = Polynomials(lambda v: v in self.uniform and not applied(v, "mul", "neg", "cast"))
        self.indices = [*launch.block_index, *launch.thread_index]
        axes = zip(launch.thread_index, map(Coordinate, launch.block_index, launch.grid, launch.block), strict=True)
        self.coordinates = {thread: axis for thread, axis in axes if axis[1:] != (UNIT, UNIT)}
        self.divisions: dict[tuple[Linear, Linear], int] = {}  # the variable of each quotient
        self.reaches: dict[Access, Reach | None] = {}

    def affine(self, polynomial: Polynomial) -> Affine | None:
        terms: Affine = {None: Polynomial()}
        for atoms, factor in polynomial:
            moving = [atom for atom in atoms if atom not in self.uniform]
            if len(moving) > 1:
                return None
            key = moving[0] if moving else None
            terms[key] = terms.get(key, Polynomial()) + Polynomial({tuple(a for a in atoms if a is not key): factor})
        return terms

    def over_coordinates(self, polynomial: Polynomial, others: Iterable[Value] = ()) -> Affine | None:
        """If it is affine in the coordinates and `others` alone."""
        terms = self.affine(polynomial)
        if terms is None:
            return None
        for thread, (block, blocks, threads) in self.coordinates.items():
            of_block = terms.pop(block, Polynomial())
            if threads is UNIT and of_block:
                terms[thread] = of_block
            elif blocks is not UNIT and of_block != terms.get(thread, Polynomial()) * self.polynomials.of(threads):
                return None
        return terms if terms.keys() <= {None, *self.coordinates, *others} else None

    def division(self, value: Value) -> tuple[Value, Polynomial, bool] | None:
        """The dividend and divisor, if `value` is a quotient or a remainder, and whether it is the remainder."""
        op = value.op
        if not isinstance(op, Apply) or len(op.operands) != 2 or value in self.uniform:
            return None
        dividend, by = op.operands
        number = int(by.value) if isinstance(by, Const) and by.type.is_integer else -1
        if op.function in ("div", "rem") and by in self.uniform:
            return dividend, self.polynomials.of(by), op.function == "rem"
        if op.function == "shr" and 0 <= number < 62:
            return dividend, Polynomial.of(1 << number), False
        if op.function == "and" and number > 0 and number & (number + 1) == 0:
            return dividend, Polynomial.of(number + 1), True
        return None

    def facts(self, op: Op) -> dict[Value, bool]:
        """What the branches around it say."""
        around = [(outer, arm) for outer, arm in self.places.around[op] if isinstance(outer, If)]
        return {v: t for outer, arm in around for v, t in implied(outer.condition, arm is outer.regions[0]).items()}

    def inequalities(self, condition: Value, truth: bool) -> list[Polynomial]:
        """What is at least zero exactly where a comparison is `truth`, unless its operands wrap round."""
        op = condition.op
        if not isinstance(op, Apply) or op.function not in COMPARISONS or not op.operands[0].type.is_integer:
            return []
        gap = self.polynomials.of(op.operands[1]) - self.polynomials.of(op.operands[0])
        if op.function in ("eq", "ne"):
            return [gap, gap * -1] if truth == (op.function == "eq") else []
        gap -= op.function == "lt"
        return [gap if truth else gap * -1 - 1]

    def claims(self, *values: Value) -> list[Fits]:
        return list(dict.fromkeys(claim for value in values for claim in self.polynomials.conditions(value)))

    def fits(self, claims: Sequence[Fits], loops: Sequence[Loop] = ()) -> bool:
        """The proof that nothing wraps round: in any thread, and any iteration of `loops`."""
        if not claims:
            return True
        reach = _Encoder(self).reach(Polynomial(), claims, [(loop, loop.body) for loop in loops])
        return reach is not None and self.oracle.ask(Guard("plain", (reach,), self.extents()))

    def stay_below(self, places: Mapping[AnyOp, Polynomial], length: Polynomial) -> bool:
        """Whether each of these is at least zero, and less than `length`, wherever its operation runs."""
        reaches = []
        for op, place in places.items():
            claims = [Fits(place, U32), Fits(length - place - 1, U32)]
            reaches.append(_Encoder(self).reach(Polynomial(), claims, self.places.around[op]))
        return all(reaches) and self.oracle.ask(Guard("plain", tuple(filter(None, reaches)), self.extents()))

    def holds(self, kind: Literal["owned", "in step", "once", "covered", "plain"], accesses: Sequence[Access]) -> bool:
        """See `Guard`. The accesses are of one type, to one buffer."""
        if not accesses:
            return kind != "covered"
        first = accesses[0]
        if first.buffer.space is Space.LOCAL and kind == "owned":
            return True
        if len(accesses) > _MOST_ACCESSES:
            return False
        reaches = tuple(filter(None, map(self.reach, accesses)))
        array = self.launch.arguments.index(getattr(first.buffer, "primal", first.buffer)) if kind == "covered" else 0
        size = getattr(first.buffer, "stored_as", first.type).size
        guard = Guard(kind, reaches, self.extents(), first.buffer.space is Space.SHARED, array, size)
        return len(reaches) == len(accesses) and self.oracle.ask(guard)

    def is_owned_during(self, op: Access, counters: Sequence[Value]) -> bool:
        """Whether threads of a block that are in the same iteration of these loops reach different elements."""
        moved = [(counter,) for counter in counters]
        index = self.polynomials.of(op.index).where(lambda atoms: atoms not in moved)
        reach = _Encoder(self).reach(index, self.claims(op.index), self.places.around[op])
        return reach is not None and self.oracle.ask(Guard("owned", (reach,), self.extents(), per_block=True))

    def extents(self) -> tuple[int, ...]:
        return tuple(map(self.oracle.symbol, (*self.launch.grid, *self.launch.block)))

    def reach(self, op: Access) -> Reach | None:
        """Its access map, if it is quasi-affine."""
        if op not in self.reaches:
            index = self.polynomials.of(op.index)
            self.reaches[op] = _Encoder(self).reach(index, self.claims(op.index), self.places.around[op])
        return self.reaches[op]


class _NotAffineError(Exception):
    pass


class _Encoder:
    """Writes one access map as plain data."""

    def __init__(self, domain: Domain) -> None:
        self.domain, self.of = domain, domain.polynomials.of
        self.variables = {index: at for at, index in enumerate(domain.indices)}
        self.steps: dict[Inequality | Division, None] = {}

    def reach(self, index: Polynomial, claims: Sequence[Fits], around: Sequence[tuple[Op, object]]) -> Reach | None:
        whole, arms, loops = True, [], []
        for outer, region in around:
            if isinstance(outer, Loop):
                loops.append(self.variables.setdefault(outer.counter, len(self.variables)))
                whole &= self.count(outer) and not outer.exits_early
            elif isinstance(outer, If):
                taken = region is outer.regions[0]
                arms.append((self.domain.places.order[outer], int(not taken)))
                whole &= self.condition(outer.condition, taken)
        try:
            return Reach(self.linear(index), self.within(claims), tuple(self.steps), tuple(loops), whole, tuple(arms))
        except _NotAffineError:
            return None

    def assume(self, at_least_zero: Polynomial, *values: Value) -> bool:
        claims, extremum = self.domain.claims(*values), at_least_zero.lesser_of()
        if extremum is None or extremum in self.domain.uniform:
            return self.assume_given(at_least_zero, claims)
        operands = applied(extremum, "min", "max") or []
        sides = [*map(self.of, operands)]
        claims = [Fits(polynomial.replaced(extremum, side), type) for polynomial, type in claims for side in sides]
        claims = [*dict.fromkeys([*claims, *self.domain.claims(*operands)])]
        assumed = [self.assume_given(at_least_zero.replaced(extremum, side), claims) for side in sides]
        return all(assumed)

    def assume_given(self, at_least_zero: Polynomial, claims: Sequence[Fits]) -> bool:
        before = dict(self.steps)
        try:
            self.steps[Inequality(self.linear(at_least_zero), self.within(claims))] = None
        except _NotAffineError:
            self.steps = before
            return False
        return True

    def count(self, loop: Loop) -> bool:
        of, counter = self.of, Polynomial.of(loop.counter)
        if loop.count in self.domain.uniform:
            return self.assume(of(loop.count) - counter - 1, loop.count)
        whole = True
        for start, stop, step in ranges_of(loop.count):
            whole &= self.assume(of(stop) - of(start) - counter * of(step) - 1, start, stop, step)
        return whole

    def condition(self, condition: Value, holds: bool) -> bool:
        """Adds the inequalities that follow. Says whether they are all that the condition means."""
        facts = implied(condition, holds)
        whole = len(facts) < MOST_IMPLIED
        for value, truth in facts.items():
            if applied(value, "not", "and" if truth else "or"):
                continue
            if value in self.domain.uniform:
                whole &= self.assume(Polynomial.of(value) - 1 if truth else Polynomial.of(value) * -1)
                continue
            inequalities = self.domain.inequalities(value, truth)
            whole &= bool(inequalities)
            for inequality in inequalities:
                whole &= self.assume(inequality, *applied(value, *COMPARISONS) or ())
        return whole

    def within(self, claims: Sequence[Fits]) -> tuple[Within, ...]:
        return tuple((self.linear(polynomial), type.lowest, type.highest) for polynomial, type in claims)

    def linear(self, polynomial: Polynomial) -> Linear:
        for atom in polynomial.atoms:
            if (found := self.domain.division(atom)) and not found[2] and (blocks := self.multiples(*found[:2])):
                quotient = Polynomial({atoms: factor // found[1].constant for atoms, factor in blocks})
                polynomial = polynomial.replaced(atom, quotient + Polynomial.of(atom))
        terms = self.domain.affine(polynomial)
        if terms is None:
            raise _NotAffineError
        return tuple(
            (self.variable(atom) if atom else ONE, factor, tuple(map(self.domain.oracle.symbol, symbols)))
            for atom, scale in reversed(terms.items())
            for symbols, factor in scale
        )

    def multiples(self, dividend: Value, divisor: Polynomial) -> Polynomial:
        """The block's part of a dividend, if it divides exactly. The rest is the same however a warp is numbered."""
        size, blocks = 0 if divisor.atoms else divisor.constant, self.domain.launch.block_index
        terms = self.of(dividend)
        return Polynomial(
            {a: f for a, f in terms if size > 0 and f > 0 and f % size == 0 and len(a) == 1 and a[0] in blocks}
        )

    def variable(self, atom: Value) -> int:
        if atom in self.variables:
            return self.variables[atom]
        found, divisions = self.domain.division(atom), self.domain.divisions
        if found is None:
            raise _NotAffineError
        dividend, divisor, is_remainder = found
        key = self.linear(self.of(dividend) - self.multiples(dividend, divisor)), self.linear(divisor)
        quotient = divisions.setdefault(key, 1000 + 2 * len(divisions))
        provided = self.within(self.domain.claims(*applied(atom, "div", "rem") or [dividend]))
        earlier = [step for step in self.steps if isinstance(step, Division) and step.quotient == quotient]
        if not earlier or not set(provided) <= set(earlier[0].provided):
            self.steps[Division(quotient, quotient + 1, *key, provided)] = None
        return quotient + is_remainder
