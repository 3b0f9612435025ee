"""A function of scalars, or its pullback, as the code of one thread with no launch round it."""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.analysis.flow import written_by
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.pairs import unmask
from retrograde.compiler.autodiff.refusals import refuse_the_undifferentiable
from retrograde.compiler.autodiff.reverse import Directions, reverse
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.memory.facts import array_facts
from retrograde.compiler.memory.shadows import allocate_shadows
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.compiler.pipeline import prepare
from retrograde.compiler.prepare import tidy
from retrograde.compiler.reductions.levels import lower_accumulations
from retrograde.compiler.reductions.owners import apply_ownership
from retrograde.compiler.residuals.reloads import Reloads
from retrograde.compiler.residuals.replay import Replay
from retrograde.compiler.residuals.tapes import Tapes
from retrograde.errors import SourceError
from retrograde.ir.builder import Builder
from retrograde.ir.core import Space, Value, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.types import computed_as
from retrograde.plan.request import Request


def scalar_function(launch: Launch, need: Sequence[bool] | None) -> list[Value]:
    """Rewrites the thread's code in place, and gives the parameters that it then takes."""
    body, params = launch.body, launch.arguments
    _refuse_launch_state(launch)
    if need is None:
        dissolve_custom_calls(body)
        tidy(body)
        return params

    context = Context(launch, Request(named=()), None, ())
    prepare(launch, context.request)
    wanted = [param for param, needed in zip(params, need, strict=True) if needed]
    results = [value for value in body.yields if value.type.is_float]
    activity = Activity(body, wanted, results, differentiable_operands)
    refuse_the_undifferentiable(launch, activity)
    facts = array_facts(launch, activity, context)
    memory = Reloads(launch, facts, (), keep_tiles=False)

    seeds, b = [Value(result.type, "d_result") for result in results], Builder(body)
    widened = [b.cast(seed, computed_as(seed.type)) for seed in seeds]
    setting = Directions(activity, undo=memory.remember_overwritten())
    backward = reverse(body, setting, list(zip(results, widened, strict=True)), wanted)
    dissolve_custom_calls(body, backward)
    unmask(body, backward)
    storage = Replay(launch, memory, Bounds(launch, context))
    storage.materialise(backward)
    body.ops += backward.ops
    body.yields = [b.cast(adjoint, param.type) for adjoint, param in zip(backward.yields, wanted, strict=True)]
    apply_ownership(body, facts, set())
    tidy(body)
    for lineage in Tapes(body, storage, context).in_scratch.values():
        raise SourceError(
            lineage[0].loop.span,
            "the backward pass needs this loop's state, and an elementwise function has room for 64 iterations at most",
            "Give the loop a literal limit, give the function a custom derivative, or call it from a kernel.",
        )
    used = set(used_in(body.ops))
    allocate_shadows(launch, [shadow for shadow in setting.shadows.values() if shadow in used], context)
    lower_accumulations(body, context)
    tidy(body)
    return [*params, *seeds]


def _refuse_launch_state(launch: Launch) -> None:
    foreign = {*launch.params[:7], *launch.block_index, *launch.thread_index, *launch.shared}
    for op in launch.body.walk():
        writes = any(buffer.space is Space.GLOBAL for buffer in written_by(op))
        if op.collective or writes or not foreign.isdisjoint(op.operands):
            raise SourceError(op.span, "an elementwise function may use only its arguments and constants")
