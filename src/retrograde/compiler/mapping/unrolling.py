"""Which loops of the backward pass are unrolled, here or by the C++ compiler.

for (k = 0; k < 2; ++k) d_x[i + k] += d;     ->     d_x[i] += d;  d_x[i + 1] += d;
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import cooperates
from retrograde.compiler.context import Context
from retrograde.compiler.passes.ahead import issue_loads_early
from retrograde.compiler.passes.unroll import is_bulky, unroll
from retrograde.compiler.prepare import tidy
from retrograde.compiler.reductions.levels import lower_accumulations
from retrograde.ir.core import Buffer, Const, Region, Space, Tape, defined_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import UNROLL, WARP, Access, Accumulate, Barrier, Loop

_LOADS_OF_A_CHUNK = 48  # in flight at once
_SHORT = 7  # iterations of a loop over a filter's taps
_LIGHT = 200  # operations in an iteration


def unroll_short_loops(launch: Launch, seeds: set[Buffer], context: Context) -> None:
    """Those that are marked for it. And all short ones, if that pays for any."""
    short = [loop for loop in launch.body.find(Loop) if _is_short(loop)]

    def heuristic() -> bool:
        """Atomics may then suit a gather. And a local array would keep any other loop from being split or coarsened."""
        accesses = Region(ops=short).find(Access)
        local = any(op.buffer.space is Space.LOCAL and not isinstance(op.buffer, Tape) for op in accesses)
        return _has_global_atomics(launch.body if local and not cooperates(launch.threads) else Region(ops=short))

    taps = bool(short) and context.accepts("unroll", launch, heuristic)
    if unroll(launch.body, lambda loop: loop.unroll == UNROLL or (taps and _is_short(loop))):
        if taps and not cooperates(launch.threads):  # so that local arrays can become registers
            lower_accumulations(launch.body, context, [Space.LOCAL])
        tidy(launch.body)
        issue_loads_early(launch.body, _LOADS_OF_A_CHUNK, seeds)


def _is_short(loop: Loop) -> bool:
    few = isinstance(loop.count, Const) and loop.count.value <= _SHORT
    return few and not cooperates(loop) and not is_bulky(loop)


def _has_global_atomics(region: Region) -> bool:
    loops = Region(ops=region.find(Loop))
    return any(op.how == "atomic" and op.buffer.space is Space.GLOBAL for op in loops.find(Accumulate))


def unroll_broadcasts(launch: Launch, context: Context) -> None:
    """The reverse of summing a few partial sums. Unrolled, its adds share one reduction across the warp."""

    def broadcasts(loop: Loop) -> bool:
        adds, varying = loop.body.find(Accumulate), defined_in([loop])
        few = isinstance(loop.count, Const) and loop.count.value <= WARP and len(loop.body.ops) <= 4
        alike = bool(adds) and all(op.how == "atomic" and op.value not in varying for op in adds)
        return few and alike and context.accepts("unroll", loop)

    unroll(launch.body, broadcasts)
    tidy(launch.body)


def unroll_light_loops(body: Region) -> None:
    """The C++ compiler leaves a loop with a branch as it is, and its iterations then wait for their loads in turn."""
    for loop in body.find(Loop):
        ops = loop.body.walk()
        saves = any(isinstance(op, Access) and isinstance(op.buffer, Tape) for op in ops)
        light = len(ops) <= _LIGHT and not any(isinstance(op, Loop | Barrier) for op in ops)
        if saves and light and loop.unroll is None:
            loop.unroll = 4
