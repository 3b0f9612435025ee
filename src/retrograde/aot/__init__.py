"""Gradients as C++ text, for programs with no Python in them."""
