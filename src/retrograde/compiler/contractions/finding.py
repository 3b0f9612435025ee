"""Which of a loop's sums are contractions, and whether tiled products would clearly make their gradients faster."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.analysis.flow import Places, cooperates, reachable, read_by, written_in
from retrograde.compiler.context import Context
from retrograde.compiler.contractions.axes import Contraction, Group, ProductSpace
from retrograde.compiler.contractions.formulas import Formula, Formulas, NoContractionError
from retrograde.compiler.contractions.lattices import fold
from retrograde.compiler.contractions.partial_sums import over_lanes
from retrograde.compiler.contractions.sums import Addend, SumAlgebra
from retrograde.compiler.contractions.tiling import size_of
from retrograde.compiler.contractions.tracing import BlockTrace, Cell, needs_lockstep, type_of
from retrograde.ir.core import Op, Space, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Load, Loop, MatrixProduct, applied
from retrograde.ir.types import BOOL, I32, I64, computed_as
from retrograde.plan.guards import Guard

_FEWEST_LINES = 16  # rows, columns and addends. With fewer, most of a tile would be empty
_LEAST_WORK = 64  # multiply-adds for each thread that the device holds, to pay for more launches
_MOST_BYTES = 1 << 32  # of an operand, so that 32 bits index it
_MOST_SUMS = 1 << 30
_MULTIPLIES = ("mul", "fma", "fmaf", "__fmaf_rn")


class FoundSum(NamedTuple):
    """Each of a thread's `cells` adds one of the contraction's sums."""

    cells: Sequence[Cell]
    contraction: Contraction
    lane: Formula | None = None  # if a group of threads share each sum. It is then the first one's


def looks_promising(loop: Loop, activity: Activity) -> bool:
    """Whether a derivative passes through a product of loaded floats, and the loop keeps something."""
    keeps = any(row.result in activity for row in loop.carried())
    keeps |= any(buffer.space is Space.LOCAL for buffer in written_in([loop]))
    return keeps and not loop.exits_early and any(multiplies(op, activity) for op in loop.walk())


def multiplies(op: Op, activity: Activity) -> bool:
    def sources(value: Value) -> list[Value]:
        inner = value.op
        return (
            [*(inner.operands if isinstance(inner, Apply) else ()), *(v for arm in inner.regions for v in arm.yields)]
            if isinstance(inner, Apply | If)
            else []
        )

    if not op.results or op.result not in activity:
        return False
    factors = (applied(op.result, *_MULTIPLIES) or [])[:2]
    loads = [{v for v in reachable([factor], sources) if isinstance(v.op, Load)} for factor in factors]
    return isinstance(op, MatrixProduct) or (len(loads) == 2 and all(loads) and loads[0] != loads[1])


def find_sums(launch: Launch, loop: Loop, formulas: Formulas, activity: Activity, context: Context) -> list[FoundSum]:
    """A cell is in none of them, or else in one for each kind of product that it adds."""
    if context.oracle.inputs is None:
        return []
    try:
        trace = BlockTrace(launch, loop, SumAlgebra(formulas), context.oracle)
        kinds = {cell: by_kind(addends) for cell, addends in trace.addends().items()}
    except NoContractionError:
        return []
    alike: dict[Hashable, list[Cell]] = defaultdict(list)
    for cell, own in kinds.items():
        if (cell[:2] if isinstance(cell, tuple) else cell) in activity:
            alike[type_of(cell), *((kind, len(addends)) for kind, addends in own.items())].append(cell)
    found = []
    for cells in alike.values():
        try:
            sums = [[kinds[cell][kind] for cell in cells] for kind in kinds[cells[0]]]
            type = computed_as(type_of(cells[0]))
            contractions = [product_space(launch, trace, each, context).contraction(type) for each in sums]
            for left, right, batches, rows, columns, summed in contractions:
                require_legal(launch, [left, right], (*batches, *rows, *columns), summed, context)
        except NoContractionError:
            continue
        for each in contractions:
            shared = cooperates(launch.threads) and over_lanes(launch, loop, cells, each, formulas, context.oracle)
            found.append(FoundSum(cells, *shared) if shared else FoundSum(cells, each))
    return found


def by_kind(addends: Sequence[Addend]) -> dict[Hashable, list[Addend]]:
    kinds: dict[Hashable, list[Addend]] = defaultdict(list)
    for addend in addends:
        kinds[addend.loops, *((factor[0].type, factor[0].arrays) for factor in addend.factors)].append(addend)
    return kinds


def product_space(
    launch: Launch, trace: BlockTrace, sums: Sequence[Sequence[Addend]], context: Context
) -> ProductSpace:
    formulas, space = trace.formulas, ProductSpace(trace.formulas, context.oracle)
    space.factors, axes = fold(formulas, sums, launch.thread_index, trace.shape)
    for index, extent in zip([*launch.block_index, *launch.thread_index], [*launch.grid, *launch.block], strict=True):
        space.add_axis(formulas.leaf(index), formulas.leaf(extent), (formulas.leaf(index),))
    for outer, arm in trace.around:
        if isinstance(outer, If):
            test = trace.test(outer.condition)
            facts = test.if_true if arm is outer.regions[0] else test.if_false
            space.facts += [fact[0] for fact in facts if len(fact) == 1]
        elif isinstance(outer, Loop):
            counter, (count, *others) = formulas.leaf(outer.counter), trace.lanes(outer.count)
            if others or not outer.bounded:
                raise NoContractionError
            space.add_axis(counter, count, (counter,))
            if count.function == "trips" and (count.operands[2].number or 0) > 0:
                start, stop, step = count.operands
                passed = formulas.apply("mul", start.type, formulas.apply("cast", start.type, counter), step)
                space.facts.append(formulas.apply("lt", BOOL, formulas.apply("add", start.type, start, passed), stop))
    for counter, count in sums[0][0].loops:
        space.add_axis(counter, count)
        if count.leaves & space.axes.keys():
            space.factors.append(formulas.apply("lt", BOOL, counter, count))
    space.axes |= {axis.variable: axis for axis in axes}
    return space


def require_legal(
    launch: Launch,
    operands: Sequence[Formula],
    kept: Group,
    summed: Group,
    context: Context,
    given: Iterable[Formula] = (),
) -> None:
    variables = {*given, *(axis.variable for axis in (*kept, *summed))}
    for leaf in {leaf for operand in operands for leaf in operand.leaves} - variables:
        if not leaf.subject or not (leaf.subject in launch.params or leaf.subject in context.oracle.uniform):
            raise NoContractionError
    for array in sorted({array for operand in operands for array in operand.arrays}, key=lambda array: array.serial):
        is_sized = array in launch.arguments and context.oracle.ask(
            Guard("small", array=launch.arguments.index(array), size=_MOST_BYTES - 1)
        )
        if not is_sized and array.space is not Space.TABLE:
            raise NoContractionError
    host, sizes = context.host, [size_of(group, context) for group in (kept, summed)]
    if not context.oracle.holds(
        host.all(host.apply("and", host.apply("lt", 0, n), host.apply("le", n, _MOST_SUMS)) for n in sizes)
    ):
        raise NoContractionError


def wins(launch: Launch, loop: Loop, found: Callable[[], Sequence[FoundSum]], context: Context) -> bool:
    """The loop is traced only if it does enough work."""
    if _is_consumed_in_a_loop(launch, loop) or not does_enough_work(launch, loop, context):
        return False
    threads = set(launch.thread_index)
    for cells, (_, _, batches, rows, columns, _), _ in found():
        sums = [each.contraction.summed for each in found() if each.cells is cells]
        if has_few_lines([rows, columns], context) or all(has_few_lines([each], context) for each in sums):
            return False
        # Threads that share out a sum, and add up their parts afterwards, would each have a batch in scratch.
        shared_out = any(leaf.subject in threads for axis in batches for leaf in axis.places[0].leaves)
        if shared_out and cooperates(launch.threads) and not needs_lockstep(loop):
            return False
    return bool(found())


def does_enough_work(launch: Launch, loop: Loop, context: Context) -> bool:
    return context.fills_device(launch, _LEAST_WORK, _work(launch, loop, context))


def has_few_lines(groups: Iterable[Group], context: Context) -> bool:
    return any(context.is_few(size_of(group, context), _FEWEST_LINES - 1) for group in groups)


def _is_consumed_in_a_loop(launch: Launch, loop: Loop) -> bool:
    """Scratch would then hold far more sums than there are results, as there are scores in attention."""
    outer = Places(launch.body).outermost(loop)
    if outer is loop or not isinstance(outer, Loop):
        return False
    within, kept = set(outer.walk()), {buffer for buffer in written_in([outer]) if buffer.space is not Space.GLOBAL}
    read_after = any(kept.intersection(read_by(op)) for op in launch.body.walk() if op not in within)
    return read_after or any(row.result.type.is_float for row in outer.carried())


def _work(launch: Launch, loop: Loop, context: Context) -> Value:
    """About how many multiply-adds a thread makes in it."""
    host = context.host

    def times(op: Op, work: Value) -> Value:
        if not isinstance(op, Loop):
            return work
        count = op.count if op.count in context.oracle.uniform else (op.range or [op.count] * 2)[1]
        count = context.on_host(count) if count in context.oracle.uniform else const(I32, _FEWEST_LINES)
        return host.apply("min", host.apply("mul", work, host.cast(count, I64)), I32.highest)

    def work(op: Op) -> Value:
        if isinstance(op, MatrixProduct):
            return const(I64, 16 * len(op.fragments["b"]))
        is_product = isinstance(op, Apply) and op.function in _MULTIPLIES and op.result.type.is_float
        return times(op, host.sum([const(I64, is_product), *(work(inner) for arm in op.regions for inner in arm.ops)]))

    whole = work(loop)
    for outer in Places(launch.body).loops(loop):
        whole = times(outer, whole)
    return whole
