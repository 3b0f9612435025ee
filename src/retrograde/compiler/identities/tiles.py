"""Sees through a shared tile that each iteration of a loop fills and then reads, to what the element was made from.

    if (t < count) tile[t] = x[start + t]; barrier; for (j < count) f(tile[j]);   ->   f(x[start + j])

The store's index is solved for the thread and the iteration that made it. They must be proved to exist and to pass
the store's tests, as the element may otherwise be left from an earlier iteration.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import Places, computed_from, controls, written_by, written_in
from retrograde.compiler.analysis.inequalities import Inequalities
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value, defined_in, free_in
from retrograde.ir.launch import Launch, linear_index, volume
from retrograde.ir.ops import Apply, Barrier, If, Load, Loop, Store
from retrograde.ir.types import I32


class _Variable(NamedTuple):
    """`value` takes each number in `range(extent)` just once, over the block's threads and a store's loops."""

    value: Value
    extent: Value


def tile_sources(launch: Launch, loop: Loop) -> dict[Load, Region]:
    """For some of the loads in `loop`, code that may stand in their place, and reads nothing that is ever written."""
    filled = {buffer for buffer in written_in([loop]) if buffer.space is Space.SHARED}
    loads = [op for op in loop.body.find(Load) if op.buffer in filled and not op.is_fresh]
    if not loads or not (tiles := _tiles_of(launch, loop)):
        return {}
    return {load: source for load in loads if (writer := tiles.writer(load)) and (source := tiles.recompute(*writer))}


def reads_only_what_it_stores(launch: Launch, loop: Loop, tile: Buffer) -> bool:
    """Whether no iteration loads an element of `tile` that is left from an earlier one."""
    tiles = _tiles_of(launch, loop)
    return tiles is not None and all(tiles.writer(op) for op in loop.body.find(Load) if op.buffer is tile)


def _tiles_of(launch: Launch, loop: Loop) -> _Tiles | None:
    if not all(isinstance(extent, Const) for extent in launch.block):
        return None
    tiles = _Tiles(launch, loop)
    deciding = [value for op in (*(outer for outer, _ in tiles.places.around[loop]), loop) for value in controls(op)]
    return tiles if all(map(tiles.is_uniform, deciding)) else None


class _Tiles:
    def __init__(self, launch: Launch, loop: Loop) -> None:
        self.launch, self.loop, self.places = launch, loop, Places(launch.body)
        self.uniformity, self.written = Uniformity(launch.blocks), written_in(launch.body.ops)
        self.of, self.inside = Polynomials().of, defined_in([loop])
        self.position = {inner: at for at, op in enumerate(loop.body.ops) for inner in op.walk()}
        self.barriers = [at for at, op in enumerate(loop.body.ops) if isinstance(op, Barrier)]
        self.fills = functools.cache(self._fills)

    def is_uniform(self, value: Value) -> bool:
        return self.uniformity.of(value) >= BLOCK

    def writer(self, load: Load) -> tuple[_Fill, dict[Value, Polynomial]] | None:
        fills = self.fills(load.buffer)
        filled = max((self.position[fill.store] for fill in fills), default=math.inf)
        if not any(filled < at < self.position[load] for at in self.barriers):
            return None
        known = Inequalities(self.launch, self.places.around[load])
        for fill in fills:
            digits = fill.solve(self.of(load.index))
            if digits is not None and fill.store.type is load.type and fill.happens(digits, known, self.is_uniform):
                return fill, digits
        return None

    def _fills(self, tile: Buffer) -> list[_Fill]:
        """All the loop's writes to a tile, if no two may meet at one element."""
        fills = []
        for op in (op for op in self.loop.walk() if tile in written_by(op)):
            if not isinstance(op, Store):
                return []
            around = self.places.around[op][len(self.places.around[self.loop]) + 1 :]
            axes = self.axes(op, [outer for outer, _ in around if isinstance(outer, Loop)])
            if axes is None or not (fill := _Fill(op, axes, around)).is_one_to_one():
                return []
            fills.append(fill)
        return fills if all(a.avoids(b) for at, a in enumerate(fills) for b in fills[:at]) else []

    def axes(self, store: Store, loops: list[Loop]) -> list[_Variable] | None:
        launch, parts = self.launch, sorted(computed_from([store.index]), key=self.depth)
        rank, size = (
            self.of(linear_index(Builder(), launch.thread_index, launch.block)),
            volume(Builder(), launch.block),
        )
        threads = [_Variable(*each) for each in zip(launch.thread_index, launch.block, strict=True)]
        threads = [_Variable(value, size) for value in parts if self.of(value) == rank][:1] or threads
        axes = []
        for loop in loops:
            start, stop, step = loop.range or (None, loop.count, None)
            if loop.exits_early or not self.is_uniform(stop):
                return None
            if start is None or step is None or (not self.of(start) and self.of(step) == Polynomial.of(1)):
                axes.append(_Variable(loop.counter, stop))
                continue
            shared = [
                axis
                for axis in threads
                if (self.of(axis.value), self.of(axis.extent)) == (self.of(start), self.of(step))
            ]
            strided = [v for v in parts if self.of(v) == self.of(start) + self.of(loop.counter) * self.of(step)]
            if not shared or not strided:
                return None
            threads.remove(shared[0])
            axes.append(_Variable(strided[0], stop))
        return [*axes, *(axis for axis in threads if axis.value in parts)]

    def depth(self, value: Value) -> tuple[int, int]:
        return self.places.order.get(value.op, -1) if value.op else -1, value.serial

    def recompute(self, fill: _Fill, digits: dict[Value, Polynomial]) -> Region | None:
        """A float from within the loop is computed again too, so that none takes a slope from the loop's state."""
        b = Builder(span=fill.store.span)
        copies = {axis: b.cast(digit.build(b, I32), axis.type) for axis, digit in digits.items()}
        hidden = defined_in([outer for outer, _ in fill.around[:1]])

        def copy(value: Value) -> bool:
            lasting = value not in hidden and not (value.type.is_float and value in self.inside)
            if value in copies or (lasting and self.is_uniform(value)):
                return True
            ops = value.op.walk() if value.op else []
            pure = all(
                isinstance(op, Apply | If) or (isinstance(op, Load) and op.buffer not in self.written) for op in ops
            )
            if not ops or not pure or not all(map(copy, free_in(ops[:1]))):
                return False
            b.add(ops[0].clone(copies))
            return True

        if not copy(fill.store.value):
            return None
        b.region.yields = [copies.get(fill.store.value, fill.store.value)]
        return b.region


