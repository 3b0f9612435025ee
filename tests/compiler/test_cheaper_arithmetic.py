"""Transforms that only spare instructions: where each fires and where it must not, against float64 PyTorch."""

import pytest
import torch
from harness import LARGE, Launch, normal, uniform

import retrograde as rg


def launch_of(body, arguments, truth, grid=2, block=64):
    numbers = "".join(f", int {name}" for name, value in arguments.items() if isinstance(value, int))
    start = "const int i = blockIdx.x * blockDim.x + threadIdx.x;"
    kernel = rg.compile(f"__global__ void k(float* y, const float* x, const float* w{numbers}) {{ {start} {body} }}").k
    return Launch(kernel, "y, x, w", grid, block, arguments).expect(lambda a: {"y": truth(a)})


@pytest.mark.parametrize("channels", [3, 40])
@pytest.mark.parametrize("squared", [0, 1])
def test_flags_and_small_counts_become_literals(channels, squared, device):
    body = """float sum = 0;
        for (int c = 0; c < channels; ++c) sum += squared ? x[i * channels + c] * x[i * channels + c] : w[c];
        y[i] = sum;"""
    arrays = {"y": normal(128), "x": normal(128, channels, seed=1), "w": normal(channels, seed=2)}

    def truth(a):
        return (squared * a.x * a.x + (1 - squared) * a.w).sum(1)

    launch = launch_of(body, arrays | {"channels": channels, "squared": squared}, truth)
    launch.check_both(device, **LARGE)
    assert launch.steps("specialise", device, **LARGE)
    assert not launch.steps("specialise", device), "the launch is small"


@pytest.mark.parametrize("rows", [4, 3])
def test_a_length_that_is_zero_past_the_last_row_is_dropped_only_if_the_rows_fill_the_grid(rows, device):
    body = """int left = rows - (int)blockIdx.x; left = left > 1 ? 1 : left;
        int length = left <= 0 ? 0 : columns, at = blockIdx.x * columns + threadIdx.x;
        if (threadIdx.x < length) y[at] = x[at] * x[at] * w[0];"""
    arguments = {"y": normal(rows, 32), "x": normal(rows, 32, seed=1), "w": normal(1), "rows": rows, "columns": 32}
    launch = launch_of(body, arguments, lambda a: a.x * a.x * a.w, 4, 32)
    launch.check_both(device, **LARGE)
    assert ("? 0 : columns" in launch.explain(device, **LARGE).partition("__global__")[2]) == (rows == 3)


@pytest.mark.parametrize(("plane", "chains"), [(32, True), (30, False)])
def test_divisions_of_one_index_are_chained_if_their_divisors_nest(plane, chains, device):
    body = "y[i] = x[i / plane * 8 + i % width] * w[i / width % 4];"
    arguments = {"y": normal(128), "x": normal(40, seed=1), "w": normal(4, seed=2), "width": 8, "plane": plane}
    i = torch.arange(128)
    launch = launch_of(body, arguments, lambda a: a.x[i // plane * 8 + i % 8] * a.w[i // 8 % 4])
    launch.check_both(device, **LARGE)
    assert bool(launch.steps("chain divisions", device, **LARGE)) == chains


@pytest.mark.parametrize("size", [1, 3e-39, 2e38], ids=["plain", "its reciprocal overflows", "that underflows"])
def test_a_shared_reciprocal_keeps_its_range(size, device):
    kernel = rg.compile("""__global__ void shrink(float* y, const float* x, const float* w, int n) {
        const float by = w[threadIdx.x];
        for (int k = threadIdx.x; k < n; k += 32) y[k] = x[k] / by; }""").shrink
    w, seed = uniform(1, 1.5, 32) * size, uniform(1, 1.5, 20, 32, seed=1) * size
    arguments = {"y": normal(20, 32), "x": normal(20, 32, seed=2), "w": w, "n": 640}
    launch = Launch(kernel, "y, x", 1, 32, arguments).expect(lambda a: {"y": a.x / a.w}, {"y": seed})
    launch.check_pullback(device, **LARGE)
    assert launch.steps("share reciprocals", device, **LARGE)


def test_a_loop_that_runs_unmasked_is_repeated_where_a_dead_term_is_not_finite(device):
    """Where `expf` overflows, its infinite slope meets an adjoint of zero."""
    kernel = rg.compile("""__global__ void sigmoids(float* y, const float* x, const float* w, int n) {
        float sum = 0;
        for (int j = 0; j < n; ++j) sum += 1 / (1 + expf(x[threadIdx.x] - w[j]));
        y[threadIdx.x] = sum; }""").sigmoids
    arguments = {"y": normal(32), "x": 4 * torch.arange(32.0), "w": 6 * torch.arange(20.0), "n": 20}
    launch = Launch(kernel, "y, x", 1, 32, arguments).expect(lambda a: {"y": (a.w - a.x[:, None]).sigmoid().sum(1)})
    launch.check_pullback(device)
    assert launch.steps("speculate", device)


QUOTIENTS = {
    "a factor": ("x[i] * x[i] / w[i]", lambda a: a.x * a.x / a.w, True),
    "under a floor": ("x[i] * floorf(3 * w[i] / w[i] + 0.5f)", lambda a: a.x * 3, False),
}


@pytest.mark.parametrize("case", QUOTIENTS)
def test_only_a_quotient_that_scales_terms_is_approximated(case, device):
    value, truth, approximates = QUOTIENTS[case]
    arguments = {"y": normal(128), "x": normal(128, seed=1), "w": uniform(1, 2, 128)}
    launch = launch_of(f"y[i] = {value};", arguments, truth)
    launch.check_both(device, **LARGE)
    assert ("rg_quotient(" in launch.explain(device, **LARGE)) == approximates
    assert "rg_quotient(" not in launch.explain(device), "the launch is small"


@pytest.mark.parametrize("size", [3e-39, 2e38], ids=["its reciprocal overflows", "that underflows"])
def test_an_approximate_quotient_keeps_its_range(size, device):
    w, seed = uniform(1, 1.5, 128) * size, uniform(1, 1.5, 128, seed=1) * size
    kernel = rg.compile("""__global__ void k(float* y, const float* x, const float* w) {
        y[threadIdx.x] = x[threadIdx.x] / w[threadIdx.x]; }""").k
    launch = Launch(kernel, "y, x", 1, 128, {"y": normal(128), "x": normal(128, seed=2), "w": w})
    launch.expect(lambda a: {"y": a.x / a.w}, {"y": seed}).check_pullback(device, **LARGE)
    assert launch.steps("approximate quotients", device, **LARGE)
