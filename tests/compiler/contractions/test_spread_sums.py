"""Products and attention whose sums lie in the output, or in parts among lanes, against float64 PyTorch."""

import pytest
import torch
from harness import LARGE, Launch, assert_near, blocks, gradient, normal

import retrograde as rg
from retrograde.plan.schedule import Override, Overrides

M, N, K = 18, 20, 70
HEAD = "__global__ void k(float* y, const float* a, const float* b, int M, int N, int K)"
TERM = "a[m * K + k] * b[k * N + n]"
ELEMENT = "int i = blockIdx.x * blockDim.x + threadIdx.x, m = i / N, n = i % N; if (m >= M) return;"
ROW = "int m = blockIdx.x * blockDim.x + threadIdx.x; if (m >= M) return;"
EACH = "for (int n = 0; n < N; ++n)"
WARP = f"""int w = blockIdx.x * 2 + threadIdx.x / 32, lane = threadIdx.x % 32, m = w / N, n = w % N; float s = 0;
if (m < M) for (int k = lane; k < K; k += 32) s += {TERM};"""
DOWN = "for (int by = 16; by; by /= 2) s += __shfl_down_sync(~0u, s, by);"
BLOCK = f"""__shared__ float parts[64]; int t = threadIdx.x, m = blockIdx.x / N, n = blockIdx.x % N; float s = 0;
for (int k = t; k < K; k += 64) s += {TERM};"""


def launch_of(body, threads, truth):
    arguments = {"y": normal(M, N), "a": normal(M, K, seed=1), "b": normal(K, N, seed=2), "M": M, "N": N, "K": K}
    kernel = rg.compile(f"{HEAD} {{ {body} }}").k
    return Launch(kernel, "y, a, b", blocks(threads, 64), 64, arguments).expect(lambda given: {"y": truth(given)})


def product(given):
    return given.a @ given.b


def lane_sums(given, lanes):
    return (given.a * torch.isin(torch.arange(K) % 32, lanes)) @ given.b


