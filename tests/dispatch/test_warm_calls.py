"""A call that is repeated skips its checks and then its packing, and must still see what has changed."""

import pytest
import torch

import retrograde as rg

SOURCE = "__global__ void k(float* y, const float* x, float a) { y[threadIdx.x] = x[threadIdx.x] / a; }"


@pytest.fixture(scope="module")
def grad():
    return rg.gradient(rg.compile(SOURCE).k, "y, x")


def test_each_repeat_takes_its_own_floats(grad, device):
    y, x, d_y, d_x = (torch.ones(4, device=device) for _ in range(4))
    for a in [2.0] * 4 + [4.0] + [2.0] * 2 + [0.0] * 3 + [-0.0] * 3:
        grad.execute_kernel(1, 4, y, x, a, d_y.fill_(1), d_x.zero_())
        assert torch.equal(d_x, x / torch.tensor(a)) and not d_y.any()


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
