"""What the compiler hands to the runtime. Plain data, so that the cache can keep it."""

from __future__ import annotations

from typing import NamedTuple

from retrograde.errors import Span
from retrograde.ir.types import Scalar


class Site(NamedTuple):
    """A place that checking mode can report: an access to the array `what`, or a collective."""

    what: str
    span: Span | None


class KernelCode(NamedTuple):
    """One `extern "C" __global__` function. `text` includes "retrograde.cuh", and serves both back ends."""

    name: str
    text: str
    params: tuple[Scalar, ...]
    cooperative: bool  # it has barriers, warp operations or shared memory
    fast_math: bool = False
    sites: tuple[Site, ...] | None = None  # given if the text is instrumented for checking mode
    gpu_only: Span | None = None  # the first piece of inline PTX


class Plan(NamedTuple):
    """A plan, printed. `host` is Python text that defines `run(host, grid, block, shared_mem, values, sizes)`.

    `grid` and `block` are triples. `values` has a number or an address for each argument, and `sizes` the bytes
    behind each address (0 for a number). `host` is the runtime's `Host`, through which the text does all its work.
    """

    kernels: tuple[KernelCode, ...]
    host: str
    written: frozenset[int] = frozenset()  # the positions of the addresses that it may write through
    used: frozenset[int] = frozenset()  # of a gradient: the positions of the arrays whose contents it needs
    sized: frozenset[int] = frozenset()  # and of those that it takes to start where they point, as it asks their size
