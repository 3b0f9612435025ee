"""One small kernel for each kind of fault that the hunt has found, against its closed form."""

import numpy as np
import pytest

import retrograde as rg
from fuzz.check import gradient_for
from fuzz.verdicts import Trial


def kernel_of(body):
    return rg.compile(f"""
        __global__ void kernel(const double* x, const double* m, double* y, int n) {{
          int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
          {body}
        }}""").kernel


def gradient_of_x(body, grid, block, x, m, n, *, without=()):
    """With every seed 1."""
    gradient = gradient_for(kernel_of(body), ["x", "y"], Trial("pullback", without))
    return gradient.pullback(grid, block, x, m, np.zeros(256), n, seeds={"y": np.ones(256)})["x"]


def test_a_gather_whose_seed_is_taken_by_one_of_several_threads():
    got = gradient_of_x("if (i < n) y[i] = 3 * x[i];", (4, 1, 2), 64, np.ones(256), None, 256)
    np.testing.assert_array_equal(got, 3)


@pytest.mark.parametrize("without", [(), ("checkpoints",)])
def test_a_branch_on_a_long_sum_sees_all_of_it(without):
    body = "double w = 0; for (int k = 0; k < n; k++) w += m[k]; y[i] = w != 0 ? 2 * x[i] : x[i];"
    got = gradient_of_x(body, 2, 32, np.ones(64), (np.arange(300) >= 200).astype(float), 300, without=without)
    np.testing.assert_array_equal(got, 2)


def test_a_negative_quotient_differs_within_a_warp():
    got = gradient_of_x("y[i] = x[(t + 32 * n) / 32 + 1];", 1, 32, np.ones(2), None, -1)
    np.testing.assert_array_equal(got, [1, 31])
