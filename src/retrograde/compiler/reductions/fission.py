"""A few sums at addresses that data decide need not make all of an array's sums atomic: they can come afterwards."""

from __future__ import annotations

from retrograde.compiler.analysis.flow import read_by, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.memory.shadows import Arrays
from retrograde.compiler.prepare import tidy
from retrograde.ir.core import Buffer, Space, remove
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Accumulate, Loop, Store


def put_off_stragglers(launch: Launch, arrays: Arrays, seeds: set[Buffer], context: Context) -> list[Launch]:
    """Moves atomics into a launch of their own, where the other sums of their array need not be atomic. Gives that.

    It comes last where gradients are fresh, as the others store them. Otherwise first, while the seeds are there.
    If their terms are not cheap to compute again, the stores become atomics instead.
    """
    sums = launch.body.find(Accumulate)
    stored = {op.buffer for op in sums if op.how == "store"}
    late = {op for op in sums if op.how == "atomic" and (op.buffer in stored or op.straggles)}
    if not late:
        return []
    mixed: set[Buffer] = {op.buffer for op in late}
    later = launch.clone(f"{context.name}_stragglers", {})
    copies = dict(zip(launch.body.walk(), later.body.walk(), strict=True))
    remove(later.body, {copies[op] for op in sums if op not in late and op.buffer in mixed})
    intact = set() if context.request.fresh else seeds
    remove(later.body, {op for op in later.body.find(Store) if op.buffer in intact})
    tidy(later.body, mixed.__contains__)
    changed = {buffer for buffer in written_in(launch.body.ops) if buffer.space is Space.GLOBAL} - intact
    others = any(buffer.space is Space.GLOBAL for buffer in written_in(later.body.ops) - mixed)
    if others or later.body.find(Loop) or any(changed.intersection(read_by(op)) for op in later.body.walk()):
        arrays.covered -= mixed
        for op in sums:
            op.how = "atomic" if op.buffer in mixed else op.how
        return []
    remove(launch.body, late)
    return [later]
