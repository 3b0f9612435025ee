"""The variants of an exported gradient: the plans that Python would run, made ahead of their launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from retrograde.aot.samples import UNKNOWN_SIZE, Hints, Sample, samples_for
from retrograde.aot.subject import Perturbed, Subject
from retrograde.compiler.analysis.usage import usage_of
from retrograde.compiler.codegen.host import forward_plan, gradient_plan
from retrograde.compiler.context import Context
from retrograde.compiler.memory.shadows import for_each
from retrograde.compiler.passes.folding import FoldingBuilder
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.pipeline import plan_forward, plan_gradient
from retrograde.errors import SourceError
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Function, Region, Value, const, substitute
from retrograde.ir.ops import Alloc, Apply, Clear, SizeOf, TexelScale, Vector
from retrograde.ir.types import F64, I64, Scalar
from retrograde.plan.guards import Guard, Guards
from retrograde.plan.plan import LaunchStep, Plan
from retrograde.plan.request import Request
from retrograde.plan.schedule import REDUCTION_LEVELS, Schedule
from retrograde.plan.target import Target

_TARGET = Target(shared_per_block=227 << 10)  # an H100's or a B200's; elsewhere, a variant runs only if it fits
_SMALL_TARGET = Target(shared_per_block=64 << 10)  # a T4's, the least of any GPU since the V100
_NO_ROOM = Target(shared_per_block=0)
_MANY_BLOCKS = 64
_FOR_ANY_SIZE = REDUCTION_LEVELS | {"persistent blocks", "queue", "keep tiles", "fission"}
_FOR_ONE_THREAD = frozenset({"ownership", "register reduction", "checkpoint", "save when taken"})


class Options(NamedTuple):
    hints: Hints = Hints()
    deterministic: bool = False
    scratch_limit: int = -1
    widened: tuple[int, ...] = ()  # as in `Request`


class ExportedVariant(NamedTuple):
    name: str
    plan: Plan
    is_wide: bool  # it needs arrays that are aligned to 16 bytes
    request: Request
    guards: Guards
    answers: tuple[bool, ...]
    tested: dict[int, bool]  # whether each pointer is null, of those whose tests have been folded
    schedule: Schedule
    sample: Sample | None
    lenient: bool = False  # it serves launches for which Python would choose another plan only for speed

    @property
    def asked(self) -> list[tuple[Guard, bool]]:
        pairs = zip(self.guards.each, self.answers, strict=True)
        return [(guard, answer) for guard, answer in pairs if not (self.lenient and guard.advisory)]

    def serves(self, other: ExportedVariant) -> bool:
        """Whether it holds for the launch that the other was tuned for."""
        if other.sample is None or (self.is_wide and not other.is_wide):
            return False
        inputs = other.sample.inputs
        if any(
            size and size != given
            for size, given in zip((*self.request.grid, *self.request.block), inputs, strict=False)
        ):
            return False
        found = dict(zip(self.guards.each, self.guards.answer(inputs, other.sample.sizes), strict=True))
        return all(found[one] == answer for one, answer in self.asked if answer or one.kind == "true")


def variants_of(subject: Subject, options: Options) -> list[ExportedVariant]:
    """The fastest first. The last holds for any launch that can be differentiated."""
    shared = tuple(at for at in subject.named if at not in subject.usage.written and at not in subject.converted)
    request = Request((), widened=options.widened, deterministic=options.deterministic, target=_TARGET)
    request = request.within(options.scratch_limit if options.scratch_limit >= 0 else None)
    request = request.without("window")  # a header remembers nothing from one call to the next
    if not subject.is_kernel:
        request = request._replace(transforms=_FOR_ONE_THREAD)
    try:
        general = _for_any_launch(subject, request._replace(contended=shared))
    except SourceError:
        if not subject.usage.signals:
            raise
        request = request._replace(grid=(1, 1, 1))  # blocks that talk to each other are refused, but one alone is not
        return _for_any_launch(subject, request._replace(contended=shared))
    if not subject.is_kernel:
        return general

    found: list[ExportedVariant] = []
    modest = samples_for(subject, options.hints)
    for number, pair in enumerate(zip(samples_for(subject, options.hints, large=True), modest, strict=True), 1):
        large, usual = (_ladder(subject, request, sample) for sample in pair)
        if pair[0].inputs == pair[1].inputs or _doubts(large[-1]) > _doubts(usual[-1]):  # as when an index wraps round
            large = []
        usual = [variant._replace(lenient=variant.name in ("tuned", "compact")) for variant in usual]
        rungs = [*(variant._replace(name=f"large_{variant.name}") for variant in large), *usual]
        found += [variant._replace(name=f"{variant.name}_{number}") for variant in rungs] if len(modest) > 1 else rungs
    if not options.hints.blocks:
        found.append(_tuned("any_block", subject, request, modest[0], _axes(modest[0].block))._replace(lenient=True))
    inputs = [max(modest[0].grid[0], _MANY_BLOCKS), *modest[0].inputs[1:]]
    unsized = modest[0]._replace(inputs=inputs, sizes=[UNKNOWN_SIZE] * len(subject.members))
    owned = _variant("owned", subject, request._replace(transforms=request.transforms & _FOR_ANY_SIZE), unsized)
    return [*found, owned._replace(lenient=True), *general] if any(owned.answers) else [*found, *general]


def forward_variant(subject: Subject) -> ExportedVariant:
    """The subject's own run."""
    launch, request = subject.launch(), Request(())
    context = Context(launch, request, None, ())
    plan = forward_plan(plan_forward(launch), fast_math=False, checked=False)
    return ExportedVariant("general", plan, False, request, context.oracle.guards, (), {}, context.schedule, None)


