"""What long loops keep for the backward pass, and that their gradients do not depend on it."""

import math
import random
from pathlib import Path

import pytest
import torch

import retrograde as rg

N, GRID = 200, 200 * 8


def diffuse(u, kappa, dt, steps):
    for _ in range(steps):
        u = torch.cat([u[:1], u[1:-1] + dt * kappa[1:-1] * (u[:-2] + u[2:] - 2 * u[1:-1]), u[-1:]])
    return u


def drive(u, push, dt, steps):
    for t in range(steps):
        sent = push * torch.where(torch.arange(N, device=u.device) == t % N, t % 3, 1)
        u = u + dt * ((sent - u.roll(-1)) * u).sin()
    return u


def shuffle(u, _push, _dt, steps):
    for _ in range(steps):
        u = 1.1 * u.sin()
    return u


@pytest.fixture(scope="module")
def module():
    return rg.load(Path(__file__).with_name("time_loops.cu"))


@pytest.fixture
def run(module, device):
    def checked(twin, steps, names="y, x, k, dt", function=None, **options):
        x, k, seed = torch.rand(3, N, dtype=torch.float64, generator=torch.Generator().manual_seed(steps)).to(device)
        dt = torch.tensor(0.03, dtype=torch.float64, device=device)
        value, expected = torch.autograd.functional.vjp(lambda *inputs: twin(*inputs, steps), (x, k, dt), seed)
        expected = expected[: names.count(",")]
        y, adjoints = torch.empty_like(x), [torch.zeros_like(one) for one in expected]
        gradient = rg.gradient(module[function or twin.__name__], names, **options)
        gradient.execute(y, x, k, 0.03, N, steps, seed.clone(), *adjoints)
        torch.testing.assert_close((y, *adjoints), (value, *expected), rtol=1e-9, atol=1e-11)
        return gradient.cost

    return checked


def test_only_what_the_way_back_reads_is_kept(run):
    assert run(diffuse, 30, "y, x") == (GRID, 0)  # the step is linear in u, so only the freed kappa
    kept, repeated = run(diffuse, 30)
    assert 30 * GRID <= kept <= 32 * GRID and not repeated
    assert run(diffuse, 30, function="keep_all") == (0, 0)


def test_a_thousand_steps_in_under_a_hundred_copies(run):
    kept, repeated = run(diffuse, 1000, scratch_limit=80 * GRID)
    assert kept <= 80 * GRID and 0 < repeated < 1400


@pytest.mark.parametrize("states", [5, 6, 10])
def test_a_tight_limit_repeats_at_most_twice_what_the_binomial_schedule_would(states, device):
    """A step is two launches, and its state two grids. It also adds a row to a log, which nothing reads."""
    n, steps, count = 24, 300, 2
    shot = rg.load(Path(__file__).parents[2] / "examples" / "waves.cu").shot
    speed, receivers = torch.full((n, n), 0.5, device=device), torch.tensor([200, 300], device=device).int()

    def run(limit):
        gradient, d_speed = rg.gradient(shot, "traces, speed", scratch_limit=limit), torch.zeros_like(speed)
        traces, seed = torch.ones(2, steps, count, device=device)
        gradient.execute(traces, speed, receivers, count, 250, n, steps, seed, d_speed)
        return d_speed, gradient.cost.repeated_steps

    (tight, repeated), (ample, none) = run((states + 1) * 2 * speed.nbytes), run(None)
    sweeps = next(r for r in range(steps) if math.comb(states + r, states) >= steps)
    assert none == 0 < repeated <= 2 * 2 * (sweeps * steps - math.comb(states + sweeps, states + 1))
    torch.testing.assert_close(tight, ample)


@pytest.mark.parametrize(("steps", "grids"), [(200, 7), (200, 9), (200, 12), (1000, 15), (1000, 24), (1000, 30)])
def test_a_limit_of_a_few_grids_goes_to_checkpoints(run, steps, grids):
    checkpoints = grids - 4  # the others hold kappa, and the two grids of the running step with their start
    sweeps = next(r for r in range(steps) if math.comb(checkpoints + r, checkpoints) >= steps)
    binomial = sweeps * steps - math.comb(checkpoints + sweeps, checkpoints + 1)
    assert run(diffuse, steps, scratch_limit=grids * GRID).repeated_steps <= 2 * binomial


@pytest.mark.parametrize("twin", [diffuse, drive])
def test_any_limit_that_holds_the_state_twice(run, twin):
    choices = random.Random(0)
    for copies in (7, 8, 9, 12, 20, 45):
        for steps in (choices.randrange(1, 8), choices.randrange(8, 40), choices.randrange(40, 130)):
            assert run(twin, steps, scratch_limit=copies * GRID).kept_bytes <= copies * GRID


def test_a_launch_that_depends_on_order_is_kept_rather_than_repeated(run):
    kept, repeated = run(shuffle, 40, scratch_limit=32 * GRID)
    assert kept >= 40 * N * 4 and repeated
    with pytest.raises(rg.Error, match="scratch_limit is"):
        run(shuffle, 40, scratch_limit=16 * GRID)


def test_too_low_a_limit_is_an_error_that_leaves_the_adjoints(module, device):
    y, x, k, d_y, d_x, d_k = torch.ones(6, N, dtype=torch.float64, device=device)
    with pytest.raises(rg.Error, match=r"needs at least \d+ bytes .* scratch_limit is 4800"):
        rg.gradient(module.diffuse, "y, x, k", scratch_limit=3 * GRID).execute(y, x, k, 0.1, N, 50, d_y, d_x, d_k)
    assert all((adjoint == 1).all() for adjoint in (d_y, d_x, d_k))
