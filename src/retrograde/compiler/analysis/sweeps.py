"""Finds the store whose value a load reads, where a loop or a group of threads fills a row that is read later.

    for (j = t; j < n; j += 128) row[j] = f(j);  barrier;  ... row[i] ...   ->   the store, at j = i

The writer must be proved to exist and to pass the store's tests, and no other write may come between. Barriers need no
proof: without them, the kernel would have a race.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import Places, controls, cooperates, ranges_of, written_by, written_in
from retrograde.compiler.analysis.inequalities import Inequalities
from retrograde.compiler.analysis.lanes import LaneSymmetry
from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.analysis.uniformity import BLOCK
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value, defined_in, free_in
from retrograde.ir.launch import Launch, volume
from retrograde.ir.ops import WARP, Access, If, Load, Loop, Store, applied
from retrograde.ir.types import I64

_MOST_WRITES = 64  # to one array

Around = Sequence[tuple[Op, Region]]


class Writer(NamedTuple):
    """The store was made where `variable` was `place`. Values that it `shares` are the same for it and the reader."""

    store: Store
    variable: Polynomial
    place: Polynomial
    shares: Callable[[Value], bool]


class _Sweep(NamedTuple):
    """Some thread of each `group` gives `variable` each value from 0 at which all of `limits` are positive."""

    variable: Polynomial
    limits: Sequence[Polynomial]
    group: int


class Sweeps:
    def __init__(self, launch: Launch, oracle: Oracle) -> None:
        self.launch, self.oracle, self.places = launch, oracle, Places(launch.body)
        self.of, self.writes = Polynomials().of, defaultdict[Buffer, list[Op]](list)
        self.known = functools.cache(lambda op: Inequalities(launch, self.places.around[op], oracle))
        self.proves = functools.cache(lambda op, goal: self.known(op).proves(goal))
        self.homes = dict.fromkeys(free_in(launch.body.ops), launch.body)  # the region that defines each value
        for op, around in self.places.around.items():
            self.homes |= dict.fromkeys(op.results, around[-1][1] if around else launch.body)
            self.homes |= {param: region for region in op.regions for param in region.params}
        for op in launch.body.walk():
            for buffer in written_by(op):
                self.writes[buffer].append(op)

    @functools.cached_property
    def symmetry(self) -> LaneSymmetry:
        return LaneSymmetry(self.launch)

    def writer(self, load: Load) -> Writer | None:
        writes, order = self.writes.get(load.buffer, []), self.places.order
        if len(writes) > _MOST_WRITES or not all(isinstance(op, Access) and not op.volatile for op in (load, *writes)):
            return None
        for store in reversed(writes):
            if isinstance(store, Store) and order[store] < order[load] and store.type is load.type:
                found = self.solve(store, load)
                if found and all(self.spares(op, store, load) for op in writes if self.intervenes(op, store, load)):
                    return found
        return None

    def apart(self, first: Op, second: Op) -> tuple[Around, Around, Around]:
        """What is round both, round the first alone, and round the second alone."""
        own, theirs = self.places.around[first], self.places.around[second]
        depth = sum(a == b for a, b in zip(own, theirs, strict=False))
        return own[:depth], own[depth:], theirs[depth:]

    def solve(self, store: Store, load: Load) -> Writer | None:
        common, own, theirs = self.apart(store, load)
        loops, known = _loops(own), self.known(load)
        if len(loops) > 1 or any(loop.exits_early or cooperates(loop) for loop in loops):
            return None
        if any(map(_keeps_floats, _loops(common))) or (own and theirs and own[0][0] is theirs[0][0]):
            return None
        visible = {self.launch.body, *(region for _, region in common)}
        for variable, limits, group in self.sweeps(store, loops):

            def shares(value: Value, group: int = group) -> bool:
                is_early = value.op not in self.places.order or self.places.order[value.op] < self.places.order[store]
                return isinstance(value, Const) or (
                    self.homes.get(value) in visible and is_early and self.agree(value, group)
                )

            place = _place(self.of(store.index), variable, self.of(load.index), shares)
            if place is None:
                continue
            writer = Writer(store, variable, place, shares)
            is_in_range = known.proves(place) and all(known.proves(self.meaning(writer, each) - 1) for each in limits)
            together = all(map(shares, (value for loop in _loops(common) for value in controls(loop)[:2])))
            together &= all(self.agree(loop.body.yields[0], group) for loop in _loops(common))
            tests = [
                (outer.condition, arm is outer.regions[0])
                for outer, arm in (*common, *own)
                if isinstance(outer, If) and not ((outer, arm) in common and shares(outer.condition))
            ]
            if is_in_range and together and all(self.passes(writer, known, *test) for test in tests):
                return writer
        return None

    def sweeps(self, store: Store, loops: Sequence[Loop]) -> Iterator[_Sweep]:
        """First the reader's own thread, and then its group."""
        if any(not isinstance(outer, Loop | If) for outer, _ in self.places.around[store]):
            return
        ranges = [each for loop in loops for each in ranges_of(loop.count)]
        steps = [int(step.value) if isinstance(step, Const) else 0 for _, _, step in ranges]
        if not all(step > 0 for step in steps):
            return
        counter = Polynomial.of(loops[0].counter if loops else 0)
        limits = [(self.of(start), by, stop) for (start, stop, _), by in zip(ranges, steps, strict=True)]
        if all(start.type.is_signed or self.proves(store, self.of(start)) for start, _, _ in ranges):
            yield _Sweep(counter, [self.of(stop) - start - counter * by for start, by, stop in limits], 1)
        for lane in self.of(store.index).atoms if store.buffer.space is not Space.LOCAL else ():
            size, group = self.lanes(lane)
            if size and all((start, by) == (Polynomial.of(lane), size) for start, by, _ in limits):
                variable, stops = counter * size + Polynomial.of(lane), [self.of(stop) for _, _, stop in limits]
                yield _Sweep(variable, [stop - variable for stop in stops or [Polynomial.of(size)]], group)

    def lanes(self, value: Value) -> tuple[int, int]:
        """If it numbers the threads of a group from zero: how many those are, and the group as `Uniformity` has it."""
        first, across = self.launch.thread_index[0], self.launch.block[0]
        if not isinstance(across, Const):
            return 0, 0
        if value is first and volume(Builder(), self.launch.block) is across:
            return int(across.value), BLOCK
        parts, size = applied(value, "rem", "and"), int(across.value) * (value is first)
        if parts and self.of(parts[0]) == Polynomial.of(first) and isinstance(parts[1], Const):
            size = int(parts[1].value) + bool(applied(value, "and"))
        return (size, size) if size > 0 and WARP % size == across.value % size == 0 else (0, 0)

    def agree(self, value: Value, group: int) -> bool:
        if group > WARP:
            return self.symmetry.is_same_in_block(value)
        return group == 1 or self.symmetry.of(value) & (group - 1) == group - 1

    def passes(self, writer: Writer, known: Inequalities, condition: Value, truth: bool) -> bool:
        return known.holds(condition, truth, lambda value: self.meaning(writer, self.of(value)))

    def meaning(self, writer: Writer, number: Polynomial) -> Polynomial:
        """What it was for the writer, in the reader's terms. One that is not known is a new atom."""
        found = _parted(number, writer.variable)
        if found and all(atom in self.oracle.uniform or writer.shares(atom) for atom in found[0].atoms):
            return found[0] + writer.place * found[1]
        return Polynomial.of(Value(I64))

    def intervenes(self, write: Op, store: Store, load: Load) -> bool:
        """Whether it may come between the two."""
        order, (_, own, theirs) = self.places.order, self.apart(store, load)
        first, last = next(iter(_loops(own)), store), next(iter(_loops(theirs)), load).walk()[-1]
        beside = [self.apart(write, op)[1:] for op in (store, load)]
        in_other_arm = any(a and b and a[0][0] is b[0][0] for a, b in beside)
        return write is not store and (order[first] <= order[write] <= order[last] or in_other_arm)

    def spares(self, write: Op, store: Store, load: Load) -> bool:
        """Whether it leaves the element that is loaded, until it has been."""
        assert isinstance(write, Access)
        loops = _loops(self.apart(store, load)[2])
        if len(loops) == 1 and self.updates_in_place(loops[0], load, write):
            return True
        return self.is_below(write, load) or self.is_below(load, write)

    def is_below(self, low: Access, high: Access) -> bool:
        start, end = self.of(high.index) * high.type.size, (self.of(low.index) + 1) * low.type.size
        border = start.where(lambda atoms: all(atom in self.oracle.uniform for atom in atoms))
        return self.proves(high, start - border) and self.proves(low, border - end)

    def updates_in_place(self, loop: Loop, load: Load, write: Access) -> bool:
        """Whether each iteration loads an element of its own, and then writes it."""
        index, order = self.of(load.index), self.places.order
        found = _parted(index, Polynomial.of(loop.counter))
        moves = found is not None and found[1] != 0 and defined_in([loop]).isdisjoint(found[0].atoms)
        is_same = write.type is load.type and self.of(write.index) == index
        return moves and is_same and order[load] < order[write] and not cooperates(loop)


def _loops(around: Around) -> list[Loop]:
    return [outer for outer, _ in around if isinstance(outer, Loop)]


def _keeps_floats(loop: Loop) -> bool:
    """What such a loop stores and then reads is a tile."""
    is_local = any(buffer.space is Space.LOCAL for buffer in written_in([loop]))
    return is_local or any(row.param.type.is_float for row in loop.carried())


def _parted(index: Polynomial, variable: Polynomial) -> tuple[Polynomial, int] | None:
    """As `rest + weight * variable`."""
    weight = index.terms.get((variable.atoms[-1],), 0) if variable else 0
    rest = index - variable * weight
    return (rest, weight) if set(rest.atoms).isdisjoint(variable.atoms) else None


def _place(
    index: Polynomial, variable: Polynomial, wanted: Polynomial, shares: Callable[[Value], bool]
) -> Polynomial | None:
    """The value of `variable` at which `index` is `wanted`."""
    found = _parted(index, variable)
    if not found or not all(map(shares, found[0].atoms)):
        return None
    gap, weight = wanted - found[0], found[1]
    if not variable:
        return None if gap else gap
    if not weight or any(factor % weight for _, factor in gap):
        return None
    return Polynomial({atoms: factor // weight for atoms, factor in gap})
