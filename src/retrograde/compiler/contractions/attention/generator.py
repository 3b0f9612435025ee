"""The one kernel that makes the gradient of sums which are weighted by a function of scores. It stores no score.

A block keeps a tile of keys and values, and their adjoints in registers. For each tile of rows that its masks do not
hide, it computes the scores again, reverses the weights one by one, and makes three more products:

    scores = rows keys';  d_weights = d_sums values';  d_scores = the reverse of each weight;
    d_values += weights' d_sums;  d_keys += d_scores' rows;  d_rows += d_scores keys;

As in any generated product, zero times anything is zero. A tile with an infinity or a NaN takes care of that.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from retrograde.compiler.context import Context
from retrograde.compiler.contractions.attention.finding import MOST_DEPTH, Scores
from retrograde.compiler.contractions.axes import Group, unit_axis
from retrograde.compiler.contractions.building import FormulaBuilder
from retrograde.compiler.contractions.formulas import Formula, Formulas
from retrograde.compiler.contractions.operands import Operands
from retrograde.compiler.contractions.tiling import digits_of, size_of
from retrograde.compiler.memory.shared import RESERVED_SHARED
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, Buffer, Space, Value, const
from retrograde.ir.launch import UNIT, Launch, parallel
from retrograde.ir.ops import UNROLL, Alloc, Barrier, If, Load, Wide
from retrograde.ir.types import BOOL, U32, Scalar

TILES = (16, 32, 64)  # rows, and as many keys
_SIDE = 16  # threads along each side of a block
_PAD = 4  # after each line of a shared tile, so that a quarter of a warp meets each bank once
_RESIDENT = 2  # blocks on a processor


class Weighing(NamedTuple):
    """Sums over the keys of `weight * value`, which have these `adjoints`."""

    weight: Formula
    value: Formula
    columns: Group
    adjoints: Formula


def _width(group: Group, context: Context) -> int:
    sizes = (size for size in (16, 32, 64, 96) if context.oracle.at_most(size_of(group, context), size))
    return next(sizes, MOST_DEPTH) if group else 0


def _shared_bytes(scores: Scores, columns: Group, tile: int, context: Context) -> int:
    widths = _width(scores.depth, context), _width(columns, context), tile
    return 2 * tile * sum(width + _PAD for width in widths) * scores.of_row.type.size


def fitting_tile(scores: Scores, columns: Group, most: int, context: Context) -> int:
    """0 if not even the smallest fits in a block's shared memory."""
    room = context.target.shared_per_block - RESERVED_SHARED
    return max(
        size * (_shared_bytes(scores, columns, size, context) <= room) for size in TILES if size <= max(most, 16)
    )


def generate_attention(
    scores: Scores, score: Formula, weighings: Sequence[Weighing], tile: int, formulas: Formulas, operands: Operands
) -> Launch:
    """Only the first of `weighings` may have columns."""
    return _AttentionGenerator(scores, score, weighings, tile, formulas, operands).launch()


class _PaddedTile(NamedTuple):
    """`lines` of `width` elements in shared memory."""

    buffer: Buffer
    type: Scalar
    lines: int
    width: int

    @staticmethod
    def new(name: str, type: Scalar, lines: int, width: int) -> _PaddedTile:
        size = lines * (width + _PAD) * type.size
        return _PaddedTile(Buffer(f"{name}_tile", Space.SHARED, type, size, alignment=16), type, lines, width)

    def offset(self, b: Builder, line: Value, place: Value) -> Value:
        return b.apply("add", b.apply("mul", line, self.width + _PAD), place)


class _Share(NamedTuple):
    """A thread's part of a tile in a product: every 16th line, to sum along, or else runs of places, to sum across."""

    tile: _PaddedTile
    own: Value
    along: bool

    @property
    def size(self) -> int:
        return (self.tile.lines if self.along else self.tile.width) // _SIDE

    @property
    def run(self) -> int:
        """So many of its places lie together."""
        return 1 if self.along else max(n for n in (1, 2, 4) if self.size % n == 0 and n * self.tile.type.size <= 16)

    def position(self, b: Builder, at: Value) -> Value:
        first = b.apply("add", b.apply("mul", b.apply("div", at, self.run), _SIDE), self.own)
        return b.apply("add", b.apply("mul", first, self.run), b.apply("rem", at, self.run))

    def read(self, b: Builder, start: Value, steps: int) -> Buffer:
        """Its elements for so many steps of the sum, by step."""
        tile, size = self.tile, self.tile.type.size
        held = b.local(tile.buffer.name.removesuffix("_tile"), tile.type, steps * self.size)
        for step in range(steps):
            for at in range(self.size):
                own, summed = self.position(b, const(U32, at)), b.apply("add", start, step)
                index = tile.offset(b, own, summed) if self.along else tile.offset(b, summed, own)
                load = b.add(Load(tile.buffer, index, tile.type))
                load.wide = (
                    Wide(steps * size, step * size) if self.along else Wide(self.run * size, at % self.run * size)
                )
                b.store(held, load.result, const(U32, step * self.size + at))
        return held


