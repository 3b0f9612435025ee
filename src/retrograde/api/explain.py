"""What one launch of a gradient costs, where, and what its user could change."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from retrograde.api.source import kernels_text
from retrograde.dispatch.instances import Rehearsal
from retrograde.host_ad.ledger import Ledger
from retrograde.host_ad.programs import HostProgram
from retrograde.plan.estimate import Estimate, Expense
from retrograde.plan.plan import AllocateStep, FillStep, LaunchStep
from retrograde.plan.schedule import REDUCTION_LEVELS, Decision

_COSTLIEST = 3
_OF_A_LAUNCH = {
    "latency": ("waiting, as too few threads each do much in a row", "launch more blocks, each with less to do"),
    "starting blocks": ("starting blocks that each do little", "launch fewer blocks, each with more to do"),
}
_WHY_ATOMIC = {*REDUCTION_LEVELS, "atomic", "no gather", "exact bins", "privatise"} - {"register reduction"}
_WHY_SAVED = {"checkpoint", "counted", "window", "saved when taken"}


def explanation(rehearsal: Rehearsal) -> str:
    variant, _, estimate, profile = rehearsal
    totals = [_total("Estimated for the GPU", estimate.seconds, estimate.forward)]
    if profile:
        totals.append(_total("Measured", profile.gradient, profile.forward))
    ranked = enumerate(_costliest(estimate), 1)
    sections = {
        "\n".join(totals): list(_steps(rehearsal)),
        "Costliest": [line for rank, expense in ranked for line in _advice(rank, expense, variant.schedule.steps)],
        "Decisions": variant.schedule.describe() or ["nothing named depends on anything named"],
    }
    parts = ["\n  ".join([heading, *lines]) for heading, lines in sections.items() if lines]
    return "\n\n".join([*parts, kernels_text(variant.program)])


def explain_program(program: HostProgram, args: Sequence[object], device: object, profile: bool) -> str:
    """Each kernel's gradient, the costliest first."""
    from retrograde.api.checking.program_probe import ProgramProbe

    with ExitStack() as stack:
        probe = ProgramProbe(program, args, device, stack)
        recording = probe.reverse(Ledger)
        recording = probe.reverse(Ledger) if profile else recording  # the first run compiles
    assert isinstance(recording.backend, Ledger)
    lines = sorted(recording.backend.lines.values(), key=lambda line: -line.count * line.rehearsal.estimate.seconds)
    if not lines:
        return "Its backward pass launches nothing."
    estimates = [(line.count, line.rehearsal.estimate) for line in lines]
    totals = sum(n * one.seconds for n, one in estimates), sum(n * one.forward for n, one in estimates)
    summary, (kept, repeated) = [_total("Estimated for the GPU", *totals)], recording.cost
    for line in lines:
        measured = f", measured {_time(line.seconds)}" if profile else ""
        launch = f"{line.name}<<<{line.shape[0]}, {line.shape[1]}>>>"
        summary.append(f"{line.count:,} of {launch}: {_time(line.count * line.rehearsal.estimate.seconds)}{measured}")
    summary.append(f"kept for the backward pass: {kept:,} bytes")
    if repeated:
        summary.append(f"repeated from checkpoints: {repeated:,} steps, which a larger scratch_limit would lessen")
    costliest = {line.name: line.rehearsal for line in reversed(lines)}
    kernels = [
        f"One launch of {name}\n{explanation(costliest[name])}" for name in dict.fromkeys(one.name for one in lines)
    ]
    return "\n\n".join(["\n  ".join(summary), *kernels])


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f} ms"


def _total(heading: str, gradient: float, forward: float) -> str:
    return f"{heading}: {_time(gradient)}, {gradient / forward:,.1f} times the forward's {_time(forward)}"


