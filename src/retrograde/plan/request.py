"""What is asked of the compiler for one gradient call, and what it answers. Plain data, for the cache."""

from __future__ import annotations

from typing import NamedTuple

from retrograde.plan.guards import Guards
from retrograde.plan.plan import Plan

OPTIMISATIONS = frozenset(
    {
        "ownership",  # plain adds and stores where one thread owns an element
        "registers",  # sums kept in registers through a loop
        "warp sums",  # shuffles and one atomic where lanes share an address
        "walking",  # real blocks walk many forward blocks and keep their sums
        "gather",  # the owner of an element collects its terms
        "split",  # an order-free loop spread over more threads
        "short loops",  # passes over a short row unrolled, and held in registers
        "tiles",  # shared tiles refilled or put back, rather than each value read from them saved
        "wide",  # neighbouring elements moved 16 bytes at a time
        "checkpoints",  # a loop's state saved once a chunk, or only in the passes that need it
        "copies",  # atomics on a small array spread over copies of it, in scratch
        "coarsening",  # a thread does the work of several, which share loads and sums
    }
)
_AMPLE_SCRATCH = 256 << 20


class Request(NamedTuple):
    """Arguments are numbered as the signature's leaves, then its variables, then the address of a function's result.

    The program takes those; an adjoint for each of `named`; if `fresh`, a seed for each as well; and the scratch limit.
    """

    named: tuple[int, ...]
    fresh: bool = False  # `pullback`'s convention, rather than `execute_kernel`'s
    unseeded: tuple[int, ...] = ()
    null: tuple[int, ...] = ()
    contended: tuple[int, ...] = ()  # their adjoints overlap each other
    widened: tuple[int, ...] = ()  # they hold 16-bit floats, and their adjoints hold floats. Not with `fresh`
    aligned: bool = False  # every array, adjoint and seed starts on a multiple of 16 bytes
    grid: tuple[int, ...] = (0, 0, 0)  # each extent, or 0 for any
    block: tuple[int, ...] = (0, 0, 0)
    shared_limit: int = 48 * 1024  # the bytes of shared memory that a block can have
    device_threads: int = 1 << 18  # about as many as a large GPU holds
    deterministic: bool = False
    checked: bool = False
    optimisations: frozenset[str] = OPTIMISATIONS

    def within(self, scratch_limit: int | None) -> Request:
        """Without what takes scratch only for speed, if the limit is tight."""
        ample = scratch_limit is None or scratch_limit >= _AMPLE_SCRATCH
        return self if ample else self._replace(optimisations=self.optimisations - {"copies"})


class Usage(NamedTuple):
    """Which arguments the source loads from and writes to, and which it uses as floats."""

    loaded: frozenset[int]
    written: frozenset[int]
    floats: frozenset[int]
    signals: bool  # its blocks might talk to each other, which a launch of one block cannot
    only_moved: frozenset[int] = frozenset()  # untyped pointers whose bytes may be floats of any type
    inferred: frozenset[int] = frozenset()  # pointers that count as floats even unnamed, though not declared so


class Variant(NamedTuple):
    """A program, good for each launch in which `guards` have these `answers`."""

    guards: Guards
    answers: tuple[bool, ...]
    program: Plan
    notes: tuple[str, ...]  # what was decided, and why
