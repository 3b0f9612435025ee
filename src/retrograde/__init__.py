"""Gradient kernels from unmodified CUDA C++."""

from retrograde.errors import ArgumentError, Error, SourceError

__all__ = ["ArgumentError", "Error", "SourceError"]
