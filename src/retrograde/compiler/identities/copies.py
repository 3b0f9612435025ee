"""Copies of a loop's iteration that can run after the loop, and give what they gave within it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from retrograde.compiler.analysis.flow import cooperates, written_in
from retrograde.compiler.identities.tiles import tile_sources
from retrograde.compiler.passes.prune import prune
from retrograde.ir.builder import rebuild
from retrograde.ir.core import Region, Space, Value, clone_region, region_of, remove, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Load, Loop


class Copies:
    """Of a loop as it stands. They read what its tiles were filled from, in place of the tiles."""

    def __init__(self, launch: Launch, loop: Loop) -> None:
        self.launch, self.loop = launch, loop

    @functools.cached_property
    def sources(self) -> dict[Load, Region]:
        return tile_sources(self.launch, self.loop)

    def whole(self, copies: dict[Value, Value]) -> Loop:
        """Adds to `copies`. It is fit to run once it `can_follow`."""
        twin = self.loop.clone(copies)
        sources = {copies[load.result].op: source for load, source in self.sources.items()}
        for b, op in rebuild(twin.body):
            if op in sources:
                source = clone_region(sources[op], dict(copies))
                same = Apply("cast", source.yields, op.result.type)  # so that `copies` stays true
                same.results = []
                same.add_result(op.result)
                b.region.ops += [*source.ops, same]
            else:
                b.add(op)
        return twin

    def iteration(
        self, wanted: Sequence[Value], known: Mapping[Value, Value] = {}, nest: Sequence[Loop] = ()
    ) -> Region | None:
        """The part of the body that computes `wanted`, which it yields, if that can follow the loop.

        It runs one iteration of each loop of the `nest` within, and takes their parameters too.
        """
        copies: dict[Value, Value] = {}
        body = self.whole(copies).body
        for inner in nest:
            twin = next(op for op in body.ops if op is copies[inner.result].op)
            body.ops[body.ops.index(twin) :] = twin.regions[0].ops
            body.params += twin.regions[0].params
        body.yields = [copies.get(value, value) for value in wanted]
        substitute(body, {copies[old]: new for old, new in known.items() if old in copies})
        return body if self.can_follow(body) else None

    def can_follow(self, body: Region) -> bool:
        """Cuts `body` down to what it yields. Says whether that reads only memory that the loop leaves as it was."""
        remove(body, {op for op in body.walk() if not op.results and not op.regions})
        prune(body, lambda buffer: False, reports=False)
        changed = written_in([self.loop])
        if cooperates(self.loop):  # past the loop's last barrier, other threads may write what it read
            changed |= {buffer for buffer in written_in(self.launch.body.ops) if buffer.space is not Space.LOCAL}
        return all(
            op.buffer not in changed and not op.is_fresh if isinstance(op, Load) else isinstance(op, Apply | If | Loop)
            for op in body.walk()
        )


def add_after(launch: Launch, loop: Loop, added: Region, replaced: dict[Value, Value]) -> None:
    """What follows `loop` then sees its results `replaced`."""
    substitute(launch.body, replaced)
    region = region_of(loop, launch.body)
    after = region.ops.index(loop) + 1
    region.ops[after:after] = added.ops
