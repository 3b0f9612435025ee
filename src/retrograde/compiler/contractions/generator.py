"""The one kernel that makes any product of two operands, each of which is a formula of its line and the summed axis.

A block of 256 threads makes a tile of up to 128 by 128 results, in registers, from two stages of shared tiles. It
fetches the next stage's operands while it multiplies this one's. Where there are few tiles, blocks share out the sum.

Zero times anything is zero here, as a zero stands for a term that the source masked or never made. Only an infinity
or a NaN tells the difference, so a thread that ends with one makes its results again, a term at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from retrograde.compiler.context import Context
from retrograde.compiler.contractions.axes import Group, unit_axis
from retrograde.compiler.contractions.building import FormulaBuilder
from retrograde.compiler.contractions.formulas import Formula
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Space, Value, const
from retrograde.ir.launch import UNIT, Launch, parallel
from retrograde.ir.ops import UNROLL, WARP, Alloc, Barrier, If, MatrixProduct, Wide
from retrograde.ir.types import BOOL, F32, I32, I64, U32, Scalar

TILES = (32, 64, 128)
_SIDE = 16  # threads along each side of a block, and elements of the summed axis in a stage
_PAD = 4  # after each row of a shared tile, so that a quarter of a warp meets each bank once
_RESIDENT = 2  # blocks on a processor, which leaves a thread 128 registers
_FEWEST_STEPS = 8  # for a block that takes a share of the sum. To start and to finish costs it about as many
_MOST_EXTRA_SHARES = 7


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
    in_tf32: bool  # tensor cores would lose none of the source's precision


def size_of(group: Group, context: Context) -> Value:
    """On the host. It saturates."""
    host = context.host
    size: Value = const(I64, 1)
    for axis in group:
        extent = host.cast(FormulaBuilder(host, outside=context.on_host).of(axis.extent), I64)
        size = host.apply("min", host.apply("mul", size, host.apply("max", extent, 0)), I32.highest)
    return size


def digits_of(b: Builder, group: Group, index: Value, context: Context) -> dict[Formula, Value]:
    """The variables at this point of a group."""
    found = {}
    for axis in group:
        found[axis.variable] = index
        if axis is not group[-1]:
            extent = context.host.cast(size_of((axis,), context), U32)
            found[axis.variable], index = b.apply("rem", index, extent), b.apply("div", index, extent)
    return found


def generate(
    product: TiledProduct, like: Launch, most_tile: int, length: Callable[[Buffer, Scalar], Value], context: Context
) -> Launch:
    return _Generator(product, most_tile, length, context).launch(like)


def _shares(tiles: Value, steps: Value, context: Context) -> Value:
    """How many blocks share out each tile's sum: enough to fill the device, and then to leave few processors idle."""
    host, slots = context.host, _RESIDENT * context.target.processors
    fewest = host.apply(
        "max", host.apply("min", host.apply("div", slots, tiles), host.apply("div", steps, _FEWEST_STEPS)), 1
    )

    def duration(shares: Value) -> Value:
        turns = host.apply("trips", 0, host.apply("mul", tiles, shares), context.target.processors)
        each = host.apply("add", host.apply("trips", 0, steps, shares), _FEWEST_STEPS)
        return host.apply("mul", host.cast(host.apply("max", turns, _RESIDENT), I64), host.cast(each, I64))

    best, least = fewest, duration(fewest)
    for more in range(1, _MOST_EXTRA_SHARES + 1):
        time = duration(shares := host.apply("add", fewest, more))
        best, least = host.apply("select", host.apply("lt", time, least), shares, best), host.apply("min", time, least)
    return best


