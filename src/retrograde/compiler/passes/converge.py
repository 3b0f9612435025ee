"""Brings every thread to every barrier, and every lane to every warp operation. Custom calls must be dissolved.

A thread that has returned or left a loop must live on for the backward pass, so it cannot simply be absent. Branches
around a collective become predicates, loops run while any thread is live, and the others attend and contribute nothing.

    if (t < n) { f(); __syncthreads(); g(); }   ->   if (t < n) f(); __syncthreads(); if (t < n) g();
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from retrograde.compiler.analysis.flow import (
    containing,
    controls,
    cooperating,
    is_cheap,
    pointed_at,
    use_counts,
    written_in,
)
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.passes.rewriter import predicate
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, TRUE, Buffer, Const, Op, Region, Space, Value, const, substitute
from retrograde.ir.launch import threads_of
from retrograde.ir.ops import (
    ALL_LANES,
    WARP,
    Alloc,
    Apply,
    Ballot,
    Barrier,
    BlockSums,
    If,
    Load,
    Loop,
    Parallel,
    Shuffle,
    WarpAccumulate,
    WarpOp,
    WarpReduce,
    WarpSum,
)
from retrograde.ir.types import I32, U32


def converge(blocks: Parallel, lanes: Value = ALL_LANES) -> None:
    """`lanes` is the mask of the lanes that exist in the thread's warp."""
    body = threads_of(blocks).body
    if any(op.collective for op in body.walk()):
        converger = _Converger(blocks, lanes)
        converger.rewrite(body, TRUE)
        substitute(body, converger.replaced)


def _adds_a_shuffle(op: Op) -> bool:
    return isinstance(op, Apply) and op.function == "add" and any(isinstance(v.op, Shuffle) for v in op.operands)


