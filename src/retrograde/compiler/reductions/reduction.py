"""Each `Accumulate` as a reduction: over the axes that its address ignores, many terms go to one element.

It can be made at a level for each of them: in a register through a loop, across lanes, across a block, or by the
element's owner. What is left is atomic.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import computed_from, reachable
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Const, Op, Region, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WARP, Access, Accumulate, Apply, applied


def touched_by(op: Op) -> set[Buffer]:
    """The buffers that `op` does anything to but add."""
    accesses = Region(ops=[op]).find(Access)
    return {inner.buffer for inner in accesses if not isinstance(inner, Accumulate) or inner.how == "store"}


def only_added_to(body: Region) -> set[Buffer]:
    """The buffers whose terms may be added at any time."""
    return {op.buffer for op in body.find(Accumulate)} - touched_by(Op(regions=[body]))


class Reduction:
    def __init__(self, op: Accumulate, launch: Launch, uniformity: Uniformity, commutes: bool) -> None:
        self.op, self.launch, self.uniformity = op, launch, uniformity
        self.commutes = commutes  # nothing in the launch sees when its terms arrive
        self.group = uniformity.of(op.index)  # the neighbouring threads that share its address

    @cached_property
    def sources(self) -> set[Value]:
        """What its address is computed from: axes, arguments and data."""
        parts = computed_from([self.op.index])
        return {value for value in parts if not isinstance(value, Const) and not isinstance(value.op, Apply)}

    @cached_property
    def period(self) -> int:
        """Lanes that are so far apart share its address, as the rows of a narrow tile do. `WARP` if none do."""
        thread, width, periods = self.launch.thread_index[0], self.launch.block[0], [1]
        row = int(width.value) if isinstance(width, Const) else 1

        def sources(value: Value) -> list[Value]:
            if self.uniformity.of(value) >= WARP:
                return []
            operands = applied(value, "rem", "and")
            if (
                operands
                and isinstance(by := operands[1], Const)
                and Polynomials().of(operands[0]) == Polynomial.of(thread)
            ):
                size = int(by.value) + bool(applied(value, "and"))
                periods.append(size if size > 0 and WARP % size == 0 and row % size == 0 else WARP)
            elif isinstance(value.op, Apply):
                return value.op.operands
            else:
                periods.append(row if value is thread and row > 1 and WARP % row == 0 else WARP)
            return []

        reachable([self.op.index], sources)
        return max(periods)

    def ignores(self, index: Value) -> bool:
        """Whether threads that differ only in this one of the launch's indices share its address."""
        launch = self.launch
        others = self.sources - {*launch.thread_index, *launch.block_index}
        least = BLOCK if index in launch.thread_index else BLOCK + 1
        return index not in self.sources and all(self.uniformity.of(value) >= least for value in others)


def atomic_reductions(launch: Launch) -> dict[Op, Reduction]:
    """Those that no thread is known to own."""
    ops = [op for op in launch.body.find(Accumulate) if op.how == "atomic"]
    if not ops:
        return {}
    uniformity, unordered = Uniformity(launch.blocks), only_added_to(launch.body)
    return {op: Reduction(op, launch, uniformity, op.buffer in unordered) for op in ops}


class Accumulator:
    """A register that takes a reduction's terms in place of memory."""

    def __init__(self, b: Builder, op: Accumulate) -> None:
        self.op, self.cell = op, b.cell(f"{op.buffer.name}_sum", const(op.type, 0))

    def add(self, b: Builder, term: Value) -> None:
        b.store(self.cell, b.apply("add", self.total(b), term))

    def total(self, b: Builder) -> Value:
        return b.load(self.cell, self.op.type)


def redirect(code: Region, accumulators: Mapping[Op, Accumulator]) -> None:
    for b, op in rebuild(code):
        if isinstance(op, Accumulate) and op in accumulators:
            accumulators[op].add(b, op.value)
        else:
            b.add(op)
