"""Operators for ONNX's reference evaluator: `ReferenceEvaluator(model, new_ops=[rg.onnx.DivGrad])`."""

from __future__ import annotations

from typing import Any

from retrograde.errors import ArgumentError, Error
from retrograde.ops import div_grad

try:
    from onnx.reference.op_run import OpRun
except ImportError:
    raise Error("rg.onnx.DivGrad needs ONNX, which is not installed: pip install onnx") from None

__all__ = ["DivGrad"]


class DivGrad(OpRun):  # type: ignore[misc]
    """ONNX Runtime's gradient of `Div`: from dY, A and B, it gives dA and dB. An output with no name is skipped."""

    op_domain = "com.microsoft"

    def _run(self, *inputs: Any) -> tuple[Any, ...]:
        outputs = list(self.onnx_node.output)
        if len(inputs) != 3 or any(value is None for value in inputs) or len(outputs) > 2:
            raise ArgumentError(
                f"DivGrad takes dY, A and B and gives dA and dB, got {list(self.onnx_node.input)} and {outputs}"
            )
        need = [bool(name) for name in (*outputs, "", "")[:2]]
        return div_grad(*inputs, need=need)[: len(outputs)]

    def _check_and_fix_outputs(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        """The evaluator's own check refuses None, though None is what it keeps under the empty name."""
        return results
