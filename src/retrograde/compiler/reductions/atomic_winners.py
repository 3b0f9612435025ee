"""Gives the slope of an atomic maximum or minimum to its winners, who share it equally.

The winners are known only once every thread has had its turn. For shared memory, the code round the atomic runs again
after the next barrier: to note the final values, to count the winners, and to credit them. For an output, two
launches of the forward on private copies find the final values and the counts.

    atomicMax(&y[i], v);   ->   if (v == y_final[i]) atomicAdd(&y[i], v / y_winners[i]);
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity, walk_outside_custom
from retrograde.compiler.analysis.flow import Places, accesses_by_buffer, read_by, written_in
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.pairs import unmask
from retrograde.compiler.context import Context
from retrograde.compiler.memory.shadows import Arrays, for_each
from retrograde.compiler.passes.atomic_extrema import AtomicExtremum
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.prepare import tidy
from retrograde.compiler.residuals.reloads import privatise
from retrograde.errors import SourceError
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Op, Region, Space, Value, clone_region, const, remove, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Alloc, Atomic, Barrier, Copy, Custom, Store
from retrograde.ir.types import I32, UNSIGNED, Scalar
from retrograde.plan.request import Request

_IN_ITS_OWN_KERNEL = "Use the result in a later launch, or find it in shared memory."


class Contest(NamedTuple):
    """An output whose elements are atomic extrema."""

    output: Buffer
    type: Scalar
    final: Buffer
    winners: Buffer
    start_competes: bool  # what the caller put there; it does not if the kernel stores a start of its own
    finding: Launch
    counting: Launch


def credit_winners(launch: Launch, request: Request) -> list[Contest]:
    """`launch` must hold only what the seeded outputs depend on."""
    body = launch.body
    if not body.find(AtomicExtremum):
        return []
    named = [launch.arguments[position] for position in request.named]
    outputs = [argument for argument in named if isinstance(argument, Buffer)]
    activity = Activity(body, named, outputs, differentiable_operands)
    active = [
        op for op in walk_outside_custom(body) if isinstance(op, AtomicExtremum) and (op.buffer, op.type) in activity
    ]
    of_outputs = [op for op in active if op.buffer.space is not Space.SHARED]
    _require_repeatable(body, of_outputs, activity)
    _credit_in_block(launch, [op for op in active if op.buffer.space is Space.SHARED])
    contests = [_contest(launch, buffer) for buffer in dict.fromkeys(op.buffer for op in of_outputs)]
    for contest in contests:
        _credit_in_grid(body, contest)
    tidy(body, outputs.__contains__)
    return contests


def _same(b: Builder, x: Value, y: Value) -> Value:
    both_nan = b.apply("and", b.apply("ne", x, x), b.apply("ne", y, y))
    return b.apply("or", b.apply("eq", x, y), both_nan, name="wins")


def _without_slope(b: Builder, value: Value) -> Value:
    return b.apply("with_slope", value, 0)


def _for_winners(body: Region, finals: dict[Buffer, Buffer], build: Callable[[Builder, Access], object]) -> None:
    """Replaces each extremum on these arrays by `build`'s code, which runs where its value is the final one."""

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, AtomicExtremum) or op.buffer not in finals:
            return None
        with b.when(_same(b, op.value, b.load(finals[op.buffer], op.type, op.index))):
            build(b, op)
        return [op.value]

    rewrite(rule, body)


def _count(b: Builder, op: Access, winners: Buffer) -> None:
    b.add(Atomic("atomicAdd", winners, op.index, [const(I32, 1)]))


def _share(b: Builder, op: Access, winners: Buffer) -> Value:
    return b.apply("div", op.value, b.cast(b.load(winners, I32, op.index), op.type))


# In shared memory


