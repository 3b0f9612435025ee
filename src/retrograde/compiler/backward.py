"""The stages that make a forward launch into the forward and then its backward pass, and what they share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from retrograde.compiler.analysis.activity import Activity, Contents
from retrograde.compiler.analysis.flow import cooperates
from retrograde.compiler.analysis.uniformity import Uniformity
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.pairs import unmask
from retrograde.compiler.autodiff.reverse import Directions, reverse
from retrograde.compiler.context import Context
from retrograde.compiler.identities.loops import rewrite_reductions
from retrograde.compiler.identities.marks import derive_from_winners
from retrograde.compiler.identities.shifts import cancel_shifts
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.memory.facts import ArrayFacts, array_facts
from retrograde.compiler.memory.registers import unroll_for_registers
from retrograde.compiler.memory.rows import Rows
from retrograde.compiler.memory.shadows import Arrays, allocate_shadows
from retrograde.compiler.passes.like_terms import collect_like_terms
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.compiler.passes.reciprocals import share_reciprocals, shared_divisors
from retrograde.compiler.passes.unroll import unroll_nests
from retrograde.compiler.prepare import is_output, tidy
from retrograde.compiler.reductions.last_writer import last_writers_in_grid
from retrograde.compiler.reductions.owners import apply_ownership
from retrograde.compiler.residuals.checkpoints import checkpoint
from retrograde.compiler.residuals.keeping import keep, keep_in_scratch, keep_zeroed
from retrograde.compiler.residuals.reloads import Reloads, privatise
from retrograde.compiler.residuals.replay import Replay
from retrograde.compiler.residuals.results import layouts_of, results_worth_keeping
from retrograde.compiler.residuals.tapes import Tapes
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import Buffer, Op, Region, Value, clone_region, const, used_in
from retrograde.ir.launch import UNIT, Launch
from retrograde.ir.ops import WARP, Accumulate, Clear, Load, Loop, Shuffle
from retrograde.ir.types import I32, I64


class Reversal:
    facts: dict[Contents, ArrayFacts]
    reloads: Reloads
    tapes: Tapes
    seeds: set[Buffer]

    def __init__(self, launch: Launch, arrays: Arrays, context: Context) -> None:
        self.launch, self.arrays, self.context = launch, arrays, context
        self.in_forward: dict[Value, Value] = {}  # each value's copy in the forward launch of a `vjp`
        self.first: list[Launch] = []  # a forward launch of the gradient's own, if any
        self.handed_over: set[Buffer] = set()  # by that launch
        self.find_activity()

    def find_activity(self) -> Activity:
        named = self.arrays.named
        outputs = [each.argument for each in named if each.seeded and isinstance(each.argument, Buffer)]
        inputs = [*(each.argument for each in named), *self.arrays.intermediates]
        self.activity = Activity(self.launch.body, inputs, outputs, differentiable_operands)
        return self.activity

    def analyse(self) -> None:
        """Ownership is asked once rows are loaded just once, but while loops are whole and addresses simple."""
        rows = Rows(self.launch, self.context)
        if rows.lengths:
            self.find_activity()
        self.facts = array_facts(self.launch, self.activity, self.context, self.arrays.empty)
        if rows.lengths:
            rows.fix_lengths()
            self.find_activity()

    def promote_arrays(self) -> None:
        if unroll_for_registers(self.launch.body, self.activity, self.context):
            self.tidy_up()

    def apply_identities(self) -> None:
        launch, context = self.launch, self.context
        if cancel_shifts(launch, self.find_activity, context):
            self.tidy_up()
        if rewrite_reductions(launch, self.facts, self.find_activity, context):
            self.tidy_up()
            if context.keeps_results:  # only then are the kernel's own notes of a winner computed
                derive_from_winners(launch.body)
                self.tidy_up()

    def tidy_up(self) -> None:
        """The facts outlast this, but that an array is covered: a load may turn out to go unused."""
        body = self.launch.body
        before = Counter((op.buffer, op.type) for op in body.find(Load))
        seeded = {named.argument for named in self.arrays.named if named.seeded}
        tidy(body, is_output if self.context.keeps_results else seeded.__contains__)
        self.find_activity()
        after = Counter((op.buffer, op.type) for op in body.find(Load) if op.result in self.activity)
        for contents in self.facts.keys() & (before - after):
            self.facts[contents] = self.facts[contents]._replace(covered=False)

    def choose_residuals(self) -> None:
        """A trial reverse shows which loops' state is needed, and so which are worth cutting into chunks."""
        launch, context = self.launch, self.context
        shuffles = any(region.find(Shuffle) for op in launch.body.ops for region in op.regions)
        choices = context.accepts("keep tiles", launch), shuffles and context.accepts("repeat shuffles", launch)

        def find_reloads() -> None:
            self.reloads = Reloads(launch, self.facts, self.activity, *choices)

        find_reloads()
        short = {loop for loop in self.reloads.short_loops_in_nests() if context.accepts("unroll", loop)}
        if short and unroll_nests(launch.body, short):
            self.tidy_up()
            find_reloads()
        loops = context.allows("checkpoint") and launch.body.find(Loop)
        if loops and checkpoint(launch, self.reversed({}), self.reloads, Bounds(launch, context), context):
            self.find_activity()
            find_reloads()
        for stores in self.reloads.refills.values():
            for store in stores:
                context.note("refilled", store)
        for buffer in sorted(self.reloads.restored, key=lambda buffer: buffer.serial):
            context.note("stores undone", buffer)

    def append(self) -> None:
        """Appends the backward pass, with the forward values that it needs, and prunes the rest."""
        launch, context, arrays, body = self.launch, self.context, self.arrays, self.launch.body
        backward = self.reversed(self.reloads.remember_overwritten())
        dissolve_custom_calls(body, backward)
        unmask(body, backward)
        if context.request.keeps and not context.kept:
            self.keep_results(backward)
        elif not context.request.keeps:
            self.split_forward(backward)
        arrays.copies = privatise([body, backward, *(each.body for each in self.first)], launch.arguments)
        replay = Replay(launch, self.reloads, Bounds(launch, context))
        self.copies: dict[Value, Value] = {}
        self.forward = launch.clone(f"{context.name}_count", self.copies)
        self.writers = launch.clone(f"{context.name}_last_writers", {}) if context.request.deterministic else None
        replay.materialise(backward)
        body.ops += backward.ops
        self.seeds = arrays.seeds(self.facts)
        arrays.learn(self.facts)
        apply_ownership(body, self.facts, arrays.read_in_place())
        if replay.arm_tapes:  # a trial shows which tapes the backward pass reads
            tidy(trial := clone_region(body, {}), arrays.is_wanted)
            needed = {op.buffer for op in trial.find(Load)} if context.accepts("save when taken", launch) else set()
            for branch in replay.choose_tapes(needed):
                context.note("saved when taken", branch)
        tidy(body, arrays.is_wanted)
        if not context.watcher and context.allows("collect terms") and collect_like_terms(body):
            tidy(body, arrays.is_wanted)
        divisors = {} if context.watcher else shared_divisors(body)
        if divisors and context.accepts("share reciprocals", launch):
            share_reciprocals(body, divisors)
        self.tapes = Tapes(body, replay, context)
        if self.tapes.counted and context.request.keeps and context.allows("keep results") and not context.kept:
            context.could_keep_results = True  # its forward may count, or be faster than the source's
        launch.blocks.name = f"{context.name}_backward"

    def keep_results(self, backward: Region) -> None:
        launch, context = self.launch, self.context
        results = results_worth_keeping(launch, backward, self.reloads) if context.allows("keep results") else {}
        context.could_keep_results = bool(results)
        layouts = layouts_of(launch, results, Bounds(launch, context)) if context.keeps_results else {}
        if context.keeps_results and context.accepts("keep results", launch):
            self.in_forward = keep(launch, layouts, context, backward)

    def split_forward(self, backward: Region) -> None:
        """With no `vjp`, the gradient may launch such a forward itself. Its other work may then go to other threads."""
        launch, context = self.launch, self.context
        if context.allows("forward first") and not (context.watcher or cooperates(launch.threads)):
            layouts = layouts_of(launch, results_worth_keeping(launch, backward, self.reloads), Bounds(launch, context))
            if layouts and context.accepts("forward first", launch, False):
                forward, self.handed_over = keep_in_scratch(launch, layouts, context, backward)
                self.first = [forward]

    def first_launches(self) -> list[Launch]:
        for forward in self.first:
            tidy(forward.body, self.handed_over.__contains__)
            self.arrays.copy_arguments([forward])
        return self.first

    def count_in_forward(self) -> bool:
        """Has the forward launch of a `vjp` find how long the tapes must be, if there is such a launch."""
        context, tapes = self.context, self.tapes
        # A loop that only gives slopes has been pruned from it.
        loops = {loop.result for loop in context.forward.body.find(Loop)} if context.forward else set()
        if not context.forward or not all(self.in_forward.get(track.loop.result) in loops for track in tapes.counted):
            return False
        keep_zeroed(tapes.most_iterations, const(I64, I32.size * len(tapes.counted)), context)
        tapes.count(context.forward, self.in_forward, "counted by the forward")
        return True

    def counting_launch(self) -> Launch:
        """The forward alone, which finds how long the tapes must be."""
        counting, size = self.forward, const(I64, I32.size * len(self.tapes.counted))
        counts = self.context.allocate(self.tapes.most_iterations, size)
        self.context.host.add(Clear(counts, size))
        self.tapes.count(counting, self.copies, "counted")
        tidy(counting.body, lambda buffer: buffer is counts)
        if not cooperates(counting.threads) and set(counting.thread_index).isdisjoint(used_in(counting.body.ops)):
            counting.threads.operands = [UNIT] * 3  # all of a block's threads would count the same
        self.arrays.copy_arguments([counting])
        return counting

    def last_writer_launch(self) -> Launch | None:
        if not self.writers or not last_writers_in_grid(self.launch, self.writers, self.arrays, self.context):
            return None
        self.arrays.copy_arguments([self.writers])
        return self.writers

    def declare_shadows(self) -> None:
        used = set(used_in(self.launch.body.ops))
        allocate_shadows(self.launch, [each for each in self.arrays.shadows.values() if each in used], self.context)
        tidy(self.launch.body)

    def reversed(self, undo: Mapping[Op, Value]) -> Region:
        launch, shadows, activity = self.launch, self.arrays.shadows, self.activity
        uniformity, start = Uniformity(launch.blocks), Builder()
        setting = Directions(
            activity,
            shadows,
            seeded={contents for contents, known in self.facts.items() if known.stored_once},
            undo=undo,
            lane=launch.lane(start),
            warp_uniform=lambda value: uniformity.of(value) >= WARP,
            watcher=self.context.watcher,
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
