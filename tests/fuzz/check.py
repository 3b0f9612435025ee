"""Holds one case to its truth: the launch, forward mode, and both conventions of the gradient."""

import random
import re
import traceback

import numpy as np

import retrograde as rg
from fuzz import contests
from fuzz.memory import Memory, fetch, fetch_all
from fuzz.problem import Problem, Wrong
from fuzz.schedules import Drawn
from fuzz.truth import NoTruth, Truth
from fuzz.verdicts import Trial, Verdict
from retrograde.api.gradient import Gradient
from retrograde.api.module import target_of
from retrograde.dispatch.variants import Loaded
from retrograde.plan.request import Request
from retrograde.plan.schedule import TRANSFORMS
from retrograde.plan.target import Target
from retrograde.runtime.executor import Executable


def trials_of(seed, device="cpu", brief=False):
    """Every case gets forward mode with its results, both conventions tuned, the plain version, a random schedule,
    and on the CPU a search for races. Each trial is a compilation, so it gets only one of the rest: if `brief` none,
    and one launch.
    """
    choose = random.Random(seed)
    first, second = choose.sample(["vjp" if seed % 4 == 1 else "pullback", "execute_kernel"], 2)
    tuned = Trial(first, crowded=choose.random() < 0.7, launches=4)
    rest = [
        Trial("launch"),
        drawn_trials(seed, 2, device)[1]._replace(launches=4),
        *[tuned._replace(deterministic=True, launches=1)] * 2,
        Trial("execute_kernel", crowded=tuned.crowded, contended=True),
        Trial("execute_kernel", general=True, launches=4),
        *[tuned._replace(frugal=True)] * 2,
    ]
    always = [
        Trial("launch" if seed in contests.SEEDS else "differentiate", launches=2),  # forward mode refuses those
        tuned,
        Trial(second, checked=device == "cpu", crowded=choose.random() < 0.7),
        Trial(choose.choice([first, second]), tuple(TRANSFORMS)),
        *drawn_trials(seed, 1, device),
    ]
    return [trial._replace(launches=1) for trial in always] if brief else [*always, choose.choice(rest)]


def drawn_trials(seed, count, device="cpu"):
    """Nothing but random schedules."""
    trials, choose = [], random.Random(seed)
    for number in range(count):
        options = {"crowded": 0.5, "checked": 0.3 if device == "cpu" else 0, "deterministic": 0.1, "cramped": 0.15}
        options = {name: choose.random() < chance for name, chance in options.items()}
        method = choose.choice(["vjp" if (seed + number) % 4 else "pullback", "execute_kernel"])
        trials.append(Trial(method, drawn=seed + (number << 32), **options))
    return trials


def gradient_for(kernel, names, trial, limit=None):
    options = Request((), deterministic=trial.deterministic, checked=trial.checked).without(*trial.without)
    if trial.drawn is not None:
        options = options._replace(chooser=Drawn(trial.drawn))
    if trial.crowded:
        options = options._replace(target=Target(processors=1, threads_per_processor=1))
    if trial.cramped:
        options = options._replace(target=(options.target or Target())._replace(shared_per_block=4096 + 256))
    gradient = Gradient(target_of(kernel, "the fuzzer"), frozenset(names), options, limit)
    if trial.general and gradient._fixed:  # otherwise only a call's arrays give the types
        variant = gradient._fixed.variants.general(options._replace(named=gradient._fixed.named))
        gradient._fixed.variants.find = lambda request, device, *_: Loaded(variant, Executable(variant.program, device))
    return gradient


