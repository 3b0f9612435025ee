"""`tune=True`: times other schedules on a GPU, and remembers the fastest for that model.

The search changes one transform at a time, and keeps each change that helps. The cost model spares it the hopeless
ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.stopwatch import Stopwatch
from retrograde.dispatch.variants import Convention, Variants
from retrograde.errors import Error
from retrograde.notices import Progress
from retrograde.plan.plan import LaunchShape
from retrograde.plan.request import Variant
from retrograde.plan.schedule import TRANSFORMS, Override, Overrides
from retrograde.runtime import cache
from retrograde.runtime.device import get_device
from retrograde.runtime.executor import Replayable

_HOPELESS = 2.0  # times the best candidate's estimate, or its time
_NOISE = 1e-3  # seconds, in the time of one run
_CLEARLY_FASTER = 0.97


def tuned(variants: Variants, convention: Convention, shape: LaunchShape, call: Arguments) -> Convention:
    """With the changes that won for launches of about this size. A capture uses only those that are known."""
    device, options = get_device(call.device), variants.options
    if not options.tunes or options.deterministic or not device.model:
        return convention
    function = variants.function
    magnitudes = [int(number).bit_length() for number in (*shape[0], *(call.values[at] for at in function.integers))]
    request = variants.request(convention, call.device, shape)
    key = cache.digest(function.digest, "tuned", request.stable, variants.limit, device.model, magnitudes)
    winner: Overrides | None = cache.fetch(key)
    if winner is None and not device.is_capturing(call.stream):
        with ExitStack() as scratch:
            winner = _Tuner(variants, convention, shape, call, scratch).search()
        cache.store(key, winner)
    return convention._replace(overrides=winner or None)


class _Tuner(Stopwatch):
    def search(self) -> Overrides:
        best, name = Overrides(), self.variants.function.signature.name
        try:
            variant, replay = self.candidate(best)
        except Error:  # the call itself will say so, unless its own forward launch makes it possible
            return best
        seconds, seen = self.seconds(replay), {variant.program}
        with Progress() as progress:
            for transform in (name for name in TRANSFORMS if TRANSFORMS[name].is_tuned):
                for change in _changes(transform, variant):
                    progress.show(f"tuning the gradient of {name}: candidate {len(seen)}")
                    try:
                        other, replay = self.candidate(overrides := best.with_(change))
                        is_new = other.program not in seen
                        seen.add(other.program)
                        worth_timing = is_new and other.estimate.work <= _HOPELESS * variant.estimate.work
                        taken = self.seconds(replay, _HOPELESS * seconds + _NOISE) if worth_timing else math.inf
                    except Error:  # its block or its scratch does not fit
                        continue
                    if taken < _CLEARLY_FASTER * seconds:
                        best, variant, seconds = overrides, other, taken
        return best

    def candidate(self, overrides: Overrides) -> tuple[Variant, Replayable]:
        call = self.call
        launch = self.convention._replace(overrides=overrides or None), call.device, self.shape, call.values, call.sizes
        return self.variants.choose(*launch).variant, self.variants.specialised(*launch)


def _changes(name: str, variant: Variant) -> Iterator[Override]:
    """To do without a transform or to take it, and each other value of each of its factors."""
    if name not in variant.offered:
        return
    taken = next((step for step in variant.schedule.steps if step.name == name), None)
    yield Override(name, None if taken else ())
    for factor, values in TRANSFORMS[name].factors.items():
        for value in values:
            if not taken or (factor, value) not in taken.factors:
                yield Override(name, ((factor, value),))
