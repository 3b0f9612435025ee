"""Runs a gradient in both conventions, and compares it with a truth from outside the reverse transform."""

import dataclasses
import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import pytest
import torch
from workloads import cases

import retrograde as rg
from retrograde.api.gradient import Gradient
from retrograde.api.module import target_of
from retrograde.plan.request import Request
from retrograde.plan.schedule import Schedule
from retrograde.plan.target import Target

TUNED = {}
PLAIN = {"transforms": frozenset()}
LARGE = {"target": Target(processors=1, threads_per_processor=1)}  # any launch then fills the device many times over
DETERMINISTIC = {"deterministic": True}


@pytest.fixture(autouse=True)
def fresh_memory_holds_nans():
    """So that a gradient or scratch array that is read before it is written cannot pass by luck."""
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode("default")


@functools.cache
def kernels(file, real="float"):
    return rg.load(Path(__file__).with_name("kernels") / f"{file}.cu", defines={"real": real})


def gradient(routine, names, device, *, scratch_limit=None, **options):
    """As `rg.gradient`, but in checking mode on the CPU, and with any of a `Request`'s options."""
    request = Request((), **{"checked": device == "cpu"} | options)
    return Gradient(target_of(routine, ""), frozenset(names.split(", ")), request, scratch_limit)


def schedule_of(grad, *args, **options):
    """The one that `explain` prints for this launch."""
    with mock.patch.object(Schedule, "describe", autospec=True, return_value=[]) as describe:
        grad.explain(*args, **options)
    return describe.call_args.args[0]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def uniform(low, high, *shape, seed=0):
    return torch.empty(shape).uniform_(low, high, generator=torch.Generator().manual_seed(seed))


def integers(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.int32)


