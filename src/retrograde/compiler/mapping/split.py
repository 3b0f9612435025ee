"""Spreads a loop whose passes are independent over more threads: neighbouring lanes, or more blocks."""

from __future__ import annotations

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import Places, merges, read_by, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.memory.widths import WIDEST, divisible
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Op, Region, Value, const, regions_in, substitute
from retrograde.ir.launch import UNIT, Launch, volume
from retrograde.ir.ops import WARP, Access, Accumulate, Alloc, Apply, If, Loop, WarpSum
from retrograde.ir.types import I32, I64, U32

_ENOUGH_THREADS = 1 << 18  # about as many as a large GPU holds
_WANTED_THREADS = 1 << 21
_RUN = 4  # passes whose loads are joined
_LIGHT = 150  # operations in a pass that is worth repeating
FEWEST_PASSES = 64  # that a part is worth starting for


def split_loop(launch: Launch, seeds: set[Buffer], context: Context) -> bool:
    """Says whether it did. The launch must then not zero `seeds`, which several threads now read."""
    loops = launch.body.find(Loop)
    if len(loops) != 1 or launch.body.find(Alloc) or not _order_free(loops[0], context):
        return False
    changing = written_in(launch.body.ops) - seeds
    ops = list(launch.body.walk())
    if any(changing.intersection(read_by(op)) for op in ops):
        return False
    if not all(isinstance(op, Accumulate) or op.operands[0] in seeds for op in ops if op.writes):
        return False
    return _over_lanes(launch, loops[0], context) or _over_blocks(launch, loops[0], context)


def _order_free(loop: Loop, context: Context) -> bool:
    """Whether the loop carries nothing but running sums."""
    if loop.exits_early or loop.count not in context.oracle.uniform:
        return False
    sum_of = {row.param: row.param for row in loop.carried()}  # the parameter that each partial sum grew from

    def visit(region: Region) -> bool:
        for op in region.ops:
            held = [position for position, value in enumerate(op.operands) if value in sum_of]
            if not all(map(visit, op.regions)):
                return False
            choices = [(op.result, op.operands[1:])] if isinstance(op, Apply) and op.function == "select" else []
            for value, sources in [*merges(op), *choices]:
                roots = {sum_of.get(source) for source in sources}
                if len(roots) > 1:
                    return False
                sum_of.update((value, root) for root in roots if root)
            if held and not choices:
                if not isinstance(op, Apply) or (op.function, held) not in (("add", [0]), ("add", [1]), ("sub", [0])):
                    return False
                sum_of[op.result] = sum_of[op.operands[held[0]]]
        return True

    return visit(loop.body) and all(
        row.param.type.is_float and sum_of.get(row.next) is row.param for row in loop.carried()
    )


def _place(launch: Launch, loop: Loop) -> tuple[Region, list[Op], list[Op]]:
    """The region that holds the loop, and what stands before and after it there."""
    around = Places(launch.body).around[loop]
    region = around[-1][1] if around else launch.body
    position = region.ops.index(loop)
    return region, region.ops[:position], region.ops[position + 1 :]


def _take_part(b: Builder, loop: Loop, count: Value, first: Value, step: Value, leads: Value) -> None:
    """Makes the loop run `count` of its passes, and only the leading part start from what its sums held."""
    start = Builder(span=loop.span)
    counter, loop.body.params[0] = loop.counter, loop.counter.fresh()
    original = start.apply("add", first, start.apply("mul", loop.counter, step), name=counter.name)
    substitute(loop.body, {counter: original})
    loop.body.ops[:0] = start.region.ops
    loop.counter.name, loop.descending, loop.mirror = "step", False, None
    loop.operands[0] = count
    loop.operands[2:] = [b.apply("select", leads, init, 0) for init in loop.operands[2:]]
    b.add(loop)
    for op in loop.body.find(Accumulate):
        op.how = "atomic" if op.how == "add" else op.how


def _in_runs(loop: Loop, length: int) -> None:
    """Makes each pass do `length` of them."""
    b, carried = Builder(span=loop.span), loop.body.params[1:]
    first = b.apply("mul", loop.counter, length)
    for offset in range(length):
        counter = b.apply("add", first, offset, name=loop.counter.name)
        mapping = dict(zip(loop.body.params, [counter, *carried], strict=True))
        b.region.ops += [op.clone(mapping) for op in loop.body.ops]
        carried = [mapping.get(value, value) for value in loop.body.yields[1:]]
    loop.body.ops, loop.body.yields[1:] = b.region.ops, carried


