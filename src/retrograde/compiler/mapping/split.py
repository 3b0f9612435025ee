"""Splits loops whose iterations are independent, and binds one part to neighbouring lanes or to more blocks.

The threads must not cooperate, nor read what the launch changes. What stands outside those loops is computed by
every part and added by the first. Each array that several parts add to becomes atomic.

    for (c = 0; c < n; ++c) s += f(c);      ->     for (c = lane % 4; c < n; c += 4) s += f(c);
    d_x[i] = s;                                    s = warp_sum<4>(s);  if (lane % 4 == 0) d_x[i] = s;
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import Places, carries_only_sums, merges, read_by, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.axes import Remapping, strip
from retrograde.compiler.mapping.coarsening_heuristics import FEW, LONG
from retrograde.compiler.memory.widths import WIDEST, divisible
from retrograde.ir.builder import Builder, rebuild, rebuild_inside_out
from retrograde.ir.core import Buffer, Const, Op, Region, Value, free_in, substitute
from retrograde.ir.launch import UNIT, Launch, volume
from retrograde.ir.ops import WARP, Access, Accumulate, Alloc, Apply, If, Loop, WarpSum
from retrograde.ir.types import I64
from retrograde.plan.schedule import Factors

_WANTED_FILLS = 8  # of the device, by the parts
_RUN = 4  # iterations whose loads are joined
_LIGHT = 150  # operations in an iteration that is worth repeating
_LINEAR = {"add": (0, 1), "sub": (0, 1), "select": (1, 2), "neg": (0,), "cast": (0,), "div": (0,), "mul": (0, 1)}


def split_loops(launch: Launch, seeds: set[Buffer], context: Context) -> bool | None:
    """Says whether several threads now read one of `seeds`, which the launch must then not zero. None if not split."""
    ops, changing = launch.body.walk(), written_in(launch.body.ops) - seeds
    if any(isinstance(op, Alloc) or changing.intersection(read_by(op)) for op in ops):
        return None
    if not all(isinstance(op, Accumulate) or op.operands[0] in seeds for op in ops if op.writes):
        return None
    free = [loop for loop in launch.body.find(Loop) if _order_free(loop, context)]
    for main in sorted(free, key=lambda loop: (isinstance(loop.count, Const), -len(loop.walk()))):
        splitter = _Splitter(launch, main, free, context)
        lanes = "split over lanes", main, splitter.propose_lanes, splitter.over_lanes
        blocks = "split over blocks", main, splitter.propose_blocks, splitter.over_blocks
        if context.attempt(*lanes) or context.attempt(*blocks):
            return any(isinstance(op, Access) and op.buffer in seeds for op in splitter.outside)
    return None


def _order_free(loop: Loop, context: Context) -> bool:
    return not loop.exits_early and loop.count in context.oracle.uniform and carries_only_sums(loop)


class _Splitter:
    """The factors are for `main`. The other `free` loops beside it are split with it."""

    def __init__(self, launch: Launch, main: Loop, free: list[Loop], context: Context) -> None:
        self.launch, self.main, self.context, self.host = launch, main, context, context.host
        self.places, self.loops = Places(launch.body), [main]
        for loop in free:
            if loop not in self.places.loops(main) and set(self.loops).isdisjoint([loop, *self.places.loops(loop)]):
                self.loops.append(loop)
        self.outside: list[Op] = []  # of the loops, once they are split

    def repeats_little(self, loops: Collection[Loop]) -> bool:
        """Whether the loops that each part would run in full are short, or hold one that is split."""
        related = {*Region(ops=loops).walk(), *(outer for loop in loops for outer in self.places.loops(loop))}
        repeated = [loop for loop in self.launch.body.find(Loop) if loop not in related]
        return all(self.context.is_few(loop.count, FEW) for loop in repeated)

    def propose_lanes(self) -> Factors | bool:
        """Where each thread goes along memory, lanes that go together coalesce."""
        context, loop, polynomials = self.context, self.main, Polynomials()
        accesses, thread, threads = loop.body.find(Access), self.launch.thread_index[0], self.launch.block[0]
        indices = [polynomials.of(op.index) for op in accesses]
        along = [index for index in indices if index.terms.get((loop.counter,)) == 1 and len(index.terms) > 1]
        along = [index for index in along if index.terms.get((thread,)) != 1]
        adds = bool(loop.body.find(Accumulate))
        apart = any(thread in index.atoms for index in along)  # each lane has a row of its own
        if 2 * len(along) <= len(indices) or not isinstance(threads, Const) or not (adds or apart):
            return False
        # Each lane takes a run of iterations, if their accesses can then be joined.
        run = WIDEST // min(op.type.size for op in accesses)
        wide = context.allows("vectorise") and context.request.aligned and run <= _RUN and not loop.body.find(If)
        wide = wide and context.divides(run, loop.count) and not context.is_few(loop.count, run)
        if not wide or not all(divisible(index - Polynomial.of(loop.counter), run, context) for index in along):
            run = 1
        sizes = (size for size in (WARP, 16, 8, 4, 2) if threads.value % size == 0 and size * run >= 4)
        # Past a cache line, more lanes help only atomics. Fewer leave a block more rows to share.
        sizes = (size for size in sizes if adds or size * run <= WARP)
        lanes = next((size for size in sizes if not context.is_few(loop.count, size * run - 1)), 0)
        return bool(lanes) and self.repeats_little(self.loops) and {"lanes": lanes, "run": run}

    def over_lanes(self, lanes: int, run: int) -> bool:
        launch, threads = self.launch, self.launch.block[0]
        if not isinstance(threads, Const) or threads.value % lanes or not self.context.divides(run, self.main.count):
            return False
        axes = Remapping(launch, self.context)
        parts = axes.new(lanes)
        blocks, own = axes.split(axes.fuse(axes.grid[0], axes.block[0]), int(threads.value) // lanes)
        axes.bind([blocks, *axes.grid[1:]], [axes.fuse(own, parts), *axes.block[1:]])
        if not axes.fits():
            return False

        def share(b: Builder, part: Value, runs: Value) -> tuple[Value, Value]:
            return part, b.apply("trips", part, runs, lanes)

        for b, part in self.divide(axes.remap().of[parts], self.loops, run, lanes, share, set()):
            at, totals = b.region.ops.index(part) + 1, [WarpSum(row.result, lanes) for row in part.carried()]
            substitute(launch.body, {total.operands[1]: total.result for total in totals})
            b.region.ops[at:at] = totals
        return True

    def sharing(self) -> tuple[list[Loop], set[Value]] | None:
        """The loops to split over blocks, which cannot add up their sums before they use them, and `_shares`."""
        for loops in self.loops, [self.main]:
            if (shares := _shares(self.launch.body, loops)) is not None:
                return loops, shares
        return None

    def threads(self) -> Value:
        host, launch = self.host, self.launch
        return host.apply(
            "mul", *(volume(host, [host.cast(n, I64) for n in each]) for each in (launch.grid, launch.block))
        )

    def propose_blocks(self) -> Factors | bool:
        """Where few threads each loop for long."""
        context, count, found = self.context, self.main.count, self.sharing()
        if (
            not found
            or context.is_few(count, 4 * LONG - 1)
            or not context.is_few(self.threads(), context.target.threads)
        ):
            return False
        wide = context.allows("vectorise") and len(self.main.walk()) <= _LIGHT and context.divides(_RUN, count)
        return self.repeats_little(found[0]) and {"fewest": LONG, "run": _RUN if wide else 1}

    def over_blocks(self, fewest: int, run: int) -> bool:
        """Each part has at least the `fewest` iterations."""
        launch, context, host, found = self.launch, self.context, self.host, self.sharing()
        if not found or UNIT not in launch.grid[1:] or not context.divides(run, self.main.count):
            return False
        count = host.apply("div", host.cast(context.on_host(self.main.count), I64), run, name="runs")
        wanted = host.apply("trips", 0, _WANTED_FILLS * context.target.threads, host.apply("max", self.threads(), 1))
        stretch = host.apply("trips", 0, count, host.apply("min", host.apply("max", wanted, 2), 1 << 15))
        many = host.apply("max", host.apply("trips", 0, count, host.apply("max", stretch, -(-fewest // run))), 1)
        axes = Remapping(launch, context)
        grid, parts = list(axes.grid), axes.new(many)
        grid[launch.grid.index(UNIT, 1)] = parts
        axes.bind(grid, axes.block)

        def share(b: Builder, part: Value, runs: Value) -> tuple[Value, Value]:
            length = host.apply("trips", 0, context.on_host(runs), host.cast(many, runs.type), name="stretch")
            first = b.apply("mul", part, length)
            beyond = len(found[0]) > 1  # another loop may have too few iterations for every part
            return first, b.apply(
                "min", b.apply("trips", first, runs, 1) if beyond else b.apply("sub", runs, first), length
            )

        self.divide(axes.remap().of[parts], found[0], run, 1, share, found[1])
        return True

    def divide(
        self,
        part: Value,
        loops: list[Loop],
        run: int,
        step: int,
        share: Callable[[Builder, Value, Value], tuple[Value, Value]],
        shares: set[Value],
    ) -> list[tuple[Builder, Loop]]:
        """`share` gives a part's first run of iterations and their number. Gives each new loop, and where it is."""
        body, inside, replaced, found = self.launch.body, set(Region(ops=loops).walk()), dict[Value, Value](), []
        part.name = "part" if part.op else part.name
        self.outside = [op for op in body.walk() if op not in inside]
        _count_once(body, shares, part, inside)
        several = [op for op in body.find(Accumulate) if op.value in shares or (op in inside and op.how == "add")]
        racing = {op.buffer for op in body.find(Accumulate) if op.how == "atomic" or op in several}
        for term in body.find(Accumulate):
            term.how = "atomic" if term.buffer in racing else term.how
        once = {op for op in self.outside if isinstance(op, Accumulate) and op.value not in shares}
        for b, op in rebuild(body):
            if op in once:
                b.add(If(b.apply("eq", part, 0), Region(ops=[op])))
            elif isinstance(op, Loop) and op in loops:
                own = run if self.context.divides(run, op.count) else 1
                runs = b.apply("div", op.count, own)
                state = [v if v in shares else _first_only(b, part, v) for v in op.operands[2:]]
                new = b.add(strip(op, *share(b, b.cast(part, runs.type), runs), state, step=step, run=own))
                replaced.update(zip(op.results, [op.count, *new.results[1:]], strict=True))
                found.append((b, new))
            else:
                b.add(op)
        substitute(body, replaced)
        return found


