"""Keeps the pair of a body with itself out of an all-pairs gradient.

The two terms of `x[i] - x[i]` cancel exactly, but near a singularity they can be so large that adding them would
swallow all the others.
"""

from __future__ import annotations

from retrograde.analysis.affine import Polynomials
from retrograde.analysis.flow import written_in
from retrograde.ir.builder import Builder
from retrograde.ir.core import Region, regions_in, substitute
from retrograde.ir.ops import Apply, Load
from retrograde.ir.types import I64


def mask_self_differences(body: Region) -> None:
    """Writes `x[j] - x[i]` as `only_if(j != i, x[j] - x[i])`, which has the same value, and no slope where j is i."""
    written, polynomials = written_in(body.ops), Polynomials()
    for region in regions_in(body):
        ops, region.ops = region.ops, []
        for op in ops:
            b = Builder(region, op.span)
            loads = [value.op for value in op.operands if isinstance(value.op, Load) and value.op.buffer not in written]
            if isinstance(op, Apply) and op.function == "sub" and op.result.type.is_float and len(loads) == 2:
                own, other = (set(polynomials.of(load.index).atoms) for load in loads)
                if loads[0].buffer is loads[1].buffer and own - other and other - own:
                    type = loads[0].index.type if loads[0].index.type is loads[1].index.type else I64
                    distinct = b.apply("ne", *(b.cast(load.index, type) for load in loads))
                    difference = b.add(op.clone({})).result
                    op.function, op.operands, op.pinned = "only_if", [distinct, difference], False
            b.add(op)


def unmask(forward: Region, backward: Region) -> None:
    """Once the way back is written, the masks have done their work."""
    masks = {op.result: op.operands[1] for op in forward.find(Apply) if op.function == "only_if"}
    substitute(forward, masks)
    substitute(backward, masks)
