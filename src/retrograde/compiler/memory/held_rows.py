"""Holds an element or a short row of an output in local memory, while a loop that its address ignores updates it.

The loop then carries its sums, as a product's or attention's must to be recognised. No two buffers may overlap.

    for (k) for (c < d) y[i][c] += f(k, c);   ->   for (k) for (c < d) s[c] += f(k, c);  for (c < d) y[i][c] += s[c];
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import Places, computed_from, pointed_at, use_counts
from retrograde.compiler.autodiff.sums import ForwardOnly
from retrograde.compiler.context import Context
from retrograde.compiler.memory.elements import is_plain, sets
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import Const, Op, Region, Space, Value, const, defined_in, regions_in, remove
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Apply, Atomic, Custom, Fence, Loop, Store
from retrograde.ir.types import F32, F64, I32

_LONGEST = 128
_LEAST_WORK = const(I32, 256)  # taken for each thread's loops, in asking whether the launch fills the device
_ONE = const(I32, 1)


class _HeldRow(NamedTuple):
    first: Polynomial
    stride: int
    length: Value


def hold_rows(launch: Launch, context: Context) -> bool:
    """Says whether it held one. It leaves variables to promote."""
    if context.oracle.inputs is None or launch.body.find(Custom):
        return False
    holder = _Holder(launch, context)
    for region in regions_in(launch.body):
        for loop in (op for op in region.ops if isinstance(op, Loop)):
            writes = [op for op in loop.body.find(Access) if op.writes and op.buffer.space is Space.GLOBAL]
            for first in {op.buffer: op for op in reversed(writes) if not isinstance(op.buffer, ForwardOnly)}.values():
                found = holder.stretch(region, loop, first)
                if found and context.accepts("hold row", first, lambda: context.fills_device(launch, each=_LEAST_WORK)):
                    holder.hold(region, *found)
                    return True
    return False


class _Holder:
    def __init__(self, launch: Launch, context: Context) -> None:
        self.body, self.context, self.of = launch.body, context, Polynomials().of
        self.places, self.uses = Places(launch.body), use_counts(launch.body)
        self.defined_in = functools.cache(lambda op: defined_in([op]))

    def is_sum(self, op: Op) -> bool:
        return isinstance(op, Atomic) and op.function == "atomicAdd" and not self.uses[op.result]

    def counter(self, op: Access, outer: Op) -> Value | None:
        """That of the loop along its row."""
        loops = self.places.loops(op)
        is_along = loops and loops[-1].counter in {*self.of(op.index).atoms} & self.defined_in(outer)
        return loops[-1].counter if is_along else None

    def row(self, op: Op, outer: Op) -> _HeldRow | None:
        """The elements that it may reach while `outer` runs."""
        if not isinstance(op, Access) or op.type not in (F32, F64) or not (is_plain(op) or self.is_sum(op)):
            return None
        index, row = self.of(op.index), _HeldRow(self.of(op.index), 0, _ONE)
        if counter := self.counter(op, outer):
            loop, stride = self.places.loops(op)[-1], index.terms.get((counter,), 0)
            if loop.exits_early or op not in loop.body.ops or loop.count not in self.context.oracle.uniform:
                return None
            row = _HeldRow(index - Polynomial.of(counter) * stride, stride, loop.count)
        parts = computed_from([op.index]) & self.defined_in(outer) - {counter}
        is_fixed = self.defined_in(outer).isdisjoint(row.first.atoms) and all(isinstance(v.op, Apply) for v in parts)
        return row if is_fixed else None

    def accesses(self, outer: Op, first: Access, row: _HeldRow) -> list[Access] | None:
        """None if `outer` may reach the array in any other way."""
        found = [op for op in outer.walk() if first.buffer in pointed_at(op)]
        alike = [op for op in found if isinstance(op, Access) and op.type is first.type and self.row(op, outer) == row]
        return alike if len(alike) == len(found) else None

    def stretch(self, region: Region, loop: Loop, first: Access) -> tuple[_HeldRow, list[Op], list[Access]] | None:
        """A loop that only adds to the row, or else one that sets it with the operations that then update it."""
        row = self.row(first, loop)
        if not row or not (accesses := self.accesses(loop, first, row)):
            return None
        stretch: list[Op] = [loop]
        if (
            isinstance(first, Store)
            and sets(first)
            and accesses == [first]
            and self.counter(first, loop) is loop.counter
        ):
            for op in region.ops[region.ops.index(loop) + 1 :]:
                found = self.accesses(op, first, row)
                if found is None or any(each.collective or isinstance(each, Fence) for each in op.walk()):
                    break
                stretch, accesses = [*stretch, op], accesses + found
        elif not all(map(self.is_sum, accesses)):
            return None
        depth = len(self.places.loops(loop)) + (row.stride != 0)
        is_repeated = any(op.writes and len(self.places.loops(op)) > depth for op in accesses)
        return (row, stretch, accesses) if is_repeated and self.context.oracle.at_most(row.length, _LONGEST) else None

    def hold(self, region: Region, row: _HeldRow, stretch: Sequence[Op], accesses: Sequence[Access]) -> None:
        first, span = accesses[0], accesses[-1].span
        length = max(int(row.length.value), 1) if isinstance(row.length, Const) else _LONGEST
        before, after, adds = Builder(span=span), Builder(span=span), self.is_sum(first)
        held, reached = (
            before.local(first.buffer.name, first.type, length),
            before.cell("reached", const(I32, not adds)),
        )
        for number in range(length if adds else 0):
            before.store(held, const(first.type, 0), const(I32, number))
        with after.when(after.apply("ne", after.load(reached, I32), 0)):
            if counter := self.counter(first, stretch[0]):
                with after.repeat(row.length, "at") as at:
                    self.write_back(after, first, stretch[0], after.load(held, first.type, at), {counter: at})
            else:
                self.write_back(after, first, stretch[0], after.load(held, first.type), {})
        output = first.buffer
        for op in accesses:
            place = self.places.loops(op)[-1].counter if row.stride else ZERO
            if not self.is_sum(op):
                op.operands[:2] = held, place
                continue
            b, ops = Builder(span=op.span), self.places.around[op][-1][1].ops
            b.store(held, b.apply("add", b.load(held, op.type, place), op.value), place)
            b.store(reached, const(I32, 1))
            ops[ops.index(op) : ops.index(op) + 1] = b.region.ops
        start = region.ops.index(stretch[0])
        region.ops[start : start + len(stretch)] = [*before.region.ops, *stretch, *after.region.ops]
        if all(op in accesses for op in self.places.order if isinstance(op, Atomic) and op.buffer is output):
            twins = [op for op in self.body.find(Access) if op.writes and getattr(op.buffer, "output", None) is output]
            remove(self.body, set(twins))  # the forward launch of a `vjp` may as well use the row

    def write_back(self, b: Builder, first: Access, outer: Op, value: Value, known: dict[Value, Value]) -> None:
        parts = computed_from([first.index])
        b.region.ops += [op.clone(known) for op in outer.walk() if isinstance(op, Apply) and op.result in parts]
        b.add(first.clone(known | {first.value: value}))
