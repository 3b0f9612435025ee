"""What the kernels that make a product share: each block has a tile of results, and perhaps a share of their sums.

Zero times anything is zero here, as a zero stands for a term that the source masked or never made. Only an infinity
or a NaN tells the difference, so a thread that ends with one makes its results again, a term at a time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from retrograde.compiler.context import Context
from retrograde.compiler.contractions.axes import Group
from retrograde.compiler.contractions.building import FormulaBuilder
from retrograde.compiler.contractions.formulas import Formula
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Op, Value, const
from retrograde.ir.launch import UNIT, Launch, parallel
from retrograde.ir.ops import UNROLL, If
from retrograde.ir.types import BOOL, I32, I64, U32, Scalar

_FEWEST_STEPS = 8  # for a block that takes a share of the sum. To start and to finish costs it about as many
_MOST_EXTRA_SHARES = 7

Length = Callable[[Buffer, Scalar], Value]


class Factor(NamedTuple):
    formula: Formula
    lines: Group


class TiledProduct(NamedTuple):
    """`finish` takes each result, with a builder that knows its batch, row and column. Columns are written together."""

    name: str
    rows: Factor
    columns: Factor
    summed: Group
    batches: Group
    finish: Callable[[FormulaBuilder, Value], None]
    may_split: bool  # `finish` adds


def size_of(group: Group, context: Context) -> Value:
    """On the host. It saturates."""
    host = context.host
    size: Value = const(I64, 1)
    for axis in group:
        extent = host.cast(FormulaBuilder(host, outside=context.on_host).of(axis.extent), I64)
        size = host.apply("min", host.apply("mul", size, host.apply("max", extent, 0)), I32.highest)
    return size


def taken_apart(b: Builder, index: Value, extents: Iterable[Value | int]) -> list[Value]:
    """Its digits, the lowest first. The last has no extent."""
    digits = []
    for extent in extents:
        digits.append(b.apply("rem", index, extent))
        index = b.apply("div", index, extent)
    return [*digits, index]


def digits_of(b: Builder, group: Group, index: Value, context: Context) -> dict[Formula, Value]:
    """The variables at this point of a group."""
    extents = (context.host.cast(size_of((axis,), context), U32) for axis in group[:-1])
    return {axis.variable: digit for axis, digit in zip(group, taken_apart(b, index, extents), strict=False)}


def _shares(tiles: Value, steps: Value, resident: int, context: Context) -> Value:
    """How many blocks share out each tile's sum: enough to fill the device, and then to leave few processors idle."""
    host, slots = context.host, resident * context.target.processors
    fewest = host.apply(
        "max", host.apply("min", host.apply("div", slots, tiles), host.apply("div", steps, _FEWEST_STEPS)), 1
    )

    def duration(shares: Value) -> Value:
        turns = host.apply("trips", 0, host.apply("mul", tiles, shares), context.target.processors)
        each = host.apply("add", host.apply("trips", 0, steps, shares), _FEWEST_STEPS)
        return host.apply("mul", host.cast(host.apply("max", turns, resident), I64), host.cast(each, I64))

    best, least = fewest, duration(fewest)
    for more in range(1, _MOST_EXTRA_SHARES + 1):
        time = duration(shares := host.apply("add", fewest, more))
        best, least = host.apply("select", host.apply("lt", time, least), shares, best), host.apply("min", time, least)
    return best


