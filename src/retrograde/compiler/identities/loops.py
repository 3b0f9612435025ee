"""Offers each loop to the identities, from the outside in."""

from __future__ import annotations

from collections.abc import Callable

from retrograde.compiler.analysis.activity import Activity, Contents, walk_outside_custom
from retrograde.compiler.context import Context
from retrograde.compiler.identities.rescaling import telescope
from retrograde.compiler.identities.winners import reverse_winners_only
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.core import Region
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WRITE_OUT, Load, Loop, applied


def rewrite_reductions(launch: Launch, find_activity: Callable[[], Activity], context: Context) -> set[Contents] | None:
    """If it changed anything, gives what the changed loops read. Each thread still reads only what it did before.

    It may leave dead code.
    """
    pending = [op for op in reversed(walk_outside_custom(launch.body)) if isinstance(op, Loop) and op.carried()]
    activity, rewritten = None, []
    while pending:
        loop = pending.pop()
        if loop.unroll == WRITE_OUT:  # registers hold its state
            continue
        for identity in telescope, reverse_winners_only:  # a rescaled sum takes a slope from each maximum so far
            activity = activity or find_activity()
            if added := identity(launch, loop, activity, context):
                pending += [inner for op in added[::-1] for inner in op.walk()[:0:-1] if isinstance(inner, Loop)]
                activity = None
                rewritten.append(loop)
    return {(op.buffer, op.type) for loop in rewritten for op in loop.body.find(Load)} if rewritten else None


def drop_proxies(*bodies: Region) -> None:
    """Once the backward pass is written, nothing needs their values."""
    rewrite(lambda _, op: op.operands[:1] if op.results and applied(op.result, "with_slope") else None, *bodies)
