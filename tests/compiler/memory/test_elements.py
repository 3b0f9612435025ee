"""Outputs that a thread sets and then updates, and grid-stride loops that it may leave, against float64 PyTorch."""

import pytest
import torch
from harness import Launch, normal

import retrograde as rg

N, K = 200, 5
HEAD = "__global__ void k(float* y, const float* x, int n, int m)"
EACH = "for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)"


def launch_of(body, function, width=1, blocks=2):
    arguments = {"y": torch.zeros(N, width), "x": normal(N, K), "n": N, "m": K}
    kernel = rg.compile(f"{HEAD} {{ {EACH} {{ const float* row = x + i * m; {body} }} }}").k
    return Launch(kernel, "y, x", blocks, 32, arguments).expect(lambda given: {"y": function(given.x, given.y)})


def clamped_sum(x, _):
    total = torch.zeros_like(x[:, 0])
    for column in x.T:
        total = (total + column).clamp(min=-0.5)
    return total[:, None]


@pytest.mark.parametrize("same", ["i", "i % n", "(i + n) % n"])
def test_an_element_may_be_updated_under_any_name(same, device):
    body = f"y[i] = 0; for (int j = 0; j < m; ++j) {{ y[i] += row[j]; y[{same}] = fmaxf(y[i], -0.5f); }}"
    launch = launch_of(body, clamped_sum)
    launch.check(device)
    assert bool(launch.steps("private copy", device)) == (same != "i")


def test_neighbouring_elements_are_held_side_by_side(device):
    body = """y[2 * i] = 1, y[2 * i + 1] = 0;
    for (int j = 0; j < m; ++j) y[2 * i] *= row[j], y[2 * i + 1] += y[2 * i];"""
    launch = launch_of(body, lambda x, _: torch.stack([x.prod(1), x.cumprod(1).sum(1)], 1), width=2)
    launch.check(device)
    assert not launch.steps("private copy", device)


@pytest.mark.parametrize("blocks", [1, 2, 7])
def test_a_thread_that_leaves_a_grid_stride_loop_skips_its_later_elements(blocks, device):
    def expected(x, y):
        rounds = (x[:, 0] <= 1).split(32 * blocks)
        going = torch.nn.utils.rnn.pad_sequence(rounds, batch_first=True).cumprod(0).flatten()[:N]
        return torch.where(going[:, None] > 0, x[:, 1:2].sin(), y)

    launch = launch_of("if (row[0] > 1) break; y[i] = sinf(row[1]);", expected, blocks=blocks)
    launch.check(device)
    assert "atomicAdd" not in str(launch.explain(device))
