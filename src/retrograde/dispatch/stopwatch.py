"""Times a launch's gradient. Adjoints, seeds and outputs are scratch of its own, so the caller's arrays stay."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack
from typing import NamedTuple

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.variants import Convention, Variants
from retrograde.plan.plan import DeviceStep, LaunchShape
from retrograde.runtime.device import get_device
from retrograde.runtime.executor import Replayable

_SECONDS_TIMED, _MOST_REPEATS, _BATCHES = 0.01, 50, 3
_FILLER = b"\x3c"  # an ordinary number in each type of float, as zeros would skip work


class Profile(NamedTuple):
    """In seconds."""

    forward: float
    gradient: float
    steps: list[tuple[DeviceStep, float]]  # each by itself, with the wait for it


class Stopwatch:
    def __init__(
        self, variants: Variants, convention: Convention, shape: LaunchShape, call: Arguments, scratch: ExitStack
    ) -> None:
        self.variants, self.shape, self.device = variants, shape, get_device(call.device)
        self.call = call = call.again(call.stream)

        def stand_in(position: int) -> tuple[int, int]:
            size = call.sizes[position] or 8
            call.add(0)
            place = len(call.values) - 1
            self.device.write(scratch.enter_context(call.scratch(place, size)), _FILLER * size, call.stream)
            return position, place

        adjoints = tuple(stand_in(position) for position, _ in convention.adjoints)
        seeds = None if convention.seeds is None else tuple(stand_in(position) for position, _ in convention.seeds)
        self.convention = convention._replace(adjoints=adjoints, seeds=seeds)

    def seconds(self, replay: Replayable, hopeless: float = math.inf) -> float:
        """A run that takes as long as `hopeless` is not repeated."""
        self.batch(replay, 1)  # compiles it
        if (once := self.batch(replay, 1)) >= hopeless:
            return once
        repeats = min(math.ceil(_SECONDS_TIMED / once), _MOST_REPEATS)
        return min(self.batch(replay, repeats) for _ in range(_BATCHES))

    def batch(self, replay: Replayable, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            self.call.run(replay)
        self.device.synchronize(self.call.stream)
        return (time.perf_counter() - start) / repeats

    def profile(self) -> Profile:
        call = self.call
        replay = self.variants.specialised(self.convention, call.device, self.shape, call.values, call.sizes)
        gradient, runs = (
            self.seconds(replay),
            [replay.timed(call.values, call.stream, call.like) for _ in range(_BATCHES)],
        )
        steps = [min(timings, key=lambda timing: timing[1]) for timings in zip(*runs, strict=True)]
        return Profile(min(self.forward() for _ in range(1 + _BATCHES)), gradient, steps)

    def forward(self) -> float:
        """Each launch gets fresh copies of what it writes: a counter that went on counting would leave its array."""
        call, forward = self.call.again(self.call.stream), self.variants.function.forward(self.call.device)
        with ExitStack() as copies:
            for at in forward.written:
                if size := call.sizes[at]:
                    copy = copies.enter_context(call.scratch(at, size))
                    self.device.copy(copy, int(self.call.values[at]), size, call.stream)
            timings = forward.specialised(self.shape, call.values, call.sizes).timed(
                call.values, call.stream, call.like
            )
        return sum(seconds for _, seconds in timings)
