"""Makes the threads that compute one maximum or minimum credit the same element where several tie.

Any one of them would do. But if each thread credits its own, a smooth whole such as softmax gets a wrong gradient, as
the terms of the maximum no longer cancel. So a tie goes by a key that every thread sees alike, as if the element with
the lower key were larger by a hair. No value changes.

    other = __shfl_xor_sync(mask, top, by);     other = __shfl_xor_sync(mask, top, by);
    top = top < other ? other : top;       ->   top = (top == other ? (lane ^ by) < lane : top < other) ? other : top;

Threads that meet their candidates in one order, as in a tree or a scan, agree already, and keep their own rule. So do
those of a butterfly of `fmaxf`, which halves the credit at each tie. Any other order needs keys that move with the
floats (see `tags.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from retrograde.compiler.analysis.extrema import Extremum, find_extrema
from retrograde.compiler.analysis.flow import computed_from, implied, reachable
from retrograde.compiler.analysis.provenance import Origin, Provenance, uncast
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.autodiff.tags import Tags
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Const, Op, Region, Space, Value, defined_in, substitute, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Load, Loop, Shuffle, applied
from retrograde.ir.types import BOOL, I32, computed_as

_Order = frozenset[tuple[Value, bool]]  # the values by which an index differs between threads, and if it rises


def break_ties(launch: Launch) -> bool:
    """Says whether it changed anything."""
    if not any(op.collective for op in launch.body.walk()):
        return False
    candidates = _Candidates(launch)
    keyed = candidates.needing_keys()
    wanted = [*keyed, *(each for each in candidates.extrema if _butterfly(each) and not each.is_call)]
    if not wanted:
        return False
    tests = _as_tests(launch.body, dict.fromkeys(wanted))
    keyed = [tests[each] for each in keyed if each in tests]
    origin = launch.thread_index[0]  # any one stands for all
    keys = _Keys(launch, _Candidates(launch), [(side, origin) for each in keyed for side in each.sides])
    keys.insert()
    by_test = {each.op: each for each in tests.values()}
    for b, op in rebuild(launch.body):
        if isinstance(op, Apply) and (each := by_test.get(op)):
            if each in keyed:
                second_leads = b.apply("lt", keys.of(each.second, origin), keys.of(each.first, origin))
            else:
                second_leads = _partner_leads(b, each, launch)
            sides = [b.cast(side, computed_as(side.type)) for side in each.sides]
            tied = b.apply("eq", b.cast(sides[0], sides[1].type), sides[1])
            op.operands, op.function = [tied, second_leads, b.add(op.clone({})).result], "select"
        b.add(op)
    return True


def _exchange(each: Extremum) -> Shuffle | None:
    """The shuffle by which one of the two is another lane's copy of the other."""
    for own, other in (each.sides, each.sides[::-1]):
        if isinstance(other.op, Shuffle) and uncast(other.op.operands[1]) is own:
            return other.op
    return None


def _butterfly(each: Extremum) -> Shuffle | None:
    shuffle = _exchange(each)
    return shuffle if shuffle and shuffle.mode == "xor" else None


def _partner_leads(b: Builder, each: Extremum, launch: Launch) -> Value:
    """Whether `second` is the lower lane's."""
    shuffle, lane = _butterfly(each), launch.lane(b)
    assert shuffle
    lanes = [lane, b.apply("xor", lane, shuffle.operands[2])]
    return b.apply("lt", *(lanes[::-1] if each.second is shuffle.result else lanes))


