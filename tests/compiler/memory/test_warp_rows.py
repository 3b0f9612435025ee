"""A warp's softmax, whose first sweep takes the row in runs and then its tail, and whose second goes lane by lane."""

import pytest
import torch
from harness import Launch, normal

import retrograde as rg

SOURCE = """__device__ void take(float v, float& top, float& total) {{
  float next = fmaxf(top, v);
  total = total * expf(top - next) + expf(v - next), top = next;
}}
__global__ void softmax(float* y, const float* x, int rows, int n, int pitch) {{
  int lane = threadIdx.x % 32, row = blockIdx.x * 3 + threadIdx.x / 32;
  if (row >= rows) return;
  const float* in = x + row * pitch;
  float top = -1e30f, total = 0;
  for (int c = lane; c < n / 4; c += 32) for (int j = 0; j < 4; ++j) take(in[4 * c + j], top, total);
  if (n / 4 * 4 + lane < n) {tail};
  float all = top;
  for (int by = 16; by > 0; by /= 2) all = fmaxf(all, __shfl_xor_sync(~0u, all, by));
  total *= expf(top - all);
  for (int by = 16; by > 0; by /= 2) total += __shfl_xor_sync(~0u, total, by);
  for (int c = lane; c < n; c += 32) y[row * n + c] = expf(in[c] - all) / total;
}}"""
ROWS, N = 7, 259


def launch_of(tail, pitch, truth):
    arguments = {"y": torch.zeros(ROWS, N), "x": normal((ROWS - 1) * pitch + N), "rows": ROWS, "n": N, "pitch": pitch}
    launch = Launch(rg.compile(SOURCE.format(tail=tail)).softmax, "y, x", 3, 96, arguments)
    return launch.expect(lambda a: {"y": truth(a.x.unfold(0, N, pitch))})


def names_of(launch, device):
    return {step.name for step in launch.schedule(device).steps}


@pytest.mark.parametrize(("pitch", "staged"), [(N, True), (N + 5, True), (N - 2, False)])
def test_each_warp_stages_its_row_unless_rows_overlap(pitch, staged, device):
    launch = launch_of("take(in[n / 4 * 4 + lane], top, total)", pitch, lambda rows: rows.softmax(1))
    launch.check_both(device)
    names = names_of(launch, device)
    assert ({"stage row", "store"} <= names) == staged
    assert "winners" not in names, "each lane's maximum cancels, whether or not it takes the tail"


def test_a_maximum_keeps_its_slope_if_it_does_not_cancel_in_one_arm(device):
    def truth(rows):
        tops = rows[:, :256].reshape(ROWS, 2, 32, 4).amax((1, 3))
        return rows.exp() / (rows[:, :256].exp().sum(1) + tops[:, :3].exp().sum(1))[:, None]

    launch = launch_of("total += 1", N, truth)
    launch.check_both(device)
    assert "winners" in names_of(launch, device)
