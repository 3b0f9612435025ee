"""The schedules that are compiled beside the heuristics' own, and how the cost model chooses among them.

It counts no registers and guesses the length of loops that data decide. So it is asked only where timings bear it out.
"""

from __future__ import annotations

from retrograde.plan.request import Request, Variant
from retrograde.plan.schedule import Override, Overrides

_WORTH_KEEPING = 0.97  # of the time that the gradient takes if it recomputes
_CLEARLY_CHEAPER = 0.95
_MOST_MISJUDGED = 3.0  # times the estimate that it seems to lose to
_NOTICEABLE_SECONDS = 2e-5
_SHARING_OUT = ("gather", "split over lanes", "split over blocks")


def is_worth_keeping(keeping: Variant, recomputing: Variant, request: Request) -> bool:
    chooser, added = request.chooser, max(keeping.estimate.forward - recomputing.estimate.forward, 0)
    is_dictated = chooser is not None and (not isinstance(chooser, Overrides) or "keep results" in dict(chooser))
    # The forward that is split off knows that its arrays do not overlap, which speeds a loop that data decide.
    is_quicker = _has(keeping, "counted by the forward", "window")
    return is_dictated or is_quicker or keeping.estimate.work + added < _WORTH_KEEPING * recomputing.estimate.work


def candidates(variant: Variant, request: Request) -> list[Overrides]:
    if request.chooser is not None or variant.estimate.work < _NOTICEABLE_SECONDS:
        return []
    return [Overrides([change]) for change in (*_fewer_blocks(variant), *_forward_first(variant))]


def _fewer_blocks(variant: Variant) -> list[Override]:
    """For blocks that end faster than the device can start them."""
    may_coarsen = "coarsen" in variant.offered and not _has(variant, "coarsen")
    if not may_coarsen or max(variant.estimate.steps, key=lambda step: step.seconds).limit != "starting blocks":
        return []
    return [Override("coarsen", (("count", count),)) for count in (2, 8)]


def _forward_first(variant: Variant) -> list[Override]:
    return [Override("forward first", ())] if "forward first" in variant.offered and _has(variant, "no gather") else []


def better(first: Variant, second: Variant) -> Variant:
    """A forward launch of the gradient's own pays where the rest is then shared out anew. Estimates undervalue that."""
    if _has(second, "forward first"):
        is_shared_anew = any(_has(second, name) and not _has(first, name) for name in _SHARING_OUT)
        return second if is_shared_anew and second.estimate.work < _MOST_MISJUDGED * first.estimate.work else first
    return second if second.estimate.work < _CLEARLY_CHEAPER * first.estimate.work else first


def _has(variant: Variant, *names: str) -> bool:
    return any(step.name in names for step in variant.schedule.steps)
