"""Asks which threads reach which elements, as guards that a launch's numbers answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from retrograde.compiler.analysis.affine import Fits, Polynomial, Polynomials
from retrograde.compiler.analysis.flow import MOST_IMPLIED, Places, implied
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Space, Value
from retrograde.ir.launch import Launch
from retrograde.ir.numbers import Number, can_evaluate
from retrograde.ir.ops import Access, Apply, If, Loop, applied
from retrograde.ir.types import BOOL
from retrograde.plan.guards import ONE, Division, Guard, Guards, Inequality, Linear, Reach, Symbol, Within

_MOST_ACCESSES = 512  # to one array; past this the answer is not worth a launch's time


class Symbols:
    """The integers that are the same for the whole launch and that the host can compute."""

    def __init__(self, params: Sequence[Value]) -> None:
        self.known = {param: _is_exact(param) for param in params}

    def __contains__(self, value: Value) -> bool:
        if value not in self.known:
            op = value.op
            computed = isinstance(op, Apply) and bool(op.operands) and can_evaluate(op.function, op.operands[-1].type)
            from_symbols = op is not None and computed and all(operand in self for operand in op.operands)
            self.known[value] = _is_exact(value) and (isinstance(value, Const) or from_symbols)
        return self.known[value]


def _is_exact(value: Value) -> bool:
    return value.type.is_integer or value.type is BOOL


class Oracle:
    """Answers guards from one launch's numbers, and records them: a plan holds wherever the answers are the same.

    With no numbers it says no to everything, which gives the plan that holds for any launch.
    """

    def __init__(self, params: Sequence[Value], inputs: Sequence[Number] | None, sizes: Sequence[int] = ()) -> None:
        self.params, self.inputs, self.sizes = list(params), inputs, sizes
        self.uniform = Symbols(params)
        self.symbols: dict[Value, int] = {}
        self.definitions: list[Symbol] = []
        self.answers: dict[Guard, bool] = {}

    @property
    def guards(self) -> Guards:
        return Guards(tuple(self.definitions), tuple(self.answers))

    def ask(self, guard: Guard) -> bool:
        if self.inputs is not None and guard not in self.answers:
            alone = Guards(tuple(self.definitions), (guard,))
            self.answers[guard] = alone.answer(self.inputs, self.sizes)[0]
        return self.answers.get(guard, False)

    def holds(self, condition: Value) -> bool:
        if isinstance(condition, Const):
            return bool(condition.value)
        return condition in self.uniform and self.ask(Guard("true", symbol=self.symbol(condition)))

    def at_most(self, value: Value, limit: int) -> bool:
        return self.holds(Builder().apply("le", value, limit))

    def symbol(self, value: Value) -> int:
        if value not in self.symbols:
            if isinstance(value.op, Apply):
                operands = tuple(map(self.symbol, value.op.operands))
                definition = Symbol(value.op.function, operands, value.op.operands[-1].type, value.type)
            elif isinstance(value, Const):
                definition = Symbol("literal", (int(value.value),), value.type, value.type)
            else:
                definition = Symbol("input", (self.params.index(value),), value.type, value.type)
            self.symbols[value] = len(self.definitions)
            self.definitions.append(definition)
        return self.symbols[value]


class _NotAffineError(Exception):
    pass


class Ownership:
    """Who reaches what, in one launch as it stands."""

    def __init__(self, launch: Launch, oracle: Oracle) -> None:
        self.launch, self.oracle, self.uniform = launch, oracle, oracle.uniform
        self.places = Places(launch.body)
        self.polynomials = Polynomials(lambda value: value in self.uniform)
        self.variables = {index: at for at, index in enumerate([*launch.block_index, *launch.thread_index])}
        self.divisions: dict[tuple[Linear, Linear], int] = {}
        self.reaches: dict[Access, Reach | None] = {}
        self.steps: dict[Inequality | Division, None] = {}  # of the access in hand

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
        extents = tuple(map(self.oracle.symbol, (*self.launch.grid, *self.launch.block)))
        size = getattr(first.buffer, "stored_as", first.type).size
        guard = Guard(kind, reaches, extents, first.buffer.space is Space.SHARED, array, size)
        return len(reaches) == len(accesses) and self.oracle.ask(guard)

    def reach(self, op: Access) -> Reach | None:
        if op not in self.reaches:
            self.steps = {}
            whole, arms = True, []
            loops: list[int] = []
            for outer, region in self.places.around[op]:
                if isinstance(outer, Loop):
                    loops.append(self.variables.setdefault(outer.counter, 6 + len(loops)))
                    whole &= self.count(outer) and not outer.exits_early
                elif isinstance(outer, If):
                    arms.append((self.places.order[outer], outer.regions.index(region)))
                    whole &= self.condition(outer.condition, region is outer.regions[0])
            try:
                index = self.linear(self.polynomials.of(op.index))
                provided = self.within(self.polynomials.conditions(op.index))
                self.reaches[op] = Reach(index, provided, tuple(self.steps), tuple(loops), whole, tuple(arms))
            except _NotAffineError:
                self.reaches[op] = None
        return self.reaches[op]

    def assume(self, at_least_zero: Polynomial, *values: Value) -> bool:
        claims = [claim for value in values for claim in self.polynomials.conditions(value)]
        before = dict(self.steps)
        try:
            self.steps[Inequality(self.linear(at_least_zero), self.within(claims))] = None
        except _NotAffineError:
            self.steps = before
            return False
        return True

    def count(self, loop: Loop) -> bool:
        of, counter = self.polynomials.of, Polynomial.of(loop.counter)
        operands = applied((applied(loop.count, "cast") or [loop.count])[0], "trips")
        if operands and loop.count not in self.uniform:
            start, stop, step = operands
            return self.assume(of(stop) - of(start) - counter * of(step) - 1, *operands)
        return self.assume(of(loop.count) - counter - 1, loop.count)

    def condition(self, condition: Value, holds: bool) -> bool:
        """Adds the inequalities that follow. Says whether they are all that the condition means."""
        facts = implied(condition, holds)
        whole = len(facts) < MOST_IMPLIED
        for value, truth in facts.items():
            op = value.op
            if applied(value, "not", "and" if truth else "or"):
                continue
            if value in self.uniform:
                whole &= self.assume(Polynomial.of(value) - 1 if truth else Polynomial.of(value) * -1)
            elif isinstance(op, Apply) and op.function in ("lt", "le", "eq", "ne") and op.operands[0].type.is_integer:
                gap = self.polynomials.of(op.operands[1]) - self.polynomials.of(op.operands[0])
                inequalities = {
                    ("lt", True): [gap - 1],
                    ("le", True): [gap],
                    ("lt", False): [gap * -1],
                    ("le", False): [gap * -1 - 1],
                    ("eq", True): [gap, gap * -1],
                    ("ne", False): [gap, gap * -1],
                }.get((op.function, truth), [])
                whole &= all([self.assume(each, *op.operands) for each in inequalities] or [False])
            else:
                whole = False
        return whole

    def within(self, claims: Sequence[Fits]) -> tuple[Within, ...]:
        return tuple((self.linear(polynomial), type.lowest, type.highest) for polynomial, type in claims)

    def linear(self, polynomial: Polynomial) -> Linear:
        for atom in polynomial.atoms:
            if multiples := self.whole_multiples(atom):
                polynomial = polynomial.replaced(atom, multiples + Polynomial.of(atom))
        terms = []
        for atoms, factor in polynomial:
            moving = [atom for atom in atoms if atom not in self.uniform]
            if len(moving) > 1:
                raise _NotAffineError
            symbols = tuple(self.oracle.symbol(atom) for atom in atoms if atom in self.uniform)
            terms.append((self.variable(moving[0]) if moving else ONE, factor, symbols))
        return tuple(terms)

    def division(self, atom: Value) -> tuple[Value, Polynomial, bool] | None:
        """The dividend and divisor, if `atom` is a quotient or a remainder, and whether it is the remainder."""
        op = atom.op
        if (
            not isinstance(op, Apply)
            or len(op.operands) != 2
            or atom in self.uniform
            or op.operands[1] not in self.uniform
        ):
            return None
        dividend, by = op.operands
        number = int(by.value) if isinstance(by, Const) else -1
        if op.function in ("div", "rem"):
            return dividend, self.polynomials.of(by), op.function == "rem"
        if op.function == "shr" and 0 <= number < 62:
            return dividend, Polynomial.of(1 << number), False
        if op.function == "and" and number > 0 and number & (number + 1) == 0:
            return dividend, Polynomial.of(number + 1), True
        return None

    def multiples(self, dividend: Value, divisor: Polynomial) -> Polynomial:
        """The block's part of a dividend, if it divides exactly. The rest is the same however a warp is numbered."""
        size, blocks = 0 if divisor.atoms else divisor.constant, self.launch.block_index
        terms = self.polynomials.of(dividend)
        return Polynomial(
            {a: f for a, f in terms if size > 0 and f > 0 and f % size == 0 and len(a) == 1 and a[0] in blocks}
        )

    def whole_multiples(self, atom: Value) -> Polynomial:
        found = self.division(atom)
        if found is None or found[2]:
            return Polynomial()
        return Polynomial({atoms: factor // found[1].constant for atoms, factor in self.multiples(*found[:2])})

    def variable(self, atom: Value) -> int:
        if atom in self.variables:
            return self.variables[atom]
        found = self.division(atom)
        if found is None:
            raise _NotAffineError
        dividend, divisor, is_remainder = found
        key = self.linear(self.polynomials.of(dividend) - self.multiples(dividend, divisor)), self.linear(divisor)
        quotient = self.divisions.setdefault(key, 1000 + 2 * len(self.divisions))
        provided = self.within(self.polynomials.conditions(dividend))
        earlier = [step for step in self.steps if isinstance(step, Division) and step.quotient == quotient]
        if not earlier or not set(provided) <= set(earlier[0].provided):
            self.steps[Division(quotient, quotient + 1, *key, provided)] = None
        return quotient + is_remainder
