"""Privatisation: spreads the atomics on a small array over copies of it, which another launch then adds up.

Atomics on one cache line are done one after another, so a large launch would queue at a small array's few lines.

    atomicAdd(&d_w[j], d);     ->     atomicAdd(&d_w_copies[blockIdx.x % 64][j], d);
"""

from __future__ import annotations

from collections.abc import Callable

from retrograde.compiler.autodiff.adjoints import ShadowBuffer
from retrograde.compiler.context import Context
from retrograde.compiler.memory.shadows import Arrays, for_each
from retrograde.compiler.reductions.reduction import only_added_to
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import TRUE, Buffer, Region, Space, Value, const
from retrograde.ir.launch import Launch, linear_index
from retrograde.ir.ops import Accumulate, Atomic, Clear, Loop
from retrograde.ir.types import I32, I64
from retrograde.plan.guards import Guard
from retrograde.plan.schedule import Decision, Factors

_COPIES = 64
_MOST_BYTES = 64 << 10  # of an array
_ROUNDED_TO = 64  # elements, so that no two copies share a line
_USUAL_ITERATIONS = 4


def crowded_arrays(launch: Launch, arrays: Arrays, context: Context) -> dict[ShadowBuffer, Decision]:
    """Of the small arrays that a launch only adds to, atomically."""
    if context.request.deterministic:
        return {}
    terms, found = launch.body.find(Accumulate), {}
    atomic = only_added_to(launch.body) - arrays.unruly - {op.buffer for op in terms if op.how != "atomic"}

    def heuristic() -> Factors | bool:
        each = const(I32, _USUAL_ITERATIONS if launch.body.find(Loop) else 1)
        return context.fills_device(launch, 1, each) and {"copies": _COPIES}

    for shadow in dict.fromkeys(op.buffer for op in terms if op.buffer in atomic):
        if isinstance(shadow, ShadowBuffer) and shadow.primal in launch.arguments and arrays.whole(shadow):
            small = Guard("small", array=launch.arguments.index(shadow.primal), size=_MOST_BYTES)
            if (step := context.offer("privatise", shadow, heuristic)) and context.oracle.ask(small):
                found[shadow] = step
    return found


def privatise_crowded(
    launch: Launch, crowded: dict[ShadowBuffer, Decision], persistent: bool, arrays: Arrays, context: Context
) -> list[Callable[[], None]]:
    """Gives what adds up each array's copies once the kernel has run. A persistent block's last atomics are few."""
    busy = Region(ops=[op for op in launch.body.ops if isinstance(op, Loop) or not persistent])
    added_to = {op.buffer for op in busy.find(Atomic)}
    return [_spread(launch, shadow, step, arrays, context) for shadow, step in crowded.items() if shadow in added_to]


def _spread(
    launch: Launch, shadow: ShadowBuffer, step: Decision, arrays: Arrays, context: Context
) -> Callable[[], None]:
    host, type, many = context.host, shadow.element, int(dict(step.factors)["copies"])
    assert type
    context.take(step)
    count = arrays.length(shadow, type)
    rounded = host.apply("mul", host.apply("trips", 0, count, _ROUNDED_TO), _ROUNDED_TO)
    stride = host.apply("cast", rounded, type=I32, name=f"{shadow.name}_stride")
    size = host.apply("mul", host.cast(stride, I64), many * type.size)
    copies = context.allocate(Buffer(f"{shadow.name}_copies", Space.GLOBAL, type, restrict=True), size)
    host.add(Clear(copies, size))

    start = Builder()
    own = start.apply("rem", linear_index(start, launch.block_index, launch.grid), many)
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
        loop = b.add(Loop(const(I32, many), TRUE, [const(type, 0)], body))
        loop.unroll = 0
        b.store(array, b.apply("add", b.load(array, type, index), loop.results[1]), index)

    return lambda: for_each(context, f"total_{shadow.name}", count, element)
