"""`vjp`: its launch, what it keeps, and its gradients against float64 PyTorch."""

import functools
import gc
from unittest import mock

import numpy as np
import pytest
import torch
from harness import assert_near, gradient, integers, normal

import retrograde as rg
from retrograde.runtime.device import CPU, get_device

SOURCE = """
__constant__ float gain;
__global__ void square(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x] * gain; }
__global__ void sine(float* y, const float* x) { y[threadIdx.x] = sinf(x[threadIdx.x]); }
__global__ void sine_in_place(float* x, float* total) {
  total[threadIdx.x] += x[threadIdx.x];
  x[threadIdx.x] = sinf(x[threadIdx.x]);
}
__global__ void nearest(float* y, float* spread, int* winner, const float* a, const float* b, int m) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, at = 0;
  float best = 1e30f, sum = 0;
  for (int j = 0; j < m; ++j) {
    float d = (a[i] - b[j]) * (a[i] - b[j]);
    if (d < best) best = d, at = j;
  }
  for (int j = 0; j < 20; ++j) sum += a[i] * b[j];
  y[i] = best, winner[i] = at, spread[i] = sinf(sum);
}
__global__ void row_norms(float* y, const float* x, int rows, int columns) {
  for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    float squares = 0;
    for (int c = threadIdx.x; c < columns; c += 32) squares += expf(x[row * columns + c]);
    for (int by = 16; by; by /= 2) squares += __shfl_xor_sync(~0u, squares, by);
    if (threadIdx.x == 0) y[row] = logf(squares);
  }
}
__global__ void compact(float* y, int* source, int* count, const float* x, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    if (x[i] > 0) {
      int at = atomicAdd(count, 1);
      y[at] = x[i] * x[i], source[at] = i;
    }
}
__global__ void compact_by_block(float* y, int* source, int* count, const float* x, int n) {
  __shared__ int found, first;
  int i = blockIdx.x * blockDim.x + threadIdx.x, at = -1;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  if (i < n && x[i] > 0) at = atomicAdd(&found, 1);
  __syncthreads();
  if (threadIdx.x == 0) first = atomicAdd(count, found);
  __syncthreads();
  if (at >= 0) y[first + at] = x[i] * x[i], source[first + at] = i;
}
__global__ void work_queue(float* y, int* next, const float* x, int n) {
  for (int i = atomicAdd(next, 1); i < n; i = atomicAdd(next, 1)) y[i] = x[i] * threadIdx.x;
}
// Its state lies in an array, so its loop cannot run again from a checkpoint, and must be counted.
__global__ void iterate(float* y, const float* x, const int* steps) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float v[2] = {x[i], 0};
  for (int k = 0; k < steps[i]; ++k) v[(k + 1) % 2] = v[k % 2] + 0.001f * sinf(v[k % 2]);
  y[i] = v[steps[i] % 2];
}
"""


@functools.cache
def module():
    return rg.compile(SOURCE)


def truth(function, inputs, seeds):
    leaves = [value.detach().cpu().double().requires_grad_() for value in inputs]
    outputs = function(*leaves)
    return outputs, torch.autograd.grad(outputs, leaves, [seed.cpu().double() for seed in seeds])


def test_it_launches_and_the_backward_can_be_repeated_even_after_an_error(device):
    x, y, seed = (normal(8, seed=n).to(device) for n in range(3))
    backward = rg.gradient(module().sine).vjp(1, 8, y, x)
    assert_near(y, x.sin())
    assert backward.saved_bytes == 0
    with pytest.raises(rg.ArgumentError, match="not a named output"):
        backward({"z": seed})
    for _ in range(2):
        assert_near(backward({"y": seed})["x"], seed * x.cos())
    assert not backward({})["x"].any()


def test_only_what_is_overwritten_and_needed_is_copied(device):
    x, total, seed = (normal(8, seed=n).to(device) for n in range(3))
    before = x.clone()
    backward = rg.gradient(module().sine_in_place).vjp(1, 8, x, total)
    assert backward.saved_bytes == x.nbytes
    assert_near(backward({"x": seed, "total": 2 * seed})["x"], seed * (before.cos() + 2))
    assert_near(x, before.sin())


def test_one_array_for_two_parameters(device):
    x, seed = normal(8).to(device), normal(8, seed=1).to(device)
    before = x.clone()
    backward = rg.gradient(module().sine).vjp(1, 8, x, x)
    assert_near(x, before.sin())
    assert_near(backward({"y": seed})["x"], seed * before.cos())