def _for_any_launch(subject: Subject, request: Request) -> list[ExportedVariant]:
    general = _variant("general", subject, request, None)
    return [general, *_with_less_shared_memory("spilled", subject, general, _NO_ROOM)]


def _with_less_shared_memory(
    name: str, subject: Subject, variant: ExportedVariant, target: Target
) -> list[ExportedVariant]:
    """A variant to follow one that may not fit, if it would differ. Static shared memory fits every GPU."""
    if not any(isinstance(step, LaunchStep) and step.shared for step in variant.plan.steps):
        return []
    smaller = _variant(name, subject, variant.request._replace(target=target), variant.sample)
    return [smaller] if smaller.plan.kernels != variant.plan.kernels else []


def _ladder(subject: Subject, request: Request, sample: Sample) -> list[ExportedVariant]:
    """Each asks less of the pointers than the one before."""
    aligned, unsized = request._replace(aligned=True), sample._replace(sizes=[UNKNOWN_SIZE] * len(sample.sizes))
    sized = [_tuned("sized", subject, aligned, sample)] if sample.sizes != unsized.sizes else []
    wide, tuned = _tuned("wide", subject, aligned, unsized), _tuned("tuned", subject, request, unsized)
    rest = [tuned, *_with_less_shared_memory("compact", subject, tuned, _SMALL_TARGET)]
    return [*sized, wide, *rest] if wide.is_wide else [*sized, *rest]


def _doubts(variant: ExportedVariant) -> int:
    """How many of the forward kernel's accesses were not proved to keep apart."""
    denied = [guard for guard, answer in variant.asked if not answer and guard.kind in ("owned", "once")]
    return len({(guard.kind, guard.reaches[0].element) for guard in denied if guard.reaches})


def _tuned(
    name: str, subject: Subject, request: Request, sample: Sample, block: tuple[int, ...] | None = None
) -> ExportedVariant:
    null = tuple(at for at, member in enumerate(subject.members) if member.is_array and not sample.inputs[7 + at])
    request = request._replace(grid=_axes(sample.grid), block=sample.block if block is None else block, null=null)
    return _variant(name, subject, request, sample)


def _axes(extents: Sequence[int]) -> tuple[int, ...]:
    """Any extent along the axes that are in use."""
    return 0, int(extents[1] == 1), int(extents[2] == 1)


def _variant(name: str, subject: Subject, request: Request, sample: Sample | None) -> ExportedVariant:
    perturbed = subject.perturbed()
    launch = perturbed.launch
    pointers = {value for op in launch.body.find(Apply) for value in op.operands if isinstance(value, Buffer)}
    tested = {at: at in request.null for at, value in enumerate(launch.arguments) if value in pointers}
    request = request._replace(named=perturbed.named)
    sample = sample and sample._replace(sizes=[*sample.sizes, *[UNKNOWN_SIZE] * len(perturbed.added)])
    context = Context(launch, request, sample and sample.inputs, sample.sizes if sample else ())
    plan = plan_gradient(launch, usage_of(launch), context)
    if perturbed.added:
        _convert_integers(plan, subject, perturbed, context)
    for op in plan.body.find(TexelScale):
        raise SourceError(op.span, "the position in a texture has no derivative in C++", "Interpolate from an array.")
    is_wide = request.aligned and bool(plan.body.find(Vector))
    record = gradient_plan(plan, request._replace(named=subject.named), fast_math=False)
    answers = tuple(context.oracle.answers.values())
    folded = tested if any(request.block) else {}
    return ExportedVariant(
        name, record, is_wide, request, context.oracle.guards, answers, folded, context.schedule, sample
    )


def _convert_integers(plan: Function, subject: Subject, perturbed: Perturbed, context: Context) -> None:
    """Perturbations are zeros in scratch. Their adjoints start as the caller's integers, and go back there."""
    params, count = plan.body.params, len(subject.members)
    arguments, adjoints = params[7 : 7 + count + len(perturbed.added)], params[7 + count + len(perturbed.added) :]
    host = context.host = FoldingBuilder()
    replaced: dict[Value, Value] = {}
    results: list[tuple[Buffer, Scalar, Buffer, Value]] = []
    for position, (original, type) in perturbed.added.items():
        real, integers = arguments[position], arguments[original]
        length: Value = const(I64, 1)
        if isinstance(real, Buffer) and isinstance(integers, Buffer):
            length = host.apply("div", host.add(SizeOf(integers)).result, type.size)
            size = host.apply("mul", length, F64.size)
            host.add(Clear(host.add(Alloc(real, size)).buffer, size))
            replaced |= {op.result: size for op in plan.body.find(SizeOf) if op.operands[0] is real}
        else:
            replaced[real] = const(F64, 0)
        if position in perturbed.named:
            place = perturbed.named.index(position)
            sums = adjoints[place]
            assert isinstance(sums, Buffer)
            adjoints[place] = given = Buffer(f"d_{integers.name}", sums.space, type)
            host.add(Alloc(sums, host.apply("mul", length, F64.size)))
            _convert(context, f"widen_{given.name}", sums, F64, given, type, length)
            results.append((given, type, sums, length))
    host.region.ops += [op for op in plan.body.ops if not (isinstance(op, SizeOf) and op.result in replaced)]
    for given, type, sums, length in results:
        _convert(context, f"truncate_{given.name}", given, type, sums, F64, length)
    plan.body = Region([*params[: 7 + count], *adjoints], host.region.ops)
    substitute(plan.body, replaced)
    prune(plan.body)


def _convert(context: Context, name: str, target: Buffer, to: Scalar, source: Buffer, of: Scalar, count: Value) -> None:
    def element(b: Builder, index: Value) -> None:
        b.store(target, b.cast(b.load(source, of, index), to), index)

    for_each(context, name, count, element)
