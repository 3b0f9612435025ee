"""Attention and products whose factors the kernel first stores in a row, against float64 PyTorch."""

import pytest
import torch
from harness import Launch, assert_near, blocks, gradient, normal

import retrograde as rg
from retrograde.plan.schedule import Override, Overrides

T, D, THREADS = 70, 12, 64
HEAD = """#include <cuda_fp16.h>
__global__ void k(float* y, float* scratch, const float* q, const float* k, const float* v, int n, int d)"""
TILED = {"chooser": Overrides([Override("attend", (("tile", 16),))])}
CONTRACTING = {"chooser": Overrides([Override("contract", (("tile", 32),))])}
KEEPING = {"chooser": TILED["chooser"].with_(Override("keep results", ()))}
SYNC, MAX, SUM = "__syncthreads();", "fmaxf({}, {})", "{} + {}"
BLOCK = "const int i = blockIdx.x, t = threadIdx.x, step = blockDim.x;"
APART = f"{BLOCK} extern __shared__ float s[]; __shared__ float parts[{THREADS}];"
THREAD = "const int i = blockIdx.x * blockDim.x + threadIdx.x, t = 0, step = 1; if (i >= n) return;"
DOT = "float dot = 0; for (int c = 0; c < d; ++c) dot += {}[c] * k[j * d + c];"
CAUSAL = torch.arange(T) <= torch.arange(T)[:, None]


def by_tree(x, join):
    return f"""parts[t] = {x}; {SYNC}
    for (int by = step / 2; by; by /= 2) {{ if (t < by) parts[t] = {join.format("parts[t]", "parts[t + by]")}; {SYNC} }}
    {x} = parts[0]; {SYNC}"""


def by_butterfly(x, join):
    return f"for (int by = 16; by; by /= 2) {x} = {join.format(x, f'__shfl_xor_sync(~0u, {x}, by)')}; __syncwarp();"


def by_each_warp(x, join):
    return f"""{by_butterfly(x, join)} if (t % 32 == 0) parts[t / 32] = {x}; {SYNC}
    {x} = t % 32 < step / 32 ? parts[t % 32] : {"-INFINITY" if join == MAX else 0}; {by_butterfly(x, join)} {SYNC}"""


def alone(x, join):
    return ""


def attention(start, reduced, stop="n", query="(q + i * d)", scored="s[j] = dot;", between="", shift="m"):
    each = f"for (int j = t; j < {stop}; j += step)"
    return f"""{start} float m = -INFINITY, l = 0;
    {each} {{ {DOT.format(query)} {scored} }}
    {each} m = fmaxf(m, s[j]);
    {reduced("m", MAX)} {between}
    {each} l += s[j] = expf(s[j] - {shift});
    {reduced("l", SUM)}
    for (int c = t; c < d; c += step) {{
      float o = 0;
      for (int j = 0; j < {stop}; ++j) o += s[j] * v[j * d + c];
      y[i * d + c] = o / l;
    }}"""


def launch_of(body, rows, block, weights=lambda scores: scores.softmax(1)):
    arrays = {name: normal(T, D, seed=seed) / 2 for seed, name in enumerate("qkv")}
    arguments = {"y": torch.zeros(T, D), "scratch": torch.zeros(T, T), **arrays, "n": T, "d": D}
    kernel, shared = rg.compile(f"{HEAD} {{ {body} }}").k, 4 * (2 * T + D + THREADS)
    launch = Launch(kernel, "y, q, k, v", blocks(T, rows), block, arguments, shared)
    return launch.expect(lambda given: {"y": weights(given.q @ given.k.T) @ given.v})


def causal(scores):
    return scores.masked_fill(~CAUSAL, -torch.inf).softmax(1)


