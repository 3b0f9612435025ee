"""Reverses a sum that is rescaled by a running maximum as a plain sum, which needs no tape.

Whatever the sequence `m`, the factors telescope. The loop still gives the values, and a second one their slopes.

    for (k < n) { top = fmax(m, x[k]); s = s * exp(m - top) + exp(x[k] - top); m = top; }
    ->   the same; for (k < n) plain += exp(x[k] - m); s = with_slope(s, plain);

The second loop carries `s * exp(m - last)`, where `last` is the final maximum. That product is pushed back through the
iteration by exact identities. If any running maximum is left over, the loop stays as it is.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.analysis.flow import controls, merges, reachable
from retrograde.compiler.analysis.provenance import uncast
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.compiler.context import Context
from retrograde.compiler.identities.copies import Copies, add_after
from retrograde.compiler.identities.selections import Selection, is_long, selections
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Const, Op, Region, Value, const, defined_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Load, Loop, applied
from retrograde.ir.types import Scalar


class _Power(NamedTuple):
    """`function(scale * (high - low))`."""

    function: str
    scale: Value | None
    high: Value
    low: Value

    @property
    def rate(self) -> Hashable:
        return rule_name(self.function), self.scale


class _Weight(NamedTuple):
    """`exp(of - last)`."""

    of: Value


class _Either(NamedTuple):
    condition: Value
    then: _Sum
    otherwise: _Sum


class _Summand(NamedTuple):
    base: Value | _Weight | _Either
    factors: tuple[tuple[str, Value], ...] = ()  # each with "mul" or "div"


_Sum = tuple[_Summand, ...]


class _LeftOver(Exception):
    """A running maximum does not cancel."""


def telescope(launch: Launch, loop: Loop, activity: Activity, context: Context) -> list[Op]:
    """Gives what it added after `loop`. It may leave dead code."""
    for maximum in selections(loop, activity):
        added = _plain_sums(launch, loop, maximum, activity, False) or _plain_sums(
            launch, loop, maximum, activity, True
        )
        if added and context.accepts("telescope", loop, functools.partial(is_long, loop, [maximum])):
            add_after(launch, loop, *added)
            return added[0].ops
    return []


def _plain_sums(
    launch: Launch, loop: Loop, maximum: Selection, activity: Activity, mirrored: bool
) -> tuple[Region, dict[Value, Value]] | None:
    inside = defined_in([loop])
    powers = ((op, _power(op.result, inside)) for op in loop.body.find(Apply))
    first = next((op for op, power in powers if power and not maximum.chain.isdisjoint([power.high, power.low])), None)
    if not first:
        return None
    chosen = {each.row for each in selections(loop, activity)}
    varying = _depending_on(maximum.row.param, loop)
    sums = [row for row in loop.carried() if row.param in varying and row.result in activity and row not in chosen]
    if not sums:
        return None
    b, copies = Builder(span=loop.span), dict[Value, Value]()
    copier = Copies(launch, loop)
    twin = b.add(copier.whole(copies))
    type = max((each.type for each in (first.result, *(row.param for row in sums))), key=lambda type: type.size)
    rescaler = _Rescaler(
        b.region, twin, copies[maximum.row.param], copies[first.result], maximum.row.result, type, mirrored
    )
    try:
        plain = [rescaler.scaled(copies[row.result], copies[maximum.row.result]) for row in sums]
    except _LeftOver:
        return None
    b.region.yields = [b.cast(rescaler.build(b, each), row.result.type) for each, row in zip(plain, sums, strict=True)]
    if not copier.can_follow(b.region) or copies[maximum.row.param] in twin.body.params:
        return None
    pairs = zip(sums, b.region.yields, strict=True)
    return b.region, {
        row.result: b.apply("with_slope", row.result, slope, name=row.result.name) for row, slope in pairs
    }


def _power(value: Value, inside: set[Value]) -> _Power | None:
    """A scale must come from outside the loop, as in `exp2f((x - m) * c)` or `exp2f(x * c - m * c)`."""

    def scalings(product: Value) -> dict[Value, Value]:
        factors = applied(product, "mul") or []
        return {by: uncast(other) for by, other in zip(factors, factors[::-1], strict=True) if by not in inside}

    op = uncast(value).op
    if not isinstance(op, Apply) or rule_name(op.function) not in ("exp", "exp2", "exp10"):
        return None
    exponent = uncast(op.operands[0])
    for scale, difference in scalings(exponent).items():
        if sides := applied(difference, "sub"):
            return _Power(op.function, scale, uncast(sides[0]), uncast(sides[1]))
    if not (sides := applied(exponent, "sub")):
        return None
    high, low = map(scalings, sides)
    for scale in (scale for scale in high if scale in low):
        return _Power(op.function, scale, high[scale], low[scale])
    return _Power(op.function, None, uncast(sides[0]), uncast(sides[1]))


def _depending_on(param: Value, loop: Loop) -> set[Value]:
    users: dict[Value, list[Value]] = defaultdict(list)
    for op in loop.walk():
        for value in controls(op):
            users[value] += op.results
        for value, sources in merges(op):
            for source in sources:
                users[source].append(value)
    return reachable([param], users.__getitem__)


class _Rescaler:
    """Gives a copy of the loop rows that are free of its running `maximum`. If `mirrored`, exponents change sign."""

    def __init__(
        self, around: Region, loop: Loop, maximum: Value, power: Value, last: Value, type: Scalar, mirrored: bool
    ) -> None:
        self.inside, self.varying = defined_in([loop]), _depending_on(maximum, loop)
        self.power, self.exponent_type = _power(power, self.inside), power.type
        self.last, self.type, self.mirrored = last, type, mirrored
        self.regions = {op: region for outer in loop.walk() for region in outer.regions for op in region.ops}
        self.regions[loop] = around
        self.known: dict[tuple[Value, Value], _Sum] = {}
        self.numbers: dict[Hashable, Value] = {}
        self.number = functools.cache(self._number)

    def scaled(self, value: Value, by: Value) -> _Sum:
        """`value * exp(by - last)`."""
        key = uncast(value), uncast(by)
        if key not in self.known:
            self.known[key] = self.push(*key)
        return self.known[key]

    def push(self, value: Value, by: Value) -> _Sum:
        op = value.op
        if isinstance(value, Const) and value.value == 0:
            return ()
        if value not in self.varying and by not in self.varying:
            return (_Summand(_Weight(by), () if value is const(value.type, 1) else (("mul", value),)),)
        if high := self.ratio(value, by):
            return self.scaled(const(value.type, 1), high)
        if isinstance(op, Apply):
            return self.arithmetic(op, by)
        if isinstance(op, If):
            return self.branch(op, value, by)
        if isinstance(op, Loop):
            return self.loop(op, value, by)
        raise _LeftOver

    def ratio(self, value: Value, low: Value) -> Value | None:
        """The `high` of `exp(high - low)`."""
        power = _power(value, self.inside)
        if not power or not self.power or power.rate != self.power.rate:
            return None
        high, found = (power.low, power.high) if self.mirrored else (power.high, power.low)
        return high if found is low else None

    def arithmetic(self, op: Apply, by: Value) -> _Sum:
        name, operands = rule_name(op.function), op.operands
        if name == "add":
            return self.scaled(operands[0], by) + self.scaled(operands[1], by)
        if name in ("sub", "neg"):
            negated = _times(self.scaled(operands[-1], by), "mul", const(self.type, -1))
            return negated if name == "neg" else self.scaled(operands[0], by) + negated
        if name == "mul":
            return self.product(operands, by)
        if name == "fma":
            return self.product(operands[:2], by) + self.scaled(operands[2], by)
        if name == "div" and operands[1] not in self.varying:
            return _times(self.scaled(operands[0], by), "div", operands[1])
        if name != "select":
            raise _LeftOver
        choice = applied(by, "select")
        bys = choice[1:] if choice and choice[0] is operands[0] else [by, by]
        then, otherwise = map(self.scaled, operands[1:], bys)
        if operands[0] not in self.varying:
            return (_Summand(_Either(operands[0], then, otherwise)),)
        self.require_alike(then, otherwise)
        return then

    def product(self, factors: list[Value], by: Value) -> _Sum:
        for factor, other in (factors, factors[::-1]):
            if factor not in self.varying and other in self.varying:
                return _times(self.scaled(other, by), "mul", factor)
        for factor, other in (factors, factors[::-1]):
            if high := self.ratio(factor, by):
                return self.scaled(other, high)
        raise _LeftOver

    def branch(self, op: If, value: Value, by: Value) -> _Sum:
        """If the maximum decides it, both arms must come to the same, and then the first serves."""
        at = op.results.index(value)
        bys = [arm.yields[op.results.index(by)] if by.op is op else self.before(op, by) for arm in op.regions]
        sums = [self.scaled(arm.yields[at], each) for arm, each in zip(op.regions, bys, strict=True)]
        if op.condition in self.varying or op.condition is TRUE:
            self.require_alike(*sums)
            op.operands = [TRUE]
        for arm, each in zip(op.regions, sums, strict=True):
            arm.yields.append(self.build(Builder(arm, op.span), each))
        return (_Summand(op.add_result(self.type)),)

    def loop(self, op: Loop, value: Value, by: Value) -> _Sum:
        rows = {row.result: row for row in op.carried()}
        row, plain = rows[value], Value(self.type, value.name)
        first, param, following, _ = rows.get(by) or [self.before(op, by)] * 4
        b = Builder(span=op.span)
        start = self.build(b, self.scaled(row.init, first))
        ops = self.regions[op].ops
        ops[ops.index(op) : ops.index(op)] = b.region.ops
        self.known[row.param, uncast(param)] = (_Summand(plain),)
        end = self.build(Builder(op.body, op.span), self.scaled(row.next, following))
        return (_Summand(op.carry(start, plain, end)),)

    def before(self, op: Op, value: Value) -> Value:
        """`value`, if `op` may use it."""
        ops = self.regions[op].ops
        if value in defined_in(ops[ops.index(op) :]):
            raise _LeftOver
        return value

    def require_alike(self, first: _Sum, second: _Sum) -> None:
        if self.shape(first) != self.shape(second):
            raise _LeftOver

    def shape(self, terms: _Sum) -> Hashable:
        def of(term: _Summand) -> Hashable:
            base = self.number(term.base.of) if isinstance(term.base, _Weight) else term.base
            factors = Counter((function, self.number(factor)) for function, factor in term.factors)
            return isinstance(term.base, _Weight), base, frozenset(factors.items())

        return frozenset(Counter(map(of, terms)).items())

    def _number(self, value: Value) -> Value:
        """The first value that is computed alike."""
        op = value.op
        if value not in self.inside or not isinstance(op, Apply | Load):
            return value
        key = (op.function if isinstance(op, Apply) else "load", value.type, *map(self.number, op.operands))
        return self.numbers.setdefault(key, value)

    def build(self, b: Builder, terms: _Sum) -> Value:
        total: Value = const(self.type, 0)
        for base, factors in terms:
            if isinstance(base, _Either):
                term = b.apply("select", base.condition, self.build(b, base.then), self.build(b, base.otherwise))
            else:
                term = self.weight(b, base.of) if isinstance(base, _Weight) else base
            for function, factor in factors:
                term = b.apply(function, term, b.cast(factor, self.type))
            total = b.apply("add", total, term)
        return total

    def weight(self, b: Builder, of: Value) -> Value:
        """A maximum that is still infinite has rescaled nothing."""
        assert self.power
        type = self.type if self.power.scale is None else self.power.scale.type
        high, low = (b.cast(each, max(type, self.last.type, key=lambda type: type.size)) for each in (of, self.last))
        endless = b.apply("or", b.apply("eq", low, -math.inf), b.apply("eq", low, math.inf))
        unmoved = b.apply("and", endless, b.apply("eq", high, low))
        exponent = b.cast(
            b.apply("select", unmoved, 0, b.apply("sub", *((low, high) if self.mirrored else (high, low)))), type
        )
        if self.power.scale:
            exponent = b.apply("mul", exponent, self.power.scale)
        return b.cast(b.apply(self.power.function, b.cast(exponent, self.exponent_type)), self.type)


def _times(terms: _Sum, function: str, factor: Value) -> _Sum:
    return tuple(_Summand(base, (*factors, (function, factor))) for base, factors in terms)
