"""Records what each thread drew from an atomic counter, as no replay would draw the same.

at = atomicAdd(count, 1); y[at] = v;   ->   forward:  at = atomicAdd(count, 1); kept[thread] = at; y[at] = v;
                                            gradient: at = kept[thread]; y[at] = v;
"""

from __future__ import annotations

from retrograde.compiler.analysis.activity import walk_outside_custom
from retrograde.compiler.analysis.flow import Places, use_counts
from retrograde.compiler.autodiff.refusals import is_counter
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.passes.counting import count_loops
from retrograde.compiler.passes.hoist import hoist_invariants
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.residuals.keeping import KeptLayout, keep
from retrograde.ir.builder import ZERO, rebuild
from retrograde.ir.core import Buffer, Region, Space, Value, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Atomic


def _draws(body: Region) -> list[Atomic]:
    uses = use_counts(body)
    return [op for op in walk_outside_custom(body) if isinstance(op, Atomic) and is_counter(op) and uses[op.result]]


def record_counters(launch: Launch, context: Context) -> None:
    """All but those in a loop that the host cannot bound."""
    body = launch.body
    if not _draws(body):
        return
    hoist_invariants(body)
    simplify(body)
    count_loops(body)
    simplify(body)
    bounds, places, layouts = Bounds(launch, context), Places(body), {}
    for op in _draws(body):
        loops = [(loop.counter, limit) for loop in places.loops(op) if (limit := bounds.limit(loop))]
        if len(loops) == len(places.loops(op)):
            layouts[op.result] = KeptLayout(loops)
            context.note("recorded", op)
    if layouts:
        keep(launch, layouts, context)


def suppose_recorded(body: Region) -> None:
    """Leaves what would be refused even so."""
    draws, loaded = set(_draws(body)), dict[Value, Value]()
    for b, op in rebuild(body):
        b.add(op)
        if op in draws:
            loaded[op.result] = b.load(Buffer("recorded", Space.GLOBAL, op.result.type), op.result.type, ZERO)
    substitute(body, loaded)
