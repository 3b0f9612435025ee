"""Reverses Welford's update as a mean and a sum of squares, which need no tape and no division for each term.

The loop still gives the values, and a second one their slopes. The last mean is a constant there, as the sum of squares
is least about it.

    for (k) { n += 1; d = x[k] - mean; mean += d / n; squares += d * (x[k] - mean); }
    ->   the same; for (k) { a += x[k] - mean; b += (x[k] - mean) * (x[k] - mean); }
         mean = with_slope(mean, mean + a / n);  squares = with_slope(squares, b);
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import computed_from
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.compiler.context import Context
from retrograde.compiler.identities.copies import Copies, add_after
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Op, Value, const, defined_in, regions_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, Carried, If, Loop, applied


class _Update(NamedTuple):
    """`mean + (sample - mean) / divisor`."""

    mean: Value
    sample: Value
    divisor: Value


class _Moments(NamedTuple):
    """The samples' first two moments about the last mean, and their count before and after. None if none came."""

    sums: tuple[Value, ...]
    counts: tuple[Polynomial, Polynomial] | None = None


class _NotWelford(Exception):
    pass


def sum_moments(launch: Launch, loop: Loop, activity: Activity, context: Context) -> list[Op]:
    """Gives what it added after `loop`. It may leave dead code."""
    means = {update.mean for op in loop.body.find(Apply) if (update := _update(op.result))}
    rows = [row for row in loop.carried() if row.param.type.is_float and row.param in activity] if means else []
    for mean, squares in itertools.permutations(rows, 2):
        b, copies, copier = Builder(span=loop.span), dict[Value, Value](), Copies(launch, loop)
        centre = b.apply("detach", mean.result, name=mean.result.name)
        twin = b.add(copier.whole(copies))
        try:
            summer = _Summer(twin, centre)
            (first, second), counts = summer.loop(twin, copies[mean.result], copies[squares.result], None)
        except _NotWelford:
            continue
        originals = {atom: atom for each in counts or () for atom in each.atoms}
        originals |= {copy: value for value, copy in copies.items() if copy in originals}
        if not counts or any(atom in activity for atom in originals.values()):
            continue
        before, after = (each.build(b, centre.type, originals.__getitem__) for each in counts)
        b.region.yields = _proxies(b, mean, squares, centre, [before, after, first, second])
        is_free = copier.can_follow(b.region) and copies[mean.param] not in twin.body.params
        if is_free and context.accepts("moments", loop):
            pairs = zip((mean.result, squares.result), b.region.yields, strict=True)
            add_after(launch, loop, b.region, {v: b.apply("with_slope", v, slope, name=v.name) for v, slope in pairs})
            return b.region.ops
    return []


def _proxies(b: Builder, mean: Carried, squares: Carried, centre: Value, values: Sequence[Value]) -> list[Value]:
    """What the loop started from counts as `before` samples."""
    before, after, first, second = values
    offset = b.apply("sub", mean.init, centre)
    moment = b.apply("select", b.apply("eq", before, 0), 0, b.apply("mul", before, offset))
    moved = b.apply("add", centre, b.apply("div", b.apply("add", moment, first), after))
    spread = b.apply("add", b.apply("add", squares.init, b.apply("mul", moment, offset)), second)
    return [b.apply("select", b.apply("eq", after, before), mean.init, moved), spread]


def _sum_of_product(total: Value) -> Iterator[tuple[Value, Value, Value, bool]]:
    """Each way to read it as `start + a * b`, or with True as `start + a / b`."""
    op = total.op
    if isinstance(op, Apply) and rule_name(op.function) == "fma":
        yield op.operands[2], op.operands[0], op.operands[1], False
        yield op.operands[2], op.operands[1], op.operands[0], False
    for start, term in itertools.permutations(applied(total, "add") or (), 2):
        for a, b in itertools.permutations(applied(term, "mul") or (), 2):
            yield start, a, b, False
        if quotient := applied(term, "div", "__fdividef"):
            yield start, quotient[0], quotient[1], True


def _update(value: Value) -> _Update | None:
    for mean, step, by, divides in _sum_of_product(value):
        reciprocal = applied(by, "div") or []
        count = by if divides else reciprocal[1] if reciprocal[:1] == [const(by.type, 1)] else None
        if count and (difference := applied(step, "sub")) and difference[1] is mean:
            return _Update(mean, difference[0], count)
    return None


