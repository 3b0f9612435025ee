"""Runs a loop for the threads of one block, on formulas, to find what it adds to each of its sums.

Where threads cooperate they run in lockstep, which is one order that a kernel without races allows. Their indices and
the counters that index small arrays are then numbers, so tiles, swizzles and fragments need no analysis: each element
just holds the formula that was stored there. Other loops run once, for any iteration. All else is unknown.

    tile[t] = x[start + t]; barrier; for (j < 2) s += tile[j] * w;   ->   s adds x[start] * w, x[start + 1] * w
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.flow import Places, accesses_by_buffer, controls, reachable, written_in
from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.contractions.building import FormulaBuilder, is_uniform
from retrograde.compiler.contractions.draining import is_wrapper
from retrograde.compiler.contractions.formulas import Formula, NoContractionError
from retrograde.compiler.contractions.pipelines import Steady, changed, steady_addends
from retrograde.compiler.contractions.sums import Addend, Branching, Held, Iteration, Lanes, RunningSum, SumAlgebra
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WARP, Access, Apply, Barrier, If, Load, Loop, MatrixProduct, Shuffle, Store, applied
from retrograde.ir.types import BOOL, POINTER, Scalar

_MOST_STEPS = 500_000
_MOST_ITERATIONS = 1024
_MOST_WITH_BARRIERS = 4  # iterations, as of a loop that drains a pipeline
_MOST_BLOCKS = 1 << 17  # along an axis, for a few small multiples of the index not to wrap round
_MOST_CELLS = 512  # of a local array

Cell = Value | tuple[Buffer, Scalar, int]  # a loop's carried value, by its result, or an element of a local array
State = dict[Cell, Held]
Memory = dict[Buffer, dict[int, tuple[Scalar, Held]]]  # by the first byte


def type_of(cell: Cell) -> Scalar:
    return cell[1] if isinstance(cell, tuple) else cell.type


def is_small(op: Op) -> bool:
    """Whether it is an access to an array that the block itself holds."""
    return isinstance(op, Access) and op.buffer.space in (Space.LOCAL, Space.SHARED)


def needs_lockstep(loop: Loop) -> bool:
    return any(
        op.collective or (isinstance(op, Access) and op.reads and op.buffer.space is Space.SHARED) for op in loop.walk()
    )


class BlockTrace:
    def __init__(
        self, launch: Launch, loop: Loop, algebra: SumAlgebra, oracle: Oracle, in_lockstep: bool = False
    ) -> None:
        formulas = algebra.formulas
        self.loop, self.formulas, self.oracle, self.algebra = loop, formulas, oracle, algebra
        self.local_writes = functools.cache(_local_writes)
        self.unknown, self.written = self.algebra.unknown, written_in(launch.body.ops)
        self.types = {buffer: {op.type for op in ops} for buffer, ops in accesses_by_buffer(launch.body).items()}
        self.indexing = reachable((op.operands[1] for op in launch.body.walk() if is_small(op)), _made_from)
        self.around = Places(launch.body).around[loop]
        self.region = self.around[-1][1] if self.around else launch.body
        counters = [outer.counter for outer, _ in self.around if isinstance(outer, Loop)]
        leaves = [*launch.params, *launch.block_index, *launch.thread_index, *counters]
        self.held: dict[Value, Held] = {leaf: (formulas.leaf(leaf),) for leaf in leaves if leaf.type is not POINTER}
        self.memory: Memory = defaultdict(dict)
        self.meanings: dict[Formula, Formula] = {}  # of the leaves that stand for a count
        self.tests: list[Branching] = []
        self.counters: dict[Loop, Formula] = {}
        self.steps = 0
        self.shape = [1, 1, 1]  # of the threads that are told apart
        self.shares = False
        self.in_lockstep = (in_lockstep or needs_lockstep(loop)) and all(isinstance(n, Const) for n in launch.block)
        if self.in_lockstep:
            self.shape = [int(extent.value) for extent in launch.block if isinstance(extent, Const)]
            for axis, index in enumerate(launch.thread_index):
                numbers = (rank // math.prod(self.shape[:axis]) % self.shape[axis] for rank in range(self.threads))
                self.held[index] = tuple(formulas.literal(number, index.type) for number in numbers)
            for index, extent in zip(launch.block_index, launch.grid, strict=True):
                if oracle.at_most(extent, _MOST_BLOCKS):
                    formulas.multiple_of[formulas.leaf(index)] = 1
            uniformity = Uniformity(launch.blocks)
            self.shares = all(uniformity.of(value) >= BLOCK for outer, _ in self.around for value in controls(outer))

    @property
    def threads(self) -> int:
        return math.prod(self.shape)

    def addends(self) -> dict[Cell, Sequence[Addend]]:
        """For each cell to which the loop only adds."""
        self.run(self.region.ops[: self.region.ops.index(self.loop)])
        starts = {cell: self.algebra.marked(held) for cell, held in self.entry(self.loop).items() if _is_float(cell)}
        added = _added(starts, self.repeat(self.loop, self.entry(self.loop) | starts))
        return changed(self.algebra, added, self.formulas.substitution(self.meanings)) if self.meanings else added

    def of(self, value: Value) -> Held:
        """One from outside the traced region is worked out when it is first needed."""
        if value not in self.held:
            op = value.op
            if isinstance(value, Const):
                return (self.formulas.leaf(value),)
            if op and all(isinstance(inner, Apply | If | Load) and not is_small(inner) for inner in op.walk()):
                tests, self.tests = self.tests, []
                self.run([op])
                self.tests = tests
        return self.held.get(value, self.unknown)

    def lanes(self, value: Value) -> Lanes:
        return self.algebra.lanes(self.of(value))

    def compute(self, function: str, type: Scalar, *operands: Lanes) -> Lanes:
        return self.algebra.each(functools.partial(self.formulas.apply, function, type), *operands)

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.steps += 1
            if self.steps > _MOST_STEPS:
                raise NoContractionError
            results = self.results(op)
            if results is None:
                self.forget(op)
            self.held.update(zip(op.results, results or [self.unknown] * len(op.results), strict=True))

    def results(self, op: Op) -> Sequence[Held] | None:
        if isinstance(op, Apply):
            return [self.arithmetic(op)]
        if isinstance(op, Load) and not op.is_fresh:
            return [self.load(op)]
        if isinstance(op, Store) and is_small(op):
            return [] if self.store(op) else None
        if isinstance(op, If):
            return self.branch(op)
        if isinstance(op, Loop) and not op.exits_early and not op.descending:
            state = self.repeat(op, self.entry(op))
            self.write(state)
            return [self.of(op.count), *(state[row.result] for row in op.carried())]
        if self.threads % WARP:
            return None
        if isinstance(op, MatrixProduct) and op.adds_to == "c":
            a, b, c = op.fragments.values()
            return self.algebra.matrix_product(
                [*map(self.lanes, a)], [*map(self.lanes, b)], [*map(self.of, c)], self.threads
            )
        return self.shuffle(op) if isinstance(op, Shuffle) else None

    def forget(self, op: Op) -> None:
        for buffer in written_in([op]):
            self.memory.pop(buffer, None)

    def arithmetic(self, op: Apply) -> Held:
        if op.result in self.oracle.uniform and op.function not in ("mul", "neg", "cast", "shl"):
            return (self.formulas.leaf(op.result),)
        if op.function == "select":
            return self.algebra.choose(self.test(op.operands[0]), op.result.type, *map(self.of, op.operands[1:]))
        return self.algebra.apply(op, [*map(self.of, op.operands)]) if op.operands else self.unknown

    def test(self, condition: Value) -> Branching:
        def conjuncts(value: Value, truth: bool) -> tuple[Lanes, ...]:
            if parts := applied(value, "not"):
                return conjuncts(parts[0], not truth)
            if parts := applied(value, "and" if truth else "or"):
                return conjuncts(parts[0], truth) + conjuncts(parts[1], truth)
            lanes = self.lanes(value) if truth else self.compute("not", BOOL, self.lanes(value))
            return () if lanes == (self.formulas.true,) else (lanes,)

        return Branching(self.lanes(condition), conjuncts(condition, True), conjuncts(condition, False))

    def under(self, test: Branching, region: Region) -> list[Held]:
        if test.condition == (self.formulas.false,):
            return [self.unknown] * len(region.yields)
        arrays = () if test.condition == (self.formulas.true,) else self.local_writes(region)
        before = {array: dict(self.memory[array]) for array in arrays}
        self.tests.append(test)
        self.run(region.ops)
        self.tests.pop()
        for array, old in before.items():
            for first, (type, held) in self.memory[array].items():
                was = old[first][1] if first in old and old[first][0] is type else self.unknown
                if was is not held:
                    self.memory[array][first] = type, self.algebra.choose(test, type, held, was)
        return [self.of(value) for value in region.yields]

    def branch(self, op: If) -> list[Held]:
        test = self.test(op.condition)
        opposite = Branching(self.compute("not", BOOL, test.condition), test.if_false, test.if_true)
        arms = zip(op.results, self.under(test, op.regions[0]), self.under(opposite, op.regions[1]), strict=True)
        return [self.algebra.choose(test, result.type, then, otherwise) for result, then, otherwise in arms]

    def shuffle(self, op: Shuffle) -> list[Held] | None:
        values, sources = self.spread(self.lanes(op.operands[1])), self.sources(op)
        return [tuple(values[at] for at in sources)] if sources else None

    def sources(self, op: Shuffle) -> list[int]:
        """The thread that each one reads, if that is known."""
        selectors, widths = (self.spread(self.lanes(value)) for value in op.operands[2:])
        found = []
        for rank, (selector, width) in enumerate(zip(selectors, widths, strict=True)):
            if selector.number is None or width.number not in (1, 2, 4, 8, 16, 32):
                return []
            by, size = int(selector.number) % WARP, int(width.number)
            first = rank - rank % size
            source = {"index": first + by % size, "up": rank - by, "down": rank + by, "xor": rank ^ by}[op.mode]
            found.append(source if (source >= first or op.mode == "xor") and source < first + size else rank)
        return found

    def spread(self, lanes: Lanes) -> Lanes:
        return lanes * (self.threads // len(lanes))

    # Memory

    def load(self, op: Load) -> Held:
        buffer, index = op.buffer, self.lanes(op.index)
        if not is_small(op):
            load = functools.partial(self.formulas.load, buffer, op.type)
            return self.unknown if buffer in self.written else self.algebra.each(load, index)
        if buffer.space is Space.LOCAL:
            return self.read(buffer, op.type, index[0]) if len(index) == 1 else self.unknown
        found = self.algebra.each(lambda at: self.algebra.lanes(self.read(buffer, op.type, at))[0], index)
        for test in self.tests:
            found = self.algebra.each(self.formulas.given, found, test.condition)
        return found

    def read(self, buffer: Buffer, type: Scalar, index: Formula) -> Held:
        found = None if index.number is None else self.memory[buffer].get(int(index.number) * type.size)
        return found[1] if found and found[0] is type else self.unknown

    def put(self, buffer: Buffer, type: Scalar, index: int, held: Held) -> None:
        memory, first = self.memory[buffer], index * type.size
        if len(self.types[buffer]) > 1:
            for start in range(first - 7, first + type.size):
                if start in memory and start + memory[start][0].size > first:
                    del memory[start]
        memory[first] = type, held

    def store(self, op: Store) -> bool:
        """Says whether the elements that it changes are known."""
        buffer, index, held = op.buffer, self.lanes(op.index), self.of(op.value)
        if buffer.space is Space.LOCAL:
            if len(index) > 1 or index[0].number is None:
                return False
            self.put(buffer, op.type, int(index[0].number), held)
            return True
        columns = [index, self.algebra.lanes(held), *(test.condition for test in self.tests)]
        for at, value, *conditions in zip(*map(self.spread, columns), strict=True) if self.shares else ():
            if self.formulas.false in conditions:
                continue
            if at.number is None:
                return False
            old = self.algebra.lanes(self.read(buffer, op.type, at))[0]
            self.put(buffer, op.type, int(at.number), (self.merged(op.type, conditions, value, old),))
        return self.shares

    def merged(self, type: Scalar, conditions: Sequence[Formula], new: Formula, old: Formula) -> Formula:
        if not conditions:
            return new
        within = self.merged(type, conditions[1:], new, self.formulas.given(old, conditions[0]))
        return self.formulas.apply("select", type, conditions[0], within, old)

    # Loops

    def entry(self, loop: Loop) -> State:
        """All that one iteration may pass to the next, but for shared memory and arrays of mixed types."""
        state: State = {row.result: self.of(row.init) for row in loop.carried()}
        for buffer in sorted(written_in([loop]), key=lambda buffer: buffer.serial):
            if buffer.space is Space.LOCAL and len(self.types[buffer]) == 1:
                (type,) = self.types[buffer]
                length = (buffer.size or 0) // type.size
                for at in range(length if length <= _MOST_CELLS else 0):
                    state[buffer, type, at] = self.read(buffer, type, self.formulas.literal(at))
        return state

    def write(self, state: Mapping[Cell, Held]) -> None:
        for cell, held in state.items():
            if isinstance(cell, tuple):
                self.put(*cell, held)

    def iterate(self, loop: Loop, counter: Formula, state: State, test: Branching | None = None) -> State:
        self.write(state)
        self.held |= {loop.counter: (counter,)} | {row.param: state[row.result] for row in loop.carried()}
        test = test or Branching((self.formulas.true,), (), ())
        following = dict(zip(loop.results[1:], self.under(test, loop.body)[1:], strict=True))
        return {
            cell: self.read(*cell[:2], self.formulas.literal(cell[2]))
            if isinstance(cell, tuple)
            else self.algebra.choose(test, cell.type, following[cell], held)
            for cell, held in state.items()
        }

    def repeat(self, loop: Loop, state: State) -> State:
        count = self.lanes(loop.count)
        bounds = [_at_most(each) for each in count]
        numbered = (loop.counter in self.indexing or len(count) > 1) and not loop.body.find(Barrier)
        is_short = is_wrapper(self.loop) and max(bounds) <= _MOST_WITH_BARRIERS and count[0].number is not None
        if not (numbered or is_short) or max(bounds) > _MOST_ITERATIONS:
            return self.summed(loop, count, state)
        for number in range(int(max(bounds))):
            counter = self.formulas.literal(number, loop.count.type)
            runs = self.compute("lt", BOOL, (counter,), count)
            masks = () if runs == (self.formulas.true,) else (runs,)
            state = self.iterate(loop, counter, state, Branching(runs, masks, (self.compute("not", BOOL, runs),)))
        return state

    def summed(self, loop: Loop, count: Lanes, state: State) -> State:
        """One iteration stands for all. It starts from nothing that an earlier one may have changed."""
        counter = self.counters.setdefault(loop, self.formulas.leaf(loop.counter.fresh()))
        self.formulas.multiple_of[counter] = 1
        stepper, whole, end = _TraceStepper(self, loop, state), Iteration(counter, count[0]), None
        stepper.forget({})
        added = stepper.step(counter) if len(count) == 1 else {}
        if added and not any(map(self.is_known, added.values())):
            stepper.sums = list(added)
            stepper.restore(stepper.start)
            steady = steady_addends(self.algebra, self.oracle, whole, stepper)
            added = steady.addends if steady else {}
            if steady and is_wrapper(self.loop) and loop is self.loop.body.ops[0]:
                end = self.end_of(steady, count[0])
        if end:
            stepper.restore(end)
        else:
            stepper.forget({})
        return stepper.state | {
            cell: self.algebra.plus(
                state[cell], RunningSum([Addend(each.factors, (whole, *each.loops)) for each in addends])
            )
            for cell, addends in added.items()
        }

    def end_of(self, steady: Steady[Cell, _Saved], count: Formula) -> _Saved | None:
        """What a pipeline leaves for the code that drains it. The count must say at which stage it ends."""
        if not is_uniform(count, self.oracle):
            return None
        b, period, formulas = Builder(), len(steady.ends), self.formulas
        runs = FormulaBuilder(b).of(count)
        for phase, end in enumerate(steady.ends):
            if self.oracle.holds(
                b.all([b.apply("eq", b.apply("rem", runs, period), phase), b.apply("le", period, runs)])
            ):
                before = formulas.literal(period + phase, count.type)
                self.meanings[steady.base] = formulas.apply("sub", count.type, count, before)
                return end
        return None

    def is_known(self, addends: Sequence[Addend]) -> bool:
        return not any(self.formulas.unknown in factor[0].leaves for addend in addends for factor in addend.factors)


class _Saved(NamedTuple):
    state: State
    memory: Memory


class _TraceStepper:
    """As `pipelines.Stepper`. What is in `sums` starts anew in each step."""

    def __init__(self, trace: BlockTrace, loop: Loop, state: State) -> None:
        self.trace, self.loop, self.state, self.sums = trace, loop, state, [*filter(_is_float, state)]
        self.start = self.save()

    def save(self) -> _Saved:
        return _Saved(self.state, _copied(self.trace.memory))

    def restore(self, saved: _Saved) -> None:
        self.state, self.trace.memory = saved.state, _copied(saved.memory)

    def forget(self, known: Mapping[Cell, Held]) -> None:
        self.restore(self.start)
        self.trace.forget(self.loop)
        self.state = {**dict.fromkeys(self.state, self.trace.unknown), **known}

    def numbers(self) -> dict[Cell, Held]:
        integers = ((cell, self.trace.algebra.lanes(held)) for cell, held in self.state.items() if not _is_float(cell))
        return {cell: lanes for cell, lanes in integers if all(lane.number is not None for lane in lanes)}

    def step(self, counter: Formula) -> dict[Cell, Sequence[Addend]]:
        starts = {cell: self.trace.algebra.marked(self.trace.unknown) for cell in self.sums}
        self.state = self.trace.iterate(self.loop, counter, self.state | starts)
        return _added(starts, self.state)


def _copied(memory: Memory) -> Memory:
    return defaultdict(dict, {buffer: dict(elements) for buffer, elements in memory.items()})


def _made_from(value: Value) -> Sequence[Value]:
    return value.op.operands if isinstance(value.op, Apply | Shuffle) else ()


def _local_writes(region: Region) -> list[Buffer]:
    return sorted((each for each in written_in(region.ops) if each.space is Space.LOCAL), key=lambda each: each.serial)


def _is_float(cell: Cell) -> bool:
    return type_of(cell).is_float


def _added(starts: Mapping[Cell, RunningSum], state: State) -> dict[Cell, Sequence[Addend]]:
    sums = {cell: held for cell in starts if isinstance(held := state[cell], RunningSum)}
    return {cell: held.addends for cell, held in sums.items() if held.start is starts[cell].start and held.addends}


def _at_most(count: Formula) -> float:
    """A bound that the formula itself shows, as that of a loop over the rest of a tile does."""
    if count.number is not None:
        return count.number
    if count.function == "min":
        return min(map(_at_most, count.operands))
    start, stop, step = count.operands if count.function == "trips" else (count,) * 3
    if start.number is None or not step.number or math.isinf(_at_most(stop)):
        return math.inf
    return math.ceil((_at_most(stop) - start.number) / step.number)
