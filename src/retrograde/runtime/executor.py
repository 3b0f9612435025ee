"""Runs plans. Each is specialised once for a call's integers and sizes, and then replayed on any floats and arrays."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from retrograde.ir.numbers import Number, from_bytes
from retrograde.plan.plan import AllocateStep, DeviceStep, FillStep, LaunchShape, LaunchStep, Plan, ReadBackStep
from retrograde.plan.specialise import Places, Stage, specialise
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.device import CompiledKernel, get_device
from retrograde.runtime.forecasts import Forecast
from retrograde.runtime.memo import Memo, unlocked_cached_property

_MOST_REMEMBERED = 4096
_LEAST_GUESS = 256

Picker = Callable[[Sequence[Any]], Sequence[Any]]
_Action = Callable[[list[Any], int], None]  # takes the frame and the stream


def picker(places: Sequence[int]) -> Picker:
    """Gives these items of a sequence, in a fraction of the time of a comprehension."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Executable:
    """A plan on one device, and its replay cache. Each kernel is compiled when a run first needs it."""

    def __init__(self, plan: Plan, device: int) -> None:
        self.plan, self.device = plan, get_device(device)
        self.read, self.written = plan.positions("argument"), plan.positions("output")
        self.checked = any(code.sites is not None for code in plan.kernels)
        self.kernels: dict[int, CompiledKernel] = {}
        self._integers = picker(sorted(plan.positions("integer")))
        self._sizes: Picker = tuple if self.checked else picker(sorted(plan.positions("size")))
        self.forecasts = {
            step.target: Forecast(self.device)
            for step in plan.steps
            if isinstance(step, ReadBackStep) and step.kind == "forecast"
        }
        self._replays = Memo[Replayable](_MOST_REMEMBERED)

    def load(self, indices: set[int]) -> None:
        missing = sorted(indices - self.kernels.keys())
        codes = [self.plan.kernels[index] for index in missing]
        if len(missing) > 1:
            with ThreadPoolExecutor() as pool:
                self.kernels.update(zip(missing, pool.map(self.device.load, codes), strict=True))
        elif missing:
            self.kernels[missing[0]] = self.device.load(codes[0])

    def specialised(
        self,
        shape: LaunchShape,
        values: Sequence[Number],
        sizes: Sequence[int],
        adjoints: Places = (),
        seeds: Places = (),
        limit: int = -1,
        held: int = 0,
    ) -> Replayable:
        """`sizes` has the bytes behind each of `values`, or 0 for a number. `held` counts against `limit`."""
        key = (shape, adjoints, seeds, limit, held, len(values), *self._sizes(sizes), *self._integers(values))
        if found := self._replays.get(key):
            return found
        stage = specialise(self.plan, shape, values, sizes, adjoints, seeds, limit, self._occupancy, held)
        return self._replays.keep(key, Replayable(self, stage))

    def _occupancy(self, kernel: int, threads: int, shared: int) -> int:
        self.load({kernel})
        return self.kernels[kernel].resident_blocks(threads, shared)


