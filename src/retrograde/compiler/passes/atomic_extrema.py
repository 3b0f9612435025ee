"""Finds the atomic maximum or minimum of floats, which CUDA lacks, and writes it out again. Pointers must be resolved.

It is spelled as an integer atomic on the bits, or as a compare-and-swap loop. Its result must go unused. No bit
changes, but for which zero a loop keeps where the two signs meet.

    atomicMax((int*)p, __float_as_int(v));                                             ->   AtomicExtremum(p, v)
    do { was = seen; seen = atomicCAS(p, was, bits(fmaxf(real(was), v))); } while (seen != was);   ->   the same
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import product
from typing import Literal

from retrograde.compiler.analysis.flow import Places, merges, reachable, use_counts
from retrograde.compiler.analysis.moves import before_casts
from retrograde.compiler.passes.bits import join
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Op, Region, Value, const
from retrograde.ir.numbers import Number, evaluate
from retrograde.ir.ops import Apply, Atomic, If, Load, Loop
from retrograde.ir.types import BOOL, F32, F64, I32, I64, UNSIGNED

Order = Literal["signed bits", "unsigned bits", "floats"]

_SAMPLES = (1.0, 2.0, 3.0)
_MOST_TRIES = 4
_CHOICES: dict[str, Callable[..., float]] = {"fmax": max, "fmaxf": max, "fmin": min, "fminf": min}


class AtomicExtremum(Atomic):
    """`atomicMax` or `atomicMin` of floats, or of words that hold them, compared by `order`. Its result is unused."""

    def __init__(self, function: str, base: Value, index: Value, value: Value, order: Order) -> None:
        super().__init__(function, base, index, [value])
        self.order = order
        self.replaces_nan, self.stores_nan = True, False  # where it compares floats


def recognise_atomic_extrema(body: Region) -> bool:
    """Says whether it found any."""
    atomics = [op for op in body.find(Atomic) if op.function.startswith(("atomicMax", "atomicMin", "atomicCAS"))]
    if not atomics:
        return False
    uses, places = use_counts(body), Places(body)
    sources = {value: merged for op in body.walk() for value, merged in merges(op)}
    found: dict[Op, list[Op]] = {}
    for atomic in atomics:
        if atomic.function.startswith("atomicCAS"):
            for outer, _ in places.around[atomic]:
                if not any(map(uses.get, outer.results)) and (code := _from_loop(outer, atomic, sources)):
                    found[outer] = code
                    break
        elif atomic.type.is_integer and (value := before_casts(atomic.value)).type.is_float and not uses[atomic.result]:
            order: Order = "signed bits" if atomic.type.is_signed else "unsigned bits"
            found[atomic] = [AtomicExtremum(atomic.function, atomic.buffer, atomic.index, value, order).like(atomic)]

    def rule(b: Builder, op: Op) -> list[Value] | None:
        b.region.ops += found.get(op, [])
        return _unused_results(op) if op in found else None

    rewrite(rule, body)
    return bool(found)


def _unused_results(op: Op) -> list[Value]:
    return [const(result.type, 0) for result in op.results]


def _from_loop(statement: Op, swap: Atomic, sources: dict[Value, list[Value]]) -> list[Op]:
    """The code to replace a loop, or a test round one, that does nothing but keep the better of two floats."""
    inner = statement.walk()
    if not all(op is swap or isinstance(op, Apply | Load | If | Loop) for op in inner):
        return []

    def parts(value: Value) -> Sequence[Value]:
        return value.op.operands if isinstance(value.op, Apply) else sources.get(value, ())

    def varies(value: Value) -> bool:
        return any(each.op is swap or _loads_from(each.op, swap) for each in reachable([value], parts))

    stored = reachable([swap.operands[3]], lambda value: parts(value) if varies(value) else ())
    offered = [before_casts(value) for value in stored if value.type.size == swap.type.size and not varies(value)]
    offered = [value for value in offered if value.type in (F32, F64) and not isinstance(value, Const)]
    if len(set(map(_identity, offered))) != 1:
        return []
    value = min(offered, key=lambda each: each.serial)
    needed = reachable([value, swap.index], lambda each: each.op.operands if isinstance(each.op, Apply | Load) else ())
    own = {each for op in inner if op.regions for each in (*op.results, *op.regions[0].params)}
    if not needed.isdisjoint(own) or varies(swap.index):
        return []

    def run(start: float, meanwhile: float, new: float) -> float | None:
        return _SwapCase(swap, value, start, meanwhile, new).outcome(statement)

    for name, best in ("Max", max), ("Min", min):
        if all(run(a, best(a, b), c) == best(a, b, c) for a, b, c in product(_SAMPLES, repeat=3)):
            extremum = AtomicExtremum(swap.function.replace("CAS", name), swap.buffer, swap.index, value, "floats")
            extremum.replaces_nan = not math.isnan(run(math.nan, math.nan, 1.0) or 0)
            extremum.stores_nan = math.isnan(run(1.0, 1.0, math.nan) or 0)
            return [*(op for op in inner if not needed.isdisjoint(op.results)), extremum.like(swap)]
    return []


def _loads_from(op: Op | None, swap: Atomic) -> bool:
    return isinstance(op, Load) and op.operands == swap.operands[:2] and op.type.size == swap.type.size


def _identity(value: Value) -> Hashable:
    """A loop may load its float anew for each use."""
    return (*value.op.operands, value.type) if isinstance(value.op, Load) else value


class _SwapCase:
    """Runs a compare-and-swap loop on one case. A float stands for its bits too, and None for any other value.

    Only comparisons and choices are known to it. So all that can matter is the order of the floats, and a few cases
    show what the loop does in all.
    """

    def __init__(self, swap: Atomic, offered: Value, start: float, meanwhile: float, new: float) -> None:
        """The element is first seen as `start`, and another thread has made it `meanwhile` by the first swap."""
        self.swap, self.offered, self.start, self.new = swap, _identity(offered), start, new
        self.element: Number | None = meanwhile
        self.has_swapped = False
        self.values: dict[Value, Number | None] = {}

    def outcome(self, statement: Op) -> float | None:
        return self.element if self.run([statement]) else None

    def get(self, value: Value) -> Number | None:
        if _identity(value) == self.offered:
            return self.new
        if value in self.values:
            return self.values[value]
        if isinstance(value, Const):
            return value.value if value.type is BOOL else None
        if isinstance(value.op, Apply):
            return self.apply(value.op)
        return self.start if _loads_from(value.op, self.swap) else None

    def apply(self, op: Apply) -> Number | None:
        type = op.operands[-1].type
        if (source := before_casts(op.result)) is not op.result:
            return self.get(source)
        if op.function == "select":
            test = self.get(op.operands[0])
            return None if test is None else self.get(op.operands[1 if test else 2])
        if op.function not in (*_CHOICES, "isnan", "lt", "le", "eq", "ne", "and", "or", "xor", "not"):
            return None
        operands = [number for value in op.operands if (number := self.get(value)) is not None]
        if len(operands) != len(op.operands):
            return None
        if type.is_integer:
            same = str(operands[0]) == str(operands[-1])
            return {"eq": same, "ne": not same}.get(op.function)
        if op.function in _CHOICES:
            return _CHOICES[op.function]((each for each in operands if not math.isnan(each)), default=math.nan)
        return math.isnan(operands[0]) if op.function == "isnan" else evaluate(op.function, operands, type, BOOL)

    def bind(self, names: Sequence[Value], values: Sequence[Value]) -> None:
        self.values.update(zip(names, [self.get(value) for value in values], strict=True))

    def run(self, ops: Sequence[Op]) -> bool:
        """Says whether it came to the end."""
        for op in ops:
            if isinstance(op, Apply):
                self.values[op.result] = self.apply(op)
            elif op is self.swap:
                expected, new = map(self.get, op.operands[2:])
                if expected is None or new is None:
                    return False
                self.values[op.result], self.has_swapped = self.element, True
                self.element = new if str(expected) == str(self.element) else self.element
            elif _loads_from(op, self.swap):
                self.values[op.result] = self.element if self.has_swapped else self.start
            elif isinstance(op, If):
                test = self.get(op.condition)
                arm = op.regions[0 if test else 1]
                if test is None or not self.run(arm.ops):
                    return False
                self.bind(op.results, arm.yields)
            elif isinstance(op, Loop) and not self.repeat(op):
                return False
        return True

    def repeat(self, loop: Loop) -> bool:
        state = loop.operands[1:]
        for _ in range(_MOST_TRIES):
            goes_on = self.get(state[0])
            if goes_on is None or loop.bounded:
                return False
            self.bind(loop.body.params[1:] if goes_on else loop.results[1:], state[1:])
            if not goes_on:
                return True
            if not self.run(loop.body.ops):
                return False
            state = loop.body.yields
        return False


def lower_atomic_extrema(body: Region) -> None:
    def rule(b: Builder, op: Op) -> list[Value] | None:
        return _lower(b, op) if isinstance(op, AtomicExtremum) else None

    rewrite(rule, body)


def _lower(b: Builder, op: AtomicExtremum) -> list[Value]:
    real, signed = (F32, I32) if op.type.size == 4 else (F64, I64)
    word = signed if op.order == "signed bits" else UNSIGNED[real.size]
    value, bits = (join(b, [op.value], type) for type in (real, word))
    if op.order != "floats":
        b.add(Atomic(op.function, op.buffer, op.index, [bits]))
        return _unused_results(op)

    def improves_on(seen: Value) -> Value:
        old = b.apply("bitcast", seen, type=real)
        better = b.apply("lt", *((old, value) if "Max" in op.function else (value, old)))
        for counts, each in (op.replaces_nan, old), (op.stores_nan, value):
            better = b.apply("or", better, b.apply("ne", each, each)) if counts else better
        return better

    swap, was = op.function.replace("Max", "CAS").replace("Min", "CAS"), Value(word, "was")
    first = b.add(Atomic(swap, op.buffer, op.index, [bits, bits])).result  # a load that is no race
    with b.inside(Region([Value(I32), was])) as again:
        seen = b.add(Atomic(swap, op.buffer, op.index, [was, bits])).result
        again.yields = [b.all([b.apply("ne", seen, was), improves_on(seen)]), seen]
    b.add(Loop(const(I32, I32.highest), improves_on(first), [first], again))
    return _unused_results(op)
