"""What is asked of the compiler for one gradient call, and what it answers. Plain data, for the cache."""

from __future__ import annotations

from typing import NamedTuple

from retrograde.plan.estimate import Estimate
from retrograde.plan.guards import Guards
from retrograde.plan.plan import Plan
from retrograde.plan.schedule import TRANSFORMS, Chooser, Schedule
from retrograde.plan.target import Target

_AMPLE_SCRATCH = 256 << 20


class Request(NamedTuple):
    """Arguments are numbered as the signature's leaves, then its variables, then the address of a function's result.

    The program takes those; an adjoint for each of `named`; if `fresh`, a seed for each as well; and the scratch limit.
    """

    named: tuple[int, ...]
    fresh: bool = False  # `pullback`'s convention, rather than `execute_kernel`'s
    keeps: bool = False  # it follows a forward launch of its own, as in `vjp`
    unseeded: tuple[int, ...] = ()
    null: tuple[int, ...] = ()
    contended: tuple[int, ...] = ()  # their adjoints overlap each other
    widened: tuple[int, ...] = ()  # they hold 16-bit floats, and their adjoints hold floats. Not with `fresh`
    aligned: bool = False  # every array, adjoint and seed starts on a multiple of 16 bytes
    grid: tuple[int, ...] = (0, 0, 0)  # each extent, or 0 for any
    block: tuple[int, ...] = (0, 0, 0)
    target: Target | None = None  # None for that of the device on which it runs
    deterministic: bool = False
    checked: bool = False
    tunes: bool = False  # an option of its callers, which the compiler never sees
    transforms: frozenset[str] = frozenset(TRANSFORMS)  # those that may be offered
    chooser: Chooser | None = None  # None for the heuristics

    @property
    def stable(self) -> tuple[object, ...]:
        """For a cache key, as a set's order differs between processes."""
        return tuple(sorted(field) if isinstance(field, frozenset) else field for field in self)

    def without(self, *transforms: str) -> Request:
        return self._replace(transforms=self.transforms.difference(transforms))

    def within(self, scratch_limit: int | None) -> Request:
        """Without what takes scratch only for speed, if the limit is tight."""
        if scratch_limit is None:
            return self
        unbounded = self.without("contract", "forward first")  # their scratch grows with the launch
        return unbounded if scratch_limit >= _AMPLE_SCRATCH else unbounded.without("privatise", "window")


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
    schedule: Schedule
    estimate: Estimate = Estimate()  # for the launch that it was compiled for
    forward: Plan | None = None  # if it keeps anything. Both then take those arrays after the arguments
    offered: frozenset[str] = frozenset()  # the transforms that might have applied
