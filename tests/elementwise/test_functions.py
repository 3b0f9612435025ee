"""rg.elementwise on a user's own functions."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import retrograde as rg

SOURCE = """
#include <cuda_fp16.h>
#include <cuda/std/complex>
template <class T> __device__ T blend(T x, T mean, T deviation) { return tanh((x - mean) / deviation) * mean; }
__device__ float softplus(float x, float beta) { return x * beta > 20 ? x : log1pf(expf(x * beta)) / beta; }
template <class T> __device__ T product(T x, T y, T z) { return x * y * z; }
template <class T> __device__ T power(T x, int n) { return pow(x, T(n)); }
template <class T> __device__ T whole_times(T a, T b) { return floor(a / b); }
template <class T> __device__ T magnitude(cuda::std::complex<T> z) { return z.real() * z.real() + z.imag() * z.imag(); }
__device__ __half twice(__half x) { return __hadd(x, x); }
__device__ float precision(float x) { return 32; }
__device__ double precision(double x) { return 64; }
__device__ bool positive(float x) { return x > 0; }
__device__ float first(const float* x) { return x[0]; }
__device__ void nothing(float x) {}
__device__ float placed(float x) { return x * threadIdx.x; }
__constant__ float weights[2] = {1, 2};
__device__ float quadratic(float x) { return (weights[0] + weights[1] * x) * x; }
__global__ void kernel(float* x) {}
"""


@pytest.fixture(scope="module")
def module():
    return rg.compile(SOURCE)


@pytest.mark.parametrize(
    "shapes",
    [
        [(6, 50, 16), (50, 1), (6, 1, 16)],
        [(9, 1, 1), (1, 70, 1), (1, 1, 12)],
        [(300, 8), (8,), (8,)],
        [(3, 1, 5, 1, 4), (2, 5, 3, 1), (3, 2, 1, 1, 1)],
    ],
)
def test_three_operands_each_with_its_own_sum(module, device, shapes):
    operator = rg.elementwise(module.blend)
    x, mean, deviation = operands = [torch.rand(shape, dtype=torch.float64, device=device) + 1 for shape in shapes]
    seed = torch.randn(torch.broadcast_shapes(*shapes), dtype=torch.float64, device=device)
    value, pullback = torch.func.vjp(lambda x, mean, deviation: torch.tanh((x - mean) / deviation) * mean, *operands)
    torch.testing.assert_close(operator(x, mean, deviation), value, rtol=1e-13, atol=1e-13)
    torch.testing.assert_close(operator.pullback(seed, x, mean, deviation), pullback(seed), rtol=1e-12, atol=1e-12)


def test_column_sums_in_a_tall_block_that_walks_along_its_rows(module, device):
    x, row = torch.ones(33, 1, dtype=torch.float16, device=device), torch.ones(8, dtype=torch.float16, device=device)
    gradients = rg.elementwise(module.product).pullback(x * row, x, x, row)
    assert [gradient.flatten().tolist() for gradient in gradients] == [[8] * 33, [8] * 33, [33] * 8]


def test_a_plain_function_computes_in_its_own_types_and_stores_the_operands(module, device):
    softplus = rg.elementwise(module.softplus)
    x = torch.tensor([-3.0, 0.0, 2.0, 500.0], dtype=torch.float16, device=device)
    torch.testing.assert_close(softplus(x, 2), torch.nn.functional.softplus(x.float(), 2).half())
    dx, d_beta = softplus.pullback(torch.ones_like(x), x, 2, need=(True, False))
    torch.testing.assert_close(dx, torch.sigmoid(2 * x.float()).half())
    assert d_beta is None
    assert softplus.pullback(torch.ones_like(x), x, 2, need=(False, False)) == (None, None)


def test_an_integer_parameter_has_no_gradient(module):
    power, x = rg.elementwise(module.power), np.array([2.0, 3.0], np.float32)
    assert power(x, np.array([[1], [3]])).tolist() == [[2, 3], [8, 27]]
    dx, dn = power.pullback(np.ones_like(x), x, 3)
    assert (dx.tolist(), dn) == ([12, 27], None)
    with pytest.raises(rg.ArgumentError, match="'n' must be an integer, got float32"):
        power(x, x)
    with pytest.raises(rg.ArgumentError, match="'n' must fit in int32"):
        power(x, 1 << 40)


def test_a_quotient_that_is_compared_or_rounded_is_exact_in_16_bits(module, device):
    b = torch.arange(1, 200, dtype=torch.float16, device=device)
    times = torch.arange(1, 11, dtype=torch.float16, device=device)[:, None]
    assert torch.equal(rg.elementwise(module.whole_times)(times * b, b), times.expand(10, 199))


def test_a_function_sees_the_present_value_of_a_constant(module, device):
    quadratic, x = rg.elementwise(module.quadratic), torch.tensor([1.0, 2.0], device=device)
    for linear, square in ((1, 2), (3, 5)):
        module["weights"] = np.array([linear, square], np.float32)
        assert torch.equal(quadratic(x), (linear + square * x) * x)
        assert torch.equal(quadratic.pullback(x, x)[0], (linear + 2 * square * x) * x)


def test_a_real_function_of_a_complex_number(module):
    magnitude, z = rg.elementwise(module.magnitude), np.array([3 + 4j], np.complex64)
    value, (dz,) = magnitude(z), magnitude.pullback(np.ones(1, np.float32), z)
    assert (value.dtype, value.tolist(), dz.dtype, dz.tolist()) == (np.float32, [25], np.complex64, [6 + 8j])


def test_overloads_halves_and_results_that_are_not_floats(module):
    x = np.array([-1.5, 2.0], np.float32)
    precision, positive = rg.elementwise(module.precision), rg.elementwise(module.positive)
    assert (precision(x)[0], precision(x.astype(np.float64))[0]) == (32, 64)
    assert rg.elementwise(module.twice)(x.astype(np.float16)).tolist() == [-3, 4]
    assert (positive(x).dtype, positive(x).tolist()) == (np.bool_, [False, True])
    with pytest.raises(rg.ArgumentError, match="returns bool, which has no gradient"):
        positive.pullback(x, x)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda module: rg.elementwise(module.kernel), "needs a __device__ function"),
        (lambda module: rg.elementwise(abs), "needs a __device__ function"),
        (lambda module: rg.elementwise(module.first), "'x' is not a number"),
        (lambda module: rg.elementwise(module.nothing), "must return a number"),
        (lambda module: rg.elementwise(module.placed)(1.0), "only its arguments"),
        (lambda module: rg.elementwise(module.softplus)(1.0), r"takes 2 operands \(x, beta\), got 1"),
        (lambda module: rg.elementwise(module.softplus)(1j, 1.0), "takes no complex"),
    ],
)
def test_what_is_no_scalar_function_is_refused(module, use, message):
    with pytest.raises(rg.Error, match=message):
        use(module)


def test_a_second_process_does_not_import_clang(tmp_path):
    script = (
        "import sys, numpy, retrograde as rg; x = numpy.ones(4, 'f'); print(rg.ops.div_grad(x, x, 2.0)[1]);"
        "print('retrograde.frontend.unit' in sys.modules, callable(rg.elementwise))"
    )
    environment = {**os.environ, "RETROGRADE_CACHE": str(tmp_path)}
    outputs = [subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in range(2)]
    assert [output.split() for output in outputs] == [["-1.0", "True", "True"], ["-1.0", "False", "True"]]
