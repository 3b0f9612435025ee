"""Checks what a launch takes beside its arguments: the grid, the block, the shared memory and the stream."""

from __future__ import annotations

import operator
from typing import Any

from retrograde.errors import ArgumentError
from retrograde.plan.plan import LaunchShape, Triple

MOST_THREADS = 1024
ONE_THREAD: LaunchShape = (1, 1, 1), (1, 1, 1), 0
_GRID_LIMITS, _BLOCK_LIMITS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)


def _triple(what: str, given: Any, lowest: int, limits: Triple) -> Triple:
    if type(given) is tuple and 0 < len(given) < 4:  # the usual case, in a third of the time
        x, y, z = (*given, 1, 1)[:3]
        if type(x) is type(y) is type(z) is int and 0 < x <= limits[0] and 0 < y <= limits[1] and 0 < z <= limits[2]:
            return x, y, z
    try:
        extents = [*given] if isinstance(given, tuple | list) or getattr(given, "ndim", None) else [given]
        x, y, z = (*map(operator.index, extents), *[1] * (3 - len(extents))) if extents else ()
    except (TypeError, ValueError):
        raise ArgumentError(f"{what} needs an integer, or a tuple of up to three, got {given!r:.80}") from None
    if not (lowest <= x <= limits[0] and lowest <= y <= limits[1] and lowest <= z <= limits[2]):
        raise ArgumentError(f"{what} needs extents from {lowest} up to {limits}, got {(x, y, z)}")
    return x, y, z


def launch_shape(grid: Any, block: Any, shared_mem: Any = 0) -> LaunchShape:
    """`grid` and `block` as triples, and the bytes of shared memory. The grid is empty if it has a 0."""
    grid = (grid, 1, 1) if type(grid) is int and 0 <= grid < 0x80000000 else _triple("grid", grid, 0, _GRID_LIMITS)
    if type(block) is int and 0 < block <= MOST_THREADS:
        block = block, 1, 1
    else:
        block = _triple("block", block, 0 if 0 in grid else 1, _BLOCK_LIMITS)
        if block[0] * block[1] * block[2] > MOST_THREADS:
            raise ArgumentError(f"block needs at most {MOST_THREADS} threads in all, got {block}")
    if type(shared_mem) is not int or not 0 <= shared_mem < 0x80000000:
        try:
            count = operator.index(shared_mem)
        except TypeError:
            count = -1
        if not 0 <= count < 0x80000000:
            raise ArgumentError(f"shared_mem needs a count of bytes, got {shared_mem!r:.80}")
        shared_mem = count
    return grid, block, shared_mem


def stream_handle(stream: Any) -> int | None:
    """The handle of PyTorch's, CuPy's or cuda.core's stream, or of one given as an integer. None stays None."""
    if stream is None:
        return None
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif type(stream).__name__ == "CUstream":
        handle = int(stream)
    else:
        handle = getattr(stream, "ptr", stream)
    # 0, 1 and 2 name the default streams. Any other handle is an address, which the driver would follow blindly.
    if type(handle) is not int or not (0 <= handle <= 2 or 1 << 16 <= handle < 1 << 64):
        raise ArgumentError(f"stream needs a CUDA stream, its handle or None, got {stream!r:.80}")
    return handle
