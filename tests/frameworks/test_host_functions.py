"""Host functions as operators of PyTorch and JAX, against the same loops in the frameworks' own operations."""

import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import retrograde as rg
from retrograde.host_ad.backend import Backend

N, STEPS = 6, 40
SOLVE = {"outputs": {"y": lambda a: a.x.shape}, "scratch_limit": 20 * 4 * N}
X = np.linspace(-1, 2, N, dtype=np.float32)


@pytest.fixture(scope="module")
def module():
    return rg.load(Path(__file__).with_name("solvers.cu"))


@pytest.fixture(scope="module")
def solve(module):
    return rg.torch.function(module.solve, **SOLVE)


@pytest.fixture(scope="module")
def jax_solve(module):
    return rg.jax.function(module.solve, **SOLVE)


def plain(u, rate, _n, steps):
    xp = torch if torch.is_tensor(u) else jnp

    def step(u):
        return u + xp.exp(rate) / steps * xp.sin(xp.roll(u, -1)) + 0.01 * rate * rate

    if xp is jnp:
        u = jax.lax.fori_loop(0, steps, lambda _, u: step(u), u)
    for _ in range(steps if xp is torch else 0):
        u = step(u)
    return u, u[0] * u[0]


def loss_of(function):
    def loss(x, rate):
        y, first = function(x, rate, N, STEPS)
        return (y * y).sum() + first

    return loss


def inputs(device="cpu"):
    return torch.tensor(X, device=device, requires_grad=True), torch.tensor(0.3, device=device, requires_grad=True)


@pytest.fixture
def runs(monkeypatch):
    """The back end of each run that is made. It knows all that the run holds."""
    made, original = [], Backend.__init__
    monkeypatch.setattr(Backend, "__init__", lambda self, *args: made.append(self) or original(self, *args))
    return made


def holding(runs):
    return sum(bool(run.frees) for run in runs)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_the_forward_pass_runs_once(solve, backend, runs, capfd, device):
    loss, given = loss_of(solve), inputs(device)
    value = (torch.compile(loss, backend=backend, fullgraph=True) if backend else loss)(*given)
    assert holding(runs) == 1
    expected = loss_of(plain)(*given)
    assert_close((value, torch.autograd.grad(value, given)), (expected, torch.autograd.grad(expected, given)))
    assert (len(runs), holding(runs), capfd.readouterr().out) == (1, 0, "solved\n")


def test_a_run_is_kept_only_while_a_backward_pass_can_come(solve, runs):
    with torch.no_grad():
        solve(*inputs(), N, STEPS)
    assert not holding(runs)
    results = [solve(*inputs(), N, STEPS) for _ in range(3)]
    assert holding(runs) == 3
    del results
    assert not holding(runs)
    with pytest.raises(rg.Error, match="scratch_limit is"):
        rg.torch.function(solve._kernel, **SOLVE | {"scratch_limit": 4 * N})(*inputs(), N, STEPS)
    assert not holding(runs)


def test_backward_twice_and_after_the_output_changes(solve, capfd, device):
    given = inputs(device)
    y, first = solve(*given, N, STEPS)
    true_y, true_first = plain(*given, N, STEPS)
    for ours, true in (y.mul_(2).sum(), 2 * true_y.sum()), (first, true_first):
        assert_close(*(torch.autograd.grad(one, given, retain_graph=True) for one in (ours, true)))
    assert capfd.readouterr().out == "solved\n"


@pytest.mark.parametrize(
    "transform",
    [
        lambda loss, x, rate: torch.func.jvp(loss, (x, rate), (x, rate)),
        lambda loss, x, rate: torch.autograd.functional.hvp(loss, (x, rate), (x, rate)),
        lambda loss, x, rate: torch.func.jvp(torch.func.grad(loss, (0, 1)), (x, rate), (x, rate)),
        lambda loss, x, rate: torch.func.vmap(torch.func.grad(loss, (0, 1)), (0, None))(torch.stack([x, -x]), rate),
    ],
)
def test_transforms(solve, transform, device):
    given = [one.detach() for one in inputs(device)]
    ours, true = (transform(loss_of(function), *given) for function in (solve, plain))
    assert_close(ours, true, rtol=1e-4, atol=1e-4, check_dtype=False)  # PyTorch's own tangent of a scalar may be double


