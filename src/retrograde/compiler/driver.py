"""The compiler's entry points, from the front end's IR to plans for the runtime."""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
from collections.abc import Sequence

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.analysis.dependence import constant_outputs
from retrograde.compiler.analysis.usage import usage_of
from retrograde.compiler.autodiff.communication import refuse_waits
from retrograde.compiler.autodiff.counters import suppose_recorded
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.partials import in_double
from retrograde.compiler.autodiff.refusals import refuse_the_undifferentiable
from retrograde.compiler.candidates import better, candidates, is_worth_keeping
from retrograde.compiler.codegen.cuda import device_function
from retrograde.compiler.codegen.host import forward_plan, gradient_plan
from retrograde.compiler.context import Context
from retrograde.compiler.passes.atomic_extrema import AtomicExtremum
from retrograde.compiler.passes.normalise import dissolve_custom_calls, normalise
from retrograde.compiler.passes.precision import promote_to_double
from retrograde.compiler.pipeline import plan_forward, plan_gradient, prepare
from retrograde.compiler.reductions.atomic_winners import credit_winners
from retrograde.compiler.scalar import scalar_function
from retrograde.errors import SourceError
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Entry, Space, const
from retrograde.ir.launch import Launch
from retrograde.ir.numbers import Number
from retrograde.ir.ops import COMPARISONS, Access, Apply, Opaque
from retrograde.ir.types import I32, Scalar, leaves
from retrograde.limits import compilation
from retrograde.plan.plan import Plan
from retrograde.plan.request import Request, Usage, Variant


@compilation
def compile_launch(entry: Entry, *, fast_math: bool, checked: bool = False) -> Plan:
    return _forward(_launch(entry), fast_math, checked)


@compilation
def compile_call(entry: Entry, *, fast_math: bool) -> Plan:
    """A function, as a kernel for one thread that stores the result at one more address."""
    return _forward(as_launch(entry), fast_math, checked=False)


@compilation
def find_usage(entry: Entry) -> Usage:
    return usage_of(as_launch(entry))


@compilation
def require_differentiable(entry: Entry, named: tuple[int, ...]) -> tuple[int, ...]:
    """Raises the refusals that hold for every launch. Gives the named outputs that depend on no named input."""
    launch = as_launch(entry)
    refuse_waits(launch, one_block=True)
    suppose_recorded(launch.body)
    prepare(launch, Request(named))
    credit_winners(launch, Request(named))
    arguments = [launch.arguments[position] for position in named]
    outputs = [argument for argument in arguments if isinstance(argument, Buffer)]
    activity = Activity(launch.body, arguments, outputs, differentiable_operands)
    refuse_the_undifferentiable(launch, activity)
    return constant_outputs(launch, named, activity)


@compilation
def compile_gradient(
    entry: Entry, request: Request, inputs: Sequence[Number] | None, sizes: Sequence[int], *, fast_math: bool
) -> Variant:
    """The variant for a launch with these `inputs`: its grid, block, shared bytes and arguments. None means any."""

    def compiled(request: Request, keeps_results: bool = False) -> tuple[Variant, Context]:
        context = Context(launch := as_launch(entry), request, inputs, sizes)
        context.keeps_results = keeps_results
        return _variant(launch, context, fast_math), context

    best, context = compiled(request)
    if request.keeps and context.could_keep_results and _runs_as_prepared(as_launch(entry)):
        with contextlib.suppress(SourceError):  # about an output that no name covers
            keeping, other = compiled(request, keeps_results=True)
            if other.forward and is_worth_keeping(keeping, best, request):
                best, context = keeping, other
    for candidate in candidates(best, request):
        best = better(best, compiled(request._replace(chooser=candidate), context.keeps_results)[0])
    return best


def _runs_as_prepared(launch: Launch) -> bool:
    """Whether the stages before the reverse keep all its effects, so that a forward launch can be taken from them."""
    return not any(
        isinstance(op, AtomicExtremum)
        or (isinstance(op, Opaque) and op.effect != "none")
        or (isinstance(op, Access) and op.volatile)
        for op in launch.body.walk()
    )


def _variant(launch: Launch, context: Context, fast_math: bool) -> Variant:
    request, plan = context.request, plan_gradient(launch, usage_of(launch), context)
    forward = None
    if context.forward:
        forward = forward_plan(plan_forward(context.forward), fast_math=fast_math, checked=request.checked)
        context.estimate_forward(context.forward)
    estimate, printed = context.estimate(plan), gradient_plan(plan, request, fast_math=fast_math)
    answers, offered = tuple(context.oracle.answers.values()), frozenset(offer.name for offer in context.offers)
    return Variant(context.oracle.guards, answers, printed, context.schedule, estimate, forward, offered)


@compilation
def scalar_source(entry: Entry, name: str, *, need: Sequence[bool] | None = None, divide: str = "") -> str:
    """A function of scalars as `__device__` text. It gives its results through references after its parameters.

    With `need`, its pullback: that takes a seed for each float result too, and gives each gradient that is needed.
    """
    launch = _launch(entry)
    params = scalar_function(launch, need)
    return device_function(name, params, launch.body, divide)


@compilation
def compile_in_double(entry: Entry) -> tuple[Plan, list[tuple[int, Scalar]]]:
    """The kernel promoted to double, and what each of its added arguments stands for (see `promote_to_double`)."""

    def name(op: Apply) -> str | None:
        return op.function if op.function in (*COMPARISONS, "alive") else in_double(op.function)

    launch = _launch(entry)
    dissolve_custom_calls(launch.body)
    twins = promote_to_double(launch, name)
    return _forward(launch, fast_math=False, checked=False), twins


def as_launch(entry: Entry) -> Launch:
    """The normalised launch. A function's result is stored at one more address."""
    launch = _launch(entry)
    _store_result(launch, entry)
    return launch


def _launch(entry: Entry) -> Launch:
    plain = copy.copy(entry)
    plain.rewrites = []
    launch: Launch = pickle.loads(_normalised(pickle.dumps(plain)))
    for rewrite in entry.rewrites:
        rewrite(launch)
    return launch


@functools.lru_cache(maxsize=4)  # a function's usage, refusals, gradient and launch all start from it
def _normalised(entry: bytes) -> bytes:
    return pickle.dumps(normalise(pickle.loads(entry)))


def _store_result(launch: Launch, entry: Entry) -> None:
    if entry.signature.result is None:
        return
    result = Buffer("result", Space.GLOBAL, None)
    launch.params.append(result)
    b = Builder(launch.body, entry.function.span)
    for leaf, value in zip(leaves(entry.signature.result), launch.body.yields, strict=True):
        b.store(result, value, const(I32, leaf.offset // value.type.size))
    launch.body.yields = []


def _forward(launch: Launch, fast_math: bool, checked: bool) -> Plan:
    return forward_plan(plan_forward(launch), fast_math=fast_math, checked=checked)
