"""Attention in many spellings, reversed tile by tile, against float64 PyTorch."""

import pytest
import torch
from harness import Launch, assert_near, blocks, gradient, normal

import retrograde as rg
from retrograde.plan.schedule import Override, Overrides

HEADS, T, D = 2, 37, 12
HEAD = f"""#include <cuda_fp16.h>
constexpr int D = {D};
__global__ void k(float* y, float* lse, const float* q, const float* k, const float* v, const float* bias,
                  float scale, int T)"""
OWN_ROW = """int i = blockIdx.x * blockDim.x + threadIdx.x, h = blockIdx.y;
q += h * T * D, k += h * T * D, v += h * T * D, y += h * T * D, lse += h * T;"""
DOT = "float s = 0; for (int d = 0; d < D; ++d) s += q[i * D + d] * k[j * D + d];"
START = "float m = -INFINITY, l = 0, o[D] = {};"
UPDATE = """float next = fmaxf(m, s), old = expf(m - next), p = expf(s - next);
l = l * old + p, m = next;
for (int d = 0; d < D; ++d) o[d] = o[d] * old + p * {};"""
FINISH = "for (int d = 0; d < D; ++d) y[i * D + d] = o[d] / l; lse[i] = m + logf(l);"
ROWS, KEYS = torch.arange(T)[:, None], torch.arange(T)


def attending(tile=16):
    return {"chooser": Overrides([Override("attend", (("tile", tile),))])}


def online(score, stop="T", skip="false"):
    return f"""{OWN_ROW} if (i >= T) return; {START}
    for (int j = 0; j < {stop}; ++j) {{ if ({skip}) continue; {DOT} s = {score}; {UPDATE.format("v[j * D + d]")} }}
    {FINISH}"""


def softmax(score, visible=None):
    def function(given):
        scores = score(given.q @ given.k.mT, given)
        scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
        return {"y": scores.softmax(2) @ given.v, "lse": scores.logsumexp(2)}

    return function


def scaled(s, given):
    return s * given.scale


def sigmoid_weights(given):
    weights = (given.q @ given.k.mT * given.scale).sigmoid()
    return {"y": weights @ given.v, "lse": weights.sum(2)}


