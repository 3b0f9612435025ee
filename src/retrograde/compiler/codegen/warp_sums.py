"""Finds the ladders of shuffles that sum over a warp, so that each is printed as one call of csrc/retrograde_warp.cuh.

v += __shfl_xor_sync(~0, v, 16); ... v += __shfl_xor_sync(~0, v, 1);   ->   v = rg_warp_sum(v);
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from retrograde.ir.core import Const, Op, Region, Value, const, regions_in
from retrograde.ir.ops import ALL_LANES, WARP, Apply, Shuffle, applied
from retrograde.ir.types import F32, F64, I32

_HELPERS = {"xor": "rg_warp_sum", "down": "rg_warp_sum_down"}


class _Rung(NamedTuple):
    source: Value
    mode: str
    distance: int
    active: Value | None  # elsewhere it gives zero
    ops: list[Op]


def _rung(value: Value, uses: Counter[Value]) -> _Rung | None:
    ops, active, selected = [value.op], None, applied(value, "select")
    if selected and selected[2] is const(value.type, 0) and uses[selected[1]] == 1:
        active, value = selected[:2]
        ops.append(value.op)
    if not isinstance(add := value.op, Apply) or add.function != "add" or add.pinned or value.type not in (F32, F64):
        return None
    for own, other in add.operands, add.operands[::-1]:
        if isinstance(shuffle := other.op, Shuffle) and shuffle.mode in _HELPERS and uses[other] == 1:
            mask, source, distance, width = shuffle.operands
            if (mask, source, width) == (ALL_LANES, own, const(I32, WARP)) and isinstance(distance, Const):
                return _Rung(own, shuffle.mode, int(distance.value), active, [*filter(None, ops), shuffle])
    return None


def outline_warp_sums(body: Region) -> None:
    uses = Counter(value for op in body.walk() for value in op.operands)
    uses.update(value for region in regions_in(body) for value in region.yields)
    for region in regions_in(body):
        own, replaced = set(region.ops), dict[Op, list[Op]]()
        for op in reversed(region.ops):
            ladder = _ladder(op.result, uses, own) if isinstance(op, Apply) and op not in replaced else []
            if len(ladder) > 1:
                replaced |= {each: [] for rung in ladder for each in rung.ops}
                replaced[op] = [_call(op, ladder)]
        region.ops = [new for op in region.ops for new in replaced.get(op, [op])]


def _ladder(value: Value, uses: Counter[Value], own: set[Op]) -> list[_Rung]:
    """From the last rung back. Each distance is half of the one before, or each is twice it."""
    ladder: list[_Rung] = []
    while (rung := _rung(value, uses)) and own.issuperset(rung.ops) and rung.distance.bit_count() == 1:
        if ladder:
            last = ladder[-1]
            steps = {a.distance / b.distance for a, b in zip(ladder, [*ladder[1:], rung], strict=True)}
            if (rung.mode, rung.active) != (last.mode, last.active) or uses[value] != 2 or steps not in ({2}, {0.5}):
                break
        ladder.append(rung)
        value = rung.source
    return ladder


def _call(op: Op, ladder: list[_Rung]) -> Op:
    first, last = ladder[-1], ladder[0]
    distances = "" if (first.distance, last.distance) == (WARP // 2, 1) else f"<{first.distance}, {last.distance}>"
    call = PrintedCall(_HELPERS[first.mode] + distances, [first.source, *filter(None, [first.active])], op.result)
    call.span = op.span
    return call


class PrintedCall(Op):
    """A helper's call that all of a warp makes."""

    collective = True

    def __init__(self, function: str, operands: list[Value], result: Value) -> None:
        super().__init__(operands, [result])
        self.function = function
