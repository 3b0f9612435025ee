"""With no `vjp`, a gradient launches a forward of its own where the rest can then be shared out anew."""

import pytest
import torch
from harness import LARGE, Launch, normal

import retrograde as rg
from retrograde.plan.schedule import Override, Overrides

SOURCE = """
__global__ void windows(float* y, const float* x, int n, int taps) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float squares = 1;
  for (int j = 0; j < taps; ++j) squares += x[i + j] * x[i + j];
  y[i] = rsqrtf(squares);
}
__global__ void scattered(float* y, const float* x, int n, int taps) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float squares = 1;
  for (int j = 0; j < taps; ++j) squares += x[i * j % n] * x[i * j % n];
  y[i] = rsqrtf(squares);
}
__global__ void in_place(float* y, float* x, int n, int taps) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  for (int j = 0; j < taps; ++j) x[i * taps + j] *= x[i * taps + j];
  float squares = 1;
  for (int j = 0; j < taps; ++j) squares += x[i * taps + (i + j * j) % taps];
  y[i] = rsqrtf(squares);
}"""
N, TAPS = 300, 33
ROWS, COLUMNS = torch.arange(N)[:, None], torch.arange(TAPS)
INDICES = {
    "windows": ROWS + COLUMNS,
    "scattered": ROWS * COLUMNS % N,
    "in_place": ROWS * TAPS + (ROWS + COLUMNS**2) % TAPS,
}


def launch_of(name):
    def truth(a):
        return {"y": (1 + a.x[INDICES[name]].square().sum(1)).rsqrt()} | ({"x": a.x**2} if name == "in_place" else {})

    arguments = {"y": torch.zeros(N), "x": normal(N * TAPS if name == "in_place" else N + TAPS), "n": N, "taps": TAPS}
    return Launch(rg.compile(SOURCE)[name], "y, x", 5, 64, arguments).expect(truth)


@pytest.mark.parametrize(("name", "fires"), [("windows", True), ("scattered", False)])
def test_it_is_taken_where_it_allows_a_gather(name, fires, device):
    launch = launch_of(name)
    launch.check_both(device, **LARGE)
    assert (
        bool(launch.steps("forward first", device, **LARGE)) == fires == bool(launch.steps("gather", device, **LARGE))
    )


def test_a_scratch_limit_rules_it_out(device):
    launch = launch_of("windows")
    launch.check_pullback(device, **LARGE, scratch_limit=0)
    assert not launch.steps("forward first", device, **LARGE, scratch_limit=0)


def test_it_writes_to_copies_of_the_outputs(device):
    launch, forced = launch_of("in_place"), {"chooser": Overrides([Override("forward first", ())])}
    launch.check_both(device, **forced)
    assert launch.steps("forward first", device, **forced)
