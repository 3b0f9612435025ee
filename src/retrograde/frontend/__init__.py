"""Turns CUDA C++ into IR, through libclang. The only part of retrograde that knows C++."""

from retrograde.frontend.unit import Unit

__all__ = ["Unit"]
