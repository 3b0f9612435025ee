"""Shares an index space out among packs, threads and blocks.

The tile and each array's access are compiled in; the block's shape and its number of steps are not, so that a new
size needs no new kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from retrograde.elementwise import dtypes
from retrograde.elementwise.axes import Axes, W, X, Y, group, group_by_columns, streamed
from retrograde.elementwise.layout import ALIGNMENT, Dim, Layout, size

PackAccess = Literal["PACKED", "SAME", "STRIDED", "SCATTERED", "DOWN"]  # see csrc/elementwise/sweep.cuh

MOST_THREADS = 256
LARGE = 1 << 16  # elements from which a better access pattern pays for a second launch
_MOST_STEPS = 1024  # keeps the error of a plain running sum in float far below that of a 16-bit result
_WARP = 32
_LINE = 128  # bytes

# A rough model of a GPU, in bytes and microseconds. Only the ratios matter.
_BANDWIDTH = 3e6
_STEP_TIME = 0.7
_LAUNCH_TIME = 4.0
_SLOT_TIME = 1e-4


class Tile(NamedTuple):
    """What a thread holds in one step: `rows` along Y, each of `packs` packs of `width` elements along X."""

    width: int
    packs: int
    rows: int
    stacked: bool = False  # the rows are neighbours


class Tiling(NamedTuple):
    axes: Axes
    tile: Tile
    block: tuple[int, int]
    steps: int = 1

    def steps_along(self, axis: int) -> int:
        """How many steps it takes to cover an axis."""
        tile, (across, down) = self.tile, self.block
        reach = {X: across * tile.packs * tile.width, Y: down * tile.rows, W: 1}[axis]
        return -(-size(self.axes.along(axis)) // reach)

    def chunks(self, axis: int) -> int:
        """How many blocks share an axis."""
        return -(-self.steps_along(axis) // (self.steps if axis == self.axes.loop else 1))

    @property
    def blocks(self) -> int:
        return self.chunks(X) * self.chunks(Y) * self.chunks(W) * size(self.axes.z)

    @property
    def column_shift(self) -> int:
        """A block's reductions down Y are shared out among all its threads: log2 of how many take each column."""
        terms = min(8, max(2, self.tile.packs * self.tile.width))  # all that a lane can add
        return min(5, max(1, self.block[1] // terms).bit_length() - 1)

    def slots(self, output: int) -> int:
        """How many partial sums each element of an output has. With one, it is stored directly."""
        axes = self.axes
        left = [dim for dim in (*(axes.x if axes.mixed else ()), *axes.z) if output in dim.reductions]
        return size(left) * math.prod(self.chunks(axis) for axis in (X, Y, W) if axis & axes.reduced(output))


def access(axes: Axes, width: int, array: int, layout: Layout) -> PackAccess:
    """How packs of `width` elements lie in an array."""
    if axes.mixed and any(array in dim.reductions for dim in axes.x):
        return "SCATTERED"
    if _is_packed(axes, axes.x, width, array, layout):
        return "PACKED"
    if _fills_packs(axes, _leading(axes.x, lambda dim, _: not dim.strides[array]), width):
        return "SAME"
    if not _fills_packs(axes, axes.x[:1], width):
        return "SCATTERED"
    return "DOWN" if axes.transposed and _is_packed(axes, axes.y, width, array, layout) else "STRIDED"


def _leading(dims: Sequence[Dim], keep: Callable[[Dim, int], bool]) -> Sequence[Dim]:
    """The first of `dims`, for as long as `keep(dim, positions inside it)` holds."""
    return next((dims[:at] for at, dim in enumerate(dims) if not keep(dim, size(dims[:at]))), dims)


def _fills_packs(axes: Axes, run: Sequence[Dim], width: int) -> bool:
    return size(run) % width == 0 or len(run) == len(axes.dims)


def _is_packed(axes: Axes, along: Sequence[Dim], width: int, array: int, layout: Layout) -> bool:
    run = _leading(along, lambda dim, inside: dim.strides[array] == inside)
    others = [dim for dim in axes.dims if not any(dim is own for own in run)]
    return (
        _fills_packs(axes, run, width)
        and all(dim.strides[array] % width == 0 for dim in others)
        and layout.misalignment % min(ALIGNMENT, width * dtypes.size_of(layout.dtype)) == 0
    )


def _widest_pack(axes: Axes, arrays: Sequence[Layout], inputs: int, width: int) -> int:
    """The widest pack, up to `width`, in which all of the main traffic moves."""
    while width > 1:
        accesses = {array: access(axes, width, array, arrays[array]) for array in streamed(axes.dims)}
        narrow = {array for array, how in accesses.items() if how not in ("PACKED", "DOWN")}
        # Short packs of an input that is misaligned or strided are gathered at no cost, out of the cache.
        gathered = width <= 4 and not axes.transposed and len(narrow) < len(accesses)
        if _fills_packs(axes, axes.x, width) and all(gathered and array < inputs for array in narrow):
            break
        width //= 2
    return width


def _choose_tile(axes: Axes, width: int, widest: int, streams: int) -> Tile:
    """Enough loads in flight to keep memory busy, and no more: registers limit the threads."""
    if axes.transposed and width == 1:
        return Tile(1, 1, 2, True) if widest == 1 else Tile(1, 4, 4, True)
    if axes.transposed:
        return Tile(width, min(2, widest // width), width, True)
    loads = max(1, (4 if axes.loop else 2) // max(1, streams))
    narrowness = widest // width
    if axes.loop in (Y, W):
        return Tile(width, min(4, narrowness), max(2, loads))
    count = min(8, (min(2, loads) if axes.loop else loads) * narrowness)
    return Tile(width, 4, 2) if axes.y and count == 8 else Tile(width, count, 1)


def _choose_block(axes: Axes, tile: Tile, itemsize: int, threads: int) -> tuple[int, int]:
    """The shape that leaves the fewest threads idle, reads long runs, and is near to the best for large arrays."""
    if axes.loop in (X, W):
        threads = -(-threads // 2)  # a smaller block waits less at its barriers
    if not axes.y:
        return threads, 1
    columns = -(-size(axes.x) // (tile.width * tile.packs))
    rows = -(-size(axes.y) // tile.rows)
    shuffles = not axes.mixed and bool(axes.x[0].reductions)
    best = 8 if axes.transposed or axes.loop == W else threads if axes.loop == X else 32
    if axes.transposed and tile.width == 1:
        best = 16
    elif axes.loop == Y and not (axes.transposed or axes.mixed or axes.reduces_each_step):
        best = 16  # a taller block leaves as few partial sums in fewer steps
    options = [(1 << power, threads >> power) for power in range(threads.bit_length())]
    down = 1 << max(0, (threads // columns).bit_length() - 1)
    if not shuffles and columns <= threads and columns * down % _WARP == 0:
        options.append((columns, down))

    def merit(block: tuple[int, int]) -> float:
        across, down = block
        busy = columns * rows / (-(-columns // across) * across * -(-rows // down) * down)
        run = 1.0 if across >= columns else min(1.0, 2 * across * tile.width * itemsize / _LINE)
        return float((busy * run) ** 0.5 * 0.95 ** abs(math.log2(across / best)))

    return max(options, key=merit)


def tile_space(dims: Sequence[Dim], arrays: Sequence[Layout], inputs: int, threads: int) -> Tiling:
    """A tiling for blocks of up to `threads`, each of which takes one step."""
    itemsize = max(dtypes.size_of(arrays[array].dtype) for array in streamed(dims) or range(len(arrays)))
    sum_size = max(dtypes.size_of(dtypes.computed_as(layout.dtype)) for layout in arrays[inputs:])
    widest = min(8, ALIGNMENT // itemsize, 2 * ALIGNMENT // sum_size)
    axes = group(dims)
    width = _widest_pack(axes, arrays, inputs, widest)
    if size(dims) >= LARGE and (width < widest or (len(axes.x) > 1 and dims[0].extent * itemsize < 2 * _LINE)):
        by_columns = group_by_columns(dims, widest)
        if by_columns and _widest_pack(by_columns, arrays, inputs, widest) == widest:
            axes, width = by_columns, widest
    tile = _choose_tile(axes, width, widest, sum(array < inputs for array in streamed(dims)))
    return Tiling(axes, tile, _choose_block(axes, tile, itemsize, threads))


def _time(tiling: Tiling, arrays: Sequence[Layout], resident: int) -> float:
    """An estimate in microseconds, on a device that holds `resident` blocks at once."""
    dims, waves = tiling.axes.dims, -(-tiling.blocks // resident)
    traffic = size(dims) * sum(dtypes.size_of(arrays[array].dtype) for array in streamed(dims))
    time = max(traffic / _BANDWIDTH, waves * (tiling.steps + 1) * _STEP_TIME)
    # Lost to a last wave that is not full, to long blocks that end unevenly, and to starting and ending short ones.
    # The last weighs more where too few blocks run to hide each other's ends.
    uneven, ends = (0.1, 0.25) if tiling.axes.keeps_many_accumulators else (0.15, 0.04)
    time *= 1 + 0.3 * (1 - tiling.blocks / (waves * resident)) + uneven / math.sqrt(waves) + ends / tiling.steps
    slots = {output: count for output in tiling.axes.reductions if (count := tiling.slots(output)) > 1}
    if not slots:
        return time
    partials = sum(count * slot_bytes(arrays[output]) for output, count in slots.items())
    launch = _LAUNCH_TIME * (1 if size(dims) >= LARGE else 3)  # in a small call the host's time counts too
    return time + launch + 3 * partials / _BANDWIDTH + max(slots.values()) * _SLOT_TIME


def slot_bytes(output: Layout) -> int:
    """The scratch for one partial sum of each element."""
    return math.prod(output.shape) * dtypes.size_of(dtypes.computed_as(output.dtype))


def choose_steps(tiling: Tiling, arrays: Sequence[Layout], resident: int) -> Tiling:
    """Few steps keep the device evenly busy to the end; many leave fewer partial sums, or none."""
    axes = tiling.axes
    if not axes.loop:
        return tiling
    total = tiling.steps_along(axes.loop)
    others = tiling.blocks // total
    filling = (-(-total // max(1, waves * resident // others)) for waves in range(1, 9))
    counts = {min(steps, total, _MOST_STEPS) for steps in (*filling, *(1 << power for power in range(11)))}
    return min(
        (tiling._replace(steps=steps) for steps in sorted(counts)), key=lambda option: _time(option, arrays, resident)
    )
