"""The eight benchmark kernels at their small sizes, against float64 PyTorch."""

import copy

import pytest
import torch
from harness import DETERMINISTIC, LARGE, PLAIN, TUNED, workload
from workloads import cases

import retrograde as rg


@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_forward(name, device):
    workload(name).check_forward(device)


@pytest.mark.parametrize(
    "options", [TUNED, LARGE, PLAIN, DETERMINISTIC], ids=["tuned", "large", "plain", "deterministic"]
)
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


def test_fast_math(device):
    launch = copy.copy(workload("nbody"))
    launch.kernel = rg.compile(cases.load("nbody", "small").source, fast_math=True).nbody
    launch.check_pullback(device)
