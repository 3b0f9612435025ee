"""Copies a few bytes to pinned host memory, so that reading them later waits for nothing that came after the copy."""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from retrograde.runtime.cuda import driver

_AT_ONCE = 64  # pinning memory is slow
_PAGE = 4096


class _Mailbox(NamedTuple):
    address: int
    filled: Any  # an event


class Mailboxes:
    def __init__(self, call: Callable[..., Any]) -> None:
        """`call` calls a driver function in the device's context."""
        self._call = call
        self._unused = defaultdict[int, deque[_Mailbox]](deque)  # by their size, and the longest unused first
        self._words = list[int]()

    def word(self) -> ctypes.c_int32:
        """A zero that may be read at any time. It is never reused, as a copy may still be on its way."""
        try:
            word = ctypes.c_int32.from_address(self._words.pop())
        except IndexError:
            start = int(self._call("cuMemAllocHost", _PAGE))
            word = ctypes.c_int32.from_address(start)
            self._words += range(start, start + _PAGE, ctypes.sizeof(word))[1:]
        word.value = 0
        return word

    def post(self, address: int, nbytes: int, stream: int) -> Callable[[], bytes]:
        mailbox = self._take(nbytes)

        def collect() -> bytes:
            self._call("cuEventSynchronize", mailbox.filled)
            return ctypes.string_at(mailbox.address, nbytes)

        weakref.finalize(collect, self._unused[nbytes].append, mailbox).atexit = False
        self._call("cuStreamWaitEvent", stream, mailbox.filled, 0)  # a copy that nobody collected may still be to come
        self._call("cuMemcpyDtoHAsync", mailbox.address, address, nbytes, stream)
        self._call("cuEventRecord", mailbox.filled, stream)
        return collect

    def _take(self, nbytes: int) -> _Mailbox:
        try:
            return self._unused[nbytes].popleft()
        except IndexError:
            start = int(self._call("cuMemAllocHost", _AT_ONCE * nbytes))
            untimed = driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING
            first, *others = (
                _Mailbox(start + at * nbytes, self._call("cuEventCreate", untimed)) for at in range(_AT_ONCE)
            )
            self._unused[nbytes] += others
            return first
