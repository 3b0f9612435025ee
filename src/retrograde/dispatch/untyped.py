"""Functions that move bytes through `void*` or `int4*`, so that only a call's arrays tell which floats those are."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.functions import Instantiation, array_kind
from retrograde.ir.types import Scalar

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

Held = tuple[tuple[int, Scalar], ...]  # the position of each such pointer, and the type of its floats


class Typed(Instantiation):
    """As if those pointers had been declared to point to their floats."""

    def __init__(self, original: Instantiation, held: Held) -> None:
        self.original, self.held = original, held
        super().__init__(original.library, original.name, ("typed", original.digest, held))

    def lower(self) -> Entry:
        entry = self.original.lower()
        entry.held = dict(self.held)
        return entry


_typed = functools.lru_cache(256)(Typed)


def typed_by_arguments(function: Instantiation, arguments: Sequence[object]) -> Instantiation:
    """`function`, with the floats that these arguments pass for its untyped pointers."""
    return typed_by_call(function, function.bind(arguments)) if function.usage.only_moved else function


def typed_by_call(function: Instantiation, call: Arguments) -> Instantiation:
    held = []
    for position in sorted(function.usage.only_moved):
        array = call.arrays[position]
        scalar = array_kind(array.dtype).scalar if array else None
        if scalar and scalar.is_float:
            held.append((position, scalar))
    return _typed(function, tuple(held)) if held else function