class _Fill:
    """A store whose index is a number with a digit for each axis."""

    def __init__(self, store: Store, axes: list[_Variable], around: Sequence[tuple[Op, Region]]) -> None:
        self.store, self.around = store, around
        self.of = Polynomials(lambda value: any(value is axis.value for axis in axes)).of
        self.index = self.of(store.index)
        self.weights = {axis.value: self.index.terms.get((axis.value,), 0) for axis in axes}
        self.axes = sorted(axes, key=lambda axis: self.weights[axis.value])
        self.spans = [1.0]  # of the lowest digits
        for value, extent in self.axes:
            count = extent.value if isinstance(extent, Const) else math.inf
            self.spans.append(self.spans[-1] + self.weights[value] * (count - 1))

    def is_one_to_one(self) -> bool:
        affine = self.index.terms.keys() <= {(), *((value,) for value in self.weights)}
        return affine and all(
            self.weights[axis.value] >= span for axis, span in zip(self.axes, self.spans, strict=False)
        )

    def avoids(self, other: _Fill) -> bool:
        gap, stride = (
            other.index.constant - self.index.constant,
            math.gcd(*self.weights.values(), *other.weights.values()),
        )
        apart = gap >= self.spans[-1] or -gap >= other.spans[-1] or bool(stride and gap % stride)
        return apart and self.store.type is other.store.type

    def solve(self, index: Polynomial) -> dict[Value, Polynomial] | None:
        """Digits that make this index. They may be out of range."""
        digits, left = {}, index - self.index.constant
        for value, _ in reversed(self.axes):
            weight = self.weights[value]
            digits[value] = Polynomial({atoms: f // weight for atoms, f in left if not atoms or f % weight == 0})
            left -= digits[value] * weight
        return None if left else digits

    def happens(
        self, digits: dict[Value, Polynomial], known: Inequalities, is_uniform: Callable[[Value], bool]
    ) -> bool:
        """In the writer's tests, a value of its own that is not an axis is unknown."""

        def of_writer(atom: Value) -> Polynomial:
            return digits[atom] if atom in digits else Polynomial.of(atom if is_uniform(atom) else atom.fresh())

        def meaning(value: Value) -> Polynomial:
            total = Polynomial()
            for atoms, factor in self.of(value):
                total += functools.reduce(Polynomial.__mul__, map(of_writer, atoms), Polynomial.of(factor))
            return total

        for value, extent in self.axes:
            if not known.proves(digits[value]) or not known.proves(meaning(extent) - digits[value] - 1):
                return False
        tests = [(outer.condition, arm is outer.regions[0]) for outer, arm in self.around if isinstance(outer, If)]
        return all(known.holds(condition, truth, meaning) for condition, truth in tests)
