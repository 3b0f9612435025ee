"""Loops with two limits, against float64 PyTorch."""

import pytest
import torch
from harness import Launch, normal

import retrograde as rg

THREADS, N = 8, 40
STEP = "s = s * cosf(x[t * n + j]) + 1;"
LOOPS = {
    "a break first": (f"for (int j = 0; j < n; ++j) {{ if (j > m) break; {STEP} }}", 0, 1, 1),
    "both in the test": (f"for (int j = 0; j < n && j <= m; ++j) {{ {STEP} }}", 0, 1, 1),
    "a stride": (f"for (int j = 2; j < n; j += 3) {{ if (!(j < m)) break; {STEP} }}", 2, 3, 0),
    "a stride in the test": (f"for (int j = 2; j < m && j < n; j += 3) {{ {STEP} }}", 2, 3, 0),
}


def launch_of(loop, limit, places):
    def function(given):
        rows = []
        for t, row in enumerate(given.x):
            s = row[0]
            for j in places(min(limit - t, N)):
                s = s * row[j].cos() + 1
            rows.append(s)
        return {"y": torch.stack(rows)}

    kernel = rg.compile(f"""__global__ void k(float* y, const float* x, int n, int limit) {{
      int t = threadIdx.x, m = limit - t; float s = x[t * n]; {loop} y[t] = s; }}""").k
    arguments = {"y": torch.zeros(THREADS), "x": normal(THREADS, N), "n": N, "limit": limit}
    return Launch(kernel, "y, x", 1, THREADS, arguments).expect(function)


@pytest.mark.parametrize(("loop", "start", "step", "past"), LOOPS.values(), ids=LOOPS)
def test_a_second_limit_needs_no_counting(loop, start, step, past, device):
    for limit in 4, N + 3, 2**31 - 1:
        launch = launch_of(loop, limit, lambda m: range(start, min(m + past, N), step))
        launch.check_pullback(device)
    assert not launch.steps("counted", device)


def test_the_iteration_that_breaks_may_have_done_its_work(device):
    loop = f"for (int j = 0; j < n; ++j) {{ {STEP} if (j >= m) break; }}"
    launch_of(loop, 4, lambda m: range(max(m, 0) + 1)).check_pullback(device)
