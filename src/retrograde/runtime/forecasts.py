"""Expects a loop to be as long as it lately was. The count only sizes scratch, so nobody waits for a fresh one."""

from __future__ import annotations

import ctypes
from collections import deque

from retrograde.runtime.device import Device

_FIRST_GUESS = 8
_REMEMBERED = 16  # calls
_SIGNIFICANT_BITS = 3  # so that few sizes of scratch are asked for


class Forecast:
    def __init__(self, device: Device) -> None:
        self._device, self._recent = device, deque[int](maxlen=_REMEMBERED)
        self._latest: ctypes.c_int32 | None = None

    def count(self, stream: int) -> int:
        """A CUDA graph keeps its scratch for good, and so gets room to spare."""
        self._recent.append(0 if self._latest is None else self._latest.value)
        most = max(*self._recent, _FIRST_GUESS) << self._device.is_capturing(stream)
        return most + -most % (1 << most.bit_length() - _SIGNIFICANT_BITS)

    def learn(self, address: int, stream: int) -> None:
        """From the count that lies there after the work that is now on `stream`."""
        if not self._device.is_capturing(stream):
            if self._latest is None:
                self._latest = self._device.pinned_word()
            self._device.send(self._latest, address, stream)