def _steps(rehearsal: Rehearsal) -> Iterator[str]:
    """The fills are taken together."""
    variant, steps, estimate, profile = rehearsal
    launches = [step for step in estimate.steps if step.name not in ("zero", "copy")]
    timings = profile.steps if profile else []

    def times(estimated: float, measured: Sequence[float]) -> str:
        return _time(estimated) + (f", measured {_time(sum(measured))}" if profile else "")

    fills = [step for step in steps if isinstance(step, FillStep) and step.size]
    if fills:
        zeroed = sum(step.size for step in fills if step.source is None)
        amounts = {"zero": zeroed, "copy": sum(step.size for step in fills) - zeroed}
        said = " and ".join(f"{verb} {size:,} bytes" for verb, size in amounts.items() if size)
        estimated = estimate.seconds - sum(launch.seconds for launch in launches)
        yield f"{said}: {times(estimated, [seconds for step, seconds in timings if isinstance(step, FillStep)])}"
    for step in steps:
        if isinstance(step, int):
            yield f"wait for the count of iterations: {step}"
        elif isinstance(step, LaunchStep) and 0 not in step.grid:
            own, shared = launches[step.kernel], f", {sum(step.shared)}" if any(step.shared) else ""
            measured = [
                seconds for one, seconds in timings if isinstance(one, LaunchStep) and one.kernel == step.kernel
            ]
            launch = f"{variant.program.kernels[step.kernel].name}<<<{step.grid}, {step.block}{shared}>>>"
            yield f"{launch}: {times(own.seconds, measured)}, limited by {own.limit}"
    yield f"scratch in all: {sum(step.size for step in steps if isinstance(step, AllocateStep)):,} bytes"


def _costliest(estimate: Estimate) -> list[Expense]:
    """Each use of an array counts once, by the resource that it needs for longest."""
    seconds: dict[Expense, float] = defaultdict(float)
    for expense in (expense for step in estimate.steps for expense in step.expenses):
        if expense.line or expense.kind == "tape" or expense.resource in _OF_A_LAUNCH:  # the rest is bookkeeping
            seconds[expense._replace(seconds=0)] += expense.seconds
    largest: dict[object, Expense] = {}
    for expense, total in sorted(seconds.items(), key=lambda item: -item[1]):
        largest.setdefault((expense.array or expense.resource, expense.line), expense._replace(seconds=total))
    return list(largest.values())[:_COSTLIEST]


def _advice(rank: int, expense: Expense, decisions: Sequence[Decision]) -> Iterator[str]:
    (doing, cure), line = _in_words(expense), expense.line
    place = f"{os.path.basename(line.file)}:{line.line}: " if line else ""
    yield f"{rank}. {place}{doing}, {_time(expense.seconds)}"
    if line and line.text.strip():
        yield f"       {line.text.strip()[:200]}"
    if expense.resource == "atomics":
        array = expense.array.removesuffix("_copies")  # of one that is privatised
        own = [step for step in decisions if step.name in _WHY_ATOMIC and step.subject in (array, expense.array)]
    else:
        own = [step for step in decisions if step.name in _WHY_SAVED and expense.kind == "tape"]
    yield from (f"   Why: {says}" for says in dict.fromkeys(step.says for step in own) if says)
    yield f"   Try: {cure}"


def _in_words(expense: Expense) -> tuple[str, str]:
    """What it is, and what would make it cheaper."""
    array, primal = expense.array, expense.array.removeprefix("d_")
    what = f"the gradient of '{primal}'" if primal != array else f"'{array}'"
    if expense.resource in _OF_A_LAUNCH:
        return _OF_A_LAUNCH[expense.resource]
    if expense.kind == "tape":
        cure = "carry less from one iteration to the next, or give the loop's function a custom derivative"
        return f"saving '{array}' in each iteration, and reading it back", cure
    if expense.resource == "atomics" and expense.kind == "shared":
        cure = "read the global array here: a stencil or a product over that needs no atomics"
        return f"atomic additions to {what}, in shared memory, where each is a loop", cure
    if expense.resource == "atomics":
        cure = "make its index a sum of multiples of thread indices and counters, or leave it out of the names"
        return f"atomic additions to {what}", cure
    if expense.resource == "arithmetic":
        return "computing this line again, and its slopes", "fast_math=True, or a custom derivative that does less"
    if not array:
        return "shuffles", "reduce within each thread first, so that fewer values cross lanes"
    if expense.resource == "memory":
        return f"moving {what} to or from memory", "a narrower type, or fewer names"
    cure = "let neighbouring threads reach neighbouring elements, and keep in a variable what is used again"
    return f"loads and stores of {what}", cure
