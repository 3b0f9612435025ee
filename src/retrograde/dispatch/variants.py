"""Finds, or compiles, the variant of a gradient that holds for a launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from retrograde.dispatch.functions import Instantiation
from retrograde.ir.numbers import Number
from retrograde.plan.request import Request, Variant
from retrograde.runtime import cache
from retrograde.runtime.executor import Executable


class Loaded(NamedTuple):
    variant: Variant
    executable: Executable


class Variants:
    """A request has a short list of variants, in memory and on disk. A launch takes the first that holds for it."""

    def __init__(self, function: Instantiation) -> None:
        self.function = function
        self.loaded: dict[tuple[Request, int], list[Loaded]] = {}

    def find(self, request: Request, device: int, inputs: Sequence[Number], sizes: Sequence[int]) -> Loaded:
        def holds(variant: Variant) -> bool:
            return variant.guards.answer(inputs, sizes) == variant.answers

        loaded = self.loaded.setdefault((request, device), [])
        for each in loaded:
            if holds(each.variant):
                return each
        function = self.function.on(device)
        for number in itertools.count():
            key = cache.digest(function.digest, "gradient", _stable(request), number)
            variant = cache.fetch(key)
            if variant is None:
                variant = Variants(function).compile(request, inputs, sizes)
                cache.store(key, variant)
                break
            if holds(variant):
                break
        loaded.append(found := Loaded(variant, Executable(variant.program, device)))
        return found  # the last one may be another thread's by now

    def general(self, request: Request) -> Variant:
        """The variant that holds for any launch."""
        return cache.cached(
            (self.function.digest, "general", _stable(request)), lambda: self.compile(request, None, ())
        )

    def compile(self, request: Request, inputs: Sequence[Number] | None, sizes: Sequence[int]) -> Variant:
        from retrograde.compiler.pipeline import compile_gradient

        return compile_gradient(self.function.lower(), request, inputs, sizes, fast_math=self.function.fast_math)


def _stable(request: Request) -> tuple[object, ...]:
    """A set's order differs between processes."""
    return tuple(sorted(field) if isinstance(field, frozenset) else field for field in request)
