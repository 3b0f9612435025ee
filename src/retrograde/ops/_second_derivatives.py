"""The derivative of `div_grad` in PyTorch's own operations, so that autograd can differentiate it to any order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def reverse_div_grad(seeds: Sequence[Any], operands: Sequence[Any], need: Sequence[bool]) -> list[Any]:
    """The gradients of `dy`, `a` and `b` from those of `da = dy / conj(b)` and `db = -dy * conj(a / b / b)`."""
    import torch

    like = next(seed for seed in seeds if seed is not None)
    dy, a, b = (
        torch.as_tensor(x, device=like.device, dtype=None if torch.is_tensor(x) else like.dtype) for x in operands
    )
    wide = torch.promote_types(like.dtype, torch.float32)
    dy, a, b = dy.to(wide), a.to(wide), b.to(wide)
    seed_a, seed_b = (None if seed is None else seed.to(wide) / b for seed in seeds)
    d_dy = d_a = d_b = torch.zeros_like(dy)
    if seed_a is not None:
        d_dy, d_b = d_dy + seed_a, -dy * (seed_a / b).conj()
    if seed_b is not None:
        part = seed_b * (a / b)
        d_dy, d_a, d_b = d_dy - part, -dy * (seed_b / b).conj(), d_b + 2 * dy * (part / b).conj()
    pairs = zip((d_dy, d_a, d_b), (dy, a, b), need, strict=True)
    return [gradient.sum_to_size(operand.shape) if needed else None for gradient, operand, needed in pairs]
