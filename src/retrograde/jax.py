"""Kernels as JAX functions."""

from retrograde.frameworks.jax import function

__all__ = ["function"]
