"""Gives loops a count, and writes their induction variables in terms of the counter.

The backward pass then saves neither. Steps and limits must have been hoisted. A count that might be wrong is not given.

    for (i = a; i < n; i += 4) f(i);   ->   for (k = 0; k < trips(a, n, 4); ++k) f(a + k * 4);
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from retrograde.compiler.analysis.flow import implied
from retrograde.compiler.passes.algebra import literal
from retrograde.ir.builder import Builder, rebuild_inside_out
from retrograde.ir.core import FALSE, TRUE, Const, Region, Value, const, defined_in, substitute
from retrograde.ir.launch import Extent
from retrograde.ir.ops import COMPARISONS, Apply, Carried, If, Loop, applied
from retrograde.ir.types import I32, I64, Scalar

_LONGEST_CHAIN = 32  # additions between a variable and its next value


class _Induction(NamedTuple):
    row: Carried
    steps: list[tuple[int, Value]]  # signs and loop-invariant values


class LoopTest(NamedTuple):
    """`low < high`, or `<=` unless `strict`. If `unequal`, the source only says `!=`."""

    low: Value
    high: Value
    strict: bool
    unequal: bool = False


def count_loops(body: Region) -> None:
    replaced: dict[Value, Value] = {}
    for b, op in rebuild_inside_out(body):
        if isinstance(op, Loop):
            _Counter(b, op, replaced).rewrite()
        else:
            b.add(op)
    substitute(body, replaced)


def readings_of(condition: Value, holds: bool) -> list[LoopTest]:
    """The ways to read a condition as a loop's test."""
    op = condition.op
    if not isinstance(op, Apply) or op.function not in COMPARISONS or not op.operands[0].type.is_integer:
        return []
    a, b = op.operands
    if op.function in ("eq", "ne"):
        return [LoopTest(a, b, True, True), LoopTest(b, a, True, True)] if holds == (op.function == "ne") else []
    return [LoopTest(a, b, op.function == "lt") if holds else LoopTest(b, a, op.function == "le")]


def _uncast(value: Value) -> Value:
    """`value` before any cast to another integer type that is at least as wide."""
    while (source := applied(value, "cast")) and source[0].type.is_integer and source[0].type.size <= value.type.size:
        value = source[0]
    return value


def _low(value: Value, type: Scalar) -> Value:
    """`value` before any casts that keep as many of its low bits as `type` has."""
    while (source := applied(value, "cast")) and source[0].type.is_integer and source[0].type.size >= type.size:
        value = source[0]
    return const(type, value.value) if isinstance(value, Const) else value


def _dropping(b: Builder, condition: Value, test: Value) -> Value:
    if both := applied(condition, "and"):
        return b.all(_dropping(b, part, test) for part in both)
    return TRUE if condition is test or applied(condition, "not") == [test] else condition


def never_negative(step: Value) -> bool:
    """An unsigned test also ends a loop that steps below zero, as in `for (k = i; (unsigned)k < n; k += direction)`."""
    op = step.op
    if isinstance(op, Apply):
        operands = op.operands[op.function == "select" :]
        keeps_sign = op.function in ("cast", "add", "mul", "div", "rem", "shl", "shr", "min", "max", "select")
        return keeps_sign and all(map(never_negative, operands))
    if isinstance(step, Const):
        return 0 <= step.value <= I32.highest
    return step.type.is_integer and not step.type.is_signed and not (op and op.regions)


def _is_stride(step: Value) -> bool:
    """As `gridDim.x * blockDim.x` is."""
    if (factors := applied(step, "mul", "cast")) and step.type.size >= 4:
        return all(map(_is_stride, factors))
    return isinstance(step, Extent) or (isinstance(step, Const) and step.type.is_integer and step.value > 0)


def _same(a: Value, b: Value) -> bool:
    return _uncast(a) is _uncast(b) or (isinstance(a, Const) and literal(a) == literal(b))


