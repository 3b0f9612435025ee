"""Forward mode, and reverse over forward, against float64 PyTorch."""

import sys
from pathlib import Path

import pytest
import torch

import retrograde as rg

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks" / "workloads"))
import cases


@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_workload(name, device):
    case = cases.load(name, "small", device)
    primals = [torch.as_tensor(case.inputs[key], device=device).double() for key in case.wrt]
    directions = [torch.randn(x.shape, generator=torch.Generator().manual_seed(3)).to(device) for x in primals]
    expected = torch.autograd.functional.jvp(
        lambda *leaves: case.function(*(case.inputs | dict(zip(case.wrt, leaves, strict=True))).values()),
        tuple(primals),
        tuple(direction.double() for direction in directions),
    )

    outputs, tangents = ([torch.zeros(shape, device=device) for shape in case.outputs.values()] for _ in range(2))
    derivative = rg.differentiate(rg.compile(case.source)[name], [*case.outputs, *case.wrt])
    derivative.execute_kernel(case.grid, case.block, *outputs, *case.inputs.values(), *tangents, *directions)
    for found, truth in zip([*outputs, *tangents], [*expected[0], *expected[1]], strict=True):
        assert (found - truth).norm() < 1e-5 * truth.norm()


def test_tangents_pass_through_scratch_and_dynamic_shared_memory(device):
    kernel = rg.compile("""
        __global__ void k(double* y, double* scratch, const double* x) {
          extern __shared__ double tile[];
          int t = threadIdx.x;
          scratch[t] = x[t] * x[t];
          __syncthreads();
          tile[t] = scratch[3 - t] * scratch[t];
          __syncthreads();
          y[t] = tile[3 - t];
        }""").k
    x = torch.tensor([1.0, 2, 3, 4], dtype=torch.float64, device=device)
    y, scratch, d_y = (torch.zeros_like(x) for _ in range(3))
    rg.differentiate(kernel, "y, x").execute_kernel(1, 4, 32, None, y, scratch, x, d_y, torch.ones_like(x))
    assert y.tolist() == [16, 36, 36, 16]
    assert d_y.tolist() == [40, 60, 60, 40]


def test_a_function_gives_the_tangent_of_its_result():
    module = rg.compile("__device__ double f(double x, int n, double y) { return n * x * x * y; }")
    assert rg.differentiate(module.f).execute(3.0, 2, 5.0, 1.0, 0.5) == 2 * (2 * 3 * 5 + 9 * 0.5)


def test_a_custom_pullback_of_scalars_serves_forward_mode():
    module = rg.compile("""
        __device__ float rounded(float x, float y) { return rintf(x * y); }
        namespace clad::custom_derivatives {
        __device__ void rounded_pullback(float x, float y, float d, float* d_x, float* d_y) {
          *d_x += d * y;
          *d_y += d * x;
        }
        }
        __device__ float f(float x, float y) { return 2 * rounded(x, y); }""")
    assert rg.differentiate(module.f).execute(3.0, 5.0, 1.0, 10.0) == 2 * (5 + 30)


def test_bad_calls_write_nothing():
    kernel = rg.compile("__global__ void k(float* y, const float* x) { y[threadIdx.x] = 2 * x[threadIdx.x]; }").k
    derivative, y, x = rg.differentiate(kernel), torch.zeros(4), torch.ones(4)
    with pytest.raises(rg.ArgumentError, match="2 tangents"):
        derivative.execute_kernel(1, 4, y, x, torch.zeros(4))
    with pytest.raises(rg.ArgumentError, match="tangent of 'x'"):
        derivative.execute_kernel(1, 4, y, x, torch.zeros(4), torch.zeros(3))
    with pytest.raises(rg.ArgumentError, match="overlaps"):
        derivative.execute_kernel(1, 4, y, x, y, torch.zeros(4))
    with pytest.raises(rg.ArgumentError, match="output"):
        rg.differentiate(kernel, "x")
    assert not y.any()


def test_a_bit_trick_is_refused():
    module = rg.compile("__device__ float f(float x) { return __int_as_float(__float_as_int(x) >> 1); }")
    with pytest.raises(rg.SourceError, match="bits"):
        rg.differentiate(module.f)