def blocks(count, block):
    return -(-count // block)


def assert_near(got, wanted, label="", tolerance=1e-5):
    """In the relative 2-norm."""
    got, wanted = (torch.as_tensor(each).detach().cpu().double().flatten() for each in (got, wanted))
    assert got.shape == wanted.shape, label
    error = (got - wanted).abs().nan_to_num(torch.inf)
    at = int(error.argmax())
    assert error.norm() <= tolerance * wanted.norm(), (
        f"{label}: off by {error.norm():.3g} in {wanted.norm():.3g}; at {at}, {got[at]:.7g} for {wanted[at]:.7g}"
    )


def _in_double(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


@dataclasses.dataclass
class Launch:
    """A launch, the names of its gradient, and once `expect` or `differences` has run, the right answer."""

    kernel: Any
    names: str
    grid: Any
    block: Any
    arguments: dict  # in the kernel's order, on the CPU
    shared_mem: int = 0

    def __post_init__(self):
        self.named = [name for name in self.arguments if name in self.names.split(", ")]

    def on(self, device):
        return [value.to(device, copy=True) if torch.is_tensor(value) else value for value in self.arguments.values()]

    def _draw_seeds(self, outputs):
        given = self.arguments
        return {name: normal(*given[name].shape, seed=99 + at).to(given[name]) for at, name in enumerate(outputs)}

    def expect(self, function, seeds=None):
        """`function` takes the arguments in float64, and gives the contents of each named output after the launch."""
        given = {name: _in_double(value) for name, value in self.arguments.items()}
        leaves = {
            name: torch.as_tensor(given[name], dtype=torch.float64).clone().requires_grad_() for name in self.named
        }
        self.outputs = function(SimpleNamespace(**given | leaves))
        self.seeds = seeds or self._draw_seeds(self.outputs)
        loss = sum((self.outputs[name].flatten() * seed.flatten()).sum() for name, seed in self.seeds.items())
        self.truth = dict(
            zip(leaves, torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True), strict=True)
        )
        return self

    def differences(self, twin, outputs, step=1e-6):
        """Central differences of `twin`, the same kernel in double, on the CPU."""
        self.seeds = self._draw_seeds(outputs.split(", "))
        given = {name: _in_double(value) for name, value in self.arguments.items()}
        given |= {name: torch.as_tensor(given[name], dtype=torch.float64).clone() for name in self.named}
        given = {name: value.numpy() if torch.is_tensor(value) else value for name, value in given.items()}
        seeds = {name: seed.double().numpy() for name, seed in self.seeds.items()}

        def loss(name, at, change):
            values = {key: value.copy() if hasattr(value, "copy") else value for key, value in given.items()}
            values[name].reshape(-1)[at] += change
            twin.launch(self.grid, self.block, *values.values(), shared_mem=2 * self.shared_mem)
            return sum((values[key] * seed).sum() for key, seed in seeds.items())

        def slopes(name):
            return [(loss(name, at, step) - loss(name, at, -step)) / (2 * step) for at in range(given[name].size)]

        self.truth = {name: torch.tensor(slopes(name), dtype=torch.float64) for name in self.named}
        assert any(self.truth[name].any() for name in self.named)
        return self

    def _assert_unchanged(self, values):
        for (name, before), after in zip(self.arguments.items(), values, strict=True):
            assert not torch.is_tensor(before) or torch.equal(before, after.cpu()), f"{name} changed"

    def check_forward(self, device):
        values = self.on(device)
        self.kernel.launch(self.grid, self.block, *values, shared_mem=self.shared_mem, check=device == "cpu")
        for name, after in zip(self.arguments, values, strict=True):
            if name in self.outputs:
                assert_near(after, self.outputs[name], name)

    def check_pullback(self, device, **options):
        values, seeds = self.on(device), {name: seed.to(device, copy=True) for name, seed in self.seeds.items()}
        grad = gradient(self.kernel, self.names, device, **options)
        found = grad.pullback(self.grid, self.block, *values, seeds=seeds, shared_mem=self.shared_mem)
        assert {*self.named} - {*seeds} <= {*found} <= {*self.named}
        for name, value in found.items():
            assert_near(value, self.truth[name], f"pullback, {name}")
        self._assert_unchanged(values)
        assert all(torch.equal(seed.cpu(), self.seeds[name]) for name, seed in seeds.items()), "a seed changed"
        return found

    def check_execute_kernel(self, device, **options):
        """An input's adjoint starts with numbers of its gradient's size, which must be added to."""
        dtype = next(iter(self.seeds.values())).dtype
        start = {}
        for name in self.named:
            given, size = self.arguments[name], float(self.truth[name].abs().mean()) or 1
            like = given if torch.is_tensor(given) else torch.zeros(1, dtype=dtype)
            start[name] = self.seeds.get(name, (size * uniform(0.25, 0.5, *like.shape or [1])).to(like))
        values, adjoints = self.on(device), [value.to(device, copy=True) for value in start.values()]
        long_form = (self.shared_mem, None) if self.shared_mem else ()
        grad = gradient(self.kernel, self.names, device, **options)
        grad.execute_kernel(self.grid, self.block, *long_form, *values, *adjoints)
        for name, adjoint in zip(self.named, adjoints, strict=True):
            kept = 0 if name in self.seeds else start[name].double().flatten()
            assert_near(adjoint, self.truth[name].flatten() + kept, f"execute_kernel, {name}")
        self._assert_unchanged(values)

    def check_both(self, device, **options):
        self.check_pullback(device, **options)
        self.check_execute_kernel(device, **options)

    def check(self, device):
        """Each convention once, and so the tuned and the plain version, at the price of two compilations."""
        self.check_pullback(device, **TUNED)
        self.check_execute_kernel(device, **PLAIN)

    def explain(self, device, **options):
        grad = gradient(self.kernel, self.names, device, checked=False, **options)
        return grad.explain(self.grid, self.block, *self.on(device), shared_mem=self.shared_mem)

    def schedule(self, device, **options):
        grad = gradient(self.kernel, self.names, device, checked=False, **options)
        return schedule_of(grad, self.grid, self.block, *self.on(device), shared_mem=self.shared_mem)

    def steps(self, name, device, **options):
        """The factors of each step of this kind."""
        return [dict(step.factors) for step in self.schedule(device, **options).steps if step.name == name]


def by_differences(file, name, names, grid, block, arguments, *, outputs="y", shared_mem=0):
    """A launch of a kernel that is written in `real`, with its truth from the same kernel in double."""
    launch = Launch(kernels(file)[name], names, grid, block, arguments, shared_mem)
    return launch.differences(kernels(file, "double")[name], outputs)


@functools.cache
def workload(name):
    """One of the benchmark kernels, at its small size."""
    case = cases.load(name, "small")
    arguments = {name: torch.zeros(shape) for name, shape in case.outputs.items()} | case.inputs
    launch = Launch(
        rg.compile(case.source)[name], ", ".join([*case.outputs, *case.wrt]), case.grid, case.block, arguments
    )

    def truth(a):
        outputs = dict(zip(case.outputs, case.function(*(getattr(a, name) for name in case.inputs)), strict=True))
        if name == "heat":  # it leaves the border as it was
            outputs["next"] = outputs["next"] + a.next - torch.nn.functional.pad(a.next[1:-1, 1:-1], (1, 1, 1, 1))
        return outputs

    return launch.expect(truth, case.cotangents())
