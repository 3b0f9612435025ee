"""Which lanes of a warp are sure to have the same value, as after the steps of a butterfly.

The answer is a mask: lanes whose numbers differ only in these bits agree.
"""

from __future__ import annotations

import functools
from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomial
from retrograde.compiler.analysis.flow import controls, merges, reachable
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.ir.core import Const, Op, Space, Tape, Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import ALL_LANES, WARP, Apply, If, Load, Loop, Shuffle, applied

ALL_BITS = WARP - 1


class LaneSymmetry:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.uniformity, ops = launch, Uniformity(launch.blocks), launch.body.walk()
        self.masks = {value: ALL_BITS for op in ops for value in (*op.results, *(each for each, _ in merges(op)))}
        while True:
            before = dict(self.masks)
            for op in ops:
                self.update(op)
            if self.masks == before:
                break

    def of(self, value: Value) -> int:
        return self.masks.get(value, 0) | min(self.uniformity.of(value), WARP) - 1

    def is_same_in_block(self, value: Value) -> bool:
        """As when each warp joins the same partial results."""
        return self.uniformity.of(value) >= BLOCK or (self.of(value) == ALL_BITS and value not in self.by_warp)

    @functools.cached_property
    def by_warp(self) -> set[Value]:
        """The values that may differ between one lane of two warps."""
        followers, starts = defaultdict(list), [*self.launch.thread_index]
        for op in self.launch.body.walk():
            for value, sources in merges(op):
                for source in sources:
                    followers[source].append(value)
            is_function = isinstance(op, Apply | If | Loop | Shuffle | Load) and not self.reads_its_own(op)
            starts += [] if is_function else op.results
            for source in [] if self.is_lane(op) else controls(op):
                followers[source] += op.results

        def differing(values: list[Value]) -> list[Value]:
            return [value for value in values if self.uniformity.of(value) < BLOCK]

        return reachable(differing(starts), lambda value: differing(followers[value]))

    def reads_its_own(self, op: Op) -> bool:
        if isinstance(op, Shuffle):
            return op.operands[0] is not ALL_LANES
        return isinstance(op, Load) and (op.buffer.space is Space.LOCAL or isinstance(op.buffer, Tape) or op.volatile)

    def is_lane(self, op: Op) -> bool:
        if not isinstance(op, Apply) or (self.uniformity.extents[0] or 1) % WARP:
            return False
        of, by = self.uniformity.polynomials.of, {"rem": WARP, "and": ALL_BITS}.get(op.function)
        return bool(by) and [*map(of, op.operands)] == [of(self.launch.thread_index[0]), Polynomial.of(by or 0)]

    def common(self, values: list[Value]) -> int:
        mask = ALL_BITS
        for value in values:
            mask &= self.of(value)
        return mask

    def crossed_by(self, op: Shuffle) -> int:
        """The bits in which a lane may differ from the one that it reads."""
        selector, width = op.operands[2:]
        if op.mode == "xor":
            return int(selector.value) & ALL_BITS if isinstance(selector, Const) else ALL_BITS
        return int(width.value) - 1 if isinstance(width, Const) else ALL_BITS

    def update(self, op: Op) -> None:
        found = dict.fromkeys(op.results, 0)
        if op.regions:
            found |= {value: self.common([*sources, *controls(op)]) for value, sources in merges(op)}
        elif isinstance(op, Shuffle) and self.is_plain(op):
            found[op.result] = self.of(op.operands[1]) | (self.crossed_by(op) if op.mode == "index" else 0)
        elif isinstance(op, Apply):
            found[op.result] = self.common(op.operands) | self.after_butterfly(op)
        for value, mask in found.items():
            self.masks[value] &= mask

    def is_plain(self, op: Shuffle) -> bool:
        selector, width = op.operands[2:]
        if not isinstance(selector, Const) or not isinstance(width, Const):
            return False
        return op.mode == "index" or (op.mode == "xor" and 0 <= selector.value < width.value)

    def after_butterfly(self, op: Apply) -> int:
        """If it takes an extremum or a sum across one more bit."""
        pair = op.operands if rule_name(op.function) in ("fmax", "fmin", "add") else []
        if op.function == "select":
            test, *arms = op.operands
            if (by_key := applied(test, "select")) and set(applied(by_key[0], "eq") or []) == set(arms):
                test = by_key[2]  # see autodiff/ties.py
            pair = arms if set(applied(test, "lt", "le") or []) == set(arms) else []
        for own, other in zip(pair, pair[::-1], strict=True):
            if isinstance(moved := other.op, Shuffle) and moved.mode == "xor" and moved.operands[1] is own:
                bit = self.crossed_by(moved)
                return bit | self.of(own) if self.is_plain(moved) and bit & (bit - 1) == 0 else 0
        return 0
