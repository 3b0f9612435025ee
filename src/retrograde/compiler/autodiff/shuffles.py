"""The transpose of a shuffle: each lane sums the adjoints of the lanes that read it. The whole warp must take part.

b = __shfl_sync(mask, a, 3);   ->   d_a = lane == 3 ? WarpSum(d_b) : 0;
"""

from __future__ import annotations

from collections.abc import Callable

from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Value, const
from retrograde.ir.ops import ALL_LANES, WARP, Shuffle, WarpSum
from retrograde.ir.types import I32


def transpose_shuffle(b: Builder, op: Shuffle, adjoint: Value, lane: Value, uniform: Callable[[Value], bool]) -> Value:
    """`uniform` says whether a value is the same over the warp."""
    selector, width = b.apply("and", op.operands[2], WARP - 1), op.operands[3]
    place = b.apply("and", lane, b.apply("sub", width, 1))

    def where(condition: Value, value: Value) -> Value:
        return b.apply("select", condition, value, 0)

    def has_source(mode: str) -> Value:
        if mode == "up":
            return b.apply("le", selector, place)
        return b.apply("lt", b.apply("add", place, selector), width)

    if uniform(op.operands[2]) and uniform(width):
        if op.mode in ("up", "down"):
            back = b.add(Shuffle("down" if op.mode == "up" else "up", ALL_LANES, adjoint, selector, width))
            own = where(b.apply("not", has_source(op.mode)), adjoint)  # a lane with no source reads itself
            return b.apply("add", where(has_source(back.mode), back.result), own)
        if isinstance(width, Const):
            if op.mode == "index":
                source = b.apply("and", selector, int(width.value) - 1)
                return where(b.apply("eq", place, source), b.add(WarpSum(adjoint, int(width.value))).result)
            if width.value == WARP or (isinstance(selector, Const) and selector.value < width.value):
                return b.add(Shuffle("xor", ALL_LANES, adjoint, selector, width)).result

    first = b.apply("sub", lane, place)
    if op.mode == "index":
        source = b.apply("add", first, b.apply("and", selector, b.apply("sub", width, 1)))
    else:
        source = b.apply({"up": "sub", "down": "add", "xor": "xor"}[op.mode], lane, selector)
        exists = b.apply("lt", source, b.apply("add", first, width)) if op.mode == "xor" else has_source(op.mode)
        source = b.apply("select", exists, source, lane)
    total = b.cell("gathered", const(adjoint.type, 0))
    with b.repeat(const(I32, WARP), "reader") as reader:
        theirs, read = (
            b.add(Shuffle("index", ALL_LANES, v, reader, const(I32, WARP))).result for v in (adjoint, source)
        )
        b.store(total, b.apply("add", b.load(total, adjoint.type), where(b.apply("eq", read, lane), theirs)))
    return b.load(total, adjoint.type)