def _only_when(body: Region, ops: set[Op], leads: Value) -> None:
    for region in regions_in(body):
        region.ops = [If(leads, Region(ops=[op])) if op in ops else op for op in region.ops]


def _over_lanes(launch: Launch, loop: Loop, context: Context) -> bool:
    """Where each thread walks along memory, lanes that walk together coalesce."""
    host, oracle, polynomials = context.host, context.oracle, Polynomials()
    accesses, threads = loop.body.find(Access), launch.block[0]
    indices = [polynomials.of(op.index) for op in accesses]
    walking = [index for index in indices if index.terms.get((loop.counter,)) == 1 and len(index.terms) > 1]
    walking = [index for index in walking if index.terms.get((launch.thread_index[0],)) != 1]
    adds = bool(loop.body.find(Accumulate))
    apart = any(launch.thread_index[0] in index.atoms for index in walking)  # each lane has a row of its own
    if 2 * len(walking) <= len(indices) or not isinstance(threads, Const) or not (adds or apart):
        return False
    # Each lane takes a run of passes, if their accesses can then be joined.
    run = WIDEST // min(op.type.size for op in accesses)
    starts = [index - Polynomial.of(loop.counter) for index in walking]
    wide = context.uses("wide") and context.request.aligned and run <= 4 and not loop.body.find(If)
    wide = wide and oracle.holds(host.apply("eq", host.apply("rem", context.on_host(loop.count), run), 0))
    if not wide or context.is_few(loop.count, run) or not all(divisible(start, run, context) for start in starts):
        run = 1
    sizes = (size for size in (WARP, 16, 8, 4, 2) if threads.value % size == 0 and size * run >= 4)
    # Past a cache line, more lanes help only atomics. Fewer leave a block more rows to share.
    sizes = (size for size in sizes if adds or size * run <= WARP)
    parts = next((size for size in sizes if not context.is_few(loop.count, size * run - 1)), 0)
    blocks = host.apply("mul", host.cast(launch.grid[0], I64), parts)
    if not parts or not oracle.at_most(blocks, I32.highest):
        return False
    context.note("loop", loop.span, f"its passes are independent: {parts} neighbouring lanes share them")

    start, block, thread = Builder(), launch.block_index[0].fresh(), launch.thread_index[0].fresh()
    first = start.apply("mul", block, int(threads.value) // parts)
    coordinate = start.apply("add", first, start.apply("div", thread, parts))
    part = start.apply("cast", start.apply("rem", thread, parts), type=loop.count.type, name="part")
    leads = start.apply("eq", part, 0)
    old = {launch.block_index[0]: "div", launch.thread_index[0]: "rem"}
    substitute(launch.body, {index: start.apply(function, coordinate, threads) for index, function in old.items()})
    launch.block_index[0], launch.thread_index[0], launch.grid[0] = block, thread, host.cast(blocks, U32)

    inside = set(loop.walk())
    _only_when(launch.body, {op for op in launch.body.find(Accumulate) if op not in inside}, leads)
    region, before, after = _place(launch, loop)
    b, step = Builder(Region(ops=before), loop.span), const(part.type, parts)
    runs = b.apply("div", loop.count, run)
    if run > 1:
        _in_runs(loop, run)
    _take_part(b, loop, b.apply("trips", part, runs, step), part, step, leads)
    totals = {row.result: b.add(WarpSum(row.result, parts)).result for row in loop.carried()}
    rest = Region(ops=after, yields=region.yields)
    substitute(rest, totals)
    region.ops, region.yields = b.region.ops + rest.ops, rest.yields
    launch.body.ops[:0] = start.region.ops
    return True


def _over_blocks(launch: Launch, loop: Loop, context: Context) -> bool:
    """Where few threads each loop for long, more blocks take a stretch each, and add their shares atomically."""
    host, oracle = context.host, context.oracle
    threads = host.apply(
        "mul", volume(host, [host.cast(e, I64) for e in launch.grid]), host.cast(volume(host, launch.block), I64)
    )
    axis = next((axis for axis in (1, 2) if launch.grid[axis] is UNIT), None)
    shares = _shares(launch.body, loop)
    if axis is None or shares is None or context.is_few(loop.count, 4 * FEWEST_PASSES - 1):
        return False
    if not context.is_few(threads, _ENOUGH_THREADS):
        return False
    context.note("loop", loop.span, "its passes are independent: more blocks share them, to fill the device")

    # Runs of passes let their loads join.
    wide = context.uses("wide") and sum(1 for _ in loop.walk()) <= _LIGHT
    run = (
        _RUN if wide and oracle.holds(host.apply("eq", host.apply("rem", context.on_host(loop.count), _RUN), 0)) else 1
    )
    count = host.apply("div", host.cast(context.on_host(loop.count), I64), run, name="runs")
    wanted = host.apply("trips", 0, _WANTED_THREADS, host.apply("max", threads, 1))
    stretch = host.apply("max", host.apply("trips", 0, count, host.apply("min", wanted, 1 << 15)), FEWEST_PASSES // run)
    launch.grid[axis] = host.cast(host.apply("trips", 0, count, stretch), U32)
    start = Builder()
    part, length = start.cast(launch.block_index[axis], loop.count.type), host.cast(stretch, loop.count.type)
    length.name, leads = "stretch", start.apply("eq", part, 0)

    inside = set(loop.walk())
    outside = [op for op in launch.body.find(Accumulate) if op not in inside]
    for op in outside:
        op.how = "atomic" if op.value in shares else op.how
    _mask_the_rest(launch.body, shares, leads, inside)
    _only_when(launch.body, {op for op in outside if op.value not in shares}, leads)
    region, before, after = _place(launch, loop)
    b = Builder(Region(ops=before), loop.span)
    first = b.apply("mul", part, length)
    if run > 1:
        _in_runs(loop, run)
    remaining = b.apply("sub", host.cast(count, first.type), first)
    _take_part(b, loop, b.apply("min", remaining, length), first, const(part.type, 1), leads)
    region.ops = b.region.ops + after
    launch.body.ops[:0] = start.region.ops
    return True


_LINEAR = {"add": (0, 1), "sub": (0, 1), "select": (1, 2), "neg": (0,), "cast": (0,), "div": (0,), "mul": (0, 1)}


def _shares(body: Region, loop: Loop) -> set[Value] | None:
    """The values after the loop that are linear in its sums, so that each part may compute its own share.

    None if the sums are used in any other way. Whether an adjoint is alive only masks what is computed from it.
    """
    shares, inside = set(loop.results[1:]), set(loop.walk())

    def visit(region: Region) -> bool:
        for op in (op for op in region.ops if op not in inside):
            held = [position for position, value in enumerate(op.operands) if value in shares]
            if not all(map(visit, op.regions)):
                return False
            shares.update(value for value, sources in merges(op) if not shares.isdisjoint(sources))
            if not held or isinstance(op, Accumulate):
                continue
            if not isinstance(op, Apply):
                return False
            if op.function == "alive":
                continue
            linear = set(held) <= set(_LINEAR.get(op.function, ())) and (op.function, held) != ("mul", [0, 1])
            if not linear or not op.result.type.is_float:
                return False
            shares.add(op.result)
        return True

    return shares if visit(body) else None


def _mask_the_rest(body: Region, shares: set[Value], leads: Value, skipped: set[Op]) -> None:
    """Whatever is added to a share counts in the leading part only."""

    def masked(b: Builder, value: Value) -> Value:
        return value if value in shares else b.apply("select", leads, value, 0)

    for region in regions_in(body):
        ops, region.ops = region.ops, []
        for op in ops:
            if isinstance(op, Apply) and op.function in ("add", "sub", "select") and op.result in shares:
                op.operands[-2:] = [masked(Builder(region, op.span), value) for value in op.operands[-2:]]
            for arm in op.regions if isinstance(op, If) and op not in skipped else ():
                pairs = zip(op.results, arm.yields, strict=True)
                arm.yields = [masked(Builder(arm, op.span), v) if result in shares else v for result, v in pairs]
            region.ops.append(op)
