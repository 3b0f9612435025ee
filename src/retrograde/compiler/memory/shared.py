"""Fits a kernel's shared arrays in a block: as static ones, carved from dynamic memory, or spilled to scratch."""

from __future__ import annotations

from collections.abc import Mapping

from retrograde.compiler.autodiff.tags import TagBuffer
from retrograde.compiler.context import Context
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Space, Value, const, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Alloc, Offset
from retrograde.ir.types import I32, I64

RESERVED_SHARED = 4096  # bytes, for the block's reductions
_MOST_STATIC_SHARED = 48 * 1024


def _bytes(op: Alloc, host: Builder) -> Value:
    size = op.operands[0] if op.operands else const(I64, op.buffer.size or 0)
    if op.operands and isinstance(op.buffer, TagBuffer):  # it was given the size of its tile
        size = host.apply("mul", host.apply("trips", 0, size, op.buffer.row_bytes), I32.size)
    return host.apply("mul", host.apply("trips", 0, size, 16), 16)


def has_room(launch: Launch, size: Value | int, context: Context) -> bool:
    """Whether so many more bytes fit, with nothing spilled."""
    total = context.host.sum(_bytes(op, context.host) for op in launch.blocks.body.ops if isinstance(op, Alloc))
    return context.oracle.at_most(
        context.host.apply("add", total, size), context.target.shared_per_block - RESERVED_SHARED
    )


def spill_shared(launch: Launch, context: Context) -> dict[Buffer, Value]:
    """Takes shadows, and then tags, out of shared memory until the rest fits."""
    host, spilled = context.host, {}
    used = set(used_in(launch.body.ops))
    allocations = [op for op in launch.blocks.body.ops if isinstance(op, Alloc) and op.buffer in used]
    movable = [op for op in allocations if hasattr(op.buffer, "primal")]
    # The variant for any launch cannot ask what fits, so it spills only for a target that has no room at all.
    while movable and (context.oracle.inputs is not None or not context.target.shared_per_block):
        total = host.sum(_bytes(op, host) for op in allocations)
        if context.oracle.at_most(total, context.target.shared_per_block - RESERVED_SHARED):
            break
        allocations.remove(op := movable.pop())
        spilled[op.buffer], op.buffer.op = _bytes(op, host), None
        context.note("spilled", op.buffer)
    launch.blocks.body.ops[:-1] = allocations
    return spilled


def size_shared(launch: Launch, host: Builder) -> None:
    """Past the limit for static arrays, all become dynamic. Dynamic ones keep the next one aligned."""
    used = set(used_in(launch.body.ops))
    allocations = [op for op in launch.blocks.body.ops if isinstance(op, Alloc) and op.buffer in used]
    static = sum(-(-(op.buffer.size or 0) // 16) * 16 for op in allocations)
    carved = [op for op in allocations if op.operands or static > _MOST_STATIC_SHARED]
    for op in carved:
        as_it_is = op is carved[-1] and op.operands and not isinstance(op.buffer, TagBuffer)
        op.operands = op.operands if as_it_is else [_bytes(op, host)]
    launch.blocks.body.ops[:-1] = allocations


def relocate_spilled(launch: Launch, spilled: Mapping[Buffer, Value], context: Context) -> None:
    """Gives each persistent block its own part of them."""
    for b, op in rebuild(launch.body):
        if isinstance(op, Access | Offset) and isinstance(buffer := op.operands[0], Buffer) and buffer in spilled:
            length = context.host.apply("div", spilled[buffer], op.type.size if isinstance(op, Access) else 1)
            first = b.apply("mul", b.cast(launch.block_index[0], I64), length)
            op.operands[1] = b.apply("add", first, b.cast(op.operands[1], I64))
        b.add(op)
    for buffer in spilled:
        buffer.space, buffer.size = Space.GLOBAL, None
