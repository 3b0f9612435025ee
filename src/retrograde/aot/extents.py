"""The launch that measures how far a kernel reaches into each array, since a C++ pointer comes with no size.

It follows indices that data decide, which no analysis can. Only the addresses are computed, and none of the caller's
arrays is written.

    y[i] = x[table[i]];    becomes    x_up = max(x_up, table[i] + 1); ...; atomicMax(&records[...], x_up);
"""

from __future__ import annotations

from contextlib import ExitStack

from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import cooperates, pointed_at
from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.codegen.host import forward_plan
from retrograde.compiler.memory.facts import mark_original_loads
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.compiler.pipeline import plan_forward
from retrograde.compiler.prepare import tidy
from retrograde.compiler.residuals.reloads import privatise
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Space, Value, const, substitute, used_in
from retrograde.ir.launch import Launch, linear_index
from retrograde.ir.ops import Access, Atomic, Opaque
from retrograde.ir.types import I64, U32
from retrograde.plan.plan import Plan

_FAR = 1 << 56  # `Memory::FAR`, which makes each record positive
_MOST_BLOCKS = 2048


def measuring(launch: Launch, slots: int) -> tuple[Plan, list[int]]:
    """The plan takes the launch's arguments, the records as `Uses::learn` reads them, and a copy of some arguments.

    Gives the positions of those too: they are the written arrays that an address or a branch depends on.
    """
    body, start, end = launch.body, Builder(), Builder()
    dissolve_custom_calls(body)
    arrays = [argument for argument in launch.arguments if isinstance(argument, Buffer)]
    cells = {
        array: [start.cell(f"{array.name}_{way}", const(I64, 0)) for way in ("down", "up")]
        for array in arrays
        if array in used_in(body.ops) or any(array in pointed_at(op) for op in body.find(Opaque))
    }

    def reach(b: Builder, array: Buffer, first: Value, last: Value) -> None:
        for cell, record in zip(cells[array], (b.apply("sub", _FAR, first), b.apply("add", last, _FAR)), strict=True):
            b.store(cell, b.apply("max", b.load(cell, I64), record))

    for b, op in rebuild(body):
        if isinstance(op, Access) and op.buffer in cells:
            offset = b.apply("mul", b.cast(op.index, I64), op.type.size)
            reach(b, op.buffer, offset, b.apply("add", offset, op.type.size))
        elif isinstance(op, Opaque) and op.effect != "report":
            for array in (array for array in pointed_at(op) if array in cells):
                reach(b, array, const(I64, -_FAR), const(I64, _FAR))
        b.add(op)

    records = Buffer("records", Space.GLOBAL, I64)
    slot = end.apply("rem", linear_index(end, launch.thread_index, launch.block), slots)
    for array, pair in cells.items():
        for row, cell in enumerate(pair, 2 * arrays.index(array)):
            index = end.apply("add", slot, const(U32, row * slots))
            end.add(Atomic("atomicMax", records, index, [end.load(cell, I64)]))
    mark_original_loads(launch, Domain(launch, Oracle(launch.params, None)))
    copies = privatise([body], launch.arguments)
    if slots > 1 and not launch.shared and not cooperates(launch.threads):
        _make_persistent(launch)
    body.ops = [*start.region.ops, *body.ops, *end.region.ops]
    tidy(body, lambda buffer: buffer is records)
    launch.blocks.body.ops[:-1] = [op for op in launch.blocks.body.ops[:-1] if op.result in used_in(body.ops)]
    used = set(used_in(body.ops))
    originals = [launch.arguments.index(array) for copy, array in copies.items() if copy in used]
    launch.params.extend([records, *(copy for copy in copies if copy in used)])
    name = launch.blocks.name
    plan = plan_forward(launch)
    launch.blocks.name = f"{name}_measure"
    return forward_plan(plan, fast_math=False, checked=False), originals


def _make_persistent(launch: Launch) -> None:
    """A few persistent blocks take the place of many, so that there are few records to make."""
    host, b, forward, index = Builder(), Builder(), list(launch.grid), list(launch.block_index)
    left: Value = const(U32, _MOST_BLOCKS)
    for axis in reversed(range(len(forward))):
        launch.grid[axis] = host.apply("min", forward[axis], left)
        launch.block_index[axis] = index[axis].fresh()
        left = host.apply("div", left, launch.grid[axis])
    with ExitStack() as loops:
        steps = zip(launch.block_index, forward, launch.grid, strict=True)
        places = [loops.enter_context(b.stride(*step, name="block")) for step in steps]
        substitute(launch.body, dict(zip(index, places, strict=True)))
        b.region.ops += launch.body.ops
    launch.body.ops = b.region.ops
    launch.function.body.ops[-1:-1] = host.region.ops
