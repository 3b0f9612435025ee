"""For `deterministic=True`: of the threads that store one value to one place, the last takes its adjoint.

Otherwise the first to get there would, and the reductions after it would round differently from run to run.

    d = atomicExch(&d_y[0], 0);     ->     d = last_writer[0] == rank ? atomicExch(&d_y[0], 0) : 0;
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import Places, accesses_by_buffer, cooperates
from retrograde.compiler.autodiff.adjoints import ShadowBuffer
from retrograde.compiler.context import Context
from retrograde.compiler.memory.shadows import Arrays
from retrograde.compiler.passes.converge import converge
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.prepare import tidy
from retrograde.compiler.reductions.exact_bins import Winners
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Op, Space, Value, const
from retrograde.ir.launch import Launch, linear_index
from retrograde.ir.ops import Atomic, Barrier, Clear, Store, Take
from retrograde.ir.types import U64, UNSIGNED


def contested_tiles(launch: Launch) -> dict[Buffer, Winners]:
    takes = {op.buffer: op.type for op in launch.body.find(Take) if op.buffer.space is Space.SHARED}
    return {shadow: Winners(shadow, type) for shadow, type in takes.items()}


def last_writers_in_blocks(launch: Launch, tiles: dict[Buffer, Winners]) -> None:
    """The launch must have converged, so that the new barriers cannot change what the old ones order."""

    def take(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Take) or not (winners := tiles.get(op.buffer)):
            return None
        type = UNSIGNED[op.type.size]
        rank = b.cast(b.apply("add", linear_index(b, launch.thread_index, launch.block), 1), type)
        b.add(Atomic("atomicExch", winners, op.index, [const(type, 0)]))
        b.add(Barrier())
        b.add(Atomic("atomicMax", winners, op.index, [rank]))
        b.add(Barrier())
        wins = b.apply("eq", b.load(winners, type, op.index), rank, name="wins")
        taken = _take_if(b, wins, op)
        b.add(Barrier())
        return taken

    if rewrite(take, launch.body):
        converge(launch.blocks)
        tidy(launch.body)


def last_writers_in_grid(launch: Launch, forward: Launch, arrays: Arrays, context: Context) -> bool:
    """Makes `forward`, a copy of the forward kernel, note each output's last writer. Says whether any needs that.

    An array that is read back, or whose stores barriers may put in order, has no one such thread.
    """
    places, noted = Places(forward.body), dict[Buffer, Buffer]()
    writers: dict[object, Buffer] = {}
    for shadow, accesses in accesses_by_buffer(launch.body).items():
        if not isinstance(shadow, ShadowBuffer) or not all(isinstance(op, Take) for op in accesses):
            continue
        stores = [op for op in forward.body.find(Store) if arrays.copies.get(op.buffer) is shadow.primal]
        stores = [op for op in stores if op.type is shadow.stored_as]
        ordered = cooperates(forward.threads) and (len(stores) > 1 or any(map(places.loops, stores)))
        if stores and not ordered:
            size = context.host.apply("mul", arrays.length(shadow, U64), U64.size)
            noted[shadow] = context.allocate(Buffer(f"{shadow.primal.name}_writers", Space.GLOBAL, U64), size)
            context.host.add(Clear(noted[shadow], size))
            context.note("last writer", shadow)
            writers |= dict.fromkeys(stores, noted[shadow])

    for b, op in rebuild(forward.body):
        if isinstance(b.add(op), Store) and op in writers:
            b.add(Atomic("atomicMax", writers[op], op.operands[1], [_rank(b, forward)]))
    tidy(forward.body, set(noted.values()).__contains__)

    def take(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Take) or op.buffer not in noted:
            return None
        return _take_if(b, b.apply("eq", b.load(noted[op.buffer], U64, op.index), _rank(b, launch), name="wins"), op)

    return rewrite(take, launch.body)


def _take_if(b: Builder, wins: Value, op: Take) -> list[Value]:
    return b.guarded(wins, lambda: b.add(op.clone({})).results)


def _rank(b: Builder, launch: Launch) -> Value:
    rank: Value = const(U64, 0)
    indices, extents = (*launch.thread_index, *launch.block_index), (*launch.block, *launch.grid)
    for index, extent in reversed(list(zip(indices, extents, strict=True))):
        rank = b.apply("add", b.apply("mul", rank, b.cast(extent, U64)), b.cast(index, U64))
    return rank
