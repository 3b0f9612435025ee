"""Loops whose length the data decide: their tapes hold a window of iterations, so nothing counts them beforehand."""

import functools
import re
from unittest import mock

import pytest
import torch
from harness import LARGE, Launch, assert_near, gradient, integers, normal

import retrograde as rg
from retrograde.runtime.device import CPU, get_device

SOURCE = """
#define KERNEL(name) __global__ void name(float* y, const float* x, const float* w, const int* steps)
#define START const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t; float v = x[i];
__device__ float step(float v, float by) { return v + 0.02f * sinf(v * by); }

KERNEL(plain) {
  START
  for (int k = 0; k < steps[i]; ++k) v = step(v, w[k % 64]);
  y[i] = v;
}
KERNEL(until) {
  START
  long long k = 0;
  if (steps[i] > 0) do v = step(v, w[k % 64]); while (++k * k < steps[i] * steps[i]);
  y[i] = v;
}
KERNEL(nested) {
  START
  for (int k = 0; k < steps[i]; k += 20)
    for (int j = 0; j < steps[i] - k && j * j < 400; ++j) v = step(v, w[(k + j) % 64]);
  y[i] = v;
}
KERNEL(in_batches) {
  START
  __shared__ float tile[8];
  bool done = steps[i] == 0;
  for (int start = 0; start < steps[blockDim.x * gridDim.x]; start += 8) {
    if (__syncthreads_and(done)) break;
    if (t < 8) tile[t] = w[(start + t) % 64];
    __syncthreads();
    for (int j = 0; !done && j < 8; ++j) v = step(v, tile[j]), done = start + j + 1 == steps[i];
  }
  y[i] = v;
}
KERNEL(through_an_array) {
  START
  float ring[3] = {v, v, v};
  for (int k = 0; k < steps[i]; ++k) v = ring[(k + 1 + i) % 3] = step(ring[(k + i) % 3], w[k % 64]);
  y[i] = v;
}
"""
THREADS = 128


@functools.cache
def module():
    return rg.compile(SOURCE)


def stepped(a):
    v = a.x
    for k in range(int(a.steps[:-1].max())):
        v = torch.where(k < a.steps[:-1], v + 0.02 * (v * a.w[k % 64]).sin(), v)
    return {"y": v}