def _credit_in_block(launch: Launch, extrema: Sequence[AtomicExtremum]) -> None:
    places, tiles = Places(launch.body), {op.buffer: op.type for op in extrema}
    finals = {tile: _beside(launch, tile, "final", type) for tile, type in tiles.items()}
    winners = {tile: _beside(launch, tile, "winners", I32) for tile in tiles}

    def note(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, AtomicExtremum):
            return None
        b.store(finals[op.buffer], _without_slope(b, b.load(op.buffer, op.type, op.index)), op.index)
        b.store(winners[op.buffer], const(I32, 0), op.index)
        return [op.value]

    def count(b: Builder, op: Access) -> None:
        _count(b, op, winners[op.buffer])
        b.store(op.buffer, b.load(finals[op.buffer], op.type, op.index), op.index)  # its start has lost

    def credit(b: Builder, op: Access) -> None:
        nothing = b.apply("with_slope", -0.0, _share(b, op, winners[op.buffer]))
        b.add(Atomic("atomicAdd", op.buffer, op.index, [nothing]))

    phases: dict[tuple[Region, Op], dict[Op, None]] = {}
    for op in extrema:
        region, statement, barrier = _next_barrier(launch.body, places, op)
        phases.setdefault((region, barrier), {})[statement] = None
    for (region, barrier), statements in phases.items():
        start, end = min(map(region.ops.index, statements)), region.ops.index(barrier)
        noting = _repeated(list(statements), extrema, written_in(region.ops[start:end]))
        counting, crediting = clone_region(noting, {}), clone_region(noting, {})
        rewrite(note, noting)
        _for_winners(counting, finals, count)
        _for_winners(crediting, finals, credit)
        region.ops[end + 1 : end + 1] = [op for each in (noting, counting, crediting) for op in (*each.ops, Barrier())]

    def only_find(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, AtomicExtremum) or op not in extrema:
            return None
        bits = b.apply("bitcast", _without_slope(b, op.value), type=UNSIGNED[op.type.size])
        on_words = b.add(op.clone({op.value: bits}))  # which no derivative passes through
        on_words.type = on_words.result.type = bits.type
        return [op.value]

    rewrite(only_find, launch.body)


def _beside(launch: Launch, tile: Buffer, role: str, type: Scalar) -> Buffer:
    """A new shared array, with room for an element for each of `tile`'s."""
    twin = Buffer(f"{tile.name}_{role}", Space.SHARED, type, tile.size, alignment=type.size)
    launch.blocks.body.ops.insert(-1, Alloc(twin, None if tile.size else launch.shared_bytes))
    return twin


def _next_barrier(body: Region, places: Places, op: AtomicExtremum) -> tuple[Region, Op, Op]:
    """The barrier that is sure to come first after `op`, with its region and the statement there that holds `op`."""
    regions = [body, *(region for _, region in places.around[op])]
    statements = [*(outer for outer, _ in places.around[op]), op]
    for region, statement in reversed(list(zip(regions, statements, strict=True))):
        onwards = region.ops[region.ops.index(statement) :]
        if first := next((each for each in onwards if Region(ops=[each]).find(Barrier)), None):
            if isinstance(first, Barrier):
                return region, statement, first
            break
    cause = f"the winners of this {op.function} are not known until a __syncthreads, and none is sure to follow it"
    raise SourceError(op.span, cause, "Put one straight after the loop or the branch that holds it.")


def _repeated(statements: Sequence[Op], extrema: Sequence[AtomicExtremum], changing: set[Buffer]) -> Region:
    """A copy of as much of `statements` as leads to `extrema`."""
    mapping: dict[Value, Value] = {}
    again = Region(ops=[op.clone(mapping) for op in statements])
    copies, used = {mapping[op.result].op for op in extrema if op.result in mapping}, set(used_in(again.ops))
    remove(again, {op for op in again.find(Access) if op.writes and op not in copies and used.isdisjoint(op.results)})
    prune(again, {op.buffer for op in extrema}.__contains__, reports=False)
    for op in again.walk():
        if not isinstance(op, AtomicExtremum) and (changed := changing.intersection(read_by(op))):
            cause = f"'{changed.pop().name}' changes while an atomic maximum or minimum depends on it"
            advice = (
                "Each value must be found again to see if it won. Do not test the maximum so far before the atomic."
            )
            raise SourceError(op.span, cause, advice)
    return again


# In an output


