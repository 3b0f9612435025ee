"""Gives each value a name: the user's, unless the language, a header or the printed text itself needs that word."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires return short signed sizeof static static_assert static_cast struct switch template this thread_local throw
    true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_BUILT_INS = """
    blockDim blockIdx gridDim threadIdx warpSize abs max min size_t (u?(char|short|int|long|longlong)|float|double)[1-4]
"""
# A macro is in capitals or has its library's prefix, but for these few. A test asks the compilers for theirs.
_MACROS = r"""
    [A-Z][A-Z0-9_]\w+ cuda[A-Z]\w* rg(_\w*)?
    errno linux math_errhandling memcpy memset sched_priority stderr stdin stdout unix
"""
_RESERVED = re.compile("|".join(f"{_KEYWORDS} {_BUILT_INS} {_MACROS}".split()))

# Comments, strings and members match too, but give no word.
_WORD = re.compile(r"""//.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|(?:\.|::)\w+|\b_*([A-Za-z]\w*)""")


def identifier(name: str) -> str:
    """`name` in letters, digits and single underscores between them."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")
    return f"v{name}" if name[:1].isdigit() else name


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = dict.fromkeys(taken)
        self.suffixes: dict[str, int] = {}  # the last one tried, which keeps long kernels linear

    def new(self, hint: str) -> str:
        stem = identifier(hint) or "value"
        name = _escaped(stem)
        while name in self.taken:
            number = self.suffixes[stem] = self.suffixes.get(stem, 1) + 1
            name = _escaped(f"{stem}_{number}")
        self.taken[name] = None
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        count, suffixes = len(self.taken), dict(self.suffixes)
        yield
        self.suffixes = suffixes
        while len(self.taken) > count:
            self.taken.popitem()


def _escaped(name: str) -> str:
    return f"{name}_" if _RESERVED.fullmatch(name) else name


class _Placeholders(Names):
    def __init__(self) -> None:
        super().__init__()
        self.numbers = count()

    def new(self, hint: str) -> str:
        return f"_{next(self.numbers)}"


def names_for(draft: Callable[[Names], str]) -> Names:
    """Names that hide nothing that a text uses. `draft` prints that text, here with a placeholder for each name.

    Leading underscores do not count, as on the CPU `__expf` is a macro for `expf`.
    """
    return Names(_WORD.findall(draft(_Placeholders())))