def _first_only(b: Builder, part: Value, value: Value) -> Value:
    return b.apply("select", b.apply("eq", part, 0), value, 0)


def _shares(body: Region, loops: list[Loop]) -> set[Value] | None:
    """The values outside `loops` that are linear in their sums, so that each part may compute its own share.

    None if the sums are used in any other way. Whether an adjoint is alive only masks what is computed from it.
    """
    shares, inside = {value for loop in loops for value in loop.results[1:]}, set(Region(ops=loops).walk())
    outside, known = [op for op in body.walk() if op not in inside], -1
    while known < len(shares):  # a loop around them carries shares back
        known = len(shares)
        for op in outside:
            shares.update(value for value, sources in merges(op) if not shares.isdisjoint(sources))
            held = [position for position, value in enumerate(op.operands) if value in shares]
            if not held or isinstance(op, Accumulate | Loop) or (isinstance(op, Apply) and op.function == "alive"):
                continue
            if not isinstance(op, Apply) or not op.result.type.is_float:
                return None
            if not set(held) <= set(_LINEAR.get(op.function, ())) or (op.function, held) == ("mul", [0, 1]):
                return None
            shares.add(op.result)
    return shares if all(shares.isdisjoint([*free_in(loop.body.ops), *loop.body.yields]) for loop in loops) else None


def _count_once(body: Region, shares: set[Value], part: Value, skipped: set[Op]) -> None:
    """Whatever is added to a share, or stands in its place, counts in the first part only."""

    def masked(b: Builder, result: Value, value: Value) -> Value:
        return _first_only(b, part, value) if result in shares and value not in shares else value

    for b, op in rebuild_inside_out(body):
        if isinstance(op, Apply) and op.function in ("add", "sub", "select"):
            op.operands[-2:] = [masked(b, op.result, value) for value in op.operands[-2:]]
        elif op.regions and op not in skipped:
            for region in op.regions:
                region.yields = [*map(partial(masked, Builder(region, op.span)), op.results, region.yields)]
            if isinstance(op, Loop):
                op.operands[2:] = map(partial(masked, b), op.results[1:], op.operands[2:])
        b.add(op)