class _Summer:
    """Follows a mean and its squares back through a copy of the loop, and gives that copy two rows of plain sums."""

    def __init__(self, loop: Loop, centre: Value) -> None:
        self.centre, self.polynomials, self.zeros = centre, Polynomials(), (const(centre.type, 0),) * 2
        self.regions = {op: region for region in regions_in(loop.body) for op in region.ops}
        self.known: dict[tuple[Value, Value], _Moments] = {}

    def count(self, value: Value) -> Polynomial:
        if not value.type.is_float:
            return self.polynomials.of(value)
        if isinstance(value, Const) and float(value.value).is_integer():
            return Polynomial.of(int(value.value))
        if source := applied(value, "cast"):
            return self.count(source[0])
        if terms := applied(value, "add"):
            return self.count(terms[0]) + self.count(terms[1])
        return Polynomial.of(value)

    def moments(self, mean: Value, squares: Value) -> _Moments:
        op = mean.op
        if (mean, squares) not in self.known:
            if isinstance(op, If) and squares.op is op:
                self.known[mean, squares] = self.branch(op, mean, squares)
            elif isinstance(op, Loop) and squares.op is op and op in self.regions:
                starts = [op.operands[1 + op.results.index(each)] for each in (mean, squares)]
                self.known[mean, squares] = self.loop(op, mean, squares, self.moments(*starts))
            else:
                self.known[mean, squares] = self.update(mean, squares)
        return self.known[mean, squares]

    def update(self, mean: Value, squares: Value) -> _Moments:
        if not (update := _update(mean)) or squares.op not in self.regions:
            raise _NotWelford
        differences = [update.sample, update.mean], [update.sample, mean]
        for earlier, a, c, divides in _sum_of_product(squares):
            if not divides and (applied(a, "sub"), applied(c, "sub")) == differences:
                so_far, count, b = self.moments(update.mean, earlier), self.count(update.divisor), Builder()
                offset = b.apply("sub", update.sample, self.centre)
                terms = offset, b.apply("mul", offset, offset)
                sums = tuple(b.apply("add", *pair) for pair in zip(so_far.sums, terms, strict=True))
                assert squares.op
                ops = self.regions[squares.op].ops
                ops[ops.index(squares.op) : ops.index(squares.op)] = b.region.ops
                for op in b.region.ops:
                    op.span = squares.op.span
                return _Moments(sums, _in_turn(so_far.counts, (count - 1, count)))
        raise _NotWelford

    def branch(self, op: If, mean: Value, squares: Value) -> _Moments:
        """The count must be chosen with them."""
        arms = [self.moments(*(arm.yields[op.results.index(each)] for each in (mean, squares))) for arm in op.regions]
        firsts = {each.counts[0] for each in arms if each.counts}
        if len(firsts) != 1:
            raise _NotWelford
        first = firsts.pop()
        lasts = [each.counts[1] if each.counts else first for each in arms]
        chosen = (at for at in range(len(op.results)) if [self.count(arm.yields[at]) for arm in op.regions] == lasts)
        if (at := next(chosen, None)) is None:
            raise _NotWelford
        for arm, each in zip(op.regions, arms, strict=True):
            arm.yields += each.sums
        return _Moments(tuple(op.add_result(mean.type) for _ in self.zeros), (first, Polynomial.of(op.results[at])))

    def loop(self, op: Loop, mean: Value, squares: Value, before: _Moments | None) -> _Moments:
        """The count is carried with them, or else follows from the loop's counter."""
        rows = [next(row for row in op.carried() if row.result is each) for each in (mean, squares)]
        params = tuple(Value(mean.type, name) for name in ("first_moment", "second_moment"))
        self.known[rows[0].param, rows[1].param] = _Moments(params)
        following, counts = self.moments(rows[0].next, rows[1].next)
        if not counts:
            raise _NotWelford
        (first, last), counter = counts, op.counter
        counting = next((row for row in op.carried() if (self.count(row.param), self.count(row.next)) == counts), None)
        is_fixed = (defined_in([op]) - {counter}).isdisjoint(computed_from(first.atoms)) and all(
            atom is counter or counter not in computed_from([atom]) for atom in first.atoms
        )
        if counting:
            ends = self.count(counting.init), Polynomial.of(counting.result)
        elif is_fixed and first.replaced(counter, Polynomial.of(counter) + 1) == last:
            runs = self.count(op.count) if isinstance(op.count, Const) and not op.exits_early else None
            ends = first.replaced(counter, Polynomial()), first.replaced(counter, runs or Polynomial.of(op.result))
        else:
            raise _NotWelford
        columns = before.sums if before else self.zeros, params, following
        return _Moments(tuple(map(op.carry, *columns)), _in_turn(before and before.counts, ends))


def _in_turn(
    earlier: tuple[Polynomial, Polynomial] | None, later: tuple[Polynomial, Polynomial]
) -> tuple[Polynomial, Polynomial]:
    if earlier and earlier[1] != later[0]:
        raise _NotWelford
    return (earlier or later)[0], later[1]
