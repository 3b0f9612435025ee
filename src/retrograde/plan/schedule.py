"""How a gradient is computed: the transforms that were applied, with their factors, and what followed from them.

The compiler offers each transform wherever it might apply. Its heuristic proposes factors or declines, unless a
`Chooser` answers instead. The rewrite then checks that the step is legal, so no choice can make a gradient wrong.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

Factors = Mapping[str, int | str]


class Transform(NamedTuple):
    says: str  # in `explain`. Empty if its outcomes say more
    factors: Mapping[str, tuple[int | str, ...]] = {}  # the values that are worth trying
    is_tuned: bool = True  # not if it always helps


_LANES = (2, 4, 8, 16, 32)
# Where a reduction is made, short of one atomic for each term.
_LEVELS = {
    "ownership": Transform("", is_tuned=False),
    "register reduction": Transform("reduced in a register through a loop", is_tuned=False),
    "cross lanes": Transform("", is_tuned=False),
    "warp reduction": Transform("{lanes} lanes share an address: shuffles, then one atomic", {"lanes": _LANES}),
    "row reduction": Transform("the rows of a warp share their addresses: shuffles, then one row's atomics"),
    "matched warp reduction": Transform("a warp whose lanes find that they share an address reduces first"),
    "block reduction": Transform("each persistent block reduces its share, then one atomic"),
    "triples": Transform("atomic, as data decide the address; three lanes add each triple together"),
}
REDUCTION_LEVELS = frozenset(_LEVELS)
TRANSFORMS = _LEVELS | {
    "specialise": Transform("compiled for its flags, small counts and small divisors"),
    "align tests": Transform("", is_tuned=False),
    "chain divisions": Transform("", is_tuned=False),
    "hold row": Transform("a thread holds its part while a loop updates it, and writes that once"),
    "contract": Transform(
        "its sums are a product of matrices, whose gradients are two more, in tiles of up to {tile}",
        {"tile": (32, 64, 128)},
    ),
    "attend": Transform(
        "its sums are weighted by scores, which their gradient computes again in tiles of up to {tile}",
        {"tile": (16, 32, 64)},
    ),
    "fuse": Transform("fused with the loop before it"),
    "split block": Transform("its threads become rows of {width}", {"width": _LANES}),
    "delinearise": Transform("its flat index becomes a launch along {axes}", {"axes": ("x", "xy", "xyz")}),
    "peel edges": Transform("its address is affine but at the edges"),
    "unroll row": Transform("unrolled, as no thread has over {length} iterations", {"length": (1, *_LANES)}),
    "registers": Transform("held in registers, as the loops that index it are unrolled"),
    "cancel shift": Transform("the maximum that it subtracts cancels, and so has no gradient", is_tuned=False),
    "winners": Transform("only the iterations that it selects are reversed"),
    "telescope": Transform("its rescaled sums are reversed as plain sums"),
    "moments": Transform("Welford's update is reversed as a mean and a sum of squares"),
    "keep results": Transform("the forward launch keeps what its loops gave, so they need not run again"),
    "forward first": Transform(
        "a first launch keeps what the forward's loops give, so that the rest need not run them"
    ),
    "repeat shuffles": Transform(""),
    "keep tiles": Transform(""),
    "checkpoint": Transform(
        "its state is saved once in {every} iterations, and replayed from there",
        {"every": (2, 6, 8, 64, 512, 4096), "unrolled": (1, 2, 8)},
    ),
    "window": Transform(
        "its tapes hold as many iterations as it lately made, and it replays any more from checkpoints", is_tuned=False
    ),
    "save when taken": Transform(""),
    "collect terms": Transform("", is_tuned=False),
    "share reciprocals": Transform("", is_tuned=False),
    "approximate quotients": Transform("quotients that only scale its terms are made to 2 ulp, with no branch"),
    "predicate sums": Transform("", is_tuned=False),
    "speculate": Transform("it masks dead terms only in a second run, if a sum is not finite"),
    "unroll": Transform("its short loops are unrolled"),
    "look ahead": Transform(
        "the tests of {count} iterations are made together, ahead of their branches", {"count": (2, 4)}
    ),
    "fission": Transform("its few atomics are made by a launch of their own"),
    "gather": Transform("a gather: the owner of each element in the {scope} collects its terms"),
    "rotate": Transform("lanes take its iterations in different orders, and pass each element's sum round"),
    "stagger": Transform("barriers part its taps, so that each is a plain add"),
    "stage row": Transform(
        "each block or warp sums its row in shared memory, with room for {capacity}",
        {"capacity": (256, 1024, 2048, 4096, 8192)},
    ),
    "split over lanes": Transform(
        "its iterations are independent: {lanes} neighbouring lanes share them", {"lanes": _LANES, "run": (1, 2, 4)}
    ),
    "split over blocks": Transform(
        "its iterations are independent: more blocks share them, to fill the device",
        {"fewest": (4, 16, 64), "run": (1, 2, 4)},
    ),
    "coarsen": Transform(
        "each thread does the work of {count} neighbours along {along}",
        {"count": (2, 4, 8), "along": ("x", "y", "z", "warps", "patches", "blocks"), "wider": ("x", "y", "z")},
    ),
    "partition": Transform("threads away from the edges run a copy of the code without its bounds tests"),
    "persistent blocks": Transform(
        "each persistent block does the work of many along {axes}", {"axes": ("x", "y", "z", "xy", "xz", "yz", "xyz")}
    ),
    "queue": Transform("each persistent block takes the next free block from a queue"),
    "privatise": Transform(
        "small and crowded: blocks add to {copies} copies in scratch, which are then summed", {"copies": (2, 8, 64)}
    ),
    "vectorise": Transform("moved {size} bytes at a time", is_tuned=False),
    "limit registers": Transform(
        "its registers are limited, so that each processor holds {threads} threads", {"threads": (512, 768, 1024, 2048)}
    ),
}
# What follows from the transforms, or from the request.
OUTCOMES = {
    "store": "one thread owns each element and has one term for it: a plain store",
    "add": "one thread owns each element: a plain add",
    "atomic": "atomic: no one thread is proved to own each element",
    "exact bins": "reduced exactly, in bins that lie in scratch",
    "last writer": "a first launch finds the last of the threads that store to each place",
    "no gather": "no gather: {reason}",
    "row in registers": "each thread holds its part of the row in registers",
    "refilled": "refilled in the backward pass, by its own loads",
    "stores undone": "its stores are undone in the backward pass, so that it can be read again",
    "saved when taken": "only the iterations that take it save their loop's state",
    "tape in registers": "saves '{value}' in registers",
    "tape in scratch": "saves '{value}' in scratch, {size} bytes an iteration for each resident thread",
    "recorded": "the forward launch records what each thread draws from this counter",
    "counted": "a counting launch sizes its tapes, as the data decide the iterations",
    "counted by the forward": "the forward launch counts its iterations, which size its tapes",
    "resident blocks": "only resident blocks have scratch, so each is persistent and does the work of many",
    "spilled": "lies in scratch, as it does not fit in shared memory",
    "private copy": "copied to scratch, where its stores are replayed",
    "private adjoint": "a zeroed copy in scratch, as values pass through this array",
    "private seed": "a copy of the seed in scratch, as its stores are not proved unique",
}


def whole_array(name: int | str) -> str:
    """Of an element that is held in a register, as `state_3` is."""
    return re.sub(r"(_\d+)+$", "[...]", str(name))


class Decision(NamedTuple):
    """One step of a schedule."""

    name: str  # of a transform or an outcome
    subject: str  # an array's name, "loop", "branch" or "launch"
    line: int | None
    place: int = 0  # among the offers that agree in the above
    factors: tuple[tuple[str, int | str], ...] = ()

    @property
    def says(self) -> str:
        template = TRANSFORMS[self.name].says if self.name in TRANSFORMS else OUTCOMES[self.name]
        return template.format(**{name: whole_array(value) for name, value in self.factors})

    def with_factors(self, factors: Factors) -> Decision:
        return self._replace(factors=tuple(factors.items()))


class Chooser(Protocol):
    """It is part of a cache key, so its `repr` must say all about it."""

    def choose(self, offer: Decision, proposal: Callable[[], Decision | None]) -> Decision | None:
        """`offer` with factors, or None to decline it. `proposal` gives the heuristic's answer."""


