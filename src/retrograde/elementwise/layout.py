"""From shapes and strides to the fewest dimensions that visit every element, in the order of memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
ALIGNMENT = 16  # bytes in the widest access


class Layout(NamedTuple):
    """All that a plan knows of an operand. One that is passed by value has no strides."""

    dtype: str
    shape: Shape
    strides: Shape | None  # in elements
    misalignment: int = 0  # its address modulo ALIGNMENT


class Dim(NamedTuple):
    """A dimension of the index space. `strides` has one for each array; the `reductions` are reduced over it."""

    extent: int
    strides: tuple[int, ...]
    reductions: frozenset[int] = frozenset()


def size(dims: Sequence[Dim]) -> int:
    return math.prod(dim.extent for dim in dims)


def stretched(layout: Layout, rank: int) -> Shape:
    """An operand's strides once it is broadcast to `rank` dimensions."""
    own = [0 if extent == 1 else stride for extent, stride in zip(layout.shape, layout.strides or (), strict=True)]
    return (0,) * (rank - len(own)) + tuple(own)


def memory_order(shape: Shape, layouts: Sequence[Layout]) -> list[int]:
    """The axes from innermost to outermost. As in PyTorch, the first operand that tells two axes apart decides."""
    all_strides = [stretched(layout, len(shape)) for layout in layouts]

    def is_inside(axis: int, other: int) -> bool | None:
        for strides in all_strides:
            own, others = abs(strides[axis]), abs(strides[other])
            if own and others and own != others:
                return own < others
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        at = start
        for before in reversed(range(start)):
            inside = is_inside(order[at], order[before])
            if inside:
                order[at], order[before], at = order[before], order[at], before
            elif inside is not None:
                break
    return order


def fresh_layout(dtype: str, shape: Shape, order: Sequence[int]) -> Layout:
    """A new array that has no gaps, and whose axes (the last of those in `order`) lie in that order."""
    missing = len(order) - len(shape)
    strides, step = [0] * len(shape), 1
    for axis in (axis - missing for axis in order if axis >= missing):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Layout(dtype, shape, tuple(strides))


def collapse(shape: Shape, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> list[Dim]:
    """The index space, innermost first, with neighbouring dimensions merged wherever every array allows it."""
    arrays = [*inputs, *outputs]
    all_strides = [stretched(layout, len(shape)) for layout in arrays]
    whole = [layout for layout in outputs if math.prod(layout.shape) == math.prod(shape)]
    dims: list[Dim] = []
    for axis in memory_order(shape, [*whole, *inputs]):
        if shape[axis] == 1:
            continue
        strides = tuple(strides[axis] for strides in all_strides)
        if dims and all(
            outer == inner * dims[-1].extent for outer, inner in zip(strides, dims[-1].strides, strict=True)
        ):
            dims[-1] = dims[-1]._replace(extent=dims[-1].extent * shape[axis])
        else:
            reductions = frozenset(array for array in range(len(inputs), len(arrays)) if not strides[array])
            dims.append(Dim(shape[axis], strides, reductions))
    return dims or [Dim(1, (1,) * len(arrays))]
