"""Room on Python's stack for passes that recurse into nested code."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from retrograde.errors import SourceError

_FRAMES = 20_000
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def deep_recursion(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # The limit is shared by all threads, so lowering it again could pull it from under another compilation.
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES))
        try:
            return function(*args, **kwargs)
        except RecursionError:
            raise SourceError(None, "with its calls inlined, the code is nested too deeply") from None

    return wrapper
