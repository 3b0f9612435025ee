"""Keeps the pair of a body with itself out of an all-pairs gradient.

The two terms of `x[i] - x[i]` cancel exactly, but near a singularity they can be so large that adding them would
swallow all the others. So the difference keeps its value, and has no slope where j is i. Where a float was moved on its
way there, its tag stands in for the index. No two buffers may overlap.

    x[j] - x[i]   ->   only_if(j != i, x[j] - x[i])
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial
from retrograde.compiler.analysis.flow import implied, reachable
from retrograde.compiler.analysis.provenance import Column, Origin, Provenance, as_choice, orders, uncast, width_for
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.compiler.autodiff.tags import NONE, Tags, share_tags
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import TRUE, Const, Op, Region, Value, const, defined_in, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import COMPARISONS, Access, Apply, If, Load, Shuffle, Store, applied

_DEEPEST_SUM = 3
_DEEPEST_MATCH = 8


class _SamePlace(NamedTuple):
    """The test that two accesses, with no write between them, have one index, and that `second` was made."""

    first: Access
    second: Access
    made: tuple[tuple[Value, bool], ...] = ()  # conditions, and what they must be


class _SameTag(NamedTuple):
    """The test that two floats have one of `origins`, with one tag."""

    first: Value
    second: Value
    origins: tuple[Origin, ...]


_Tests = tuple[_SamePlace | _SameTag, ...]  # two values are one where all of these hold
_Step = tuple[Apply, int]  # an operation and the position of an operand


class _Product(NamedTuple):
    """A product within a sum. `path` leads from the whole sum to the first factor, and a second follows that."""

    negative: bool
    factors: tuple[Value, ...]
    path: tuple[_Step, ...]


class _Pair(NamedTuple):
    """Terms that cancel where `tests` hold. With no `terms`, that is the whole sum."""

    tests: _Tests
    terms: tuple[_Product, ...] = ()


def mask_self_differences(launch: Launch) -> bool:
    """Says whether it added tags."""
    sums = [op for op in launch.body.find(Apply) if _is_sum(op)]
    if not sums or not launch.body.find(Load):
        return False
    finder = _Finder(launch)
    pairs: dict[Op, _Pair] = {}
    for each in sums:
        if pair := finder.pair_in(each, pairs):
            pairs[each] = pair
    tagged = [test for pair in pairs.values() for test in pair.tests if isinstance(test, _SameTag)]
    wanted = [(value, origin) for test in tagged for origin in test.origins for value in test[:2]]
    if tagged:
        for b, op in rebuild(launch.body):
            b.region.ops += [*finder.imagined.get(op, ()), op]
    tags = Tags(launch, finder.provenance, wanted)
    tags.insert()
    for b, op in rebuild(launch.body):
        if isinstance(op, Apply) and op in pairs:
            tests, terms = pairs[op]
            value = None if terms else b.add(op.clone({})).result
            distinct = _any(b, [_fails(b, test, finder.provenance, tags) for test in tests])
            if value:
                op.function, op.operands, op.pinned = "only_if", [distinct, value], False
            for term in terms:
                _mask_term(b, term, distinct)
        b.add(op)
    if tagged:
        share_tags(launch.body)
    return bool(tagged)


def unmask(forward: Region, backward: Region) -> None:
    """Once the backward pass is written, the masks have done their work."""
    rewrite(lambda _, op: op.operands[1:] if op.results and applied(op.result, "only_if") else None, forward, backward)


def _any(b: Builder, conditions: Iterable[Value]) -> Value:
    return functools.reduce(functools.partial(b.apply, "or"), conditions)


def _fails(b: Builder, test: _SamePlace | _SameTag, provenance: Provenance, tags: Tags) -> Value:
    if isinstance(test, _SameTag):
        fails: Value = TRUE
        for origin in test.origins:
            # The earlier one is mostly the thread's own body, whose test then leaves the loop.
            own, other = (tags.of(value, origin) for value in sorted(test[:2], key=provenance.position))
            fails = b.apply("and", fails, b.apply("or", b.apply("ne", other, own), b.apply("eq", own, NONE)))
        return fails
    gap = provenance.polynomials.of(test.first.index) - provenance.polynomials.of(test.second.index)
    scale = math.gcd(*gap.terms.values())  # so that a body's x, y and z share one test
    sides = [Polynomial({atoms: sign * f // scale for atoms, f in gap if sign * f > 0}) for sign in (1, -1)]
    apart = b.apply("ne", *(side.build(b, width_for(gap, test.first, test.second)) for side in sides))
    return _any(b, [apart, *(b.apply("not", condition) if truth else condition for condition, truth in test.made)])


def _mask_term(b: Builder, term: _Product, distinct: Value) -> None:
    """Partial sums may have other uses, so those on the term's path are copied."""
    masked = [b.apply("only_if", distinct, factor) for factor in term.factors]
    for step in reversed(term.path):
        op, position = step
        changed = op if step is term.path[0] else b.add(op.clone({}))
        changed.operands[position : position + len(masked)] = masked
        masked = [changed.result]


