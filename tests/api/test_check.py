"""`rg.check` passes right gradients, skips kinks, and names the element that is wrong."""

import sys
from pathlib import Path

import pytest
import torch
from harness import uniform

import retrograde as rg

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks" / "workloads"))
import cases

APPLY = """
__global__ void k(float* y, const float* x, float s, int n) {
  int i = blockIdx.x * 64 + threadIdx.x;
  if (i < n) y[i] = f(x[i], s);
}"""


def check(function, x, s=1.5):
    y = torch.full_like(x, 7)
    rg.check(rg.gradient(rg.compile(f"{function}\n{APPLY}").k), -(-x.numel() // 64), 64, y, x, s, x.numel())
    assert (y == 7).all()


@pytest.mark.parametrize("name", ["black_scholes", "heat", "bilinear"])
def test_workloads_pass(name, device):
    case = cases.load(name, "small", device)
    outputs = [torch.zeros(shape, device=device) for shape in case.outputs.values()]
    gradient = rg.gradient(rg.compile(case.source)[name], [*case.outputs, *case.wrt])
    rg.check(gradient, case.grid, case.block, *outputs, *case.inputs.values())
    assert not any(output.any() for output in outputs)


def test_a_kink_is_skipped(device):
    relu = "__device__ float f(float x, float s) { return x > 0 ? s * x : 0; }"
    with pytest.warns(UserWarning, match="skipped 1 of 4"):
        check(relu, torch.tensor([-1.0, 0, 2], device=device))


def test_a_smooth_function_written_with_a_kink_is_caught_among_many_elements(device):
    x = torch.linspace(0.5, 3, 5000, device=device).view(50, 100)
    x[17, 42] = 0
    sigmoid = "__device__ float f(float x, float s) { float e = 1 / (1 + expf(-fabsf(x))); return x >= 0 ? e : 1 - e; }"
    with pytest.raises(rg.Error, match=r"x\[17, 42\] = 0"):
        check(sigmoid, x)


@pytest.mark.parametrize(("d_x", "d_s", "culprit"), [("1.001f * s", "x", r"x\["), ("s", "1.01f * x", "at s ")])
def test_a_custom_derivative_that_is_slightly_wrong_is_caught(d_x, d_s, culprit, device):
    source = f"""
        __device__ float f(float x, float s) {{ return s * x; }}
        namespace clad::custom_derivatives {{
        __device__ void f_pullback(float x, float s, float d, float* d_x, float* d_s) {{
          *d_x += d * {d_x};
          *d_s += d * {d_s};
        }}
        }}"""
    with pytest.raises(rg.Error, match=culprit):
        check(source, torch.linspace(1, 2, 9, device=device))


@pytest.fixture(scope="module")
def module():
    return rg.compile("""
    __device__ float square(float x) { return x * x; }
    namespace clad::custom_derivatives {
    __device__ void square_pullback(float x, float d_y, float* d_x) { *d_x += NAN; }
    }
    __global__ void bad_rule(float* y, const float* x) { y[0] = square(x[0]); }
    __global__ void cube(float* y, const float* x) { int i = threadIdx.x; y[i] = x[i] * x[i] * x[i] + fabsf(x[i] - 1); }
    __global__ void shifted(float* m, const float* x, int n) {
      float shift = m[0], sum = 0;
      for (int i = 0; i < n; ++i) sum += expf(x[i] - shift);
      m[0] = shift + logf(sum);
    }
    __global__ void fixed_point(float* y, const float* x, float scale) {
      y[threadIdx.x] = x[threadIdx.x] + float(int(x[threadIdx.x] * scale)) / scale;
    }
    __global__ void racy(float* y, const float* x) {
      __shared__ float tile[32];
      float sum = 0;
      for (int k = 0; k < 2; ++k) {
        tile[threadIdx.x] = x[k * 32 + threadIdx.x];
        __syncthreads();
        sum += tile[(threadIdx.x + 1) % 32] * tile[(threadIdx.x + 31) % 32];
      }
      y[threadIdx.x] = sum;
    }""")


def test_a_nan_never_passes(module, device):
    y, x = torch.zeros(1, device=device), torch.ones(1, device=device)
    with pytest.raises(rg.SourceError, match="custom derivative of 'square' makes nan"):
        rg.check(rg.gradient(module.bad_rule), 1, 1, y, x)
    with pytest.raises(rg.Error, match=r"is nan at x\[0\]"):
        rg.check(rg.gradient(module.cube), 1, 1, y, x * torch.nan)


@pytest.mark.filterwarnings("error")
def test_a_true_zero_passes(module, device):
    grad = rg.gradient(module.shifted)
    for seed in range(8):  # the shift cancels, but for rounding
        rg.check(grad, 1, 1, uniform(0, 1, 1, seed=seed).to(device), uniform(0, 1, 70, seed=seed).to(device), 70)
    check("__device__ float f(float x, float s) { return x * x * (x < 0 ? 1 : x); }", torch.zeros(3, device=device))


def test_what_is_skipped_is_counted_and_must_not_be_all(module, device):
    grad, y = rg.gradient(module.cube), torch.zeros(3, device=device)
    with pytest.warns(UserWarning, match=r"skipped 2 of 3 elements \(2 at a kink\)"):
        rg.check(grad, 1, 3, y, torch.tensor([1.0, 2, 1], device=device))
    with pytest.raises(rg.Error, match="compared nothing, as it skipped 3 of 3"):
        rg.check(grad, 1, 3, y, y + 1)


def test_a_slope_that_the_kernel_in_double_lacks_too_is_missed(module, device):
    grad, y, x = rg.gradient(module.fixed_point, "y, x"), torch.zeros(8, device=device), uniform(1, 2, 8).to(device)
    rg.check(grad, 1, 8, y, x, 4.0)  # a staircase that is meant
    with pytest.raises(rg.Error, match="Only long steps"):
        rg.check(grad, 1, 8, y, x, 2.0**16)


def test_a_race_is_named_before_the_gradient_is_blamed(module, device):
    """On a GPU this race does no harm, as its one warp runs in step. So the check is made to fail."""
    y, x = torch.zeros(32, device=device), uniform(0, 1, 64).to(device)
    with pytest.raises(rg.SourceError, match="data race"):
        rg.check(rg.gradient(module.racy), 1, 32, y, x, against=None if device == "cpu" else lambda _: {"x": -x})


def test_an_array_may_be_updated_in_place(module, device):
    x = uniform(2, 3, 4).to(device)
    rg.check(rg.gradient(module.cube), 1, 4, x, x)
    assert torch.equal(x.cpu(), uniform(2, 3, 4))


def test_against_the_users_backward(module, device):
    x = torch.arange(2.0, 8, device=device).view(2, 3)
    slope, launch = 3 * x.double() ** 2 + 1, (rg.gradient(module.cube), 1, 6, torch.zeros_like(x), x)
    rg.check(*launch, against=lambda seeds: {"x": (seeds["y"] * slope).T.contiguous().T})
    slope[0, 1] *= 1.01
    slope[1, 2] *= 2
    with pytest.raises(rg.Error, match=r"most at x\[1, 2\] = 7:.*nearer to retrograde's.*2 of 6 in x"):
        rg.check(*launch, against=lambda seeds: {"x": seeds["y"] * slope})
    for gradients, said in [
        ({"x": x * torch.nan}, "against gives nan"),
        ({}, "compared nothing"),
        ({"X": x}, "not a named input"),
        ({"x": x[0]}, "needs 6 numbers"),
        (x, "a dict"),
    ]:
        with pytest.raises(rg.Error, match=said):
            rg.check(*launch, against=lambda _, gradients=gradients: gradients)
