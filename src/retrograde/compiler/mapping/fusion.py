"""Fuses two loops of one count where the second takes up what the first stored, element by element.

The values then pass in registers, so the backward pass needs no tape for them, and its loop may be split.

    for (c...) y[c] = f(c);     ->     for (c...) { y[c] = f(c);  y[c] *= g; }
    for (c...) y[c] *= g;
"""

from __future__ import annotations

import itertools
from functools import partial

from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import accesses_by_buffer, read_by, use_counts, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.passes.simplify import simplify
from retrograde.ir.builder import Builder
from retrograde.ir.core import Region, Space, Value, free_in, regions_in, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Apply, Atomic, If, Loop, Store


def fuse_loops(launch: Launch, context: Context) -> bool:
    """Says whether it changed the launch."""
    for region in regions_in(launch.body):
        for first, second in itertools.pairwise(op for op in region.ops if isinstance(op, Loop)):
            if first.count is not second.count or first.exits_early or second.exits_early:
                continue
            passes_on = any(each.space is Space.GLOBAL for each in written_in([first]) & written_in([second]))
            if context.attempt("fuse", second, passes_on, partial(_fuse, launch, region, first, second, context)):
                fuse_loops(launch, context)
                return True
    return False


def _fuse(launch: Launch, region: Region, first: Loop, second: Loop, context: Context) -> bool:
    start, end = region.ops.index(first), region.ops.index(second)
    between = region.ops[start + 1 : end]
    if not all(isinstance(op, Access | Apply | If | Loop) for op in Region(ops=region.ops[start : end + 1]).walk()):
        return False
    read = {buffer for op in Region(ops=between).walk() for buffer in read_by(op)}
    if written_in(between) or read & written_in([first]) or set(first.results) & set(free_in([*between, second])):
        return False
    domain, earlier, later = Domain(launch, context.oracle), *map(accesses_by_buffer, (first.body, second.body))
    for buffer in (each for each in earlier if each in later and each in written_in([first, second])):
        accesses = [*earlier[buffer], *later[buffer]]
        if len({op.type for op in accesses}) > 1 or not domain.holds("in step", accesses):
            return False
    first.body.ops += second.body.ops
    replaced = {row.result: first.carry(row.init, row.param, row.next) for row in second.carried()}
    region.ops[start : end + 1] = [*between, first]
    substitute(launch.body, replaced | {second.counter: first.counter, second.result: first.result})
    simplify(launch.body, distinct_buffers=True)
    _join_writes(first.body)
    return True


def _join_writes(body: Region) -> None:
    """A store that is overwritten goes, and one that is added to takes the term."""
    unread: dict[tuple[Value, ...], Store] = {}  # the last store to each address, if nothing has read its array since
    uses = use_counts(body)
    ops, body.ops = body.ops, []
    for op in ops:
        b, earlier = Builder(body, op.span), unread.get(tuple(op.operands[:2]))
        if earlier and isinstance(op, Atomic) and op.adds and op.type is earlier.type and not uses[op.result]:
            op = Store(op.buffer, op.index, b.apply("add", earlier.value, op.value)).like(op)
        read = {buffer for inner in op.walk() for buffer in read_by(inner)}
        unread = {address: store for address, store in unread.items() if address[0] not in read}
        b.add(op)
        if isinstance(op, Store):
            if earlier and earlier.type is op.type:
                body.ops.remove(earlier)
            unread[op.buffer, op.index] = op