def _as_tests(body: Region, extrema: Iterable[Extremum]) -> dict[Extremum, Extremum]:
    """Gives each a comparison that picks its floats and nothing else. An index stays as the forward launch chose it."""
    tests = {each: each for each in extrema if not each.is_call and not each.chooses_integers}
    makers = {result.op: each for each in extrema if each not in tests for result in each.results}
    copies: dict[Value, Value] = {}
    replaced: dict[Value, Value] = {}
    for b, op in rebuild(body):
        b.add(op)
        if op not in makers:
            continue
        each = makers[op]
        if each.is_call:
            a, c = op.operands
            is_maximum = "max" in each.op.function
            test = b.add(Apply("lt", [a, c] if is_maximum else [c, a], BOOL))
            replaced[op.result] = b.apply("select", b.apply("or", test.result, b.apply("ne", a, a)), c, a)
            tests[each] = Extremum(test, *each.sides) if is_maximum else Extremum(test, each.second, each.first)
            continue
        for at, result in enumerate(op.results):
            arms = [arm.yields[at] for arm in op.regions] or op.operands[1:]
            if result in each.results and defined_in([op]).isdisjoint(arms):
                replaced[result] = b.apply("select", _retested(b, op.operands[0], each.op, copies), *arms)
                if each.op.result in copies and isinstance(copy := copies[each.op.result].op, Apply):
                    tests[each] = each._replace(op=copy)
    substitute(body, replaced)
    return {
        old: new._replace(first=replaced.get(new.first, new.first), second=replaced.get(new.second, new.second))
        for old, new in tests.items()
    }


def _retested(b: Builder, condition: Value, test: Apply, copies: dict[Value, Value]) -> Value:
    """The same condition, made from a copy of `test`."""
    op = condition.op
    if condition not in copies and isinstance(op, Apply) and condition.type is BOOL:
        operands = [_retested(b, operand, test, copies) for operand in op.operands]
        if op is test or operands != op.operands:
            copies[condition] = b.add(Apply(op.function, operands, BOOL)).result
    return copies.get(condition, condition)


