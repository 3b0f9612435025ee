"""Whether the lanes of a warp may still be apart where their paths have joined.

In a loop that might be waiting for another thread, the GPU lets the lanes that have left run on. `__syncthreads` should
gather them again, but ptxas (12.9 to 13.5, for sm_80 to sm_90) can leave that out, and then some lanes pass the barrier
for their whole warp. PTX's barrier that counts each thread is sound, and is printed wherever this might happen.
"""

from __future__ import annotations

from retrograde.ir.core import Op, Region
from retrograde.ir.ops import ALL_LANES, Atomic, Barrier, Load, Loop, Opaque, Take, Vector, WarpOp


def lanes_may_drift(body: Region) -> bool:
    if any(op.operands[0] is not ALL_LANES for op in body.find(WarpOp)):
        return True
    free_loops = (loop for loop in body.find(Loop) if not loop.body.find(Barrier))
    return any(_sees_other_threads(op) for loop in free_loops for op in loop.body.walk())


def _sees_other_threads(op: Op) -> bool:
    if isinstance(op, Load):
        return op.volatile or op.hint not in ("", "__ldg")
    if isinstance(op, Opaque):
        return op.effect in ("memory", "unordered")
    return isinstance(op, Atomic | Take) or (isinstance(op, Vector) and op.how == "add")
