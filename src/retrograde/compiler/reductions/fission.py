"""Fissions atomics: a few terms at addresses that data decide need not make all of an array's terms atomic.

d_x[i] = a;  atomicAdd(&d_x[label], b);     ->     d_x[i] = a;   and in another launch   atomicAdd(&d_x[label], b);
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import read_by, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.prepare import tidy
from retrograde.ir.core import Buffer, Space, remove
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Accumulate, Loop, Store


def fission(launch: Launch, seeds: set[Buffer], context: Context) -> list[Launch]:
    """Gives the new launch, if any. Where the atomics cannot move, the stores to their arrays become atomics too.

    It comes last where gradients are fresh, as the others store them. Otherwise first, while the seeds are there.
    """
    terms = launch.body.find(Accumulate)
    stored = {op.buffer for op in terms if op.how == "store"}
    late = [op for op in terms if op.how == "atomic" and (op.buffer in stored or op.fissioned)]
    if not late:
        return []
    mixed: set[Buffer] = {op.buffer for op in late}
    later = launch.clone(f"{context.name}_atomics", {})
    copies = dict(zip(launch.body.walk(), later.body.walk(), strict=True))
    remove(later.body, {copies[op] for op in terms if op not in late and op.buffer in mixed})
    intact = set() if context.request.fresh else seeds
    remove(later.body, {op for op in later.body.find(Store) if op.buffer in intact})
    tidy(later.body, mixed.__contains__)
    changed = {buffer for buffer in written_in(launch.body.ops) if buffer.space is Space.GLOBAL} - intact
    others = any(buffer.space is Space.GLOBAL for buffer in written_in(later.body.ops) - mixed)
    legal = not (others or later.body.find(Loop) or any(changed.intersection(read_by(op)) for op in later.body.walk()))
    if legal and context.accepts("fission", late[0]):
        remove(launch.body, late)
        return [later]
    for op in terms:
        op.how = "atomic" if op.buffer in mixed else op.how
    return []
