"""Kernels as PyTorch operators."""

from retrograde.frameworks.torch import Function, function

__all__ = ["Function", "function"]
