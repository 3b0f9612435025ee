"""Differentiation: what to compute, not how."""
