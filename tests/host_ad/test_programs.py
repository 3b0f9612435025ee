"""Host functions that allocate, copy and launch, against the same sums in float64 PyTorch."""

from pathlib import Path

import pytest
import torch

import retrograde as rg

N = 75


def copies(x, a):
    return (a * a * x).sin() ** 2


def streams(x, a):
    return ((a + (torch.arange(N) >= N // 2)) * x).sin()


def containers(x, a):
    cubes = (x * torch.stack([a**0, 2 * a**0, a]).repeat(N // 3)) ** 3
    return (cubes / cubes.sum()).sqrt()


def feedback(x, a):
    for _ in range(5):
        x = (a * x).sin()
        a = 1 + x.mean().cos()
    return x


def symbols(x, a):
    u = x
    for step in (1, 2):
        u = a + u * (x[0] * step + u * a * a)
    return u


def managed(x, a):
    u = a * x
    for _ in range(2):
        u = u * u
        u = torch.cat([u[1:2] * u[2:3], u[1:]])
    return u


def in_place(x, a):
    return ((2 * x).sin() * (a * x).sin()) ** 2 * torch.tensor([1, 0, 0] + [1] * (N - 3))


def one_allocation(x, a):
    first = (a * x).sin()
    return (a * (a * first).sin()).sin() * first


def ghosts(x, a):
    v = (a * x).sin()
    return torch.cat([x[:1], v[2:] * v[:-2], x[-1:]])


@pytest.fixture(scope="module")
def module():
    return rg.load(Path(__file__).with_name("programs.cu"))


@pytest.fixture
def numbers():
    return 0.5 + torch.rand(3, N, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


TWINS = [copies, streams, containers, feedback, symbols, managed, in_place, one_allocation, ghosts]


@pytest.mark.parametrize("twin", TWINS, ids=lambda twin: twin.__name__)
def test_value_and_gradient(module, numbers, device, twin):
    (x, seed, before), a = numbers, torch.tensor(0.7, dtype=torch.float64)
    expected, (expected_x, expected_a) = torch.autograd.functional.vjp(twin, (x, a), seed)
    y = torch.empty_like(x)
    module[twin.__name__](y, x, 0.7, N, device=device)
    torch.testing.assert_close(y, expected)

    d_y, d_x, d_a = seed.clone(), before.clone(), torch.ones_like(a)
    rg.gradient(module[twin.__name__]).execute(y.zero_(), x, 0.7, N, d_y, d_x, d_a, device=device)
    torch.testing.assert_close((y, d_x, d_a), (expected, before + expected_x, 1 + expected_a))
    assert not d_y.any()


@pytest.mark.parametrize("twin", TWINS, ids=lambda twin: twin.__name__)
def test_with_one_input_and_checkpoints_from_the_start(module, numbers, device, twin):
    (x, seed, _), a = numbers, torch.tensor(0.7, dtype=torch.float64)
    expected, d_a = torch.autograd.functional.vjp(twin, (x, a), seed)[1][1], torch.zeros_like(a)
    gradient = rg.gradient(module[twin.__name__], "y, a", scratch_limit=(11 if twin is one_allocation else 5) * 8 * N)
    gradient.execute(torch.empty_like(x), x, 0.7, N, seed.clone(), d_a, device=device)
    torch.testing.assert_close(d_a, expected)


def test_arrays_on_the_device_and_a_result(module, numbers, device):
    def twin(x, a):
        y = (a * x).sin() ** 2
        return y, y.mean().exp()

    (x, seed, _), a = numbers.to(device), torch.tensor(0.7, dtype=torch.float64, device=device)
    values, expected = torch.autograd.functional.vjp(twin, (x, a), (seed, torch.ones_like(a)))
    y, d_x, d_a = torch.empty_like(x), torch.zeros_like(x), torch.zeros_like(a)
    result = rg.gradient(module.on_device).execute(y, x, 0.7, N, seed.clone(), d_x, d_a)
    assert result == pytest.approx(values[1].item())
    torch.testing.assert_close((y, d_x, d_a), (values[0], *expected))
