"""Turns a scatter into a gather: the owner of each element collects its terms.

The owner works out which threads, in which passes, would have added to its element, and computes just their term.
That covers a stencil (neighbours at fixed distances), a convolution (a loop over the distances) and all pairs (a loop
over the other threads).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial
from retrograde.compiler.analysis.flow import accesses_by_buffer, read_by, written_in
from retrograde.compiler.analysis.ownership import Ownership
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.access_maps import MOST_BLOCKS, AccessMap, Addresses, Digit, Range
from retrograde.compiler.passes.prune import prune
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Buffer, Const, Op, Region, Space, Value, clone_region, const, remove, substitute
from retrograde.ir.launch import UNIT, Launch, parallel
from retrograde.ir.ops import Access, Accumulate, Alloc, If, Load, Loop, Take
from retrograde.ir.types import I32, I64, U32

_THREADS = 256
_MOST_SITES = 128
_MOST_OPERATIONS = 6000  # in all the terms of one owner
_FEWEST_OWNERS = 256  # where each loops over the forward's threads
_FARTHEST = 1 << 30


class _Term(NamedTuple):
    """Sites that one forward thread reaches in one pass, and the code that computes just them."""

    sites: list[AccessMap]
    code: Region
    copies: list[Op]  # of the sites, within `code`
    parts: dict[Value, Value]  # the copies of a split coordinate's parts


class Gather(NamedTuple):
    launch: Launch
    sums: list[Accumulate]  # one for each owner and target; its address may not exist if its value is zero


def gather(launch: Launch, seeds: set[Buffer], context: Context) -> tuple[list[Gather], bool]:
    """Takes sums out of `launch` and into new launches. Says too whether one of those does all the rest of it.

    `seeds` are the shadows that `launch` only reads, once their zeroing is put off.
    """
    return _Gatherer(launch, seeds, context).run()


class _Gatherer:
    def __init__(self, launch: Launch, seeds: set[Buffer], context: Context) -> None:
        self.launch, self.seeds, self.context, self.host = launch, seeds, context, context.host
        self.addresses = Addresses(launch, context)
        self.ownership = Ownership(launch, context.oracle)
        self.changing = written_in(launch.body.ops) - seeds
        self.read_first = self.changing.intersection(_read_before_written(self.ownership))

    def run(self) -> tuple[list[Gather], bool]:
        by_buffer: dict[Buffer, list[Accumulate]] = defaultdict(list)
        ordered = {op.buffer for op in self.launch.body.find(Access) if not isinstance(op, Accumulate)}
        for op in self.launch.body.find(Accumulate):
            by_buffer[op.buffer] += [op] if op.buffer not in ordered and op.buffer.space is Space.GLOBAL else []
        coordinates = frozenset(self.addresses.axes)
        kernels: dict[frozenset[Value], list[AccessMap]] = defaultdict(list)
        owned: list[AccessMap] = []
        for ops in by_buffer.values():
            sites = [site for op in ops[:_MOST_SITES] if (site := self.site(op))]
            for op in ops if len(sites) < len(ops) and ops[0].how == "atomic" else ():
                if not isinstance(op.index, Const) and all(site.op is not op for site in sites):
                    reason = "its address is not affine in the threads and in loops of a known length"
                    self.context.note(op.buffer.name, op.span, f"no gather: {reason}")
            for pivots in dict.fromkeys(_pivots(site) for site in sites):
                alike = [site for site in sites if _pivots(site) == pivots]
                if alike[0].op.how == "atomic" and self.gains(alike):
                    kernels[pivots] += alike
                elif alike[0].op.how == "store" and pivots == coordinates and len(alike) == len(ops):
                    owned += [site for site in alike if not site.loops]

        found: list[Gather] = []
        for pivots, sites in sorted(kernels.items(), key=lambda item: item[0] == coordinates):
            # Owners also write the zeros round a stencil's edge, which saves a fill.
            terms = (pivots == coordinates and self.terms([*sites, *owned])) or self.terms(sites)
            # What the rest of the launch will change must be read by a kernel that runs before it.
            early = any(self.changing.intersection(read_by(op)) for term in terms or () for op in term.code.walk())
            fused = pivots == coordinates and not early
            if terms and (built := self.kernel(terms, fused)):
                found.append(built)
                if fused:
                    return found, True
            else:
                first = sites[0].op
                self.context.note(first.buffer.name, first.span, "no gather: a term is costly, or needs earlier passes")
        return found, False

    def site(self, op: Accumulate) -> AccessMap | None:
        site = self.addresses.site(op)
        return site if site and site.digits and self.ownership.holds("plain", [op]) else None

    def gains(self, sites: list[AccessMap]) -> bool:
        """Whether an owner has several terms, and there are enough owners to fill the device."""
        if any(variable not in _used(site) for site in sites for variable in _coordinates(site)):
            owners: Value = const(I64, 1)
            for bounds in sites[0].owners.values():
                owners = self.host.apply("mul", owners, self.length(bounds))
            # A single loop can be shared among more threads afterwards.
            loops = sum(len(group[0].ranges) - len(group[0].digits) for group in _groups(sites))
            fewest = _FEWEST_OWNERS if loops == 1 else max(_FEWEST_OWNERS, self.context.request.device_threads // 16)
            return not self.context.is_few(owners, fewest - 1)
        return len({site.digits for site in sites}) > 1 or any(digit.others for digit in sites[0].digits)

    def length(self, bounds: Range) -> Value:
        return self.host.apply("max", self.host.apply("add", self.host.apply("sub", bounds[1], bounds[0]), 1), 0)

    def terms(self, sites: list[AccessMap]) -> list[_Term] | None:
        terms, size = [], 0
        for group in _groups(sites):
            term = self.term(group)
            size += len(term.code.walk()) if term else _MOST_OPERATIONS + 1
            if term is None or size > _MOST_OPERATIONS:
                return None
            terms.append(term)
        return terms

    def term(self, sites: list[AccessMap]) -> _Term | None:
        body, wanted = self.launch.body, {site.op for site in sites}
        mapping: dict[Value, Value] = {}
        code = clone_region(body, mapping)
        copies = dict(zip(body.walk(), code.walk(), strict=True))
        remove(code, {copy for op, copy in copies.items() if op.writes and not op.results and op not in wanted})
        certain = {mapping.get(value, value): truth for value, truth in sites[0].certain.items()}
        substitute(code, {value: const(TRUE.type, truth) for value, truth in certain.items()})
        prune(code, {op.buffer for op in wanted}.__contains__, reports=False)
        loops = code.find(Loop)
        straight = loops == [copies[loop] for loop in sites[0].loops] and not any(loop.carried() for loop in loops)
        changed = self.changing - self.read_first
        stale = any(isinstance(op, Alloc | Take) or not changed.isdisjoint(read_by(op)) for op in code.walk())
        parts = {part: mapping[part] for part in (sites[0].split or ())[2:] if part in mapping}
        return _Term(sites, code, [copies[site.op] for site in sites], parts) if straight and not stale else None

    def hull(self, ranges: Sequence[Range]) -> Range:
        low, high = ranges[0]
        for first, last in dict.fromkeys(ranges[1:]):
            low, high = self.host.apply("min", low, first), self.host.apply("max", high, last)
        return low, high

    def kernel(self, terms: list[_Term], fused: bool) -> Gather | None:
        host, oracle = self.host, self.context.oracle
        sites = [site for term in terms for site in term.sites]
        pivots = [digit.pivot for digit in sites[0].digits]
        owners = {pivot: self.hull([site.owners[pivot] for site in sites]) for pivot in pivots}
        domain = dict(owners)
        for pivot in pivots if fused else ():
            domain[pivot] = self.hull(
                [owners[pivot], (const(I64, 0), host.apply("sub", self.addresses.extent(pivot), 1))]
            )
        ends = [end for bounds in (*domain.values(), *(r for s in sites for r in s.ranges.values())) for end in bounds]
        farthest: Value = const(I64, 0)
        for end in dict.fromkeys(ends):
            farthest = host.apply("max", farthest, host.apply("abs", end))
        shaped = self.shape([self.length(domain[pivot]) for pivot in pivots])
        if shaped is None or not oracle.at_most(farthest, _FARTHEST):
            return None

        launch, offsets = shaped
        b = Builder(launch.body, sites[0].op.span)
        owner = {
            pivot: b.apply("add", offset, host.cast(domain[pivot][0], I32), name=f"owner_{axis}")
            for pivot, offset, axis in zip(pivots, offsets, "xyzuvwabcdefgh", strict=False)
        }
        cells: dict[object, tuple[AccessMap, Buffer]] = {}
        for site in sites:
            if _target(site) not in cells:
                cells[_target(site)] = site, b.cell(f"{site.op.buffer.name}_sum", const(site.op.type, 0))
            self.context.note(
                site.op.buffer.name, site.op.span, "a gather: the owner of each element collects its terms"
            )
        for term in terms:
            self.collect(b, term, owner, [cells[_target(site)][1] for site in term.sites])
        remove(self.launch.body, {site.op for site in sites})
        if fused:
            self.rest(b, owner)
        with b.when(_all(b, [self.within(b, owner[pivot], owners[pivot]) for pivot in pivots])):
            sums = [self.deliver(b, site, cell, owner) for site, cell in cells.values()]
        launch.drop_unit_axes()
        return Gather(launch, sums)

    def shape(self, lengths: list[Value]) -> tuple[Launch, list[Value]] | None:
        """A launch with a thread for each owner, and each thread's offsets. Digits past the third share z."""
        host, oracle = self.host, self.context.oracle
        width = (
            _THREADS if len(lengths) == 1 else next((w for w in (4, 8, 16) if self.context.is_few(lengths[0], w)), 32)
        )
        block = [width, _THREADS // width, 1]
        extents = [*lengths[:2], const(I64, 1)][:2]
        extents.append(const(I64, 1))
        for length in lengths[2:]:
            extents[2] = host.apply("mul", extents[2], length)
        grid = [host.apply("trips", 0, extent, threads) for extent, threads in zip(extents, block, strict=True)]
        if not all(oracle.at_most(blocks, MOST_BLOCKS) for blocks in grid[1:]):
            return None
        name = f"{self.context.name}_gather"
        launch = self.launch.with_blocks(
            parallel(name, [host.cast(g, U32) for g in grid], [const(U32, t) for t in block])
        )
        b = Builder(launch.body)
        offsets = [
            b.cast(b.apply("add", b.apply("mul", outer, threads), inner if threads is not UNIT else 0), I32)
            for outer, inner, threads in zip(launch.block_index, launch.thread_index, launch.block, strict=True)
        ]
        for length in lengths[2:-1]:
            rest = offsets.pop()
            offsets += [b.apply(function, rest, host.cast(length, I32)) for function in ("rem", "div")]
        return launch, offsets

    def within(self, b: Builder, value: Value, bounds: Range) -> Value:
        low, high = (
            self.host.apply("cast", end, type=I32, name=name)
            for end, name in zip(bounds, ("first", "last"), strict=True)
        )
        return b.apply("and", b.apply("le", low, value), b.apply("le", value, high))

    def integer(self, polynomial: Polynomial) -> Value:
        return self.host.cast(self.addresses.on_host(polynomial), I32)

    def collect(self, b: Builder, term: _Term, owner: dict[Value, Value], cells: list[Buffer]) -> None:
        """Loops over the variables that the owner does not fix, and solves for the others."""
        site, host = term.sites[0], self.host
        variables: dict[Value, Value] = {}
        with ExitStack() as stack:

            def solve(digit: Digit) -> None:
                value = b.apply("sub", owner[digit.pivot], self.integer(digit.shift))
                for variable, scale in digit.others:
                    value = b.apply("sub", value, b.apply("mul", variables[variable], self.integer(scale)))
                variables[digit.pivot] = value
                stack.enter_context(b.when(self.within(b, value, site.ranges[digit.pivot])))

            for digit in site.digits:
                solve(digit) if not digit.others else None
            swept = [*(loop.counter for loop in site.loops), *reversed(_coordinates(site))]
            for variable in (variable for variable in swept if variable not in owner):
                count = host.cast(self.length(site.ranges[variable]), I32)
                step = stack.enter_context(b.repeat(count, variable.name or "other"))
                variables[variable] = b.apply("add", step, host.cast(site.ranges[variable][0], I32))
            for digit in site.digits:
                solve(digit) if digit.others else None

            adds: dict[Op, Buffer] = dict(zip(term.copies, cells, strict=True))
            if split := site.split:
                first = b.apply("mul", variables[split.quotient], host.cast(self.context.on_host(split.divisor), I32))
                variables[split.axis] = b.apply("add", first, variables[split.remainder])
                for part, copy in term.parts.items():
                    substitute(term.code, {copy: b.cast(variables[part], copy.type)})
            mapping = self.thread_at(b, variables, term.code)
            pins = [variables[loop.counter] for loop in site.loops]
            _pin(b, term.code, mapping, pins, adds)

    def thread_at(self, b: Builder, variables: dict[Value, Value], code: Region) -> dict[Value, Value]:
        mapping: dict[Value, Value] = {}
        for variable, (block, _, threads) in self.addresses.axes.items():
            coordinate = b.cast(variables[variable], U32)
            own = code.params[self.launch.thread_index.index(variable)]
            mapping |= {block: b.apply("div", coordinate, threads), own: b.apply("rem", coordinate, threads)}
        return mapping

    def rest(self, b: Builder, owner: dict[Value, Value]) -> None:
        """What remains of the forward thread at the owner's own place."""
        ends = {pivot: self.host.apply("sub", self.addresses.extent(pivot), 1) for pivot in owner}
        with b.when(_all(b, [self.within(b, owner[pivot], (const(I64, 0), ends[pivot])) for pivot in owner])):
            mapping = self.thread_at(b, owner, self.launch.body)
            b.region.ops += [op.clone(mapping) for op in self.launch.body.ops]

    def deliver(self, b: Builder, site: AccessMap, cell: Buffer, owner: dict[Value, Value]) -> Accumulate:
        index = self.addresses.on_host(site.residue)
        for digit in site.digits:
            part = b.apply("mul", b.cast(owner[digit.pivot], I64), self.addresses.on_host(digit.stride))
            index = b.apply("add", part, index)
        total = b.add(Accumulate(site.op.buffer, index, b.load(cell, site.op.type)))
        total.span = site.op.span
        return total


def _read_before_written(ownership: Ownership) -> list[Buffer]:
    """The arrays of which each thread loads its own elements and only then writes them, as the reverse of `+=` does."""
    found, order = [], ownership.places.order
    for buffer, ops in accesses_by_buffer(ownership.launch.body).items():
        loads, writes = [op for op in ops if op.reads], [op for op in ops if op.writes]
        plain = loads and writes and buffer.space is Space.GLOBAL and all(isinstance(op, Load) for op in loads)
        if plain and order[loads[-1]] < order[ownership.places.outermost(writes[0])] and ownership.holds("owned", ops):
            found.append(buffer)
    return found


def _groups(sites: list[AccessMap]) -> list[list[AccessMap]]:
    """The sites that one forward thread reaches in one pass."""
    groups: dict[object, list[AccessMap]] = defaultdict(list)
    for site in sites:
        moves = frozenset((digit.pivot, digit.others, digit.shift) for digit in site.digits)
        groups[site.loops, site.split, moves, frozenset(site.certain.items()), *site.ranges.values()].append(site)
    return list(groups.values())


def _pivots(site: AccessMap) -> frozenset[Value]:
    return frozenset(digit.pivot for digit in site.digits)


def _coordinates(site: AccessMap) -> list[Value]:
    return [variable for variable in site.ranges if all(variable is not loop.counter for loop in site.loops)]


def _used(site: AccessMap) -> set[Value]:
    return {*_pivots(site), *(variable for digit in site.digits for variable, _ in digit.others)}


def _target(site: AccessMap) -> object:
    return site.op.buffer, frozenset((digit.pivot, digit.stride) for digit in site.digits), site.residue


def _all(b: Builder, conditions: list[Value]) -> Value:
    result: Value = TRUE
    for condition in conditions:
        result = b.apply("and", result, condition)
    return result


def _pin(b: Builder, code: Region, mapping: dict[Value, Value], pins: list[Value], adds: dict[Op, Buffer]) -> None:
    """Copies `code` with each of its loops at one pass, and with its sums going to cells."""
    for op in code.ops:
        b.span = op.span
        if isinstance(op, Accumulate):
            b.store(adds[op], b.apply("add", b.load(adds[op], op.type), mapping.get(op.value, op.value)))
        elif isinstance(op, Loop):
            mapping[op.counter] = b.cast(pins[0], op.counter.type)
            _pin(b, op.body, mapping, pins[1:], adds)
        elif isinstance(op, If):
            arms = []
            for arm in op.regions:
                with b.inside() as copy:
                    _pin(b, arm, mapping, pins, adds)
                    copy.yields = [mapping.get(value, value) for value in arm.yields]
                arms.append(copy)
            results = b.add(If(mapping.get(op.condition, op.condition), *arms)).results
            mapping.update(zip(op.results, results, strict=True))
        else:
            b.add(op.clone(mapping))
