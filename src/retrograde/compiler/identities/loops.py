"""Offers each loop to the identities, from the outside in."""

from __future__ import annotations

from collections.abc import Callable

from retrograde.compiler.analysis.activity import Activity, Contents, walk_outside_custom
from retrograde.compiler.analysis.flow import written_in
from retrograde.compiler.context import Context
from retrograde.compiler.identities.moments import sum_moments
from retrograde.compiler.identities.rescaling import telescope
from retrograde.compiler.identities.shifts import cancel_shifts
from retrograde.compiler.identities.winners import reverse_winners_only
from retrograde.compiler.memory.facts import ArrayFacts
from retrograde.ir.core import Op, Region, Space
from retrograde.ir.launch import Launch
from retrograde.ir.ops import UNROLL, Load, Loop


def rewrite_reductions(
    launch: Launch, facts: dict[Contents, ArrayFacts], find_activity: Callable[[], Activity], context: Context
) -> bool:
    """Keeps `facts` true, and says whether it changed anything. It may leave dead code."""
    pending = [op for op in reversed(walk_outside_custom(launch.body)) if isinstance(op, Loop) and op.carried()]
    activity, rewritten = None, False
    while pending:
        loop = pending.pop()
        if loop.unroll == UNROLL:  # registers hold its state
            continue
        for identity in (
            sum_moments,
            telescope,
            reverse_winners_only,
        ):  # a rescaled sum takes a slope from each maximum so far
            activity = activity or find_activity()
            if added := identity(launch, loop, activity, context):
                if identity is telescope:  # the last maximum may now cancel, and then has no winners to find
                    cancel_shifts(launch, find_activity, context)
                pending += [inner for op in added[::-1] for inner in op.walk()[:0:-1] if isinstance(inner, Loop)]
                activity, rewritten = None, True
                _update(facts, loop, added)
    return rewritten


def _update(facts: dict[Contents, ArrayFacts], loop: Loop, added: list[Op]) -> None:
    """A thread still owns what it did, though the data now decide the address, unless it reads past a tile."""
    tiled = any(buffer.space is Space.SHARED for buffer in written_in([loop]))
    again = {(op.buffer, op.type) for op in Region(ops=added).find(Load)}
    for contents in facts.keys() & {*again, *((op.buffer, op.type) for op in loop.body.find(Load))}:
        owned = facts[contents].loads_owned and not (tiled and contents in again)
        facts[contents] = facts[contents]._replace(loads_owned=owned, loaded_once=False, covered=False)
