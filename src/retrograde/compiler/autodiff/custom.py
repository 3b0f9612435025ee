"""Finds the additions to adjoints in the user's custom derivatives. An `Accumulate` is right whoever else adds there.

d_x[i] += u; atomicAdd(&d_x[j], v);   ->   Accumulate(d_x[i], u); Accumulate(d_x[j], v);
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from retrograde.compiler.analysis.flow import use_counts, written_by
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.ir.builder import Builder
from retrograde.ir.core import AdjointOf, Op, Region, Value, regions_in
from retrograde.ir.ops import Access, Accumulate, Apply, Atomic, Custom, Load, Store, applied

_SUMMANDS = {"add": (0, 1), "sub": (0,), "fma": (2,)}  # the operands that are added as they are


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
        load = fresh.get(_before_cast(value))
        return load is not None and load.operands == op.operands[:2] and uses[load.result] == 1

    change = _apart_from(b, _before_cast(op.value), is_old) if isinstance(op, Store) else None
    return change and b.cast(change, op.type)


def _apart_from(b: Builder, total: Value, is_old: Callable[[Value], bool], depth: int = 8) -> Value | None:
    """The other terms of a sum, such as `old + a - b` or `fma(a, b, old)`."""
    op = total.op
    if not depth or not isinstance(op, Apply) or (function := rule_name(op.function) or "") not in _SUMMANDS:
        return None
    for at in _SUMMANDS[function]:
        if is_old(op.operands[at]):
            others = op.operands[:at] + op.operands[at + 1 :]
            return others[0] if function == "add" else b.apply("neg" if function == "sub" else "mul", *others)
        if rest := _apart_from(b, op.operands[at], is_old, depth - 1):
            return b.apply(op.function, *op.operands[:at], rest, *op.operands[at + 1 :], type=total.type)
    return None


def _before_cast(value: Value) -> Value:
    return (applied(value, "cast") or [value])[0]