class _Converger:
    def __init__(self, blocks: Parallel, lanes: Value) -> None:
        self.b = Builder()
        self.lanes = lanes
        self.uniformity = Uniformity(blocks)
        body = threads_of(blocks).body
        self.cooperating = cooperating(body)
        self.with_barriers = containing(body, lambda op: isinstance(op, Barrier))
        self.uses = use_counts(body)
        self.partial: set[Value] = set()  # values that only live threads have
        self.replaced: dict[Value, Value] = {}
        self.written = written_in(body.ops)
        self.occupied: set[Value] = set()  # predicates that hold in some lane of every warp that gets there

    def rewrite(self, region: Region, live: Value) -> None:
        ops, region.ops = region.ops, []
        with self.b.inside(region):
            self.sequence(ops, live)

    def sequence(self, ops: Sequence[Op], live: Value) -> None:
        waiting, outside = list[Op](), self.written
        phases = self.written_between_barriers(ops)
        for op in ops:
            self.written = phases.get(op, outside)
            if op in self.cooperating:
                self.guard(waiting, live)
                waiting = []
                self.b.span = op.span
                if isinstance(op, If):
                    self.branch(op, live)
                elif isinstance(op, Loop):
                    self.loop(op, live)
                else:
                    self.collective(op, live)
            elif live is TRUE or isinstance(op, Alloc) or self.harmless(op, live):
                self.b.add(op)
                if not self.partial.isdisjoint(op.operands):
                    self.partial.update(op.results)
            elif not waiting and _adds_a_shuffle(op):  # a ladder of these needs no branches
                total = self.b.add(op.clone({})).result
                self.replace(op.result, self.b.apply("select", live, total, 0, name=op.result.name), live)
                self.partial.add(self.replaced[op.result])
            else:
                waiting.append(op)
                self.partial.update(op.results)
        self.guard(waiting, live)
        self.written = outside

    def written_between_barriers(self, ops: Sequence[Op]) -> dict[Op, set[Buffer]]:
        """What may change while each of those runs. A tile that no thread writes there stays as it is."""
        found: dict[Op, set[Buffer]] = {}
        for start, stop in itertools.pairwise(at for at, op in enumerate(ops) if isinstance(op, Barrier)):
            phase = ops[start + 1 : stop]
            if not self.cooperating.isdisjoint(phase):
                others = {buffer for buffer in self.written if buffer.space is not Space.SHARED}
                summed = {buffer for op in Region(ops=phase).walk() if op.collective for buffer in pointed_at(op)}
                found |= dict.fromkeys(phase, others | summed | written_in(phase))
        return found

    def harmless(self, op: Op, live: Value) -> bool:
        """Whether threads that are not live may do this too. They then know the addresses that the warp shares."""
        if not self.partial.isdisjoint(op.operands):
            return False
        if isinstance(op, Load) and live in self.occupied:
            return op.buffer not in self.written and self.uniformity.of(op.result) >= WARP
        return is_cheap(op) or (isinstance(op, Apply) and op.operands[-1].type.is_float and live in self.occupied)

    def guard(self, ops: list[Op], live: Value) -> None:
        """Runs `ops` in live threads only. Their results keep their identity outside."""
        if ops:
            inner_uses = use_counts(Region(ops=ops))
            escaping = [value for op in ops for value in op.results if self.uses[value] > inner_uses[value]]
            predicate(self.b, live, ops, escaping)

    def agreed(self, values: Sequence[Value], op: Op) -> bool:
        """Whether all the threads that `op` needs have the same `values`."""
        group = BLOCK if op in self.with_barriers else WARP
        return all(value not in self.partial and self.uniformity.of(value) >= group for value in values)

    def anyone(self, live: Value, op: Op) -> Value:
        block = op in self.with_barriers
        return self.b.apply("ne", self.b.add(Barrier("or", live) if block else Ballot(self.lanes, live)).result, 0)

    def replace(self, old: Value, new: Value, live: Value) -> None:
        self.replaced[old] = self.replaced.get(new, new)
        self.known_to(live, [old])

    def known_to(self, live: Value, values: Sequence[Value]) -> None:
        if live is not TRUE:
            self.partial.update(values)

    def branch(self, op: If, live: Value) -> None:
        b = self.b
        if self.agreed([op.condition], op):
            for arm in op.regions:
                self.rewrite(arm, live)
            b.add(op)
            self.known_to(live, op.results)
            return
        arms = [(op.regions[0], op.condition), (op.regions[1], b.apply("not", op.condition))]
        # Threads that return count as having reached the others' barriers. The backward pass mirrors that.
        arms.sort(key=lambda arm: not self.with_barriers.isdisjoint(arm[0].ops), reverse=op.mirror is not None)
        for arm, condition in arms:
            inside = b.apply("and", live, condition)
            if not self.with_barriers.isdisjoint(arm.ops) or self.cooperating.isdisjoint(arm.ops):
                self.sequence(arm.ops, inside)
            else:
                self.unless_idle(arm, inside)
        for result, a, c in zip(op.results, *(arm.yields for arm in op.regions), strict=True):
            self.replace(result, b.apply("select", op.condition, a, c, name=result.name), live)

    def unless_idle(self, arm: Region, live: Value) -> None:
        """A warp with no live lane skips an arm that has no barrier."""
        condition = self.b.apply("ne", self.b.add(Ballot(self.lanes, live)).result, 0)
        inner = Region(ops=arm.ops, yields=arm.yields)
        self.occupied.add(live)
        self.rewrite(inner, live)
        self.occupied.remove(live)
        zeros = Region(yields=[const(value.type, 0) for value in arm.yields])
        arm.yields = list(self.b.add(If(condition, inner, zeros)).results)

    def loop(self, op: Loop, live: Value) -> None:
        self.known_to(live, op.body.params[1:])
        if self.agreed(controls(op), op) and (live is TRUE or op.body.yields[0] is TRUE):
            self.rewrite(op.body, live)
            self.known_to(live, op.results[1:])
        else:
            self.partial.update(op.body.params[1:], op.results)
            own_count = self.vote_on_each_iteration(op, live) if op.exits_early else self.run_to_the_most(op, live)
            self.replace(op.result, own_count, FALSE)
            op.results[0] = op.result.fresh()
            op.result.op = op
        self.b.add(op)

    def run_to_the_most(self, op: Loop, live: Value) -> Value:
        b, count = self.b, op.count
        agreed = self.agreed([count], op)
        op.operands[0] = count if agreed else self.most(b.apply("select", live, count, 0), op)
        ops, op.body.ops = op.body.ops, []
        with b.inside(op.body):
            alive = b.apply("and", live, b.apply("lt", op.counter, count))
            if not agreed and op not in self.with_barriers:
                self.occupied.add(alive)
            self.run_iterations(op, ops, alive)
        return count

    def run_iterations(self, op: Loop, ops: list[Op], alive: Value) -> None:
        self.sequence(ops, alive)
        op.body.yields[1:] = [self.b.apply("select", alive, row.next, row.param) for row in op.carried()]

    def vote_on_each_iteration(self, op: Loop, live: Value) -> Value:
        b, count, body = self.b, op.count, op.body
        first = b.apply("and", b.apply("and", live, op.operands[1]), b.apply("lt", 0, count))
        alive, iterations = Value(first.type, "alive"), Value(count.type, "n_iter")
        op.operands[:2] = [const(count.type, count.type.highest), self.anyone(first, op)]
        ops, body.ops = body.ops, []
        with b.inside(body):
            self.run_iterations(op, ops, alive)
            more = b.apply("and", body.yields[0], b.apply("lt", b.apply("add", op.counter, 1), count))
            stays = b.apply("and", alive, more)
            body.yields[0] = self.anyone(stays, op)
            counted = b.apply("add", iterations, b.cast(alive, count.type))
        op.carry(first, alive, stays)
        return op.carry(const(count.type, 0), iterations, counted)

    def most(self, count: Value, op: Op) -> Value:
        """The largest `count` among the threads that `op` needs."""
        b = self.b
        if op not in self.with_barriers and self.lanes is ALL_LANES:
            for distance in (16, 8, 4, 2, 1):
                other = b.add(Shuffle("xor", ALL_LANES, count, const(I32, distance), const(I32, WARP))).result
                count = b.apply("max", count, other)
            return count
        with b.inside(Region([Value(count.type)])) as body:
            body.yields = [self.anyone(b.apply("lt", b.apply("add", body.params[0], 1), count), op)]
        start = self.anyone(b.apply("lt", 0, count), op)
        return b.add(Loop(const(count.type, count.type.highest), start, [], body)).result

    def collective(self, op: Op, live: Value) -> None:
        b = self.b
        if isinstance(op, Barrier):
            if op.vote and not isinstance(op, BlockSums):  # which stands in no branch
                op.operands[0] = b.apply("select", live, op.operands[0], const(TRUE.type, op.vote == "and"))
            b.add(op)
            return
        assert isinstance(op, WarpOp)
        mask, op.operands[0] = op.operands[0], self.lanes
        self.known_to(live, op.results)
        if isinstance(op, WarpReduce) and op.how != "match":
            self.reduce(op, mask, live)
            return
        if isinstance(op, Shuffle | WarpSum | Ballot | WarpAccumulate):
            op.operands[1] = b.apply("select", live, op.operands[1], const(op.operands[1].type, 0))
        if isinstance(op, Shuffle) and not isinstance(op.operands[3], Const):
            op.operands[3] = b.apply("select", live, op.operands[3], WARP)
        if isinstance(op, WarpAccumulate):
            op.occupied = live in self.occupied
            op.partial = [index in self.partial for index in op.operands[3::3]]
        b.add(op)
        if isinstance(op, Ballot | WarpReduce):
            if isinstance(op, WarpReduce):
                mask = b.apply("and", mask, b.add(Ballot(self.lanes, live)).result)
            theirs, op.results = op.result, []
            self.replace(theirs, b.apply("and", op.add_result(U32), mask), live)

    def reduce(self, op: WarpReduce, mask: Value, live: Value) -> None:
        """Lanes may name different masks, so each combines the lanes of its own, one by one."""
        b, value = self.b, op.operands[1]
        type = value.type
        neutral = const(type, {"min": type.highest, "max": type.lowest, "and": -1}.get(op.how, 0))
        op.operands[1] = b.apply("select", live, value, neutral)
        if mask is ALL_LANES:
            b.add(op)
            return
        members = b.apply("and", mask, self.lanes)
        total: Value = neutral
        for lane in range(WARP):
            other = b.add(Shuffle("index", self.lanes, op.operands[1], const(I32, lane), const(I32, WARP))).result
            named = b.apply("ne", b.apply("and", members, 1 << lane), 0)
            total = b.apply(op.how, total, b.apply("select", named, other, neutral))
        self.replace(op.result, total, live)
