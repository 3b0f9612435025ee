"""Operators in PyTorch's autograd, with calls as in `dispatch`. It is imported only once PyTorch follows a call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from retrograde.elementwise.dispatch import compute, copy_variables, dispatch, library, listed, unpack
from retrograde.elementwise.operands import are_plain, is_plain_tensor
from retrograde.elementwise.operator import Need, Operator
from retrograde.errors import ArgumentError
from retrograde.frameworks.batching import is_vectorised, one_by_one, vectorised
from retrograde.frameworks.registration import asked_for, is_tracked, register_derivatives


def apply(operator: Operator, need: Need, variables: Tensor | None, values: Sequence[Any]) -> tuple[Any, ...]:
    """A plain eager call skips the dispatcher. A traced one meets autograd within it, so that the graph does too."""
    if is_vectorised(values):
        return vectorised(partial(_map, _apply_to_each), (operator, need, variables, *values))
    if are_plain((*values, variables)):
        if is_tracked(values):
            return _record(operator, need, variables, values, _EagerValue)
        return compute(operator, need, variables, values)
    if variables is None and _is_linearizing(values):
        with _disable_current_modes():
            variables = copy_variables(operator, need, values)
    return dispatch(operator, need, variables, values)


def _apply_to_each(operator: Operator, need: Need, variables: Tensor | None, *values: Any) -> tuple[Any, ...]:
    return apply(operator, need, variables, values)


def _map(function: Any, size: int, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    """A batch of calls of `function`, as one whose operands broadcast along one more axis; and the results' axes."""
    operator, need, variables, *values = arguments
    is_spread = [False] * len(values) if need is None else [True, *need]  # each item has its own gradient
    wholes = {
        at: value.expand(size, *value.shape) if axis is None else value.movedim(axis, 0)
        for at, (value, axis) in enumerate(zip(values, axes[3:], strict=True))
        if isinstance(value, Tensor) and (axis is not None or is_spread[at])
    }
    kinds = {(value.dtype, value.device) for value in values if isinstance(value, Tensor)}
    loses_scalar = len(kinds) > 1 and any(whole.dim() == 1 for whole in wholes.values())  # which promotes differently
    is_foreign = any(not isinstance(value, Tensor) and hasattr(value, "shape") for value in values)
    if loses_scalar or is_foreign or axes[2] is not None or not wholes.keys() - {None if need is None else 0}:
        return one_by_one(function, size, axes, arguments)
    rank = max(wholes[at].dim() - 1 if at in wholes else getattr(one, "ndim", 0) for at, one in enumerate(values))
    for at, whole in wholes.items():
        values[at] = whole.reshape(size, *[1] * (rank + 1 - whole.dim()), *whole.shape[1:])
    *results, copy = function(operator, need, variables, *values)
    if need is not None:
        results = [one if one is None else one.reshape(wholes[at].shape) for at, one in enumerate(results, 1)]
    return (*results, copy), (*(None if one is None else 0 for one in results), None)


def _is_linearizing(values: Sequence[Any]) -> bool:
    """`torch.func.linearize` traces real dual tensors, and runs the forward pass only when its result is first used."""
    if forward_ad._current_level < 0 or torch._C._are_functorch_transforms_active():
        return False
    return all(is_plain_tensor(type(value)) for value in values if isinstance(value, Tensor))


def store(function: str, result: Any, out: Any) -> Any:
    """`out=`, where PyTorch must see the write."""
    if not isinstance(out, Tensor):
        raise ArgumentError(f"{function}: 'out' must be a tensor where PyTorch follows the call")
    result = torch.as_tensor(result)
    if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise ArgumentError(f"{function}: autograd cannot follow 'out': leave it out, or call under torch.no_grad()")
    if out.dtype != result.dtype or out.shape != result.shape:
        raise ArgumentError(
            f"{function}: 'out' must be {result.dtype} of shape {result.shape}, got {out.dtype} of shape {out.shape}"
        )
    return out.copy_(result)


def _record(
    operator: Operator, need: Need, variables: Tensor | None, values: Sequence[Any], value: Any
) -> tuple[Any, ...]:
    function: Any = value if need is None else PullbackCall
    *results, copy = function.apply(operator, need, variables, *values)
    return *results, copy if variables is None else variables


