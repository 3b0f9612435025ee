"""The least and greatest values that an integer has in any thread, as numbers that the host can compute."""

from __future__ import annotations

import functools

from retrograde.compiler.analysis.oracle import Oracle
from retrograde.ir.builder import Builder
from retrograde.ir.core import Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, applied
from retrograde.ir.types import I32, I64

Interval = tuple[Value, Value]

_MONOTONE = ("add", "sub", "mul", "min", "max")


class Intervals:
    def __init__(self, launch: Launch, oracle: Oracle) -> None:
        self.oracle, self.b, self.of = oracle, Builder(), functools.cache(self._of)
        indices, extents = [*launch.block_index, *launch.thread_index], [*launch.grid, *launch.block]
        self.extents = dict(zip(indices, extents, strict=True))

    def truth(self, condition: Value) -> bool | None:
        """Of a comparison, if it is the same in all threads."""
        sides = applied(condition, "lt", "le") or ()
        ends = [*filter(None, map(self.of, sides))]
        if len(ends) < 2:
            return None
        ((least, most), (low, high)), b, relation = ends, self.b, "lt" if applied(condition, "lt") else "le"
        if self.oracle.holds(b.apply(relation, most, low)):
            return True
        return False if self.oracle.holds(b.apply("not", b.apply(relation, least, high))) else None

    def _of(self, value: Value) -> Interval | None:
        """None unless it, and each part of it, fits both its own type and an `int`."""
        b, found = self.b, self._unchecked(value) if value.type.is_integer else None
        if not found:
            return None
        lowest, highest = max(value.type.lowest, I32.lowest), min(value.type.highest, I32.highest)
        fits = b.all([b.apply("le", lowest, found[0]), b.apply("le", found[1], highest)])
        return found if self.oracle.holds(fits) else None

    def _unchecked(self, value: Value) -> Interval | None:
        b, op = self.b, value.op
        if value in self.oracle.uniform:
            return (exact := b.cast(value, I64)), exact
        if value in self.extents:
            return const(I64, 0), b.apply("sub", b.cast(self.extents[value], I64), 1)
        if not isinstance(op, Apply) or op.function not in (*_MONOTONE, "cast", "select"):
            return None
        operands = op.operands[-2:]
        parts = [*filter(None, map(self.of, operands))]
        if len(parts) < len(operands):
            return None
        if op.function in _MONOTONE:
            ends = [b.apply(op.function, left, right) for left in parts[0] for right in parts[1]]
        else:
            ends = [end for part in parts for end in part]
        low, high = (functools.reduce(functools.partial(b.apply, pick), ends) for pick in ("min", "max"))
        return low, high
