"""The launches that an exported gradient is tuned for. A variant also serves those that are like its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from retrograde.aot.subject import Subject
from retrograde.compiler.analysis.flow import reachable
from retrograde.dispatch.launching import launch_shape
from retrograde.errors import ArgumentError
from retrograde.ir.core import Buffer, Const, Value, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.numbers import Number
from retrograde.ir.ops import Apply, applied
from retrograde.suggestions import suggestion

_TYPICAL = 1024  # stands for an integer that was not given
_LARGE = {1: 1 << 22, 2: 1 << 12, 3: 1 << 8}  # by the axes of the grid
_FACTOR = 32
_TILE_LENGTHS = (64, 128, 256, 512, 1024)
_MOST_BLOCKS = 65535  # along y and z
MOST_BLOCK_SHAPES = 3  # to tune for, of those that a program's launches have
UNKNOWN_SIZE = 1 << 40
_BLOCKS = {1: (256,), 2: (16, 16), 3: (8, 8, 4)}


class Hints(NamedTuple):
    """What the user has said of the launches to come."""

    blocks: tuple[tuple[int, ...], ...] = ()
    grid: tuple[int, ...] | None = None
    shared_mem: int = 0
    values: Mapping[str, Number] = {}  # integers, and arrays' lengths: 0 for a null pointer


class Sample(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    inputs: list[Number]  # the grid, the block, the bytes of shared memory, and the arguments
    sizes: list[int]  # in bytes


def samples_for(subject: Subject, hints: Hints, large: bool = False) -> list[Sample]:
    """One for each block. What the hints leave open is typical of a modest launch, or of one that fills a GPU."""
    _check(subject, hints)
    launch = subject.launch()
    used = set(used_in(launch.body.ops))
    threads = max((axis + 1 for axis, index in enumerate(launch.thread_index) if index in used), default=1)
    axes = [axis for axis, index in enumerate(launch.block_index) if index in used]
    side = _LARGE[len(axes) or 1] if large else _TYPICAL
    factors = _factors(launch) if large and len(axes) < 2 else set()
    values: list[Number] = []
    sizes = []
    for member, argument in zip(subject.members, launch.arguments, strict=True):
        values.append(
            hints.values.get(member.label, min(_FACTOR if argument in factors else side, member.type.highest))
        )
        element = argument.element if isinstance(argument, Buffer) and member.label in hints.values else None
        sizes.append(int(values[-1]) * element.size if element else UNKNOWN_SIZE)

    found = []
    for given in hints.blocks or [_likely_block(launch, threads)]:
        _, block, _ = launch_shape(1, given)
        enough = [-(-side // extent) if axis in axes else 1 for axis, extent in enumerate(block)]
        enough[1:] = (min(blocks, _MOST_BLOCKS) for blocks in enough[1:])
        grid, _, shared = launch_shape(hints.grid or enough, block, hints.shared_mem)
        if 0 in grid:
            raise ArgumentError(f"the grid to tune for must have blocks, got {grid}")
        found.append(Sample(grid, block, [*grid, *block, shared, *values], sizes))
    return found


def if_valid(subject: Subject, hints: Hints) -> Hints:
    """For hints that were read from a program, whose launches need not be valid."""
    try:
        samples_for(subject, hints)
    except ArgumentError:
        return Hints()
    return hints


def _check(subject: Subject, hints: Hints) -> None:
    members = {member.label: member for member in subject.members}
    for name, value in hints.values.items():
        if name not in members:
            raise ArgumentError(f"{subject.signature.name} has no parameter '{name}'{suggestion(name, [*members])}")
        type = members[name].type
        if not type.is_float and not (isinstance(value, int) and type.lowest <= value <= type.highest):
            raise ArgumentError(f"'{name}' needs an integer from {type.lowest} to {type.highest}, got {value!r}")


def _likely_block(launch: Launch, axes: int) -> tuple[int, ...]:
    """A shared array often has an element for each thread."""
    for tile in launch.shared:
        length = tile.size // tile.element.size if tile.size and tile.element else 0
        side = round(length ** (1 / axes))
        if side**axes == length and length in _TILE_LENGTHS:
            return (side,) * axes
    return _BLOCKS[axes]


def _factors(launch: Launch) -> set[Value]:
    """What is multiplied into an index, and so cannot be as large as the count of threads."""
    products = (op for op in launch.body.find(Apply) if op.function == "mul" and op.result.type.is_integer)
    operands = [value for op in products for value in op.operands if not any(isinstance(v, Const) for v in op.operands)]
    return reachable(operands, lambda value: applied(value, "cast") or ())