class TileGenerator(ABC):
    """A block makes `sides` rows and columns, `step` terms at a time. Each thread holds `each` of them, in `sums`."""

    sides: tuple[int, int]
    each: tuple[int, int]
    step: int
    resident: int  # blocks on a processor

    def __init__(self, product: TiledProduct, length: Length, context: Context) -> None:
        self.product, self.length, self.context, self.type = product, length, context, product.rows.formula.type
        self.factors, self.b = (product.rows, product.columns), Builder()
        self.counts = [self.count(product.rows.lines, "rows"), self.count(product.columns.lines, "columns")]
        self.depth, self.batches = self.count(product.summed, "depth"), self.count(product.batches, "batches")

    @abstractmethod
    def multiply(self) -> None:
        """Adds the terms from `start` to `stop` to `sums`."""

    @abstractmethod
    def own_lines(self, i: Value, j: Value) -> list[Value]:
        """The row and column in the tile of the thread's result `i, j`."""

    def result(self, at: Value) -> Value:
        return self.b.load(self.sums, self.type, at)

    def count(self, group: Group, name: str) -> Value:
        return self.context.host.apply("cast", size_of(group, self.context), type=U32, name=name)

    def tiles(self, side: int) -> Value:
        name = ("row_tiles", "column_tiles")[side]
        return self.context.host.apply("trips", 0, self.counts[side], self.sides[side], name=name)

    def launch(self, like: Launch, threads: int, shared: Sequence[Op] = ()) -> Launch:
        context, host, tiles = self.context, self.context.host, [self.tiles(0), self.tiles(1)]
        steps = host.apply("trips", 0, self.depth, self.step)
        blocks = host.apply("mul", host.apply("mul", *tiles), self.batches)
        shares = _shares(blocks, steps, self.resident, context) if self.product.may_split else UNIT
        share = host.apply("mul", host.apply("trips", 0, steps, shares), self.step, name="share")
        grid, block = [blocks, host.apply("trips", 0, self.depth, share), UNIT], [const(U32, threads), UNIT, UNIT]
        launch = like.with_blocks(parallel(self.product.name, grid, block, shared))
        launch.keep_resident(self.resident * threads)

        b = self.b = Builder(launch.body, like.function.span)
        self.thread, (index, part, _) = launch.thread_index[0], launch.block_index
        column, row, self.batch_number = taken_apart(b, index, tiles[::-1])
        self.firsts = [
            b.apply("mul", row, self.sides[0], name="first_row"),
            b.apply("mul", column, self.sides[1], name="first_column"),
        ]
        self.batch = self.digits(self.product.batches, self.batch_number)
        self.start = b.apply("mul", part, share, name="start")
        self.stop = b.apply("min", b.apply("add", self.start, share), self.depth, name="stop")
        self.sums = b.local("sums", self.type, self.each[0] * self.each[1])
        with b.repeat(const(U32, self.each[0] * self.each[1]), "at", UNROLL) as at:
            b.store(self.sums, const(self.type, 0), at)
        self.multiply()
        self.finish()
        return launch

    def digits(self, group: Group, index: Value) -> dict[Formula, Value]:
        return digits_of(self.b, group, index, self.context)

    def builder(self, *digits: Mapping[Formula, Value]) -> FormulaBuilder:
        given = self.batch | {variable: value for each in digits for variable, value in each.items()}
        summed = {axis.variable for axis in self.product.summed}
        return FormulaBuilder(self.b, given, outside=self.context.on_host, length=self.length, changing=summed)

    def finish(self) -> None:
        b = self.b
        total = b.cell("total", const(self.type, 0))
        with b.repeat(const(U32, self.each[0] * self.each[1]), "at", UNROLL) as at:
            b.store(total, b.apply("add", b.load(total, self.type), b.load(self.sums, self.type, at)))
        is_finite = b.apply("isfinite", b.load(total, self.type), type=BOOL)
        with b.inside() as usual:
            self.each_result(UNROLL, lambda at, lines: self.result(at))
        with b.inside() as careful:
            self.each_result(1, lambda at, lines: self.term_by_term(lines))
        b.add(If(is_finite, usual, careful))

    def each_result(self, unroll: int, result: Callable[[Value, list[dict[Formula, Value]]], Value]) -> None:
        b, (rows, columns) = self.b, self.each
        with b.repeat(const(U32, rows), "i", unroll) as i, b.repeat(const(U32, columns), "j", unroll) as j:
            names, exist, lines = ("row", "column"), [], []
            for side, own in enumerate(self.own_lines(i, j)):
                line = b.apply("add", self.firsts[side], own, name=names[side])
                exist.append(b.apply("lt", line, self.counts[side]))
                lines.append(self.digits(self.factors[side].lines, line))
            with b.when(b.all(exist)):
                value = result(b.apply("add", b.apply("mul", i, columns), j), lines)
                self.product.finish(self.builder(*lines), value)

    def term_by_term(self, lines: Sequence[Mapping[Formula, Value]]) -> Value:
        b = self.b
        total = b.cell("sum", const(self.type, 0))
        with b.stride(self.start, self.stop, UNIT, "k") as k:
            summed = self.digits(self.product.summed, k)
            left, right = (self.builder(summed, *lines).fetch(factor.formula)() for factor in self.factors)
            with b.when(b.all([b.apply("ne", left, 0), b.apply("ne", right, 0)])):
                b.store(total, b.apply("add", b.load(total, self.type), b.apply("mul", left, right)))
        return b.load(total, self.type)
