"""`rg.check` passes right gradients, skips kinks, and names the element that is wrong."""

import sys
from pathlib import Path

import pytest
import torch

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
    check(
        "__device__ float f(float x, float s) { return x > 0 ? s * x : 0; }", torch.tensor([-1.0, 0, 2], device=device)
    )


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
