"""From a forward launch to the plan of its gradient. Each step's place in the order has its reason here."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from retrograde.analysis.activity import Activity, Contents
from retrograde.analysis.flow import accesses_by_buffer, written_in
from retrograde.analysis.uniformity import Uniformity
from retrograde.autodiff.formulas import differentiable_operands
from retrograde.autodiff.pairs import unmask
from retrograde.autodiff.refusals import refuse_blocks_that_communicate, refuse_the_undifferentiable
from retrograde.autodiff.reverse import Setting, reverse
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import Buffer, Const, Function, Op, Region, Space, Value, const, used_in
from retrograde.ir.launch import Launch, linear_index, volume
from retrograde.ir.ops import WARP, Access, Accumulate, Barrier, Clear, Copy
from retrograde.ir.types import I32, I64
from retrograde.passes.converge import converge
from retrograde.passes.hoist import hoist_divisions, hoist_invariants
from retrograde.passes.normalise import dissolve_custom_calls
from retrograde.passes.promote import promote
from retrograde.passes.prune import prune
from retrograde.passes.simplify import simplify
from retrograde.passes.vectorise import vectorise
from retrograde.request import Usage
from retrograde.schedule import shape
from retrograde.schedule.accumulation import (
    apply_ownership,
    keep_in_registers,
    lower_accumulations,
    shares_addresses,
    sum_over_warps,
)
from retrograde.schedule.arrays import Arrays, allocate_shadows, for_each
from retrograde.schedule.bounds import Bounds
from retrograde.schedule.checkpoints import checkpoint
from retrograde.schedule.context import Context
from retrograde.schedule.determinism import Bins, add_exactly, racing_sums, total
from retrograde.schedule.facts import ArrayFacts, array_facts
from retrograde.schedule.memory import Memory, privatise
from retrograde.schedule.prepare import prepare, tidy
from retrograde.schedule.restructure import restructure
from retrograde.schedule.rows import Rows
from retrograde.schedule.storage import Storage
from retrograde.schedule.sums import lower_warp_sums
from retrograde.schedule.tapes import Tapes
from retrograde.schedule.widths import mark_wide


def plan_gradient(launch: Launch, usage: Usage, context: Context) -> Function:
    return _Planner(launch, usage, context).plan()


def _lane(b: Builder, launch: Launch) -> Value:
    return b.apply(
        "cast", b.apply("rem", linear_index(b, launch.thread_index, launch.block), WARP), type=I32, name="lane"
    )


class _Planner:
    def __init__(self, launch: Launch, usage: Usage, context: Context) -> None:
        self.launch, self.context = launch, context
        self.arrays = Arrays(launch, usage, context)
        self.copies: dict[Buffer, Buffer] = {}

    def plan(self) -> Function:
        launch, context, arrays, body = self.launch, self.context, self.arrays, self.launch.body
        prepare(launch, context.request)
        activity = self.activity()
        refuse_the_undifferentiable(launch, activity)
        refuse_blocks_that_communicate(launch)
        rows = Rows(launch, context) if context.uses("short loops") else None
        activity = self.activity() if rows and rows.lengths else activity
        facts = array_facts(launch, activity, context)  # while loops are whole, and addresses simple
        if rows and rows.lengths:
            rows.fix_lengths()
            activity = self.activity()

        memory = Memory(launch, facts, context.uses("tiles"))
        if context.uses("checkpoints"):
            trial = self.reverse(activity, facts, {})
            if checkpoint(launch, trial, memory.once_only | memory.reloadable, Bounds(launch, context), context):
                activity, memory = self.activity(), Memory(launch, facts, context.uses("tiles"))
        backward = self.reverse(activity, facts, memory.remember_overwritten())
        dissolve_custom_calls(body, backward)
        unmask(body, backward)
        self.copies = privatise([body, backward], launch.arguments)

        storage = Storage(launch, memory, Bounds(launch, context))
        for loop, stores in memory.refills.items():
            for store in stores:
                context.note(store.buffer.name, loop.span, "refilled on the way back, by its own loads")
        for buffer in sorted(memory.restored, key=lambda buffer: buffer.serial):
            context.note(buffer.name, None, "its stores are undone on the way back, so that it can be read again")
        to_counting: dict[Value, Value] = {}
        counting = launch.clone(f"{context.name}_count", to_counting)  # the forward alone, should passes need counting
        storage.materialise(backward)
        body.ops += backward.ops
        seeds = arrays.seeds(facts)
        served: set[Buffer] = {
            s for named in arrays.named if named.seed_serves for s in arrays.shadows_of(named.primal)
        }
        apply_ownership(body, facts, served if context.request.fresh else set())
        tidy(body, arrays.is_named)

        tapes = Tapes(body, storage, context)
        if tapes.counted:
            self.count(counting, tapes, lambda value: to_counting.get(value, value))
        used = set(used_in(body.ops))
        allocate_shadows(launch, [shadow for shadow in arrays.shadows.values() if shadow in used], context)
        launch.blocks.name = f"{context.name}_backward"
        tidy(body)

        arrays.learn(facts)
        launches = restructure(launch, arrays, seeds, not tapes.in_scratch, context)
        accesses: dict[Buffer, list[Access]] = {}
        for each in launches:
            for buffer, ops in accesses_by_buffer(each.body).items():
                accesses.setdefault(buffer, []).extend(ops)
        arrays.place(accesses)
        self.copy_arguments(launches)
        for each in launches:
            self.finish(each, tapes if each is launch else None)
        for step in arrays.afterwards:
            step()

        plan = context.host.region
        plan.params = [*context.params, *arrays.params, context.scratch_limit]
        prune(plan)
        return Function(context.name, plan, launch.function.span)

    def activity(self) -> Activity:
        named = self.arrays.named
        outputs = [each.argument for each in named if each.seeded and isinstance(each.argument, Buffer)]
        return Activity(self.launch.body, [each.argument for each in named], outputs, differentiable_operands)

    def reverse(self, activity: Activity, facts: Mapping[Contents, ArrayFacts], undo: Mapping[Op, Value]) -> Region:
        launch, shadows = self.launch, self.arrays.shadows
        uniformity, start = Uniformity(launch.blocks), Builder()
        setting = Setting(
            activity,
            shadows,
            seeded={contents for contents, known in facts.items() if known.stored_once},
            undo=undo,
            lane=_lane(start, launch),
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
        counts = self.context.allocate(Buffer("most_passes", Space.GLOBAL, I32), size)
        host.add(Clear(counts, size))
        tapes.count(counting, copy_of, counts)
        tidy(counting.body, lambda buffer: buffer is counts)
        self.copy_arguments([counting])
        self.finish(counting, None)
        tapes.read_counts(counts)

    def copy_arguments(self, launches: list[Launch]) -> None:
        used = {value for each in launches for value in used_in(each.body.ops)}
        for copy, argument in self.copies.items():
            if copy in used:
                size = self.arrays.size(argument)
                if copy.op is None:
                    self.context.allocate(copy, size)
                    self.context.note(argument.name, None, "copied to scratch, where its stores are replayed")
                self.context.host.add(Copy(copy, argument, size))

    def finish(self, launch: Launch, tapes: Tapes | None) -> None:
        """Schedules one kernel's sums, and binds it to hardware."""
        context, body = self.context, launch.body
        slots = {tape: tapes.slots(tape) for tape in tapes.in_scratch} if tapes else {}
        bins = {key: Bins(*key) for key in racing_sums(launch)} if context.request.deterministic else {}
        allocate_shadows(launch, list(bins.values()), context)
        lasting = [each for each in bins.values() if each.space is Space.GLOBAL]
        spilled = shape.spill_shared(launch, context)
        walking = [0, 1, 2] if slots or spilled else shape.axes_to_walk(launch) if context.uses("walking") else []
        # Lanes must be known to be whole before any sum is planned across them.
        sums = context.uses("warp sums") and (bool(walking) or shares_addresses(launch.blocks))
        if sums or shape.has_warp_operations(launch):
            shape.pad_to_whole_warps(launch, context)
        walked = shape.walk(launch, walking, spilled, context) if walking else None
        if context.uses("registers"):
            hoist_invariants(body)
            if walked:
                hoist_divisions(body)
                hoist_invariants(body)
            simplify(body, distinct_buffers=True)
            keep_in_registers(body, context)
            promote(body)
        if walked and sums:
            shape.sum_over_blocks(launch, context)
        if sums:
            sum_over_warps(launch.blocks, context)
        converge(launch.blocks)
        start = Builder()
        lower_warp_sums(body, _lane(start, launch))
        body.ops[:0] = start.region.ops
        lower_accumulations(body, context)
        tidy(body)

        add_exactly(body, bins)
        shape.relocate(launch, spilled, context)
        folds = [self.bins_in_scratch(each) for each in lasting]
        self.arrays.bind(body)
        mark_wide(body, context)
        vectorise(body, distinct_buffers=True)
        prune(body)
        if body.find(Barrier):  # `__restrict__` would let the compiler hold other threads' writes in registers
            for op in body.find(Access):
                op.buffer.restrict &= not op.writes
        shape.size_shared(launch, host=context.host)
        threads = volume(Builder(), launch.block)
        launch.blocks.most_threads = int(threads.value) if isinstance(threads, Const) else 1024
        if walked:
            shape.settle_walk(launch, walked, slots, context)
        if written_in(body.ops):
            context.host.add(launch.blocks)
        for fold in folds:
            fold()

    def bins_in_scratch(self, bins: Bins) -> Callable[[], None]:
        """Allocates them, and gives what adds them to their array once the kernel has run."""
        context, host, summed = self.context, self.context.host, bins.primal
        origin = self.copies.get(summed) or getattr(summed, "primal", summed)
        count = host.apply("div", self.arrays.size(origin), getattr(summed, "stored_as", bins.summed).size)
        size, bins.size = host.apply("mul", count, bins.scale * bins.summed.size), None
        host.add(Clear(context.allocate(bins, size), size))
        context.note(
            summed.name, None, f"summed exactly, in {bins.scale * bins.summed.size} bytes of scratch an element"
        )
        array = self.arrays.placed.get(summed, summed)

        def element(b: Builder, index: Value) -> None:
            b.store(array, b.apply("add", b.load(array, bins.summed, index), total(b, bins, index)), index)

        return lambda: for_each(context, f"total_{summed.name}_{len(host.region.ops)}", count, element)
