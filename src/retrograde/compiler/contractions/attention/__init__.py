"""Sums that are weighted by a function of a dot product, whose gradient recomputes those tile by tile."""
