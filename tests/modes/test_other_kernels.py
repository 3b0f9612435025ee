"""The kernels of the benchmark for generality, at small sizes, and what only a GPU can show."""

import other_kernels
import pytest
import torch

import retrograde as rg


@pytest.mark.parametrize("name", other_kernels.OTHER_KINDS)
def test_other_kinds(name, device):
    _, _, error = other_kernels.prepare(name, device, full=False)
    assert error() < 1e-5


def test_a_million_steps_on_many_threads_need_little_scratch(device):
    gradient = rg.gradient(rg.load(other_kernels.KERNELS / "long_loop.cu").long_loop)
    x = torch.linspace(0.25, 1, 32, device=device)
    report = gradient.explain(1, 32, torch.empty_like(x), x, 10**6, 32)
    scratch = int(report.split("scratch in all: ")[1].split()[0].replace(",", ""))
    assert 0 < scratch / 32 * 10**5 < 2e9
    found = gradient.pullback(1, 32, torch.empty_like(x), x, 10**6, 32, seeds={"y": torch.ones_like(x)})["x"]
    torch.testing.assert_close(found, 1 / (1 + x) ** 2, rtol=5e-2, atol=0)  # a million steps of float32 rounding


def test_a_pair_of_a_body_with_itself_does_not_swallow_the_others(device):
    kernel = rg.compile("""
        __global__ void pull(float* y, const float* p, int n) {
          float sum = 0;
          for (int j = 0; j < n; ++j) {
            float d = p[j] - p[threadIdx.x], r = rsqrtf(d * d + 1e-9f);
            sum += d * r * r * r;
          }
          y[threadIdx.x] = sum;
        }""").pull
    p, seed = torch.tensor([0.0, 1.0], device=device), torch.tensor([1.0, 0.0], device=device)
    found = rg.gradient(kernel).pullback(1, 2, torch.empty_like(p), p, 2, seeds={"y": seed})["p"]
    assert found.tolist() == pytest.approx([2, -2], rel=1e-5)


@pytest.mark.parametrize("name", ["wave", "depthwise"])
def test_a_warm_call_can_be_captured_in_a_graph(name, gpu):
    _, pullback, _ = other_kernels.prepare(name, gpu, full=False)
    (seed,), expected = pullback.keywords["seeds"].values(), pullback()
    adjoints, graph = [torch.zeros_like(value) for value in (seed, *expected.values())], torch.cuda.CUDAGraph()
    gradient = pullback.func.__self__
    gradient.execute_kernel(*pullback.args, *adjoints)
    with torch.cuda.graph(graph):
        gradient.execute_kernel(*pullback.args, *adjoints)
    adjoints[0].copy_(seed)
    graph.replay()
    for found, truth in zip(adjoints[1:], expected.values(), strict=True):
        assert (found - truth).norm() < 1e-5 * truth.norm()
