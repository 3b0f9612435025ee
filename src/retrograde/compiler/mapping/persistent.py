"""Persistent blocks: each does the work of many of the forward's in turn, and keeps its reductions and its scratch.

<<<n, 256>>> { f(blockIdx.x); }     ->     <<<n / each, 256>>> { for (k < each) f(blockIdx.x * each + k); }
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from retrograde.compiler.analysis.uniformity import BLOCK
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.axes import Remapping
from retrograde.compiler.memory.shared import RESERVED_SHARED
from retrograde.compiler.reductions.reduction import atomic_reductions
from retrograde.compiler.reductions.shuffles import sum_over_block
from retrograde.compiler.residuals.tapes import Tapes, interleave
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import TRUE, Buffer, Op, Region, Space, Tape, Value, const, substitute
from retrograde.ir.launch import AXES, UNIT, Launch, linear_index, volume
from retrograde.ir.ops import WARP, Accumulate, Alloc, Atomic, Barrier, Clear, If, Loop, Opaque, Require, Resident
from retrograde.ir.types import I32, I64, U32
from retrograde.plan.schedule import Factors

_OUTGROWN = 'printf("retrograde: a loop outgrew the scratch of its CUDA graph. Capture it again\\n"); __trap();'
_WAVES = 16
_WORTH_PERSISTING = 8  # forward blocks along one axis


class Persistent(NamedTuple):
    """A grid that is sized once its kernel is final. Until then `blocks` and `each` are parameters of the launch."""

    blocks: Value
    each: Value  # how many neighbouring forward blocks one takes
    total: Value  # the forward blocks that they share
    scratch: dict[Buffer, Value]  # the bytes of each array for one block
    queued: bool


def persistent_axes(launch: Launch, scratch: bool, context: Context) -> str:
    """Scratch is for resident blocks only, so with any they must be persistent along all axes."""
    if scratch:
        context.note("resident blocks", launch)
        return AXES
    step = context.offer("persistent blocks", launch, lambda: _propose(launch, context))
    if step:
        context.take(step)
    return str(dict(step.factors)["axes"]) if step else ""


def _propose(launch: Launch, context: Context) -> Factors | bool:
    """The axes of the grid along which blocks add to the same addresses."""
    votes, known = Counter[tuple[int, ...]](), {*launch.thread_index, *launch.block_index, *launch.params}
    moving = [axis for axis, extent in enumerate(launch.grid) if extent is not UNIT]
    for each in atomic_reductions(launch).values():
        free = tuple(axis for axis in moving if each.ignores(launch.block_index[axis]))
        # Threads with addresses of their own gain only if very many blocks share them.
        shared = len(free) == len(moving) or each.sources.isdisjoint(launch.thread_index)
        if each.commutes and each.sources <= known and free and shared:
            votes[free] += 1
    if not votes:
        return False
    axes = list(votes.most_common(1)[0][0])
    is_long = len(axes) == 1 < len(moving) and bool(launch.body.find(Loop))
    if is_long and context.is_few(launch.grid[axes[0]], _WORTH_PERSISTING):
        return False  # a few long blocks make few atomics, which cost less than a reduction over each block
    # One axis needs no division to find a block's place, and is enough for a reduction or two.
    # Blocks that run at once should be neighbours along x, as memory is.
    if len(axes) > 1 and votes.total() <= 4 and context.fills_device(launch):
        long = ([at] for at in [*axes[1:], axes[0]] if not context.is_few(launch.grid[at], _WORTH_PERSISTING - 1))
        axes = next(long, axes)
    return {"axes": "".join(AXES[axis] for axis in axes)}


def pad_to_whole_warps(launch: Launch, context: Context) -> None:
    """Every lane then exists, and those past the forward's block only attend."""
    axes = Remapping(launch, context)
    threads = axes.fuse(*reversed(axes.block))
    if threads.multiple % WARP:
        axes.bind(axes.grid, [axes.pad(threads, WARP)])
        axes.remap()


