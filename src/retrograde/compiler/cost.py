"""Estimates a plan's time on a GPU, for one launch's numbers.

Each operation of a sample block is charged to the resources that it uses. A launch takes as long as the resource that
it needs for longest. The rates are an H100's for each processor. Registers are not counted.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Sequence

import numpy as np

from retrograde.compiler.analysis.sampling import GUESSED_ITERATIONS, Frequency, SampleBlock
from retrograde.errors import Span
from retrograde.ir.core import Buffer, Const, Op, Space, Tape, Value
from retrograde.ir.numbers import Number, evaluate
from retrograde.ir.ops import (
    Access,
    Alloc,
    Apply,
    Atomic,
    Clear,
    Copy,
    Load,
    Parallel,
    Resident,
    SizeOf,
    Vector,
    WarpOp,
)
from retrograde.ir.types import F64
from retrograde.plan.estimate import LAUNCH_SECONDS, Expense, Resource, StepEstimate
from retrograde.plan.schedule import whole_array
from retrograde.plan.target import Target

_CLOCK = 1.75e9
# In one cycle of one processor.
_INSTRUCTIONS = 3.0
_MEMORY_BYTES = 12.0
_ATOMIC_SECTORS = 0.5
# In cycles.
_SAME_ADDRESS = 2.5  # between two atomics
_DEPENDENT_INSTRUCTION = 3.0
_GLOBAL_LOAD = 60.0  # several are in flight at once
_SHARED_ATOMIC = 4.0  # for each lane in turn, as it is a compare-and-swap loop

_BLOCK_SECONDS = 0.6e-9  # between the starts of two blocks, anywhere on the device

_SECTOR, _LINE = 32, 128
_MOST_EXPENSES = 12
_FLOAT_INSTRUCTIONS = {
    **dict.fromkeys(["neg", "fabs", "detach"], 0.0),
    "mul": 0.3,  # most are fused with a sum
    **dict.fromkeys(["add", "sub", "fma", "fmax", "fmin", "select", "cast"], 0.8),
    **dict.fromkeys(["rsqrt", "__exp", "__log", "__sin", "__cos", "__fdivide"], 3.0),
    "rg_quotient": 6.0,
}


class CostModel:
    def __init__(
        self,
        params: Sequence[Value],
        inputs: Sequence[Number],
        sizes: Sequence[int],
        target: Target,
        kept: Container[Value],
    ) -> None:
        """`params` start with the launch's shape, which `sizes` leave out."""
        self.target, self.kept = target, kept
        self.known = {param: int(n) for param, n in zip(params, inputs, strict=False) if not param.type.is_float}
        self.sizes: dict[Value, int] = dict(zip(params[7:], sizes, strict=False))
        self.bandwidth = _MEMORY_BYTES * _CLOCK * target.processors

    def number(self, value: Value) -> int:
        return int(value.value) if isinstance(value, Const) else self.known.get(value, -1)

    def steps(self, host: Sequence[Op]) -> tuple[StepEstimate, ...]:
        found = []
        for op in host:
            numbers = [self.number(value) for value in op.operands]
            match op:
                case Apply():
                    self.known[op.result] = int(
                        evaluate(op.function, numbers, op.operands[-1].type, op.result.type) or 0
                    )
                case SizeOf():
                    self.known[op.result] = self.sizes.get(op.operands[0], 0)
                case Resident():
                    self.known[op.result] = self.resident(numbers[0])
                case Load():
                    self.known[op.result] = GUESSED_ITERATIONS
                case Alloc():
                    self.sizes[op.buffer] = numbers[0]
                case Clear():
                    found.append(StepEstimate("zero", LAUNCH_SECONDS + numbers[-1] / self.bandwidth, "memory"))
                case Copy():
                    found.append(StepEstimate("copy", LAUNCH_SECONDS + 2 * numbers[-1] / self.bandwidth, "memory"))
                case Parallel():
                    found.append(self.launch(op))
        return tuple(found)

    def resident(self, threads: int) -> int:
        """A gradient's registers tend to leave room for half of a processor's threads."""
        return self.target.processors * max(min(32, self.target.threads_per_processor // 2 // max(threads, 1)), 1)

    def launch(self, blocks: Parallel) -> StepEstimate:
        middle = SampleBlock(blocks, self.known, self.kept)
        estimate = self.like(middle, blocks.name)
        if not middle.idles:
            return estimate
        first = self.like(SampleBlock(blocks, self.known, self.kept, ninths=1), blocks.name)
        return max(estimate, first, key=lambda each: each.seconds)._replace(
            seconds=(estimate.seconds + first.seconds) / 2
        )

    def like(self, block: SampleBlock, name: str) -> StepEstimate:
        """If all blocks were like this one."""
        bill = _Bill(self, block)
        for op, frequency in block.operations():
            bill.charge(op, frequency)
        bill.charge_memory()
        totals: dict[Resource, float] = defaultdict(float)
        expenses = bill.expenses()
        for expense in expenses:
            totals[expense.resource] += expense.seconds
        totals["latency"] = math.ceil(block.blocks / self.resident(block.threads)) * bill.cycles_in_a_row / _CLOCK
        totals["starting blocks"] = block.blocks * _BLOCK_SECONDS
        limit = max(totals, key=totals.__getitem__)
        if limit in ("latency", "starting blocks"):
            expenses.append(Expense(totals[limit], limit, "", None))
        largest = sorted(expenses, key=lambda expense: -expense.seconds)[:_MOST_EXPENSES]
        return StepEstimate(name, LAUNCH_SECONDS + math.hypot(*totals.values()), limit, tuple(largest))


class _Bill:
    def __init__(self, model: CostModel, block: SampleBlock) -> None:
        self.model, self.block = model, block
        self.seconds: dict[tuple[Resource, Buffer | None, Span | None], float] = defaultdict(float)
        self.moved: dict[tuple[Buffer, bool], dict[Span | None, float]] = defaultdict(lambda: defaultdict(float))
        self.cycles_in_a_row = 0.0
        self.cycle = math.ceil(block.blocks / model.target.processors) / _CLOCK  # in each of a processor's blocks

    def charge(self, op: Op, frequency: Frequency) -> None:
        line = op.span and Span(op.span.file, op.span.line, 1, op.span.text)
        instructions = _instructions(op)
        self.seconds["arithmetic", None, line] += instructions * frequency.warps / _INSTRUCTIONS * self.cycle
        self.cycles_in_a_row += instructions * frequency.longest * _DEPENDENT_INSTRUCTION
        if isinstance(op, WarpOp):
            self.seconds["loads and stores", None, line] += frequency.warps * self.cycle
        elif isinstance(op, Access) and op.buffer.space in (Space.GLOBAL, Space.SHARED):
            self.access(op, frequency, line)

    def access(self, op: Access, frequency: Frequency, line: Span | None) -> None:
        buffer, size = op.buffer, op.type.size * (op.length if isinstance(op, Vector) else 1)
        addresses = self.block.of(op.index)[frequency.sample] * op.type.size
        runs = frequency.warps * _share(op)
        is_atomic = isinstance(op, Atomic) or (isinstance(op, Vector) and op.how == "add")
        distinct = len(np.unique(addresses))
        if isinstance(op, Atomic) and op.type.is_integer and distinct == 1:  # the C++ compiler has one lane make it
            addresses, frequency = addresses[:1], frequency._replace(threads=frequency.warps)
        if buffer.space is Space.SHARED:
            turns = (
                _SHARED_ATOMIC * (1 + len(addresses) / distinct) if is_atomic else math.ceil(distinct * size / _LINE)
            )
            self.seconds["atomics" if is_atomic else "loads and stores", buffer, line] += runs * turns * self.cycle
            return
        sectors = len(np.unique(addresses // _SECTOR))
        self.seconds["loads and stores", buffer, line] += runs * len(np.unique(addresses // _LINE)) * self.cycle
        self.cycles_in_a_row += _GLOBAL_LOAD * frequency.longest * _share(op) * (not op.writes)
        for writes in (False, True) if is_atomic else (op.writes,):
            self.moved[buffer, writes][line] += frequency.warps * distinct * size * self.block.blocks
        if is_atomic:
            spread = runs * max(sectors, len(addresses) / distinct) / _ATOMIC_SECTORS * self.cycle
            elements = max(self.size(buffer) // size, 1) if self.size(buffer) else math.inf
            in_turn = frequency.threads * self.block.blocks / elements * _SAME_ADDRESS / _CLOCK
            self.seconds["atomics", buffer, line] += max(spread, in_turn)

    def expenses(self) -> list[Expense]:
        """The tapes of one array's elements count together."""
        merged: dict[Expense, float] = defaultdict(float)
        for (resource, array, line), seconds in self.seconds.items():
            if isinstance(array, Tape):
                merged[Expense(0, resource, whole_array(array.name.removesuffix("_saved")), line, "tape")] += seconds
            elif array and array.space is Space.SHARED:
                merged[Expense(0, resource, array.name, line, "shared")] += seconds
            else:
                merged[Expense(0, resource, array.name if array else "", line)] += seconds
        return [expense._replace(seconds=seconds) for expense, seconds in merged.items()]

    def size(self, buffer: Buffer) -> int:
        """0 if it is not known."""
        return buffer.size or self.model.sizes.get(buffer, 0)

    def charge_memory(self) -> None:
        """The caches are taken to serve all but the first use of each byte. A tape is used anew by each block."""
        for (buffer, _), lines in self.moved.items():
            total = sum(lines.values())
            reaching_memory = total if isinstance(buffer, Tape) else min(total, self.size(buffer) or total)
            for line, moved in lines.items():
                self.seconds["memory", buffer, line] += moved / (total or 1) * reaching_memory / self.model.bandwidth


def _share(op: Access) -> float:
    """Of the instruction that will make this access, with its neighbours."""
    return op.type.size / op.wide.size if op.wide and not isinstance(op, Vector) else 1


def _instructions(op: Op) -> float:
    if isinstance(op, Access):
        return 0 if op.buffer.space is Space.LOCAL else _share(op)
    if not isinstance(op, Apply):
        return 1
    if not op.result.type.is_float:  # the C++ compiler folds much of it into addresses
        return 10 if op.function in ("div", "rem", "trips") and not isinstance(op.operands[-1], Const) else 0.25
    return _FLOAT_INSTRUCTIONS.get(op.function.removesuffix("f"), 10) * (2 if op.result.type is F64 else 1)
