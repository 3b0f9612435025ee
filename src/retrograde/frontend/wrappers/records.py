"""What a translation gives. Plain data, for the cache."""

from __future__ import annotations

from typing import Any, NamedTuple

from retrograde.errors import Span

# How a value passes between Python and C++: ("tensor",), ("int", bits, signed), ("float", bits), ("bool",), ("str",),
# ("scalar",), ("dtype",), ("device",), ("void",), ("other", spelling), or "optional", "list", "view", "tuple" or
# "reference" and then the passings within.
Passing = tuple[Any, ...]


class Prototype(NamedTuple):
    names: tuple[str, ...]
    parameters: tuple[Passing, ...]
    result: Passing


class Translated(NamedTuple):
    text: str
    spans: list[Span | None]  # of each line
    refusals: list[tuple[Span | None, str, str]]  # the arguments of each SourceError
    exports: dict[str, str]  # the name in the text of each symbol that other files may use
    blocks: list[tuple[str, str]]  # each function that binds others, and its namespace and dispatch key if it has any
    public: dict[str, tuple[str, Prototype]]  # the functions that take tensors, by their names in C++
    templates: frozenset[str]  # the function templates that it defines
