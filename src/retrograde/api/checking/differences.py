"""Compares a gradient with finite differences, for groups of elements that are halved until one is to blame.

The differences are short ones of the kernel in double. That kernel comes from the same analyses as the gradient, and
short steps miss the slope of a fine staircase, so long differences of the kernel as it is overrule them where those
are straight and say something else. A host function has no twin in double, so one in float has only long differences.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from retrograde.api.checking.probe import EPSILONS, Numbers, Probe, typical
from retrograde.dispatch.floats import Doubles, Floats, Indices
from retrograde.errors import Error
from retrograde.ir.types import BF16, F16, F32, F64

_STEP = 2.0**-20
_LONG_STEPS = {BF16: 2.0**-2, F16: 2.0**-4, F32: 2.0**-8, F64: 2.0**-8}
_FRACTIONS = (1, -1, 0.7, -0.7, 0.45, -0.45, 0.3, -0.3)  # of a long step
_STRAIGHT = 0.1  # how far the slopes of long steps may differ
_SHORTER = 16  # the factor by which a second try shortens its steps
_GROUPS = 256
_MOST_PROBES = 2048  # for one array: groups that cannot be judged are halved only until then


class Change(NamedTuple):
    """Of the seeded outputs, for a step."""

    true: float
    bend: float  # between the step forwards and that backwards
    noise: float
    terms: float  # the norm of what `true` is the sum of
    overruled: bool


class Differences:
    def __init__(self, probe: Probe, seeds: Numbers, gradient: Numbers, random: np.random.Generator) -> None:
        self.probe, self.gradient, self.random = probe, gradient, random
        self.errors = probe.rounding_errors(seeds, gradient)
        self.weights = np.concatenate([*seeds.values(), probe.fixed_seeds])
        self.is_precise = probe.precision is F64
        self.centre = probe.launch_precisely({})
        self.skipped = Counter[str]()  # elements, by the reason
        self.compared = 0  # elements that some output depends on
        self.long_centre: Doubles | None = None

    def steps(self, floats: Floats) -> Doubles:
        values = self.probe.values[floats]
        size = typical(values) or 1
        step = _STEP if self.is_precise else _LONG_STEPS[self.probe.precision]
        steps = step * np.where(values == 0, size, np.maximum(np.abs(values), 1e-3 * size))
        signs: Doubles = self.random.choice([-1.0, 1.0], len(steps))
        return signs * np.where(np.isfinite(steps), steps, 0)

    def overruling(self, floats: Floats, shift: Doubles, short: Doubles) -> tuple[NDArray[np.bool_], Doubles]:
        """The outputs whose change for `shift` is not `short` by long differences, and what those give."""
        probe, values = self.probe, self.probe.values[floats]
        if self.long_centre is None:
            self.long_centre = probe.launch({})
        if (np.abs(shift) > _STEP * np.abs(values)).any():  # a long step from about zero could cross anything
            shift = np.where(np.abs(shift) > _STEP * np.abs(values), 0, shift)
            short = np.subtract(*(probe.launch_precisely({floats: values + side * shift}) for side in (0.5, -0.5)))
        stretch = _LONG_STEPS[probe.narrowest] / _STEP
        changes = [probe.launch({floats: values + part * stretch * shift}) - self.long_centre for part in _FRACTIONS]
        slopes = np.array([change / (part * stretch) for change, part in zip(changes, _FRACTIONS, strict=True)])
        long = slopes[:2].mean(axis=0)
        spread = np.abs(slopes - long).max(axis=0)
        differs = (spread < _STRAIGHT * np.minimum(abs(long), abs(long - short))) & (abs(long - short) > abs(long) / 4)
        return differs, long - short

    def change(self, floats: Floats, shift: Doubles, doubted: bool) -> Change:
        values, counts = self.probe.values[floats], (self.weights != 0) & np.isfinite(self.centre)
        above, below = (self.probe.launch_precisely({floats: values + side * shift}) for side in (1, -1))
        central, bends = (above - below) / 2, above + below - 2 * self.centre
        moved = counts & ((above != self.centre) | (below != self.centre))
        last_bits = EPSILONS[self.probe.precision] * (64 if self.is_precise else 8)
        noise = last_bits * np.linalg.norm((self.weights * self.centre)[moved if moved.any() else counts])
        overruled = False
        if doubted and self.is_precise:
            differs, missed = self.overruling(floats, shift, central)
            central, bends = np.where(differs, central + missed, central), np.where(differs, 0, bends)
            noise += _STRAIGHT * np.linalg.norm((self.weights * central)[differs & counts])
            overruled = bool((differs & counts).any())
        terms, bend = (self.weights * central)[counts], (self.weights * bends)[counts].sum()
        return Change(float(terms.sum()), float(abs(bend)), float(noise), float(np.linalg.norm(terms)), overruled)

    def judge(self, floats: Floats, shift: Doubles, sizes: Doubles, doubted: bool) -> tuple[str, Change]:
        """Gives "right", "wrong", or why it cannot be told; and the change for `shift`."""
        tolerance, claimed = self.probe.tolerance, float(self.gradient[floats] @ shift)
        allowed, rounding = tolerance * np.linalg.norm(sizes * shift), np.linalg.norm(self.errors[floats] * shift)

        def verdict(change: Change, scale: float) -> str:
            error, size = abs(claimed * scale - change.true), abs(change.true) if len(shift) > 1 else change.terms
            within = allowed * scale + tolerance * max(size, abs(change.true)) + change.noise
            if not self.is_precise and change.noise / 4 < error and max(change.terms, error) < 4 * change.noise:
                return "lost in rounding"
            if not change.bend <= 2 * within:
                return "at a kink"
            if error <= within + change.bend:
                return "right"
            if error > within + change.bend + rounding * scale:
                return "wrong"
            is_zero = abs(change.true) <= change.noise
            return "right" if is_zero or error <= abs(change.true) / 10 else "lost in rounding"

        first = self.change(floats, shift, doubted)
        if (found := verdict(first, 1)) == "right" or first.overruled:
            return found, first
        second = self.change(floats, shift / _SHORTER, False)  # the step may have been too long for the curve
        if verdict(second, 1 / _SHORTER) == "right" and second.bend * _SHORTER < first.bend / 4:
            return "right", first
        is_flat = abs(second.true) + second.bend < (abs(first.true) + first.bend) / (4 * _SHORTER)
        if is_flat and abs(claimed) <= rounding and second.terms + second.bend > 0:
            return "right", first  # a stationary point
        if found == "wrong" and abs(second.true * _SHORTER - first.true) > abs(claimed - first.true) / 2:
            return "at a kink", first
        return found, first

    def check(self, floats: Floats) -> None:
        probe, claimed, steps = self.probe, self.gradient[floats], self.steps(floats)
        self.skipped["not finite"] += int((steps == 0).sum())
        order = np.argsort(np.abs(steps), kind="stable")  # in a group, a long step would hide a short one
        sizes = np.abs(claimed) + typical(claimed)
        doubted = self.change(floats, steps, True).overruled
        waiting: list[Indices] = [group for group in np.array_split(order[steps[order] != 0], _GROUPS) if len(group)]
        waiting, probes = waiting[::-1], 0
        while waiting:
            group, probes, shift = waiting.pop(), probes + 1, np.zeros_like(steps)
            shift[group] = steps[group]
            verdict, change = self.judge(floats, shift, sizes, doubted)
            if verdict == "right":
                self.compared += len(group) if change.terms or change.bend or claimed[group].any() else 0
            elif len(group) > 1 and (verdict == "wrong" or probes < _MOST_PROBES):
                waiting += np.array_split(group, 2)[::-1]
            elif verdict == "wrong":
                (at,) = group
                advice = (
                    "Only long steps show that slope: it is lost in rounding, a search, or a float's bits"
                    if change.overruled
                    else "Look at the custom derivatives on the way, and for a branch or fabs that is exactly on its "
                    "boundary there"
                )
                raise Error(
                    f"the gradient of {probe.function.signature.name} is wrong at {probe.label(floats, at)} = "
                    f"{probe.values[floats][at]:.9g}: with random seeds it gives {claimed[at]:.7g}, and finite "
                    f"differences give {change.true / steps[at]:.7g}. {advice}"
                )
            else:
                self.skipped[verdict] += len(group)

    def slope(self, floats: Floats, at: int) -> float | None:
        """None at a kink."""
        shift = np.zeros_like(self.probe.values[floats])
        shift[at] = self.steps(floats)[at]
        change = self.change(floats, shift, True)
        return change.true / shift[at] if shift[at] and change.bend <= abs(change.true) / 100 + change.noise else None