class _TiledSide:
    """One operand's lines. Those of a thread are 16 apart, but lie together in shared memory, `run` at a time."""

    def __init__(self, factor: Factor, name: str, most: int, context: Context) -> None:
        self.factor, type = factor, factor.formula.type
        self.count = context.host.apply("cast", size_of(factor.lines, context), type=U32, name=f"{name}s")
        sizes = [size for size in TILES if size <= most and size * type.size <= TILES[-1] * F32.size]
        self.size = next((size for size in sizes[:-1] if context.is_few(self.count, size)), sizes[-1])
        self.each, self.pitch = self.size // _SIDE, self.size + _PAD
        self.run = min(self.each, 16 // type.size)
        self.tiles = context.host.apply("trips", 0, self.count, self.size, name=f"{name}_tiles")
        self.buffer = Buffer(f"{name}_tile", Space.SHARED, type, 2 * _SIDE * self.pitch * type.size, alignment=16)

    def place(self, b: Builder, thread: Value, at: int) -> Value:
        """Of line `thread + 16 * at`."""
        return b.apply("add", b.apply("mul", thread, self.run), at // self.run * self.run * _SIDE + at % self.run)

    def wide(self, at: int) -> Wide:
        size = self.factor.formula.type.size
        return Wide(self.run * size, at % self.run * size)


class _Generator:
    def __init__(
        self, product: TiledProduct, most_tile: int, length: Callable[[Buffer, Scalar], Value], context: Context
    ) -> None:
        self.product, self.length, self.context, self.type = product, length, context, product.rows.formula.type
        self.tiles = (
            _TiledSide(product.rows, "row", most_tile, context),
            _TiledSide(product.columns, "column", most_tile, context),
        )
        is_whole = all(tile.size == TILES[-1] for tile in self.tiles)
        self.on_tensor_cores = product.in_tf32 and is_whole and context.target.architecture >= 800
        self.b = Builder()

    def launch(self, like: Launch) -> Launch:
        context, host, (rows, columns) = self.context, self.context.host, self.tiles
        depth = host.apply("cast", size_of(self.product.summed, context), type=U32, name="depth")
        batches, steps = host.cast(size_of(self.product.batches, context), U32), host.apply("trips", 0, depth, _SIDE)
        blocks = host.apply("mul", host.apply("mul", rows.tiles, columns.tiles), batches)
        shares = _shares(blocks, steps, context) if self.product.may_split else UNIT
        share = host.apply("mul", host.apply("trips", 0, steps, shares), _SIDE, name="share")
        grid, block = [blocks, host.apply("trips", 0, depth, share), UNIT], [const(U32, _SIDE * _SIDE), UNIT, UNIT]
        launch = like.with_blocks(parallel(self.product.name, grid, block, [Alloc(tile.buffer) for tile in self.tiles]))
        launch.keep_resident(_RESIDENT * _SIDE * _SIDE)

        b = self.b = Builder(launch.body, like.function.span)
        self.thread, (index, part, _) = launch.thread_index[0], launch.block_index
        self.low, self.high = b.apply("rem", self.thread, _SIDE), b.apply("div", self.thread, _SIDE)
        self.firsts: list[Value] = []
        for tile, name in (columns, "first_column"), (rows, "first_row"):
            self.firsts.insert(0, b.apply("mul", b.apply("rem", index, tile.tiles), tile.size, name=name))
            index = b.apply("div", index, tile.tiles)
        self.batch = self.digits(self.product.batches, index)
        self.start = b.apply("mul", part, share, name="start")
        self.stop = b.apply("min", b.apply("add", self.start, share), depth, name="stop")
        self.sums = b.local("sums", self.type, rows.each * columns.each)
        with b.repeat(const(U32, rows.each * columns.each), "at", UNROLL) as at:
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

    def multiply(self) -> None:
        b = self.b
        fetchers = [self.fetcher(tile, first) for tile, first in zip(self.tiles, self.firsts, strict=True)]
        for keep in [fetch(self.start) for fetch in fetchers]:
            keep(const(U32, 0))
        b.add(Barrier())
        with b.repeat(b.apply("trips", self.start, self.stop, _SIDE), "step", unroll=1) as step:
            stage, following = b.apply("and", step, 1, name="stage"), b.apply("add", step, 1)
            ahead = b.apply("add", self.start, b.apply("mul", following, _SIDE), name="ahead")
            keepers = [fetch(ahead) for fetch in fetchers]
            if self.on_tensor_cores:
                self.multiply_in_warps(stage)
            else:
                self.multiply_in_threads(stage)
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
                    value = b.apply("tf32", finished()) if self.on_tensor_cores else finished()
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

    def multiply_in_threads(self, stage: Value) -> None:
        b, (rows, columns) = self.b, self.tiles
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

    def warp_place(self) -> tuple[Value, Value, Value, Value]:
        """Warps are 2 by 4, each with 64 by 32 results. Gives a warp's row and column, and a lane's `g` and `t`."""
        b, warp, lane = self.b, self.b.apply("div", self.thread, WARP), self.b.apply("rem", self.thread, WARP)
        return b.apply("div", warp, 4), b.apply("rem", warp, 4), b.apply("div", lane, 4), b.apply("rem", lane, 4)

    def multiply_in_warps(self, stage: Value) -> None:
        """Any order of lines, or of the summed axis, is as good. In this one a lane reads four lines at once."""
        b, (rows, columns), (warp_row, warp_column, g, t) = self.b, self.tiles, self.warp_place()
        own_row = b.apply("add", b.apply("mul", warp_row, 64), b.apply("mul", g, 4))
        own_column = b.apply("add", b.apply("mul", warp_column, 32), b.apply("mul", g, 4))
        with b.repeat(const(U32, _SIDE // 8), "half", UNROLL) as half:
            k = b.apply("add", b.apply("mul", half, 8), b.apply("mul", t, 2))
            left, right = (
                [self.read(tile, self.row_of(tile, stage, b.apply("add", k, step)), places) for step in range(2)]
                for tile, places in (
                    (rows, [b.apply("add", own_row, at // 4 * 32 + at % 4) for at in range(8)]),
                    (columns, [b.apply("add", own_column, at) for at in range(4)]),
                )
            )
            for i in range(0, 8, 2):
                for j in range(4):
                    places = [const(U32, 8 * (i + at // 2) + 4 * (at % 2) + j) for at in range(4)]
                    a = [left[step][i + lower] for lower in range(2) for step in range(2)]
                    c = [b.load(self.sums, F32, place) for place in places]
                    results = b.add(MatrixProduct(a, [right[0][j], right[1][j]], c, tensor_cores=True)).results
                    for place, result in zip(places, results, strict=True):
                        b.store(self.sums, result, place)

    def own_lines(self, i: Value, j: Value) -> list[Value]:
        """The row and column in the tile of the thread's result `i, j`."""
        b = self.b
        if not self.on_tensor_cores:
            return [b.apply("add", own, b.apply("mul", at, _SIDE)) for own, at in ((self.high, i), (self.low, j))]
        warp_row, warp_column, g, t = self.warp_place()

        def weighed(*terms: tuple[Value, int]) -> Value:
            first, *others = (b.apply("mul", value, weight) for value, weight in terms)
            for other in others:
                first = b.apply("add", first, other)
            return first

        across = (b.apply("div", warp_column, 2), 64), (b.apply("rem", warp_column, 2), 8), (t, 2)
        return [
            weighed((warp_row, 64), (g, 1), (b.apply("div", i, 4), 8), (b.apply("rem", i, 4), _SIDE)),
            weighed(*across, (b.apply("div", j, 4), 1), (b.apply("rem", j, 4), _SIDE)),
        ]

    def finish(self) -> None:
        b = self.b
        total = b.cell("total", const(self.type, 0))
        with b.repeat(const(U32, self.tiles[0].each * self.tiles[1].each), "at", UNROLL) as at:
            b.store(total, b.apply("add", b.load(total, self.type), b.load(self.sums, self.type, at)))
        is_finite = b.apply("isfinite", b.load(total, self.type), type=BOOL)
        with b.inside() as usual:
            self.each_result(UNROLL, lambda at, lines: b.load(self.sums, self.type, at))
        with b.inside() as careful:
            self.each_result(1, lambda at, lines: self.term_by_term(lines))
        b.add(If(is_finite, usual, careful))

    def each_result(self, unroll: int, result: Callable[[Value, list[dict[Formula, Value]]], Value]) -> None:
        b, (rows, columns) = self.b, self.tiles
        with b.repeat(const(U32, rows.each), "i", unroll) as i, b.repeat(const(U32, columns.each), "j", unroll) as j:
            names, exist, lines = ("row", "column"), [], []
            for tile, first, own, name in zip(self.tiles, self.firsts, self.own_lines(i, j), names, strict=True):
                line = b.apply("add", first, own, name=name)
                exist.append(b.apply("lt", line, tile.count))
                lines.append(self.digits(tile.factor.lines, line))
            with b.when(b.all(exist)):
                value = result(b.apply("add", b.apply("mul", i, columns.each), j), lines)
                self.product.finish(self.builder(*lines), value)

    def term_by_term(self, lines: Sequence[Mapping[Formula, Value]]) -> Value:
        b = self.b
        total = b.cell("sum", const(self.type, 0))
        with b.stride(self.start, self.stop, UNIT, "k") as k:
            summed = self.digits(self.product.summed, k)
            left, right = (self.builder(summed, *lines).fetch(tile.factor.formula)() for tile in self.tiles)
            with b.when(b.all([b.apply("ne", left, 0), b.apply("ne", right, 0)])):
                b.store(total, b.apply("add", b.load(total, self.type), b.apply("mul", left, right)))
        return b.load(total, self.type)
