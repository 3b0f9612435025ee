"""Gives each value a C++ name: the user's where it has one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_RESERVED = """
    alignas alignof and asm auto bitand bitor bool break case catch char class compl concept const constexpr continue
    decltype default delete do double else enum explicit export extern false float for friend goto if inline int linux
    long mutable namespace new noexcept not nullptr operator or private protected public register requires return short
    signed sizeof static struct switch template this throw true try typedef typeid typename union unix unsigned using
    virtual void volatile while xor abs assert max min printf rg rg_shared rg_trips
    blockDim blockIdx gridDim threadIdx warpSize INFINITY NAN NULL
"""


def identifier(name: str) -> str:
    """`name`, reduced to what C++ allows and does not keep for itself."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")
    return f"v{name}" if name[:1].isdigit() else name


class Names:
    def __init__(self, functions: Iterable[str] = ()) -> None:
        self.taken = dict.fromkeys([*_RESERVED.split(), *functions])
        self.suffixes: dict[str, int] = {}  # the last one tried, which keeps long kernels linear

    def new(self, hint: str) -> str:
        stem = identifier(hint)
        name = stem
        while not name or name in self.taken:
            number = self.suffixes[stem] = self.suffixes.get(stem, 1 if stem else 0) + 1
            name = f"{stem}_{number}" if stem else f"t{number}"
        self.taken[name] = None
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        count = len(self.taken)
        yield
        while len(self.taken) > count:
            self.taken.popitem()
