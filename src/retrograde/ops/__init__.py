"""Ready gradient operators. Each is a scalar function of operators.cu, put through `rg.elementwise`."""

from __future__ import annotations

import functools as _functools
import os as _os
import typing as _typing

from retrograde.frameworks import tracing as _tracing

if _typing.TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from retrograde.elementwise.operator import Operator

__all__ = ["div_grad", "logit_backward", "sigmoid_backward", "tanh_backward"]


@_functools.cache
def _operator(name: str) -> Operator:
    from retrograde.api.module import load
    from retrograde.elementwise.operator import Operator
    from retrograde.elementwise.scalar import ScalarFunction
    from retrograde.ops._second_derivatives import reverse_div_grad

    module = load(_os.path.join(_os.path.dirname(_os.path.dirname(__file__)), "csrc", "ops", "operators.cu"))
    function, reverse = ("divide", reverse_div_grad) if name == "div_grad" else (name, None)
    return Operator(ScalarFunction(module[function], name), "dy", reverse)


def _get(name: str) -> Operator:
    if not _tracing.is_compiled():
        return _operator(name)
    from retrograde.ops._loaded import OPERATORS

    return OPERATORS[name]


def div_grad(dy: Any, a: Any, b: Any, *, need: Sequence[bool] = (True, True)) -> tuple[Any, ...]:
    """The gradients `(da, db)` of `a / b`, each summed back to its operand's shape, or None where not needed."""
    return _get("div_grad").pullback(dy, a, b, need=need)


def sigmoid_backward(grad_output: Any, output: Any, *, out: Any = None) -> Any:
    """`grad_output * conj((1 - output) * output)`."""
    return _get("sigmoid_backward")(grad_output, output, out=out)


def tanh_backward(grad_output: Any, output: Any, *, out: Any = None) -> Any:
    """`grad_output * conj(1 - output**2)`."""
    return _get("tanh_backward")(grad_output, output, out=out)


def logit_backward(grad_output: Any, x: Any, eps: float | None = None, *, out: Any = None) -> Any:
    """`grad_output / (x * (1 - x))`; outside [eps, 1 - eps] it is 0, and with no `eps`, outside [0, 1], NaN."""
    return _get("logit_backward")(grad_output, x, -1.0 if eps is None else eps, out=out)
