"""Over how many neighbouring threads a value is sure to be the same.

The answer is a size of aligned group: 1 for a thread's own value, up to `WARP`, then `BLOCK` and `GRID`.
It speaks of the threads that compute the value, in the same iteration of each loop around it.
"""

from __future__ import annotations

import math
from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import computed_from, controls, merges, written_in
from retrograde.ir.core import Const, Op, Space, Tape, Value, defined_in, free_in
from retrograde.ir.launch import threads_of
from retrograde.ir.ops import ALL_LANES, WARP, Apply, Ballot, Barrier, Load, Parallel, WarpReduce, WarpSum

BLOCK, GRID = 1 << 11, 1 << 12


class Uniformity:
    def __init__(self, blocks: Parallel) -> None:
        threads = threads_of(blocks)
        self.first = threads.body.params[0]
        self.extents = [int(extent.value) if isinstance(extent, Const) else 0 for extent in threads.operands]
        self.polynomials = Polynomials()
        self.written = written_in(threads.body.ops)
        self.seen = {*defined_in(threads.body.ops), *computed_from(free_in([threads]))}
        self.groups: dict[Value, int] = dict.fromkeys(blocks.body.params, BLOCK)
        run = 1
        for index, extent in zip(threads.body.params, self.extents, strict=True):
            self.groups[index] = math.gcd(run, WARP)
            run *= extent or 1
        self.followers: dict[Value, list[tuple[Value, int]]] = defaultdict(list)
        for op in threads.body.walk():
            self.link(op)
        stack = list(self.groups)
        while stack:
            source = stack.pop()
            for value, floor in self.followers[source]:
                if max(self.groups[source], floor) < self.of(value):
                    self.groups[value] = max(self.groups[source], floor)
                    stack.append(value)

    def of(self, value: Value) -> int:
        """Nothing is known of a value that was made since the analysis."""
        return self.groups.get(value, GRID if value in self.seen or isinstance(value, Const) else 1)

    def follow(self, value: Value, sources: list[Value]) -> None:
        for source in sources:
            self.followers[source].append((value, 1))

    def link(self, op: Op) -> None:
        for value, sources in merges(op):
            self.follow(value, sources)
        for result in op.results:
            if op.regions:
                self.follow(result, controls(op))
            elif isinstance(op, Apply):
                self.arithmetic(op)
            elif isinstance(op, Load) and isinstance(op.buffer, Tape):
                self.groups[result] = op.buffer.group
            elif isinstance(op, Load) and op.buffer.space is not Space.LOCAL and not op.volatile:
                self.follow(result, [op.index])
                if op.buffer.space is Space.SHARED or op.buffer in self.written:
                    self.groups[result] = BLOCK
            else:
                self.groups[result] = _own_group(op)

    def arithmetic(self, op: Apply) -> None:
        """`(threadIdx.x + 32 * k) / 32` and `threadIdx.x < 32` are the same over a warp, unlike their operand."""
        cut = _cut(op)
        polynomial = self.polynomials.of(cut[0]) if cut else None
        if cut and polynomial and polynomial.terms.get((self.first,)) == 1:
            rest = polynomial - self.polynomials.of(self.first)
            # Division rounds towards zero, so below zero its steps fall one place off.
            may_be_negative = any(factor < 0 or any(atom.type.is_signed for atom in atoms) for atoms, factor in rest)
            signed_division = op.function == "div" and cut[0].type.is_signed and may_be_negative
            group = math.gcd(WARP, cut[1], self.extents[0] or 1, *rest.terms.values())
            if group > 1 and not signed_division:
                self.groups[op.result] = group
                self.follow(op.result, rest.atoms)
                return
        self.follow(op.result, op.operands)


def _cut(op: Apply) -> tuple[Value, int] | None:
    """If the result changes only where an integer operand passes a multiple of some number: both."""
    if len(op.operands) != 2 or not op.operands[0].type.is_integer:
        return None
    a, b = op.operands
    if isinstance(b, Const) and b.value >= 0:
        cuts = {"div": b.value, "shr": 1 << min(int(b.value), 8), "lt": b.value, "le": b.value + 1}
        return (a, int(cuts[op.function])) if op.function in cuts else None
    if isinstance(a, Const) and op.function in ("lt", "le"):
        return b, int(a.value) + (op.function == "lt")
    return None


def _own_group(op: Op) -> int:
    if isinstance(op, Barrier):
        return BLOCK
    if isinstance(op, WarpSum):
        return op.width
    whole_warp = isinstance(op, Ballot | WarpReduce) and op.operands[0] is ALL_LANES
    return WARP if whole_warp and getattr(op, "how", "") != "match" else 1
