"""When a seed that `execute_kernel` consumes is zeroed.

d = d_y[i];  d_y[i] = 0;  d_x[i] += d;     ->     d = d_y[i];  d_x[i] += d;  d_y[i] = 0;
"""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.passes.ahead import issue_loads_early
from retrograde.compiler.prepare import tidy
from retrograde.ir.core import Buffer, Region, regions_in, remove
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Store

_USUAL_LOADS = 8  # in flight at once


def zero_seeds_late(body: Region, seeds: set[Buffer]) -> None:
    """A store straight after the load of its address waits for that load, and holds up the accesses behind it."""
    for region in regions_in(body):
        region.ops.sort(key=lambda op: isinstance(op, Store) and op.buffer in seeds)
    issue_loads_early(body, _USUAL_LOADS, seeds)


def zero_seeds_last(launches: Sequence[Launch], zeroing: Launch, seeds: set[Buffer]) -> list[Launch]:
    """Several threads now read each seed, so `zeroing`, a copy of the launch as it was, zeroes them afterwards."""
    for each in launches:
        remove(each.body, {op for op in each.body.find(Store) if op.buffer in seeds})
    tidy(zeroing.body, seeds.__contains__)
    return [*launches, zeroing]