def test_a_variable_keeps_the_value_that_the_launch_saw():
    x, y = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    module()["gain"] = 3.0
    backward = rg.gradient(module().square, "y, x").vjp(1, 4, y, x)
    module()["gain"] = 100.0
    assert backward({"y": np.ones(4, np.float32)})["x"].tolist() == [0, 6, 12, 18]


def test_an_empty_grid_leaves_each_array_as_it_was():
    x, seed = normal(8), normal(8, seed=1)
    assert torch.equal(rg.gradient(module().sine_in_place).vjp(0, 8, x, x.clone())({"x": seed})["x"], seed)


def test_a_limit_that_is_too_tight_is_an_error_before_the_launch():
    x = normal(8)
    with pytest.raises(rg.ArgumentError, match="needs at least 32"):
        rg.gradient(module().sine_in_place, scratch_limit=16).vjp(1, 8, x, torch.zeros(8))
    assert torch.equal(x, normal(8))


def test_what_was_kept_is_freed_with_the_backward():
    cpu, freed = get_device(CPU), []
    allocate = cpu.allocate

    def watched(nbytes, stream):
        address, free = allocate(nbytes, stream)
        return address, lambda address: (freed.append(nbytes), free(address))

    with mock.patch.object(cpu, "allocate", watched):
        backward = rg.gradient(module().sine_in_place).vjp(1, 8, normal(8), torch.zeros(8))
    gc.disable()
    try:
        assert not freed
        del backward
        assert freed == [32]
    finally:
        gc.enable()


@pytest.mark.parametrize("limit", [None, 600])
def test_winners_and_sums_are_kept_if_there_is_room_and_serve_any_seeds(device, limit):
    a, b, *seeds = (normal(size, seed=n).to(device) for n, size in enumerate([64, 500, 64, 64]))
    y, spread, winner = torch.zeros_like(a), torch.zeros_like(a), torch.zeros_like(a, dtype=torch.int32)
    grad = gradient(module().nearest, "y, spread, a, b", device, scratch_limit=limit)
    backward = grad.vjp(2, 32, y, spread, winner, a, b, 500)
    assert (backward.saved_bytes > 0) == (limit is None)

    def nearest(a, b):
        return ((a[:, None] - b) ** 2).min(1).values, (a * b[:20].sum()).sin()

    for given in ({"y": seeds[0], "spread": seeds[1]}, {"y": seeds[0]}):
        outputs, wanted = truth(nearest, [a, b], [given.get(name, 0 * a) for name in ("y", "spread")])
        found = backward(given)
        assert_near(torch.cat([found["a"], found["b"]]), torch.cat(wanted))
    assert_near(torch.cat([y, spread]), torch.cat(outputs))
    assert torch.equal(winner.long(), (a[:, None] - b).abs().argmin(1))


def test_each_row_of_a_grid_stride_loop_keeps_its_own_sum(device):
    x, y, seed = normal(7, 600).to(device), torch.zeros(7, device=device), normal(7, seed=1).to(device)
    backward = gradient(module().row_norms, "y, x", device).vjp(3, 32, y, x, 7, 600)
    assert 0 < backward.saved_bytes < x.nbytes / 10
    outputs, (wanted,) = truth(lambda x: [x.logsumexp(1)], [x], [seed])
    assert_near(y, outputs[0])
    assert_near(backward({"y": seed})["x"], wanted)


@pytest.mark.parametrize(("name", "grid"), [("compact", 2), ("compact_by_block", 7)])
def test_a_counter_is_recorded_and_pullback_says_to_use_vjp(device, name, grid):
    x, seed = normal(200).to(device), normal(210, seed=1).to(device)
    y, source = torch.zeros_like(seed), torch.zeros(210, dtype=torch.int32, device=device)
    count = torch.tensor([10], dtype=torch.int32, device=device)
    grad, launch = rg.gradient(module()[name]), (grid, 32, y, source, count, x, 200)
    with pytest.raises(rg.SourceError, match=r"(?s)atomicAdd depends on the order.*Use vjp"):
        grad.pullback(*launch, seeds={"y": seed})
    backward = grad.vjp(*launch)
    filled = slice(10, int(count))
    chosen = source[filled].long()
    assert sorted(chosen.tolist()) == (x > 0).nonzero().flatten().tolist()
    for check in False, True:
        wanted = torch.zeros_like(x).index_put((chosen,), 2 * x[chosen] * seed[filled])
        assert_near(backward({"y": seed}, check=check)["x"], wanted)