# Sums as their terms


def _is_sum(op: Op | None) -> bool:
    return isinstance(op, Apply) and op.result.type.is_float and rule_name(op.function) in ("add", "sub", "fma")


def _sides(op: Apply, negative: bool = False, path: tuple[_Step, ...] = ()) -> tuple[_Product, _Product]:
    name, last = rule_name(op.function), len(op.operands) - 1
    return (
        _Product(negative, tuple(op.operands[:last]), (*path, (op, 0))),
        _Product(negative != (name == "sub"), (op.operands[last],), (*path, (op, last))),
    )


def _terms(term: _Product, masked: Container[Op]) -> Iterator[_Product]:
    """Itself, and then the terms that it is a sum of."""
    yield term
    op = term.factors[0].op
    splits = len(term.factors) == 1 and len(term.path) < _DEEPEST_SUM and op not in masked
    if splits and isinstance(op, Apply) and _is_sum(op):
        for side in _sides(op, term.negative, term.path):
            yield from _terms(side, masked)


def _signed_factors(term: _Product) -> tuple[bool, list[Value]]:
    negative, factors, pending = term.negative, list[Value](), list(term.factors)
    for factor in pending:
        op = (factor := uncast(factor)).op
        name = rule_name(op.function) if isinstance(op, Apply) else None
        if op and (name == "neg" or (name == "mul" and len(pending) < _DEEPEST_MATCH)):
            negative ^= name == "neg"
            pending += op.operands
        elif isinstance(factor, Const):
            negative ^= factor.value < 0
            factors += [] if abs(factor.value) == 1 else [const(factor.type, abs(factor.value))]
        else:
            factors.append(factor)
    return negative, factors


