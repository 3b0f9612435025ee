"""Generated code reads as a person's would, and is still the kernel that runs."""

import re

import pytest
import torch
from harness import assert_near, normal

import retrograde as rg

from .pins.full_size import BENCHMARKS, pullback_of
from .pins.h100 import h100

NORMALISE = """\
__global__ void k(float* y, const float* x, float* total, float floor, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float length = sqrtf(x[2 * i] * x[2 * i] + x[2 * i + 1] * x[2 * i + 1]);
  if (length > floor) {
    y[i] = x[2 * i] / length;
  }
}
"""
BLOCK_SUM = """\
__global__ void k(float* y, const float* x, float scale) {
  float sum = x[threadIdx.x] * scale;
  for (int d = 16; d > 0; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
  y[threadIdx.x] = sum * sum;
}
"""


def body(source):
    return source[source.index("__global__") :]


def test_names_conditions_and_lines_are_the_users():
    text = body(rg.gradient(rg.compile(NORMALISE).k, "y, x").source)
    assert re.search(r"(?s)// line 4\n[^/]*const float length = sqrtf.*// line 5\n[^/]*if \(length > floor\)", text)
    assert "d_length" in text


def test_a_warp_sum_is_one_call(device):
    grad, x, seed = rg.gradient(rg.compile(BLOCK_SUM).k, "y, x, scale"), normal(32), normal(32, seed=1)
    assert "sum = rg_warp_sum(sum" in body(grad.source)
    assert "__shfl" not in body(grad.source)
    found = grad.pullback(1, 32, torch.zeros(32, device=device), x.to(device), 0.5, seeds={"y": seed.to(device)})
    assert_near(found["x"], (0.5 * x.sum() * seed.sum()).expand(32))
    assert_near(found["scale"], x.sum() ** 2 * seed.sum())


def test_variables_that_trade_places(device):
    """The printer lets values share a variable, which must wait until its old value has been read."""
    source = """
        __global__ void k(float* y, const float* x, int n) {
          float a = x[0], b = x[1], c = x[2];
          for (int i = 0; i < n; ++i) {
            float old = a;
            a = b;
            if (i % 2) b = c * old; else b += old;
            c = old + a;
          }
          y[0] = a + 2 * b + 3 * c;
        }"""
    x, kernel = normal(3), rg.compile(source).k
    leaf = x.double().requires_grad_()
    a, b, c = leaf
    for i in range(5):
        a, b, c = b, c * a if i % 2 else b + a, a + b
    (a + 2 * b + 3 * c).backward()
    y = torch.ones(1, device=device)
    assert_near(rg.gradient(kernel, "y, x").pullback(1, 1, y, x.to(device), 5, seeds={"y": y})["x"], leaf.grad)
    kernel.launch(1, 1, y, x.to(device), 5)
    assert_near(y, a + 2 * b + 3 * c)


@pytest.mark.parametrize("name", [name for name in BENCHMARKS if name.startswith(("workloads", "field"))])
def test_a_benchmark_has_no_clutter_and_loads_back(name):
    pullback = pullback_of(name)
    with h100() as device:
        pullback()
        texts = [step.text for step in device.steps if step.kind == "launch"]
    assert any("// line " in text for text in texts)
    for text in texts:
        assert not re.search(r"\bt\d+ =|\b0u \* |\* 0u\b", body(text))
        assert not re.search(r"atomicAdd\([^;]*, [^;,]*\? [^;?]* : 0\.0f\);", body(text))
        assert not re.search(r"const \w+ [a-z_]+_\d+ = [a-z_]+(_\d+)?;", body(text))
    source = pullback.func.__self__.source
    module = rg.compile(source)
    for kernel in re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", source):
        assert module[kernel]
