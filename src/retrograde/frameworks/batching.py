"""PyTorch's `vmap` where one launch cannot do the batch, and the older one that `torch.autograd` still uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from retrograde.errors import ArgumentError

_native: Any = torch._C
_functions: Any = torch
_MOST_LEVELS = 8  # of the older vmap, within each other


def one_by_one(apply: Callable[..., Any], size: int, axes: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, int]:
    """The stacked results of a call for each item, and their batch dimension."""
    if not size:
        raise ArgumentError("a kernel cannot be mapped over an empty batch")
    pairs = list(zip(arguments, axes, strict=True))
    items = [apply(*(x.select(axis, at) if isinstance(axis, int) else x for x, axis in pairs)) for at in range(size)]
    return tuple(None if column[0] is None else torch.stack(column) for column in zip(*items, strict=True)), 0


def is_vectorised(arguments: Sequence[Any]) -> bool:
    """Whether any has a hidden batch from `vectorize=True` or `is_grads_batched`, whose vmap is not torch.func's."""
    return any(isinstance(x, torch.Tensor) and _native._functorch.is_legacy_batchedtensor(x) for x in arguments)


def vectorised(rule: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Applies a rule of torch.func's kind, `rule(size, axes, *arguments)`, to the innermost hidden batch."""

    def uncovered(x: Any, level: int) -> Any:
        """With that level's batch in front, or None if it has none: PyTorch then gives it one of the size passed."""
        whole = _functions._remove_batch_dim(x, level, 0, 0) if is_vectorised([x]) else ()
        return whole if len(whole) else None

    level = next(n for n in range(_MOST_LEVELS, 0, -1) if any(uncovered(x, n) is not None for x in arguments))
    wholes = [uncovered(x, level) for x in arguments]
    size = next(len(whole) for whole in wholes if whole is not None)
    given = [x if whole is None else whole for x, whole in zip(arguments, wholes, strict=True)]
    results, axes = rule(size, [None if whole is None else 0 for whole in wholes], *given)
    pairs = zip(results, [axes] * len(results) if isinstance(axes, int) else axes, strict=True)
    return tuple(x if x is None or axis is None else _functions._add_batch_dim(x, axis, level) for x, axis in pairs)