class _Call:
    """One problem's arguments on the device, and the ways to run the kernel on them."""

    def __init__(self, problem, device):
        self.problem, self.case, self.memory = problem, problem.case, Memory(problem.case, device)
        self.arguments = self.memory.put_arguments(problem.arguments)
        self.shape = problem.launch[:2]
        self.shared = self.case.shared * np.dtype(problem.precision.dtype).itemsize

    def launch(self, kernel):
        kernel.launch(*self.shape, *self.arguments.values(), shared_mem=self.shared)
        self.memory.require_margins()
        self.problem.require_values(fetch_all(self.arguments))

    def differentiate(self, kernel):
        tangents = {
            name: self.memory.put(name, direction) if "*" in self.case.parameters[name] else float(direction[0])
            for name, direction in self.problem.directions.items()
        }
        derivative = rg.differentiate(kernel, self.case.names)
        derivative.execute_kernel(*self.shape, self.shared, None, *self.arguments.values(), *tangents.values())
        self.memory.require_margins()
        self.problem.require_values(fetch_all(self.arguments))
        self.problem.require_tangents(fetch_all(tangents))

    def execute_kernel(self, gradient):
        seeds = {name: self.problem.noise(name, "seed") for name in self.case.names}
        adjoints = self.memory.put_all(seeds)
        try:
            gradient.execute_kernel(*self.shape, self.shared, None, *self.arguments.values(), *adjoints.values())
        except rg.Error:
            _require_unchanged("after an error, the adjoint ", adjoints, seeds)
            raise
        return self.judged(seeds, adjoints)

    def contend(self, gradient):
        """Against the gradients of a call whose adjoints lie apart, which are judged first."""
        apart, types = self.execute_kernel(gradient), self.case.parameters
        seeds = {name: self.problem.noise(name, "seed") for name in self.case.names}
        inputs = [name for name in seeds if types[name].startswith("const real*")]
        if len(inputs) < 2:
            return
        expected = np.zeros(max(len(seeds[name]) for name in inputs) + len(inputs))
        adjoints, joint = (
            self.memory.put_all(seeds),
            self.memory.put(inputs[0], expected.astype(seeds[inputs[0]].dtype)),
        )
        for shift, name in enumerate(inputs):
            part = slice(shift, shift + len(seeds[name]))
            adjoints[name] = joint[part]
            expected[part] += apart[name] - seeds[name]
        gradient.execute_kernel(*self.shape, self.shared, None, *self.arguments.values(), *adjoints.values())
        self.problem.require_close("wrong gradient", "the joint adjoint", fetch(joint), expected, expected)

    def vjp(self, gradient):
        backward = gradient.vjp(*self.shape, *self.arguments.values(), shared_mem=self.shared)
        self.problem.require_values(after := fetch_all(self.arguments))
        return self.seeded(gradient, backward, {name: np.array(value) for name, value in after.items()})

    def pullback(self, gradient):
        def backward(seeds):
            return gradient.pullback(*self.shape, *self.arguments.values(), seeds=seeds, shared_mem=self.shared)

        return self.seeded(gradient, backward)

    def seeded(self, gradient, backward, arguments=None):
        outputs = [slot.parameter for slot in gradient._resolve([*self.arguments.values()]).outputs]
        seeded = outputs[self.case.seed % 7 == 0 and len(outputs) > 1 :]
        seeds = {name: self.problem.noise(name, "seed") for name in seeded}
        given = self.memory.put_all(seeds)
        zeros = {name: np.zeros_like(v) for name, v in self.problem.directions.items() if name not in outputs}
        gradients = backward(given)
        _require_unchanged("the seed of ", given, seeds)
        return self.judged(seeds, zeros | gradients, arguments)

    def judged(self, seeds, gradients, arguments=None):
        self.memory.require_margins()
        _require_unchanged("", self.arguments, arguments or self.problem.arguments)
        self.problem.require_gradients(seeds, gradients := fetch_all(gradients))
        return gradients


def _require_unchanged(role, arrays, originals):
    for name, array in fetch_all(arrays).items():
        if not np.array_equal(array, originals[name]):
            raise Wrong("changed argument", f"{role}{name}")


def _run(kernel, trial, problem, device):
    def run(subject):
        return getattr(_Call(problem, device), "contend" if trial.contended else trial.method)(subject)

    names = problem.case.names
    if trial.method in ("launch", "differentiate"):
        run(kernel)
    elif trial.frugal:
        _with_least_scratch(lambda limit: run(gradient_for(kernel, names, trial, limit)))
    else:
        gradients = run(gradient := gradient_for(kernel, names, trial))
        if trial.deterministic and not problem.case.leaves_an_order_to_chance:
            _require_unchanged("on a second run, the gradient of ", run(gradient), gradients)


def _with_least_scratch(run):
    limit = 0
    while True:
        try:
            return run(limit)
        except rg.ArgumentError as error:
            needed = re.search(r"needs at least (\d+)", str(error))
            if not needed or int(needed[1]) <= limit:
                raise
            limit = int(needed[1])


def _problems(case, most):
    truth, problems, reason = Truth(case), {}, None
    for number, launch in enumerate(case.launches):
        if len(problems) == most:
            break
        try:
            problems[number] = Problem(case, launch, truth)
        except NoTruth as error:
            reason = error
    if not problems:
        raise reason
    return problems


def check(case, trials=None, device="cpu"):
    """The verdict on the first trial that goes wrong."""
    trials, trial, number = trials or trials_of(case.seed, device), None, 0
    try:
        problems = _problems(case, max(trial.launches for trial in trials))
        kernel = rg.compile(case.source).kernel
        for trial in trials:
            for number in list(problems)[: trial.launches]:
                _run(kernel, trial, problems[number], device)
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
