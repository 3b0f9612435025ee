"""Finds the additions to adjoints in the user's custom derivatives. An `Accumulate` is right whoever else adds there.

d_x[i] += u; atomicAdd(&d_x[j], v);   ->   Accumulate(d_x[i], u); Accumulate(d_x[j], v);
"""

from __future__ import annotations

from collections import Counter

from retrograde.compiler.analysis.flow import use_counts, written_by
from retrograde.compiler.autodiff.sums import before_cast, other_terms
from retrograde.ir.builder import Builder
from retrograde.ir.core import AdjointOf, Op, Region, Value, regions_in
from retrograde.ir.ops import Access, Accumulate, Atomic, Custom, Load, Store


def recognise_accumulations(body: Region) -> None:
    for custom in body.find(Custom):
        backward = custom.regions[1]
        uses = use_counts(backward)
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

    def is_old(value: Value) -> bool:
        load = fresh.get(before_cast(value))
        return load is not None and load.operands == op.operands[:2] and uses[load.result] == 1

    change = other_terms(b, before_cast(op.value), is_old) if isinstance(op, Store) else None
    return change and b.cast(change, op.type)
