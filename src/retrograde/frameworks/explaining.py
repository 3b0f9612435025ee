"""What an operator's backward pass does for one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from retrograde.frameworks.execution import Form, is_inexact
from retrograde.frameworks.interface import Flat


def explain_call(
    form: Form,
    flat: Flat,
    needed: Sequence[int],
    zeros: Callable[[Sequence[int], str], Any],
    deterministic: bool = False,
    profile: bool = False,
) -> str:
    """The kernel may write to `flat`'s arrays. With none `needed`, it takes all that hold floats."""
    if form.execution.backward:
        return f"{form.function.signature.name} was given its own backward, which is all that its backward pass runs."
    floats = [at for at, dtype in enumerate(form.outline.dtypes) if is_inexact(dtype) and form.places[at] is not None]
    positions = [*form.places_of(needed or floats), *(form.positions[at] for at in form.float_results)]
    dtypes = dict(zip(form.results, form.dtypes, strict=False))
    arguments = form.arguments(flat, flat.arrays, lambda at, shape: zeros(shape, dtypes[at]))
    gradient = form.gradient(form.function, positions, deterministic)
    if form.execution.target.kind != "kernel":
        return gradient.explain(*arguments, profile=profile)
    grid, block, (shared,) = flat.rebuild(flat.arrays)[2]
    return gradient.explain(grid, block, *arguments, shared_mem=shared, profile=profile)
