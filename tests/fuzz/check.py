"""Holds one case to its truth: the launch, and the gradient in both conventions and under several options."""

import random
import traceback
from typing import NamedTuple

import numpy as np

import retrograde as rg
from fuzz.case import holds_reals
from fuzz.truth import NoTruth, Truth
from fuzz.verdicts import Trial, Verdict
from retrograde.gradients import Gradient
from retrograde.module import target_of
from retrograde.request import OPTIMISATIONS, Request
from retrograde.runtime.host import Executable
from retrograde.variants import Loaded

_MARGIN_VALUE = 12345


class Precision(NamedTuple):
    dtype: type
    tolerance: float  # relative to the size of the terms
    nudge: float  # a change in the inputs that stands for rounding
    boundary: float  # a branch nearer to it than this may go either way


_PRECISIONS = {"double": Precision(np.float64, 1e-10, 1e-14, 1e-11), "float": Precision(np.float32, 3e-5, 2e-7, 1e-5)}


class Wrong(Exception):
    """Its arguments are the kind of fault and the detail."""


def trials_of(seed, device="cpu"):
    """Each trial is a compilation, so a case gets both tuned conventions and two of the rest."""
    choose = random.Random(seed)
    first, second = choose.sample(["pullback", "execute_kernel"], 2)
    some = tuple(name for name in sorted(OPTIMISATIONS) if choose.random() < 0.3)
    others = [
        Trial("launch"),
        Trial(first, tuple(sorted(OPTIMISATIONS))),
        Trial(second, some),
        Trial(first, deterministic=True),
        Trial("execute_kernel", general=True),
        *[Trial(second, checked=True)] * 2 * (device == "cpu"),
    ]
    return [Trial(first), Trial(second), *dict.fromkeys(choose.sample(others, 2))]


