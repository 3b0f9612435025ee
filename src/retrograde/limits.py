"""Python's settings for a compilation: room on the stack for nested code, and no garbage collection."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from retrograde.errors import SourceError

_FRAMES = 20_000
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compilation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # The limit is shared by all threads, so lowering it again could pull it from under another compilation.
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES))
        collecting = gc.isenabled()
        gc.disable()  # each full collection walks all the IR, which makes a long kernel's time quadratic
        try:
            return function(*args, **kwargs)
        except RecursionError:
            raise SourceError(None, "with its calls inlined, the code is nested too deeply") from None
        finally:
            if collecting:
                gc.enable()

    return wrapper