class _Counter:
    def __init__(self, b: Builder, loop: Loop, replaced: dict[Value, Value]) -> None:
        self.b, self.loop, self.replaced = b, loop, replaced
        self.inside = defined_in([loop])
        self.going_on = implied(loop.body.yields[0])

    def rewrite(self) -> None:
        b, loop = self.b, self.loop
        self.drop_narrow_twins()
        inductions = []
        for row in loop.carried():
            is_wide_integer = row.param.type.is_integer and row.param.type.size >= 4
            if is_wide_integer and (steps := self.steps(row.next, row.param, _LONGEST_CHAIN)):
                inductions.append(_Induction(row, steps))
        if not loop.bounded and not [induction for induction in inductions if self.count(induction)]:
            self.bound_geometric()
        strides = [self.stride(induction, induction.row.param.type) for induction in inductions]
        b.add(loop)

        self.going_on = {}
        start = Builder(span=loop.span)
        for (row, _), stride in zip(inductions, strides, strict=True):
            type, name = row.param.type, row.param.name
            advance = start.apply("mul", start.cast(loop.counter, type), stride)
            substitute(loop.body, {row.param: start.apply("add", row.init, advance, name=name)})
            plain = literal(row.init) == 0 and literal(stride) == 1
            loop.counter.name = name if plain else loop.counter.name or (name and f"{name}_step")
            if not loop.exits_early:
                advance = b.apply("mul", b.cast(loop.count, type), stride)
                self.replaced[row.result] = b.apply("add", row.init, advance, name=name)
        loop.body.ops[:0] = start.region.ops

    def drop_narrow_twins(self) -> None:
        """As `i` in `for (int i = wide; wide < n; wide += step, i = wide)`."""
        integers = [row for row in self.loop.carried() if row.param.type.is_integer]
        for narrow, wide in itertools.permutations(integers, 2):
            type = narrow.param.type
            pairs = (narrow.init, wide.init), (narrow.next, wide.next)
            if type.size < wide.param.type.size and all(_low(a, type) is _low(b, type) for a, b in pairs):
                start = Builder(span=self.loop.span)
                twin = start.apply("cast", wide.param, type=type, name=narrow.param.name)
                substitute(self.loop.body, {narrow.param: twin})
                self.loop.body.ops[:0] = start.region.ops
                self.inside.add(twin)

    def when_going_on(self, value: Value) -> Value:
        while True:
            op = value.op
            if isinstance(op, If) and op.condition in self.going_on:
                value = op.regions[not self.going_on[op.condition]].yields[op.results.index(value)]
            elif (choice := applied(value, "select")) and choice[0] in self.going_on:
                value = choice[1 if self.going_on[choice[0]] else 2]
            else:
                return value

    def steps(self, value: Value, param: Value, budget: int) -> list[tuple[int, Value]] | None:
        """What is added to `param` to give `value`, if that is the same in every iteration."""
        value = self.when_going_on(value)
        op = value.op
        if value is param:
            return []
        if not isinstance(op, Apply) or not budget or not value.type.is_integer or value.type.size < param.type.size:
            return None
        if op.function == "cast":
            return self.steps(op.operands[0], param, budget - 1)
        orders = {"add": [(op.operands, 1), (op.operands[::-1], 1)], "sub": [(op.operands, -1)]}
        for (moving, fixed), sign in orders.get(op.function, ()):
            if fixed not in self.inside and (steps := self.steps(moving, param, budget - 1)) is not None:
                return [*steps, (sign, fixed)]
        return None

    def stride(self, induction: _Induction, type: Scalar, direction: int = 1) -> Value:
        total: Value = const(type, 0)
        for sign, step in induction.steps:
            total = self.b.apply("add" if sign == direction else "sub", total, self.b.cast(step, type))
        return total

    def count(self, induction: _Induction) -> bool:
        """Counts the loop by a test of this variable's next value, if there is one."""
        following = self.when_going_on(induction.row.next)
        for condition, holds in self.going_on.items():
            for test, direction in itertools.product(readings_of(condition, holds), (1, -1)):
                moving, limit = test[:2][::direction]
                moves = _uncast(self.when_going_on(_uncast(moving))) is _uncast(following)
                wide_enough = moving.type.size >= induction.row.param.type.size
                usable = moves and wide_enough and limit not in self.inside
                if usable and self.count_towards(induction, test, direction, condition):
                    return True
        return False

    def count_towards(self, induction: _Induction, test: LoopTest, direction: int, condition: Value) -> bool:
        b, loop, limit = self.b, self.loop, test.high if direction == 1 else test.low
        type, signed = limit.type, I32 if induction.row.param.type.size == 4 else I64
        step = b.cast(self.stride(induction, signed, direction), type)
        size = literal(b.cast(step, signed))
        only_test = len(self.going_on) == 1
        first = b.cast(induction.row.init, type)
        low, high = (first, limit) if direction == 1 else (limit, first)
        if test.unequal:  # a signed variable that missed its limit would overflow, and an unsigned one may wrap to it
            countable = only_test and size is not None and size > 0
            countable &= type.is_signed or (size == 1 and isinstance(low, Const))
        elif size is None:  # any other step is trusted to be positive only where nothing else could end the loop
            countable = all(sign == direction and (only_test or _is_stride(each)) for sign, each in induction.steps)
            countable &= type.is_signed or all(never_negative(each) for _, each in induction.steps)
        else:
            may_skip_zero = not type.is_signed and direction == -1 and size > max(literal(low) or 0, 1)
            countable = size > 0 and (only_test or not may_skip_zero)
        # Where one of these holds, `<=` never fails, or its count cannot be formed.
        extremes = [] if test.strict else [(high, type.highest)]
        if extremes and direction == -1:
            extremes.append((low, type.lowest))
        counter = I32 if type.size == 4 else I64
        countable &= not loop.bounded or loop.counter.type is counter
        if not countable or any(literal(value) == extreme for value, extreme in extremes):
            return False

        if test.unequal and not type.is_signed:
            count = b.apply("sub", high, low)
        else:
            count = b.apply("trips", low, high if test.strict else b.apply("add", high, 1), step)
        loop.counter.type = loop.result.type = counter
        count = count if only_test else b.cast(count, loop.counter.type)
        doubtful = [(value, extreme) for value, extreme in extremes if not only_test and literal(value) is None]
        fits = only_test or (size or 0) > 2 or (type.is_signed and isinstance(low, Const) and low.value >= 0)
        count = self.saturated(count, doubtful, fits)

        started = implied(loop.operands[1])
        starts = [
            fact
            for fact, truth in started.items()
            for start in readings_of(fact, truth)
            if start.low.type is type and start[2:] == test[2:] and _same(start.low, low) and _same(start.high, high)
        ]
        if not starts:
            count = b.apply("max", count, 1)
        elif len(started) == 1:
            loop.operands[1] = TRUE
        elif not doubtful:
            loop.operands[1] = _dropping(b, loop.operands[1], starts[0])
        count = b.cast(count, counter)
        loop.operands[0] = b.apply("min", loop.count, count) if loop.bounded else count
        if not doubtful:
            loop.body.yields[0] = self.without(loop.body.yields[0], condition, loop.body)
        return True

    def saturated(self, count: Value, extremes: list[tuple[Value, int]], fits: bool) -> Value:
        """A loop with another way out may have a limit such as INT_MAX, and more iterations than a count can hold."""
        b = self.b
        tests = [b.apply("eq", value, extreme) for value, extreme in extremes]
        for endless in tests if fits else [*tests, b.apply("lt", count, 0)]:
            count = b.apply("select", endless, count.type.highest, count)
        return count

    def without(self, go: Value, test: Value, region: Region) -> Value:
        """`go`, with the `test` that the count now makes left out, where that is easy."""
        if go is test or applied(go, "not") == [test]:
            return TRUE
        if (both := applied(go, "and")) and go.op in region.ops:
            parts = [self.without(part, test, region) for part in both]
            return Builder(region, self.loop.span).apply("and", *parts)
        if isinstance(branch := go.op, If) and branch in region.ops:
            position = branch.results.index(go)
            for arm in branch.regions:
                value = arm.yields[position]
                arm.yields.append(value if value is FALSE else self.without(value, test, arm))
            return branch.add_result(go.type)
        return go

    def bound_geometric(self) -> None:
        """A loop that only halves or doubles an integer, and tests it, ends within its bits or never."""
        go = self.loop.body.yields[0]
        compared = applied(go, "lt", "le", "ne") or []
        for row in self.loop.carried():
            scaled = applied(row.next, "mul", "div", "shl", "shr")
            factor = literal(scaled[1]) if scaled and scaled[0] is row.param and row.param.type.is_integer else None
            others = [value for value in compared if _uncast(value) is not row.next]
            settles = factor and factor > 0 and (factor % 2 == 0 or not applied(row.next, "mul"))
            if settles and len(others) == 1 and others[0] not in self.inside:
                self.loop.operands[0] = const(I32, 8 * row.param.type.size + 1)
