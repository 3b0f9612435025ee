"""Products of 16-bit floats that are large enough for tensor cores, against float64 PyTorch."""

import pytest
import torch
from harness import assert_near, blocks, gradient, normal

import retrograde as rg
from retrograde.plan.schedule import Override, Overrides

SOURCE = """
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    template <class T, class Narrow>
    __global__ void k(float* y, const T* a, const T* b, int M, int N, int K) {
      int n = blockIdx.x * 8 + threadIdx.x, m = blockIdx.y * 8 + threadIdx.y;
      if (m >= M || n >= N) return;
      a += blockIdx.z * M * K, b += blockIdx.z * K * N;
      float s = 0;
      for (int k = 0; k < K; ++k)
        if (k != 70) s += float(Narrow(a[m * K + k])) * float(Narrow(b[k * N + n]));
      y[(blockIdx.z * M + m) * N + n] = s;
    }"""
TYPES = {  # the instance, its arrays, and what rounding leaves of the gradient
    "half": ("__half, __half", torch.float16, 5e-4),
    "bfloat16": ("__nv_bfloat16, __nv_bfloat16", torch.bfloat16, 4e-3),
    "floats that it rounds": ("float, __half", torch.float32, 5e-4),
}


def gradients(name, device, seed, K, poison=None):
    """Ours and the true ones."""
    (instance, dtype, _), (batches, M, N) = TYPES[name], seed.shape
    a, b = (normal(batches, *shape, seed=shape[0]).half().to(dtype) for shape in ((M, K), (K, N)))
    kept = torch.arange(K) != 70
    truth = {"a": seed.double() @ b.double().mT * kept, "b": (a.double() * kept).mT @ seed.double()}
    if poison:
        a[..., 70] = b[:, 70] = poison
    chooser = Overrides([Override("contract", (("tile", 128),))])
    grad = gradient(rg.compile(SOURCE)[f"k<{instance}>"], "y, a, b", device, chooser=chooser, checked=False)
    call = (blocks(N, 8), blocks(M, 8), batches), (8, 8), *(t.to(device) for t in (seed * 0, a, b)), M, N, K
    assert grad.explain(*call).count("rg::mma::multiply_add(") == 2 * 96
    return grad.pullback(*call, seeds={"y": seed.to(device)}), truth


@pytest.mark.parametrize("name", TYPES)
def test_ragged_batches(name, device):
    found, truth = gradients(name, device, normal(2, 67, 75), 131)
    for array in "ab":
        assert_near(found[array], truth[array], array, TYPES[name][2])


@pytest.mark.parametrize("size", [3e-6, 1500.0])
def test_seeds_that_halves_would_hold_badly_keep_their_precision(size, device):
    seed = normal(1, 67, 75) * size
    seed[0, 0, 0] *= 60
    found, truth = gradients("half", device, seed, 131)
    for array in "ab":
        fits = truth[array].abs() < 6e4
        assert (found[array].cpu() - truth[array])[fits].abs().max() <= 6e-8 + 1e-3 * truth[array][fits].abs().max()


def test_what_a_mask_hides_stays_hidden_and_an_infinite_seed_stays_in_its_row(device):
    seed = normal(1, 67, 75)
    seed[0, 5, 6] = float("inf")
    found, truth = gradients("half", device, seed, 131, poison=float("nan"))
    others = torch.arange(67) != 5
    assert_near(found["a"][0].cpu()[others], truth["a"][0, others], tolerance=5e-4)
    assert found["a"][0, 5, :70].isinf().all() and not found["a"][0, 5, 70]