SPELLINGS = {
    "a thread to a query": (online("s * scale"), softmax(scaled), 32, 32),
    "causal": (online("s * scale", stop="i + 1"), softmax(scaled, KEYS <= ROWS), 32, 32),
    "a window, a bias and a cap": (
        online("5 * tanhf(s * scale / 5) + bias[i * T + j]", skip="j < i - 9 || j > i + 3"),
        softmax(lambda s, g: 5 * (s * g.scale / 5).tanh() + g.bias, (KEYS >= ROWS - 9) & (KEYS <= ROWS + 3)),
        32,
        32,
    ),
    "a rescaling only when the maximum rises": (
        f"""{OWN_ROW} if (i >= T) return; {START} m = -1e30f;
        for (int j = 0; j < T; ++j) {{
          {DOT} s *= scale;
          if (s > m) {{ float old = __expf(m - s); l *= old, m = s; for (int d = 0; d < D; ++d) o[d] *= old; }}
          float p = __expf(s - m);
          l += p;
          for (int d = 0; d < D; ++d) o[d] += p * v[j * D + d];
        }} {FINISH}""",
        softmax(scaled),
        32,
        32,
    ),
    "a maximum that is replaced while it is infinite": (
        f"""{OWN_ROW} if (i >= T) return; {START}
        for (int j = 0; j < T; ++j) {{
          {DOT} s = j >= i ? s * scale : -INFINITY;
          float next = fmaxf(m, s), safe = next == -INFINITY ? 0 : next, old = expf(m - safe), p = expf(s - safe);
          l = l * old + p, m = next;
          for (int d = 0; d < D; ++d) o[d] = o[d] * old + p * v[j * D + d];
        }} {FINISH}""",
        softmax(scaled, KEYS >= ROWS),
        32,
        32,
    ),
    "three passes": (
        f"""{OWN_ROW} if (i >= T) return; {START}
        for (int j = 0; j < T; ++j) {{ {DOT} m = fmaxf(m, s * scale); }}
        for (int j = 0; j < T; ++j) {{ {DOT} l += expf(s * scale - m); }}
        for (int j = 0; j < T; ++j) {{
          {DOT} float p = expf(s * scale - m) / l;
          for (int d = 0; d < D; ++d) o[d] += p * v[j * D + d];
        }}
        for (int d = 0; d < D; ++d) y[i * D + d] = o[d];
        lse[i] = m + logf(l);""",
        softmax(scaled),
        32,
        32,
    ),
    "no softmax": (
        f"""{OWN_ROW} if (i >= T) return; {START}
        for (int j = 0; j < T; ++j) {{
          {DOT} float p = 1 / (1 + expf(-s * scale));
          l += p;
          for (int d = 0; d < D; ++d) o[d] += p * v[j * D + d];
        }}
        for (int d = 0; d < D; ++d) y[i * D + d] = o[d];
        lse[i] = l;""",
        sigmoid_weights,
        32,
        32,
    ),
    "shared keys, and a query in registers": (
        f"""{OWN_ROW} __shared__ float keys[8][D], values[8][D]; {START} float own[D];
        for (int d = 0; d < D; ++d) own[d] = i < T ? q[i * D + d] * scale : 0;
        for (int start = 0; start < T; start += 8) {{
          for (int at = threadIdx.x; at < 8 * D; at += 32)
            if (start + at / D < T)
              keys[at / D][at % D] = k[start * D + at], values[at / D][at % D] = v[start * D + at];
          __syncthreads();
          if (i < T)
            for (int j = 0; j < min(8, T - start); ++j) {{
              float s = 0;
              for (int d = 0; d < D; ++d) s += own[d] * keys[j][d];
              {UPDATE.format("values[j][d]")}
            }}
          __syncthreads();
        }}
        if (i < T) {{ {FINISH} }}""",
        softmax(scaled),
        32,
        32,
    ),
    "lanes that share a score": (
        f"""{OWN_ROW} int part = i % 4; i /= 4; int row = min(i, T - 1);
        float m = -INFINITY, l = 0, o[3] = {{}};
        for (int j = 0; j < T; ++j) {{
          float s = 0;
          for (int d = 0; d < 3; ++d) s += q[row * D + 4 * d + part] * k[j * D + 4 * d + part];
          for (int by = 2; by; by /= 2) s += __shfl_xor_sync(~0u, s, by);
          float next = m > s ? m : s, old = exp2f((m - next) * scale), p = exp2f((s - next) * scale);
          l = l * old + p, m = next;
          for (int d = 0; d < 3; ++d) o[d] = o[d] * old + p * v[j * D + 4 * d + part];
        }}
        if (i >= T) return;
        for (int d = 0; d < 3; ++d) y[i * D + 4 * d + part] = o[d] / l;
        if (!part) lse[i] = (m * scale + log2f(l)) * 0.69314718f;""",
        softmax(lambda s, g: s * g.scale * 0.69314718),
        32,
        8,
    ),
    "lanes that share the keys, and add up their totals at the end": (
        f"""{OWN_ROW} int part = i % 2; i /= 2; {START}
        for (int start = 0; start < T; start += 4) {{
          float scores[2], most = -1e30f, sum = 0;
          for (int a = 0; a < 2; ++a) {{
            int j = start + 2 * a + part;
            float s = 0;
            for (int d = 0; d < D; ++d) s += (i < T ? q[i * D + d] : 0) * (j < T ? k[j * D + d] : 0);
            most = fmaxf(most, scores[a] = j < T ? s * scale : -1e30f);
          }}
          most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
          float next = fmaxf(m, most), old = expf(m - next), since = expf(most - next);
          for (int a = 0; a < 2; ++a) sum += scores[a] = expf(scores[a] - most);
          l = l * old + since * sum, m = next;
          for (int d = 0; d < D; ++d) o[d] *= old;
          for (int a = 0; a < 2; ++a)
            if (int j = start + 2 * a + part; j < T)
              for (int d = 0; d < D; ++d) o[d] += since * scores[a] * v[j * D + d];
        }}
        l += __shfl_xor_sync(~0u, l, 1);
        for (int d = 0; d < D; ++d) o[d] += __shfl_xor_sync(~0u, o[d], 1);
        if (i < T && !part) {{ {FINISH} }}""",
        softmax(scaled),
        32,
        16,
    ),
}


