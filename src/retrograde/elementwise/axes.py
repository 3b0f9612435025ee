"""Groups the dimensions of an index space into a sweep's axes; csrc/elementwise/space.cuh says what each axis is for.

The aim is that memory is read in order, and that each reduction is mostly done before it leaves a block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from retrograde.elementwise.layout import Dim, size

X, Y, W = 1, 2, 4  # as bits, so that a set of axes is their sum

# About how many positions a block covers along the axis of its loop, and along another.
_LOOP_REACH = {X: 1024, Y: 1024, W: 64}
_TILE_REACH = {X: 128, Y: 64, W: 1}
_FEWEST_ROWS = 16  # to be worth reducing down columns that are only added to each other afterwards


class Axes(NamedTuple):
    x: Sequence[Dim]
    y: Sequence[Dim] = ()
    w: Sequence[Dim] = ()
    z: Sequence[Dim] = ()
    loop: int = 0
    transposed: bool = False  # an input runs along Y in memory
    mixed: bool = False  # nothing is reduced along X, even where it has dimensions that need it
    tail: int | None = None  # the elements of a last, short row that Y does not count

    def along(self, axis: int) -> Sequence[Dim]:
        return {X: self.x, Y: self.y, W: self.w}[axis]

    @property
    def dims(self) -> list[Dim]:
        return [*self.x, *self.y, *self.w, *self.z]

    def reduced(self, array: int) -> int:
        """The axes along which a block reduces an output."""
        axes = (Y, W) if self.mixed else (X, Y, W)
        return sum(axis for axis in axes if self.along(axis) and array in self.along(axis)[0].reductions)

    @property
    def reductions(self) -> frozenset[int]:
        """The outputs that are reductions."""
        return frozenset().union(*(dim.reductions for dim in self.dims))

    @property
    def reduces_each_step(self) -> bool:
        """Whether there is a reduction across threads at every step, and not only after the last."""
        return any(self.reduced(output) and not self.reduced(output) & self.loop for output in self.reductions)

    @property
    def keeps_many_accumulators(self) -> bool:
        """Whether a thread's accumulators take so many registers that few blocks run at once."""
        return self.loop == W or self.reduces_each_step

    def varied(self, array: int) -> int:
        return sum(axis for axis in (X, Y, W) if any(dim.strides[array] for dim in self.along(axis)))


def streamed(dims: Sequence[Dim]) -> list[int]:
    """The arrays that have an element of their own at each position. They are nearly all of the traffic."""
    return [array for array in range(len(dims[0].strides)) if all(dim.strides[array] for dim in dims)]


def group(dims: Sequence[Dim]) -> Axes:
    """Each axis has dimensions that the same outputs are reduced over, and X has the innermost."""
    turn = _turning_point(dims)
    x = [dim for dim in dims[:turn] if dim.reductions == dims[0].reductions]
    y = [] if turn is None else [dim for dim in dims[turn:] if dim.reductions == dims[turn].reductions]
    rest = [dim for dim in dims if not any(dim is taken for taken in (*x, *y))]
    if not y and not rest:
        return Axes(x, loop=X if x[0].reductions else 0)
    if not any(dim.reductions for dim in dims):
        return Axes(x, y, transposed=True)
    return min(_groupings(x, y, rest), key=lambda axes: (round(_cost_of_reductions(axes), 6), size(axes.w)))


def _turning_point(dims: Sequence[Dim]) -> int | None:
    """The dimension along which a transposed input lies in memory, if there is one."""
    for array in streamed(dims):
        strides = [abs(dim.strides[array]) for dim in dims]
        if min(strides) < strides[0]:
            return strides.index(min(strides))
    return None


def _groupings(x: list[Dim], given_y: list[Dim], rest: list[Dim]) -> Iterator[Axes]:
    def kinds(dims: list[Dim]) -> Iterator[tuple[list[Dim], list[Dim]]]:
        for reductions in dict.fromkeys(dim.reductions for dim in dims):
            yield (
                [dim for dim in dims if dim.reductions == reductions],
                [dim for dim in dims if dim.reductions != reductions],
            )

    for y, others in [(given_y, rest)] if given_y else kinds(rest):
        yield from (Axes(x, y, (), others, loop, bool(given_y)) for loop in (X, Y))
        yield from (Axes(x, y, w, z, W, bool(given_y)) for w, z in kinds(others))


def _cost_of_reductions(axes: Axes) -> float:
    """Partial sums for each element read; and a little for each reduction across threads at every step, or that
    takes a whole tile of registers."""
    cost = 0.0
    for output in axes.reductions:
        reduced = axes.reduced(output)
        terms = math.prod(
            min(size(axes.along(axis)), (_LOOP_REACH if axis == axes.loop else _TILE_REACH)[axis])
            for axis in (X, Y, W)
            if axis & reduced
        )
        cost += 1 / min(terms, _LOOP_REACH[X])
        if not reduced & axes.loop:
            cost += 0.002 if reduced & X else 0.004
        elif reduced == W:
            cost += 0.008
    return cost


def group_by_columns(dims: Sequence[Dim], width: int) -> Axes | None:
    """For inner extents that are short or odd, such as 3 channels or 7 x 7 pixels: long rows of whole packs.

    Y is a dimension that every reduction is over, and X all that is inside it. If X is not a multiple of `width`,
    it takes in several positions of Y.
    """
    reductions = Axes(dims).reductions
    if not reductions or _turning_point(dims) is not None:
        return None
    for at, dim in enumerate(dims[1:], 1):
        inner = size(dims[:at])
        fold = width // math.gcd(inner, width)
        if dim.reductions != reductions or dim.extent < _FEWEST_ROWS * fold:
            continue
        if fold == 1:
            return Axes(dims[:at], [dim], (), dims[at + 1 :], Y, mixed=True)
        rows = dim._replace(extent=dim.extent // fold, strides=tuple(stride * fold for stride in dim.strides))
        x = [*dims[:at], dim._replace(extent=fold)]
        return Axes(x, [rows], (), dims[at + 1 :], Y, mixed=True, tail=dim.extent % fold * inner)
    return None
