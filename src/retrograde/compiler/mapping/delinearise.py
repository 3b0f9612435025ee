"""Gives a stencil that numbers its cells with one index a launch with an axis for each coordinate.

`x = i % nx` and `y = i / nx` then are thread indices, and a grid-stride loop is more threads, so addresses are affine.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial
from retrograde.compiler.analysis.flow import accesses_by_buffer
from retrograde.compiler.analysis.ownership import Ownership
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.access_maps import MOST_BLOCKS, Addresses, divided
from retrograde.compiler.mapping.coarsen import is_large_and_independent
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Value, const, substitute
from retrograde.ir.launch import UNIT, Launch, triple
from retrograde.ir.ops import Apply, Atomic, Custom, Load, Loop, applied
from retrograde.ir.types import BOOL, I32, I64, U32

_MOST_CELLS = 1 << 30
_MOST_DIVISORS = 6
_LEAST_LENGTHS = (16, 4)  # along x and y, to be worth an axis
_BLOCKS = {0: (256, 1, 1), 1: (32, 8, 1), 2: (32, 8, 1)}  # by the number of divisions


class _Cells(NamedTuple):
    """The threads, or the passes of `loop`, that do anything: those whose `rank` is below `limit`."""

    rank: Polynomial
    limit: Value
    loop: Loop | None
    tests: dict[Value, bool]  # that say so


def relaunch(launch: Launch, context: Context) -> bool:
    """Says whether it did."""
    flat = all(extent is UNIT for extent in (*launch.grid[1:], *launch.block[1:]))
    if not flat or not context.uses("gather") or launch.body.find(Custom):
        return False
    relauncher = _Relauncher(launch, context)
    cells = relauncher.strided() or relauncher.guarded()
    if not cells or not relauncher.rereads(cells) or not is_large_and_independent(launch, context, cells.limit):
        return False
    if not context.oracle.at_most(relauncher.threads, _MOST_CELLS) or not relauncher.fits(cells, []):
        return False
    scored = [(len(relauncher.meanings(cells, sizes)), sizes) for sizes in [[], *relauncher.shapes()]]
    best = max(score for score, _ in scored)
    sizes = next((sizes for score, sizes in scored if score == best and relauncher.fits(cells, sizes)), [])
    if not sizes and not cells.loop:
        return False
    relauncher.rewrite(cells, sizes)
    return True


class _Relauncher:
    def __init__(self, launch: Launch, context: Context) -> None:
        self.launch, self.context, self.host = launch, context, context.host
        self.addresses = Addresses(launch, context)
        self.of, self.places = self.addresses.polynomials.of, self.addresses.places
        self.block, self.thread = launch.block_index[0], launch.thread_index[0]
        self.first = Polynomial.of(self.block) * self.of(launch.block[0])
        self.coordinate = self.first + Polynomial.of(self.thread)
        self.threads = self.host.apply("mul", *(self.host.cast(e, I64) for e in (launch.grid[0], launch.block[0])))
        self.writes = [op for op in launch.body.walk() if op.writes]
        self.digits = [Value(I32, name) for name in "xyz"]
        arithmetic = [op for op in launch.body.find(Apply) if op.result.type.is_integer and op.result.type.size >= 4]
        self.arithmetic = [op for op in arithmetic if op.result not in self.addresses.uniform]

    def strided(self) -> _Cells | None:
        """A grid-stride loop that does all the writing, and whose passes leave each other's elements alone."""
        loop = next((op for op in self.launch.body.ops if isinstance(op, Loop)), None)
        operands = loop and applied((applied(loop.count, "cast") or [loop.count])[0], "trips")
        if not loop or not operands or loop.exits_early or loop.carried() or not set(self.writes) <= set(loop.walk()):
            return None
        start, stop, step = operands
        stride = self.of(self.launch.grid[0]) * self.of(self.launch.block[0])
        if self.of(start) != self.coordinate or self.of(step) != stride or stop not in self.addresses.uniform:
            return None
        ownership = Ownership(self.launch, self.context.oracle)
        for ops in accesses_by_buffer(self.launch.body).values():
            only_sums = all(isinstance(op, Atomic) and op.adds for op in ops)
            alike = len({op.type for op in ops}) == 1 and all(self.places.loops(op)[:1] == [loop] for op in ops)
            if any(op.writes for op in ops) and not only_sums and not (alike and ownership.holds("in step", ops)):
                return None
        return _Cells(self.coordinate + stride * Polynomial.of(loop.counter), self.on_host(stop), loop, {})

    def guarded(self) -> _Cells | None:
        """All the threads, or as many as a test lets through to the writes."""
        facts = [self.addresses.facts(op) for op in self.writes]
        for test, truth in facts[0].items() if facts else ():
            operands = applied(test, "lt" if truth else "le")
            if operands and all(other.get(test) == truth for other in facts):
                index, limit = operands if truth else operands[::-1]
                if self.is_exactly(index, self.coordinate) and limit in self.addresses.uniform:
                    count = self.host.apply("min", self.on_host(limit), self.threads)
                    return _Cells(self.coordinate, count, None, {test: truth})
        return _Cells(self.coordinate, self.threads, None, {})

    def on_host(self, symbol: Value) -> Value:
        return self.host.cast(self.context.on_host(symbol), I64)

    def is_exactly(self, value: Value, index: Polynomial) -> bool:
        return value.type.is_integer and self.of(value) == index and self.never_wraps(value)

    def never_wraps(self, value: Value, is_part: Callable[[Polynomial], bool] = lambda claim: False) -> bool:
        """Given that it ends up small: whatever was widened on the way is a part of the launch's own numbering."""
        small = (self.first, self.coordinate, self.of(self.launch.grid[0]) * self.of(self.launch.block[0]))
        claims = [claim.polynomial for claim in self.addresses.polynomials.conditions(value)]
        return all(claim in small or claim == self.of(value) or is_part(claim) for claim in claims)

    def rereads(self, cells: _Cells) -> bool:
        """Whether a cell reads an array at several places, so that a gather may pay."""
        loads = [
            op for op in self.launch.body.find(Load) if op.type.is_float and op.index not in self.addresses.uniform
        ]
        looped = any(loop is not cells.loop for op in loads for loop in self.places.loops(op))
        return looped or len({op.buffer for op in loads}) < len(loads)

    def shapes(self) -> list[list[Polynomial]]:
        """The lengths along x, or along x and y, that the kernel's divisors suggest."""
        found = [op.operands[1] for op in self.arithmetic if op.function in ("div", "rem")]
        divisors = [*dict.fromkeys(self.of(by) for by in found if by in self.addresses.uniform)][:_MOST_DIVISORS]
        divisors = [by for by in divisors if len(by.terms) == 1]
        shapes = [[by] for by in divisors]
        for first, other in itertools.product(divisors, repeat=2):
            shapes += [[first, by] for by in (other, divided(*next(iter(other)), first)) if by]
        return shapes

    def parts(self, sizes: Sequence[Polynomial]) -> list[Polynomial]:
        """Each digit times its stride."""
        strides = itertools.accumulate(sizes, Polynomial.__mul__, initial=Polynomial.of(1))
        return [stride * Polynomial.of(digit) for stride, digit in zip(strides, self.digits, strict=False)]

    def meanings(self, cells: _Cells, sizes: Sequence[Polynomial]) -> dict[Value, Polynomial]:
        """The index, and the quotients and remainders that take it apart, in terms of the digits."""
        parts = self.parts(sizes)
        whole, digits = sum(parts, Polynomial()), [Polynomial.of(digit) for digit in self.digits]
        splits = {}  # the quotient and remainder, by dividend and divisor
        if len(sizes) == 1:
            splits = {(whole, sizes[0]): (digits[1], digits[0])}
        elif len(sizes) == 2:
            row, in_plane = digits[2] * sizes[1] + digits[1], parts[0] + parts[1]
            splits = {
                (whole, sizes[0]): (row, digits[0]),
                (whole, sizes[0] * sizes[1]): (digits[2], in_plane),
                (row, sizes[1]): (digits[2], digits[1]),
                (in_plane, sizes[0]): (digits[1], digits[0]),
            }
        found: dict[Value, Polynomial] = {}

        def meaning(polynomial: Polynomial) -> Polynomial:
            polynomial = polynomial.replaced(self.thread, Polynomial.of(self.thread) + whole - cells.rank)
            for atom in polynomial.atoms:
                polynomial = polynomial.replaced(atom, found[atom]) if atom in found else polynomial
            return polynomial

        def is_part(claim: Polynomial) -> bool:
            return meaning(claim).terms.items() <= whole.terms.items() or meaning(claim) in digits

        for op in self.arithmetic:
            if op.function in ("div", "rem") and self.never_wraps(op.operands[0], is_part):
                if split := splits.get((meaning(self.of(op.operands[0])), self.of(op.operands[1]))):
                    found[op.result] = split[op.function == "rem"]
            elif self.is_exactly(op.result, cells.rank):
                found[op.result] = whole
        return found

    def lengths(self, cells: _Cells, sizes: Sequence[Polynomial]) -> tuple[list[Value], Value]:
        """Along each axis, and the cells in one step along the last."""
        lengths = [self.addresses.on_host(size) for size in sizes]
        each: Value = const(I64, 1)
        for length in lengths:
            each = self.host.apply("mul", each, self.host.apply("max", self.host.apply("min", length, _MOST_CELLS), 1))
        return [*lengths, self.host.apply("div", cells.limit, each)], each

    def fits(self, cells: _Cells, sizes: Sequence[Polynomial]) -> bool:
        host, (lengths, each) = self.host, self.lengths(cells, sizes)
        needs = [host.apply("eq", host.apply("rem", cells.limit, each), 0), host.apply("le", cells.limit, _MOST_CELLS)]
        needs += [host.apply("le", least, length) for least, length in zip(_LEAST_LENGTHS, lengths[:-1], strict=False)]
        needs += [host.apply("le", length, _MOST_CELLS) for length in lengths]
        needs += [
            host.apply("le", n, MOST_BLOCKS * t) for n, t in zip(lengths[1:], _BLOCKS[len(sizes)][1:], strict=False)
        ]
        holds: Value = TRUE
        for need in needs:
            holds = host.apply("and", holds, need)
        return self.context.oracle.holds(holds)

    def rewrite(self, cells: _Cells, sizes: Sequence[Polynomial]) -> None:
        launch, host, b = self.launch, self.host, Builder(span=self.launch.function.span)
        blocks, threads, block = triple("block"), triple("thread"), _BLOCKS[len(sizes)]
        lengths = [host.cast(length, I32) for length in self.lengths(cells, sizes)[0]]
        inside: Value = TRUE
        digits: dict[Value, Value] = {}
        for digit, outer, inner, size, length in zip(self.digits, blocks, threads, block, lengths, strict=False):
            coordinate = b.apply("add", b.apply("mul", outer, size), inner if size > 1 else 0)
            digits[digit] = b.apply("cast", coordinate, type=I32, name=digit.name)
            inside = b.apply("and", inside, b.apply("lt", digits[digit], length))

        def build(polynomial: Polynomial, like: Value) -> Value:
            value = b.cast(
                polynomial.build(b, I32, lambda atom: digits.get(atom) or self.context.on_host(atom)), like.type
            )
            value.name = value.name or like.name
            return value

        with b.when(inside):
            replaced = {value: build(meaning, value) for value, meaning in self.meanings(cells, sizes).items()}
            replaced |= {test: const(BOOL, truth) for test, truth in cells.tests.items()}
            rank = build(sum(self.parts(sizes), Polynomial()), Value(U32))
            if cells.loop:
                stride = host.cast(self.threads, U32)
                replaced[cells.loop.counter] = b.cast(b.apply("div", rank, stride), cells.loop.counter.type)
                rank = b.apply("rem", rank, stride)
                launch.body.ops = [
                    new for op in launch.body.ops for new in (op.regions[0].ops if op is cells.loop else [op])
                ]
            replaced |= {
                self.block: b.apply("div", rank, launch.block[0]),
                self.thread: b.apply("rem", rank, launch.block[0]),
            }
            substitute(launch.body, replaced)
            b.region.ops += launch.body.ops
        launch.body.params, launch.body.ops, launch.blocks.body.params = threads, b.region.ops, blocks
        grid = [
            host.cast(host.apply("trips", 0, host.cast(n, I64), t), U32) for n, t in zip(lengths, block, strict=False)
        ]
        launch.blocks.operands, launch.threads.operands = [*grid, UNIT, UNIT][:3], [const(U32, size) for size in block]
        launch.drop_unit_axes()
        self.context.note("launch", None, f"its flat index becomes a launch along {', '.join('xyz'[: len(lengths)])}")
