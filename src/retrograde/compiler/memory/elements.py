"""Holds an element of an output in a variable while a thread sets it and then updates it. No two buffers may overlap.

The element is then stored once, so its seed is only read, and the updates are replayed without a copy of the array.

    y[i] = 0; for (k...) y[i] = f(y[i], k);   ->   s = 0; for (k...) s = f(s, k); y[i] = s;
"""

from __future__ import annotations

from collections import Counter

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import computed_from, pointed_at
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import Op, Region, Space, regions_in
from retrograde.ir.ops import Access, Custom, Fence, Load, Puns, Store


def hold_elements(body: Region) -> bool:
    polynomials, held = Polynomials(), False
    stores = Counter((op.buffer, op.index) for op in body.find(Store) if op.buffer.space is Space.GLOBAL)
    customised = {region for custom in body.find(Custom) for each in custom.regions for region in regions_in(each)}
    for region in (region for region in regions_in(body) if region not in customised):
        for first in [op for op in region.ops if isinstance(op, Store) and stores[op.buffer, op.index] > 1]:
            if first.buffer.space is Space.GLOBAL and first.type.is_float and is_plain(first) and sets(first):
                held |= _hold(region, first, polynomials)
    return held


def is_plain(op: Access) -> bool:
    return isinstance(op, Load | Store) and not (op.volatile or op.hint or op.wide) and op.puns == Puns()


def sets(store: Store) -> bool:
    """One that updates is left to autodiff/sums.py."""
    return not any(isinstance(v.op, Load) and v.op.buffer is store.buffer for v in computed_from([store.value]))


def _hold(region: Region, first: Store, polynomials: Polynomials) -> bool:
    start, accesses = region.ops.index(first), list[Access]()
    end, updates = start, 0
    for at, op in enumerate(region.ops[start + 1 :], start + 1):
        if (found := _accesses_to(first, op, polynomials)) is None:
            break
        accesses += found
        if any(each.writes for each in found):
            end, updates = at, len(accesses)
    if not updates:
        return False

    before, after = Builder(span=first.span), Builder()
    cell = before.local(first.buffer.name, first.type)
    after.span = next(op.span for op in reversed(accesses[:updates]) if op.writes)
    after.store(first.buffer, after.load(cell, first.type), first.index)
    for each in first, *accesses[:updates]:
        each.operands[:2] = cell, ZERO
    region.ops[start : end + 1] = [*before.region.ops, *region.ops[start : end + 1], *after.region.ops]
    return True


def _accesses_to(element: Store, op: Op, polynomials: Polynomials) -> list[Access] | None:
    """None if `op` might reach the element in any other way, or let another thread see it."""
    found = []
    for inner in op.walk():
        if inner.collective or isinstance(inner, Fence | Custom):
            return None
        if element.buffer not in pointed_at(inner):
            continue
        if not isinstance(inner, Access) or not is_plain(inner) or inner.type is not element.type:
            return None
        if inner.index is element.index:
            found.append(inner)
        elif not (gap := polynomials.of(inner.index) - polynomials.of(element.index)).constant or gap.atoms:
            return None
    return found