def _fitted(gradients: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """A real tensor that was promoted to complex has the real part of its gradient."""
    return [g if g is None or value.is_complex() else g.real for g, value in zip(gradients, values, strict=True)]


class _OperatorAt:
    """An operator at its operands, and at the variables that the forward pass read."""

    def __init__(self, operator: Operator, operands: Sequence[Any], variables: Tensor | None) -> None:
        self.operator, self.operands, self.variables = operator, operands, variables

    def value(self) -> Any:
        return self.operator._follow(None, self.variables, self.operands)[0]

    def pullback(self, seed: Any, need: Sequence[bool]) -> Sequence[Any]:
        """The gradients of the first operands, as many as `need` has."""
        padded = (*need, *[False] * (len(self.operands) - len(need)))
        return self.operator._follow(padded, self.variables, (seed, *self.operands))[: len(need)]

    def along(self, seed: Any, moves: Sequence[Any]) -> _OperatorAt:
        """Of the operator for the tangent when the operands move so."""
        tangent = self.operator._tangent(self.operands, seed, tuple(move is not None for move in moves))
        return _OperatorAt(tangent, [*self.operands, *(move for move in moves if move is not None)], self.variables)


def _saved(ctx: Any) -> tuple[list[Any], Tensor | None]:
    *tensors, variables = ctx.saved_tensors
    return [ctx.others.get(at, tensor) for at, tensor in enumerate(tensors)], variables


class _OperatorCall(torch.autograd.Function):
    """Its last result is the copy of the variables that it made, if it made one."""

    @staticmethod
    def forward(operator: Operator, need: Need, variables: Tensor | None, *values: Any) -> tuple[Any, ...]:
        run = compute if are_plain((*values, variables)) else dispatch
        *results, read = run(operator, need, variables, values)
        return *results, read if variables is None else None

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.operator, _, variables, *values = inputs
        ctx.dtypes = [None if result is None else result.dtype for result in output[:-1]]
        ctx.others = {at: value for at, value in enumerate(values) if not isinstance(value, Tensor)}
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        tensors.append(output[-1] if variables is None else variables)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)


class ValueCall(_OperatorCall):
    @staticmethod
    def backward(ctx: Any, seed: Any, _: None) -> tuple[Any, ...]:
        point, need = _OperatorAt(ctx.operator, *_saved(ctx)), ctx.needs_input_grad[3:]
        if seed is None:
            return (None,) * (3 + len(need))
        return None, None, None, *_fitted(point.pullback(seed, need), point.operands)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, None]:
        (dtype,) = ctx.dtypes
        if not (dtype.is_floating_point or dtype.is_complex):
            return None, None
        return _OperatorAt(ctx.operator, *_saved(ctx)).along(None, tangents[3:]).value().to(dtype), None

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        return _map(ValueCall.apply, info.batch_size, axes, *arguments)


class _EagerValue(torch.autograd.Function):
    """`ValueCall` in the form that torch.func does not take, whose calls are quicker."""

    backward, jvp = staticmethod(ValueCall.backward), staticmethod(ValueCall.jvp)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        output = ValueCall.forward(*inputs)
        ValueCall.setup_context(ctx, inputs, output)
        return output


class PullbackCall(_OperatorCall):
    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        ((seed, *operands), variables), moves = _saved(ctx), seeds[:-1]
        asked = asked_for(ctx)  # the values' tensors are the last
        need_seed, *need = [isinstance(value, Tensor) and asked.pop() for value in (seed, *operands)[::-1]][::-1]
        if all(move is None for move in moves):
            return (None,) * (4 + len(need))
        if ctx.operator._reverse_pullback:
            gradients = ctx.operator._reverse_pullback(moves, [seed, *operands], [need_seed, *need])
        else:
            tangent = _OperatorAt(ctx.operator, operands, variables).along(seed, moves)
            by_operands = tangent.pullback(seed, need) if any(need) else [None] * len(need)
            gradients = [tangent.value() if need_seed else None, *by_operands]
        return None, None, None, *_fitted(gradients, [seed, *operands])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        ((seed, *operands), variables), (seed_move, *moves) = _saved(ctx), tangents[3:]
        point = _OperatorAt(ctx.operator, operands, variables)
        need, terms = [dtype is not None for dtype in ctx.dtypes], []
        if seed_move is not None:
            terms.append(point.pullback(seed_move, need))
        if any(move is not None for move in moves):
            terms.append(point.along(seed, moves).pullback(seed, need))
        columns = zip(ctx.dtypes, *terms, strict=True)
        return *(dtype and sum(parts[1:], parts[0]).to(dtype) for dtype, *parts in columns), None

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        return _map(PullbackCall.apply, info.batch_size, axes, *arguments)


def _record_operator(*arguments: Any) -> list[Tensor]:
    return listed(_record(*unpack(*arguments), ValueCall), arguments[-1])


register_derivatives(library, "elementwise", _record_operator)
