"""Keeps the runs of host functions until their backward passes. JAX holds only their tickets' bytes.

A ticket that Python gets as an array keeps its run as long as that array lives. XLA does not say when it drops one that
was made under `jit`, so of those each function keeps the latest few, and one more whenever that proved too few.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any

from retrograde.frameworks.execution import Execution
from retrograde.frameworks.programs import Ticket, tickets

_KEPT_AT_FIRST, _MOST_REMEMBERED = 4, 4096


class Waiting:
    def __init__(self) -> None:
        self._runs: dict[bytes, Ticket] = {}
        self._dropped: deque[bytes] = deque(maxlen=_MOST_REMEMBERED)
        self._room, self._lock = _KEPT_AT_FIRST, threading.Lock()  # each device calls back on a thread of its own

    def add(self, ticket: Ticket) -> None:
        with self._lock:
            self._runs[bytes(ticket)] = ticket
            while len(self._runs) > self._room:
                self._dropped.append(oldest := next(iter(self._runs)))
                del self._runs[oldest]

    def take(self, name: bytes) -> Ticket | None:
        with self._lock:
            ticket = self._runs.pop(name, None)
            self._room += ticket is None and name in self._dropped
        return tickets.get(name) if ticket is None else ticket

    def give_to(self, array: Any) -> None:
        weakref.finalize(array, lambda _: None, self.take(bytes(array.tolist()))).atexit = False


_waiting: weakref.WeakKeyDictionary[Execution, Waiting] = weakref.WeakKeyDictionary()


def waiting_for(execution: Execution) -> Waiting:
    return _waiting.get(execution) or _waiting.setdefault(execution, Waiting())
