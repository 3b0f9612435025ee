"""What a compilation asks of the process: room on the stack for nested code, no garbage collection, and no fork."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  its hook for forks must be older than ours, so that it locks after ours
import gc
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from retrograde.errors import SourceError


class _Settings:
    """They are the whole process's, so they are put back only when the last compilation ends."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.wanted: list[int] = []  # the frames that each running compilation asked for
        self.usual_limit, self.our_limit, self.collecting = 0, 0, True

    def enter(self, frames: int) -> None:
        with self.lock:
            if not self.wanted:
                self.collecting = gc.isenabled()
                gc.disable()  # each full collection walks all the IR, which makes a long kernel's time quadratic
            self.wanted.append(frames)
            self.make_room()

    def leave(self, frames: int) -> None:
        with self.lock:
            self.wanted.remove(frames)
            self.make_room()
            if self.collecting and not self.wanted:
                gc.enable()

    def make_room(self) -> None:
        if sys.getrecursionlimit() != self.our_limit:  # the user has set it since
            self.usual_limit = sys.getrecursionlimit()
        self.our_limit = self.usual_limit + max(self.wanted, default=0)
        sys.setrecursionlimit(self.our_limit)


class _Forks:
    """A child would inherit a compilation's locks, half-made imports and pipes, but not the thread that finishes it."""

    def __init__(self) -> None:
        self.reset()
        self.busy: Counter[int] = Counter()  # how many compilations each thread is within

    def reset(self) -> None:
        self.changed, self.waiting = threading.Condition(), 0

    def wait(self) -> None:
        self.changed.acquire()
        self.waiting += 1
        self.changed.wait_for(lambda: self.busy.keys() <= {threading.get_ident()})

    def resume(self) -> None:
        self.waiting -= 1
        self.changed.notify_all()
        self.changed.release()


_settings, _forks = _Settings(), _Forks()
os.register_at_fork(before=_forks.wait, after_in_parent=_forks.resume, after_in_child=_forks.reset)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Another thread's fork waits for the end of this. Nothing within may wait for a thread that also delays forks."""
    thread = threading.get_ident()
    with _forks.changed:
        _forks.changed.wait_for(lambda: thread in _forks.busy or not _forks.waiting)
        _forks.busy[thread] += 1
    try:
        yield
    finally:
        with _forks.changed:
            _forks.busy -= Counter([thread])
            _forks.changed.notify_all()


@contextmanager
def compiling(frames: int) -> Iterator[None]:
    """Lets Python recurse `frames` deeper than usual."""
    with delaying_forks():
        _settings.enter(frames)
        try:
            yield
        except RecursionError:
            raise SourceError(None, "with its calls inlined, the code is nested too deeply") from None
        finally:
            _settings.leave(frames)


compilation = compiling(20_000)  # a decorator. The passes also recurse through C, whose stack holds little more
