"""With `deterministic=True`, the last of the threads that store one value to one place takes its gradient."""

import pytest
import torch
from harness import DETERMINISTIC, Launch

import retrograde as rg

SOURCE = """
__global__ void k(real* y, const real* x) {{
  __shared__ real s[3];
  int i = blockIdx.x * 48 + threadIdx.x;
  {}
}}"""
BODIES = {
    "an output": "y[i % 3] = x[i] * x[i];",
    "an output, in a loop": "for (int k = 0; k < 2; ++k) y[(i + 3 * k) % 3] = x[i] * x[i];",
    "an output, after a barrier": "__syncthreads(); y[i % 3] = x[i] * x[i];",
    "a tile": "s[i % 3] = x[i] * x[i]; __syncthreads(); if (i < 3) y[i] = s[i];",
    "a tile, some threads": "if (i > 9) s[i % 3] = x[i] * x[i]; __syncthreads(); if (i < 3) y[i] = s[i];",
}


@pytest.mark.parametrize("dtype", ["float", "double"])
@pytest.mark.parametrize("case", BODIES)
def test_the_last_thread_takes_it(case, dtype, device):
    kernel, grid = rg.compile(SOURCE.format(BODIES[case]), defines={"real": dtype}).k, 1 if "tile" in case else 5
    x = torch.tensor([1, 2, 3], dtype=getattr(torch, dtype)).repeat(16 * grid)
    launch = Launch(kernel, "y, x", grid, 48, {"y": x[:3].clone(), "x": x})
    launch.expect(lambda a: {"y": a.x[-3:] ** 2}).check_both(device, **DETERMINISTIC)
