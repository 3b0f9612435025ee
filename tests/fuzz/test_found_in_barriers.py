"""A fault that the hunt has found in what the GPU's compiler makes of barriers. See `analysis/drift.py`."""

import re
from pathlib import Path

import numpy as np
import pytest

import retrograde as rg
from fuzz.case import Case, Launch
from fuzz.check import check
from fuzz.verdicts import Trial


def drifting_lanes():
    """With the data and launches that gave a wrong result. A smaller kernel of the same shape gave the right one."""
    text = Path(__file__).with_name("drifting_lanes.cu").read_text()
    helpers, parameters, body = re.fullmatch(
        r"(.*)__global__ void kernel\((.*?)\) \{(.*)\}\n", text, re.DOTALL
    ).groups()
    declared = {name: type for type, _, name in (each.rpartition(" ") for each in parameters.split(", "))}
    names = "step", "n1", "n2", "n3", "x1", "table", "x2", "total1", "y1"
    sizes = (2, 3, 320, 2, 20352, 192, 4, 8, 194), (2, 5, 321, 1, 20543, 320, 5, 12, 324)
    launches = [Launch((1, row[1], 1), (16, 4, 1), dict(zip(names, row, strict=True))) for row in sizes]
    return Case(4000849, "double", helpers, body, declared, (), launches)


@pytest.mark.parametrize("method", ["launch", "differentiate", "execute_kernel"])
def test_lanes_that_leave_a_loop_of_atomics_early_wait_at_the_next_barrier(method, gpu):
    verdict = check(drifting_lanes(), [Trial(method, launches=2)], gpu)
    assert verdict.kind == "right", verdict.detail


@pytest.mark.parametrize(
    ("work", "counts_threads"),
    [
        ("for (int k = 0; k < t; k++) y[t] += x[k] * x[k];", True),  # atomics in the backward pass
        ("for (int k = 0; k < t; k++) y[t] *= 2;", False),
        ("if (t < 16) y[t] = __shfl_xor_sync(0xffff, x[t], 1);", False),  # the backward pass brings every lane to it
    ],
)
def test_only_a_gradient_whose_lanes_may_drift_counts_each_thread_at_its_barriers(work, counts_threads):
    module = rg.compile(f"""
        __global__ void kernel(double* y, const double* x) {{
          __shared__ double tile[64];
          int t = threadIdx.x;
          tile[t] = x[t];
          __syncthreads();
          y[t] = tile[63 - t];
          {work}
        }}""")
    text = rg.gradient(module.kernel).explain(1, 64, np.zeros(64), np.zeros(64))
    assert ("__barrier_sync(0);" in text, "__syncthreads();" in text) == (counts_threads, not counts_threads)
