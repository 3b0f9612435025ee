"""A kernel that does a whole batch of calls in one launch, for `vmap`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

from retrograde.dispatch.functions import Instantiation
from retrograde.ir.types import I64, U32, Parameter, PointerType, Scalar
from retrograde.plan.plan import Triple

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

_MOST_BLOCKS = 65535  # along y and z


class BatchAxis(NamedTuple):
    """As `add_batch_axis` takes them."""

    axis: int
    folds: bool
    units: tuple[tuple[int, int], ...]
    scalars: tuple[tuple[int, Scalar], ...]

    @property
    def scalar_sizes(self) -> list[tuple[int, int]]:
        return [(at, scalar.size) for at, scalar in self.scalars]


def free_axis(grid: Triple, items: int) -> tuple[int, bool]:
    """The axis that is to count items, and whether it must share that with the kernel, which costs a division."""
    free = [axis for axis in range(3) if grid[axis] == 1 and (not axis or items <= _MOST_BLOCKS)]
    return (free[0], False) if free else (0, True)


@functools.lru_cache(256)
def alignments(function: Instantiation) -> dict[int, int]:
    """As `item_alignments`."""

    def find(entry: Entry) -> dict[int, int]:
        from retrograde.compiler.driver import as_launch
        from retrograde.compiler.passes.batching import item_alignments

        return item_alignments(as_launch(entry))

    return function.cached(("item alignments",), find)


class BatchedKernel(Instantiation):
    """It takes `item`'s flattened arguments, then the strides of its batched arrays, then an item's blocks."""

    def __init__(self, item: Instantiation, batch: BatchAxis) -> None:
        self.item, self.batch = item, batch
        super().__init__(item.library, item.name, ("batched", item.digest, batch))

    def lower(self) -> Entry:
        from retrograde.compiler.passes.batching import add_batch_axis

        entry, (axis, folds, units, scalars) = self.item.lower(), self.batch
        flat = [Parameter(path, ctype) for path, _, ctype in entry.signature.leaves()]
        for at, scalar in scalars:
            flat[at] = Parameter(flat[at].name, PointerType(scalar, const=True))
        added = [*(Parameter(f"stride of {flat[at].name}", I64) for at, _ in units), Parameter("item's blocks", U32)]
        entry.signature, variables = entry.signature._replace(parameters=(*flat, *added)), len(entry.variables)
        entry.rewrites.append(lambda launch: add_batch_axis(launch, axis, folds, dict(units), dict(scalars), variables))
        return entry


batched_kernel = functools.lru_cache(256)(BatchedKernel)
