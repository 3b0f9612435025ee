"""Gives a kernel that takes one flat index apart a launch with an axis for each part, so that its addresses are affine.

A grid-stride loop becomes more threads. In a block whose threads cooperate, each keeps its rank, and so its warp.

    i = blockIdx.x * 256 + threadIdx.x;     ->     x = blockIdx.x * 32 + threadIdx.x;
    x = i % nx;  y = i / nx;                       y = blockIdx.y * 8 + threadIdx.y;  i = y * nx + x;
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial
from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import accesses_by_buffer, reachable
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.access_maps import divided
from retrograde.compiler.mapping.axes import Axis, Remapping
from retrograde.compiler.mapping.coarsening_heuristics import LEAST_FILLS, is_independent
from retrograde.compiler.passes.algebra import literal
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Space, Value, const, substitute
from retrograde.ir.launch import AXES, UNIT, Launch
from retrograde.ir.ops import Apply, Atomic, Custom, Load, Loop, Store, applied
from retrograde.ir.types import BOOL, I32, I64, U32
from retrograde.plan.schedule import Factors

_MOST_CELLS = 1 << 30
_MOST_DIVISORS = 6
_LEAST_LENGTHS = (16, 4)  # along x and y, to be worth an axis
_BLOCKS = {0: (256, 1, 1), 1: (32, 8, 1), 2: (32, 8, 1)}  # by the number of divisions


def split_block(launch: Launch, context: Context) -> bool:
    """Says whether it changed the launch."""
    threads = launch.block[0]
    if not isinstance(threads, Const) or launch.block[1:] != [UNIT, UNIT] or not launch.shared:
        return False
    domain, thread = Domain(launch, context.oracle), Polynomial.of(launch.thread_index[0])
    parts: dict[Value, tuple[int, bool]] = {}  # each divisor of the thread's index, and whether it is the remainder
    for op in launch.body.find(Apply):
        found = op.result.type.is_integer and domain.division(op.result)
        if found and domain.polynomials.of(found[0]) == thread and not found[1].atoms and op.result.type.size >= 4:
            parts[op.result] = found[1].constant, found[2]
        elif op.function == "sub" and op.result.type.is_integer:
            difference = domain.polynomials.of(op.result)
            for quotient, (width, is_remainder) in list(parts.items()):
                if not is_remainder and difference == thread - Polynomial.of(quotient) * width:
                    parts[op.result] = width, True

    def heuristic() -> Factors | bool:
        """A row of threads that reads one shared element in each iteration can be gathered."""
        for op in launch.body.find(Load):
            sources = reachable(
                [op.index], lambda v: v.op.operands if isinstance(v.op, Apply) and v not in parts else ()
            )
            used, loops = {parts[value] for value in sources if value in parts}, domain.places.loops(op)
            by_row = len(used) == 1 and launch.thread_index[0] not in sources
            if op.buffer.space is Space.SHARED and by_row and loops and loops[-1].counter in sources:
                (width, is_remainder), count = used.pop(), literal(loops[-1].count) or 0
                row = threads.value // width if is_remainder else width
                if row // 4 < count <= row and not loops[-1].body.find(Store):
                    return {"width": width}
        return False

    def rewrite(width: int) -> bool:
        if not 1 < width < threads.value or threads.value % width:
            return False
        axes = Remapping(launch, context)
        rows, row = axes.split(axes.block[0], width)
        axes.bind(axes.grid, [row, rows])
        point, b = axes.remap(), Builder()
        known = {v: b.cast(point.of[row if rest else rows], v.type) for v, (by, rest) in parts.items() if by == width}
        substitute(launch.body, known)
        launch.body.ops[:0] = b.region.ops
        return True

    return context.attempt("split block", launch, heuristic, rewrite)


def delinearise(launch: Launch, context: Context) -> bool:
    """Says whether it changed the launch."""
    flat = all(extent is UNIT for extent in (*launch.grid[1:], *launch.block[1:]))
    if not flat or launch.body.find(Custom) or not is_independent(launch):
        return False
    flat_index = _FlatIndex(launch, context)
    return context.attempt("delinearise", launch, flat_index.propose, flat_index.rewrite)


class _Cells(NamedTuple):
    """The threads, or the iterations of `loop`, that do anything: those whose `rank` is below `limit`."""

    rank: Polynomial
    limit: Value
    loop: Loop | None
    tests: dict[Value, bool]  # that say so


class _FlatIndex:
    def __init__(self, launch: Launch, context: Context) -> None:
        self.launch, self.context, self.host = launch, context, context.host
        self.domain = Domain(launch, context.oracle)
        self.of, self.places, self.uniform = self.domain.polynomials.of, self.domain.places, self.domain.uniform
        self.block, self.thread = launch.block_index[0], launch.thread_index[0]
        self.coordinate = Polynomial.of(self.block) * self.of(launch.block[0]) + Polynomial.of(self.thread)
        self.threads = self.host.apply("mul", *(self.host.cast(e, I64) for e in (launch.grid[0], launch.block[0])))
        self.writes = [op for op in launch.body.walk() if op.writes]
        self.subscripts = [Value(I32, name) for name in AXES]
        arithmetic = [op for op in launch.body.find(Apply) if op.result.type.is_integer and op.result.type.size >= 4]
        self.arithmetic = [op for op in arithmetic if op.result not in self.uniform]

    @functools.cached_property
    def cells(self) -> _Cells:
        return self.strided() or self.guarded()

    def propose(self) -> Factors | bool:
        context = self.context
        if not self.rereads() or context.is_few(self.cells.limit, LEAST_FILLS * context.target.threads - 1):
            return False
        best = max(score for score, _ in self.shapes)
        for sizes in (sizes for score, sizes in self.shapes if score == best):
            long_enough = map(self.host.apply, ("le", "le"), _LEAST_LENGTHS, self.lengths(sizes)[:-1])
            if sizes and context.prefers(self.host.all(long_enough)) and self.tiled(sizes):
                return {"axes": AXES[: len(sizes) + 1]}
            if not sizes:
                break
        return {"axes": "x"} if self.cells.loop else False

    def strided(self) -> _Cells | None:
        """A grid-stride loop that does all the writing, and whose iterations leave each other's elements alone."""
        loop = next((op for op in self.launch.body.ops if isinstance(op, Loop)), None)
        if not loop or not loop.range or loop.exits_early or loop.carried() or not set(self.writes) <= set(loop.walk()):
            return None
        start, stop, step = loop.range
        stride = self.of(self.launch.grid[0]) * self.of(self.launch.block[0])
        if self.of(start) != self.coordinate or self.of(step) != stride or stop not in self.uniform:
            return None
        for ops in accesses_by_buffer(self.launch.body).values():
            only_sums = all(isinstance(op, Atomic) and op.adds for op in ops)
            alike = len({op.type for op in ops}) == 1 and all(self.places.loops(op)[:1] == [loop] for op in ops)
            if any(op.writes for op in ops) and not only_sums and not (alike and self.domain.holds("in step", ops)):
                return None
        return _Cells(self.coordinate + stride * Polynomial.of(loop.counter), self.on_host(stop), loop, {})

    def guarded(self) -> _Cells:
        """All the threads, or as many as a test lets through to the writes."""
        facts = [self.domain.facts(op) for op in self.writes]
        for test, truth in next(iter(facts), {}).items():
            operands = applied(test, "lt" if truth else "le")
            if operands and all(other.get(test) == truth for other in facts):
                index, limit = operands if truth else operands[::-1]
                if self.is_exactly(index, self.coordinate) and limit in self.uniform:
                    count = self.host.apply("min", self.on_host(limit), self.threads)
                    return _Cells(self.coordinate, count, None, {test: truth})
        return _Cells(self.coordinate, self.threads, None, {})

    def on_host(self, symbol: Value) -> Value:
        return self.host.cast(self.context.on_host(symbol), I64)

    def is_exactly(self, value: Value, index: Polynomial) -> bool:
        return value.type.is_integer and self.of(value) == index and self.never_wraps(value)

    def never_wraps(self, value: Value, is_small: Callable[[Polynomial], bool] = lambda claim: False) -> bool:
        claims = [claim for claim in self.domain.claims(value) if not is_small(claim.polynomial)]
        return self.domain.fits(
            claims, self.places.loops(value.op) if value.op in self.places.order and value.op else ()
        )

    def rereads(self) -> bool:
        """Whether a cell reads an array at several places, so that a gather may pay."""
        loads = [op for op in self.launch.body.find(Load) if op.type.is_float and op.index not in self.uniform]
        looped = any(loop is not self.cells.loop for op in loads for loop in self.places.loops(op))
        return looped or len({op.buffer for op in loads}) < len(loads)

    @functools.cached_property
    def shapes(self) -> list[tuple[int, list[Polynomial]]]:
        """The lengths along x, or along x and y, that the kernel's divisors suggest, after how much each explains."""
        found = [op.operands[1] for op in self.arithmetic if op.function in ("div", "rem")]
        divisors = [*dict.fromkeys(self.of(by) for by in found if by in self.uniform)][:_MOST_DIVISORS]
        divisors = [by for by in divisors if len(by.terms) == 1]
        shapes = [[], *([by] for by in divisors)]
        for first, other in itertools.product(divisors, repeat=2):
            shapes += [[first, by] for by in (other, divided(*next(iter(other)), first)) if by]
        return [(len(self.meanings(sizes)), sizes) for sizes in shapes]

    def parts(self, sizes: Sequence[Polynomial]) -> list[Polynomial]:
        """Each subscript times its stride."""
        strides = itertools.accumulate(sizes, Polynomial.__mul__, initial=Polynomial.of(1))
        return [stride * Polynomial.of(subscript) for stride, subscript in zip(strides, self.subscripts, strict=False)]

    def meanings(self, sizes: Sequence[Polynomial]) -> dict[Value, Polynomial]:
        """The index, and the quotients and remainders that take it apart, in terms of the subscripts."""
        parts, cells = self.parts(sizes), self.cells
        whole, subscripts = sum(parts, Polynomial()), [Polynomial.of(subscript) for subscript in self.subscripts]
        splits = {}  # the quotient and remainder, by dividend and divisor
        if len(sizes) == 1:
            splits = {(whole, sizes[0]): (subscripts[1], subscripts[0])}
        elif len(sizes) == 2:
            row, in_plane = subscripts[2] * sizes[1] + subscripts[1], parts[0] + parts[1]
            splits = {
                (whole, sizes[0]): (row, subscripts[0]),
                (whole, sizes[0] * sizes[1]): (subscripts[2], in_plane),
                (row, sizes[1]): (subscripts[2], subscripts[1]),
                (in_plane, sizes[0]): (subscripts[1], subscripts[0]),
            }
        found: dict[Value, Polynomial] = {}

        def meaning(polynomial: Polynomial) -> Polynomial:
            polynomial = polynomial.replaced(self.thread, Polynomial.of(self.thread) + whole - cells.rank)
            for atom in polynomial.atoms:
                polynomial = polynomial.replaced(atom, found[atom]) if atom in found else polynomial
            return polynomial

        def is_part(claim: Polynomial) -> bool:
            return meaning(claim).terms.items() <= whole.terms.items() or meaning(claim) in subscripts

        for op in self.arithmetic:
            if op.function in ("div", "rem") and self.never_wraps(op.operands[0], is_part):
                if split := splits.get((meaning(self.of(op.operands[0])), self.of(op.operands[1]))):
                    found[op.result] = split[op.function == "rem"]
            elif self.is_exactly(op.result, cells.rank):
                found[op.result] = whole
        return found

    def lengths(self, sizes: Sequence[Polynomial]) -> list[Value]:
        host, left = self.host, self.cells.limit
        lengths = [size.build(host, I64, self.context.on_host) for size in sizes]
        for length in lengths:
            left = host.apply("div", left, host.apply("max", length, 1))
        return [*lengths, left]

    def tiled(self, sizes: Sequence[Polynomial]) -> tuple[Remapping, list[Axis]] | None:
        """A thread for each cell, if the lengths leave none over."""
        host, lengths = self.host, self.lengths(sizes)
        small = [host.apply("le", count, _MOST_CELLS) for count in (self.threads, self.cells.limit)]
        if not self.context.oracle.holds(host.all([*small, *(host.apply("lt", 0, length) for length in lengths)])):
            return None
        axes = Remapping(self.launch, self.context)
        own = [axes.new(length) for length in lengths]
        axes.tile(own, _BLOCKS[len(sizes)])
        whole = host.apply("eq", functools.reduce(functools.partial(host.apply, "mul"), lengths), self.cells.limit)
        return (axes, own) if self.context.oracle.holds(whole) and axes.fits() else None

    def rewrite(self, axes: str) -> bool:
        for _, sizes in sorted(self.shapes, key=lambda shape: -shape[0]):
            if len(sizes) + 1 == len(axes) and (found := self.tiled(sizes)):
                self.relaunch(sizes, *found)
                return True
        return False

    def relaunch(self, sizes: Sequence[Polynomial], axes: Remapping, own: list[Axis]) -> None:
        launch, cells, b = self.launch, self.cells, Builder(span=self.launch.function.span)
        point = axes.locate(b)
        values = {
            subscript: b.apply("cast", point.of[axis], type=I32, name=subscript.name)
            for subscript, axis in zip(self.subscripts, own, strict=False)
        }

        def build(polynomial: Polynomial, like: Value) -> Value:
            value = polynomial.build(b, I32, lambda atom: values.get(atom) or self.context.on_host(atom))
            value = b.cast(value, like.type)
            if not isinstance(value, Const):
                value.name = value.name or like.name
            return value

        # As signed tests, these are like the kernel's own, which they may then imply.
        tests = zip(values.values(), (self.host.cast(axis.extent, I32) for axis in own), strict=True)
        with b.when(b.all(b.apply("lt", *test) for test in tests)):
            replaced = {value: build(meaning, value) for value, meaning in self.meanings(sizes).items()}
            replaced |= {test: const(BOOL, truth) for test, truth in cells.tests.items()}
            rank = build(sum(self.parts(sizes), Polynomial()), Value(U32))
            if cells.loop:
                stride, at = self.host.cast(self.threads, U32), launch.body.ops.index(cells.loop)
                replaced[cells.loop.counter] = b.cast(b.apply("div", rank, stride), cells.loop.counter.type)
                rank = b.apply("rem", rank, stride)
                launch.body.ops[at : at + 1] = cells.loop.body.ops
            replaced[self.block] = b.apply("div", rank, launch.block[0])
            replaced[self.thread] = b.apply("rem", rank, launch.block[0])
            substitute(launch.body, replaced)
            b.region.ops += launch.body.ops
        launch.body.ops = b.region.ops
        axes.install()
