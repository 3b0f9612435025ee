"""Operators in PyTorch's autograd. It is imported only once a tensor that requires a gradient is seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from retrograde.errors import Error

Compute = Callable[..., tuple[Any, ...]]  # from the operands to the results
Reverse = Callable[[Sequence[Any], Sequence[Any], Sequence[bool]], Sequence[Any]]  # from seeds, operands and need


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Compute, reverse: Reverse | None, *operands: Any) -> tuple[Any, ...]:
        ctx.name, ctx.reverse = name, reverse
        ctx.others = {at: value for at, value in enumerate(operands) if not isinstance(value, torch.Tensor)}
        if reverse:
            ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in operands))
        return compute(*operands)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        if ctx.reverse is None:
            raise Error(f"{ctx.name} has no second derivative: detach its gradient, or leave out create_graph=True")
        operands = [ctx.others.get(at, tensor) for at, tensor in enumerate(ctx.saved_tensors)]
        gradients = ctx.reverse(seeds, operands, ctx.needs_input_grad[3:])
        real = [
            gradient if gradient is None or operand.is_complex() else gradient.real
            for gradient, operand in zip(gradients, operands, strict=True)
        ]
        return None, None, None, *real

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise Error(f"{ctx.name} has no forward-mode derivative: use backward, grad or vjp")


def record(name: str, compute: Compute, reverse: Reverse | None, operands: Sequence[Any]) -> tuple[Any, ...]:
    """`compute(*operands)`, as a step of the graph. With no `reverse`, going back through it is an error."""
    results: tuple[Any, ...] = _Recorded.apply(name, compute, reverse, *operands)  # type: ignore[no-untyped-call]
    return results


def reverse_div_grad(seeds: Sequence[Any], operands: Sequence[Any], need: Sequence[bool]) -> list[Any]:
    """The gradients of `dy`, `a` and `b` from those of `da = dy / conj(b)` and `db = -dy * conj(a / b / b)`."""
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
