"""What a plan is expected to cost. Plain data, for the cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from retrograde.errors import Span

Resource = Literal["memory", "loads and stores", "atomics", "arithmetic", "latency", "starting blocks"]
LAUNCH_SECONDS = 2.5e-6


class Expense(NamedTuple):
    """The time that one line would take if it had one resource of the device to itself."""

    seconds: float
    resource: Resource
    array: str  # empty for arithmetic
    line: Span | None
    kind: Literal["tape", "shared", "global"] = "global"  # of the array


class StepEstimate(NamedTuple):
    """Of a launch or a fill."""

    name: str  # the kernel's, "zero" or "copy"
    seconds: float
    limit: Resource  # the one that it needs for longest
    expenses: tuple[Expense, ...] = ()  # the largest first


class Estimate(NamedTuple):
    """Of a gradient for one launch. It ranks schedules and finds cliffs; as a time it may be off severalfold."""

    steps: tuple[StepEstimate, ...] = ()
    forward: float = 0.0  # the seconds of the kernel itself
    launch: tuple[int, ...] = ()  # as `numbers_of_launch`

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def work(self) -> float:
        """The seconds that grow with the launch."""
        return self.seconds - LAUNCH_SECONDS * len(self.steps)


def numbers_of_launch(inputs: Sequence[object], sizes: Sequence[int]) -> tuple[int, ...]:
    """All that an estimate depends on: the shape, the integers, and the sizes of the arrays."""
    arguments = (size or value for value, size in zip(inputs[7:], sizes, strict=False))
    return tuple(number for number in (*inputs[:7], *arguments) if isinstance(number, int))
