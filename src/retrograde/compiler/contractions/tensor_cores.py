"""Makes a product on tensor cores. A launch first packs each operand into scratch, as the fragments that a warp takes.

So the product's loop has no masks, no shared memory and no barriers. Each warp makes 64 by 64 results, and loads its
fragments two steps ahead of their use. The warps of a block find each other's in the cache.

    packed[batch][64 lines][step][16 lines][lane] = 16 bytes, of lines g and g + 8 for lane 4 g + t
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from retrograde.compiler.context import Context
from retrograde.compiler.contractions.formulas import Formula
from retrograde.compiler.contractions.tiling import Length, TiledProduct, TileGenerator, size_of, taken_apart
from retrograde.compiler.passes.bits import join, split
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import Buffer, Space, Value, const
from retrograde.ir.launch import UNIT, Launch, parallel
from retrograde.ir.ops import ALL_LANES, WARP, Atomic, Clear, Load, MatrixProduct, WarpReduce, Wide
from retrograde.ir.types import F32, I64, U32, Scalar

_FIRST_ARCHITECTURE = 800
_LINES = 64  # of a warp, along each side
_FRAGMENTS, _WORDS = 4, 4  # of a warp's lines in one step, and of a lane in each fragment
_STAGES = 3  # steps in a round of the loop
_ROUND = _STAGES * _FRAGMENTS * WARP  # pieces of 16 bytes
_MOST_ELEMENTS = 1 << 29  # of a packed operand, before it is padded
_MEASURING_THREADS = 256
_LARGEST_EXPONENT = 14  # that a scaled half has


class Scaled(NamedTuple):
    """An operand of floats that is multiplied by a power of two, so that halves can hold it."""

    formula: Formula
    largest: Buffer  # the bits of its largest finite magnitude


def suits_tensor_cores(product: TiledProduct, context: Context) -> bool:
    host, sides = context.host, (product.rows.lines, product.columns.lines)
    if context.target.architecture < _FIRST_ARCHITECTURE:
        return False
    if any(context.is_few(size_of(group, context), _LINES) for group in (*sides, product.summed)):
        return False
    sizes = [size_of((*lines, *product.summed, *product.batches), context) for lines in sides]
    return context.oracle.holds(host.apply("le", host.apply("max", *sizes), _MOST_ELEMENTS))


def measure_largest(name: str, array: Buffer, count: Value, like: Launch, context: Context) -> tuple[Launch, Buffer]:
    """The launch that finds what `Scaled` needs, for an array of floats."""
    host, size = context.host, const(I64, U32.size)
    largest = context.allocate(Buffer("largest", Space.GLOBAL, U32), size)
    host.add(Clear(largest, size))
    most_blocks = max(context.target.threads // _MEASURING_THREADS, 1)
    blocks = host.apply("min", host.apply("trips", 0, count, _MEASURING_THREADS), most_blocks)
    launch = like.with_blocks(parallel(name, [blocks, UNIT, UNIT], [const(U32, _MEASURING_THREADS), UNIT, UNIT]))
    b, thread = Builder(launch.body, like.function.span), launch.thread_index[0]
    first = b.apply("add", b.apply("mul", launch.block_index[0], _MEASURING_THREADS), thread)
    so_far, step = b.cell("largest", const(U32, 0)), b.apply("mul", blocks, _MEASURING_THREADS)
    with b.repeat(b.apply("trips", first, count, step), "step", unroll=8) as at:
        value = b.load(array, F32, b.apply("add", first, b.apply("mul", at, step)))
        bits = b.apply("and", join(b, [value], U32), 0x7FFFFFFF)
        finite = b.apply("select", b.apply("lt", bits, 0x7F800000), bits, 0)
        b.store(so_far, b.apply("max", b.load(so_far, U32), finite))
    of_warp = b.add(WarpReduce("max", ALL_LANES, b.load(so_far, U32))).result
    with b.when(b.apply("eq", b.apply("rem", thread, WARP), 0)):
        b.add(Atomic("atomicMax", largest, ZERO, [of_warp]))
    return launch, largest


def generate_on_tensor_cores(
    product: TiledProduct, like: Launch, element: Scalar, scaled: Scaled | None, length: Length, context: Context
) -> list[Launch]:
    """`element` is a 16-bit float, or a float for TF32."""
    generator = _Packed(product, element, scaled, length, context)
    return [generator.pack(0, like), generator.pack(1, like), generator.launch(like, generator.warps * WARP)]


class _Packed(TileGenerator):
    each = 2 * _FRAGMENTS, 4 * _FRAGMENTS

    def __init__(
        self, product: TiledProduct, element: Scalar, scaled: Scaled | None, length: Length, context: Context
    ) -> None:
        super().__init__(product, length, context)
        self.element, self.scaled, host = element, scaled, context.host
        self.across = 2 if context.is_few(self.counts[1], 2 * _LINES) else 4
        self.warps, self.sides = 2 * self.across, (2 * _LINES, self.across * _LINES)
        self.resident = 8 // self.warps  # which leaves a thread 255 registers
        self.run = 8 // element.size  # a lane's elements of one line in a step
        self.step = _STAGES * 4 * self.run
        self.rounds = host.apply("trips", 0, self.depth, self.step, name="rounds")
        self.groups = [host.apply("mul", self.tiles(side), self.sides[side] // _LINES) for side in (0, 1)]
        self.packed = [Buffer(f"{name}_packed", Space.GLOBAL, U32, restrict=True) for name in ("row", "column")]

    def power_of_two(self, inverse: bool) -> Value:
        """That which scales the operand."""
        assert self.scaled
        b = self.b
        exponent = b.apply("max", b.apply("shr", b.load(self.scaled.largest, U32), 23), _LARGEST_EXPONENT + 1)
        down = b.apply("sub", exponent, _LARGEST_EXPONENT)
        return b.apply("bitcast", b.apply("shl", down if inverse else b.apply("sub", 254, down), 23), type=F32)

    def pack(self, side: int, like: Launch) -> Launch:
        """A block for each round of 64 lines. The product's last loads go unused, and reach one round further."""
        host, factor, packed = self.context.host, self.factors[side], self.packed[side]
        blocks = host.apply("mul", host.apply("mul", self.rounds, self.groups[side]), self.batches)
        self.context.allocate(packed, host.apply("mul", host.apply("add", host.cast(blocks, I64), 1), 16 * _ROUND))
        name = f"{self.product.name}_{packed.name}"
        launch = like.with_blocks(parallel(name, [blocks, UNIT, UNIT], [const(U32, _ROUND), UNIT, UNIT]))
        b = self.b = Builder(launch.body, like.function.span)
        thread, block = launch.thread_index[0], launch.block_index[0]
        t, g, fragment, stage = taken_apart(b, thread, [4, 8, _FRAGMENTS])
        round, group, batch = taken_apart(b, block, [self.rounds, self.groups[side]])
        self.batch = self.digits(self.product.batches, batch)
        first_line = self.weighed((group, _LINES), (fragment, 16), (g, 1))
        first_k = self.weighed((round, self.step), (stage, 4 * self.run), (t, self.run))

        def element(line: Value, k: Value) -> Value:
            exists = b.all([b.apply("lt", line, self.counts[side]), b.apply("lt", k, self.depth)])
            builder = self.builder(self.digits(self.product.summed, k), self.digits(factor.lines, line))
            value = builder.fetch(factor.formula, exists)()
            if self.scaled and self.scaled.formula is factor.formula:
                value = b.apply("mul", value, self.power_of_two(inverse=False))
            return b.apply("tf32", value) if self.element is F32 else b.cast(value, self.element)

        words, half = [], self.run // 2
        for lower, later in _word_order(side):
            line = b.apply("add", first_line, 8 * lower)
            words.append(join(b, [element(line, b.apply("add", first_k, later * half + k)) for k in range(half)], U32))
        start = self.weighed((block, _ROUND * _WORDS), (thread, _WORDS))
        for at, word in enumerate(words):
            b.store(packed, word, b.apply("add", start, at)).wide = Wide(16, 4 * at)
        return launch

    def weighed(self, *terms: tuple[Value, Value | int]) -> Value:
        return functools.reduce(functools.partial(self.b.apply, "add"), (self.b.apply("mul", *term) for term in terms))

    def multiply(self) -> None:
        b, each_step = self.b, _FRAGMENTS * _WORDS
        self.t, self.g, *self.warp = taken_apart(b, self.thread, [4, 8, 2])
        held = [b.local(name, U32, _STAGES * each_step) for name in ("left", "right")]
        self.unscaling, starts = self.power_of_two(inverse=True) if self.scaled else None, []
        for side, warp in enumerate(self.warp):
            group = self.weighed((self.batch_number, self.groups[side]), (b.apply("div", self.firsts[side], _LINES), 1))
            round = self.weighed((b.apply("add", group, warp), self.rounds), (b.apply("div", self.start, self.step), 1))
            starts.append(self.weighed((round, _ROUND * _WORDS), (b.apply("rem", self.thread, WARP), _WORDS)))

        def fetch(round: Value, step: int) -> None:
            for side, fragment, word in itertools.product((0, 1), range(_FRAGMENTS), range(_WORDS)):
                first = b.cast(self.weighed((starts[side], 1), (round, _ROUND * _WORDS)), I64)
                index = b.apply("add", first, (step * _FRAGMENTS + fragment) * WARP * _WORDS + word)
                load = b.add(Load(self.packed[side], index, U32))
                load.wide = Wide(16, 4 * word)
                b.store(held[side], load.result, const(U32, step % _STAGES * each_step + fragment * _WORDS + word))

        def line(side: int, stage: int, fragment: int, lower: int) -> list[Value]:
            first = stage * each_step + fragment * _WORDS
            places = [first + _word_order(side).index((lower, later)) for later in (0, 1)]
            return [v for at in places for v in split(b, b.load(held[side], U32, const(U32, at)), self.element)]

        for step in range(_STAGES - 1):
            fetch(const(U32, 0), step)
        with b.repeat(b.apply("trips", self.start, self.stop, self.step), "round", unroll=1) as round:
            for stage in range(_STAGES):
                fetch(round, stage + _STAGES - 1)
                for i, j in itertools.product(range(_FRAGMENTS), range(2 * _FRAGMENTS)):
                    left, right = line(0, stage, i, 0) + line(0, stage, i, 1), line(1, stage, *divmod(j, 2))
                    places = [const(U32, (2 * i + at // 2) * self.each[1] + 2 * j + at % 2) for at in range(4)]
                    sums = [b.load(self.sums, F32, place) for place in places]
                    results = b.add(MatrixProduct(left, right, sums, tensor_cores=True)).results
                    for place, result in zip(places, results, strict=True):
                        b.store(self.sums, result, place)

    def result(self, at: Value) -> Value:
        value = super().result(at)
        return self.b.apply("mul", value, self.unscaling) if self.unscaling else value

    def own_lines(self, i: Value, j: Value) -> list[Value]:
        odd, eighth = taken_apart(self.b, j, [2])
        return [
            self.weighed((self.warp[0], _LINES), (self.g, 1), (i, 8)),
            self.weighed((self.warp[1], _LINES), (self.t, 2), (eighth, 8), (odd, 1)),
        ]


def _word_order(side: int) -> list[tuple[int, int]]:
    """Whether each word is of the lower line, and the later of its two: as the instruction takes its registers."""
    return [(0, 0), (0, 1), (1, 0), (1, 1)] if side else [(0, 0), (1, 0), (0, 1), (1, 1)]