def test_a_counter_in_a_loop_of_unknown_length_is_refused_before_the_launch():
    y, counter = torch.zeros(8), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(rg.SourceError, match="data decide how often"):
        rg.gradient(module().work_queue).vjp(1, 4, y, counter, normal(8), 8)
    assert not counter.any()


def test_check_finds_a_fault_in_what_was_overwritten():
    root = rg.compile("__global__ void root(float* x) { x[threadIdx.x] = sqrtf(x[threadIdx.x]) + 1; }").root
    backward = rg.gradient(root).vjp(1, 2, torch.tensor([4.0, 0.0]))
    with pytest.raises(rg.Error, match="sqrtf"):
        backward({"x": torch.ones(2)}, check=True)


def iterated(x, steps):
    for k in range(int(steps.max())):
        x = torch.where(k < steps, x + 0.001 * x.sin(), x)
    return [x]


def by_vjp(y, x, steps):
    backward = rg.gradient(module().iterate).vjp(8, 32, y, x, steps)
    return lambda seed: backward({"y": seed})["x"]


def by_autograd(y, x, steps):
    x = x.clone().requires_grad_()
    y = rg.torch.function(module().iterate, outputs={"y": lambda a: 256}, launch=lambda a: (8, 32))(x, steps)
    return lambda seed: torch.autograd.grad(y, x, seed)[0]


@pytest.mark.parametrize("forward", [by_vjp, by_autograd])
def test_each_backward_pass_has_its_own_count_without_waiting_for_the_stream(device, forward):
    x, y, seed = (each.to(device) for each in (normal(256), torch.zeros(256), normal(256, seed=1)))
    backend = get_device(CPU if device == "cpu" else 0)
    lengths = [integers(most, 256).to(device) for most in (3000, 2, 100)]
    passes = [forward(y, x, steps) for steps in lengths]
    with mock.patch.object(backend, "read", side_effect=AssertionError("it waited")):
        found = [backward(seed) for backward in passes]
    for d_x, steps in zip(found, lengths, strict=True):
        assert_near(d_x, truth(functools.partial(iterated, steps=steps.cpu()), [x], [seed])[1][0])
    del passes
    gc.collect()
    assert not backend.sent_counts


def test_a_backward_pass_returns_while_later_work_still_runs(gpu):
    x, y, seed, steps = (each.to(gpu) for each in (normal(256), normal(256), normal(256, seed=1), integers(50, 256)))
    by_vjp(y, x, steps)(seed)  # compiles
    backward, later = by_vjp(y, x, steps), torch.cuda.Event()
    torch.cuda._sleep(4_000_000_000)
    later.record()
    found = backward(seed)
    assert not later.query()
    assert_near(found, truth(functools.partial(iterated, steps=steps.cpu()), [x], [seed])[1][0])


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_capture_reads_no_count_and_fewer_blocks_run_if_its_guess_is_short(deterministic):
    """The CPU stands in for a capturing stream. Had it read the count, the last call would not trap."""
    x, y, seed, cpu = normal(256), torch.zeros(256), normal(256, seed=1), get_device(CPU)
    grad = gradient(module().iterate, "y, x", "cpu", deterministic=deterministic, transforms=frozenset({"queue"}))
    with (
        mock.patch.object(cpu, "is_capturing", return_value=True),
        mock.patch("retrograde.runtime.cpu.backend.CpuKernel.resident_blocks", return_value=4),
    ):
        for most in 100, 500, 1000:
            steps = integers(most, 256)
            found = grad.vjp(8, 32, y, x, steps)({"y": seed})["x"]
            assert_near(found, truth(functools.partial(iterated, steps=steps), [x], [seed])[1][0])
        with pytest.raises(rg.Error, match="trap"):
            grad.vjp(8, 32, y, x, integers(2000, 256))({"y": seed})


def test_a_step_with_a_loop_that_data_decide_replays_from_a_cuda_graph(gpu):
    x, y, seed, steps = (
        each.to(gpu) for each in (normal(4096), normal(4096), normal(4096, seed=1), integers(50, 4096))
    )
    grad, graph = rg.gradient(module().iterate), torch.cuda.CUDAGraph()
    grad.vjp(32, 128, y, x, steps)({"y": seed})
    with torch.cuda.graph(graph):
        found = grad.vjp(32, 128, y, x, steps)({"y": seed})["x"]
    steps.copy_(integers(600, 4096))
    graph.replay()
    assert_near(found, truth(functools.partial(iterated, steps=steps.cpu()), [x], [seed])[1][0])
