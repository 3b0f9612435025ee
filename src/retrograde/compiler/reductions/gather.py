"""What a gather does, over the grid or within a block: it makes the owner's axes the parallel ones.

The owner of an element works out which threads, in which iterations, would have added to it. It computes just their
terms, from a slice of their code, and reduces those in a register.

    for (k = 0; k < 3; ++k)                 ->     for (k = 0; k < 3; ++k) sum += d_y[i - k] * w[k];
      atomicAdd(&d_x[i + k], d_y[i] * w[k]);       d_x[i] = sum;
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from retrograde.compiler.analysis.flow import read_by
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.reductions.reduction import Accumulator, redirect
from retrograde.ir.builder import Builder, rebuild_inside_out
from retrograde.ir.core import Op, Region, Value, clone_region, const, remove, substitute
from retrograde.ir.ops import Accumulate, Loop
from retrograde.ir.types import BOOL, I32


class TermSlice:
    """The part of `region` that computes the values of `ops`, where some conditions are `certain`."""

    def __init__(self, region: Region, ops: Sequence[Accumulate], certain: Mapping[Value, bool] = {}) -> None:
        self.ops, self.values = ops, dict[Value, Value]()  # the copy of each value
        self.code = clone_region(region, self.values)
        self.copies = dict(zip(region.walk(), self.code.walk(), strict=True))
        remove(self.code, {copy for op, copy in self.copies.items() if op.writes and not op.results and op not in ops})
        for op in ops:
            self.copies[op].operands[1] = const(I32, 0)
        substitute(self.code, {self.values.get(test, test): const(BOOL, truth) for test, truth in certain.items()})
        self.code.yields = []
        prune(self.code, {op.buffer for op in ops}.__contains__, reports=False)
        self.reads = {buffer for op in self.code.walk() for buffer in read_by(op)}

    def collect(self, b: Builder, at: Mapping[Value, Value], accumulators: Sequence[Accumulator]) -> Region:
        """Gives a copy with these values in place of the region's own. A loop whose counter is given runs just that."""
        mapping = {self.values.get(value, value): b.cast(given, value.type) for value, given in at.items()}
        copies = dict(mapping)
        code = Region(ops=[op.clone(copies) for op in self.code.ops])
        twins: dict[Op, Op] = dict(zip(self.code.walk(), code.walk(), strict=True))
        substitute(code, {copies[value]: given for value, given in mapping.items()})
        redirect(code, {twins[self.copies[op]]: each for op, each in zip(self.ops, accumulators, strict=True)})
        pinned = {twins[loop] for loop in self.code.find(Loop) if loop.counter in mapping}
        for inner, op in rebuild_inside_out(code):
            inner.region.ops += op.regions[0].ops if op in pinned else [op]
        return code
