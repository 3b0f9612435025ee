"""Spells out what older kernels leave to warps that run in step."""

from __future__ import annotations

from retrograde.ir.builder import Builder
from retrograde.ir.core import Op, Region, Space, Value, regions_in
from retrograde.ir.launch import linear_index, volume
from retrograde.ir.ops import ALL_LANES, WARP, Access, WarpBarrier
from retrograde.ir.types import U32


def synchronise_volatile(body: Region) -> bool:
    """Puts `__syncwarp` round each `volatile` write to shared memory. Says whether there was any."""

    def is_volatile(op: Op) -> bool:
        return isinstance(op, Access) and op.volatile and op.buffer.space is Space.SHARED

    found = False
    for region in regions_in(body):
        ops, region.ops = region.ops, []
        for op in ops:
            b = Builder(region, op.span)
            fenced = is_volatile(op) and op.writes
            if fenced and not (region.ops and isinstance(region.ops[-1], WarpBarrier)):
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