class Override(NamedTuple):
    name: str  # of a transform
    factors: tuple[tuple[str, int | str], ...] | None  # those that differ from the proposal's. None declines it


class Overrides(tuple[Override, ...]):
    """A `Chooser` that follows the heuristics, but for some transforms wherever they are offered."""

    def with_(self, change: Override) -> Overrides:
        earlier = next((each.factors for each in self if each.name == change.name), None)
        if earlier and change.factors:
            change = change._replace(factors=tuple(dict(earlier + change.factors).items()))
        return Overrides([*(each for each in self if each.name != change.name), change])

    def choose(self, offer: Decision, proposal: Callable[[], Decision | None]) -> Decision | None:
        changed = dict(self)
        if offer.name not in changed:
            return proposal()
        if (factors := changed[offer.name]) is None:
            return None
        first = {name: values[0] for name, values in TRANSFORMS[offer.name].factors.items()}
        return offer.with_factors((dict(proposed.factors) if (proposed := proposal()) else first) | dict(factors))


class Schedule(NamedTuple):
    """As a `Chooser`, it has the compiler take just these steps, where they are legal."""

    steps: tuple[Decision, ...] = ()

    def choose(self, offer: Decision, proposal: Callable[[], Decision | None]) -> Decision | None:
        return next((step for step in self.steps if step._replace(factors=()) == offer), None)

    def describe(self) -> list[str]:
        """A line for each thing that is said, with all the subjects of which it is."""
        subjects: dict[str, dict[str, set[int]]] = {}
        for step in self.steps:
            if step.says:
                subjects.setdefault(step.says, {}).setdefault(step.subject, set()).update(filter(None, [step.line]))
        return [f"{', '.join(itertools.starmap(_at_lines, named.items()))}: {says}" for says, named in subjects.items()]


def _at_lines(subject: str, lines: set[int]) -> str:
    return f"{subject} (line{'s' * (len(lines) > 1)} {', '.join(map(str, sorted(lines)))})" if lines else subject
