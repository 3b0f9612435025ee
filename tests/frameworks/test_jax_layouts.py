"""A JAX array may lie in memory in any order of its axes, and means the same in each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.layout import Format, Layout

import retrograde as rg

SOURCE = """
#include <torch/extension.h>
__constant__ float table[24];
__global__ void square(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x]; }
__global__ void read_table(float* y) { y[threadIdx.x] = table[threadIdx.x]; }
using Cube = torch::PackedTensorAccessor32<float, 3>;
__global__ void square_cube(Cube y, const Cube x) {
  const int i = threadIdx.x, j = threadIdx.y, k = threadIdx.z;
  y[i][j][k] = x[i][j][k] * x[i][j][k];
}
__global__ void copy(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x]; }
void program(float* y, const float* x) { copy<<<1, 24>>>(y, x); }"""
X = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)
SEED = X[::-1].copy()


@pytest.fixture(scope="module")
def module():
    return rg.compile(SOURCE)


@pytest.fixture
def laid_out(device):
    """Puts an array on the device with its axes in an order, from the slowest to the fastest."""
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    sharding = jax.sharding.SingleDeviceSharding(jax.devices(device)[0])

    def laid_out(values, *order):
        array = jax.device_put(values, Format(Layout(order), sharding))
        assert array.format.layout.major_to_minor == order
        return array

    return laid_out


def test_operators(laid_out):
    for order in (1, 2, 0), (2, 0, 1), (0, 1, 2):
        da, db = rg.ops.div_grad(laid_out(SEED, *order), laid_out(X, 2, 1, 0), laid_out(X[0], 1, 0))
        np.testing.assert_allclose(da, SEED / X[0], rtol=1e-6)
        np.testing.assert_allclose(db, (-SEED * X / X[0] ** 2).sum(0), rtol=1e-6)


def test_an_array_from_dlpack():
    x = jnp.from_dlpack(torch.arange(6.0).reshape(3, 2).T)
    assert rg.ops.tanh_backward(x, 0.0).tolist() == [[0, 2, 4], [1, 3, 5]]


def test_launches_variables_and_host_functions(module, laid_out, device):
    x, y = laid_out(X, 1, 2, 0), torch.zeros(24, device=device)
    module.square.launch(1, 24, y, x)
    assert y.tolist() == (X * X).ravel().tolist()
    module["table"] = laid_out(SEED, 2, 0, 1)
    module.read_table.launch(1, 24, y)
    assert y.tolist() == SEED.ravel().tolist()
    module.program(y, x)
    assert y.tolist() == X.ravel().tolist()


@pytest.mark.parametrize(("kernel", "block"), [("square", 24), ("square_cube", (2, 3, 4))])
def test_pullbacks(module, laid_out, kernel, block):
    y, x, seed = laid_out(X * X, 2, 1, 0), laid_out(X, 1, 2, 0), laid_out(SEED, 2, 0, 1)
    gradients = rg.gradient(module[kernel]).pullback(1, block, y, x, seeds={"y": seed})
    np.testing.assert_array_equal(gradients["x"], 2 * X * SEED)


def test_functions(module, laid_out):
    square = rg.jax.function(module.square, outputs={"y": lambda a: a.x.shape}, launch=lambda a: (1, 24))
    for function in square, jax.jit(square):
        y, pull_back = jax.vjp(function, laid_out(X, 1, 2, 0))
        np.testing.assert_array_equal(y, X * X)
        np.testing.assert_array_equal(pull_back(laid_out(SEED, 2, 0, 1))[0], 2 * X * SEED)
