"""Array operators made from scalar functions: broadcasting, strides, and gradients fused with their reductions.

From the top: `operator` checks the `operands`, `scalar` gets the function's text, and `call` runs a `plan`. Below
that, `layout` finds the index space, `axes` and `tiling` share it out, and `source` binds the C++ templates.
"""

from __future__ import annotations

from retrograde.elementwise.operator import Operator
from retrograde.elementwise.scalar import ScalarFunction

__all__ = ["elementwise"]


def elementwise(function: object) -> Operator:
    """An array operator from a module's scalar `__device__` function, which may be a template on its type."""
    return Operator(ScalarFunction(function))