SPELLINGS = {
    "added to the output": (
        f"{ELEMENT} for (int k = 0; k < K; ++k) y[i] += {TERM};",
        M * N,
        lambda given: given.y + product(given),
    ),
    "added to it under a mask": (
        f"{ELEMENT} for (int k = 0; k < K; ++k) if (k < m) y[i] += {TERM};",
        M * N,
        lambda given: given.y + given.a.tril(-1) @ given.b,
    ),
    "a row that is set, added to and changed": (
        f"""{ROW} {EACH} y[m * N + n] = 0;
        for (int k = 0; k < K; ++k) {EACH} y[m * N + n] += {TERM};
        {EACH} y[m * N + n] = tanhf(y[m * N + n] / 8);""",
        M,
        lambda given: (product(given) / 8).tanh(),
    ),
    "a warp to an element": (
        f"{WARP} {DOWN} if (m < M && !lane) y[w] = tanhf(s / 8);",
        M * N * 32,
        lambda given: (product(given) / 8).tanh(),
    ),
    "a block to an element": (
        f"""{BLOCK} parts[t] = s; __syncthreads();
        for (int by = 32; by; by /= 2) {{ if (t < by) parts[t] += parts[t + by]; __syncthreads(); }}
        if (!t) y[blockIdx.x] = parts[0];""",
        M * N * 64,
        product,
    ),
    "a block's warps": (
        f"""{BLOCK} {DOWN} if (t % 32 == 0) parts[t / 32] = s; __syncthreads();
        if (!t) {{ for (int w = 1; w < blockDim.x / 32; ++w) s += parts[w]; y[blockIdx.x] = s; }}""",
        M * N * 64,
        product,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_is_a_product(name, device):
    launch = launch_of(*SPELLINGS[name])
    assert launch.steps("contract", device, **LARGE)
    launch.check_both(device, **LARGE)


def test_a_vjp_makes_every_write_to_a_held_row(device):
    body = f"""{ROW} float scale = 0;
    for (int k = 0; k < K; ++k) scale += sinf(a[m * K + k]);
    for (int k = 0; k < K; ++k) {EACH} y[m * N + n] += {TERM} * scale, atomicAdd(&y[m * N + n], b[n]);"""
    launch = launch_of(body, M, lambda g: g.y + product(g) * g.a.sin().sum(1, keepdim=True) + K * g.b[0])
    values, chooser = launch.on(device), Overrides([Override("keep results", ())])
    backward = gradient(launch.kernel, launch.names, device, chooser=chooser, **LARGE).vjp(launch.grid, 64, *values)
    assert launch.steps("hold row", device, **LARGE)
    assert_near(values[0], launch.outputs["y"])
    assert_near(backward({"y": launch.seeds["y"].to(device)})["a"], launch.truth["a"])


NEAR_MISSES = {
    "a step that is left out": (
        DOWN.replace("by = 16", "by = 8") + "if (m < M && !lane) y[w] = s;",
        lambda given: lane_sums(given, torch.arange(16)),
    ),
    "a part that is used alone": (
        f"float own = s; {DOWN} if (m < M && !lane) y[w] = s + own;",
        lambda given: product(given) + lane_sums(given, torch.tensor(0)),
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_parts_that_are_not_just_added_up(name, device):
    ending, truth = NEAR_MISSES[name]
    launch = launch_of(f"{WARP} {ending}", M * N * 32, truth)
    assert not launch.steps("contract", device, **LARGE)
    launch.check_pullback(device, chooser=Overrides([Override("contract", (("tile", 32),))]))


ATTENTION = "__global__ void k(float* y, const float* q, const float* k, const float* v, int T, int D)"
ONLINE = "float next = fmaxf(m, s), old = expf(m - next), p = expf(s - next); l = l * old + p, m = next;"
ATTENDING = {
    "sums in the output": (
        f"""int i = blockIdx.x * 64 + threadIdx.x; if (i >= T) return; float m = -INFINITY, l = 0;
        for (int c = 0; c < D; ++c) y[i * D + c] = 0;
        for (int j = 0; j < T; ++j) {{
          float s = 0;
          for (int c = 0; c < D; ++c) s += q[i * D + c] * k[j * D + c];
          {ONLINE}
          for (int c = 0; c < D; ++c) y[i * D + c] = y[i * D + c] * old + p * v[j * D + c];
        }}
        for (int c = 0; c < D; ++c) y[i * D + c] /= l;""",
        64,
    ),
    "lanes that share a row of any length": (
        f"""int i = blockIdx.x * 2 + threadIdx.x / 32, t = threadIdx.x % 32; float m = -INFINITY, l = 0, o[4] = {{}};
        for (int j = 0; j < T; ++j) {{
          float s = 0;
          for (int c = t; c < D; c += 32) s += q[i * D + c] * k[j * D + c];
          for (int by = 16; by; by /= 2) s += __shfl_xor_sync(~0u, s, by);
          {ONLINE}
          for (int c = t; c < D; c += 32) o[c / 32] = o[c / 32] * old + p * v[j * D + c];
        }}
        for (int c = t; c < D; c += 32) y[i * D + c] = o[c / 32] / l;""",
        2,
    ),
}


@pytest.mark.parametrize("name", ATTENDING)
def test_it_is_attention(name, device):
    (body, rows), arrays = ATTENDING[name], {each: normal(N, 64, seed=at) / 3 for at, each in enumerate("yqkv")}
    launch = Launch(
        rg.compile(f"{ATTENTION} {{ {body} }}").k, "y, q, k, v", blocks(N, rows), 64, arrays | {"T": N, "D": 64}
    )
    launch.expect(lambda given: {"y": (given.q @ given.k.T).softmax(1) @ given.v})
    assert launch.steps("attend", device, **LARGE)
    values = launch.on(device)
    backward = gradient(launch.kernel, launch.names, device, **LARGE).vjp(launch.grid, 64, *values)
    assert_near(values[0], launch.outputs["y"])
    found = backward({"y": launch.seeds["y"].to(device)})
    for each in "qkv":
        assert_near(found[each], launch.truth[each])