def _require_repeatable(body: Region, extrema: Sequence[AtomicExtremum], activity: Activity) -> None:
    places, accesses = Places(body), accesses_by_buffer(body)
    in_calls = {op for call in body.find(Custom) for op in call.walk()}
    for op in extrema:
        start = places.order[places.outermost(op)]
        for other in accesses[op.buffer]:
            is_start = isinstance(other, Store) and places.order[other] < start
            if other in in_calls or other.type is not op.type or not (is_start or isinstance(other, AtomicExtremum)):
                cause = f"'{op.buffer.name}' is used here while threads take its {op.function}"
                raise SourceError(other.span, cause, _IN_ITS_OWN_KERNEL)
        sources = activity.upstream([op.value])
        for other in body.find(Atomic):
            if other.adds and (other.buffer, other.type) in sources and other.type.is_float:
                cause = (
                    f"this sum may round differently each time, so the winner of {op.function} cannot be found again"
                )
                raise SourceError(other.span, cause, "Store the sums, and take their maximum in a later launch.")


def _contest(launch: Launch, output: Buffer) -> Contest:
    accesses = accesses_by_buffer(launch.body)[output]
    type = accesses[0].type
    final, winners = (
        Buffer(f"{output.name}_final", Space.GLOBAL, type),
        Buffer(f"{output.name}_winners", Space.GLOBAL, I32),
    )
    finding = launch.clone(f"{launch.blocks.name}_find_{output.name}", {output: final})
    counting = launch.clone(f"{launch.blocks.name}_count_{output.name}", {})
    _for_winners(counting.body, {output: final}, lambda b, op: _count(b, op, winners))
    for each, result in (finding, final), (counting, winners):
        dissolve_custom_calls(each.body)
        unmask(each.body, Region())
        tidy(each.body, {result}.__contains__)
    return Contest(output, type, final, winners, all(op.reads for op in accesses), finding, counting)


def _credit_in_grid(body: Region, contest: Contest) -> None:
    output, winners = contest.output, contest.winners

    def credit(b: Builder, op: Access) -> None:
        b.add(Atomic("atomicAdd", output, op.index, [_share(b, op, winners)]))

    def start(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Store) or op.buffer is not output:
            return None
        stays = b.apply("eq", b.load(winners, I32, op.index), 0)
        return b.store(output, b.apply("select", stays, op.value, 0), op.index).results

    rewrite(start, body)
    _for_winners(body, {output: contest.final}, credit)


def contest_launches(contests: Sequence[Contest], arrays: Arrays, context: Context) -> Iterator[Launch]:
    """Those to run before the gradient. Each must join the plan before the next is asked for."""
    for contest in contests:
        yield from _launches(contest, arrays, context)


def _launches(contest: Contest, arrays: Arrays, context: Context) -> Iterator[Launch]:
    output, type, final, winners, host = contest.output, contest.type, contest.final, contest.winners, context.host
    named = next(each for each in arrays.named if each.primal is output)
    size = arrays.size(output)
    length = host.apply("div", size, type.size)

    def start_wins(b: Builder, index: Value) -> Value:
        wins = _same(b, b.load(output, type, index), b.load(final, type, index))
        return b.cast(wins, I32) if contest.start_competes else const(I32, 0)

    def count_start(b: Builder, index: Value) -> None:
        b.store(winners, start_wins(b, index), index)

    def credit_start(b: Builder, index: Value) -> None:
        own, count = start_wins(b, index), b.load(winners, I32, index)
        with b.when(b.apply("lt", own, count)):
            share = b.apply("div", b.load(named.adjoint, type, index), b.cast(count, type))
            b.store(named.adjoint, b.apply("select", b.apply("eq", own, 1), share, 0), index)

    def on_copies(launch: Launch) -> Launch:
        arrays.copies = privatise([launch.body], launch.arguments)
        arrays.copy_arguments([launch])
        return launch

    host.add(Copy(context.allocate(final, size), output, size))
    context.allocate(winners, host.apply("mul", length, I32.size))
    context.note("private copy", output)
    yield on_copies(contest.finding)
    for_each(context, f"start_{winners.name}", length, count_start)
    yield on_copies(contest.counting)
    if named.returned or not context.request.fresh:
        arrays.afterwards.append(lambda: for_each(context, f"share_{output.name}", length, credit_start))
