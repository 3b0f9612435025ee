"""Runs the integer arithmetic of one block of a launch, to see what its warps do and how often.

A loop is run once, at its middle iteration, and weighted by its count. What the data decide is guessed: a loaded
integer is scattered, a branch goes each way half the time, and a loop has `GUESSED_ITERATIONS`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from retrograde.ir.core import Const, Op, Region, Value
from retrograde.ir.launch import threads_of
from retrograde.ir.ops import WARP, Apply, If, Load, Loop, Parallel, applied
from retrograde.ir.types import BOOL

GUESSED_ITERATIONS = 32

Lanes = NDArray[np.int64]  # an integer for each thread
Weights = NDArray[np.float64]

_FUNCTIONS: dict[str, Callable[..., NDArray[np.generic]]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: np.sign(a) * (np.abs(a) // np.where(b, b, 1)),
    "rem": lambda a, b: np.fmod(a, np.where(b, b, 1)),
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "cast": np.asarray,
    "trips": lambda start, stop, step: np.maximum(-((start - stop) // np.where(step, step, 1)), 0),
}


class Frequency(NamedTuple):
    """How often the block runs an operation."""

    threads: float  # summed over its threads
    warps: float  # summed over its warps
    longest: float  # in the warp that runs it most
    sample: NDArray[np.intp]  # the threads of that warp that do


class SampleBlock:
    def __init__(self, blocks: Parallel, known: Mapping[Value, int], kept: Container[Value], ninths: int = 5) -> None:
        """`known` has the integers that the host computes. Those in `kept` arrays stand for loops' results.

        The block lies so many `ninths` along each axis.
        """
        self.kept = kept
        self.idles = False  # whether it passes over a loop, which other blocks may not
        threads = threads_of(blocks)
        self.body, self.known, self.guessed = threads.body, known, set[Value]()
        grid, block = ([self.on_host(extent) for extent in each.operands] for each in (blocks, threads))
        self.blocks, self.threads = math.prod(grid), math.prod(block)
        self.rank = rank = np.arange(self.threads + -self.threads % WARP, dtype=np.int64)
        self.values: dict[Value, Lanes] = {}
        for axis, (place, index) in enumerate(zip(blocks.body.params, threads.body.params, strict=True)):
            self.values[place] = np.full_like(rank, grid[axis] * ninths // 9)
            self.values[index] = rank // max(math.prod(block[:axis]), 1) % max(block[axis], 1)

    def on_host(self, value: Value) -> int:
        return int(value.value) if isinstance(value, Const) else self.known.get(value, 0)

    def of(self, value: Value) -> Lanes:
        if value not in self.values:
            number = self.on_host(value)
            self.values[value] = np.full_like(self.rank, number - (number >> 63 << 64) * (number > 0))
        return self.values[value]

    def operations(self) -> Iterator[tuple[Op, Frequency]]:
        """Each that has no regions, and that some thread runs."""
        return self.region(self.body, (self.rank < self.threads).astype(np.float64))

    def region(self, region: Region, weights: Weights) -> Iterator[tuple[Op, Frequency]]:
        warps = weights.reshape(-1, WARP).max(axis=1, initial=0)
        if not warps.any():
            self.idles |= bool(region.find(Loop))
            return
        first = int(warps.argmax()) * WARP
        sample = first + np.flatnonzero(weights[first : first + WARP])
        frequency = Frequency(float(weights.sum()), float(warps.sum()), float(warps.max()), sample)
        for op in region.ops:
            if isinstance(op, If):
                yield from self.branch(op, weights)
            elif isinstance(op, Loop):
                if op.usual_count != 0:
                    yield from self.loop(op, weights)
            elif op.regions:
                yield from self.region(op.regions[0], weights)
            else:
                self.evaluate(op)
                yield op, frequency

    def assign(self, value: Value, lanes: NDArray[np.generic], sources: list[Value]) -> None:
        if not value.type.is_float:
            narrowed = lanes.astype(value.type.dtype) if value.type.size < 8 else lanes
            self.values[value] = narrowed.astype(np.int64)
            if not self.guessed.isdisjoint(sources):
                self.guessed.add(value)

    def evaluate(self, op: Op) -> None:
        """A guessed condition is true in each thread where it may be."""
        if isinstance(op, Apply) and op.function in _FUNCTIONS and not any(v.type.is_float for v in op.operands):
            is_test = op.result.type is BOOL
            if not is_test or op.function == "and" or self.guessed.isdisjoint(op.operands):
                function = np.logical_not if op.function == "not" and is_test else _FUNCTIONS[op.function]
                self.assign(op.result, function(*map(self.of, op.operands)), op.operands)
                return
        for result in op.results:
            if not result.type.is_float:
                self.guessed.add(result)
                scattered = (self.of(op.index) if isinstance(op, Load) else self.rank) * 40503 % 65521 + 1
                self.assign(result, scattered * (not isinstance(op, Load) or op.buffer not in self.kept), [])

    def branch(self, op: If, weights: Weights) -> Iterator[tuple[Op, Frequency]]:
        holds = self.of(op.condition) != 0
        share = holds * (0.5 if op.condition in self.guessed and not applied(op.condition, "isfinite") else 1)
        yield from self.region(op.regions[0], weights * share)
        yield from self.region(op.regions[1], weights * (1 - share))
        for result, *arms in zip(op.results, *(arm.yields for arm in op.regions), strict=True):
            if not result.type.is_float:
                lanes = np.where(holds, *map(self.of, arms))
                may_hold = result.type is BOOL and op.condition in self.guessed
                self.assign(result, lanes | self.of(arms[1]) if may_hold else lanes, [op.condition, *arms])

    def loop(self, op: Loop, weights: Weights) -> Iterator[tuple[Op, Frequency]]:
        count = self.iterations(op)
        self.assign(op.counter, np.full_like(count, count.max() // 2), [])
        self.assign(op.result, count, [])
        for row in op.carried():
            for value in (row.param, row.result) if not row.init.type.is_float else ():
                self.assign(value, self.of(row.init) | (value.type is BOOL), [])
                self.guessed.add(value)
        yield from self.region(op.body, weights * count)

    def iterations(self, op: Loop) -> Lanes:
        if op.bounded and op.count not in self.guessed:
            return np.maximum(self.of(op.count), 0)
        limit = applied(op.body.yields[0], "lt")
        if limit and op in self.body.ops and limit[1] in self.known:  # persistent blocks share a queue
            return np.maximum(self.of(limit[1]) // max(self.blocks, 1), 1)
        return np.full_like(self.rank, op.usual_count or GUESSED_ITERATIONS)
