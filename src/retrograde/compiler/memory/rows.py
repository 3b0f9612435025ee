"""Holds a short row in registers. A block that passes over its row several times then loads it once."""

from __future__ import annotations

from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import cooperates, is_cheap, reachable, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Buffer, Const, Region, Space, Value, const, regions_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WRITE_OUT, If, Load, Loop, applied

_LENGTHS = (1, 2, 4, 8, 16, 32)  # few, as each is a compilation
_RESIDENT_THREADS = 512  # so that one block can load its row while another waits at a barrier
_LARGEST_PASS = 60  # operations


class Rows:
    """Loops in which the threads of a block stride along a row, each for a few passes."""

    def __init__(self, launch: Launch, context: Context) -> None:
        self.launch, self.context = launch, context
        self.lengths: dict[Loop, int] = {}
        self.polynomials = Polynomials()
        bounds, written = Bounds(launch, context), written_in(launch.body.ops)
        for region in regions_in(launch.body):
            alike: dict[Value, list[Loop]] = defaultdict(list)
            for op in region.ops:
                if isinstance(op, Loop) and self.strides(op):
                    alike[op.count].append(op)
            for loops in (loops for loops in alike.values() if len(loops) > 1):
                limit = bounds.limit(loops[0])
                length = next((n for n in _LENGTHS if limit and context.oracle.at_most(limit, n)), 0)
                if length:
                    self.lengths |= dict.fromkeys(loops, length)
                    launch.keep_resident(_RESIDENT_THREADS)
                    self.load_once(region, loops, length, written)

    def strides(self, loop: Loop) -> bool:
        ops = list(loop.body.walk())
        small = len(ops) <= _LARGEST_PASS and not any(isinstance(op, Loop) for op in ops) and not cooperates(loop)
        return small and not loop.exits_early and loop.count not in self.context.oracle.uniform

    def load_once(self, region: Region, loops: list[Loop], length: int, written: set[Buffer]) -> None:
        same: dict[object, list[tuple[Loop, Load]]] = defaultdict(list)
        for loop in loops:
            for op in loop.body.ops:
                if isinstance(op, Load) and op.buffer.space is Space.GLOBAL and op.buffer not in written:
                    address = self.polynomials.of(op.index).replaced(loop.counter, Polynomial.of(loops[0].counter))
                    same[op.buffer, op.type, address].append((loop, op))
        for (first, load), *later in same.values():
            parts = reachable([load.index], lambda value: value.op.operands if value.op else ())
            addressing = [op for op in first.body.ops if not parts.isdisjoint(op.results)]
            if not later or not all(map(is_cheap, addressing)) or not parts.isdisjoint(first.body.params[1:]):
                continue
            top, b = Builder(), Builder(span=load.span)
            row = top.local(f"{load.buffer.name}_row", load.type, length)
            with b.repeat(first.count, first.counter.name) as counter:
                mapping = {first.counter: counter}
                b.region.ops += [op.clone(mapping) for op in (*addressing, load)]
                b.store(row, mapping[load.result], counter)
            self.lengths |= dict.fromkeys(b.region.find(Loop), length)
            position = region.ops.index(first)
            region.ops[position:position] = b.region.ops
            self.launch.body.ops[:0] = top.region.ops
            for loop, op in ((first, load), *later):
                op.operands, op.wide, op.hint = [row, loop.counter], None, ""
            self.context.note(
                row.name.removesuffix("_row"), load.span, "each thread holds its part of the row in registers"
            )

    def fix_lengths(self) -> None:
        """Gives each loop a literal count. This comes after the questions of ownership, which need the real one."""
        for loop, length in self.lengths.items():
            count, body = loop.count, loop.body
            loop.operands[0], loop.unroll = const(count.type, length), WRITE_OUT
            if not self.all_threads_take(count, length):
                b = Builder(span=loop.span)
                taken = Region(ops=body.ops, yields=body.yields[1:])
                results = b.add(If(b.apply("lt", loop.counter, count), taken, Region(yields=body.params[1:]))).results
                body.ops, body.yields = b.region.ops, [TRUE, *results]

    def all_threads_take(self, count: Value, length: int) -> bool:
        operands = applied((applied(count, "cast") or [count])[0], "trips")
        threads, oracle = self.launch.block[0], self.context.oracle
        if not operands or not isinstance(threads, Const) or not all(value in oracle.uniform for value in operands[1:]):
            return False
        if self.polynomials.of(operands[0]) != Polynomial.of(self.launch.thread_index[0]):
            return False
        b = Builder()
        return oracle.holds(b.apply("eq", b.apply("trips", int(threads.value) - 1, *operands[1:]), length))
