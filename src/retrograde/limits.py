"""Python's settings for a compilation: room on the stack for nested code, and no garbage collection."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from retrograde.errors import SourceError


class _Settings:
    """They are the whole process's, so they are put back only when the last compilation ends."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.wanted: list[int] = []  # the frames that each running compilation asked for
        self.usual_limit, self.collecting = 0, True

    def enter(self, frames: int) -> None:
        with self.lock:
            if not self.wanted:
                self.usual_limit, self.collecting = sys.getrecursionlimit(), gc.isenabled()
                gc.disable()  # each full collection walks all the IR, which makes a long kernel's time quadratic
            self.wanted.append(frames)
            sys.setrecursionlimit(self.usual_limit + max(self.wanted))

    def leave(self, frames: int) -> None:
        with self.lock:
            self.wanted.remove(frames)
            sys.setrecursionlimit(self.usual_limit + max(self.wanted, default=0))
            if self.collecting and not self.wanted:
                gc.enable()


_settings = _Settings()


@contextmanager
def compiling(frames: int) -> Iterator[None]:
    """Lets Python recurse `frames` deeper than usual."""
    _settings.enter(frames)
    try:
        yield
    except RecursionError:
        raise SourceError(None, "with its calls inlined, the code is nested too deeply") from None
    finally:
        _settings.leave(frames)


compilation = compiling(20_000)  # a decorator. The passes also recurse through C, whose stack holds little more
