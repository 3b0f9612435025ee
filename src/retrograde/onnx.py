"""Gradient operators for ONNX."""

from typing import TYPE_CHECKING

from retrograde.frameworks.onnx.runtime import register

if TYPE_CHECKING:
    from retrograde.frameworks.onnx.evaluator import DivGrad

__all__ = ["DivGrad", "register"]


def __getattr__(name: str) -> object:
    """`DivGrad` needs the package `onnx`, which ONNX Runtime's users need not have."""
    if name != "DivGrad":
        raise AttributeError(f"module 'retrograde.onnx' has no attribute '{name}'")
    from retrograde.frameworks.onnx.evaluator import DivGrad

    return DivGrad
