"""Chooses the real launch: whole warps, blocks that walk many of the forward's, and where shared memory lies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from retrograde.compiler.analysis.flow import reachable
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.autodiff.tags import TagBuffer
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.coarsen import fills_device
from retrograde.compiler.reductions.accumulation import only_added_to
from retrograde.compiler.reductions.shuffles import sum_over_block
from retrograde.compiler.residuals.tapes import interleave
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import TRUE, Buffer, Const, Region, Space, Tape, Value, const, regions_in, substitute, used_in
from retrograde.ir.launch import UNIT, Launch, coordinates, linear_index, triple, volume
from retrograde.ir.ops import (
    WARP,
    Access,
    Accumulate,
    Alloc,
    Apply,
    Atomic,
    Barrier,
    Clear,
    If,
    Loop,
    Offset,
    Require,
    Resident,
    WarpOp,
)
from retrograde.ir.types import I32, I64, U32

_MOST_STATIC_SHARED = 48 * 1024
_RESERVED_SHARED = 4096  # for the block's sums
_USUAL_SCRATCH = 4 << 30  # with no limit given, fewer blocks run rather than take more
_WAVES = 16
_WORTH_WALKING = 8  # forward blocks along one axis


class Walk(NamedTuple):
    """A launch whose grid is chosen once its kernel is final."""

    axis: int
    blocks: Value  # the forward's, which the real ones along that axis share
    each: Value  # how many neighbouring ones a real block takes; stands in until then
    spilled: dict[Buffer, Value]  # shared arrays that lie in scratch, and the bytes of each for one block
    queued: bool


def axes_to_walk(launch: Launch, context: Context) -> list[int]:
    """The axes of the grid along which blocks add to the same addresses, if there are any."""
    unordered, votes = only_added_to(launch.body), Counter[tuple[int, ...]]()
    moving = [axis for axis, extent in enumerate(launch.grid) if extent is not UNIT]
    for op in launch.body.find(Accumulate):
        parts = reachable([op.index], lambda value: value.op.operands if isinstance(value.op, Apply) else ())
        leaves = {value for value in parts if not isinstance(value, Const) and not isinstance(value.op, Apply)}
        plain = leaves <= {*launch.thread_index, *launch.block_index, *launch.params}
        free = tuple(axis for axis in moving if launch.block_index[axis] not in leaves)
        # Threads with addresses of their own gain only if very many blocks share them.
        shared = len(free) == len(moving) or leaves.isdisjoint(launch.thread_index)
        if op.how == "atomic" and op.buffer in unordered and plain and free and shared:
            votes[free] += 1
    axes = list(votes.most_common(1)[0][0]) if votes else []
    # One axis needs no division to find a block's place, and is enough for a sum or two.
    # Blocks that run at once should be neighbours along x, as memory is.
    if len(axes) < 2 or votes.total() > 4 or not (launch in context.coarsened or fills_device(launch, 1, context)):
        return axes
    for axis in [*axes[1:], axes[0]]:
        if not context.is_few(launch.grid[axis], _WORTH_WALKING - 1):
            return [axis]
    return axes


def pad_to_whole_warps(launch: Launch, context: Context) -> None:
    """Every lane then exists, and those past the forward's block only attend."""
    host = context.host
    threads = volume(host, launch.block)
    if isinstance(threads, Const) and threads.value % WARP == 0:
        return
    index, b = triple("thread"), Builder()
    substitute(launch.body, dict(zip(launch.thread_index, coordinates(b, index[0], launch.block), strict=True)))
    b.add(If(b.apply("lt", index[0], threads), Region(ops=launch.body.ops)))
    launch.body.params, launch.body.ops = index, b.region.ops
    launch.threads.operands = [host.apply("mul", host.apply("trips", 0, threads, WARP), WARP), UNIT, UNIT]


def has_warp_operations(launch: Launch) -> bool:
    return any(isinstance(op, WarpOp) for op in launch.body.walk())


def _bytes(op: Alloc, host: Builder) -> Value:
    size = op.operands[0] if op.operands else const(I64, op.buffer.size or 0)
    if op.operands and isinstance(op.buffer, TagBuffer):  # it was given the size of its tile
        size = host.apply("mul", host.apply("trips", 0, size, op.buffer.row_bytes), I32.size)
    return host.apply("mul", host.apply("trips", 0, size, 16), 16)