class _Finder:
    def __init__(self, launch: Launch) -> None:
        self.provenance = Provenance(launch)
        self.indices = {*launch.block_index, *launch.thread_index}
        self.threads = set(launch.thread_index).intersection(used_in(launch.body.ops))
        self.stores: dict[Value, list[Store]] = defaultdict(list)
        for store in launch.body.find(Store):
            self.stores[uncast(store.value)].append(store)
        self.imagined: dict[Op, list[Apply]] = defaultdict(list)  # to go before an operation, for their tags
        self.match = functools.cache(self._match)
        self.movers = functools.cache(self._movers)
        self.drivers = functools.cache(self._drivers)

    def pair_in(self, op: Apply, masked: Container[Op]) -> _Pair | None:
        if self.provenance.in_custom(op):
            return None
        for terms in product(*(_terms(side, masked) for side in _sides(op))):
            tests = self.cancel(terms)
            if tests and all(self.may_pair_bodies(test, op) for test in tests):
                return _Pair(tests, terms if any(len(term.path) > 1 for term in terms) else ())
        return None

    # When two values are one

    def cancel(self, terms: Sequence[_Product]) -> _Tests | None:
        (sign, first), (other_sign, second) = map(_signed_factors, terms)
        tests = self.match_factors(first, second) if sign != other_sign and len(first) == len(second) else None
        if tests is not None:
            return tests
        # One end may have been multiplied, or negated, before it was moved.
        root = terms[0].path[0][0]
        (sign, one), (other_sign, other) = (self.signed_product(term, root) for term in terms)
        if sign != other_sign:
            return self.match(one, other)
        for moved, plain in ((one, other), (other, one)):
            if any(applied(original, "neg") for original in self.provenance.originals(moved)):
                return self.match(moved, self.imagine("neg", [plain], root))
        return None

    def signed_product(self, term: _Product, root: Op) -> tuple[bool, Value]:
        negated = [applied(factor, "neg") for factor in term.factors]
        factors = [inner[0] if inner else factor for inner, factor in zip(negated, term.factors, strict=True)]
        negative = (term.negative + sum(map(bool, negated))) % 2 == 1
        return negative, factors[0] if len(factors) == 1 else self.imagine("mul", factors, root)

    def imagine(self, function: str, operands: list[Value], root: Op) -> Value:
        """A value that the source does not compute, such as the product within a fused multiply-add."""
        self.imagined[root].append(op := Apply(function, operands, operands[0].type))
        self.provenance.maker[op.result] = root
        return op.result

    def match_factors(self, first: list[Value], second: list[Value]) -> _Tests | None:
        """In any order. Factors that both have are set aside first."""
        tests: dict[_SamePlace | _SameTag, None] = {}
        left = list(second)
        for factor in sorted(first, key=lambda factor: factor not in second):
            matches = [(other, found) for other in left if (found := self.match(factor, other)) is not None]
            if not matches:
                return None
            other, found = min(matches, key=lambda match: len(match[1]))
            left.remove(other)
            tests |= dict.fromkeys(found)
        return tuple(tests)

    def _match(self, first: Value, second: Value, depth: int = 0) -> _Tests | None:
        """None if they are never known to be one."""
        provenance, first, second = self.provenance, uncast(first), uncast(second)
        if first is second or (provenance.as_fixed(first) or first) == provenance.as_fixed(second):
            return ()
        if not (first.type.is_float and second.type.is_float) or isinstance(first, Const) or isinstance(second, Const):
            return None
        place = self.same_place(first, second)
        # Where a store is skipped, an earlier one may have left the same body there, or in another slot of the tile.
        # Only a tag can tell.
        stale = place and (place.made or (isinstance(place.second, Load) and len(provenance.sources(first)) > 1))
        if place and not (stale and provenance.common(first, second)):
            gap = provenance.polynomials.of(place.first.index) - provenance.polynomials.of(place.second.index)
            return (place,) if gap.atoms else None if gap else ()
        a, b = first.op, second.op
        moved = provenance.sources(first) or provenance.sources(second)
        if isinstance(a, Apply) and isinstance(b, Apply) and a.function == b.function and not moved:
            if depth >= _DEEPEST_MATCH:
                return None
            for order in orders(b.function, b.operands):
                found = [self.match(x, y, depth + 1) for x, y in zip(a.operands, order, strict=False)]
                if len(a.operands) == len(order) and None not in found:
                    return tuple(dict.fromkeys(test for tests in found for test in tests or ()))
            return None
        origins = provenance.common(first, second)
        return (_SameTag(first, second, tuple(origins)),) if origins else None

    def same_place(self, first: Value, second: Value) -> _SamePlace | None:
        """Both were loaded from one array, or one was, and the thread had stored the other there."""
        provenance = self.provenance
        for loaded, other in ((first, second), (second, first)):
            if not isinstance(load := loaded.op, Load) or load.buffer in provenance.unruly:
                continue
            for access in [other.op, *self.stores[other]] if isinstance(other.op, Load) else self.stores[other]:
                if provenance.column(access) != provenance.column(load):
                    continue
                made = self.made_before(access, load) if isinstance(access, Store) else ()
                if made is not None and provenance.unchanged_between(load, access):
                    return _SamePlace(load, access, made)
        return None

    def made_before(self, store: Store, load: Load) -> tuple[tuple[Value, bool], ...] | None:
        """The conditions under which it was, if they and its index can be read at the load."""
        places = self.provenance.places
        ended = [outer for outer in places.around[store] if outer not in places.around[load]]
        made = tuple((op.condition, arm is op.regions[0]) for op, arm in ended if isinstance(op, If))
        named = [*self.provenance.polynomials.of(store.index).atoms, *(condition for condition, _ in made)]
        visible = len(made) == len(ended) and defined_in([op for op, _ in ended[:1]]).isdisjoint(named)
        return made if visible and places.order[store] < places.order[load] else None

    # Which tests are worth making. These only choose: a mask is right wherever it is put.

    def may_pair_bodies(self, test: _SamePlace | _SameTag, op: Apply) -> bool:
        """A stencil's two ends move together, and a reduction subtracts what it has found so far."""
        if isinstance(test, _SamePlace):
            return self.drivers(test.first.index) != self.drivers(test.second.index)
        apart = any(self.movers(test.first, origin) != self.movers(test.second, origin) for origin in test.origins)
        return apart and not self.is_reduced(test.first, op) and not self.is_reduced(test.second, op)

    def _drivers(self, index: Value) -> frozenset[Value]:
        """The indices, counters, quotients and data that an integer follows, clamped or wrapped round as it may be."""

        def parts(value: Value) -> Sequence[Value]:
            if isinstance(value.op, If) or applied(value, "select"):
                return self.provenance.sources(value)
            plain = isinstance(value.op, Apply) and not applied(value, "div", "shr")
            return value.op.operands if value.op and plain and value.op.operands[0].type.is_integer else ()

        return frozenset(
            value
            for value in reachable([index], parts)
            if not parts(value) and (not self.provenance.as_fixed(value) or self.follows_block(value))
        )

    def follows_block(self, value: Value) -> bool:
        return not self.indices.isdisjoint(reachable([value], lambda each: each.op.operands if each.op else ()))

    def _movers(self, value: Value, origin: Origin) -> set[Value]:
        """The drivers that choose which element it is. A load from a tile puts its own in place of the store's."""
        provenance = self.provenance
        chosen, filled, moved = set[Value](), set[Value](), set[Value]()
        for each, wanted in reachable([(value, origin)], lambda node: provenance.needs(*node)):
            op = each.op
            if isinstance(op, Shuffle):
                travels = op.mode == "index" or each in provenance.history(op.operands[1])
                moved |= {each} if travels else self.drivers(op.operands[2])
            elif isinstance(op, Load) and (stores := provenance.stores_read_by(op)):
                moved |= self.drivers(op.index)
                filled.update(*(self.drivers(store.index) for store in stores))
            elif isinstance(op, Load) and isinstance(wanted, Column):
                chosen |= self.drivers(op.index)
            elif each is wanted:
                chosen |= self.threads
        for driver in list(chosen):
            if (quotient := applied(driver, "div", "shr")) and self.drivers(quotient[0]) <= filled:
                filled.add(driver)
        return (chosen - filled) | moved

    def is_reduced(self, value: Value, op: Apply) -> bool:
        """Whether it may be an extremum, or the running result of the loop that `op` is in."""
        provenance, loops = self.provenance, self.provenance.places.loops
        counters = {param for loop in loops(op)[-1:] for param in loop.body.params}
        if isinstance(value.op, Load) and not counters.isdisjoint(self.drivers(value.op.index)):
            return False  # the loop iterates over a tile, whatever else that may hold at other times
        for each in provenance.history(value):
            if isinstance(maker := each.op, Apply) and rule_name(maker.function) in ("fmax", "fmin"):
                running = any(each in provenance.history(operand) for operand in maker.operands)
                if running or self.are_rivals(*maker.operands):
                    return True
            if any(self.is_compared(source, condition) for source, condition in self.choices(each)):
                return True
        rows = [row for loop in loops(op)[-1:] for row in loop.carried() if row.param in provenance.history(value)]
        computed = [each.op for row in rows for each in provenance.originals(row.next) if isinstance(each.op, Apply)]
        return any(loops(op)[-1] in loops(each) for each in computed)

    def choices(self, value: Value) -> Iterator[tuple[Value, Value]]:
        """Each value that it may be, with a condition that chooses that."""
        op, provenance = value.op, self.provenance
        if isinstance(op, Load):
            for store in provenance.stores_read_by(op):
                branches = [outer for outer, _ in provenance.places.around[store] if isinstance(outer, If)]
                yield from ((store.value, branch.condition) for branch in branches)
        elif choice := op.operands if isinstance(op, If) else as_choice(value):
            yield from ((source, choice[0]) for source in provenance.sources(value))

    def is_compared(self, value: Value, condition: Value) -> bool:
        for fact in implied(condition) | implied(condition, holds=False):
            sides = [uncast(side) for side in applied(fact, *COMPARISONS) or ()]
            if uncast(value) in sides and self.are_rivals(*sides):
                return True
        return False

    def are_rivals(self, first: Value, second: Value) -> bool:
        """Unlike a value and the bound that clamps it."""
        return first is not second and bool(self.provenance.common(first, second))
