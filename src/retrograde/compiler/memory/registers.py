"""Turns small local arrays into values before reversing, so that they need no tape and no shadow.

The loops whose counters index such an array are unrolled. What it held can then be recomputed like any other value.

for (j = 0; j < 2; ++j) v[j] = x[i + j];     ->     v_0 = x[i];  v_1 = x[i + 1];
for (j = 0; j < 2; ++j) v[j] = f(v[j]);             v_2 = f(v_0);  v_3 = f(v_1);
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from retrograde.compiler.analysis.activity import Contents
from retrograde.compiler.analysis.flow import Places, accesses_by_buffer, computed_from, is_cheap, pointed_at
from retrograde.compiler.context import Context
from retrograde.compiler.passes.unroll import unroll_nests, unrolled_size
from retrograde.ir.core import Const, Region, Space
from retrograde.ir.ops import UNROLL, Access, Custom, Load, Loop, Store

_MOST_ELEMENTS = 64
_MOST_ADDED = 2500  # operations, by all the unrolling


def unroll_for_registers(body: Region, active: Container[Contents], context: Context) -> bool:
    """Says whether it unrolled any loop. The arrays are left for `simplify` and `promote`."""
    places, chosen, most = Places(body), set[Loop](), unrolled_size(body, ()) + _MOST_ADDED
    customised = {buffer for call in body.find(Custom) for op in call.walk() for buffer in pointed_at(op)}
    for buffer, accesses in accesses_by_buffer(body).items():
        type = accesses[0].type
        if buffer.space is not Space.LOCAL or buffer in customised or (buffer, type) not in active:
            continue
        plain = all(isinstance(op, Load | Store) and op.type is type for op in accesses)
        loops = _indexing(accesses, places) if plain else None
        if not loops or all(loop.unroll == UNROLL for loop in loops):  # a row's are unrolled after reversing
            continue
        if unrolled_size(body, chosen | loops) <= most:
            small = (buffer.size or 0) <= _MOST_ELEMENTS * type.size
            if context.accepts("registers", buffer, small):
                chosen |= loops
    return bool(chosen) and unroll_nests(body, chosen)


def _indexing(accesses: Sequence[Access], places: Places) -> set[Loop] | None:
    """The loops to unroll for all these indices to be literals, if any would do."""
    loops = set()
    for access in accesses:
        counters = {loop.counter: loop for loop in places.loops(access) if isinstance(loop.count, Const)}
        for value in computed_from([access.index]):
            if value in counters:
                loops.add(counters[value])
            elif not isinstance(value, Const) and not (value.op and is_cheap(value.op)):
                return None
    return loops
