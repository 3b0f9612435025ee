"""A call that is repeated skips its checks and its plan's arithmetic, and must still see what has changed."""

import pytest
import torch

import retrograde as rg
from retrograde.dispatch.arguments import Arguments
from retrograde.runtime.memo import Memo

SOURCE = "__global__ void k(float* y, const float* x, float a) { y[threadIdx.x] = x[threadIdx.x] / a; }"


@pytest.fixture(scope="module")
def grad():
    return rg.gradient(rg.compile(SOURCE).k, "y, x")


def test_each_repeat_takes_its_own_floats(grad, device):
    y, x, d_y, d_x = (torch.ones(4, device=device) for _ in range(4))
    for a in [2.0] * 4 + [4.0] + [2.0] * 2 + [0.0] * 3 + [-0.0] * 3:
        grad.execute_kernel(1, 4, y, x, a, d_y.fill_(1), d_x.zero_())
        assert torch.equal(d_x, x / torch.tensor(a)) and not d_y.any()


def test_a_float_is_no_part_of_any_key(device, monkeypatch):
    kernel = rg.compile(SOURCE).k
    grad = rg.gradient(kernel, "y, x, a")
    function = rg.torch.function(kernel, outputs={"y": lambda a: a.x.shape}, launch=lambda a: (1, 4))
    y, x, d_y, d_x, d_a = (torch.ones(size, device=device) for size in (4, 4, 4, 4, 1))
    leaf = x.clone().requires_grad_()

    def every_call(a):
        kernel.launch(1, 4, y, x, a)
        grad.execute_kernel(1, 4, y, x, a, d_y.fill_(1), d_x.zero_(), d_a)
        found = [y, d_x, grad.pullback(1, 4, y, x, a, seeds={"y": x})["x"]]
        for given in a, torch.tensor(a):
            found += [result := function(leaf, given), *torch.autograd.grad(result, leaf, x)]
        assert all(torch.equal(each, x / a) for each in found)

    every_call(1.0), every_call(1.0)
    monkeypatch.setattr(Memo, "keep", lambda _, key, value: pytest.fail(f"{key} is new"))
    for a in 2.0, 0.25, -8.0:
        every_call(a)


def test_each_repeat_of_a_pullback_gives_fresh_gradients_without_its_checks(device, monkeypatch):
    kernel = rg.compile("""
        __global__ void k(float* y, float* z, const float* x, const float* bias, float a) {
          y[threadIdx.x] = a * x[threadIdx.x] + (bias ? bias[0] : 0);
          z[threadIdx.x] = x[threadIdx.x];
        }""").k
    grad, (y, z, x, seed) = rg.gradient(kernel), (torch.ones(2, 2, device=device) for _ in range(4))

    def pullbacks(a):
        return [grad.pullback(1, 4, y, z, x, None, a, seeds={name: seed}) for name in "yz"]

    kept = {a: pullbacks(a) for a in (2.0, 3.0)}
    monkeypatch.delattr(Arguments, "add_array")
    kept |= {a: pullbacks(a) for a in (4.0, 5.0)}
    for a, (of_y, of_z) in kept.items():
        assert list(of_y) == ["x", "bias", "a"] and of_y["bias"] is None
        assert torch.equal(of_y["x"], a * x) and torch.equal(of_z["x"], x)
        assert (of_y["a"].tolist(), of_z["a"].tolist()) == (4, 0)


def test_a_repeated_launch_sees_other_integers_and_refuses_a_float_grid(device):
    kernel = rg.compile("__global__ void k(int* y, int n, bool twice) { y[blockIdx.x] = twice ? 2 * n : n; }").k
    y = torch.zeros(2, dtype=torch.int32, device=device)
    for grid, n, twice in [(1, 3, False)] * 3 + [(1, 4, False)] * 3 + [(1, 4, True)] * 3 + [(2, 4, True)] * 3:
        kernel.launch(grid, 1, y.zero_(), n, twice)
        assert y.tolist() == [n * (1 + twice), n * (1 + twice) * (grid - 1)]
    with pytest.raises(rg.ArgumentError, match="grid"):
        kernel.launch(2.0, 1, y, 4, True)


