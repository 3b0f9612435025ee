"""Each `Accumulate` as a reduction: over the axes that its address ignores, many terms go to one element.

It can be made at a level for each of them: in a register through a loop, across lanes, across a block, or by the
element's owner. What is left is atomic.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from retrograde.compiler.analysis.flow import computed_from
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Const, Op, Region, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Accumulate, Apply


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
