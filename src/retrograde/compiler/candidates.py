"""The schedules that are compiled beside the heuristics' own, and how the cost model chooses among them.

It counts no registers and guesses the length of loops that data decide. So it is asked only where timings bear it out.
"""

from __future__ import annotations

from retrograde.plan.request import Request, Variant
from retrograde.plan.schedule import Override, Overrides

_WORTH_KEEPING = 0.97  # of the time that the gradient takes if it recomputes
_CLEARLY_CHEAPER = 0.95
_ROOM_FOR_A_FORWARD = 1.5
_NOTICEABLE_SECONDS = 2e-5


def is_worth_keeping(keeping: Variant, recomputing: Variant, request: Request) -> bool:
    chooser, added = request.chooser, max(keeping.estimate.forward - recomputing.estimate.forward, 0)
    is_dictated = chooser is not None and (not isinstance(chooser, Overrides) or "keep results" in dict(chooser))
    spares_a_launch = any(step.name == "counted by the forward" for step in keeping.schedule.steps)
    return is_dictated or spares_a_launch or keeping.estimate.work + added < _WORTH_KEEPING * recomputing.estimate.work


def candidates(variant: Variant, request: Request) -> list[Overrides]:
    if request.chooser is not None or variant.estimate.work < _NOTICEABLE_SECONDS:
        return []
    return [Overrides([change]) for change in (*_fewer_blocks(variant), *_forward_first(variant))]


def _fewer_blocks(variant: Variant) -> list[Override]:
    """For blocks that end faster than the device can start them."""
    may_coarsen = "coarsen" in variant.offered and not any(step.name == "coarsen" for step in variant.schedule.steps)
    if not may_coarsen or max(variant.estimate.steps, key=lambda step: step.seconds).limit != "starting blocks":
        return []
    return [Override("coarsen", (("count", count),)) for count in (2, 8)]


def _forward_first(variant: Variant) -> list[Override]:
    """It pays where the rest is then shared out anew."""
    may_gain = variant.estimate.work > _ROOM_FOR_A_FORWARD * variant.estimate.forward
    return [Override("forward first", ())] if may_gain and "forward first" in variant.offered else []


def cheaper(first: Variant, second: Variant) -> Variant:
    return second if second.estimate.work < _CLEARLY_CHEAPER * first.estimate.work else first
