"""Gradient operators for ONNX."""

from retrograde.frameworks.onnx import DivGrad

__all__ = ["DivGrad"]
