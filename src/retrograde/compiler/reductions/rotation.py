"""Where all lanes add to one element in each iteration, has them take the iterations in different orders.

Each element's sum then travels from lane to lane. That is one shuffle for each term, where a warp's reduction has five.

    for (j < 32)                         ->     for (k < 32) sum = __shfl_xor_sync(~0, sum + f(lane ^ k), next(k));
      atomicAdd(&d_tile[j], f(j));              atomicAdd(&d_tile[lane], sum);
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from retrograde.compiler.analysis.flow import (
    Places,
    carries_only_sums,
    computed_from,
    controls,
    cooperates,
    is_cheap,
    written_in,
)
from retrograde.compiler.analysis.uniformity import Uniformity
from retrograde.compiler.context import Context
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.passes.speculation import drop_masks, has_masks, unless_not_finite
from retrograde.compiler.reductions.gather import TermSlice
from retrograde.compiler.reductions.reduction import Accumulator, redirect
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Const, Op, Region, Space, Tape, Value, clone_region, const, defined_in
from retrograde.ir.launch import Launch, volume
from retrograde.ir.ops import ALL_LANES, WARP, Access, Accumulate, Apply, If, Load, Loop, Shuffle, WarpBarrier
from retrograde.ir.types import I32

_MOST_SUMS = 16
_WORK_FOR_EACH_SUM = 4  # operations. With fewer, a gather that computes the terms again is cheaper
_UNROLLED = 8
_RESIDENT_THREADS = 512  # left to itself, ptxas saves registers and runs the unrolled steps one after another


def rotate(launch: Launch, context: Context) -> bool:
    """Says whether it changed anything. It leaves variables to promote."""
    threads = volume(Builder(), launch.block)
    if not isinstance(threads, Const) or threads.value % WARP or not context.allows("rotate"):
        return False
    places, uniformity = Places(launch.body), Uniformity(launch.blocks)

    def is_legal(loop: Loop) -> bool:
        deciding = [loop.count, *(value for outer, _ in places.around[loop] for value in controls(outer))]
        is_together = all(uniformity.of(value) >= WARP for value in deciding)
        return is_together and _is_order_free(loop) and _shares_addresses(loop, uniformity)

    loops = [loop for loop in launch.body.find(Loop) if is_legal(loop)]
    chosen = {loop for loop in loops if context.accepts("rotate", loop, functools.partial(_pays, loop, context))}

    def rule(b: Builder, op: Op) -> list[Value] | None:
        return _Rotation(b, op, launch.lane(b)).build() if isinstance(op, Loop) and op in chosen else None

    if chosen:
        launch.keep_resident(_RESIDENT_THREADS)
    return bool(chosen) and rewrite(rule, launch.body)


def _is_order_free(loop: Loop) -> bool:
    if loop.exits_early or cooperates(loop) or loop.body.find(Loop):
        return False
    changing = written_in([loop])
    for op in loop.body.walk():
        if isinstance(op, Access) and (op.buffer.space is Space.LOCAL or isinstance(op.buffer, Tape) or op.volatile):
            return False
        is_term = isinstance(op, Accumulate) and op.how == "atomic"
        if not (is_term or isinstance(op, Apply | If) or (isinstance(op, Load) and op.buffer not in changing)):
            return False
    return carries_only_sums(loop)


def _shares_addresses(loop: Loop, uniformity: Uniformity) -> bool:
    """Whether each term's address is the same for a warp, and follows from the counter alone."""
    terms, inside = loop.body.find(Accumulate), defined_in([loop])
    parts = computed_from(op.index for op in terms)
    return (
        0 < len(terms) <= _MOST_SUMS
        and loop.counter in parts
        and all(uniformity.of(op.index) >= WARP for op in terms)
        and all(value is loop.counter or (value.op and is_cheap(value.op)) for value in parts & inside)
    )


def _pays(loop: Loop, context: Context) -> bool:
    terms = loop.body.find(Accumulate)
    is_short = loop.count in context.oracle.uniform and context.is_few(loop.count, WARP - 1)
    # Lanes that are at different iterations take different branches, where a warp might have skipped one.
    if is_short or not set(loop.body.ops).issuperset(terms):
        return False
    work = [op for op in TermSlice(Region(ops=loop.body.ops), terms).code.walk() if isinstance(op, Apply)]
    return sum(op.result.type.is_float and op.function != "select" for op in work) >= _WORK_FOR_EACH_SUM * len(terms)


class _Rotation:
    def __init__(self, b: Builder, loop: Loop, lane: Value) -> None:
        self.b, self.loop, self.lane = b, loop, b.cast(lane, loop.count.type)
        self.terms = loop.body.find(Accumulate)

    def build(self) -> list[Value]:
        b, loop = self.b, self.loop
        with b.inside(Region(param.fresh() for param in loop.body.params)) as body:
            turn, *own = body.params
            turn.name = "turn"
            first = b.apply("mul", turn, WARP)
            sums = self.turn(first, own, masked=False)
            if has_masks(loop.body):
                sums = unless_not_finite(b, sums, lambda: self.turn(first, own, masked=True), by_warp=True)
            self.deliver(b.apply("add", first, self.lane), sums[len(own) :])
            body.yields = [TRUE, *sums[: len(own)]]
        b.add(WarpBarrier(ALL_LANES))  # lanes add on each other's behalf
        turns = b.add(Loop(b.apply("trips", 0, loop.count, WARP), TRUE, loop.operands[2:], body))
        turns.unroll = 1
        b.add(WarpBarrier(ALL_LANES))
        return [loop.count, *turns.results[1:]]

    def turn(self, first: Value, own: Sequence[Value], masked: bool) -> list[Value]:
        """Gives the loop's own sums after 32 more iterations, and then each term's sum for iteration `first + lane`."""
        b, loop, type = self.b, self.loop, self.loop.count.type
        travelling = [Accumulator(b, op) for op in self.terms]
        with b.inside(Region([Value(type, "step"), *(param.fresh() for param in loop.body.params[1:])])) as body:
            step, *before = body.params
            counter = b.apply("add", first, b.apply("xor", self.lane, step), name=loop.counter.name)
            known = dict(zip(loop.body.params, [counter, *before], strict=True))
            code = clone_region(Region(ops=loop.body.ops, yields=loop.body.yields[1:]), known)
            redirect(code, dict(zip(code.find(Accumulate), travelling, strict=True)))
            if not masked:
                drop_masks(code)
            is_whole = isinstance(loop.count, Const) and loop.count.value % WARP == 0
            exists = TRUE if is_whole else b.apply("lt", counter, loop.count)
            body.yields = [TRUE, *b.add(If(exists, code, Region(yields=before))).results]
            distance = b.cast(b.apply("and", b.apply("xor", step, b.apply("add", step, 1)), WARP - 1), I32)
            for each in travelling:
                b.store(each.cell, b.add(Shuffle("xor", ALL_LANES, each.total(b), distance, const(I32, WARP))).result)
        steps = b.add(Loop(const(type, WARP), TRUE, own, body))
        steps.unroll = 1 if masked else _UNROLLED
        return [*steps.results[1:], *(each.total(b) for each in travelling)]

    def deliver(self, counter: Value, sums: Sequence[Value]) -> None:
        b, known = self.b, {self.loop.counter: counter}
        parts = computed_from(op.index for op in self.terms)
        b.region.ops += [op.clone(known) for op in self.loop.body.walk() if op.results and op.result in parts]
        for op, total in zip(self.terms, sums, strict=True):
            with b.when(b.apply("ne", total, 0)):  # an element with no term may not exist
                b.add(op.clone(known | {op.value: total}))
