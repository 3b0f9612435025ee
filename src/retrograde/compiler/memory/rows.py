"""Holds a short row in registers. A block that sweeps its row several times then loads it once.

for (j = t; j < n; j += 256) s += x[j];     ->     for (k < 4) row[k] = x[t + 256 * k];
for (j = t; j < n; j += 256) f(x[j], s);           for (k < 4) s += row[k];  for (k < 4) f(row[k], s);
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import cooperates, is_cheap, reachable, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.passes.ahead import issue_loads_early
from retrograde.compiler.passes.unroll import unroll_nests
from retrograde.compiler.prepare import tidy
from retrograde.compiler.reductions.reduction import atomic_reductions
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Buffer, Const, Op, Region, Space, Value, const, regions_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import UNROLL, If, Load, Loop
from retrograde.plan.schedule import Factors

_LENGTHS = (1, 2, 4, 8, 16, 32)  # few, as each is a compilation
_RESIDENT_THREADS = 512  # so that one block can load its row while another waits at a barrier
_MOST_COLUMNS = 48  # sums that a thread holds
_LARGEST_ITERATION = 60  # operations


def run_exactly(loop: Loop, length: int) -> None:
    """Gives a literal count to a loop that has no more iterations than that, and does not exit early."""
    b, body = Builder(span=loop.span), loop.body
    taken = Region(ops=body.ops, yields=body.yields[1:])
    results = b.add(If(b.apply("lt", loop.counter, loop.count), taken, Region(yields=body.params[1:]))).results
    body.ops, body.yields, loop.operands[0] = b.region.ops, [TRUE, *results], const(loop.count.type, length)


class Rows:
    """Loops in which the threads of a block stride along a row, each for a few iterations."""

    def __init__(self, launch: Launch, context: Context) -> None:
        self.launch, self.context = launch, context
        self.lengths: dict[Loop, int] = {}
        self.polynomials = Polynomials()
        self.bounds = Bounds(launch, context)
        for region in regions_in(launch.body):
            alike: dict[Value, list[Loop]] = defaultdict(list)
            for op in region.ops:
                if isinstance(op, Loop) and _strides(op, context):
                    alike[op.count].append(op)
            for loops in (loops for loops in alike.values() if len(loops) > 1):
                context.attempt(
                    "unroll row", loops[0], partial(self.propose, loops[0]), partial(self.hold, region, loops)
                )

    def at_most(self, loop: Loop, length: int) -> bool:
        limit = self.bounds.limit(loop)
        return limit is not None and self.context.oracle.at_most(limit, length)

    def propose(self, loop: Loop) -> Factors | bool:
        return next(({"length": length} for length in _LENGTHS if self.at_most(loop, length)), False)

    def hold(self, region: Region, loops: list[Loop], length: int) -> bool:
        if not self.at_most(loops[0], length):
            return False
        self.lengths |= dict.fromkeys(loops, length)
        self.launch.keep_resident(_RESIDENT_THREADS)
        self.load_once(region, loops, length, written_in(self.launch.body.ops))
        return True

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
            self.context.note("row in registers", load)
            for loop, op in ((first, load), *later):
                op.operands, op.wide, op.hint = [row, loop.counter], None, ""

    def fix_lengths(self) -> None:
        """Gives each loop a literal count. This comes after the guards of ownership, which need the real one."""
        for loop, length in self.lengths.items():
            _fix_length(self.launch, loop, length, self.context)


def _fix_length(launch: Launch, loop: Loop, length: int, context: Context) -> None:
    if _all_threads_take(launch, loop, length, context):
        loop.operands[0] = const(loop.count.type, length)
    else:
        run_exactly(loop, length)
    loop.unroll = UNROLL


def _all_threads_take(launch: Launch, loop: Loop, length: int, context: Context) -> bool:
    """No thread takes more, and the last starts furthest along."""
    operands, oracle, b = loop.range, context.oracle, Builder()
    if not operands or not all(value in oracle.uniform for value in operands[1:]):
        return False
    last = Polynomials().of(operands[0])
    if any(factor < 0 for _, factor in last):
        return False
    for index, extent in zip(launch.thread_index, launch.block, strict=True):
        last = last.replaced(index, Polynomial.of(int(extent.value) - 1)) if isinstance(extent, Const) else last
    return not last.atoms and oracle.holds(b.apply("eq", b.apply("trips", last.constant, *operands[1:]), length))


def hold_columns(launch: Launch, seeds: set[Buffer], context: Context) -> None:
    """Unrolls a sweep that adds to the same columns for every row, so that registers can sum them over many rows."""
    bounds, reductions, held = Bounds(launch, context), atomic_reductions(launch), set[Op]()

    def hold(loop: Loop, length: int) -> bool:
        if not (limit := bounds.limit(loop)) or not context.oracle.at_most(limit, length):
            return False
        _fix_length(launch, loop, length, context)
        held.add(loop)
        return True

    def propose(loop: Loop, sums: int) -> Factors | bool:
        limit = bounds.limit(loop) if context.fills_device(launch) else None
        lengths = (each for each in _LENGTHS if limit and each * sums <= _MOST_COLUMNS)
        return next(({"length": each} for each in lengths if limit and context.oracle.at_most(limit, each)), False)

    for loop in launch.body.find(Loop):
        own = {loop.counter, *launch.thread_index, *launch.params}
        sums = [each for op in loop.body.ops if (each := reductions.get(op)) and loop.counter in each.sources]
        sums = [each for each in sums if each.commutes and each.sources <= own and each.group == 1]
        if sums and _strides(loop, context):
            context.attempt("unroll row", loop, partial(propose, loop, len(sums)), partial(hold, loop))
    if held and unroll_nests(launch.body, held):
        tidy(launch.body)
        issue_loads_early(launch.body, _MOST_COLUMNS, seeds)


def _strides(loop: Loop, context: Context) -> bool:
    ops = list(loop.body.walk())
    small = len(ops) <= _LARGEST_ITERATION and not any(isinstance(op, Loop) for op in ops) and not cooperates(loop)
    return small and not loop.exits_early and loop.count not in context.oracle.uniform
