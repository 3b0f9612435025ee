"""Unroll-and-jam: runs several independent threads' code in one. What they have in common is done once.

for (j...) d_w[j] += f(w[j], a);        ->     for (j...) { v = w[j];  d_w[j] += f(v, a) + f(v, b); }
for (j...) d_w[j] += f(w[j], b);
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from retrograde.compiler.analysis.flow import read_by, written_in
from retrograde.compiler.passes.ahead import loads_first
from retrograde.compiler.passes.branches import is_harmless
from retrograde.compiler.reductions.reduction import Accumulator, only_added_to
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Op, Region, Value, const, free_in
from retrograde.ir.ops import Accumulate, If, Loop, Store

_MOST_FLATTENED = 16  # operations

Copy = dict[Value, Value]  # what each value is in one of the threads


def jam(b: Builder, body: Region, copies: Sequence[Copy]) -> None:
    """The threads must not cooperate."""
    _Jammer(b, body, copies).sequence(body.ops, [TRUE] * len(copies), eager=False)


def _small(op: If) -> bool:
    """Whether it is cheaper as predicates on its stores than as a branch."""
    inside = [inner for arm in op.regions for inner in arm.ops]
    return (
        len(inside) <= _MOST_FLATTENED
        and all(is_harmless(i) or isinstance(i, Store) for i in inside)
        and not any(i.regions for i in inside)
    )


class _Jammer:
    """`live` says for each thread whether it is at this point. At least one is, where it is `occupied`."""

    def __init__(self, b: Builder, body: Region, copies: Sequence[Copy]) -> None:
        self.b, self.copies = b, copies
        self.written, self.unordered = written_in(body.ops), only_added_to(body)

    def each(self, value: Value) -> list[Value]:
        return [copy.get(value, value) for copy in self.copies]

    def flat(self, values: Sequence[Value]) -> list[Value]:
        return [own for value in values for own in self.each(value)]

    def bind(self, values: Sequence[Value], flat: Sequence[Value]) -> None:
        for at, own in enumerate(flat):
            value = values[at // len(self.copies)]
            self.copies[at % len(self.copies)][value], own.name = own, own.name or (own.op and value.name) or ""

    def same(self, value: Value) -> bool:
        return len(set(self.each(value))) == 1

    def common(self, op: Op) -> bool:
        pure = not any(written_in([op])) and all(self.written.isdisjoint(read_by(inner)) for inner in op.walk())
        return pure and all(map(self.same, free_in([op])))

    def either(self, conditions: Sequence[Value]) -> Value:
        return functools.reduce(functools.partial(self.b.apply, "or"), conditions)

    def sequence(self, ops: Sequence[Op], live: Sequence[Value], eager: bool, occupied: bool = True) -> None:
        """With `eager` most threads are expected to be live, so that a branch round their arithmetic would not pay."""
        b, waiting = self.b, list[Op]()
        sums: dict[Op, Accumulator] = {}
        for op in ops:
            b.span = op.span
            if self.common(op) and (occupied or is_harmless(op)):
                self.bind(op.results, [v for v in b.add(op.clone(self.copies[0])).results for _ in self.copies])
            elif isinstance(op, Loop) or (isinstance(op, If) and (self.worth_opening(op) or (eager and _small(op)))):
                self.apart(waiting, live, eager, sums)
                waiting = []
                self.loop(op, live, eager) if isinstance(op, Loop) else self.branch(op, live, eager)
            else:
                if isinstance(op, Accumulate) and self.joinable(op) and self.same(op.index):
                    sums[op] = Accumulator(b, op)
                self.bind(op.results, [result.fresh() for result in op.results for _ in self.copies])
                waiting.append(op)
        self.apart(waiting, live, eager, sums)
        for each in sums.values():
            b.add(Accumulate(each.op.buffer, self.each(each.op.index)[0], each.total(b)).like(each.op))

    def joinable(self, op: Accumulate) -> bool:
        return op.how == "atomic" and op.buffer in self.unordered

    def worth_opening(self, op: If) -> bool:
        inside = list(op.walk())
        joins = any(isinstance(inner, Accumulate) and self.joinable(inner) for inner in inside)
        return self.same(op.condition) or joins or any(isinstance(inner, Loop) for inner in inside)

    def apart(self, ops: list[Op], live: Sequence[Value], eager: bool, sums: dict[Op, Accumulator]) -> None:
        """Each thread's own operations. Taking them in turns lets the threads' loads be in flight together."""
        in_turns = eager or all(condition is TRUE for condition in live)
        first, rest = (ops, []) if in_turns else loads_first(ops, written_in(ops), len(ops))
        for op in first:
            for copy, condition in zip(self.copies, live, strict=True):
                self.guarded([op], copy, TRUE if is_harmless(op) else condition, sums)
        if rest:
            for copy, condition in zip(self.copies, live, strict=True):
                self.guarded(rest, copy, condition, sums)

    def guarded(self, ops: list[Op], copy: Copy, condition: Value, sums: dict[Op, Accumulator]) -> None:
        b, results = self.b, [result for op in ops for result in op.results]

        def build() -> list[Value]:
            for op in ops:
                b.span = op.span
                if isinstance(op, Accumulate) and op in sums:
                    sums[op].add(b, copy.get(op.value, op.value))
                else:
                    b.add(op.clone(copy))
            return [copy[result] for result in results]

        copy.update(zip(results, build() if condition is TRUE else b.guarded(condition, build), strict=True))

    def arm(self, arm: Region, live: Sequence[Value], eager: bool) -> Region:
        with self.b.inside() as region:
            self.sequence(arm.ops, live, eager)
            region.yields = self.flat(arm.yields)
        return region

    def branch(self, op: If, live: Sequence[Value], eager: bool) -> None:
        b, conditions = self.b, self.each(op.condition)
        if self.same(op.condition):
            self.bind(op.results, b.add(If(conditions[0], *(self.arm(a, live, eager) for a in op.regions))).results)
            return
        sides = []
        for arm, taken in zip(op.regions, (conditions, [b.apply("not", c) for c in conditions]), strict=True):
            if not arm.ops:
                sides.append(self.flat(arm.yields))
                continue
            inside = [b.apply("and", *pair) for pair in zip(live, taken, strict=True)]
            if eager and _small(op):
                self.sequence(arm.ops, inside, eager, occupied=False)
                sides.append(self.flat(arm.yields))
                continue
            region = self.arm(arm, inside, eager=False)
            zeros = Region(yields=[const(value.type, 0) for value in region.yields])
            sides.append(b.add(If(self.either(inside), region, zeros)).results)
        choices = zip(conditions * len(op.results), *sides, strict=True)
        self.bind(op.results, [b.apply("select", *choice) for choice in choices])

    def loop(self, op: Loop, live: Sequence[Value], eager: bool) -> None:
        """Unless the threads keep step, each has a limit: its count, or the iteration in which it left."""
        b, counter, carried = self.b, op.counter.fresh(), op.body.params[1:]
        limits, in_step = self.each(op.count), self.same(op.count) and not op.exits_early
        if not in_step:
            starts = zip(live, self.each(op.operands[1]), limits, strict=True)
            limits = [b.apply("select", b.apply("and", here, go), count, 0) for here, go, count in starts]
        params = [param.fresh() for param in carried for _ in self.copies]
        moving = [Value(counter.type, "iterations") for _ in limits] if op.exits_early else []
        self.bind([op.counter, *carried], [*[counter] * len(limits), *params])
        with b.inside(Region([counter, *params, *moving])) as body:
            alive = live if in_step else [b.apply("lt", counter, limit) for limit in moving or limits]
            self.sequence(op.body.ops, alive, eager or not in_step)
            b.span, following = op.span, self.flat(op.body.yields[1:])
            if not in_step:
                following = [
                    b.apply("select", *row) for row in zip([*alive] * len(carried), following, params, strict=True)
                ]
            body.yields = [TRUE, *following]
            if moving:
                done, going = b.apply("add", counter, 1), self.each(op.body.yields[0])
                leaving = [b.apply("and", here, b.apply("not", go)) for here, go in zip(alive, going, strict=True)]
                ends = [b.apply("select", leaves, done, limit) for leaves, limit in zip(leaving, moving, strict=True)]
                body.yields = [b.apply("lt", done, self.most(ends)), *following, *ends]
        inits = [*self.flat(op.operands[2:]), *(limits if moving else ())]
        loop = b.add(Loop(self.most(limits), TRUE, inits, body))
        loop.descending, loop.unroll = op.descending, 1
        finals = loop.results[1:]
        self.bind(op.results, [*(finals[len(params) :] or limits), *finals[: len(params)]])

    def most(self, counts: Sequence[Value]) -> Value:
        return functools.reduce(functools.partial(self.b.apply, "max"), dict.fromkeys(counts))
