"""Finds the named outputs that have no slope in any named input, such as the result of a bisection."""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.activity import Activity, Left, Node
from retrograde.compiler.analysis.flow import read_by, written_in
from retrograde.ir.core import Buffer
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Atomic


def constant_outputs(launch: Launch, named: Sequence[int], activity: Activity) -> tuple[int, ...]:
    """Their positions. An array counts as an input only if the kernel reads it."""
    written, accesses = written_in(launch.body.ops), launch.body.find(Access)
    read = {buffer for op in launch.body.walk() if not isinstance(op, Atomic) for buffer in read_by(op)}
    floats = {op.buffer for op in accesses if op.type.is_float}
    arguments = {position: launch.arguments[position] for position in named}
    inputs: list[Node] = [each for each in arguments.values() if each in read or each not in written]
    varied = activity.downstream(inputs)
    return tuple(
        position
        for position, each in arguments.items()
        if isinstance(each, Buffer) and each in written & floats and Left(each) not in varied
    )
