"""Spreads the atomics on a small array over copies of it.

Atomics on one cache line are done one after another, so a large launch would queue at a small array's few lines.
"""

from __future__ import annotations

from collections.abc import Callable

from retrograde.compiler.autodiff.adjoints import ShadowBuffer
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.coarsen import fills_device
from retrograde.compiler.memory.shadows import Arrays, for_each
from retrograde.compiler.reductions.accumulation import only_added_to
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import TRUE, Buffer, Region, Space, Value, const
from retrograde.ir.launch import UNIT, Launch, linear_index
from retrograde.ir.ops import Accumulate, Atomic, Clear, Loop
from retrograde.ir.types import I32, I64
from retrograde.plan.guards import Guard, Reach

_COPIES = 64
_MOST_BYTES = 64 << 10  # of an array
_ROUNDED_TO = 64  # elements, so that no two copies share a line
_USUAL_PASSES = 4


def crowded_arrays(launch: Launch, arrays: Arrays, context: Context) -> list[ShadowBuffer]:
    """The small arrays that a large launch only adds to, atomically."""
    if not context.uses("copies") or context.request.deterministic:
        return []
    unordered = only_added_to(launch.body) - arrays.unruly
    sums = [op for op in launch.body.find(Accumulate) if op.buffer in unordered]
    plain = {op.buffer for op in sums if op.how != "atomic"}
    shadows = [b for b in dict.fromkeys(op.buffer for op in sums) if isinstance(b, ShadowBuffer) and b not in plain]
    shadows = [shadow for shadow in shadows if shadow.primal in launch.arguments and arrays.whole(shadow)]
    passes = const(I32, _USUAL_PASSES if launch.body.find(Loop) else 1)
    if not shadows or not fills_device(launch, 1, context, passes):
        return []
    return [shadow for shadow in shadows if _is_small(launch.arguments.index(shadow.primal), context)]


def _is_small(argument: int, context: Context) -> bool:
    """Asks whether a single element of the largest size covers it."""
    one_thread, first = (context.oracle.symbol(UNIT),) * 6, Reach((), (), (), (), True, ())
    return context.oracle.ask(Guard("covered", (first,), one_thread, array=argument, element_size=_MOST_BYTES))


def spread_over_copies(
    launch: Launch, crowded: list[ShadowBuffer], walks: bool, arrays: Arrays, context: Context
) -> list[Callable[[], None]]:
    """Gives what adds up each array's copies once the kernel has run. Sums made once after a walk are few enough."""
    busy = Region(ops=[op for op in launch.body.ops if isinstance(op, Loop) or not walks])
    added_to = {op.buffer for op in busy.find(Atomic)}
    return [_spread(launch, shadow, arrays, context) for shadow in crowded if shadow in added_to]


def _spread(launch: Launch, shadow: ShadowBuffer, arrays: Arrays, context: Context) -> Callable[[], None]:
    host, type = context.host, shadow.element
    assert type
    count = arrays.length(shadow, type)
    stride = host.cast(host.apply("mul", host.apply("trips", 0, count, _ROUNDED_TO), _ROUNDED_TO), I32)
    size = host.apply("mul", host.cast(stride, I64), _COPIES * type.size)
    copies = context.allocate(Buffer(f"{shadow.name}_copies", Space.GLOBAL, type, restrict=True), size)
    host.add(Clear(copies, size))
    context.note(
        shadow.name, None, f"small and crowded: blocks add to {_COPIES} copies in scratch, which are then summed"
    )

    start = Builder()
    own = start.apply("rem", linear_index(start, launch.block_index, launch.grid), _COPIES)
    first = start.apply("mul", start.cast(own, I32), stride, name=f"{copies.name}_start")
    for b, op in rebuild(launch.body):
        if isinstance(op, Atomic) and op.buffer is shadow:
            op.operands[:2] = [copies, b.apply("add", b.cast(op.index, I32), first)]
        b.add(op)
    launch.body.ops[:0] = start.region.ops
    array = arrays.placed.get(shadow, shadow)

    def element(b: Builder, index: Value) -> None:
        total = Value(type, "total")
        with b.inside(Region([Value(I32, "copy"), total])) as body:
            at = b.apply("add", b.cast(index, I32), b.apply("mul", body.params[0], stride))
            body.yields = [TRUE, b.apply("add", total, b.load(copies, type, at))]
        loop = b.add(Loop(const(I32, _COPIES), TRUE, [const(type, 0)], body))
        loop.unroll = 0
        b.store(array, b.apply("add", b.load(array, type, index), loop.results[1]), index)

    return lambda: for_each(context, f"total_{shadow.name}", count, element)
