"""The kernels of the benchmark for generality, at small sizes, and what only a GPU can show."""

import other_kernels
import pytest
import torch
import torch_compiled
from workloads import cases

import retrograde as rg


@pytest.mark.parametrize("name", other_kernels.OTHER_KINDS)
def test_other_kinds(name, device):
    _, _, error = other_kernels.prepare(name, device, full=False)
    assert error() < 1e-5


@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_a_rewritten_workload_has_the_same_gradient(name, device):
    case = cases.load(name, "small", device)
    outputs, seeds = [torch.zeros(shape, device=device) for shape in case.outputs.values()], case.cotangents()
    found = other_kernels.rewritten(name, (case.grid, case.block, *outputs, *case.inputs.values()), seeds)()
    for gradient, truth in zip(found.values(), case.oracle(seeds)[1].values(), strict=True):
        assert (gradient - truth).norm() < 1e-5 * truth.norm()


@pytest.mark.parametrize("name", ["recurrence", "splat"])
def test_what_torch_compile_is_timed_on_equals_the_oracle(name):
    case = cases.load(name, "small")
    restated = torch_compiled.compiled(case, compile=lambda function: function)
    torch.testing.assert_close(restated(*case.inputs.values()), case.function(*case.inputs.values()))


def test_a_million_steps_on_many_threads_need_little_scratch(device):
    source = (other_kernels.KERNELS / "long_loop.cu").read_text().replace("float", "double").replace("1e-6f", "1e-6")
    gradient, x = rg.gradient(rg.compile(source).long_loop), torch.linspace(0.25, 1, 32, device=device).double()
    report = gradient.explain(1, 32, torch.empty_like(x), x, 10**6, 32)
    scratch = int(report.split("scratch in all: ")[1].split()[0].replace(",", ""))
    assert 0 < scratch / 32 * 10**5 < 2e9
    found = gradient.pullback(1, 32, torch.empty_like(x), x, 10**6, 32, seeds={"y": torch.ones_like(x)})["x"]
    torch.testing.assert_close(found, 1 / (1 + x) ** 2, rtol=1e-5, atol=0)  # the limit of ever smaller steps


@pytest.mark.parametrize(
    ("fill", "other", "finish"),
    [("", "p[j]", ""), ("", "p[j]", "p[2 + i] = sum;"), ("tile[i] = p[i]; __syncthreads();", "tile[j]", "")],
    ids=["plain", "in place", "tiled"],
)
def test_a_pair_of_a_body_with_itself_does_not_swallow_the_others(fill, other, finish, device):
    kernel = rg.compile(f"""
        __global__ void pull(float* y, float* p, int n) {{
          __shared__ float tile[2];
          int i = threadIdx.x;
          float sum = 0;
          {fill}
          for (int j = 0; j < n; ++j) {{
            float d = {other} - p[i], r = rsqrtf(d * d + 1e-9f);
            sum += d * r * r * r;
          }}
          y[i] = sum;
          {finish}
        }}""").pull
    p, seed = torch.tensor([0.0, 1, 0, 0], device=device), torch.tensor([1.0, 0], device=device)
    found = rg.gradient(kernel).pullback(1, 2, torch.empty_like(seed), p, 2, seeds={"y": seed})["p"]
    assert found.tolist() == pytest.approx([2, -2, 0, 0], rel=1e-5)


def test_a_repeated_call_sees_new_numbers_and_is_still_checked(device):
    source = "__global__ void k(float* y, const float* x, float s, int n) { y[threadIdx.x] = s * n * x[threadIdx.x]; }"
    gradient = rg.gradient(rg.compile(source).k, "y, x")
    y, x, d_y, d_x = (torch.zeros(4, device=device) for _ in range(4))
    in_tensor = torch.zeros((), device=device)
    for s, n in [(2.0, 1), (3.0, 1), (3.0, 2), (in_tensor, 1), (in_tensor, 1)]:
        in_tensor += 1
        gradient.execute_kernel(1, 4, y, x, s, n, d_y.fill_(1), d_x.zero_())
        assert d_x.tolist() == [float(s) * n] * 4
    for bad in (d_x.view(torch.int32), d_x[:2], d_x.view(2, 2).T):
        with pytest.raises(rg.ArgumentError):
            gradient.execute_kernel(1, 4, y, x, 2.0, 1, d_y, bad)
    with pytest.raises(rg.ArgumentError):
        gradient.execute_kernel(1, 4, y, x, 2.0, 1.0, d_y, d_x)


def test_a_misaligned_access_is_refused():
    source = "__global__ void k(float* y, const char* x) { y[0] = *(const float*)(x + 2); }"
    with pytest.raises(rg.SourceError, match="not aligned"):
        rg.gradient(rg.compile(source).k)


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