@pytest.mark.parametrize(
    ("transform", "count"),
    [
        (lambda loss: jax.value_and_grad(loss, (0, 1)), 1),
        (lambda loss: jax.jit(jax.grad(loss, (0, 1))), 1),
        (lambda loss: jax.jit(jax.value_and_grad(jax.checkpoint(loss), (0, 1))), 2),
        (lambda loss: jax.grad(lambda x, rate: jax.vmap(loss, (0, None))(jnp.stack([x, -x]), rate).sum(), (0, 1)), 2),
        (lambda loss: jax.jit(lambda *args: jax.jvp(loss, args, args)), 2),
        (lambda loss: jax.jit(lambda *args: jax.jvp(jax.grad(loss, (0, 1)), args, args)), None),
    ],
)
def test_transformations_of_jax(jax_solve, transform, count, runs):
    ours, true = (transform(loss_of(function))(jnp.asarray(X), jnp.float32(0.3)) for function in (jax_solve, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, true)
    assert count in (None, len(runs)) and not holding(runs)


def test_jax_frees_the_runs_that_no_backward_pass_comes_for(module, runs):
    loss = loss_of(rg.jax.function(module.solve, **SOLVE))
    kept = [jax.vjp(loss, X, 0.3)[1] for _ in range(6)]
    assert holding(runs) == 6
    del kept
    gc.collect()
    assert not holding(runs)
    jitted = jax.jit(loss)
    values, pullbacks = zip(*(jax.vjp(jitted, X, 0.3) for _ in range(6)), strict=True)
    jax.block_until_ready(values)
    assert holding(runs) == 4
    np.testing.assert_allclose(pullbacks[0](1.0)[0], jax.grad(loss_of(plain))(X, 0.3), rtol=1e-4)


def plain_turn(u, v, angle):
    return u * angle.cos(), v + u * angle


def test_outputs_within_a_struct(module, device):
    u, v, angle = (torch.rand(N, device=device, requires_grad=True) for _ in range(3))

    def agree(ours, true):
        losses = [(a * a * b).sum() for a, b in (ours, true)]
        gradients = [torch.autograd.grad(one, (u, v, angle), allow_unused=True) for one in losses]
        assert_close((ours, gradients[0]), (true, gradients[1]))

    spin = rg.torch.function(module.spin, outputs={"f": "inout"})
    agree(spin({"u": u, "v": v, "n": N}, angle, False), plain_turn(*plain_turn(u, v, angle), angle))
    outputs = {"f": {"v": lambda a: a.angle.shape, "u": "inout"}}
    turn = rg.torch.function(module.turn, outputs=outputs, launch=lambda a: (1, a.f["n"]))
    agree(turn({"u": u, "n": N}, angle), plain_turn(u, 0, angle))

    y, _ = spin({"u": u, "v": v, "n": N}, angle, True)
    y.sum().backward(retain_graph=True)
    with pytest.raises(rg.Error, match="rand would then give other numbers"):
        y.sum().backward()
    with pytest.raises(rg.ArgumentError, match=r"writes to 'f\.v', which is not among the outputs"):
        rg.torch.function(module.spin, outputs={"f.u": "inout"})({"u": u, "v": v, "n": N}, angle, False)
    with pytest.raises(rg.ArgumentError, match=r"no pointer 'f\.w'"):
        rg.torch.function(module.spin, outputs={"f.w": "inout"})
    with pytest.raises(rg.ArgumentError, match="takes no launch"):
        rg.torch.function(module.spin, outputs={"f": "inout"}, launch=lambda a: (1, 1))
