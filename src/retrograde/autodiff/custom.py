"""Reads the user's custom derivatives in the compiler's terms."""

from __future__ import annotations

from collections import Counter

from retrograde.analysis.flow import written_by
from retrograde.ir.builder import Builder
from retrograde.ir.core import AdjointOf, Op, Region, Value, regions_in
from retrograde.ir.ops import Access, Accumulate, Apply, Atomic, Custom, Load, Store, applied


def recognise_accumulations(body: Region) -> None:
    """Turns `d_x[i] += v` and `atomicAdd(&d_x[i], v)` into `Accumulate`, which is right whoever else adds there."""
    for custom in body.find(Custom):
        backward = custom.regions[1]
        uses = Counter(value for op in backward.walk() for value in op.operands)
        uses.update(value for region in regions_in(backward) for value in region.yields)
        for region in regions_in(backward):
            ops, region.ops = region.ops, []
            fresh: dict[Value, Load] = {}  # loads of adjoints since the last write to any
            for op in ops:
                b = Builder(region, op.span)
                added = _added(b, op, fresh, uses)
                b.add(Accumulate(op.operands[0], op.operands[1], added) if added else op)
                if isinstance(op, Load):
                    fresh[op.result] = op
                elif op.regions or (written_by(op) and not added):
                    fresh.clear()


def _added(b: Builder, op: Op, fresh: dict[Value, Load], uses: Counter[Value]) -> Value | None:
    if not isinstance(op, Access) or not isinstance(op.buffer, AdjointOf) or not op.type.is_float:
        return None
    if isinstance(op, Atomic):
        return op.value if op.adds and not uses[op.result] else None
    total = _before_cast(op.value).op if isinstance(op, Store) else None
    if not isinstance(total, Apply) or total.function not in ("add", "sub"):
        return None
    for old, change in (total.operands, total.operands[::-1])[: 2 if total.function == "add" else 1]:
        load = fresh.get(_before_cast(old))
        if load and load.operands == op.operands[:2] and uses[load.result] == 1:
            return b.cast(change if total.function == "add" else b.apply("neg", change), op.type)
    return None


def _before_cast(value: Value) -> Value:
    return (applied(value, "cast") or [value])[0]
