"""The data for one launch, and what results and derivatives they must give."""

from typing import NamedTuple

import numpy as np

from fuzz.case import holds_reals
from fuzz.truth import DIGITS, NoTruth


class Precision(NamedTuple):
    dtype: type
    tolerance: float  # relative to the size of the terms
    nudge: float  # a change in the inputs that stands for rounding
    boundary: float  # a branch nearer to it than this may go either way
    grain: float = 0  # the spacing of the 16-bit floats in use, relative to their size


_PRECISIONS = {"double": Precision(np.float64, 1e-10, 1e-14, 1e-11), "float": Precision(np.float32, 3e-5, 2e-7, 1e-5)}


def _precision_of(case):
    if not case.narrow:
        return _PRECISIONS[case.real]
    return _PRECISIONS["float"]._replace(dtype=_PRECISIONS[case.real].dtype, grain=2.0 ** (1 - DIGITS[case.narrow]))


class Wrong(Exception):
    """Its arguments are the kind of fault and the detail."""


class Problem:
    def __init__(self, case, launch, truth):
        self.case, self.launch, self.truth, self.precision = case, launch, truth, _precision_of(case)
        self.arguments = {name: self.argument(name, type) for name, type in case.parameters.items()}
        self.directions = {name: self.noise(name, "direction") for name in case.names}
        nudged = {
            name: value * (1 + self.precision.nudge * self.noise(name, "nudge").astype(float))
            if holds_reals(case.parameters[name]) and not name.startswith("level")  # whose ties must stay
            else value
            for name, value in self.arguments.items()
        }
        # The second run of each pair shows what rounding and the order of threads can change.
        self.runs = {
            name: (
                truth.run(launch, self.arguments, {name: direction}),
                truth.run(launch, nudged, {name: direction}, backwards=True, as_floats=case.real == "float"),
            )
            for name, direction in self.directions.items()
        }
        if not self.runs:
            raise NoTruth("nothing is named")
        for run, other in self.runs.values():
            if run.closest < self.precision.boundary:
                raise NoTruth("a branch is near its boundary")
            for ours, theirs in (run.values, other.values), (run.slopes, other.slopes):
                scale = 1 + max(np.abs(array).max() for array in ours.values())
                allowed = (100 * self.precision.tolerance + 8 * self.precision.grain) * scale
                if any(np.abs(ours[n] - theirs[n]).max() > allowed for n in ours):
                    raise NoTruth("it is too sensitive, or has a race")

    def generator(self, *words):
        return np.random.default_rng([self.case.seed, *" ".join(words).encode()])

    def noise(self, name, purpose):
        """Numbers that the parameter's type holds exactly."""
        numbers = self.generator(name, purpose).uniform(-1, 1, self.launch.numbers.get(name, 1))
        if "narrow" in self.case.parameters[name]:
            last_place = np.maximum(np.frexp(numbers)[1], -13) - DIGITS[self.case.narrow]
            numbers = np.ldexp(np.rint(np.ldexp(numbers, -last_place)), last_place)
        return numbers.astype(self.precision.dtype)

    def argument(self, name, type):
        if name.startswith(("tied", "level")):
            return np.round(self.noise(name, "value")) / 2
        if holds_reals(type):
            return self.noise(name, "value") if "*" in type else float(self.noise(name, "value")[0])
        number = self.launch.numbers[name]
        return self.generator(name).integers(0, 7, number, dtype=np.int32) if "*" in type else number

    def require_values(self, results):
        run, other = next(iter(self.runs.values()))
        for name in results.keys() & run.values.keys():
            self.require_close("wrong result", name, results[name], run.values[name], other.values[name])

    def require_tangents(self, tangents):
        """Along all the directions at once."""
        for name, tangent in tangents.items():
            expected, nudged = (sum(run.slopes[name] for run in runs) for runs in zip(*self.runs.values(), strict=True))
            self.require_close("wrong tangent", name, tangent, expected, nudged)

    def require_close(self, kind, name, got, expected, nudged):
        relative = self.precision.tolerance + 2 * self.precision.grain
        allowed = relative * (1 + np.abs(expected).max()) + 30 * np.abs(expected - nudged).max()
        if (wrong := np.flatnonzero(~(np.abs(got - expected) <= allowed))).size:
            raise Wrong(kind, f"{name}[{wrong[0]}] is {got[wrong[0]]}, not {expected[wrong[0]]}")

    def require_gradients(self, seeds, gradients):
        """For each input's direction v: <gradient, v> = <seeds, J v>."""
        for name, gradient in gradients.items():
            if self.case.narrow == "float16" and "narrow" in self.case.parameters[name]:
                self.excuse_overflow(seeds, name, gradient)
            terms, others = (
                np.concatenate([[0], *(seed * run.slopes[output] for output, seed in seeds.items())])
                for run in self.runs[name]
            )
            parts = gradient.astype(float) * self.directions[name]
            got = parts.sum()
            allowed = self.precision.tolerance * (1 + np.abs(terms).sum()) + 30 * _length(terms - others)
            allowed += 2 * self.precision.grain * (_length(parts[np.isfinite(parts)]) + _length(terms))
            if not abs(got - terms.sum()) <= allowed:
                raise Wrong("wrong gradient", f"of {name}: along a random direction it is {got}, not {terms.sum()}")

    def excuse_overflow(self, seeds, name, gradient):
        """An infinity is right where the true element is too large for float16, and hides the others."""
        for at in np.flatnonzero(np.isinf(gradient))[:1]:
            run = self.truth.run(self.launch, self.arguments, {name: np.eye(1, len(gradient), at)[0]})
            exact = sum((seed * run.slopes[output]).sum() for output, seed in seeds.items())
            if exact * np.sign(gradient[at]) > np.finfo(np.float16).max:
                raise NoTruth("a gradient is too large for float16")


def _length(vector):
    """Without BLAS, whose threads cost more than they save."""
    return np.sqrt(np.square(vector).sum())
