"""Gets the count of a loop from the device, or guesses it so that the host need not wait.

A kernel whose tapes outgrow the guess runs fewer blocks at once. If not even one fits, that one uses the reserve.
"""

from __future__ import annotations

import ctypes

from retrograde.ir.numbers import from_bytes
from retrograde.plan.plan import ReadBackStep
from retrograde.runtime.device import Device

_LEAST_IN_A_GRAPH = 256


class Counts:
    """Of one step of a plan."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.largest = 0  # of late
        self.latest: ctypes.c_int32 | None = None  # the device copies each count here, in its own time

    def find(self, step: ReadBackStep, address: int, stream: int) -> int:
        device = self.device
        if self.latest is not None:
            self.largest = max(self.latest.value, self.largest - self.largest // 16)
        if step.guess != "never" and device.is_capturing(stream):
            return max(2 * self.largest, _LEAST_IN_A_GRAPH)
        if step.guess == "always" and self.latest is not None and device.reserve(stream):
            device.post(address, self.latest, stream)
            return _with_room(self.largest)
        count = int(from_bytes(device.read(address, step.type.size, stream), step.type))
        self.largest = max(self.largest, count)
        if step.guess == "always" and self.latest is None and device.reserve(stream):
            self.latest = device.mailbox()
        return count


def _with_room(count: int) -> int:
    """A quarter more, and one of few numbers, as the plan is worked out for each."""
    more = count + count // 4 + 1
    return more + -more % (1 << max(more.bit_length() - 3, 0))
