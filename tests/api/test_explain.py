"""`explain` leads with the cost, and a gradient that is far slower than its forward warns."""

import re
import warnings

import pytest
import torch
from compiler.pins.h100 import h100
from harness import normal

import retrograde as rg

SOURCE = """
__global__ void lookup(float* y, const float* table, const int* which, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = table[which[i]];
}
__global__ void scaled(float* y, const float* w, const float* w2, const int* which) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = w[0] * w2[which[i]];
}
__global__ void carry(float* y, const float* x, int steps) {
  float state[8] = {};
  for (int t = 0; t < steps; ++t)
    for (int j = 0; j < 8; ++j) state[j] = state[j] * x[(t * 8 + j) * 32 + threadIdx.x] + 1;
  for (int j = 0; j < 8; ++j) y[j * 32 + threadIdx.x] = state[j];
}
__global__ void grow(float* y, float* state, const float* x, const int* steps) {
  float value = state[threadIdx.x];
  for (int t = 0; t < steps[threadIdx.x]; ++t) value = sinf(value * x[t]);
  y[threadIdx.x] = state[threadIdx.x] = value;
}
"""


@pytest.fixture
def module():
    return rg.compile(SOURCE)


def lookup_launch(n, rows):
    y, table = (torch.empty(length, device="meta") for length in (n, rows))
    return n // 256, 256, y, table, torch.empty(n, dtype=torch.int32, device="meta"), n


def milliseconds(text):
    return [float(time.replace(",", "")) for time in re.findall(r"([\d.,]+) ms", text)]


def test_the_costliest_line_is_named_with_its_cause_and_a_cure(module):
    with h100():
        text = rg.gradient(module.lookup).explain(*lookup_launch(1 << 24, 1 << 22))
    cost, costliest, decisions = text.split("\n\n")[:3]
    total, _, *steps = milliseconds(cost)
    assert len(steps) == 2 and total == pytest.approx(sum(steps), abs=0.002)
    first = costliest.split("\n  2. ")[0]
    assert ":4: atomic additions to the gradient of 'table'" in first
    assert "y[i] = table[which[i]];" in first and "Why: " in first and "Try: " in first
    assert decisions.startswith("Decisions")


def test_a_cause_is_not_taken_from_an_array_with_a_like_name(module):
    grid, block, y, table, which, _ = lookup_launch(1 << 24, 1 << 22)
    with h100():
        text = rg.gradient(module.scaled).explain(grid, block, y, torch.empty(1, device="meta"), table, which)
    first = text.split("\n\n")[1].split("\n  2. ")[0]
    assert "the gradient of 'w2'" in first and "Why: no gather" in first
    assert "reduces its share" in text and "reduces its share" not in first  # that is said of `w`


def test_the_estimate_is_for_this_launch_and_not_for_the_first(module):
    gradient = rg.gradient(module.lookup)
    with h100():
        small, large = (milliseconds(gradient.explain(*lookup_launch(n, n)))[0] for n in (1 << 24, 1 << 26))
    assert large / small == pytest.approx(4, rel=0.1)


def test_the_elements_of_an_array_share_a_line(module):
    text = rg.gradient(module.carry).explain(1, 32, torch.empty(256), normal(50 * 256), 50)
    assert re.findall(r"saves '(.*)' in scratch", text) == ["state[...]"]


def test_a_profile_times_each_launch_and_changes_nothing(module, device):
    arrays = [one.to(device) for one in (torch.zeros(32), normal(32), normal(40, seed=1), torch.arange(32).int())]
    before = [one.clone() for one in arrays]
    gradient = rg.gradient(module.grow, scratch_limit=1 << 20)  # which counts the loop in a launch of its own
    cost = gradient.explain(1, 32, *arrays, profile=True).split("\n\n")[0]
    launches = [line for line in cost.split("\n") if "<<<" in line]
    assert len(launches) == 2 and all("measured" in line for line in launches)
    assert re.search(r"Measured: .* times the forward's", cost)
    assert "easured" not in gradient.explain(1, 32, *arrays)
    torch.testing.assert_close(arrays, before)


def test_a_slow_gradient_warns_once(module):
    def pullback(launch, **options):
        rg.gradient(module.lookup, **options).pullback(*launch, seeds={"y": launch[2]})

    with h100(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pullback(lookup_launch(1 << 24, 1 << 24))
        assert not caught
        for n in 1 << 24, 1 << 25:
            pullback(lookup_launch(n, 2), scratch_limit=0)
    (warning,) = caught
    assert re.search(r"lookup is estimated to take [\d,]+ times .* explain", str(warning.message))
    assert warning.filename == __file__
