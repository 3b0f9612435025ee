"""Fixes the rounding of whatever decides a branch or an address. Each access must name its buffer.

A C++ compiler fuses multiplies and adds as it sees fit, and may choose differently in a kernel and in its replay.
A branch would then flip, or a counted loop overrun its scratch. So those floats are fused here, once, and pinned.

    if (a * b + c < d - e)   ->   if (fmaf(a, b, c) < __fsub_rn(d, e))
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable

from retrograde.compiler.analysis.flow import merges, reachable, read_by, use_counts, written_by
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Op, Region, Value
from retrograde.ir.ops import Apply, Atomic, applied
from retrograde.ir.types import F32

_STEPS = ("floor", "ceil", "trunc", "rint", "nearbyint", "round", "fmod", "remainder", "logb", "copysign")
_STEP_FUNCTIONS = {*_STEPS, *(f"{name}f" for name in _STEPS)}


def deciding_in(body: Region) -> set[object]:
    """The floats on whose last bit a branch or an address may turn, and the arrays that they pass through."""
    return floats_behind(body, decided_by)


def decided_by(op: Op) -> list[Value]:
    if isinstance(op, Apply):
        steps = not op.result.type.is_float or op.function in _STEP_FUNCTIONS
        return op.operands if steps and op.function != "alive" else []
    return op.operands if isinstance(op, Atomic) and not op.adds else []


def floats_behind(body: Region, chosen: Callable[[Op], list[Value]]) -> set[object]:
    """The floats that the `chosen` operands are made from, and the arrays that they pass through."""
    sources: dict[object, list[object]] = defaultdict(list)
    decisive: list[object] = []
    for op in body.walk():
        floats = [value for value in op.operands if value.type.is_float]
        decisive += [value for value in chosen(op) if value.type.is_float]
        if not op.regions:
            for result in op.results:
                sources[result] += [*floats, *read_by(op)]
        for value, inputs in merges(op):
            sources[value] += inputs
        for buffer in written_by(op):
            sources[buffer] += floats
    return reachable(decisive, sources.__getitem__)


def pin_rounding(body: Region) -> None:
    deciding, uses = deciding_in(body), use_counts(body)
    for b, op in rebuild(body):
        if isinstance(op, Apply) and op.result in deciding and op.function in ("add", "sub", "mul"):
            op.pinned = op.result.type.is_float
            if op.pinned and op.function != "mul":
                _fuse(b, op, uses)
        b.add(op)


def _fuse(b: Builder, op: Apply, uses: Counter[Value]) -> None:
    for position, product in enumerate(op.operands):
        factors = applied(product, "mul")
        if factors and uses[product] == 1:
            operands = [*factors, op.operands[1 - position]]
            if op.function == "sub":
                negated = 0 if position else 2
                operands[negated] = b.apply("neg", operands[negated])
            op.function, op.operands, op.pinned = "fmaf" if product.type is F32 else "fma", operands, False
            return