def spill_shared(launch: Launch, context: Context) -> dict[Buffer, Value]:
    """Takes shadows, and then tags, out of shared memory until the rest fits."""
    host, spilled = context.host, {}
    used = set(used_in(launch.body.ops))
    allocations = [op for op in launch.blocks.body.ops if isinstance(op, Alloc) and op.buffer in used]
    movable = [op for op in allocations if hasattr(op.buffer, "primal")]
    while movable and context.oracle.inputs is not None:
        total: Value = const(I64, _RESERVED_SHARED)
        for op in allocations:
            total = host.apply("add", total, _bytes(op, host))
        if context.oracle.at_most(total, context.request.shared_limit):
            break
        allocations.remove(op := movable.pop())
        spilled[op.buffer] = _bytes(op, host)
        context.note(op.buffer.name, None, "lies in scratch, as it does not fit in shared memory")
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


def walk(
    launch: Launch,
    axes: list[int],
    slots: Mapping[Tape, Value],
    spilled: dict[Buffer, Value],
    queued: bool,
    context: Context,
) -> Walk:
    """Each real block takes forward blocks in turn, along `axes`: a run of them, or the next free one."""
    host, b = context.host, Builder()
    walked = [extent if axis in axes else UNIT for axis, extent in enumerate(launch.grid)]
    total = volume(host, [host.cast(extent, I64) for extent in walked])
    if sum(extent is not UNIT for extent in walked) > 1:
        message = "this gradient takes a grid of at most 2**31 - 1 blocks in all, and got {}"
        host.add(Require(host.apply("le", total, I32.highest), message, [total]))
    real, index, along = Value(U32, "real_blocks"), list(launch.block_index), axes[0]
    index[along] = index[along].fresh()
    forward_blocks = host.apply("cast", total, type=U32, name="forward_blocks")
    each = Value(U32, "blocks_each")
    with (
        _queue(b, launch, index[along], real, forward_blocks, context)
        if queued
        else _run(b, index[along], each, forward_blocks) as rank
    ):
        found = coordinates(b, rank, walked)
        substitute(launch.body, {launch.block_index[axis]: found[axis] for axis in axes})
        b.region.ops += launch.body.ops
        if launch.shared or spilled:
            b.add(Barrier())

    start = Builder()
    threads = start.cast(volume(start, launch.block), I64)
    first = start.apply("mul", start.cast(index[0], I64), threads)
    own = start.cast(linear_index(start, launch.thread_index, launch.block), I64)
    starts = {
        tape: start.apply("add", start.apply("mul", first, count), own, name=f"{tape.name}_start")
        for tape, count in slots.items()
    }
    interleave(b.region, starts, threads)
    launch.body.ops = start.region.ops + b.region.ops
    launch.blocks.body.params = index
    launch.blocks.operands = [real if at == along else UNIT if at in axes else e for at, e in enumerate(launch.grid)]
    return Walk(along, forward_blocks, each, spilled, queued)


@contextmanager
def _run(b: Builder, block: Value, each: Value, total: Value) -> Iterator[Value]:
    first = b.apply("mul", block, each)
    with b.repeat(b.apply("min", b.apply("sub", total, first), each), "block_step", unroll=1) as step:
        yield b.apply("add", first, step, name="block")


@contextmanager
def _queue(b: Builder, launch: Launch, block: Value, real: Value, total: Value, context: Context) -> Iterator[Value]:
    """Where data decide how long each takes, a fixed share would leave most of the device waiting for the last."""
    size, rank = const(I64, U32.size), Value(U32, "block")
    taken = context.allocate(Buffer("blocks_taken", Space.GLOBAL, U32), size)
    context.host.add(Clear(taken, size))
    context.note("launch", None, "each real block takes the next free block from a queue")
    following = Buffer("next_block", Space.SHARED, U32, U32.size)
    with b.inside(Region([Value(I32), rank])) as body:
        yield rank
        b.add(Barrier())
        with b.when(b.apply("eq", linear_index(b, launch.thread_index, launch.block), 0)):
            b.store(following, b.apply("add", b.add(Atomic("atomicAdd", taken, ZERO, [UNIT])).result, real))
        b.add(Barrier())
        found = b.load(following, U32)
        body.yields = [b.apply("lt", found, total), found]
    b.add(Loop(const(I32, I32.highest), TRUE, [block], body))
    launch.blocks.body.ops.insert(0, Alloc(following))


