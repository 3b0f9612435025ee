"""Running compiled text: array adapters, the disk cache, and the CUDA and CPU back ends."""
