"""Holds one case to its truth: the launch, forward mode, and both conventions of the gradient."""

import random
import traceback

import numpy as np

import retrograde as rg
from fuzz.case import holds_reals
from fuzz.problem import Problem, Wrong
from fuzz.truth import NoTruth, Truth
from fuzz.verdicts import Trial, Verdict
from retrograde.gradients import Gradient
from retrograde.module import target_of
from retrograde.request import OPTIMISATIONS, Request
from retrograde.runtime.host import Executable
from retrograde.variants import Loaded

_MARGIN_VALUE = 12345


def trials_of(seed, device="cpu"):
    """Each trial is a compilation, so a case gets forward mode, both tuned conventions and two of the rest."""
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
    return [Trial("differentiate"), Trial(first), Trial(second), *dict.fromkeys(choose.sample(others, 2))]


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
    misaligned = case.seed % 8 == 0 and "alignas" not in case.text
    memory = Memory(device, 16 + misaligned)
    placed = {name: memory.put(value) for name, value in problem.arguments.items()}
    arrays = [name for name, type in case.parameters.items() if "*" in type and holds_reals(type)]
    shared = case.shared * np.dtype(problem.precision.dtype).itemsize
    if trial.method == "launch":
        kernel.launch(grid, block, *placed.values(), shared_mem=shared)
        memory.require_margins()
        return problem.require_values({name: memory.get(placed[name]) for name in arrays})

    if trial.method == "differentiate":
        tangents = {name: memory.put(v) if name in arrays else float(v[0]) for name, v in problem.directions.items()}
        rg.differentiate(kernel, case.names).execute_kernel(
            grid, block, shared, None, *placed.values(), *tangents.values()
        )
        memory.require_margins()
        problem.require_values({name: memory.get(placed[name]) for name in arrays})
        return problem.require_tangents({name: memory.get(v) for name, v in tangents.items() if name in arrays})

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
            gradient = None if trial.method in ("launch", "differentiate") else gradient_for(kernel, case.names, trial)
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
