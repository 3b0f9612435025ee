"""What the scheduler knows of a device."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    """The defaults serve where no GPU is at hand: as many threads as an H100, and the shared memory of any GPU."""

    processors: int = 132
    threads_per_processor: int = 2048
    shared_per_block: int = 48 * 1024  # bytes
    architecture: int = 900  # as `__CUDA_ARCH__`

    @property
    def threads(self) -> int:
        """How many it holds at once, rounded down to a power of two, as launches' sizes tend to be."""
        return 1 << (self.processors * self.threads_per_processor).bit_length() - 1
