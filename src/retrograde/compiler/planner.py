"""From a forward launch to the plan of its gradient. Each step's place in the order has its reason here."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from retrograde.compiler.analysis.activity import Activity, Contents
from retrograde.compiler.analysis.flow import cooperates
from retrograde.compiler.analysis.uniformity import Uniformity
from retrograde.compiler.autodiff.communication import refuse_reads_between_blocks, refuse_waits
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.pairs import unmask
from retrograde.compiler.autodiff.refusals import refuse_the_undifferentiable
from retrograde.compiler.autodiff.reverse import Directions, reverse
from retrograde.compiler.context import Context
from retrograde.compiler.lowering import lower
from retrograde.compiler.mapping.boundaries import separate_edges
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.mapping.delinearise import relaunch
from retrograde.compiler.memory.facts import ArrayFacts, array_facts
from retrograde.compiler.memory.rows import Rows
from retrograde.compiler.memory.shadows import Arrays, allocate_shadows
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.prepare import prepare, tidy
from retrograde.compiler.reductions.accumulation import apply_ownership
from retrograde.compiler.reductions.last_writer import elect_over_grid
from retrograde.compiler.residuals.checkpoints import checkpoint
from retrograde.compiler.residuals.reloads import Reloads, privatise
from retrograde.compiler.residuals.replay import Replay
from retrograde.compiler.residuals.tapes import Tapes
from retrograde.compiler.restructure import restructure
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import Buffer, Function, Op, Region, Value, clone_region, const, used_in
from retrograde.ir.launch import UNIT, Launch
from retrograde.ir.ops import WARP, Accumulate, Clear, Load, Loop
from retrograde.ir.types import I32, I64
from retrograde.plan.request import Usage


def plan_gradient(launch: Launch, usage: Usage, context: Context) -> Function:
    return _Planner(launch, usage, context).plan()


class _Planner:
    def __init__(self, launch: Launch, usage: Usage, context: Context) -> None:
        self.launch, self.context = launch, context
        self.arrays = Arrays(launch, usage, context)

    def plan(self) -> Function:
        launch, context, arrays = self.launch, self.context, self.arrays
        one_block = context.request.grid == (1, 1, 1)
        refuse_waits(launch, one_block)
        prepare(launch, context.request)
        activity = self.activity()
        refuse_the_undifferentiable(launch, activity)
        if not one_block:
            refuse_reads_between_blocks(launch)
        if _make_affine(launch, context):
            activity = self.activity()
        facts, activity = self.analyse(activity)
        backward, memory = self.way_back(facts, activity)
        tapes, seeds = self.materialise(backward, memory, facts)

        arrays.learn(facts)
        launches = restructure(launch, arrays, seeds, not tapes.in_scratch, context)
        arrays.place(launches)  # only now is it known which arrays need a zero fill
        arrays.copy_arguments(launches)
        for each in launches:
            slots = {tape: tapes.slots(tape) for tape in tapes.in_scratch if each is launch}
            lower(each, slots, arrays, context)
        for step in arrays.afterwards:
            step()

        plan = context.host.region
        plan.params = [*context.params, *arrays.params, context.scratch_limit]
        prune(plan)
        return Function(context.name, plan, launch.function.span)

    def analyse(self, activity: Activity) -> tuple[dict[Contents, ArrayFacts], Activity]:
        """Ownership is asked once rows are loaded just once, but while loops are whole and addresses simple."""
        launch, context, empty = self.launch, self.context, self.arrays.empty
        rows = Rows(launch, context) if context.uses("short loops") else None
        if not rows or not rows.lengths:
            return array_facts(launch, activity, context, empty), activity
        facts = array_facts(launch, self.activity(), context, empty)
        rows.fix_lengths()
        return facts, self.activity()

    def way_back(self, facts: Mapping[Contents, ArrayFacts], activity: Activity) -> tuple[Region, Reloads]:
        """A trial reverse shows which loops' state is needed, and so which are worth cutting into chunks."""
        launch, context = self.launch, self.context
        memory = Reloads(launch, facts, context.uses("tiles"))
        if context.uses("checkpoints") and launch.body.find(Loop):
            trial = self.reverse(activity, facts, {})
            if checkpoint(launch, trial, memory.once_only | memory.reloadable, Bounds(launch, context), context):
                activity, memory = self.activity(), Reloads(launch, facts, context.uses("tiles"))
        for loop, stores in memory.refills.items():
            for store in stores:
                context.note(store.buffer.name, loop.span, "refilled on the way back, by its own loads")
        for buffer in sorted(memory.restored, key=lambda buffer: buffer.serial):
            context.note(buffer.name, None, "its stores are undone on the way back, so that it can be read again")

        backward = self.reverse(activity, facts, memory.remember_overwritten())
        dissolve_custom_calls(launch.body, backward)
        unmask(launch.body, backward)
        self.arrays.copies = privatise([launch.body, backward], launch.arguments)
        return backward, memory

    def materialise(
        self, backward: Region, memory: Reloads, facts: Mapping[Contents, ArrayFacts]
    ) -> tuple[Tapes, set[Buffer]]:
        """Makes the launch the forward and then the way back, less all that is not needed. Gives its seeds too."""
        launch, context, arrays, body = self.launch, self.context, self.arrays, self.launch.body
        storage = Replay(launch, memory, Bounds(launch, context))
        to_counting: dict[Value, Value] = {}
        counting = launch.clone(f"{context.name}_count", to_counting)  # the forward alone, should passes need counting
        electing = launch.clone(f"{context.name}_elect", {}) if context.request.deterministic else None
        storage.materialise(backward)
        body.ops += backward.ops
        seeds = arrays.seeds(facts)
        apply_ownership(body, facts, arrays.read_in_place())
        if storage.arm_tapes:
            _choose_tapes(body, storage, arrays, context)
        tidy(body, arrays.is_named)

        tapes = Tapes(body, storage, context)
        if tapes.counted:
            self.count(counting, tapes, lambda value: to_counting.get(value, value))
        if electing and elect_over_grid(launch, electing, arrays, context):
            arrays.copy_arguments([electing])
            lower(electing, {}, arrays, context)
        used = set(used_in(body.ops))
        allocate_shadows(launch, [shadow for shadow in arrays.shadows.values() if shadow in used], context)
        launch.blocks.name = f"{context.name}_backward"
        tidy(body)
        return tapes, seeds

    def activity(self) -> Activity:
        named = self.arrays.named
        outputs = [each.argument for each in named if each.seeded and isinstance(each.argument, Buffer)]
        return Activity(self.launch.body, [each.argument for each in named], outputs, differentiable_operands)

    def reverse(self, activity: Activity, facts: Mapping[Contents, ArrayFacts], undo: Mapping[Op, Value]) -> Region:
        launch, shadows = self.launch, self.arrays.shadows
        uniformity, start = Uniformity(launch.blocks), Builder()
        setting = Directions(
            activity,
            shadows,
            seeded={contents for contents, known in facts.items() if known.stored_once},
            undo=undo,
            lane=launch.lane(start),
            warp_uniform=lambda value: uniformity.of(value) >= WARP,
        )
        scalars = [
            named for named in self.arrays.named if named.argument is not named.primal and named.argument in activity
        ]
        backward = reverse(launch.body, setting, [], [named.argument for named in scalars])
        b = Builder(backward, launch.function.span)
        for named, adjoint in zip(scalars, backward.yields, strict=True):
            b.add(Accumulate(shadows[named.primal, named.argument.type], ZERO, adjoint))
        backward.ops[:0], backward.yields = start.region.ops, []
        return backward

    def count(self, counting: Launch, tapes: Tapes, copy_of: Callable[[Value], Value]) -> None:
        host, size = self.context.host, const(I64, I32.size * len(tapes.counted))
        counts = self.context.allocate(tapes.most_iterations, size)
        host.add(Clear(counts, size))
        tapes.count(counting, copy_of)
        tidy(counting.body, lambda buffer: buffer is counts)
        if not cooperates(counting.threads) and set(counting.thread_index).isdisjoint(used_in(counting.body.ops)):
            counting.threads.operands = [UNIT] * 3  # all of a block's threads would count the same
        self.arrays.copy_arguments([counting])
        lower(counting, {}, self.arrays, self.context)
        tapes.read_counts()


def _make_affine(launch: Launch, context: Context) -> bool:
    """Rewrites a large launch so that more of its addresses are affine. Says whether it changed anything."""
    changed = False
    for step in (relaunch, separate_edges):
        if step(launch, context):
            changed = True
            simplify(launch.body, distinct_buffers=True)
            prune(launch.body, reports=False)
    return changed


def _choose_tapes(body: Region, storage: Replay, arrays: Arrays, context: Context) -> None:
    """A trial shows which tapes the way back reads."""
    trial = clone_region(body, {})
    tidy(trial, arrays.is_named)
    for branch in storage.choose_tapes(
        {op.buffer for op in trial.find(Load)} if context.uses("checkpoints") else set()
    ):
        context.note("branch", branch.span, "only the passes that take it save their loop's state")
