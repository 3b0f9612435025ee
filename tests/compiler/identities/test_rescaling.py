"""Sums that a running maximum rescales, against softmax in PyTorch."""

import math

import pytest
import torch
from harness import Launch, normal

import retrograde as rg

ROWS, COLUMNS = 40, 24
KERNEL = """
__global__ void kernel(float* y, const float* x, const float* v, float c, int rows, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= rows) return;
  x += i * n;
  %s m = -INFINITY, s = 0, o = 0;
  %s
  y[i] = o / s + log(s) + m * %s;
}"""
EACH = "for (int k = 0; k < n; ++k)"
USUAL = (
    "float top = fmaxf(m, x[k]), old = expf(m - top), p = expf(x[k] - top); s = s * old + p, o = o * old + p * v[k];"
)
SPELLINGS = {
    "usual": f"{EACH} {{ {USUAL} m = top; }}",
    "ternary": f"{EACH} {{ {USUAL.replace('fmaxf(m, x[k])', 'm > x[k] ? m : x[k]')} m = top; }}",
    "fast, fused": f"""{EACH} {{ float was = m; m = fmaxf(m, x[k]);
        s = fmaf(s, __expf(was - m), __expf(x[k] - m)), o *= __expf(was - m), o += v[k] * __expf(x[k] - m); }}""",
    "branch": f"""{EACH} if (x[k] > m) s = s * expf(m - x[k]) + 1, o = o * expf(m - x[k]) + v[k], m = x[k];
        else s += expf(x[k] - m), o += expf(x[k] - m) * v[k];""",
    "rescaled when it rises": f"""{EACH} {{ if (x[k] > m) s *= expf(m - x[k]), o *= expf(m - x[k]), m = x[k];
        s += expf(x[k] - m), o += expf(x[k] - m) * v[k]; }}""",
    "nest": f"for (int a = 0; a < n; a += 6) for (int k = a; k < min(a + 6, n); ++k) {{ {USUAL} m = top; }}",
    "by tiles": """for (int a = 0; a < n; a += 4) { float top = m, part = 0;
        for (int k = a; k < a + 4; ++k) top = fmaxf(top, x[k]);
        o *= expf(m - top);
        for (int k = a; k < a + 4; ++k) part += expf(x[k] - top), o += expf(x[k] - top) * v[k];
        s = s * expf(m - top) + part, m = top; }""",
    "each tile by its own maximum": """for (int a = 0; a < n; a += 4) { float own = -INFINITY, part = 0, sum = 0;
        for (int k = a; k < a + 4; ++k) own = fmaxf(own, x[k]);
        for (int k = a; k < a + 4; ++k) part += expf(x[k] - own), sum += expf(x[k] - own) * v[k];
        float top = fmaxf(m, own);
        s = s * expf(m - top) + part * expf(own - top), o = o * expf(m - top) + sum * expf(own - top), m = top; }""",
    "from the first element": f"m = x[0], s = 1, o = v[0]; for (int k = 1; k < n; ++k) {{ {USUAL} m = top; }}",
}
SCALED = {
    "difference": "old = exp2f((m - top) * c), p = exp2f((x[k] - top) * c)",
    "each side": "old = exp2f(m * c - top * c), p = exp2f(c * x[k] - c * top)",
}


def launch_of(code, function, x=None, type="float", scale="1"):
    x = normal(ROWS, COLUMNS).mul(2).round() / 2 if x is None else x
    arguments = {"y": torch.zeros(ROWS), "x": x, "v": normal(COLUMNS, seed=1), "c": 0.75, "rows": ROWS, "n": COLUMNS}
    kernel = rg.compile(KERNEL % (type, code, scale)).kernel
    return Launch(kernel, "y, x, v, c", 2, 32, arguments).expect(lambda a: {"y": function(a)})


def attention(x, v):
    return x.softmax(1) @ v + x.logsumexp(1)


def assert_telescopes(launch, device):
    launch.check_pullback(device)
    names = {step.name for step in launch.schedule(device).steps}
    assert "telescope" in names
    assert names.isdisjoint(["tape in scratch", "checkpoint", "counted"])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_rescaled_sum_needs_no_tape(spelling, device):
    assert_telescopes(launch_of(SPELLINGS[spelling], lambda a: attention(a.x, a.v)), device)


