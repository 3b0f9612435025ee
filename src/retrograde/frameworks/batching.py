"""PyTorch's `vmap`, for kernels, which have no batch dimension to spare."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from retrograde.errors import ArgumentError


def one_by_one(apply: Callable[..., Any], size: int, axes: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, int]:
    """The stacked results of a call for each item, and their batch dimension."""
    if not size:
        raise ArgumentError("a kernel cannot be mapped over an empty batch")
    pairs = list(zip(arguments, axes, strict=True))
    items = [apply(*(x.select(axis, at) if isinstance(axis, int) else x for x, axis in pairs)) for at in range(size)]
    return tuple(None if column[0] is None else torch.stack(column) for column in zip(*items, strict=True)), 0