def relocate(launch: Launch, spilled: Mapping[Buffer, Value], context: Context) -> None:
    """Gives each real block its own part of the shared arrays that lie in scratch."""
    for region in regions_in(launch.body) if spilled else ():
        ops, region.ops = region.ops, []
        for op in ops:
            if isinstance(op, Access | Offset) and isinstance(buffer := op.operands[0], Buffer) and buffer in spilled:
                b = Builder(region, op.span)
                length = context.host.apply("div", spilled[buffer], op.type.size if isinstance(op, Access) else 1)
                first = b.apply("mul", b.cast(launch.block_index[0], I64), length)
                op.operands[1] = b.apply("add", first, b.cast(op.operands[1], I64))
            region.ops.append(op)
    for buffer in spilled:
        buffer.space, buffer.size = Space.GLOBAL, None


def sum_over_blocks(launch: Launch, context: Context) -> None:
    """What a walking block has summed for one address takes one atomic, not one a warp."""
    uniformity, found = Uniformity(launch.blocks), {}
    for op in launch.body.ops:
        only = op.regions[0].ops[0] if isinstance(op, If) and len(op.regions[0].ops) == 1 else None
        if isinstance(only, Accumulate) and only.how == "atomic" and uniformity.of(only.index) >= BLOCK:
            found[op] = only
    found = dict(list(found.items())[: _RESERVED_SHARED // (8 * WARP)])
    if not found:
        return
    launch.body.ops = [op for op in launch.body.ops if op not in found]
    b = Builder(launch.body)
    rank, threads = linear_index(b, launch.thread_index, launch.block), volume(b, launch.block)
    totals, shared = sum_over_block(b, [op.value for op in found.values()], rank, threads)
    launch.blocks.body.ops[-1:-1] = shared
    for op, total in zip(found.values(), totals, strict=True):
        with b.when(b.apply("and", b.apply("eq", rank, 0), b.apply("ne", total, 0))):
            b.add(Atomic("atomicAdd", op.buffer, op.index, [total]).like(op))
        context.note(op.buffer.name, op.span, "each real block sums its share, then one atomic")


def _waves(launch: Launch) -> int:
    """Real blocks for each resident one. More even out the load, but each makes its sums once its walk is over."""
    last = max((at for at, op in enumerate(launch.body.ops) if isinstance(op, Loop)), default=0)
    after = Region(ops=launch.body.ops[last + 1 :])
    if not after.find(Barrier) and len([op for op in after.walk() if op.writes]) > 2:
        return 1  # every thread has several atomics of its own
    return _WAVES if len(after.find(Atomic)) > 1 else 2 * _WAVES


def settle_walk(launch: Launch, walked: Walk, slots: Mapping[Tape, Value], context: Context) -> None:
    """Sizes the real grid, and the scratch that goes with it."""
    host = context.host
    threads = volume(host, launch.block)
    shared: Value = const(I64, 0)
    for op in launch.blocks.body.ops:
        shared = host.apply("add", shared, op.operands[0]) if isinstance(op, Alloc) and op.operands else shared
    sizes: dict[Buffer, Value] = dict(walked.spilled)
    for tape, count in slots.items():
        assert tape.element
        sizes[tape] = host.apply("mul", host.apply("mul", count, tape.element.size), host.cast(threads, I64))

    blocks = host.add(Resident(launch.blocks.name, threads, shared)).result
    if sizes:
        each: Value = const(I64, 0)
        for size in sizes.values():
            each = host.apply("add", each, size)
        each, limit = host.apply("max", each, 1), context.scratch_left()
        context.require_scratch(each)
        budget = host.apply("select", context.limited, limit, _USUAL_SCRATCH)
        blocks = host.apply("min", blocks, host.apply("div", budget, each))
    else:
        others = [UNIT if axis == walked.axis else extent for axis, extent in enumerate(launch.grid)]
        blocks = host.apply(
            "trips",
            0,
            host.apply("mul", blocks, _waves(launch)),
            volume(host, [host.cast(e, I64) for e in others]),
        )
    total = host.cast(walked.blocks, I64)
    share = host.apply("max", host.apply("trips", 0, total, host.apply("max", blocks, 1)), 1)
    blocks = (
        host.apply("min", host.apply("max", blocks, 1), total)
        if walked.queued
        else host.apply("trips", 0, total, share)
    )
    real = host.apply("cast", blocks, type=U32, name="real_blocks")
    each = host.apply("cast", share, type=U32, name=walked.each.name)
    substitute(launch.function.body, {launch.grid[walked.axis]: real, walked.each: each})
    for buffer, size in sizes.items():
        context.allocate(buffer, host.apply("mul", size, blocks))
