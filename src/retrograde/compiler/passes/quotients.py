"""Makes a large launch's float quotients to 2 ulp, where the gradient is a polynomial in them.

A correctly rounded one takes twice the instructions, and a branch. One that a test or a function is given stays so:
`floorf(6.0f / 3)` is not 1, and a variance of zero must not turn negative.

    d_x[i] = d / y;   ->   d_x[i] = rg_quotient(d, y);
"""

from __future__ import annotations

from retrograde.compiler.passes.rounding import decided_by, floats_behind
from retrograde.ir.core import Op, Region, Value
from retrograde.ir.ops import Apply, Opaque
from retrograde.ir.types import F32

_POLYNOMIAL = ("add", "sub", "mul", "neg", "fmaf", "select", "cast", "alive")


def scaling_quotients(body: Region) -> list[Apply]:
    found = [op for op in body.find(Apply) if op.function == "div" and op.result.type is F32 and not op.pinned]
    exact = floats_behind(body, _must_be_exact) if found else set()
    return [op for op in found if op.result not in exact]


def approximate_quotients(body: Region) -> None:
    for op in scaling_quotients(body):
        op.function = "rg_quotient"


def _must_be_exact(op: Op) -> list[Value]:
    if isinstance(op, Apply) and op.function == "div":
        return op.operands[1:]
    is_function = isinstance(op, Opaque) or (isinstance(op, Apply) and op.function not in _POLYNOMIAL)
    return op.operands if is_function else decided_by(op)
