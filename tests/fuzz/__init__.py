"""Hunts for wrong gradients with random kernels. From `tests/`: `python -m fuzz --seeds 0:1000`."""
