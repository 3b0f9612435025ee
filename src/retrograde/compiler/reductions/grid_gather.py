"""The gather over the grid (see gather.py): reductions move to launches with a thread for each element's owner.

That covers a stencil (neighbours at fixed distances), a convolution (a loop over the distances) and all pairs (a loop
over the other threads). The threads must not cooperate.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial
from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import accesses_by_buffer, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.access_maps import AccessMap, AccessMaps, Range, Subscript
from retrograde.compiler.mapping.axes import Remapping
from retrograde.compiler.reductions.gather import TermSlice
from retrograde.compiler.reductions.reduction import Accumulator
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Space, Value, const, remove
from retrograde.ir.launch import Launch, parallel
from retrograde.ir.ops import Accumulate, Alloc, Load, Loop, Take
from retrograde.ir.types import I32, I64, U32
from retrograde.plan.schedule import Decision

_THREADS = 256
_MOST_SITES = 128
_MOST_OPERATIONS = 6000  # in all the terms of one owner
_FEWEST_OWNERS = 256  # where each loops over the forward's threads
_MOST_SHUFFLED = 64  # threads along x whose terms for one address are better reduced by shuffles
_MOST_TRIED = 8  # for each term
_FARTHEST = 1 << 30


class _Sites(NamedTuple):
    """Those that one forward thread reaches in one iteration."""

    each: list[AccessMap]
    term: TermSlice


def gather(launch: Launch, seeds: set[Buffer], wanted: bool, context: Context) -> list[Launch]:
    """The launches that replace `launch`. It comes last among them, unless a gather does all the rest of it.

    `seeds` are the shadows that `launch` only reads, once their zeroing is put off. Unless `wanted`, none is proposed.
    """
    return _Gatherer(launch, seeds, context).run(wanted) if context.allows("gather") else [launch]


class _Gatherer:
    def __init__(self, launch: Launch, seeds: set[Buffer], context: Context) -> None:
        self.launch, self.seeds, self.context, self.host = launch, seeds, context, context.host
        self.domain = Domain(launch, context.oracle)
        self.maps = AccessMaps(self.domain, context)
        self.changing = written_in(launch.body.ops) - seeds
        self.read_first = self.changing.intersection(_read_before_written(self.domain))

    def run(self, wanted: bool) -> list[Launch]:
        context, coordinates = self.context, frozenset(self.domain.coordinates)
        kernels: dict[frozenset[Value], list[AccessMap]] = defaultdict(list)
        steps: dict[frozenset[Value], list[Decision]] = defaultdict(list)
        owned: list[AccessMap] = []
        for buffer, accesses in accesses_by_buffer(self.launch.body).items():
            ops = [op for op in accesses if isinstance(op, Accumulate)]
            if buffer.space is not Space.GLOBAL or len(ops) < len(accesses):
                continue
            sites = {op: site for op in ops[:_MOST_SITES] if (site := self.site(op))}
            for op in ops:
                if wanted and op not in sites and op.how == "atomic" and not isinstance(op.index, Const):
                    reason = "its address is not affine in the threads and in loops of a known length"
                    context.note("no gather", op, reason=reason)
            for pivots in dict.fromkeys(map(_pivots, sites.values())):
                alike = [site for site in sites.values() if _pivots(site) == pivots]
                first = alike[0].op
                if first.how == "atomic" and (
                    step := context.offer("gather", first, partial(self.gains, alike, wanted))
                ):
                    kernels[pivots] += alike
                    steps[pivots].append(step)
                elif first.how == "store" and pivots == coordinates and len(alike) == len(ops):
                    owned += [site for site in alike if not site.loops]

        found: list[Launch] = []
        for pivots, reached in sorted(kernels.items(), key=lambda item: item[0] == coordinates):
            # Owners also write the zeros round a stencil's edge, which saves a fill.
            groups = (pivots == coordinates and self.terms([*reached, *owned])) or self.terms(reached)
            # What the rest of the launch will change must be read by a kernel that runs before it.
            fused = pivots == coordinates and all(self.changing.isdisjoint(group.term.reads) for group in groups)
            if not groups or not (built := self.kernel(groups, fused)):
                context.note("no gather", reached[0].op, reason="a term is costly, or needs earlier iterations")
                continue
            found.append(built)
            if len(kernels) > 1:
                built.blocks.name += f"_{len(found)}"
            for step in steps[pivots]:
                context.take(step, scope="grid")
            if fused:
                return found
        return [*found, self.launch]

    def site(self, op: Accumulate) -> AccessMap | None:
        site = self.maps.of(op)
        return site if site and site.subscripts and self.domain.holds("plain", [op]) else None

    def gains(self, sites: list[AccessMap], wanted: bool) -> bool:
        """Whether an owner has several terms, and there are enough owners to fill the device."""
        if not wanted or not all(map(self.is_thrifty, sites)):
            return False
        if ignored := {variable for site in sites for variable in _coordinates(site) if variable not in _used(site)}:
            lanes = self.launch.thread_index[0]
            if ignored == {lanes} and self.context.is_few(self.length(sites[0].ranges[lanes]), _MOST_SHUFFLED):
                return False
            owners: Value = const(I64, 1)
            for bounds in sites[0].owners.values():
                owners = self.host.apply("mul", owners, self.length(bounds))
            # A single loop can be shared among more threads afterwards.
            loops = sum(len(group[0].ranges) - len(group[0].subscripts) for group in _groups(sites))
            fewest = _FEWEST_OWNERS if loops == 1 else max(_FEWEST_OWNERS, self.context.target.threads // 16)
            return not self.context.is_few(owners, fewest - 1)
        return len({site.subscripts for site in sites}) > 1 or any(
            subscript.others for subscript in sites[0].subscripts
        )

    def is_thrifty(self, site: AccessMap) -> bool:
        """Whether owners would try not many more terms than there are."""
        plain = (pivot for pivot, _, others, _ in site.subscripts if others and not self.is_strided(site, pivot))
        return not any(self.context.prefers(self.is_sparse(site, pivot)) for pivot in plain)

    def is_sparse(self, site: AccessMap, pivot: Value) -> Value:
        """Whether most values of the other variables would take `pivot` out of its range."""
        most = self.host.apply("mul", self.length(site.ranges[pivot]), _MOST_TRIED)
        return self.host.apply("lt", most, self.length(site.owners[pivot]))

    def is_strided(self, site: AccessMap, pivot: Value) -> bool:
        """Whether its subscript is `tap + position * stride`, so that few positions reach one owner."""
        host, (others,) = self.host, [each.others for each in site.subscripts if each.pivot is pivot]
        if len(others) != 1:
            return False
        ((variable, scale),) = others
        is_longer = host.apply("lt", self.length(site.ranges[pivot]), self.length(site.ranges[variable]))
        gains = host.apply("or", is_longer, self.is_sparse(site, pivot))
        return self.context.oracle.holds(host.all([gains, host.apply("lt", 0, self.maps.on_host(scale))]))

    def sweep(self, b: Builder, site: AccessMap, variable: Value, owner: dict[Value, Value]) -> tuple[Value, Value]:
        """The first of its values that an owner tries, and how many."""
        host, low = self.host, self.host.cast(site.ranges[variable][0], I32)
        for pivot, _, others, shift in site.subscripts:
            if others and others[0][0] is variable and self.is_strided(site, pivot):
                scale, (least, most) = self.integer(others[0][1]), (host.cast(end, I32) for end in site.ranges[pivot])
                left = b.apply("sub", b.apply("sub", owner[pivot], self.integer(shift)), b.apply("mul", low, scale))
                skipped = b.apply("trips", most, left, scale)
                reached = b.apply("trips", host.apply("sub", least, 1), left, scale)
                length = host.cast(self.length(site.ranges[variable]), I32)
                return b.apply("add", low, skipped), b.apply("trips", skipped, b.apply("min", reached, length), 1)
        return low, host.cast(self.length(site.ranges[variable]), I32)

    def length(self, bounds: Range) -> Value:
        return self.host.apply("max", self.host.apply("add", self.host.apply("sub", bounds[1], bounds[0]), 1), 0)

    def terms(self, sites: list[AccessMap]) -> list[_Sites]:
        """Nothing unless each can be computed anew."""
        found, size = [], 0
        for group in _groups(sites):
            term = TermSlice(self.launch.body, [site.op for site in group], group[0].certain)
            loops, size = term.code.find(Loop), size + len(term.code.walk())
            straight = loops == [term.copies[loop] for loop in group[0].loops] and not any(map(Loop.carried, loops))
            private = any(isinstance(op, Alloc | Take) for op in term.code.walk())
            stale = private or term.reads & (self.changing - self.read_first)
            if not straight or stale or size > _MOST_OPERATIONS:
                return []
            found.append(_Sites(group, term))
        return found

    def hull(self, ranges: Sequence[Range]) -> Range:
        low, high = ranges[0]
        for first, last in dict.fromkeys(ranges[1:]):
            low, high = self.host.apply("min", low, first), self.host.apply("max", high, last)
        return low, high

    def kernel(self, groups: list[_Sites], fused: bool) -> Launch | None:
        host, context = self.host, self.context
        sites = [site for group in groups for site in group.each]
        pivots = [subscript.pivot for subscript in sites[0].subscripts]
        owners = {pivot: self.hull([site.owners[pivot] for site in sites]) for pivot in pivots}
        threads = {pivot: self.hull([owners[pivot], self.whole(pivot)]) for pivot in pivots} if fused else owners
        ends = [end for bounds in (*threads.values(), *(r for s in sites for r in s.ranges.values())) for end in bounds]
        farthest: Value = const(I64, 0)
        for end in dict.fromkeys(ends):
            farthest = host.apply("max", farthest, host.apply("abs", end))
        if not context.oracle.at_most(farthest, _FARTHEST):
            return None
        lengths, axes = [*map(self.length, threads.values())], Remapping(self.launch, context)
        width = _THREADS if len(lengths) == 1 else next((w for w in (4, 8, 16) if context.is_few(lengths[0], w)), 32)
        own = [*map(axes.new, lengths)]
        axes.tile(own, [width, _THREADS // width, 1])
        if not axes.fits():
            return None

        launch = self.launch.with_blocks(parallel(f"{context.name}_gather", [], []))
        axes.install(launch)
        b = Builder(launch.body, sites[0].op.span)
        point = axes.locate(b)
        owner = {
            pivot: b.apply("add", b.cast(point.of[axis], I32), host.cast(threads[pivot][0], I32), name=f"owner_{name}")
            for pivot, axis, name in zip(pivots, own, "xyzuvwabcdefgh", strict=False)
        }
        targets = {_target(site): site for site in reversed(sites)}
        totals = {key: Accumulator(b, targets[key].op) for key in dict.fromkeys(map(_target, sites))}
        for group in groups:
            self.collect(b, group, owner, [totals[_target(site)] for site in group.each])
        remove(self.launch.body, {site.op for site in sites})
        if fused:  # what remains of the forward thread at the owner's own place
            with b.when(b.all([self.within(b, owner[pivot], self.whole(pivot)) for pivot in pivots])):
                mapping = self.thread_at(b, owner)
                b.region.ops += [op.clone(mapping) for op in self.launch.body.ops]
        with b.when(b.all([self.within(b, owner[pivot], owners[pivot]) for pivot in pivots])):
            for key, total in totals.items():
                self.deliver(b, targets[key], total, owner)
        return launch

    def whole(self, coordinate: Value) -> Range:
        return const(I64, 0), self.host.apply("sub", self.maps.extent(coordinate), 1)

    def within(self, b: Builder, value: Value, bounds: Range) -> Value:
        low, high = (
            self.host.apply("cast", end, type=I32, name=name)
            for end, name in zip(bounds, ("first", "last"), strict=True)
        )
        return b.apply("and", b.apply("le", low, value), b.apply("le", value, high))

    def integer(self, polynomial: Polynomial) -> Value:
        return self.host.cast(self.maps.on_host(polynomial), I32)

    def collect(self, b: Builder, group: _Sites, owner: dict[Value, Value], totals: list[Accumulator]) -> None:
        """Loops over the variables that the owner does not fix, and solves for the others."""
        site, host = group.each[0], self.host
        variables: dict[Value, Value] = {}
        with ExitStack() as stack:

            def solve(subscripts: list[Subscript]) -> None:
                for pivot, _, others, shift in subscripts:
                    value = b.apply("sub", owner[pivot], self.integer(shift))
                    for variable, scale in others:
                        value = b.apply("sub", value, b.apply("mul", variables[variable], self.integer(scale)))
                    variables[pivot] = value
                    stack.enter_context(b.when(self.within(b, value, site.ranges[pivot])))

            solve([subscript for subscript in site.subscripts if not subscript.others])
            swept = [*(loop.counter for loop in site.loops), *reversed(_coordinates(site))]
            for variable in (variable for variable in swept if variable not in owner):
                first, count = self.sweep(b, site, variable, owner)
                variables[variable] = b.apply(
                    "add", stack.enter_context(b.repeat(count, variable.name or "other")), first
                )
            solve([subscript for subscript in site.subscripts if subscript.others])
            if split := site.split:
                first = b.apply("mul", variables[split.quotient], host.cast(self.context.on_host(split.divisor), I32))
                variables[split.axis] = b.apply("add", first, variables[split.remainder])
            code = group.term.collect(b, variables | self.thread_at(b, variables), totals)
            b.region.ops += code.ops

    def thread_at(self, b: Builder, variables: dict[Value, Value]) -> dict[Value, Value]:
        mapping: dict[Value, Value] = dict.fromkeys(self.domain.indices, const(U32, 0))
        for thread, (block, _, threads) in self.domain.coordinates.items():
            coordinate = b.cast(variables[thread], U32)
            mapping |= {block: b.apply("div", coordinate, threads), thread: b.apply("rem", coordinate, threads)}
        return mapping

    def deliver(self, b: Builder, site: AccessMap, total: Accumulator, owner: dict[Value, Value]) -> None:
        index = self.maps.on_host(site.residue)
        for subscript in site.subscripts:
            part = b.apply("mul", b.cast(owner[subscript.pivot], I64), self.maps.on_host(subscript.stride))
            index = b.apply("add", part, index)
        op = b.add(Accumulate(site.op.buffer, index, total.total(b)))
        op.span, op.gathered = site.op.span, True


def _read_before_written(domain: Domain) -> list[Buffer]:
    """The arrays of which each thread loads its own elements and only then writes them, as the reverse of `+=` does."""
    found, order = [], domain.places.order
    for buffer, ops in accesses_by_buffer(domain.launch.body).items():
        loads, writes = [op for op in ops if op.reads], [op for op in ops if op.writes]
        plain = loads and writes and buffer.space is Space.GLOBAL and all(isinstance(op, Load) for op in loads)
        if plain and order[loads[-1]] < order[domain.places.outermost(writes[0])] and domain.holds("owned", ops):
            found.append(buffer)
    return found


def _groups(sites: list[AccessMap]) -> list[list[AccessMap]]:
    """The sites that one forward thread reaches in one iteration."""
    groups: dict[object, list[AccessMap]] = defaultdict(list)
    for site in sites:
        moves = frozenset((subscript.pivot, subscript.others, subscript.shift) for subscript in site.subscripts)
        groups[site.loops, site.split, moves, frozenset(site.certain.items()), *site.ranges.values()].append(site)
    return list(groups.values())


def _pivots(site: AccessMap) -> frozenset[Value]:
    return frozenset(subscript.pivot for subscript in site.subscripts)


def _coordinates(site: AccessMap) -> list[Value]:
    return [variable for variable in site.ranges if all(variable is not loop.counter for loop in site.loops)]


def _used(site: AccessMap) -> set[Value]:
    return {*_pivots(site), *(variable for subscript in site.subscripts for variable, _ in subscript.others)}


def _target(site: AccessMap) -> object:
    return site.op.buffer, frozenset((subscript.pivot, subscript.stride) for subscript in site.subscripts), site.residue
