"""Each thread meets each element of a tile, so a warp's lanes add to one adjoint at once. Against float64 PyTorch."""

import pytest
import torch
from harness import Launch, blocks, normal

import retrograde as rg
from retrograde.plan.schedule import TRANSFORMS

SOURCE = """
__global__ void k(float* y, const float* x, const float* w, int n, int m) {{
  __shared__ float tile[{threads}];
  const int t = threadIdx.x, i = blockIdx.x * {threads} + t;
  const float own = i < n ? x[i] : 0;
  float sum = 0;
  for (int start = 0; start < m; start += {threads}) {{
    tile[t] = start + t < m ? w[start + t] : 0;
    __syncthreads();
    for (int j = 0; j < {count}; ++j) {{ const float d = tile[{slot}] - own; {step} }}
    __syncthreads();
  }}
  if (i < n) y[i] = sum;
}}"""
FORCE = "d * rsqrtf(d * d + 1) * sinf(d)"


def force(d):
    return d * (d * d + 1).rsqrt() * d.sin()


def pairs(truth, threads=64, m=128, count="{threads}", slot="j", step=f"sum += {FORCE};", x=None):
    """`truth` takes the differences, by thread and by element. The last warp has idle lanes."""
    text = SOURCE.format(threads=threads, count=count.format(threads=threads), slot=slot, step=step)
    arguments = {"y": normal(100), "x": normal(100, seed=1) if x is None else x, "w": normal(m, seed=2)}
    launch = Launch(rg.compile(text).k, "y, x, w", blocks(100, threads), threads, arguments | {"n": 100, "m": m})
    return launch.expect(lambda a: {"y": truth(a.w - a.x[:, None])})


@pytest.mark.parametrize(
    "options",
    [{}, {"threads": 32}, {"m": 109, "count": "min({threads}, m - start)"}, {"slot": "63 - j"}],
    ids=["whole tiles", "one warp", "a ragged tile", "backwards"],
)
def test_lanes_pass_each_sum_round(options, device):
    launch = pairs(lambda d: force(d).sum(1), **options)
    launch.check_both(device)
    assert launch.steps("rotate", device)


def test_without_it_each_element_gathers_its_terms(device):
    launch, options = pairs(lambda d: force(d).sum(1)), {"transforms": frozenset(TRANSFORMS) - {"rotate"}}
    launch.check_pullback(device, **options)
    assert launch.steps("gather", device, **options)


def test_a_warp_goes_round_again_if_one_lane_has_a_dead_term_that_is_not_finite(device):
    """Where `expf` overflows, its infinite slope meets an adjoint of zero."""
    x = normal(100, seed=1).index_fill(0, torch.tensor([37]), -200)
    launch = pairs(lambda d: (d.sin() * (-d).sigmoid()).sum(1), step="sum += sinf(d) * (1 / (1 + expf(d)));", x=x)
    launch.check_pullback(device)
    assert launch.steps("rotate", device)


NEAR_MISSES = {
    "the order matters": (
        {"step": f"sum = 0.9f * sum + {FORCE};"},
        lambda d: (force(d) * 0.9 ** torch.arange(127, -1, -1, dtype=d.dtype)).sum(1),
    ),
    "a warp is not full": ({"threads": 48, "m": 96}, lambda d: force(d).sum(1)),
    "lanes take different elements": ({"slot": "(j + t) % 64"}, lambda d: force(d).sum(1)),
    "lanes stop at different elements": (
        {"count": "t"},
        lambda d: (force(d) * (torch.arange(128) % 64 < torch.arange(100)[:, None] % 64)).sum(1),
    ),
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_a_near_miss_keeps_its_order(miss, device):
    options, truth = NEAR_MISSES[miss]
    launch = pairs(truth, **options)
    launch.check_pullback(device)
    assert not launch.steps("rotate", device)