def launch_of(name, most, names="y, x, w"):
    steps = torch.cat([integers(most, THREADS), torch.tensor([10_000], dtype=torch.int32)])
    arguments = {"y": torch.zeros(THREADS), "x": normal(THREADS), "w": normal(64, seed=1), "steps": steps}
    return Launch(module()[name], names, 2, THREADS // 2, arguments).expect(stepped)


def pullback(grad, launch, device):
    return grad.pullback(launch.grid, launch.block, *launch.on(device), seeds={"y": launch.seeds["y"].to(device)})


def scratch_of(grad, launch, device):
    report = grad.explain(launch.grid, launch.block, *launch.on(device))
    return int(re.search(r"scratch in all: ([\d,]+)", report)[1].replace(",", ""))


def names_of(launch, device, **options):
    return {step.name for step in launch.schedule(device, **options).steps}


@pytest.mark.parametrize("name", ["plain", "until", "nested", "in_batches"])
def test_a_first_call_is_right_far_beyond_its_window(name, device):
    launch = launch_of(name, 700)
    launch.check_both(device)
    assert names_of(launch, device) & {"window", "counted"} == {"window"}


def test_threads_that_were_jammed_share_their_windows(device):
    launch = launch_of("until", 300)
    launch.check_pullback(device, **LARGE)
    assert {"window", "coarsen"} <= names_of(launch, device, **LARGE)


def test_the_window_follows_the_lengths_of_recent_calls(device):
    short, long = launch_of("until", 8), launch_of("until", 1000)
    grad = gradient(long.kernel, long.names, device, checked=False)
    least = scratch_of(grad, long, device)
    assert_near(pullback(grad, long, device)["x"], long.truth["x"])
    assert 900 * THREADS * 4 < scratch_of(grad, long, device) - least < 1100 * THREADS * 4
    for _ in range(20):
        assert_near(pullback(grad, short, device)["x"], short.truth["x"])
    assert scratch_of(grad, long, device) == least


def test_the_length_of_the_window_changes_no_bit_of_what_a_thread_owns(device):
    own = rg.compile("""__global__ void own(float* y, const float* x, const float* w, const int* steps) {
      float v = x[threadIdx.x];
      for (int k = 0; k < steps[threadIdx.x]; ++k) if (v < 9) v += 0.02f * sinf(v * w[threadIdx.x]);
      y[threadIdx.x] = v;
    }""").own
    grad, call = rg.gradient(own), [each.to(device) for each in (normal(64), normal(64), normal(64, seed=1))]
    call, seeds = [*call, integers(500, 64).to(device)], {"y": normal(64, seed=2).to(device)}
    first, second = ({name: d.cpu() for name, d in grad.pullback(1, 64, *call, seeds=seeds).items()} for _ in "12")
    assert first["w"].any() and all(torch.equal(first[name], second[name]) for name in "xw")


def test_a_long_loop_leaves_room_for_every_block():
    launch, limit, cpu = launch_of("plain", 8), 256 << 20, get_device(CPU)
    grad = gradient(launch.kernel, launch.names, "cpu", checked=False, scratch_limit=limit)
    with mock.patch.object(cpu, "send", lambda word, *_: setattr(word, "value", 10**9)):
        pullback(grad, launch, "cpu")
    with mock.patch("retrograde.runtime.cpu.backend.CpuKernel.resident_blocks", return_value=2):
        assert "plain_backward<<<(2, 1, 1)" in grad.explain(launch.grid, launch.block, *launch.on("cpu"))
    assert limit // 4 < scratch_of(grad, launch, "cpu") <= limit


@pytest.mark.parametrize(
    ("name", "options"),
    [("through_an_array", {}), ("plain", {"deterministic": True}), ("plain", {"scratch_limit": 100_000})],
    ids=["it cannot run again", "deterministic", "a tight limit"],
)
def test_any_other_loop_is_counted(name, options, device):
    launch = launch_of(name, 100)
    launch.check_pullback(device, **options)
    assert names_of(launch, device, **options) & {"window", "counted"} == {"counted"}


@pytest.mark.parametrize("name", ["plain", "in_batches"])
def test_a_whole_step_returns_while_earlier_work_still_runs(name, gpu):
    launch, earlier = launch_of(name, 700), torch.cuda.Event()
    grad, call, seeds = rg.gradient(launch.kernel), (2, 64, *launch.on(gpu)), {"y": launch.seeds["y"].to(gpu)}
    grad.vjp(*call)(seeds), grad.pullback(*call, seeds=seeds)  # these compile
    torch.cuda._sleep(4_000_000_000)
    earlier.record()
    found = grad.vjp(*call)(seeds), grad.pullback(*call, seeds=seeds)
    assert not earlier.query()
    for gradients in found:
        assert_near(gradients["w"], launch.truth["w"])


@pytest.mark.parametrize("name", ["plain", "in_batches"])
@pytest.mark.parametrize("method", ["vjp", "pullback"])
def test_a_cuda_graph_is_right_for_loops_far_longer_than_it_was_captured_with(name, method, gpu):
    short, long, graph = launch_of(name, 5), launch_of(name, 900), torch.cuda.CUDAGraph()
    grad, call, seeds = rg.gradient(long.kernel), (2, 64, *short.on(gpu)), {"y": long.seeds["y"].to(gpu)}

    def step():
        return grad.vjp(*call)(seeds) if method == "vjp" else grad.pullback(*call, seeds=seeds)

    step()
    with torch.cuda.graph(graph):
        found = step()
    call[-1].copy_(long.arguments["steps"])
    graph.replay()
    assert_near(found["w"], long.truth["w"])
