"""Kernels and whole extensions as PyTorch operators."""

from retrograde.frameworks.torch import Function, function
from retrograde.frameworks.torch.extension import load

__all__ = ["Function", "function", "load"]
