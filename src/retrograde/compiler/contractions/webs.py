"""Gives each web of a shared array's accesses an array of its own. No value passes from one web to another.

Activity is known only for whole arrays, so a row of scores would stay active for the sake of a sum beside it.

    pool[j] = s;  pool[n + t] = m; ...  pool[n + t] = l;   ->   row[j] = s;  maxima[n + t] = m; ...  pool[n + t] = l;
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from retrograde.compiler.analysis.flow import pointed_at
from retrograde.compiler.analysis.sweeps import Sweeps
from retrograde.compiler.analysis.uniformity import BLOCK
from retrograde.compiler.context import Context
from retrograde.compiler.contractions.formulas import Formula, Formulas
from retrograde.compiler.contractions.lifetimes import move_to_twin
from retrograde.ir.core import Const, Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Alloc, Apply, If, Load, Store

_MOST_ACCESSES = 128


def separate_webs(launch: Launch, context: Context) -> None:
    if not all(isinstance(extent, Const) for extent in launch.block):
        return
    webs = _Webs(launch, Sweeps(launch, context.oracle))
    for allocation in [op for op in launch.blocks.body.ops if isinstance(op, Alloc)]:
        users = [op for op in launch.body.walk() if allocation.buffer in pointed_at(op)]
        accesses = [op for op in users if isinstance(op, Load | Store) and not op.volatile]
        if len(users) == len(accesses) <= _MOST_ACCESSES:
            for web in [web for part in webs.parts(accesses) for web in webs.lives(part)][:-1]:
                move_to_twin(launch, allocation, web, context)


class _Webs:
    def __init__(self, launch: Launch, sweeps: Sweeps) -> None:
        self.launch, self.sweeps, self.formulas = launch, sweeps, Formulas()
        self.shape = [int(extent.value) for extent in launch.block if isinstance(extent, Const)]
        self.at = functools.cache(self._at)

    def parts(self, accesses: Sequence[Access]) -> list[list[Access]]:
        """Those that lie apart in memory, each in the order of the code."""
        is_below, parts = self.sweeps.is_below, list[list[Access]]()
        for op in accesses:
            met = [part for part in parts if not all(is_below(op, other) or is_below(other, op) for other in part)]
            parts = [*(part for part in parts if part not in met), [*itertools.chain(*met), op]]
        return [sorted(part, key=self.sweeps.places.order.__getitem__) for part in parts]

    def lives(self, accesses: Sequence[Access]) -> Iterator[Sequence[Access]]:
        """A new one starts at a store that overwrites all that the last one may have written."""
        first, written = 0, set[Formula]()
        arounds = [self.sweeps.places.around[op] for op in accesses]
        common = {each for each in set(arounds[0]).intersection(*arounds) if self.is_one_branch(each[0])}
        for at, (op, around) in enumerate(zip(accesses, arounds, strict=True)):
            if not op.writes:
                continue
            surely, possibly = self.elements(op, [each for each in around if each not in common])
            if written and written <= surely:
                yield accesses[first:at]
                first, written = at, set()
            written |= possibly
        yield accesses[first:]

    def is_one_branch(self, op: object) -> bool:
        return isinstance(op, If) and self.sweeps.agree(op.condition, BLOCK)

    def elements(self, store: Access, around: Sequence[tuple[object, object]]) -> tuple[set[Formula], set[Formula]]:
        """Those that it surely writes, and those that it may."""
        formulas, surely, possibly = self.formulas, set(), set()
        tests = [(outer.condition, arm is outer.regions[0]) for outer, arm in around if isinstance(outer, If)]
        if len(tests) < len(around):
            return set(), {formulas.unknown}
        for thread in range(math.prod(self.shape)):
            element = formulas.load(store.buffer, store.type, self.at(store.index, thread))
            outcomes = [(self.at(condition, thread).number, truth) for condition, truth in tests]
            if all(number in (None, truth) for number, truth in outcomes):
                possibly.add(element)
            if all(number == truth for number, truth in outcomes) and element is not formulas.unknown:
                surely.add(element)
        return surely, possibly

    def _at(self, value: Value, thread: int) -> Formula:
        formulas, op = self.formulas, value.op
        if value in self.launch.thread_index:
            axis = self.launch.thread_index.index(value)
            return formulas.literal(thread // math.prod(self.shape[:axis]) % self.shape[axis], value.type)
        if value in self.sweeps.oracle.uniform:
            return formulas.leaf(value)
        if not isinstance(op, Apply) or not op.operands or value.type.is_float:
            return formulas.unknown
        return formulas.apply(op.function, value.type, *(self.at(operand, thread) for operand in op.operands))