def persist(
    launch: Launch,
    along: str,
    slots: Mapping[Tape, Value],
    spilled: Mapping[Buffer, Value],
    context: Context,
    tapes: Tapes | None = None,
) -> Persistent:
    """Each block takes a run of the forward's, or the next free one. A thread has so many `slots` on each tape."""
    host, b, axes = context.host, Builder(), Remapping(launch, context)
    shared = [axis for name, axis in zip(AXES, axes.grid, strict=True) if name in along]
    if sum(axis.extent is not UNIT for axis in shared) > 1:
        total = volume(host, [host.cast(axis.extent if axis in shared else UNIT, I64) for axis in axes.grid])
        message = "this gradient takes a grid of at most 2**31 - 1 blocks in all, and got {}"
        host.add(Require(host.apply("le", total, I32.highest), message, [total]))
    blocks, each, at = Value(U32, "persistent_blocks"), Value(U32, "blocks_each"), AXES.index(along[0])
    grid = [axes.new() if axis in shared else axis for axis in axes.grid]
    grid[at], serial = axes.new(blocks), axes.fuse(*reversed(shared))
    axes.bind(grid, axes.block, [serial])
    axes.install()
    launch.params.extend([blocks, each])

    uneven = bool(slots) and any(loop.exits_early or loop.body.find(Loop) for loop in launch.body.find(Loop))
    queued = along == AXES and not context.request.deterministic and context.accepts("queue", launch, uneven)
    own, total = launch.block_index[at], host.apply("cast", serial.extent, type=U32, name="forward_blocks")
    start, scratch = Builder(), dict(spilled)
    used, working = slots, None
    if tapes and tapes.counted and context.request.keeps:
        used = tapes.slots(launch.coarsening, start)
        working = _blocks_with_room(start, blocks, slots, used, tapes.most_iterations)
    with (
        _queue(b, launch, own, blocks, working, total, context)
        if queued
        else _run(b, own, each, working, total) as rank
    ):
        substitute(launch.body, axes.locate(b, rank).indices)
        b.region.ops += launch.body.ops
        if launch.shared or spilled:
            b.add(Barrier())

    threads, starts = host.cast(volume(host, launch.block), I64), {}
    rank, savers = linear_index(start, launch.thread_index, launch.block), {}
    # A barrier must part one forward block's slots from the next one's. The checker would take the stores for a race.
    by_warp = tapes.by_warp if tapes and launch.shared and not context.request.checked else set()
    for tape, count in slots.items():
        assert tape.element
        group = WARP if tape in by_warp and launch.coarsening == 1 else 1
        savers[tape] = host.apply("trips", 0, threads, group) if group > 1 else threads
        used[tape].name = used[tape].name or ("slots" if used[tape].op else "")
        first = start.apply("mul", start.apply("mul", start.cast(own, I64), savers[tape]), used[tape])
        starts[tape] = start.apply("add", first, start.cast(start.apply("div", rank, group), I64))
        starts[tape].name = f"{tape.name}_start"
        scratch[tape] = host.apply("mul", host.apply("mul", count, tape.element.size), savers[tape])
    interleave(b.region, starts, savers)
    launch.body.ops = start.region.ops + b.region.ops
    return Persistent(blocks, each, total, scratch, queued)


def _blocks_with_room(
    b: Builder, blocks: Value, allowed: Mapping[Tape, Value], needed: Mapping[Tape, Value], counts: Buffer
) -> Value:
    """In a CUDA graph the host only guesses the counts. If tapes turn out longer, fewer blocks share the scratch."""
    fitting = everyone = b.cast(blocks, I64)
    for tape, count in needed.items():
        room = b.apply("div", b.apply("mul", allowed[tape], everyone), b.apply("max", count, 1))
        fitting = b.apply("select", b.apply("le", count, allowed[tape]), fitting, b.apply("min", fitting, room))
    with b.when(b.apply("eq", fitting, 0)):
        b.add(Opaque("__trap", _OUTGROWN, [counts], [], "memory"))
    return b.apply("cast", fitting, type=U32, name="working_blocks")