class Replayable:
    """A stage of a specialised plan, on a device.

    Whatever can fail (compiling, a block that does not fit, allocating) does so before the stage writes anything.
    """

    def __init__(self, executable: Executable, stage: Stage) -> None:
        self.executable, self.device, self.stage = executable, executable.device, stage
        self._added, self._read_back = stage.added, stage.read_back
        self._allocations = [step for step in stage.steps if isinstance(step, AllocateStep)]
        self._next = Memo[Replayable](_MOST_REMEMBERED)  # by the count
        self._largest_count = 0

    def after(self, steps: Sequence[DeviceStep]) -> Replayable:
        """With these first. Their places are among the call's values."""
        return Replayable(self.executable, self.stage._replace(steps=(*steps, *self.stage.steps)))

    def run(
        self, values: Sequence[Number], stream: int, like: Array | None, rehearsal: list[DeviceStep | int] | None = None
    ) -> None:
        """Scratch comes from the library of the array `like`.

        A `rehearsal` gets each step and count. Only the steps before a count are then taken, which write only scratch.
        """
        if rehearsal is not None:
            rehearsal += self.stage.steps
            if not self._read_back:
                return
        frame: list[Any] = [*values, *self._added]
        actions, scratch = self._actions, []
        try:
            for place, size in self._allocations:
                scratch.append(allocation := (like or self.device).allocate(size or 1, stream))
                frame[place] = allocation[0]
            for action in actions:
                action(frame, stream)
            if self._read_back:
                step, resume = self._read_back
                forecast = self.executable.forecasts.get(step.target)
                count = forecast.count(stream) if forecast else self._count(step, frame, stream)
                if rehearsal is not None and not forecast:
                    rehearsal.append(count)
                following = self._next.get(count) or self._next.keep(count, self._following(resume(count)))
                following.run(frame, stream, like, rehearsal)
                if forecast and rehearsal is None:
                    forecast.learn(frame[step.source] + step.element * step.type.size, stream)
        finally:
            for address, free in scratch:
                free(address)

    def timed(self, values: Sequence[Number], stream: int, like: Array | None) -> list[tuple[DeviceStep, float]]:
        """Runs it, waiting for each fill and launch, and gives their seconds."""
        timings: list[tuple[DeviceStep, float]] = []
        self.device.synchronize(stream)
        _TimedReplayable(self.executable, self.stage, timings).run(values, stream, like)
        return timings

    def _following(self, stage: Stage) -> Replayable:
        return Replayable(self.executable, stage)

    def _count(self, step: ReadBackStep, frame: list[Any], stream: int) -> int:
        if step.kind == "guessable" and self.device.is_capturing(stream):
            return max(2 * self._largest_count, _LEAST_GUESS)
        address, offset, size = frame[step.source], step.element * step.type.size, step.type.size
        sent = self.device.sent_counts.get(address)
        data = sent()[offset : offset + size] if sent else self.device.read(address + offset, size, stream)
        count = int(from_bytes(data, step.type))
        self._largest_count = max(self._largest_count, count)
        return count

    @unlocked_cached_property
    def _actions(self) -> list[_Action]:
        steps = self.stage.steps
        self.executable.load({step.kernel for step in steps if isinstance(step, LaunchStep) and 0 not in step.grid})
        return [action for step in steps if (action := self._action(step))]

    def _action(self, step: DeviceStep) -> _Action | None:
        device, checked = self.device, self.executable.checked
        match step:
            case AllocateStep(_, size) if size >> 48:
                raise device.out_of_memory(size)
            case AllocateStep(target, size) if checked:  # reading it unwritten gives NaN
                return lambda frame, stream: device.write(frame[target], b"\xff" * size, stream)
            case FillStep(target, None, size) if size:
                return lambda frame, stream: device.clear(frame[target], size, stream)
            case FillStep(target, int(source), size) if size:
                return lambda frame, stream: device.copy(frame[target], frame[source], size, stream)
            case LaunchStep(index, grid, block, parts, arguments) if 0 not in grid:
                kernel, shared, pick = self.executable.kernels[index], sum(parts), picker(arguments)
                kernel.prepare(block, shared)
                if not checked:
                    return lambda frame, stream: kernel.launch(grid, block, shared, pick(frame), stream)
                from retrograde.runtime.cpu.checking import launch_checked

                arrays = [(place, size) for place, size in enumerate(self.stage.sizes) if size]
                return lambda frame, _: launch_checked(
                    kernel, grid, block, shared, pick(frame), [(frame[place], size) for place, size in arrays]
                )
        return None


class _TimedReplayable(Replayable):
    def __init__(self, executable: Executable, stage: Stage, timings: list[tuple[DeviceStep, float]]) -> None:
        super().__init__(executable, stage)
        self.timings = timings

    def _following(self, stage: Stage) -> Replayable:
        return _TimedReplayable(self.executable, stage, self.timings)

    def _action(self, step: DeviceStep) -> _Action | None:
        if (action := super()._action(step)) is None:
            return None

        def timed(frame: list[Any], stream: int) -> None:
            start = time.perf_counter()
            action(frame, stream)
            self.device.synchronize(stream)
            self.timings.append((step, time.perf_counter() - start))

        return timed


def without_kernels(device: int, steps: Sequence[DeviceStep]) -> Replayable:
    return Replayable(Executable(Plan(), device), Stage(tuple(steps)))
