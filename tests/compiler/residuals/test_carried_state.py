"""Loops whose threads carry their state together, and loops that the data end, against float64 PyTorch."""

from unittest import mock

import torch
from harness import Launch, assert_near, gradient, normal

import retrograde as rg
from retrograde.plan.plan import LaunchStep
from retrograde.runtime.executor import Replayable

STEPS = 70


def recurrence(source, function):
    arguments = {"y": torch.zeros(2, STEPS, 32), "x": normal(2, STEPS, 32), "steps": STEPS}
    head = "__global__ void k(float* y, const float* x, int steps)"
    kernel = rg.compile(f"{head} {{ int t = threadIdx.x, at = blockIdx.x * steps * 32 + t; {source} }}").k
    return Launch(kernel, "y, x", 2, 32, arguments).expect(lambda given: {"y": torch.stack([*function(given.x)], 1)})


def test_a_matrix_of_state_is_saved_once_a_chunk(device):
    def function(x):
        state = x.new_zeros(2, 16, 32)
        for now in x.unbind(1):
            state = state * now[:, :16, None].sin() + now[:, None]
            yield (state * now[:, 16:, None].sin()).sum(1)

    launch = recurrence(
        """__shared__ float tile[32];
        float state[16] = {};
        for (int step = 0; step < steps; ++step, at += 32) {
          __syncthreads();
          tile[t] = sinf(x[at]);
          __syncthreads();
          float sum = 0;
          for (int j = 0; j < 16; ++j) state[j] = state[j] * tile[j] + x[at], sum += state[j] * tile[16 + j];
          y[at] = sum;
        }""",
        function,
    )
    assert launch.steps("checkpoint", device) == [{"every": 4, "unrolled": 4}]
    launch.check_pullback(device)


def test_shuffles_are_repeated_and_not_saved(device):
    def function(x):
        for now in x.unbind(1):
            yield now * now.sum(1, keepdim=True)

    launch = recurrence(
        """for (int step = 0; step < steps; ++step, at += 32) {
          float sum = x[at];
          for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);
          y[at] = x[at] * sum;
        }""",
        function,
    )
    assert not launch.steps("tape in scratch", device)
    launch.check_pullback(device)


def test_shuffles_under_a_guard_are_repeated_too(device):
    launch = recurrence(
        """if (steps > 0) {
          float sum = x[at];
          for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);
          for (int step = 0; step < steps; ++step, at += 32) y[at] = x[at] * sum;
        }""",
        lambda x: (now * x[:, 0].sum(1, keepdim=True) for now in x.unbind(1)),
    )
    assert launch.steps("repeat shuffles", device)
    launch.check_pullback(device)


def test_a_warp_saves_once_what_all_its_lanes_read(device):
    def function(x):
        total = x.new_ones(2, 1)
        for now in x.unbind(1):
            yield now * total
            total = (total + now[:, :1]).sin()

    launch = recurrence(
        """__shared__ float total;
        if (!t) total = 1;
        for (int step = 0; step < steps; ++step, at += 32) {
          __syncthreads();
          float before = total;
          y[at] = x[at] * before;
          __syncthreads();
          if (!t) total = sinf(before + x[at]);
        }""",
        function,
    )
    launch.check_pullback(device, checked=False)
    report = gradient(launch.kernel, "y, x", device, checked=False).explain(2, 32, *launch.on(device))
    assert f"scratch in all: {2 * STEPS * 4} bytes" in str(report)


def test_lanes_whose_loops_differ_in_length_keep_their_own_places_on_a_tape(device):
    def function(x):
        tile = x.new_ones(2, 32)
        for step, now in enumerate(x.unbind(1)):
            seen = torch.arange(32) < (4 * now[:, :, None].abs()).floor()
            tile = (tile + now.roll(step, 1)).sin()
            yield ((tile[:, None] * now[:, :, None]).sin() * seen).sum(2)

    launch = recurrence(
        """__shared__ float tile[32];
        tile[t] = 1;
        for (int step = 0; step < steps; ++step, at += 32) {
          tile[(t + step) % 32] = sinf(tile[(t + step) % 32] + x[at]);
          __syncthreads();
          float sum = 0;
          for (int j = 0; j < int(4 * fabsf(x[at])); ++j) sum += sinf(tile[j] * x[at]);
          y[at] = sum;
          __syncthreads();
        }""",
        function,
    )
    assert launch.steps("counted", device)
    launch.check_pullback(device, checked=False)


def test_the_forward_of_a_vjp_counts_the_iterations(device):
    """It also keeps the rounding of sums that are made straight into the output."""
    source = """__global__ void k(float* y, const float* x) {
      float v = x[threadIdx.x];
      y[threadIdx.x] = 1;
      while (v > 0.1f) y[threadIdx.x] = y[threadIdx.x] + v * v - v / 3, v *= v;
    }"""

    def function(given):
        v, y = given.x, torch.ones(32)
        for _ in range(20):
            y, v = y + torch.where(v > 0.1, v * v - v / 3, 0), v * v
        return {"y": y}

    arguments = {"y": torch.zeros(32), "x": torch.linspace(0.05, 0.99, 32)}
    launch = Launch(rg.compile(source).k, "y, x", 1, 32, arguments).expect(function)
    values, plain, grad = launch.on(device), launch.on(device), gradient(launch.kernel, "y, x", device)
    backward = grad.vjp(1, 32, *values)
    launch.kernel.launch(1, 32, *plain)
    assert torch.equal(values[0], plain[0])
    with mock.patch.object(Replayable, "_action", autospec=True, side_effect=Replayable._action) as steps:
        assert_near(backward({"y": launch.seeds["y"].to(device)})["x"], launch.truth["x"])
    assert sum(isinstance(call.args[1], LaunchStep) for call in steps.call_args_list) == 1
