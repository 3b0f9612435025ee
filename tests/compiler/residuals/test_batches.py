"""A block takes a list through a tile, and votes to stop: as renderers of Gaussians do."""

import pytest
import torch
from harness import Launch, normal, uniform

import retrograde as rg

SOURCE = """__global__ void blend(float* y, const float* x, const float* items, const int* ends) {{
  __shared__ float tile[32];
  const int t = threadIdx.x, i = blockIdx.x * 32 + t, end = ends[blockIdx.x];
  float left = 1, sum = 0;
  bool done = false;
  for (int start = 0; start < end; start += 32) {{
    {vote}
    if (start + t < end) tile[t] = items[start + t];
    __syncthreads();
    for (int j = 0; !done && {within}; ++j) {{
      float alpha = 0.2f * expf(-(tile[j] - x[i]) * (tile[j] - x[i]));
      if (alpha < 0.1f) continue;
      sum += {weight} * left, left *= 1 - alpha, done = left < 1e-3f;
    }}
  }}
  y[i] = sum;
}}"""
VOTE, WITHIN = "if (__syncthreads_and(done)) break;", "j < min(32, end - start)"
SPELLINGS = {  # and which of the steps below each takes
    "all": (VOTE, WITHIN, "tile[j]", {"refilled", "look ahead"}),
    "a count": ("if (__syncthreads_count(done) == 32) break;", WITHIN, "tile[j]", {"refilled", "look ahead"}),
    "no vote": ("__syncthreads();", WITHIN, "tile[j]", {"refilled", "look ahead"}),
    "the vote is used again": (
        "int n = __syncthreads_count(done); if (n == 32) break;",
        WITHIN,
        "tile[j] * (n < 99)",
        {"look ahead"},
    ),
    "only its exit keeps the loop in the tile": (VOTE, "j < end - start && j * j < 1024", "tile[j]", set()),
}


def blended(a):
    left, total = torch.ones(96), 0
    for at, item in enumerate(a.items):
        alpha = 0.2 * (-((item - a.x) ** 2)).exp()
        seen = (alpha >= 0.1) & (left >= 1e-3) & (at < a.ends.repeat_interleave(32))
        total, left = total + item * left * seen, left * (1 - alpha * seen)
    return {"y": total}


@pytest.mark.parametrize(("vote", "within", "weight", "steps"), SPELLINGS.values(), ids=SPELLINGS)
def test_blending_in_batches(vote, within, weight, steps, device):
    kernel = rg.compile(SOURCE.format(vote=vote, within=within, weight=weight)).blend
    ends = torch.tensor([0, 71, 700], dtype=torch.int32)
    arguments = {"y": torch.zeros(96), "x": uniform(-2, 2, 96), "items": normal(700), "ends": ends}
    launch = Launch(kernel, "y, x, items", 3, 32, arguments).expect(blended)
    launch.check_both(device)
    assert {step.name for step in launch.schedule(device).steps} & {"refilled", "look ahead"} == steps