@contextmanager
def _run(b: Builder, block: Value, each: Value, working: Value | None, total: Value) -> Iterator[Value]:
    """Only so many blocks are `working`, if not all."""
    if working:
        each = b.apply("trips", 0, total, working)
        first = b.apply("min", b.apply("mul", b.apply("min", block, working), each), total)
    else:
        first = b.apply("mul", block, each)
    with b.repeat(b.apply("min", b.apply("sub", total, first), each), "block_step", unroll=1) as step:
        yield b.apply("add", first, step, name="block")


@contextmanager
def _queue(
    b: Builder, launch: Launch, block: Value, blocks: Value, working: Value | None, total: Value, context: Context
) -> Iterator[Value]:
    """Where blocks take long, or data decide how long, a fixed share would leave the device waiting for the last."""
    size, rank = const(I64, U32.size), Value(U32, "block")
    taken = context.allocate(Buffer("blocks_taken", Space.GLOBAL, U32), size)
    context.host.add(Clear(taken, size))
    following = Buffer("next_block", Space.SHARED, U32, U32.size)
    with b.inside(Region([Value(I32), rank])) as body:
        yield rank
        b.add(Barrier())
        with b.when(b.apply("eq", linear_index(b, launch.thread_index, launch.block), 0)):
            b.store(
                following, b.apply("add", b.add(Atomic("atomicAdd", taken, ZERO, [UNIT])).result, working or blocks)
            )
        b.add(Barrier())
        found = b.load(following, U32)
        body.yields = [b.apply("lt", found, total), found]
    b.add(Loop(const(I32, I32.highest), b.apply("lt", block, working) if working else TRUE, [block], body))
    launch.blocks.body.ops.insert(0, Alloc(following))


def reduce_over_blocks(launch: Launch, context: Context) -> None:
    """What a persistent block has reduced for one address takes one atomic, not one a warp."""
    reductions, found = atomic_reductions(launch), dict[Op, Accumulate]()
    for op in launch.body.ops:
        each = reductions.get(op.regions[0].ops[0]) if isinstance(op, If) and len(op.regions[0].ops) == 1 else None
        room = len(found) < RESERVED_SHARED // (8 * WARP)
        if each and each.group >= BLOCK and room and context.accepts("block reduction", each.op):
            found[op] = each.op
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


def _waves(launch: Launch) -> int:
    """Persistent blocks for each resident one. More even out the load, but each makes its reductions at its end."""
    last = max((at for at, op in enumerate(launch.body.ops) if isinstance(op, Loop)), default=0)
    after = Region(ops=launch.body.ops[last + 1 :])
    if not after.find(Barrier) and len([op for op in after.walk() if op.writes]) > 2:
        return 1  # every thread has several atomics of its own
    return _WAVES if len(after.find(Atomic)) > 1 else 2 * _WAVES


def size_grid(launch: Launch, persistent: Persistent, context: Context) -> None:
    """And allocates the scratch that goes with it."""
    host = context.host
    dynamic = host.sum(op.operands[0] for op in launch.blocks.body.ops if isinstance(op, Alloc) and op.operands)
    blocks = host.add(Resident(launch.blocks.name, volume(host, launch.block), dynamic)).result
    if persistent.scratch:
        each = host.apply("max", host.sum(persistent.scratch.values()), 1)
        budget = context.scratch_budget()
        context.require_scratch(each)
        blocks = host.apply("min", blocks, host.apply("div", budget, each))
    else:
        others = [host.cast(UNIT if extent is persistent.blocks else extent, I64) for extent in launch.grid]
        blocks = host.apply("trips", 0, host.apply("mul", blocks, _waves(launch)), volume(host, others))
    total, blocks = host.cast(persistent.total, I64), host.apply("max", blocks, 1)
    share = host.apply("max", host.apply("trips", 0, total, blocks), 1)
    blocks = host.apply("min", blocks, total) if persistent.queued else host.apply("trips", 0, total, share)
    sizes = {persistent.blocks: blocks, persistent.each: share}
    del launch.params[-2:]
    substitute(launch.function.body, {v: host.apply("cast", size, type=U32, name=v.name) for v, size in sizes.items()})
    for buffer, size in persistent.scratch.items():
        context.allocate(buffer, host.apply("mul", size, blocks))
