"""What `rg.torch.function` does beyond a call and its gradient: keeping, tuning, batches, variables, own backwards."""

from unittest import mock

import pytest
import torch
from harness import assert_near, normal
from torch.testing import assert_close

import retrograde as rg
from retrograde.dispatch import tuning
from retrograde.runtime.device import CPU, get_device
from retrograde.runtime.executor import Replayable

SOURCE = """
__global__ void nearest(float* y, float* state, const float* a, const float* b, int m) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float best = 1e30f;
  for (int j = 0; j < m; ++j) {
    float d = (a[i] - b[j]) * (a[i] - b[j]);
    if (d < best) best = d;
  }
  y[i] = best;
  if (state) state[i] = best * a[i];
}
__global__ void compact(float* y, int* source, int* count, const float* x) {
  if (x[threadIdx.x] > 0) {
    int at = atomicAdd(count, 1);
    y[at] = x[threadIdx.x] * x[threadIdx.x], source[at] = threadIdx.x;
  }
}
__global__ void next_float(float* y, const float* x) { y[0] = __int_as_float(__float_as_int(x[0]) + 1); }
"""
WAVE = {"outputs": {"y": lambda a: a.x.shape}, "launch": lambda a: ((a.n + 31) // 32, 32)}


@pytest.fixture(scope="module")
def kernels():
    return rg.compile(SOURCE)


@pytest.fixture
def runs(monkeypatch):
    """Each stage of a plan that runs."""
    made, original = [], Replayable.run
    monkeypatch.setattr(Replayable, "run", lambda self, *args: made.append(self) or original(self, *args))
    return made


@pytest.mark.parametrize("has_state", [False, True])
def test_the_forward_pass_keeps_the_winners_only_if_a_gradient_is_needed(kernels, has_state, device):
    outputs = {"y": lambda a: a.a.shape, "state": "inout"}
    nearest = rg.torch.function(kernels.nearest, outputs=outputs, launch=lambda a: (len(a.a) // 64, 64))
    a, b, state = (normal(n, seed=n).to(device).requires_grad_() for n in (4096, 2000, 4100))
    y, after = nearest(state if has_state else None, a, b, 2000)
    assert [len(kept) for kept in y.grad_fn.saved_tensors if kept.dtype == torch.uint8] >= [4 * 4096]
    true_y = (a[:, None] - b).square().min(1).values
    pairs = [(y, true_y)]
    if has_state:
        true_after = torch.cat([true_y * a, state[4096:]])
        pairs += [(after, true_after), (y + after[4:], true_y + true_after[4:])]
    for pair in pairs:
        given = {"inputs": (a, b, state), "retain_graph": True, "materialize_grads": True}
        assert_close(*((one, torch.autograd.grad(one.sin().sum(), **given)) for one in pair))
    with torch.no_grad(), mock.patch("retrograde.frameworks.passes.Keeper", side_effect=AssertionError):
        assert_close(nearest(None, a[:64], b, 2000)[0], true_y[:64])


def test_a_counter_is_recorded(kernels, device):
    outputs = {"y": lambda a: a.x.shape, "source": lambda a: a.x.shape, "count": lambda a: 1}
    compact = rg.torch.function(kernels.compact, outputs=outputs, launch=lambda a: (1, len(a.x)))
    x, seed = normal(64).to(device).requires_grad_(), normal(64, seed=1).to(device)
    y, source, count = compact(x)
    wanted = torch.zeros_like(x).index_add(0, source[:count], seed[:count]) * 2 * x
    assert count == (x > 0).sum()
    assert_near(torch.autograd.grad(y, x, seed)[0], wanted)


def test_what_has_no_gradient_still_runs_forwards(kernels):
    step = rg.torch.function(kernels.next_float, outputs={"y": lambda a: 1}, launch=lambda a: (1, 1))
    y = step(torch.ones(1, requires_grad=True))
    assert y.item() == 1 + 2**-23
    with pytest.raises(rg.SourceError, match="bits"):
        y.backward()


@pytest.mark.parametrize("is_traced", [False, True])
def test_tuning_runs_on_the_call_and_changes_nothing(module, is_traced, request):
    wave = rg.torch.function(module.wave, tune=True, **WAVE)
    x, w, timed = normal(64).requires_grad_(), normal(2, seed=1), []

    def seconds(tuner, replay, hopeless=None):
        timed.append(tuner.batch(replay, 1))
        return 1 / len(timed)

    with (
        mock.patch.object(get_device(CPU), "model", request.node.name),
        mock.patch.object(tuning._Tuner, "seconds", seconds),
    ):
        function = torch.compile(wave, backend="aot_eager") if is_traced else wave
        function(x, w, 2.0, 64).sum().backward()
    assert len(timed) > 1
    assert_near(x.grad, 2 * normal(64).cos() * w.repeat(32))


def test_a_batch_is_one_launch(module, runs, device):
    wave = rg.torch.function(module.wave, **WAVE)
    x, w, scale = (normal(*shape, seed=len(shape)).to(device) for shape in ((5, 8, 3), (2,), (3,)))

    def per_item(function):
        gradient = torch.func.grad(lambda *args: function(*args).cos().sum(), (0, 1, 2))
        return torch.func.vmap(torch.func.vmap(gradient, (1, None, 0)), (0, None, None))(x, w, scale)

    ours = per_item(lambda x, w, scale: wave(x, w, scale, 8))
    assert len(runs) == 2
    assert_close(ours, per_item(lambda x, w, scale: scale * x.sin() * w.repeat(4)))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (1, 0)])
def test_a_batch_of_an_array_operator_is_one_call(module, axes, device):
    softplus, calls = rg.elementwise(module.softplus), []
    x = normal(*{0: (5, 3, 4), None: (3, 4), 1: (3, 5, 4)}[axes[0]]).to(device)
    beta = (normal(*((4,) if axes[1] is None else (5, 4)), seed=1).abs() + 0.5).to(device)

    def per_item(function):
        return torch.func.vmap(torch.func.grad_and_value(lambda *args: function(*args).prod(), (0, 1)), axes)(x, beta)

    really = softplus._pullback
    with mock.patch.object(softplus, "_pullback", lambda *args: calls.append(args) or really(*args)):
        assert_close(per_item(softplus), per_item(lambda x, beta: (beta * x).exp().log1p() / beta))
    assert len(calls) == 1


def test_a_constant_that_is_set_from_a_tensor_gets_its_gradient(source, device):
    module = rg.load(source)
    amplify = rg.torch.function(module.amplify, outputs={"y": lambda a: 3}, launch=lambda a: (1, 3))
    x, gain = torch.arange(3.0, device=device), torch.tensor(2.0, device=device, requires_grad=True)
    module["gain"] = gain
    amplify(x).sum().backward()
    assert gain.grad == 5
    with torch.no_grad():
        gain += 1
    with pytest.warns(UserWarning, match="has changed since"):
        assert amplify(x).sum() == 10


def test_a_backward_of_the_users_own(kernels, device):
    def with_backward(backward):
        options = {"outputs": {"y": lambda a: 1}, "launch": lambda a: (1, 1), "backward": backward}
        return rg.torch.function(kernels.next_float, **options)

    x = torch.full((1,), 3.0, device=device, requires_grad=True)
    step = with_backward(lambda a, seeds: {"x": seeds["y"] * a.y * a.x})
    for function in step, torch.compile(step, backend="aot_eager", fullgraph=True):
        assert_near(torch.autograd.grad(2 * function(x), x)[0], 2 * x * x)
    with pytest.raises(rg.ArgumentError, match="gave no gradient for 'x'"):
        with_backward(lambda a, seeds: {})(x).backward()


def test_anomaly_mode_finds_the_line(module):
    wave, x = rg.torch.function(module.wave, **WAVE), torch.zeros(2, requires_grad=True)
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        y = wave(x, torch.full((2,), 1e30), 1e30, 2)
        with pytest.raises(rg.SourceError, match=r"kernels\.cu:9"):
            y.sum().backward()


def test_deterministic_algorithms_and_explain(module):
    wave = rg.torch.function(module.wave, **WAVE)
    call = normal(4096), normal(2, seed=1).requires_grad_(), 2.0, 4096
    usual = wave.explain(*call)
    torch.use_deterministic_algorithms(True)
    try:
        exact, (gradient,) = wave.explain(*call), torch.autograd.grad(wave(*call).sum(), call[1])
    finally:
        torch.use_deterministic_algorithms(False)
    assert "bins" in exact and "bins" not in usual
    assert_near(gradient, 2 * call[0].double().sin().view(-1, 2).sum(0))


def test_meta_tensors(module):
    x = torch.empty(3, 4, device="meta", requires_grad=True)
    y = rg.torch.function(module.wave, cast_inputs=torch.float32, **WAVE)(x, None, 2.0, 12)
    assert y.is_meta and y.shape == torch.autograd.grad(y.sum(), x)[0].shape == (3, 4)