@pytest.mark.parametrize("private", [True, False], ids=["PyTorch's test", "our own"])
def test_another_view_of_the_same_memory_is_checked_afresh(private, monkeypatch, device):
    if not private:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    grad = rg.gradient(rg.compile(SOURCE.replace("/ a", "* x[threadIdx.x] * a")).k, "y, x")
    y, x, d_y, d_x = (torch.ones(2, 2, device=device) for _ in range(4))
    for seen in [x] * 4 + [x._neg_view()] * 4 + [x]:
        grad.execute_kernel(1, 4, y, seen, 2.0, d_y.fill_(1), d_x.zero_())
        assert torch.equal(d_x, 4 * seen)
    for bad in (d_x.view(torch.int32), d_x[:1], d_x.T):
        with pytest.raises(rg.ArgumentError):
            grad.execute_kernel(1, 4, y, x, 2.0, d_y, bad)
    with pytest.raises(rg.ArgumentError):
        grad.execute_kernel(([1],), 4, y, x, 2.0, d_y, d_x)
    d_x.resize_(2)
    with pytest.raises(rg.ArgumentError):
        grad.execute_kernel(1, 4, y, x, 2.0, d_y, d_x)


def test_a_repeat_that_needs_scratch_takes_it_afresh(device):
    kernel = rg.compile("""
        __global__ void k(float* y, const float* x, int n) {
          float v = x[threadIdx.x];
          for (int i = 0; i < n; ++i) v = sinf(v);
          y[threadIdx.x] = v;
        }""").k
    grad, held = rg.gradient(kernel), []
    y, x, d_y, d_x = (torch.ones(32, device=device) for _ in range(4))
    v = leaf = x.double().requires_grad_()
    for _ in range(200):
        v = v.sin()
    (truth,) = torch.autograd.grad(v.sum(), leaf)
    for call in range(12):
        grad.execute_kernel(1, 32, y, x, 200, d_y.fill_(1), d_x.zero_())
        torch.testing.assert_close(d_x, truth.float(), rtol=1e-4, atol=0)
        if call % 5 == 4:  # takes what the pool would have given next
            held += [torch.full((size,), 7.0, device=device) for size in (128, 800, 1024) * 8]
    assert all((each == 7).all() for each in held)


def test_each_repeat_goes_to_the_current_stream(grad, gpu):
    y, x, d_y, d_x = (torch.ones(4, device=gpu) for _ in range(4))
    for _ in range(4):
        grad.execute_kernel(1, 4, y, x, 2.0, d_y, d_x)
    d_y.fill_(1), d_x.zero_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grad.execute_kernel(1, 4, y, x, 2.0, d_y, d_x)
    assert not d_x.any()
    graph.replay()
    assert torch.equal(d_x, x / 2)


def test_each_repeat_of_a_pullback_goes_to_the_current_or_the_given_stream(grad, gpu):
    y, x, seed, side = *(torch.ones(4, device=gpu) for _ in range(3)), torch.cuda.Stream()
    for _ in range(4):
        grad.pullback(1, 4, y, x, 2.0, seeds={"y": seed})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = grad.pullback(1, 4, y, x, 2.0, seeds={"y": seed})
    seed.fill_(4)
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        seed.fill_(6)
    aside = grad.pullback(1, 4, y, x, 2.0, seeds={"y": seed}, stream=side)
    side.synchronize()
    assert torch.equal(captured["x"], 2 * x) and torch.equal(aside["x"], 3 * x)


def test_a_repeated_vjp_skips_its_checks_and_keeps_its_own_floats(grad, device, monkeypatch):
    y, x, seed = (torch.ones(4, device=device) for _ in range(3))
    for _ in range(3):
        grad.vjp(1, 4, y, x, 2.0)({"y": seed})
    with monkeypatch.context() as patched:
        patched.setattr(Arguments, "__init__", lambda *_: pytest.fail("it was checked"))
        first, second = grad.vjp(1, 4, y, x, 4.0), grad.vjp(1, 4, y, x, 8.0)
        version = y._version
        assert torch.equal(first({"y": seed})["x"], x / 4) and torch.equal(y, x / 8) and y._version == version
    assert torch.equal(second({"y": 2 * seed})["x"], x / 4)