class Problem:
    """Data for one launch, and what the truth makes of them."""

    def __init__(self, case, launch, truth):
        self.case, self.launch, self.precision = case, launch, _PRECISIONS[case.real]
        self.arguments = {name: self.argument(name, type) for name, type in case.parameters.items()}
        self.directions = {name: self.noise(name, "direction") for name in case.names}
        nudged = {
            name: value * (1 + self.precision.nudge * self.noise(name, "nudge").astype(float))
            if holds_reals(case.parameters[name])
            else value
            for name, value in self.arguments.items()
        }
        # The second run of each pair shows what rounding and the order of threads can change.
        self.runs = {
            name: (
                truth.run(launch, self.arguments, {name: direction}),
                truth.run(launch, nudged, {name: direction}, backwards=True),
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
                if any(np.abs(ours[n] - theirs[n]).max() > 100 * self.precision.tolerance * scale for n in ours):
                    raise NoTruth("it is too sensitive, or has a race")

    def generator(self, *words):
        return np.random.default_rng([self.case.seed, *" ".join(words).encode()])

    def noise(self, name, purpose):
        return (
            self.generator(name, purpose).uniform(-1, 1, self.launch.numbers.get(name, 1)).astype(self.precision.dtype)
        )

    def argument(self, name, type):
        if holds_reals(type):
            return self.noise(name, "value") if "*" in type else float(self.noise(name, "value")[0])
        number = self.launch.numbers[name]
        return self.generator(name).integers(0, 7, number, dtype=np.int32) if "*" in type else number

    def require_values(self, results):
        run, other = next(iter(self.runs.values()))
        for name, result in results.items():
            expected = run.values[name]
            allowed = self.precision.tolerance * (1 + np.abs(expected).max())
            allowed += 30 * np.abs(expected - other.values[name]).max()
            if (wrong := np.flatnonzero(~(np.abs(result - expected) <= allowed))).size:
                raise Wrong("wrong result", f"{name}[{wrong[0]}] is {result[wrong[0]]}, not {expected[wrong[0]]}")

    def require_gradients(self, seeds, gradients):
        """For each input's direction v: <gradient, v> = <seeds, J v>."""
        for name, gradient in gradients.items():
            terms, others = (
                np.concatenate([[0], *(seed * run.slopes[output] for output, seed in seeds.items())])
                for run in self.runs[name]
            )
            got = gradient.astype(float) @ self.directions[name]
            allowed = self.precision.tolerance * (1 + np.abs(terms).sum()) + 30 * np.linalg.norm(terms - others)
            if not abs(got - terms.sum()) <= allowed:
                raise Wrong("wrong gradient", f"of {name}: along a random direction it is {got}, not {terms.sum()}")


class Memory:
    """Puts arrays on the device, between margins that nothing may write to."""

    def __init__(self, device, margin):
        self.device, self.margin, self.wholes = device, margin, []

    def put(self, array):
        if not isinstance(array, np.ndarray):
            return array
        whole = np.pad(array, self.margin, constant_values=_MARGIN_VALUE)
        if self.device != "cpu":
            import torch

            whole = torch.from_numpy(whole).to(self.device)
        self.wholes.append(whole)
        return whole[self.margin : -self.margin]

    def get(self, array):
        return np.ravel(array.cpu().numpy() if hasattr(array, "cpu") else array)

    def require_margins(self):
        for whole in map(self.get, self.wholes):
            if np.any(whole[: self.margin] != _MARGIN_VALUE) or np.any(whole[-self.margin :] != _MARGIN_VALUE):
                raise Wrong("stray write", "beside an array")


def gradient_for(kernel, names, trial):
    options = Request(
        (), deterministic=trial.deterministic, checked=trial.checked, optimisations=OPTIMISATIONS - {*trial.without}
    )
    gradient = Gradient(target_of(kernel, "the fuzzer"), frozenset(names), options)
    if trial.general:
        variant = gradient._fixed.variants.general(options._replace(named=gradient._fixed.named))
        gradient._fixed.variants.find = lambda request, device, *_: Loaded(variant, Executable(variant.program, device))
    return gradient


def _run(kernel, gradient, trial, problem, device):
    case, (grid, block, _) = problem.case, problem.launch
    memory = Memory(
        device, 17 if case.seed % 8 == 0 and "alignas" not in case.text else 16
    )  # some arrays are not aligned
    placed = {name: memory.put(value) for name, value in problem.arguments.items()}
    arrays = [name for name, type in case.parameters.items() if "*" in type and holds_reals(type)]
    shared = case.shared * np.dtype(problem.precision.dtype).itemsize
    if trial.method == "launch":
        kernel.launch(grid, block, *placed.values(), shared_mem=shared)
        memory.require_margins()
        return problem.require_values({name: memory.get(placed[name]) for name in arrays})

    seeds = {name: problem.noise(name, "seed") for name in case.names}
    unchanged = [(name, placed[name], problem.arguments[name]) for name in arrays]
    if trial.method == "execute_kernel":
        adjoints = {name: memory.put(seed) for name, seed in seeds.items()}
        gradient.execute_kernel(grid, block, shared, None, *placed.values(), *adjoints.values())
    else:
        outputs = [slot.parameter for slot in gradient._fixed.outputs]
        seeds = {name: seeds[name] for name in outputs[case.seed % 7 == 0 and len(outputs) > 1 :]}
        given = {name: memory.put(seed) for name, seed in seeds.items()}
        unchanged += [(f"the seed of {name}", given[name], seed) for name, seed in seeds.items()]
        adjoints = {name: np.zeros_like(problem.directions[name]) for name in case.names if name not in outputs}
        adjoints |= gradient.pullback(grid, block, *placed.values(), seeds=given, shared_mem=shared)
    memory.require_margins()
    for name, now, before in unchanged:
        if not np.array_equal(memory.get(now), before):
            raise Wrong("changed argument", name)
    return problem.require_gradients(seeds, {name: memory.get(array) for name, array in adjoints.items()})


def _problems(case):
    truth, problems, reason = Truth(case), {}, None
    for number, launch in enumerate(case.launches):
        try:
            problems[number] = Problem(case, launch, truth)
        except NoTruth as error:
            reason = error
    if not problems:
        raise reason
    return problems


def check(case, trials=None, device="cpu"):
    """The verdict on the first trial that goes wrong. Tuned gradients serve every launch, the others the first."""
    trial, number = None, 0
    try:
        problems = _problems(case)
        kernel = rg.compile(case.source).kernel
        for trial in trials or trials_of(case.seed, device):
            gradient = None if trial.method == "launch" else gradient_for(kernel, case.names, trial)
            for number in list(problems)[: None if trial == Trial(trial.method, general=trial.general) else 1]:
                _run(kernel, gradient, trial, problems[number], device)
    except NoTruth as error:
        return Verdict("unjudged", str(error))
    except Wrong as error:
        return Verdict(*error.args, trial, number)
    except rg.Error as error:
        return Verdict(_kind_of(error), str(error), trial, number)
    except Exception as error:  # noqa: BLE001 - any other exception is a finding
        return Verdict(*escaped(error), trial, number)
    return Verdict("right")


def escaped(error):
    """The kind and detail of an exception that no user should see."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name}", "".join(traceback.format_exception(error, limit=-6))


def _kind_of(error):
    if "must include an output" in str(error):
        return "unjudged"
    for finding in ("data race", "out of bounds", "divergent barrier", "deadlock", "could not compile"):
        if finding in str(error):
            return finding
    return "refused" if isinstance(error, rg.SourceError) else "error"
