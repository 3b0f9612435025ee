"""Nearest neighbours and attention through shared tiles, against PyTorch."""

import pytest
import torch
from harness import Launch, normal

import retrograde as rg

POINTS, OTHERS = 64, 75
KERNEL = """
__global__ void kernel(float* y, const float* a, const float* b, int m) {
  __shared__ float tile[64];
  int t = threadIdx.y * blockDim.x + threadIdx.x, i = blockIdx.x * 32 + t;
  float best = 1e30f, s = 0, o = 0;
  for (int start = 0; start < m; start += 32) {
    int count = min(32, m - start);
    __syncthreads();
    %s
    __syncthreads();
    %s {
      float dx = tile[%s] - a[2 * i], dy = tile[%s] - a[2 * i + 1], d = dx * dx + dy * dy;
      %s
    }
  }
  y[i] = %s;
}"""
PAIR = "tile[2 * t] = b[2 * (start + t)], tile[2 * t + 1] = b[2 * (start + t) + 1];"
COUNTED, PAIRS = "for (int j = 0; j < count; ++j)", ("2 * j", "2 * j + 1")
NEAREST = "if (d < best) best = d;", "best"
FILLS = {
    "guarded": (f"if (t < count) {PAIR}", COUNTED, *PAIRS),
    "guarded otherwise": (f"if (start + t < m) {PAIR}", COUNTED, *PAIRS),
    "guarded alike": (f"if (start + t < m) {PAIR}", "for (int j = 0; j < 32; ++j) if (start + j < m)", *PAIRS),
    "strided": ("for (int u = t; u < 2 * count; u += 32) tile[u] = b[2 * start + u];", COUNTED, *PAIRS),
    "a row each": (
        "if (t < count) for (int c = 0; c < 2; ++c) tile[2 * t + c] = b[2 * (start + t) + c];",
        COUNTED,
        *PAIRS,
    ),
    "padded, in two parts": (
        "tile[t] = t < count ? b[2 * (start + t)] : 99, tile[32 + t] = b[2 * min(start + t, m - 1) + 1];",
        "for (int j = 0; j < 32; ++j)",
        "j",
        "32 + j",
    ),
}


def launch_of(fill, step, function, block=32):
    arguments = {"y": torch.zeros(POINTS), "a": normal(POINTS, 2), "b": normal(OTHERS, 2, seed=1), "m": OTHERS}
    launch = Launch(rg.compile(KERNEL % (*fill, *step)).kernel, "y, a, b", 2, block, arguments)
    return launch.expect(lambda given: {"y": function((given.a[:, None] - given.b).square().sum(2))})


def assert_needs_no_tape(launch, device):
    launch.check_pullback(device)
    assert {step.name for step in launch.schedule(device).steps}.isdisjoint(["tape in scratch", "refilled", "counted"])


@pytest.mark.parametrize("fill", FILLS)
def test_the_winner_is_read_from_where_its_tile_was(fill, device):
    assert_needs_no_tape(launch_of(FILLS[fill], NEAREST, lambda d: d.amin(1)), device)


def test_a_block_of_rows_and_fminf(device):
    step = "best = fminf(best, d);", "best"
    assert_needs_no_tape(launch_of(FILLS["guarded"], step, lambda d: d.amin(1), block=(8, 4)), device)


def test_a_count_that_is_rounded_down_to_whole_groups(device):
    fill = FILLS["a row each"][0], "for (int j = 0; j < count - count % 3; ++j)", *PAIRS
    seen = [j for j in range(OTHERS) if j % 32 < 30 and j < 73]
    launch_of(fill, NEAREST, lambda d: d[:, seen].amin(1)).check_pullback(device)


def test_a_rescaled_sum_too(device):
    step = """float low = fminf(best, d), old = expf(low - best), p = expf(low - d);
        s = s * old + p, o = o * old + p * d, best = low;"""
    launch = launch_of(FILLS["strided"], (step, "o / s"), lambda d: ((-d).softmax(1) * d).sum(1))
    assert_needs_no_tape(launch, device)


def test_what_an_earlier_iteration_left_is_not_taken_for_new(device):
    fill = f"if (t < count && (start == 0 || t > 9)) {PAIR}", COUNTED, *PAIRS
    seen = [j for j in range(OTHERS) if j < 32 or j % 32 > 9]
    step = "if (d <= best) best = d;", "best"
    launch_of(fill, step, lambda d: d[:, seen].amin(1)).check_pullback(device)


def test_nor_is_one_that_is_read_past_the_count(device):
    fill = f"if (t < count) {PAIR}", "for (int j = 0; j < 32; ++j)", *PAIRS
    launch_of(fill, ("if (d <= best) best = d;", "best"), lambda d: d.amin(1)).check_pullback(device)
