"""Welford's update and a softmax's shift, reversed as the mathematics that they compute, against float64 PyTorch."""

import pytest
import torch
from harness import Launch, normal

import retrograde as rg

ROWS, N = 3, 96
HEAD = "__global__ void k(float* y, const float* x, int n)"


def launch_of(body, function, threads, length, x=None):
    arguments = {"y": torch.zeros(ROWS, length), "x": normal(ROWS, N) if x is None else x, "n": N}
    kernel = rg.compile(f"{HEAD} {{ int t = threadIdx.x; x += blockIdx.x * n, y += blockIdx.x * {length}; {body} }}").k
    return Launch(kernel, "y, x", ROWS, threads, arguments).expect(lambda given: {"y": function(given.x)})


def moments(x):
    return torch.stack([x.mean(1), x.var(1, correction=0) * x.shape[1]], 1)


STEP = "float step = v - mean; mean += step / count; squares += step * (v - mean);"
WELFORD = {
    "a float count": (
        f"float count = 0; for (int i = 0; i < n; ++i) {{ float v = x[i]; count += 1; {STEP} }}",
        moments,
    ),
    "the loop's counter": (f"for (int i = 0; i < n; ++i) {{ float v = x[i]; int count = i + 1; {STEP} }}", moments),
    "runs of four, and a reciprocal": (
        """int count = 0;
        for (int i = 0; i < n; i += 4)
          for (int j = 0; j < 4; ++j) {
            float v = x[i + j], step = v - mean;
            mean += step * (1.f / ++count), squares += (v - mean) * step;
          }""",
        moments,
    ),
    "some samples only": (
        f"float count = 0; for (int i = 0; i < n; ++i) if (i % 3) {{ float v = x[i]; count += 1; {STEP} }}",
        lambda x: moments(x[:, torch.arange(N) % 3 > 0]),
    ),
    "from a first sample": (
        f"float count = 1; mean = x[0]; for (int i = 1; i < n; ++i) {{ float v = x[i]; count += 1; {STEP} }}",
        moments,
    ),
}


@pytest.mark.parametrize("name", WELFORD)
def test_welfords_update_needs_no_tape(name, device):
    body, function = WELFORD[name]
    launch = launch_of(f"float mean = 0, squares = 0; {body} y[0] = mean, y[1] = squares;", function, 1, 2)
    steps = {step.name for step in launch.schedule(device).steps}
    assert "moments" in steps and not steps & {"tape in scratch", "tape in registers"}
    launch.check_pullback(device)


def test_a_moving_average_is_no_mean(device):
    def function(x):
        mean = squares = torch.zeros(ROWS)
        for v in x.T:
            mean, squares = mean + (v - mean) / 4, squares + (v - mean) ** 2 * 3 / 4
        return torch.stack([mean, squares], 1)

    body = f"for (int i = 0; i < n; ++i) {{ float v = x[i], count = 4; {STEP} }}"
    launch = launch_of(f"float mean = 0, squares = 0; {body} y[0] = mean, y[1] = squares;", function, 1, 2)
    assert not launch.steps("moments", device)
    launch.check_pullback(device)


SOFTMAX = """float top = -INFINITY, total = 0;
for (int i = t; i < n; i += 32) top = top > x[i] ? top : x[i];
for (int by = {}; by; by /= 2) {{ float other = __shfl_xor_sync(~0u, top, by); top = top < other ? other : top; }}
for (int i = t; i < n; i += 32) total += expf(x[i] - top);
for (int by = 16; by; by /= 2) total += __shfl_xor_sync(~0u, total, by);
for (int i = t; i < n; i += 32) y[i] = {};"""


def shifted(x):
    return (x - x.amax(1, keepdim=True)).exp()


def under_each_half_warps_maximum(x):
    weights = (x.view(ROWS, 3, 2, 16) - x.view(ROWS, 3, 2, 16).amax((1, 3), keepdim=True)).exp().view(ROWS, N)
    return weights / weights.sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("result", "function"),
    [("expf(x[i] - top) / total", lambda x: x.softmax(1)), ("x[i] - top - logf(total)", lambda x: x.log_softmax(1))],
)
def test_a_maximum_that_cancels_has_no_reverse(result, function, device):
    launch = launch_of(SOFTMAX.format(16, result), function, 32, N, (2 * normal(ROWS, N)).round())
    assert launch.steps("cancel shift", device) and not launch.steps("winners", device)
    launch.check_pullback(device)


@pytest.mark.parametrize(
    ("first_step", "result", "function"),
    [
        (16, "expf(x[i] - top) / (total + 1)", lambda x: shifted(x) / (shifted(x).sum(1, keepdim=True) + 1)),
        (16, "x[i] - logf(total)", lambda x: x - shifted(x).sum(1, keepdim=True).log()),
        (8, "expf(x[i] - top) / total", under_each_half_warps_maximum),
    ],
)
def test_one_that_does_not_keeps_its_slope(first_step, result, function, device):
    launch = launch_of(SOFTMAX.format(first_step, result), function, 32, N)
    assert not launch.steps("cancel shift", device)
    launch.check_pullback(device)
