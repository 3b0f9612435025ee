"""The launches that an exported gradient is tuned for. A variant also serves those that are like its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from retrograde.errors import ArgumentError
from retrograde.export.subject import Subject
from retrograde.ir.core import used_in
from retrograde.ir.numbers import Number
from retrograde.launching import launch_shape
from retrograde.suggestions import suggestion

_TYPICAL = 1024  # stands for an integer that was not given
_BLOCKS = {1: (256,), 2: (16, 16), 3: (8, 8, 4)}


class Hints(NamedTuple):
    """What the user has said of the launches to come."""

    blocks: tuple[tuple[int, ...], ...] = ()
    grid: tuple[int, ...] | None = None
    shared_mem: int = 0
    values: Mapping[str, Number] = {}  # integers, and 0 for a null pointer


class Sample(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    inputs: list[Number]  # the grid, the block, the bytes of shared memory, and the arguments
    block_given: bool


def samples_for(subject: Subject, hints: Hints, typical: int = _TYPICAL) -> list[Sample]:
    labels = [member.label for member in subject.members]
    for name, value in hints.values.items():
        if name not in labels:
            raise ArgumentError(f"{subject.signature.name} has no parameter '{name}'{suggestion(name, labels)}")
        type = subject.members[labels.index(name)].type
        if not type.is_float and not (isinstance(value, int) and type.lowest <= value <= type.highest):
            raise ArgumentError(f"'{name}' needs an integer from {type.lowest} to {type.highest}, got {value!r}")
    launch = subject.launch()
    used = set(used_in(launch.body.ops))
    threads = max((axis + 1 for axis, index in enumerate(launch.thread_index) if index in used), default=1)
    found = []
    for given in hints.blocks or [_BLOCKS[threads]]:
        _, block, _ = launch_shape(1, given)
        enough = [
            -(-typical // block[axis]) if launch.block_index[axis] in used else 1 for axis in range(len(launch.grid))
        ]
        grid, _, shared = launch_shape(hints.grid or enough, block, hints.shared_mem)
        if 0 in grid:
            raise ArgumentError(f"the grid to tune for must have blocks, got {grid}")
        values = [hints.values.get(member.label, min(typical, member.type.highest)) for member in subject.members]
        found.append(Sample(grid, block, [*grid, *block, shared, *values], bool(hints.blocks)))
    return found
