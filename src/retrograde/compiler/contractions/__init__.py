"""Sums of products, whose gradients are more of the same: how they are found, and the kernel that makes them."""
