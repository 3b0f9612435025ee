"""Tells a stencil's edges from the rest, where it clamps, wraps or mirrors its indices.

`x[max(i - 1, 0)]` becomes `i >= 1 ? x[i - 1] : x[max(i - 1, 0)]`. The first load is affine, so its adjoint can be
gathered. The few threads that take the second add their terms in a launch of their own.
"""

from __future__ import annotations

import math
from collections import Counter
from functools import partial
from typing import NamedTuple

from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import computed_from, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.coarsening_heuristics import is_independent, is_large
from retrograde.compiler.mapping.interior import Samples
from retrograde.compiler.passes.algebra import literal
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.passes.unroll import unroll
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Op, Region, Space, Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, Custom, If, Load, Loop, applied

_FOLDS = ("min", "max", "abs", "select", "rem", "and")
_SUMS = ("add", "sub", "mul", "neg", "cast", "shl")
_MOST_LOADS = 64
_LONGEST = 1 << 30  # period
_DEEPEST = 24  # operations between a coordinate and an address


class _Unfolded(NamedTuple):
    """A value that is affine in the coordinates, and equals the original where all the conditions are as they say."""

    value: Value
    conditions: dict[Value, bool]


def peel_edges(launch: Launch, context: Context) -> bool:
    """Says whether it changed the launch."""
    body, domain = launch.body, Domain(launch, context.oracle)
    folded = _folded_loads(domain)
    if not folded or body.find(Custom) or not context.allows("peel edges") or not is_independent(launch):
        return False
    large = partial(is_large, launch, context)
    taps = dict.fromkeys(loop for op in folded for loop in domain.places.loops(op))
    if unrolled := unroll(body, lambda loop: loop in taps and context.accepts("unroll", loop, large)):
        simplify(body, distinct_buffers=True)
        domain = Domain(launch, context.oracle)
        folded = _folded_loads(domain)
    steps = {array: context.offer("peel edges", array, large) for array in dict.fromkeys(op.buffer for op in folded)}
    samples = Samples(domain, context)

    def peel(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Load) or op not in folded or not (step := steps[op.buffer]):
            return None
        found = _Unfolder(b, domain, samples).unfold(op.index, _DEEPEST)
        if not found or not found.conditions:
            return None
        inside = b.all(test if truth else b.apply("not", test) for test, truth in found.conditions.items())
        samples.require(inside)
        context.take(step)
        usual, rare = op.clone({op.index: found.value}), op.clone({})
        rare.fissioned = True
        branch = b.add(If(inside, *(Region(ops=[load], yields=[load.result]) for load in (usual, rare))))
        branch.result.name = op.result.name
        return branch.results

    return rewrite(peel, body) or unrolled


def _folded_loads(domain: Domain) -> list[Load]:
    """Those of arrays that a thread reads at a few places, whose addresses only folds keep from being affine."""
    body, uniform = domain.launch.body, domain.uniform
    written, reads, found = written_in(body.ops), Counter[Buffer](), []
    known = {*domain.indices, *(loop.counter for loop in body.find(Loop))}
    for op in body.find(Load):
        counts = [literal(loop.count) if not loop.exits_early else None for loop in domain.places.loops(op)]
        if op.buffer.space is Space.GLOBAL and op.buffer not in written and op.type.is_float:
            reads[op.buffer] += math.prod(int(count or _MOST_LOADS + 1) for count in counts)
            folds = [a for a in domain.polynomials.of(op.index).atoms if a not in uniform and applied(a, *_FOLDS)]
            parts = computed_from([op.index])
            if folds and all(isinstance(part.op, Apply) or part in known or part in uniform for part in parts):
                found.append(op)
    return [op for op in found if 1 < reads[op.buffer] <= _MOST_LOADS]


class _Unfolder:
    """Guesses how each fold goes from two threads, and writes the test that it does."""

    def __init__(self, b: Builder, domain: Domain, samples: Samples) -> None:
        self.b, self.domain, self.samples = b, domain, samples

    def unfold(self, value: Value, depth: int) -> _Unfolded | None:
        op = value.op
        if value in self.domain.indices or value in self.domain.uniform:
            return _Unfolded(value, {})
        if not isinstance(op, Apply) or op.function not in (*_SUMS, *_FOLDS) or not depth:
            return None
        if not value.type.is_integer or value.type.size < 4:
            return None
        if op.function == "select":
            truth = self.samples.agreed(op.operands[0])
            taken = None if truth is None else self.unfold(op.operands[1 if truth else 2], depth - 1)
            return taken and _Unfolded(taken.value, taken.conditions | self.as_bounds(op.operands[0], bool(truth)))
        parts = [part for operand in op.operands if (part := self.unfold(operand, depth - 1))]
        if len(parts) < len(op.operands):
            return None
        operands, conditions = [part.value for part in parts], {c: t for p in parts for c, t in p.conditions.items()}
        if op.function in _SUMS:
            return _Unfolded(self.b.apply(op.function, *operands, type=value.type) if conditions else value, conditions)
        found = (
            self.wrap(op.function, *operands) if op.function in ("rem", "and") else self.clamp(op.function, *operands)
        )
        return found and _Unfolded(found.value, conditions | found.conditions)

    def as_bounds(self, condition: Value, truth: bool) -> dict[Value, bool]:
        """`x != 0` is known to be `x > 0`, which a range can say."""
        if operands := applied(condition, "ne" if truth else "eq"):
            for ordered in operands, operands[::-1]:
                if self.samples.agreed(less := self.b.apply("lt", *ordered)):
                    return {less: True}
        return {condition: truth}

    def clamp(self, function: str, *operands: Value) -> _Unfolded | None:
        b, first = self.b, operands[0]
        other = b.apply("neg", first) if function == "abs" else operands[1]
        for kept, dropped in ((first, other), (other, first)):
            limit = 0 if function == "abs" else dropped
            test = b.apply("le", *((kept, limit) if function == "min" else (limit, kept)))
            if self.samples.agreed(test):
                return _Unfolded(kept, {test: True})
        return None

    def wrap(self, function: str, dividend: Value, by: Value) -> _Unfolded | None:
        """A remainder, or a mask of low bits."""
        b, oracle = self.b, self.domain.oracle
        if by not in self.domain.uniform or not oracle.holds(
            b.apply("and", b.apply("lt", 0, by), b.apply("lt", by, _LONGEST))
        ):
            return None
        period = by if function == "rem" else b.apply("add", by, 1)
        if function == "and" and not oracle.holds(b.apply("eq", b.apply("and", by, period), 0)):
            return None
        for _ in range(2):
            tests = [b.apply("le", 0, dividend), b.apply("lt", dividend, period)]
            if all(map(self.samples.agreed, tests)):
                return _Unfolded(dividend, dict.fromkeys(tests, True))
            dividend = b.apply("sub", dividend, period)
        return None
