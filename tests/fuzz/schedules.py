"""Schedules drawn at random. Whatever the compiler takes as legal must give the same gradient."""

import random
from typing import NamedTuple

from retrograde.plan.schedule import TRANSFORMS


class Drawn(NamedTuple):
    """A `Chooser` that declines some offers, leaves some to the heuristic, and draws factors for the rest."""

    seed: int

    def choose(self, offer, proposal):
        draw = random.Random(repr((self.seed, offer)))
        # A draw for each transform in the whole kernel, so that some schedules are nearly plain and some are bold.
        boldness = random.Random(repr((self.seed, offer.name))).choice([0, 0.5, 1, 1, 1])
        if draw.random() >= boldness:
            return None if draw.random() < 0.6 else proposal()
        factors = {name: draw.choice(values) for name, values in TRANSFORMS[offer.name].factors.items()}
        proposed = proposal() if draw.random() < 0.3 else None
        return proposed or offer.with_factors(factors)