POOL = f"""{BLOCK} extern __shared__ float own[]; float *s = own + d, *parts = s + n;
for (int c = t; c < d; c += step) own[c] = q[i * d + c]; {SYNC}"""
WARPS = """const int i = 2 * blockIdx.x + threadIdx.y, t = threadIdx.x, step = 32;
extern __shared__ float rows[]; float* s = rows + threadIdx.y * n;"""
SPELLINGS = {
    "a block to a row": (attention(APART, by_tree), 1, THREADS),
    "causal": (attention(APART, by_each_warp, stop="i + 1"), 1, THREADS, causal),
    "one pool for the query, the row and the reductions": (attention(POOL, by_tree, query="own"), 1, THREADS),
    "a maximum in a shared variable": (
        attention(APART, by_tree, between=f"__shared__ float top; if (!t) top = m; {SYNC}", shift="top"),
        1,
        THREADS,
    ),
    "a warp to a row": (attention(WARPS, by_butterfly), 2, (32, 2)),
    "a local row": (attention(f"{THREAD} float s[600];", alone), 32, 32),
    "a row in global memory": (attention(f"{THREAD} float* s = scratch + (size_t)i * n;", alone), 32, 32),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_row_of_scores_is_seen_through(name, device):
    launch = launch_of(*SPELLINGS[name])
    steps = [step.name for step in launch.schedule(device, **TILED).steps]
    assert steps.count("attend") == 2 and "cancel shift" in steps
    launch.check_pullback(device, **TILED)


def test_a_vjp_keeps_a_rows_statistics(device):
    launch = launch_of(*SPELLINGS["one pool for the query, the row and the reductions"])
    values, grad = launch.on(device), gradient(launch.kernel, launch.names, device, **KEEPING)
    backward = grad.vjp(launch.grid, launch.block, *values, shared_mem=launch.shared_mem)
    assert_near(values[0], launch.outputs["y"])
    found = backward({"y": launch.seeds["y"].to(device)})
    for name in "qkv":
        assert_near(found[name], launch.truth[name])


def test_a_pass_for_the_totals_joins_the_launch_of_the_weighted_sums(device):
    launch = launch_of(*SPELLINGS["a local row"])
    assert launch.explain(device, **TILED).partition("__global__")[0].count("_attention_") == 1


def test_a_maximum_that_chooses_from_a_row_of_halves(device):
    body = attention(f"{APART} __shared__ __half rounded[{T}];", by_tree, scored="rounded[j] = s[j] = dot;")
    chosen = "{ __half own = -9.f; if (j % 5) own = rounded[j]; m = fmaxf(m, own); }"
    launch = launch_of(body.replace("m = fmaxf(m, s[j]);", chosen), 1, THREADS)
    assert len(launch.steps("attend", device, **TILED)) == 2
    launch.check_pullback(device, **TILED)


def by_thread(scores):
    """Each of the 64 threads subtracts the maximum of its own scores."""
    tops = torch.nn.functional.pad(scores, (0, 2 * THREADS - T), value=-torch.inf).view(T, 2, THREADS).amax(1)
    return (scores - tops.repeat(1, 2)[:, :T]).softmax(1)


KEYS = torch.arange(T)
NEAR_MISSES = {
    "one score is changed afterwards": (
        attention(APART, by_tree, between=f"if (!t) s[n - 2] *= 2; {SYNC}"),
        lambda scores: (scores * (1 + (KEYS == T - 2))).softmax(1),
    ),
    "some scores are left from before": (
        attention(f"{APART} for (int j = t; j < n; j += step) s[j] = 0;", by_tree, scored="if (j % 3) s[j] = dot;"),
        lambda scores: (scores * (KEYS % 3 != 0)).softmax(1),
    ),
    "a sweep is made twice": (
        attention(
            APART, by_tree, between="for (int a = 0; a < d / 6; ++a) for (int j = t; j < n; j += step) s[j] /= 2;"
        ),
        lambda scores: (scores / 4).softmax(1),
    ),
    "the threads' maxima differ": (
        attention(APART, lambda x, join: by_tree(x, join) * (join == SUM)),
        by_thread,
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_row_that_holds_something_else(name, device):
    body, weights = NEAR_MISSES[name]
    launch = launch_of(body, 1, THREADS, weights)
    assert len(launch.steps("attend", device, **TILED)) < 2
    launch.check_pullback(device, **TILED)


def test_a_product_of_a_staged_row(device):
    body = f"""{BLOCK} extern __shared__ float own[];
    for (int c = t; c < d; c += step) own[c] = sinf(q[i * d + c]);
    {SYNC}
    for (int j = t; j < n; j += step) {{ {DOT.format("own")} scratch[i * n + j] = dot; }}"""
    launch = launch_of(body, 1, THREADS)
    launch = Launch(launch.kernel, "scratch, q, k", T, THREADS, launch.arguments, 4 * D)
    launch.expect(lambda given: {"scratch": given.q.sin() @ given.k.T}).check_both(device, **CONTRACTING)
    assert launch.steps("contract", device, **CONTRACTING)
