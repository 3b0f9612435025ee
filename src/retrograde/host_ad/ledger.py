"""Counts the gradients that a host function's backward pass launches, for `explain`."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from retrograde.dispatch.instances import Rehearsal
from retrograde.errors import Error
from retrograde.host_ad.backend import Backend
from retrograde.host_ad.launches import Launcher
from retrograde.plan.plan import LaunchShape
from retrograde.runtime.arrays.views import Array


@dataclass
class LedgerLine:
    """The launches of one kernel's gradient that have one shape and one plan."""

    name: str
    shape: LaunchShape
    rehearsal: Rehearsal  # of the first
    count: int = 0
    seconds: float = 0.0  # measured


class Ledger(Backend):
    def __init__(self, device: int, stream: int, like: Array | None, launcher: Callable[[int], Launcher]) -> None:
        super().__init__(device, stream, like, launcher)
        self.lines: dict[object, LedgerLine] = {}

    def pull_back(self, kernel: int, shape: int, arguments: int, plan: int) -> None:
        launcher, backward = self.launcher(kernel), self.plans[plan // 2]
        if isinstance(backward, Error):
            return super().pull_back(kernel, shape, arguments, plan)
        launched = launcher.read(shape, arguments)[0]
        if (key := (backward.executable, launched)) not in self.lines:
            rehearsal = launcher.rehearse(backward, shape, arguments, self.stream, self.like)
            self.lines[key] = LedgerLine(launcher.function.signature.name, launched, rehearsal)
        self.device.synchronize(self.stream)
        start = time.perf_counter()
        super().pull_back(kernel, shape, arguments, plan)
        self.device.synchronize(self.stream)
        self.lines[key].count += 1
        self.lines[key].seconds += time.perf_counter() - start
