"""The one kernel that makes any product of two operands, each of which is a formula of its line and the summed axis.

A block of 256 threads makes a tile of up to 128 by 128 results, in registers, from two stages of shared tiles. It
fetches the next stage's operands while it multiplies this one's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from retrograde.compiler.context import Context
from retrograde.compiler.contractions.axes import unit_axis
from retrograde.compiler.contractions.tiling import Factor, Length, TiledProduct, TileGenerator
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Space, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import UNROLL, Alloc, Barrier, Wide
from retrograde.ir.types import F32, U32

TILES = (32, 64, 128)
_SIDE = 16  # threads along each side of a block, and elements of the summed axis in a stage
_PAD = 4  # after each row of a shared tile, so that a quarter of a warp meets each bank once


def generate(product: TiledProduct, like: Launch, most_tile: int, length: Length, context: Context) -> Launch:
    generator = _Generator(product, most_tile, length, context)
    return generator.launch(like, _SIDE * _SIDE, [Alloc(tile.buffer) for tile in generator.staged])


class _TiledSide:
    """One operand's lines. Those of a thread are 16 apart, but lie together in shared memory, `run` at a time."""

    def __init__(self, factor: Factor, count: Value, name: str, most: int, context: Context) -> None:
        self.factor, type = factor, factor.formula.type
        sizes = [size for size in TILES if size <= most and size * type.size <= TILES[-1] * F32.size]
        self.size = next((size for size in sizes[:-1] if context.is_few(count, size)), sizes[-1])
        self.each, self.pitch = self.size // _SIDE, self.size + _PAD
        self.run = min(self.each, 16 // type.size)
        self.buffer = Buffer(f"{name}_tile", Space.SHARED, type, 2 * _SIDE * self.pitch * type.size, alignment=16)

    def place(self, b: Builder, thread: Value, at: int) -> Value:
        """Of line `thread + 16 * at`."""
        return b.apply("add", b.apply("mul", thread, self.run), at // self.run * self.run * _SIDE + at % self.run)

    def wide(self, at: int) -> Wide:
        size = self.factor.formula.type.size
        return Wide(self.run * size, at % self.run * size)


class _Generator(TileGenerator):
    step, resident = _SIDE, 2  # which leaves a thread 128 registers

    def __init__(self, product: TiledProduct, most_tile: int, length: Length, context: Context) -> None:
        super().__init__(product, length, context)
        rows, columns = self.staged = (
            _TiledSide(product.rows, self.counts[0], "row", most_tile, context),
            _TiledSide(product.columns, self.counts[1], "column", most_tile, context),
        )
        self.sides, self.each = (rows.size, columns.size), (rows.each, columns.each)

    def multiply(self) -> None:
        b = self.b
        self.low, self.high = b.apply("rem", self.thread, _SIDE), b.apply("div", self.thread, _SIDE)
        fetchers = [self.fetcher(tile, first) for tile, first in zip(self.staged, self.firsts, strict=True)]
        for keep in [fetch(self.start) for fetch in fetchers]:
            keep(const(U32, 0))
        b.add(Barrier())
        with b.repeat(b.apply("trips", self.start, self.stop, _SIDE), "step", unroll=1) as step:
            stage, following = b.apply("and", step, 1, name="stage"), b.apply("add", step, 1)
            ahead = b.apply("add", self.start, b.apply("mul", following, _SIDE), name="ahead")
            keepers = [fetch(ahead) for fetch in fetchers]
            self.multiply_stage(stage)
            for keep in keepers:
                keep(b.apply("xor", stage, 1))
            b.add(Barrier())

    def fetcher(self, tile: _TiledSide, first: Value) -> Callable[[Value], Callable[[Value], None]]:
        """It loads a stage, and gives what stores it. A thread keeps to one place along the summed axis."""
        b, formula = self.b, tile.factor.formula
        along_sum = any(axis.variable is unit_axis(formula) for axis in self.product.summed)
        k, own = (self.low, self.high) if along_sum else (self.high, self.low)
        own_first = b.apply("add", first, own)
        lines = [self.digits(tile.factor.lines, b.apply("add", own_first, _SIDE * at)) for at in range(tile.each)]

        def fetch(start: Value) -> Callable[[Value], None]:
            place = b.apply("add", start, k, name="k")
            within, summed = b.apply("lt", place, self.stop), self.digits(self.product.summed, place)
            values = [self.builder(summed, line).fetch(formula, within) for line in lines]

            def keep(stage: Value) -> None:
                for at, finished in enumerate(values):
                    value = finished()
                    index = b.apply("add", self.row_of(tile, stage, k), tile.place(b, own, at))
                    b.store(tile.buffer, value, index).wide = tile.wide(at)

            return keep

        return fetch

    def row_of(self, tile: _TiledSide, stage: Value, k: Value) -> Value:
        b = self.b
        return b.apply("mul", b.apply("add", b.apply("mul", stage, _SIDE), k), tile.pitch)

    def read(self, tile: _TiledSide, row: Value, places: Sequence[Value]) -> list[Value]:
        values = []
        for at, place in enumerate(places):
            values.append(self.b.load(tile.buffer, self.type, self.b.apply("add", row, place)))
            self.b.region.ops[-1].wide = tile.wide(at)  # type: ignore[attr-defined]
        return values

    def multiply_stage(self, stage: Value) -> None:
        b, (rows, columns) = self.b, self.staged
        with b.repeat(const(U32, _SIDE), "k", UNROLL) as k:
            held = []
            for tile, own, name in (rows, self.high, "left"), (columns, self.low, "right"):
                held.append(b.local(name, self.type, tile.each))
                places = [tile.place(b, own, at) for at in range(tile.each)]
                for at, value in enumerate(self.read(tile, self.row_of(tile, stage, k), places)):
                    b.store(held[-1], value, const(U32, at))
            with (
                b.repeat(const(U32, rows.each), "i", UNROLL) as i,
                b.repeat(const(U32, columns.each), "j", UNROLL) as j,
            ):
                at_sum = b.apply("add", b.apply("mul", i, columns.each), j)
                term = b.apply("mul", b.load(held[0], self.type, i), b.load(held[1], self.type, j))
                b.store(self.sums, b.apply("add", b.load(self.sums, self.type, at_sum), term), at_sum)

    def own_lines(self, i: Value, j: Value) -> list[Value]:
        b = self.b
        return [b.apply("add", own, b.apply("mul", at, _SIDE)) for own, at in ((self.high, i), (self.low, j))]
