"""Spells out what older kernels leave to warps that run in step. `converge` must then bring all lanes to the barriers.

volatile_tile[t] = v;   ->   __syncwarp(); volatile_tile[t] = v; __syncwarp();
"""

from __future__ import annotations

from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Region, Space, Value
from retrograde.ir.launch import linear_index, volume
from retrograde.ir.ops import ALL_LANES, WARP, Access, WarpBarrier
from retrograde.ir.types import U32


def synchronise_volatile(body: Region) -> bool:
    """Says whether there was any `volatile` write to shared memory."""
    found = False
    for b, op in rebuild(body):
        fenced = isinstance(op, Access) and op.volatile and op.writes and op.buffer.space is Space.SHARED
        if fenced and not (b.region.ops and isinstance(b.region.ops[-1], WarpBarrier)):
            b.add(WarpBarrier(ALL_LANES))
        b.add(op)
        if fenced:
            b.add(WarpBarrier(ALL_LANES))
        found |= fenced
    return found


def existing_lanes(b: Builder, index: list[Value], block: list[Value]) -> Value:
    """The mask of the thread's warp, which is not whole at the end of some blocks."""
    first = b.apply("and", linear_index(b, index, block), -WARP)
    missing = b.apply("sub", WARP, b.apply("min", b.apply("sub", volume(b, block), first), WARP))
    return b.apply("shr", ALL_LANES, missing, type=U32, name="lanes")
