"""The pipelines, from the front end's IR to programs for the runtime."""

from __future__ import annotations

from retrograde.analysis.flow import written_in
from retrograde.emit.host import program
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Entry, Space, const
from retrograde.ir.launch import Launch
from retrograde.ir.types import I32, leaves
from retrograde.ir.verify import verify
from retrograde.limits import deep_recursion
from retrograde.passes.converge import converge
from retrograde.passes.lockstep import existing_lanes, synchronise_volatile
from retrograde.passes.normalise import dissolve_custom_calls, normalise
from retrograde.passes.prune import prune
from retrograde.passes.simplify import simplify
from retrograde.passes.vectorise import vectorise
from retrograde.program import Program


@deep_recursion
def compile_launch(entry: Entry, *, fast_math: bool, checked: bool = False) -> Program:
    return _forward(normalise(entry), fast_math, checked)


@deep_recursion
def compile_call(entry: Entry, *, fast_math: bool) -> Program:
    """A function, as a kernel for one thread that stores the result at one more address."""
    launch = normalise(entry)
    store_result(launch, entry)
    return _forward(launch, fast_math, checked=False)


def store_result(launch: Launch, entry: Entry) -> Buffer | None:
    if entry.signature.result is None:
        return None
    result = Buffer("result", Space.GLOBAL, None)
    launch.params.append(result)
    b = Builder(launch.body, entry.function.span)
    for leaf, value in zip(leaves(entry.signature.result), launch.body.yields, strict=True):
        b.store(result, value, const(I32, leaf.offset // value.type.size))
    launch.body.yields = []
    return result


def _forward(launch: Launch, fast_math: bool, checked: bool) -> Program:
    body = launch.body
    dissolve_custom_calls(body)
    if synchronise_volatile(body):
        start = Builder()
        lanes = existing_lanes(start, launch.thread_index, launch.block)
        body.ops[:0] = start.region.ops
        converge(launch.blocks, lanes)
    simplify(body)
    prune(body)
    vectorise(body, distinct_buffers=False)
    prune(body)
    verify(launch.function)
    launch.blocks.name += "_forward"
    written = written_in(body.ops)
    positions = [position for position, argument in enumerate(launch.arguments) if argument in written]
    return program(launch.function, fast_math=fast_math, checked=checked, written=positions)
