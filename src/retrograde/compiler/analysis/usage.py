"""Which of its arguments a kernel loads, writes, and uses as floats."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from retrograde.compiler.analysis.flow import read_by, written_by
from retrograde.compiler.analysis.moves import carrying_buffers
from retrograde.compiler.autodiff.communication import shared_between_blocks, waits
from retrograde.ir.core import Buffer, Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Atomic, Custom
from retrograde.ir.types import U8, Scalar
from retrograde.plan.request import Usage


def usage_of(launch: Launch) -> Usage:
    derivatives = {op for call in launch.body.find(Custom) for op in call.regions[1].walk()}
    ops = [op for op in launch.body.walk() if op not in derivatives]
    loaded = {buffer for op in ops if not isinstance(op, Atomic) for buffer in read_by(op)}
    written = {buffer for op in ops for buffer in written_by(op)}
    floats: dict[Buffer, set[Scalar]] = defaultdict(set)
    for op in ops:
        if isinstance(op, Access) and (types := {type for type in (op.type, *op.puns.declared) if type.is_float}):
            floats[op.buffer] |= types
    untyped = {argument for argument in launch.arguments if isinstance(argument, Buffer) and argument.untyped}
    moved = untyped and untyped & carrying_buffers(launch.body)
    # Floats that are written to an array of integers, or beside other floats in a workspace, are nobody's output.
    inferred = [
        buffer
        for buffer, types in floats.items()
        if buffer not in written or (len(types) == 1 and (buffer.untyped or buffer.element in (U8, *types)))
    ]

    def positions(buffers: Container[Value]) -> frozenset[int]:
        return frozenset(at for at, argument in enumerate(launch.arguments) if argument in buffers)

    signals = bool(shared_between_blocks(launch) or any(waits(launch)))
    return Usage(
        positions(loaded), positions(written), positions(floats), signals, positions(moved), positions(inferred)
    )
