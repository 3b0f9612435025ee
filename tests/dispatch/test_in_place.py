"""One array passed as an input and as an output, against closed forms."""

import pytest
import torch

import retrograde as rg

SOURCE = """
__global__ void wave(double* y, const double* x, const double* w, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] = sin(x[i]) * w[i];
}
__global__ void twice(double* y, const double* x) {
  int i = threadIdx.x;
  y[i] = 3 * x[i];
  y[i] = x[i] * x[i];
}
__global__ void shift(double* y, const double* x, int by) { y[threadIdx.x] = 2 * x[threadIdx.x + by]; }
__global__ void pick(double* y, const double* x, const int* from) { y[threadIdx.x] = x[from[threadIdx.x]]; }
__device__ void scan(double* y, const double* x, int n) { for (int i = 1; i < n; i++) y[i] = x[i] + 2 * x[i - 1]; }
"""


@pytest.fixture(scope="module")
def module():
    return rg.compile(SOURCE)


@pytest.fixture
def numbers(device):
    return torch.rand(3, 100, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(device)


def test_both_conventions_and_elements_that_are_left_alone(module, numbers):
    (x, w, seed), gradient = numbers, rg.gradient(module.wave)
    reached = torch.arange(100, device=x.device) < 90
    expected = {"x": seed * torch.where(reached, x.cos() * w, 1), "w": seed * x.sin() * reached}
    torch.testing.assert_close(gradient.pullback(2, 32, x, x, w, 90, seeds={"y": seed}), expected)
    d_x, d_w = torch.empty_like(x), torch.empty_like(w)
    for _ in range(2):  # the second call is a remembered one
        gradient.execute_kernel(2, 32, x, x, w, 90, d_x.copy_(seed), d_x, d_w.zero_())
        torch.testing.assert_close({"x": d_x, "w": d_w}, expected)
    assert "wave_backward" in gradient.explain(2, 32, x, x, w, 90)


def test_a_load_sees_a_store_through_the_other_name(module, numbers):
    x, _, seed = numbers
    got = rg.gradient(module.twice).pullback(1, 100, x, x, seeds={"y": seed})
    torch.testing.assert_close(got, {"x": 18 * x * seed})


def test_an_input_that_is_not_named(module, numbers):
    x, w, seed = numbers
    got = rg.gradient(module.wave, "y, w").pullback(2, 32, x, x, w, 100, seeds={"y": seed})
    torch.testing.assert_close(got, {"w": seed * x.sin()})


def test_three_names_for_one_array(module, numbers):
    (x, _, seed), gradient = numbers, rg.gradient(module.wave)
    gradient.execute_kernel(2, 32, x, x, x, 100, d_x := seed.clone(), d_x, d_x)
    torch.testing.assert_close(d_x, seed * (x.cos() * x + x.sin()))
    with pytest.raises(
        rg.ArgumentError, match="'x' overlaps 'w' exactly, and one array cannot have a gradient for each"
    ):
        gradient.pullback(2, 32, x, x, x, 100, seeds={"y": seed})


def test_a_function(module, device):
    x, d_x = torch.tensor([[1, 1, 1], [0, 0, 1]], dtype=torch.float64, device=device)
    rg.gradient(module.scan).execute(x, x, 3, d_x, d_x)
    assert (x.tolist(), d_x.tolist()) == ([1, 3, 7], [4, 2, 1])


def test_a_race_is_refused_by_the_numbers_of_each_launch(module, numbers):
    (x, _, seed), gradient = numbers, rg.gradient(module.shift)
    for by in 1, 0, 31:
        if by:
            with pytest.raises(rg.ArgumentError, match="one thread may write an element that another uses"):
                gradient.pullback(1, 32, x, x, by, seeds={"y": seed})
        else:
            got = gradient.pullback(1, 32, x, x, by, seeds={"y": seed})["x"]
            torch.testing.assert_close(got, torch.cat([2 * seed[:32], seed[32:]]))
    with pytest.raises(rg.ArgumentError, match="one thread may write"):
        gradient.pullback(2, 32, x, x, 0, seeds={"y": seed})
    with pytest.raises(rg.ArgumentError, match="one thread may write"):
        table = torch.zeros(32, dtype=torch.int32, device=x.device)
        rg.gradient(module.pick).pullback(1, 32, x, x, table, seeds={"y": seed})


def test_what_else_is_refused(module, numbers):
    (x, d_x, d_y), gradient, before = numbers, rg.gradient(module.twice), numbers.clone()
    with pytest.raises(rg.ArgumentError, match="one array has one adjoint"):
        gradient.execute_kernel(1, 32, x, x, d_y, d_x)
    with pytest.raises(rg.ArgumentError, match="pass them apart"):
        gradient.execute_kernel(1, 32, x[1:], x, d_y, d_x)
    with pytest.raises(rg.ArgumentError, match="memory of its own"):
        gradient.execute_kernel(1, 32, x, x, x, x)
    assert torch.equal(numbers, before)
