"""Copies of a loop's iteration that can run after the loop, and give what they gave within it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from retrograde.compiler.analysis.flow import cooperates, written_in
from retrograde.compiler.passes.prune import prune
from retrograde.ir.core import Region, Space, Value, clone_region, regions_in, remove, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Load, Loop


def repeatable_slice(
    launch: Launch, loop: Loop, wanted: Sequence[Value], known: Mapping[Value, Value] = {}
) -> Region | None:
    """The part of the body that computes `wanted`, which it yields. None if that needs more than lasting memory."""
    copies: dict[Value, Value] = {}
    body = clone_region(Region(loop.body.params, loop.body.ops, wanted), copies)
    substitute(body, {copies[old]: new for old, new in known.items() if old in copies})
    return body if can_follow(launch, loop, body) else None


def can_follow(launch: Launch, loop: Loop, body: Region) -> bool:
    """Cuts `body`, made from `loop`, down to what it yields. Says whether that reads only memory that lasts."""
    remove(body, {op for op in body.walk() if not op.results and not op.regions})
    prune(body, lambda buffer: False, reports=False)
    changed = written_in([loop])
    if cooperates(loop):  # past the loop's last barrier, other threads may write what it read
        changed |= {buffer for buffer in written_in(launch.body.ops) if buffer.space is not Space.LOCAL}
    for op in body.walk():
        lasting = isinstance(op, Load) and op.buffer not in changed and not op.is_fresh
        if not lasting and not isinstance(op, Apply | If | Loop):
            return False
    return True


def add_after(launch: Launch, loop: Loop, added: Region, replaced: dict[Value, Value]) -> None:
    """What follows `loop` then sees its results `replaced`."""
    substitute(launch.body, replaced)
    region = next(region for region in regions_in(launch.body) if loop in region.ops)
    after = region.ops.index(loop) + 1
    region.ops[after:after] = added.ops
