"""Operators in PyTorch's autograd. It is imported only once a tensor that autograd follows is seen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from retrograde.frameworks.batching import one_by_one

if TYPE_CHECKING:
    from retrograde.elementwise.operator import Operator


def _save(ctx: Any, values: Sequence[Any]) -> None:
    tensors = [value if isinstance(value, torch.Tensor) else None for value in values]
    ctx.others = {at: value for at, value in enumerate(values) if not isinstance(value, torch.Tensor)}
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> list[Any]:
    return [ctx.others.get(at, tensor) for at, tensor in enumerate(ctx.saved_tensors)]


def _fitted(gradients: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """A real tensor that was promoted to complex has the real part of its gradient."""
    return [g if g is None or value.is_complex() else g.real for g, value in zip(gradients, values, strict=True)]


def _along(operator: Operator, operands: Sequence[Any], seed: Any, moves: Sequence[Any]) -> tuple[Operator, list[Any]]:
    """The operator for the tangent when the operands move so, and its operands."""
    tangent = operator._tangent(operands, seed, tuple(move is not None for move in moves))
    return tangent, [*operands, *(move for move in moves if move is not None)]


def _curvature(tangent: Operator, seed: Any, operands: Sequence[Any], need: Sequence[bool]) -> Sequence[Any]:
    return tangent.pullback(seed, *operands, need=[*need, *[False] * (len(operands) - len(need))])[: len(need)]


class Value(torch.autograd.Function):
    """`operator(*operands)`, as a tuple of one."""

    @staticmethod
    def forward(operator: Operator, *operands: Any) -> tuple[Any]:
        return (operator(*operands),)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.operator, ctx.dtype = inputs[0], output[0].dtype
        _save(ctx, inputs[1:])

    @staticmethod
    def backward(ctx: Any, seed: Any) -> tuple[Any, ...]:
        operands, need = _saved(ctx), ctx.needs_input_grad[1:]
        if seed is None:
            return (None,) * (1 + len(need))
        return None, *_fitted(ctx.operator.pullback(seed, *operands, need=need), operands)

    @staticmethod
    def jvp(ctx: Any, _: None, *moves: Any) -> tuple[Any]:
        if not (ctx.dtype.is_floating_point or ctx.dtype.is_complex):
            return (None,)
        tangent, operands = _along(ctx.operator, _saved(ctx), None, moves)
        return (tangent(*operands).to(ctx.dtype),)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        return one_by_one(Value.apply, info.batch_size, axes, arguments)


class Pullback(torch.autograd.Function):
    """`operator.pullback(seed, *operands, need=need)`."""

    @staticmethod
    def forward(operator: Operator, need: Sequence[bool], seed: Any, *operands: Any) -> tuple[Any, ...]:
        return operator.pullback(seed, *operands, need=need)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.operator, ctx.dtypes = inputs[0], [None if gradient is None else gradient.dtype for gradient in output]
        _save(ctx, inputs[2:])

    @staticmethod
    def backward(ctx: Any, *moves: Any) -> tuple[Any, ...]:
        (seed, *operands), (need_seed, *need) = _saved(ctx), ctx.needs_input_grad[2:]
        if all(move is None for move in moves):
            return (None,) * (3 + len(need))
        if ctx.operator._reverse_pullback:
            gradients = ctx.operator._reverse_pullback(moves, [seed, *operands], [need_seed, *need])
        else:
            tangent, both = _along(ctx.operator, operands, seed, moves)
            gradients = [tangent(*both) if need_seed else None, *_curvature(tangent, seed, both, need)]
        return None, None, *_fitted(gradients, [seed, *operands])

    @staticmethod
    def jvp(ctx: Any, _operator: None, _need: None, seed_move: Any, *moves: Any) -> tuple[Any, ...]:
        (seed, *operands), need, terms = _saved(ctx), [dtype is not None for dtype in ctx.dtypes], []
        if seed_move is not None:
            terms.append(ctx.operator.pullback(seed_move, *operands, need=need))
        if any(move is not None for move in moves):
            tangent, both = _along(ctx.operator, operands, seed, moves)
            terms.append(_curvature(tangent, seed, both, need))
        return tuple(
            dtype and sum(parts[1:], parts[0]).to(dtype) for dtype, *parts in zip(ctx.dtypes, *terms, strict=True)
        )

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        return one_by_one(Pullback.apply, info.batch_size, axes, arguments)
