"""The language of kernels whose threads work alone."""

import pytest
import torch
from harness import PLAIN, Launch, by_differences, normal

import retrograde as rg

NAMES = [
    "branches",
    "switch_that_falls_through",
    "newton",
    "do_while_with_continue",
    "nested_loops_that_data_end",
    "odd_counters",
    "values_that_change_places",
    "product_with_a_zero",
    "compound_assignments",
    "local_array_sorted",
    "local_array_updated",
    "pointers",
    "calls",
    "in_place_recurrence",
    "stores_that_hide_others",
    "grid_stride",
    "three_dimensions",
    "through_integers",
]


@pytest.mark.parametrize("name", NAMES)
def test_against_differences(name, device):
    grid, block = ((1, 2, 2), (3, 2, 2)) if name == "three_dimensions" else (2, 24)
    arguments = {"y": normal(48, seed=1), "x": normal(48), "n": 43}
    by_differences("control", name, "y, x", grid, block, arguments).check(device)


def test_a_value_that_no_pass_uses_contributes_zero(device):
    module = rg.compile("""
        __global__ void k(float* y, const float* x, const int* counts) {
          int i = threadIdx.x;
          float inverse = 1 / x[i], sum = x[i];
          for (int k = 0; k < counts[i]; ++k) sum += inverse * (k + 1);
          y[i] = sum;
        }""")
    arguments = {"y": torch.zeros(2), "x": torch.tensor([0.0, 2.0]), "counts": torch.tensor([0, 2], dtype=torch.int32)}
    launch = Launch(module.k, "y, x", 1, 2, arguments)
    launch.expect(lambda a: {"y": torch.stack([a.x[0], a.x[1] + 3 / a.x[1]])}).check(device)


def test_a_value_in_memory_that_only_an_untaken_branch_uses_contributes_zero(device):
    module = rg.compile("""
        __global__ void k(float* y, float* inverses, const float* x, int n) {
          __shared__ float logs[4];
          float roots[4];
          int t = threadIdx.x;
          for (int k = 0; k < n; ++k) roots[k] = sqrtf(x[k]);
          logs[t] = logf(x[t]);
          inverses[t] = 1 / x[t];
          __syncthreads();
          y[3 - t] = x[3 - t] > 0 ? logs[3 - t] + roots[3 - t] + inverses[3 - t] : 0;
        }""")
    arguments = {"y": torch.zeros(4), "inverses": torch.zeros(4), "x": torch.tensor([0.0, -1.0, 4.0, 9.0]), "n": 4}
    launch = Launch(module.k, "y, x", 1, 4, arguments)
    launch.expect(lambda a: {"y": torch.cat([torch.zeros(2), a.x[2:].log() + a.x[2:].sqrt() + 1 / a.x[2:]])})
    launch.check(device)


@pytest.mark.parametrize("options", [{}, PLAIN], ids=["tuned", "plain"])
def test_no_maximum_of_passes(options, device):
    """Each thread's data decide how long it runs, from no pass to thousands."""
    module = rg.compile("""
        __global__ void k(double* y, const double* x, double rate) {
          double v = x[threadIdx.x];
          while (v < 1) v *= rate;
          y[threadIdx.x] = v;
        }""")
    x, rate = torch.tensor([2, 0.999, 0.5, 1e-9], dtype=torch.float64), 1 + 2.0**-8
    passes = (-x.log() / torch.tensor(rate).double().log()).ceil().clamp(min=0)
    launch = Launch(module.k, "y, x, rate", 1, 4, {"y": torch.zeros_like(x), "x": x, "rate": rate})
    launch.expect(lambda a: {"y": a.x * a.rate**passes}).check_pullback(device, **options)