def attention(body, function, threads, rows):
    arrays = {name: normal(HEADS, T, D, seed=seed) for seed, name in enumerate("qkv")}
    arguments = {"y": torch.zeros(HEADS, T, D), "lse": torch.zeros(HEADS, T), **arrays, "bias": normal(T, T, seed=3)}
    kernel, grid = rg.compile(f"{HEAD} {{ {body} }}").k, (blocks(T, rows), HEADS)
    names = "y, lse, q, k, v, scale" + ", bias" * ("bias" in body)
    return Launch(kernel, names, grid, threads, arguments | {"scale": 0.6, "T": T}).expect(function)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_of_attention(name, device):
    launch = attention(*SPELLINGS[name])
    steps = {step.name for step in launch.schedule(device, **attending()).steps}
    assert "attend" in steps and not steps & {"tape in scratch", "winners"}
    launch.check_pullback(device, **attending())


@pytest.mark.parametrize("tile", [32, 64])
def test_larger_tiles_and_the_other_convention(tile, device):
    attention(*SPELLINGS["causal"]).check_execute_kernel(device, **attending(tile))


def test_it_is_the_same_each_time_if_asked(device):
    launch = attention(*SPELLINGS["causal"])
    first, second = (launch.check_pullback(device, deterministic=True, **attending()) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in "qkv")


@pytest.mark.parametrize("name", ["causal", "three passes"])
def test_a_vjp_of_attention(name, device):
    launch = attention(*SPELLINGS[name])
    values = launch.on(device)
    backward = gradient(launch.kernel, launch.names, device, **attending()).vjp(launch.grid, launch.block, *values)
    assert_near(values[0], launch.outputs["y"])
    for _ in range(2):
        found = backward({name: seed.to(device) for name, seed in launch.seeds.items()})
        for name in "qkv":
            assert_near(found[name], launch.truth[name])


def test_a_maximum_that_does_not_cancel_keeps_its_slope(device):
    def function(given):
        scores = scaled(given.q @ given.k.mT, given)
        top = scores.amax(2, keepdim=True)
        return {"y": (scores - top).exp() @ given.v, "lse": top[..., 0]}

    body = online("s * scale").replace("o[d] / l", "o[d]").replace("m + logf(l)", "m")
    launch = attention(body, function, 32, 32)
    assert launch.steps("attend", device, **attending())
    launch.check_pullback(device, **attending())


LOOKALIKES = {
    "a rescaling that is left out": ("o[d] * old +", "o[d] +"),
    "a rescaling at another rate": ("old = expf(m - next)", "old = exp2f(m - next)"),
    "a weight under the shift before": ("p = expf(s - next)", "p = expf(s - fmaxf(m, 0))"),
    "a shift that is not the one carried": ("m = next;", "m = next / 2;"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_loop_that_only_looks_like_it(name, device):
    launch = attention(online("s * scale").replace(*LOOKALIKES[name]), softmax(scaled), 32, 32)
    values, seeds = launch.on(device), {name: seed.to(device) for name, seed in launch.seeds.items()}
    offered, plain = (
        gradient(launch.kernel, launch.names, device, **options).pullback(launch.grid, 32, *values, seeds=seeds)
        for options in (attending(), {"transforms": frozenset()})
    )
    for name in "qkv":
        assert_near(offered[name], plain[name].cpu().double())


def test_a_score_of_which_neither_factor_can_be_traced(device):
    body, *rest = SPELLINGS["shared keys, and a query in registers"]
    launch = attention(body.replace("start + at / D < T", "start + at / D < T && bias[at] < 99"), *rest)
    assert not launch.steps("attend", device, **attending())
    launch.check_pullback(device, **attending())


@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_what_a_mask_hides_stays_hidden(poison, device):
    launch = attention(online("s * scale", skip="j % 5 == 4"), softmax(scaled, KEYS % 5 != 4), 32, 32)
    for name in "kv":
        launch.arguments[name][:, 4::5] = poison
    assert launch.steps("attend", device, **attending())
    values, seeds = launch.on(device), {name: seed.to(device) for name, seed in launch.seeds.items()}
    found = gradient(launch.kernel, launch.names, device, **attending()).pullback(launch.grid, 32, *values, seeds=seeds)
    for name in "qkv":
        assert_near(found[name], launch.truth[name])
