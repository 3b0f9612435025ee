"""Whether a function can bear a division that is 2 ulp off, as one whose result is rounded to 16 bits often can."""

from __future__ import annotations

from retrograde.compiler.passes.normalise import normalise
from retrograde.ir.core import Entry, Value, regions_in
from retrograde.ir.ops import Apply


def quotients_only_scale(entry: Entry) -> bool:
    """Whether each quotient reaches the result only as a factor, so that its relative error stays what it was.

    One that is compared, rounded or subtracted from must be exact where it can be: floor(6 / 3) is not 1.
    """
    body = normalise(entry).body
    inexact: set[Value] = set()
    for op in body.walk():
        function = op.function if isinstance(op, Apply) and op.result.type.is_float else ""
        if inexact.isdisjoint(op.operands):
            if function == "div":
                inexact.add(op.result)
        elif function in ("mul", "div", "neg", "cast", "select"):
            inexact.add(op.result)
        else:
            return False
    return all(inexact.isdisjoint(region.yields) for region in regions_in(body)[1:])
