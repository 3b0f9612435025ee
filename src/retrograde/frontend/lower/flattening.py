"""Wraps a function so that it takes and gives the scalars of its objects, not their addresses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from retrograde.frontend.lower.memory import MemoryBuilder, held_as
from retrograde.ir.core import Function, Region, Value
from retrograde.ir.types import CType, leaves


class Passed(NamedTuple):
    """A parameter or a result. If `by_address`, the wrapped function reaches it through a pointer."""

    name: str
    ctype: CType
    by_address: bool

    def new_values(self) -> list[Value]:
        return [Value(held_as(leaf), leaf.path) for leaf in leaves(self.ctype, self.name)]

    def gather(self, b: MemoryBuilder, values: Iterator[Value]) -> Value:
        """What to pass, made of the next of `values`."""
        if not self.by_address:
            return next(values)
        copy = b.allocate(self.name, self.ctype)
        b.store_leaves(copy, self.ctype, [next(values) for _ in leaves(self.ctype)])
        return copy


def flattened(inner: Function, slots: Sequence[Passed], result: Passed | None, params: Sequence[Value]) -> Function:
    b = MemoryBuilder(Region(params))
    values = iter(params)
    arguments = [slot.gather(b, values) for slot in slots]
    if result is None or not result.by_address:
        b.region.yields = b.call(inner, arguments)
    elif inner.body.yields:  # it returns a reference
        b.region.yields = b.load_leaves(b.call(inner, arguments)[0], result.ctype)
    else:
        made = b.allocate("", result.ctype)
        b.call(inner, [made, *arguments])
        b.region.yields = b.load_leaves(made, result.ctype)
    outer = Function(inner.name, b.region, inner.span)
    outer.advice = inner.advice
    return outer