def test_in_double(device):
    code = SPELLINGS["usual"].replace("float", "double").replace("fmaxf(m, ", "fmax(m, (double)").replace("expf", "exp")
    assert_telescopes(launch_of(code, lambda a: attention(a.x, a.v), type="double"), device)


@pytest.mark.parametrize("where", SCALED)
def test_with_a_scale_in_the_exponent(where, device):
    code = f"""m = -1e30f;
        {EACH} {{ float top = fmaxf(m, x[k]), {SCALED[where]}; s = s * old + p, o = o * old + p * v[k], m = top; }}"""
    launch = launch_of(code, lambda a: attention(a.x * a.c * math.log(2), a.v), scale="c * logf(2)")
    assert_telescopes(launch, device)


@pytest.mark.parametrize("skip", ["", "if (x[k] == -INFINITY) continue;"])
def test_masked_elements_have_no_slope(skip, device):
    x = normal(ROWS, COLUMNS)
    x[:, 0 if skip else 1 :: 3] = -math.inf
    assert_telescopes(launch_of(f"{EACH} {{ {skip} {USUAL} m = top; }}", lambda a: attention(a.x, a.v), x), device)


def test_a_start_survives_where_nothing_is_taken(device):
    code = f"s = 2, o = v[0]; for (int k = 0; k < n * (i % 2); ++k) {{ {USUAL} m = top; }} m = i % 2 ? m : 0;"
    odd = torch.arange(ROWS) % 2 == 1
    assert_telescopes(launch_of(code, lambda a: attention(a.x, a.v).where(odd, a.v[0] / 2 + math.log(2))), device)


def test_an_array_of_sums(device):
    code = f"""float sums[3] = {{}};
        {EACH} {{ float top = fmaxf(m, x[k]), old = expf(m - top), p = expf(x[k] - top); s = s * old + p, m = top;
          for (int d = 0; d < 3; ++d) sums[d] = sums[d] * old + p * v[k] * d; }}
        o = sums[2] - sums[1];"""
    assert_telescopes(launch_of(code, lambda a: attention(a.x, a.v)), device)


def stepped(old, p, other=lambda old, top, v: 0):
    def function(a):
        m, s, o = torch.full([ROWS], -9.0), 0, 0
        for x, v in zip(a.x.T, a.v, strict=True):
            top = torch.maximum(m, x)
            s, o, m = s * old(m, top) + p(x, top), o * old(m, top) + p(x, top) * v + other(s, top, v), top
        return o / s + s.log() + m

    return function


def weight(x, top):
    return (x - top).exp()


NEAR_MISSES = {
    "another base": (("expf(m - top)", "exp2f(m - top)"), stepped(lambda m, top: (m - top).exp2(), weight)),
    "a term is not rescaled": (("p * v[k]", "p * v[k] + v[k]"), stepped(weight, weight, lambda s, top, v: v)),
    "a term has the maximum": (
        ("p * v[k]", "p * v[k] + top * 0.5f"),
        stepped(weight, weight, lambda s, top, v: top / 2),
    ),
    "a square": (
        ("p = expf(x[k] - top)", "q = expf(x[k] - top), p = q * q"),
        stepped(weight, lambda x, top: weight(x, top) ** 2),
    ),
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_a_near_miss_is_left_alone(miss, device):
    change, function = NEAR_MISSES[miss]
    launch = launch_of(f"m = -9; {EACH} {{ {USUAL.replace(*change)} m = top; }}", function)
    launch.check_pullback(device)
    assert not launch.steps("telescope", device)


def test_arms_that_differ_are_left_alone(device):
    def function(a):
        rises = a.x > torch.cat([torch.full([ROWS, 1], -math.inf), a.x.cummax(1).values[:, :-1]], 1)
        weights = a.x.exp() * (1 + rises)
        return a.x.exp() @ a.v / weights.sum(1) + weights.sum(1).log()

    launch = launch_of(SPELLINGS["branch"].replace("+ 1,", "+ 2,"), function)
    launch.check_pullback(device)
    assert not launch.steps("telescope", device)
