"""Gives one of our PyTorch operators its derivatives, so that a traced graph has all that an eager call has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import FunctionalizeInterpreter, retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad


def is_tracked(values: Sequence[Any]) -> bool:
    """Whether autograd follows any of these, in either mode."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    unpack: Any = forward_ad.unpack_dual
    return forward_ad._current_level >= 0 and any(unpack(tensor).tangent is not None for tensor in tensors)


def asked_for(ctx: Any) -> list[bool]:
    """For each tensor input, whether this backward pass uses its gradient.

    By `needs_input_grad`, `torch.autograd.functional.hvp` would take a third derivative and throw it away.
    """

    def is_used(node: Any) -> bool:
        try:
            return node is not None and bool(torch._C._will_engine_execute_node(node))
        except RuntimeError:  # it will not say so of a leaf that `torch.autograd.grad` was asked for
            return True

    return [is_used(node) for node, _ in ctx.next_functions]


def register_derivatives(library: Any, name: str, record: Callable[..., list[torch.Tensor]]) -> None:
    """`record` takes the operator's arguments, whose differentiable tensors are in lists, to an `autograd.Function`.

    With `torch.library.register_autograd`, forward mode would silently give zeros, and `torch.func` an error.
    """
    operator = getattr(torch.ops.retrograde, name).default

    def differentiate(*arguments: Any) -> Any:
        if is_tracked([item for argument in arguments if isinstance(argument, list) for item in argument]):
            return record(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    def transform(*arguments: Any) -> Any:
        interpreter = retrieve_current_functorch_interpreter()
        if not isinstance(interpreter, FunctionalizeInterpreter):  # the one transform that takes no autograd.Function
            return record(*arguments)
        level: Any = FunctorchFunctionalizeAPI(interpreter)
        unwrapped = level.unwrap_tensors(arguments)
        with level.redispatch_to_next():
            return level.wrap_tensors(operator(*unwrapped))

    library.impl(name, differentiate, "Autograd")
    library.impl(name, transform, "FuncTorchDynamicLayerFrontMode")