class _Candidates(Provenance):
    """Follows a float back through extrema too, and through functions of it alone, such as a scaling."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.launch, self.uniformity = launch, Uniformity(launch.blocks)
        self.extrema = find_extrema(launch.body, self)
        self.ends = functools.cache(self._ends)

    def _sources(self, value: Value) -> list[Value]:
        moved = super()._sources(value)
        if moved or not isinstance(value.op, Apply):
            return moved
        floats = [operand for operand in value.op.operands if operand.type.is_float and not self.as_fixed(operand)]
        return floats if len(floats) == 1 or applied(value, "fmax", "fmaxf", "fmin", "fminf") else []

    def needs(self, value: Value, origin: Origin) -> list[tuple[Value, Origin]]:
        return [(source, origin) for source in self.sources(value) if not isinstance(source, Const)]

    def _ends(self, value: Value) -> set[Value]:
        """The candidates as this thread got them: from another thread, from memory, or by its own arithmetic."""

        def within_thread(each: Value) -> list[Value]:
            return [] if _is_received(each) else self.sources(each)

        return {each for each in reachable([value], within_thread) if not within_thread(each) and each.op}

    def needing_keys(self) -> list[Extremum]:
        """Those whose candidates threads may meet in different orders, and all that lead up to them."""
        exchanges = {_exchange(each) for each in self.extrema}
        unordered = [each for each in self.extrema if not self.is_ordered(each, exchanges)]
        before = reachable((side for each in unordered for side in each.sides), self.sources)
        return [each for each in self.extrema if each.first in before and each.second in before]

    def is_ordered(self, each: Extremum, exchanges: set[Shuffle | None]) -> bool:
        ends = self.ends(each.first) | self.ends(each.second)

        def sends_own(value: Value, received: Iterable[Op]) -> bool:
            """Whether the thread already has, by another way, a candidate that is sent as `value`."""
            own = ends.difference(op.result for op in received)
            return not own.isdisjoint(reachable([value], self.sources))

        shuffles = [end.op for end in ends if isinstance(end.op, Shuffle)]
        for shuffle in shuffles:
            is_broadcast = shuffle.mode == "index" and self.uniformity.of(shuffle.operands[2]) > 1
            is_step = shuffle in exchanges and shuffle.mode != "index"
            if not is_step and not (is_broadcast and not sends_own(shuffle.operands[1], [shuffle])):
                return False
        if {"up", "down"} <= {shuffle.mode for shuffle in shuffles}:
            return False
        if self.runs_in_one_thread(each.op):
            return True
        loads = [end.op for end in ends if isinstance(end.op, Load)]
        for load in loads:
            others = [other for other in loads if other.buffer is load.buffer]
            if load.buffer.space is not Space.SHARED:  # a row of the caller's that threads scan, each after its own
                group = self.uniformity.of(load.index)
                if self.places.loops(load) and any(self.uniformity.of(other.index) < group for other in others):
                    return False
                continue
            order = self.order(load.index, load)
            sent = [store for store in self.stores_read_by(load) if sends_own(store.value, others)]
            if order is None or any(self.order(other.index, other) != order for other in (*others, *sent)):
                return False
        return True

    def order(self, index: Value, at: Op) -> _Order | None:
        """None if each thread goes round from a start of its own."""
        found: set[tuple[Value, bool]] = set()
        for atoms, factor in self.polynomials.of(index):
            for atom in atoms:
                parts = self.parts_of_index(atom, at)
                if parts is None:
                    return None
                found.update((value, rises == (factor > 0)) for value, rises in parts)
        return frozenset(found)

    def parts_of_index(self, atom: Value, at: Op) -> _Order | None:
        if self.uniformity.of(atom) >= BLOCK:
            return frozenset()
        loop = self.maker.get(atom)
        if clamped := applied(atom, "min", "max"):
            parts = [self.order(operand, at) for operand in clamped]
            return None if None in parts else frozenset().union(*filter(None, parts))
        if isinstance(loop, Loop) and atom in loop.body.params[1:]:
            init, following = self.merged[atom]
            step = self.polynomials.of(following) - self.polynomials.of(atom)
            return self.order(init, at) if defined_in([loop]).isdisjoint(step.atoms) else None
        counters = {param for each in self.places.loops(at)[-1:] for param in each.body.params}
        wraps = applied(atom, "rem", "and", "xor", "select") and not counters.isdisjoint(computed_from([atom]))
        return None if wraps else frozenset([(atom, True)])

    def runs_in_one_thread(self, op: Op) -> bool:
        threads = set(self.launch.thread_index).intersection(used_in(self.launch.body.ops))
        for outer, arm in self.places.around[op]:
            facts = implied(outer.condition, arm is outer.regions[0]) if isinstance(outer, If) else {}
            for fact, truth in facts.items():
                sides = applied(fact, "eq" if truth else "ne")
                if sides and isinstance(sides[1], Const) and threads <= {*self.polynomials.of(sides[0]).atoms}:
                    return True
        return False


def _is_received(value: Value) -> bool:
    op = value.op
    return isinstance(op, Shuffle) or (isinstance(op, Load) and op.buffer.space is Space.SHARED)


class _Keys(Tags):
    """An element of an array has its index. Anything else has its iteration and thread, and its place in the code."""

    def __init__(self, launch: Launch, candidates: _Candidates, wanted: list[tuple[Value, Origin]]) -> None:
        first = [v for v in reachable((v for v, _ in wanted), candidates.sources) if not candidates.sources(v)]
        self.kinds = sorted({_kind(value) for value in first}, key=lambda value: value.serial)
        super().__init__(launch, candidates, wanted)

    def first_tag(self, b: Builder, original: Value, origin: Origin) -> Value:
        op = original.op
        is_element = _kind(original) is not original
        number = b.cast(op.operands[1], I32) if op and is_element else self.thread_and_iteration(b, original)
        return b.apply("add", b.apply("mul", number, len(self.kinds)), self.kinds.index(_kind(original)))


def _kind(value: Value) -> Value:
    op = value.op
    return op.buffer if isinstance(op, Load) and op.buffer.space is Space.GLOBAL else value
