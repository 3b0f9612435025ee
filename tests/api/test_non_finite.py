"""`check=True` names the operation that spoils a gradient, and stays silent about those that do no harm."""

import math

import pytest
import torch

import retrograde as rg

SOURCE = """
__global__ void length(float* y, const float* x) {
  int i = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  float a = x[2 * i], b = x[2 * i + 1];
  float squared = a * a + b * b;
  y[i] = sqrtf(squared);
}
__global__ void root_of_relu(float* y, const float* x) { y[threadIdx.x] = sqrtf(fmaxf(x[threadIdx.x], 0.f)); }
__global__ void softmax(float* y, const float* x, float shift) {
  __shared__ float e[4];
  e[threadIdx.x] = expf(x[threadIdx.x] - shift);
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < blockDim.x; ++k) sum += e[k];
  y[threadIdx.x] = e[threadIdx.x] / sum;
}
__device__ float norm(float x) { return fabsf(x); }
namespace clad::custom_derivatives {
__device__ void norm_pullback(float x, float d, float* d_x) { *d_x += d * (x / fabsf(x)); }
}
__global__ void custom(float* y, const float* x) { y[threadIdx.x] = norm(x[threadIdx.x]); }
__global__ void narrow(__half* y, const __half* x) { y[threadIdx.x] = __float2half(__half2float(x[0]) * 2.f); }
"""


@pytest.fixture(scope="module")
def module():
    return rg.compile(f"#include <cuda_fp16.h>{SOURCE}")


def pullback(kernel, x, *rest, seed=1.0):
    y, seeds = torch.zeros_like(x), {"y": torch.full_like(x, seed)}
    return rg.gradient(kernel, "y, x").pullback(1, len(x), y, x, *rest, seeds=seeds, check=True)["x"]


def test_the_line_the_operands_the_thread_and_the_cure_are_named(module, device):
    grad, x, y = rg.gradient(module.length), torch.ones(48, device=device), torch.zeros(24, device=device)
    for check in False, False, True:  # a repeated call takes a shorter way
        found = grad.pullback((3, 2), 4, y, x, seeds={"y": y}, check=check)
    assert not found["x"].any()
    x[36:38] = 0
    with pytest.raises(rg.SourceError) as raised:
        grad.pullback((3, 2), 4, y, x, seeds={"y": y.fill_(3)}, check=True)
    head, line, caret, operation, effect, cure, _ = str(raised.value).splitlines()
    assert head.endswith(":6:10: the gradient of length makes inf here, in thread 2 of block (1, 1)")
    assert line[caret.index("^") :] == "sqrtf(squared);"
    assert operation == "sqrtf(0) = 0, where squared = 0. Its slope turns the adjoint 3 into inf for squared."
    assert effect == "The gradient of x[36] is nan, and 1 more is not finite."
    assert "hypotf" in cure


def test_execute_kernel_adds_once_or_leaves_the_adjoints_alone(module, device):
    grad, x = rg.gradient(module.length), torch.tensor([3.0, 4, 0, 0], device=device)
    y, d_y, d_x = (torch.ones(n, device=device) for n in (2, 2, 4))
    with pytest.raises(rg.SourceError, match="thread 1 of block 0"):
        grad.execute_kernel(1, 2, y, x, d_y, d_x, check=True)
    assert (d_y == 1).all() and (d_x == 1).all()
    x[2] = math.nan  # not the gradient's doing
    grad.execute_kernel(1, 2, y, x, d_y, d_x, check=True)
    assert d_x.tolist() == pytest.approx([1.6, 1.8, math.nan, math.nan], nan_ok=True) and not d_y.any()


def test_an_infinity_that_is_discarded_later_is_not_blamed(module, device):
    assert pullback(module.root_of_relu, torch.tensor([-1.0, 4, -2], device=device)).tolist() == [0, 0.25, 0]
    with pytest.raises(rg.SourceError, match="thread 2 of block 0"):
        pullback(module.root_of_relu, torch.tensor([-1.0, 4, 0], device=device))


def test_a_bad_seed_is_passed_on_and_hides_no_fault(module, device):
    assert pullback(module.root_of_relu, torch.ones(3, device=device), seed=math.inf).isinf().all()
    x, seed = torch.tensor([1.0, 1, 0], device=device), torch.tensor([math.nan, 1, 1], device=device)
    with pytest.raises(rg.SourceError, match="thread 2 of block 0"):
        rg.gradient(module.root_of_relu).pullback(1, 3, torch.zeros_like(x), x, seeds={"y": seed}, check=True)


@pytest.mark.parametrize(
    ("x", "shift", "said"),
    [
        ([1.0, 2, 100, 3], 0.0, r"(?s):11:.* itself makes inf here, in thread 2 .*expf\(100\) = inf.*maximum first"),
        ([-math.inf] * 4, -math.inf, r"(?s):11:.* itself makes nan here.*\(-inf\) - \(-inf\) = nan.*large finite"),
    ],
)
def test_a_fault_of_the_forward_is_traced_to_its_start(module, x, shift, said, device):
    with pytest.raises(rg.SourceError, match=said):
        pullback(module.softmax, torch.tensor(x, device=device), shift)


def test_a_mask_of_infinities_is_no_fault(module, device):
    assert pullback(module.softmax, torch.tensor([0, 0, -math.inf, -math.inf], device=device), 0.0).tolist() == [0] * 4


def test_a_custom_derivative_is_blamed_at_its_own_line(module, device):
    with pytest.raises(rg.SourceError, match=r"(?s):19:.*custom derivative of 'norm' makes nan.*0 / 0"):
        pullback(module.custom, torch.tensor([1.0, 0], device=device))


def test_a_sum_that_overflows_is_reported(module, device):
    with pytest.raises(rg.Error, match=r"a sum .* overflows.*x\[0\] is inf"):
        pullback(module.narrow, torch.ones(4, device=device, dtype=torch.half), seed=20000.0)


def test_the_instrumented_gradient_compiles_for_a_gpu(module, monkeypatch):
    from retrograde.runtime.cpu.backend import CpuDevice
    from retrograde.runtime.cuda.nvrtc import compile_cubin

    load, cubins = CpuDevice.load, []
    monkeypatch.setattr(CpuDevice, "load", lambda self, code: cubins.append(code) or load(self, code))
    with pytest.raises(rg.SourceError):
        pullback(module.root_of_relu, torch.zeros(3))
    assert "rg::drops" in cubins[-1].text and compile_cubin(cubins[-1], "sm_90").startswith(b"\x7fELF")
