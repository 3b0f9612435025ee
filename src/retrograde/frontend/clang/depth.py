"""Room on the stack for generated code, whose trees are deep: for clang while it parses, and for Python afterwards."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from retrograde.errors import SourceError, Span
from retrograde.frontend.clang.expansion import Expander, TooLong
from retrograde.frontend.source_file import MAX_BYTES
from retrograde.limits import compiling

MAX_DEPTH = 25_000
MAX_OPERATORS = 100_000
SHORTEN = "Split it into several statements."

_FRAMES_PER_LEVEL = 12
_SAFE_ON_ANY_STACK = 500
_LARGE_STACK = 1 << 30  # only what is used takes memory
_LONG_STATEMENT = re.compile(rf"(?<![^;{{}}])[^;{{}}]{{{_SAFE_ON_ANY_STACK},}}+(?!}})")  # and not a list in braces
_lock = threading.Lock()  # the size of new threads' stacks is the whole process's


def is_deep(texts: Mapping[str, str], defines: Mapping[str, str]) -> bool:
    """Whether clang, which recurses for each operator and each `else`, might overrun its stack and end the process."""
    definitions = (f"#define {name} {value}" for name, value in defines.items() if name != "__CUDA_ARCH_LIST__")
    return _is_deep(tuple(texts.items()), tuple(definitions))


@functools.lru_cache(maxsize=2)  # a source is read several times, and a library such as Eigen takes seconds
def _is_deep(texts: tuple[tuple[str, str], ...], definitions: tuple[str, ...]) -> bool:
    most, macros = 0, Expander([*(text for _, text in texts), *definitions])
    for path, written in texts:
        try:
            with room_to_recurse():
                text = macros.expanded(written)
        except TooLong:
            cause = f"with its macros expanded, {path} is larger than {MAX_BYTES >> 20} MiB, the limit for a file"
            raise SourceError(None, cause, "Turn the repetition into a loop.") from None
        most = max(most, text.count("else"))
        for match in _LONG_STATEMENT.finditer(text):
            is_table = "(" not in match[0] and "=" not in match[0]  # numbers, in a file that is included within braces
            operators = max(map(_count_operators, match[0].split(",") if is_table else [match[0]]))
            if operators > MAX_OPERATORS:
                line = text.count("\n", 0, match.end()) + 1
                raise SourceError(
                    Span(path, line, 1), f"a statement has more than {MAX_OPERATORS:,} operators", SHORTEN
                )
            most = max(most, operators)
    return most > _SAFE_ON_ANY_STACK


def _count_operators(text: str) -> int:
    return sum(map(text.count, "+-*/(?=!~&|,"))


def on_large_stack(parse: Callable[[], int]) -> int:
    with _lock, ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(_LARGE_STACK)
        os.environ["LIBCLANG_NOTHREADS"] = "1"  # else libclang moves to a thread of its own, with 8 MiB
        try:
            return pool.submit(parse).result()
        except RuntimeError:  # the process may not map so much; the usual stack is enough for all but extreme code
            return parse()
        finally:
            threading.stack_size(usual)
            del os.environ["LIBCLANG_NOTHREADS"]


def room_to_recurse() -> AbstractContextManager[None]:
    return compiling(_FRAMES_PER_LEVEL * MAX_DEPTH)
