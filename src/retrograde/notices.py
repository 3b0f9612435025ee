"""What is told to the user on the way: warnings at their own line, and progress on a terminal."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_PACKAGE = os.path.dirname(os.path.abspath(__file__)) + os.sep
QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LINES = 0.25


def warn(message: str) -> None:
    """At the innermost call from outside this package."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    warnings.warn(
        message, stacklevel=next((at for at, file in enumerate(files, 1) if not file.startswith(_PACKAGE)), 1)
    )


def _on_terminal() -> bool:
    return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()


class Progress:
    """One line on a terminal, which appears only once the work has taken a while, and is wiped at its end."""

    def __init__(self) -> None:
        self.started, self.width = time.monotonic(), 0
        self.due = self.started + QUIET_SECONDS

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self.width:
            print("", " " * self.width, "", sep="\r", end="", file=sys.stderr, flush=True)

    def show(self, doing: str) -> None:
        now = time.monotonic()
        if now >= self.due and _on_terminal():
            line = f"retrograde: {doing} ({now - self.started:.0f} s)"
            self.due, self.width = now + _SECONDS_BETWEEN_LINES, max(self.width, len(line))
            print(f"\r{line:{self.width}}", end="", file=sys.stderr, flush=True)


_ticking = threading.Lock()


@contextmanager
def ticking(doing: str) -> Iterator[None]:
    """Progress for work that cannot report any itself. Of several at once, the first has the line."""
    if not _on_terminal() or not _ticking.acquire(blocking=False):
        yield
        return
    done = threading.Event()

    def tick() -> None:
        with Progress() as progress:
            while not done.wait(_SECONDS_BETWEEN_LINES):
                progress.show(doing)

    ticker = threading.Thread(target=tick, daemon=True)
    try:
        ticker.start()
        yield
    finally:
        done.set()
        _ticking.release()
        ticker.join()
