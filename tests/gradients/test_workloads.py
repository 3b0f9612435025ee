"""The eight benchmark kernels at their small sizes, against float64 PyTorch."""

import functools

import pytest
import torch
from workloads import cases

import retrograde as rg

from .harness import DETERMINISTIC, PLAIN, TUNED, Launch


@functools.cache
def workload(name):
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


@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_forward(name, device):
    workload(name).check_forward(device)


@pytest.mark.parametrize("options", [TUNED, PLAIN, DETERMINISTIC], ids=["tuned", "plain", "deterministic"])
@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_gradient(name, options, device):
    workload(name).check_both(device, **options)


@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_deterministic_gives_the_same_bits(name, device):
    launch = workload(name)
    grad = rg.gradient(launch.kernel, launch.names, deterministic=True)
    values, seeds = launch.on(device), {name: seed.to(device) for name, seed in launch.seeds.items()}
    first, *others = (grad.pullback(launch.grid, launch.block, *values, seeds=seeds) for _ in range(5))
    assert all(torch.equal(other[name], first[name]) for other in others for name in first)
