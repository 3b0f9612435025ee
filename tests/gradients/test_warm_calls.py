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