class _AttentionGenerator:
    def __init__(
        self,
        scores: Scores,
        score: Formula,
        weighings: Sequence[Weighing],
        tile: int,
        formulas: Formulas,
        operands: Operands,
    ) -> None:
        self.scores, self.score, self.weighings, self.tile = scores, score, weighings, tile
        self.formulas, self.operands, self.context, self.type = formulas, operands, operands.context, score.type
        self.first, self.b = weighings[0], Builder()
        depth, columns = (_width(group, self.context) for group in (scores.depth, self.first.columns))
        widths = {"rows": depth, "keys": depth, "d_scores": tile}
        widths |= {"d_sums": columns, "values": columns, "weights": tile} if columns else {}
        self.tiles = {name: _PaddedTile.new(name, self.type, tile, width) for name, width in widths.items()}

    def count(self, group: Group, name: str = "") -> Value:
        return self.context.host.apply("cast", size_of(group, self.context), type=U32, name=name)

    def launch(self) -> Launch:
        context, host, scores, like = self.context, self.context.host, self.scores, self.operands.launch
        row_tiles = host.apply("trips", 0, self.count(scores.rows, "rows"), self.tile, name="row_tiles")
        key_tiles = host.apply("trips", 0, self.count(scores.keys, "keys"), self.tile, name="key_tiles")
        batches = self.count(scores.batches, "batches")
        blocks = host.apply("mul", key_tiles, batches)
        room = host.apply("div", 2 * _RESIDENT * context.target.processors, blocks)
        shares = host.apply("max", host.apply("min", room, row_tiles), 1, name="shares")
        shared = [Alloc(each.buffer) for each in self.tiles.values()]
        block = [const(U32, _SIDE * _SIDE), UNIT, UNIT]
        launch = like.with_blocks(parallel(self.operands.name("attention"), [blocks, shares, UNIT], block, shared))
        if _RESIDENT * _shared_bytes(scores, self.first.columns, self.tile, context) <= context.target.shared_per_block:
            launch.keep_resident(_RESIDENT * _SIDE * _SIDE)

        b = self.b = Builder(launch.body, like.function.span)
        thread, (index, share, _) = launch.thread_index[0], launch.block_index
        self.low, self.high = b.apply("rem", thread, _SIDE, name="x"), b.apply("div", thread, _SIDE, name="y")
        # Under a causal mask the first keys have the most work, so they start first.
        self.batch = digits_of(b, scores.batches, b.apply("rem", index, batches), context)
        self.first_key = b.apply("mul", b.apply("div", index, batches), self.tile, name="first_key")
        self.for_keys(share, shares, row_tiles)
        return launch

    def for_keys(self, share: Value, shares: Value, row_tiles: Value) -> None:
        b, scores, tiles, columns = self.b, self.scores, self.tiles, self.first.columns
        is_odd = self.fill(tiles["keys"], scores.of_key, scores.keys, self.first_key, scores.depth)
        d_keys = self.across("d_scores", "rows"), self.zeros("d_keys", self.across("d_scores", "rows"))
        if columns:
            is_odd = b.apply(
                "or", is_odd, self.fill(tiles["values"], self.first.value, scores.keys, self.first_key, columns)
            )
            d_values = self.across("weights", "d_sums"), self.zeros("d_values", self.across("weights", "d_sums"))
        with b.stride(share, row_tiles, shares, "row_tile") as row_tile:
            first_row = b.apply("mul", row_tile, self.tile, name="first_row")
            with b.when(self.anyone(self.is_visible(first_row))):
                careful = self.reverse_weights(first_row, is_odd)
                if columns:
                    self.multiply(*d_values, careful)
                self.multiply(*d_keys, careful)
                sides = _Share(tiles["d_scores"], self.high, along=True), _Share(tiles["keys"], self.low, along=False)
                d_rows = self.multiply(sides, self.zeros("d_rows", sides), careful)
                self.scatter(sides, d_rows, scores.of_row, scores.rows, first_row, scores.depth)
        self.scatter(*d_keys, scores.of_key, scores.keys, self.first_key, scores.depth)
        if columns:
            self.scatter(*d_values, self.first.value, scores.keys, self.first_key, columns)

    def across(self, left: str, right: str) -> tuple[_Share, _Share]:
        return _Share(self.tiles[left], self.high, along=False), _Share(self.tiles[right], self.low, along=False)

    def along(self, left: str, right: str) -> tuple[_Share, _Share]:
        return _Share(self.tiles[left], self.high, along=True), _Share(self.tiles[right], self.low, along=True)

    def anyone(self, condition: Value) -> Value:
        """It is also a barrier."""
        return self.b.apply("ne", self.b.add(Barrier("or", condition)).result, 0)

    def note(self, cell: Buffer, condition: Value) -> None:
        self.b.store(cell, self.b.apply("or", self.b.load(cell, BOOL), condition))

    def is_odd(self, value: Value) -> Value:
        return self.b.apply("not", self.b.apply("isfinite", value, type=BOOL))

    def at(self, *places: tuple[Group, Value], given: Mapping[Formula, Value] = {}) -> tuple[FormulaBuilder, Value]:
        """A builder for this point of each group, and whether there is such a point."""
        b, known = self.b, self.batch | dict(given)
        for group, place in places:
            known |= digits_of(b, group, place, self.context)
        exists = b.all(b.apply("lt", place, self.count(group)) for group, place in places)
        return FormulaBuilder(b, known, outside=self.context.on_host, length=self.operands.length), exists

    @contextmanager
    def each(self, sides: Sequence[_Share]) -> Iterator[tuple[Value, Value, Value]]:
        """For each of a thread's results: its index among them, and its positions on the two sides."""
        b, (left, right) = self.b, sides
        with b.repeat(const(U32, left.size), "i", UNROLL) as i, b.repeat(const(U32, right.size), "j", UNROLL) as j:
            yield b.apply("add", b.apply("mul", i, right.size), j), left.position(b, i), right.position(b, j)

    def zeros(self, name: str, sides: Sequence[_Share]) -> Buffer:
        sums = self.b.local(name, self.type, sides[0].size * sides[1].size)
        with self.each(sides) as (at, _, _):
            self.b.store(sums, const(self.type, 0), at)
        return sums

    def fill(self, tile: _PaddedTile, formula: Formula, lines: Group, first: Value, places: Group) -> Value:
        """Says whether the thread met an infinity or a NaN. Neighbouring threads read neighbouring elements."""
        b, total = self.b, self.b.cell("total", const(self.type, 0))
        is_across = any(axis.variable is unit_axis(formula) for axis in lines)
        by_line, by_place = (self.low, self.high) if is_across else (self.high, self.low)
        transposed = tile._replace(lines=tile.width)
        with self.each([_Share(tile, by_line, along=True), _Share(transposed, by_place, along=True)]) as (
            _,
            line,
            place,
        ):
            builder, exists = self.at((lines, b.apply("add", first, line)), (places, place))
            value = builder.fetch(formula, exists)()
            b.store(tile.buffer, value, tile.offset(b, line, place))
            b.store(total, b.apply("add", b.load(total, self.type), value))
        return self.is_odd(b.load(total, self.type))

    def multiply(self, sides: Sequence[_Share], sums: Buffer, careful: Value) -> Buffer:
        b, (left, right), steps = self.b, sides, 16 // self.type.size
        length = left.tile.width if left.along else left.tile.lines

        def add_products(steps: int, masks_zeros: bool) -> None:
            with b.repeat(const(U32, length // steps), "step", 1 if masks_zeros else 2) as step:
                held = [side.read(b, b.apply("mul", step, steps), steps) for side in sides]
                with b.repeat(const(U32, steps), "k", UNROLL) as k, self.each(sides) as (at, _, _):
                    owns = b.apply("div", at, right.size), b.apply("rem", at, right.size)
                    factors = [
                        b.load(array, self.type, b.apply("add", b.apply("mul", k, side.size), own))
                        for array, side, own in zip(held, sides, owns, strict=True)
                    ]
                    term = b.apply("mul", *factors)
                    if masks_zeros:
                        term = b.apply("select", b.all(b.apply("ne", each, 0) for each in factors), term, 0)
                    b.store(sums, b.apply("add", b.load(sums, self.type, at), term), at)

        with b.inside() as slow:
            add_products(1, masks_zeros=True)
        with b.inside() as usual:
            add_products(steps, masks_zeros=False)
        b.add(If(careful, slow, usual))
        return sums

    def is_visible(self, first_row: Value) -> Value:
        """Whether any of the thread's weights is more than a zero with no slope."""
        b, formulas, visible = self.b, self.formulas, self.b.cell("visible", FALSE)
        zero = formulas.literal(0.0, self.type)
        with self.each(self.along("rows", "keys")) as (_, row, key):
            builder, exists = self.pair(first_row, row, key, const(self.type, 0))
            for each in self.weighings:
                is_zero = formulas.apply("eq", BOOL, each.weight, zero)
                hidden = builder.of(formulas.apply("and", BOOL, self.is_constant(each.weight), is_zero))
                self.note(visible, b.all([exists, b.apply("not", hidden)]))
        return b.load(visible, BOOL)

    def is_constant(self, formula: Formula) -> Formula:
        """Where masks keep the score, and all that has an adjoint, out of it."""
        formulas = self.formulas
        if self.score not in formula.leaves and not self.operands.active_in(formula):
            return formulas.true
        if formula.function == "select" and self.score not in formula.operands[0].leaves:
            return formulas.apply("select", BOOL, formula.operands[0], *map(self.is_constant, formula.operands[1:]))
        if formula.subject:
            return formulas.false
        return functools.reduce(functools.partial(formulas.apply, "and", BOOL), map(self.is_constant, formula.operands))

    def pair(self, first_row: Value, row: Value, key: Value, score: Value) -> tuple[FormulaBuilder, Value]:
        row, key = self.b.apply("add", first_row, row, name="row"), self.b.apply("add", self.first_key, key, name="key")
        return self.at((self.scores.rows, row), (self.scores.keys, key), given={self.score: score})

    def reverse_weights(self, first_row: Value, has_odd_keys: Value) -> Value:
        """Fills the tiles that change with the rows. Says whether any of the block's has an infinity or a NaN."""
        b, scores, tiles, first, sides = self.b, self.scores, self.tiles, self.first, self.along("rows", "keys")
        odd = b.cell("is_odd", has_odd_keys)
        self.note(odd, self.fill(tiles["rows"], scores.of_row, scores.rows, first_row, scores.depth))
        if first.columns:
            self.note(odd, self.fill(tiles["d_sums"], first.adjoints, scores.rows, first_row, first.columns))
        careful = self.anyone(b.load(odd, BOOL))
        found = self.multiply(sides, self.zeros("scores", sides), FALSE)
        if first.columns:
            d_weights = self.multiply(self.along("d_sums", "values"), self.zeros("d_weights", sides), careful)

        with self.each(sides) as (at, row, key):
            score, index = b.load(found, self.type, at), tiles["d_scores"].offset(b, row, key)
            builder, exists = self.pair(first_row, row, key, score)
            adjoints = [
                b.load(d_weights, self.type, at) if each.columns else builder.of(each.adjoints)
                for each in self.weighings
            ]
            with b.inside() as forward:
                weights = [b.apply("select", exists, builder.of(each.weight), 0) for each in self.weighings]
                seeded: dict[Value, Value] = {}
                for each, adjoint in zip(self.weighings, adjoints, strict=True):
                    weight = builder.of(each.weight)
                    seeded[weight] = b.apply("add", seeded[weight], adjoint) if weight in seeded else adjoint
                seeds = [
                    (b.apply("only_if", b.all([exists, b.apply("ne", adjoint, 0)]), weight), adjoint)
                    for weight, adjoint in seeded.items()
                ]
            (d_score,) = self.operands.reverse(b, forward, seeds, [score])
            b.store(tiles["d_scores"].buffer, d_score, index)
            self.note(odd, self.is_odd(b.apply("add", d_score, weights[0])))
            if first.columns:
                b.store(tiles["weights"].buffer, weights[0], index)
        return self.anyone(b.load(odd, BOOL))

    def scatter(
        self, sides: Sequence[_Share], sums: Buffer, formula: Formula, lines: Group, first: Value, places: Group
    ) -> None:
        b = self.b
        with self.each(sides) as (at, line, place):
            builder, exists = self.at((lines, b.apply("add", first, line)), (places, place))
            self.operands.scatter(formula, builder, b.apply("select", exists, b.load(sums, self.type, at), 0))
