"""Each rule of the math library against finite differences, and the edges where there is a choice."""

import functools
import math
import re

import pytest
import torch
from harness import gradient

import retrograde as rg

# Values of `a`. `b`, `c` and `d` are the same for all functions, and have both signs.
ANY, POSITIVE, UNIT, ABOVE_ONE = (-2.3, -0.4, 0.7, 3.1), (0.2, 0.7, 1.9, 4.3), (-0.8, -0.1, 0.3, 0.9), (1.2, 2, 3, 9)
OTHERS = (0.9, -1.3, 1.7, -0.6), (-0.5, 1.1, 0.8, -2.1), (1.4, -0.3, -1.2, 0.6)


def unary(names, points):
    return {f"{name}#(a)": points for name in names.split()}


def binary(names, points):
    return {f"{name}#(a, b)": points for name in names.split()}


# `#` stands for the suffix of the float version, and `T` for the type.
STANDARD = {
    **unary("cbrt exp exp2 expm1 fabs sin cos tan atan sinh cosh tanh asinh erf erfc lgamma tgamma", ANY),
    **unary("floor ceil trunc round rint nearbyint logb", ANY),
    **unary("sqrt log log2 log10 log1p", POSITIVE),
    **unary("asin acos atanh", UNIT),
    **unary("acosh", ABOVE_ONE),
    **binary("atan2 hypot fmod remainder fdim fmin fmax copysign nextafter", ANY),
    **binary("pow", POSITIVE),
    **{f"pow#(a, {power})": ANY for power in (-2, -1, 0, 1, 2, 3, 7)},
    **{f"pow#(a, T({power}))": POSITIVE for power in (-1.5, -0.5, 0.5, 2.5)},
    "pow#(T(3), a)": ANY,
    "fma#(a, b, c)": ANY,
    "ldexp#(a, 3)": ANY,
    "scalbn#(a, -2)": ANY,
    "scalbln#(a, 4L)": ANY,
    "(p = modf#(a, &q), p * q)": ANY,
    "(p = frexp#(a, &k), p * k)": ANY,
    "(p = remquo#(a, b, &k), p * k)": ANY,
}
CUDA_ONLY = {
    **unary("rcbrt exp10 sinpi cospi normcdf j0 j1 cyl_bessel_i0 cyl_bessel_i1", ANY),
    **unary("rsqrt y0 y1", POSITIVE),
    **unary("erfinv", UNIT),
    "erfcx#(a)": (-1.1, 0.2, 1.5, 4),
    "erfcinv#(a)": (0.05, 0.6, 1.2, 1.9),
    "normcdfinv#(a)": (0.05, 0.3, 0.6, 0.95),
    **{f"{name}#({order}, a)": (0.9, 2.2, 4.1, 7) for name in ("jn", "yn") for order in (0, 1, 3)},
    **binary("rhypot", ANY),
    **{f"{name}3d#(a, b, c)": ANY for name in ("norm", "rnorm")},
    **{f"{name}4d#(a, b, c, d)": ANY for name in ("norm", "rnorm")},
    **{f"{name}#(4, x)": ANY for name in ("norm", "rnorm")},
    **{f"({name}#(a, &p, &q), p * b + q * c)": ANY for name in ("sincos", "sincospi")},
}
OVERLOADS = dict.fromkeys(["abs(a)", "min(a, b)", "max(a, b)"], ANY)
LIBRARY = STANDARD | CUDA_ONLY | OVERLOADS

# Each with what it stands for.
ROUNDED = {"add": "a + b", "sub": "a - b", "mul": "a * b", "div": "a / b", "rcp": "1 / a", "sqrt": "sqrt(a)"}


def rounded(letter, fma):
    found = {}
    for mode in ("rn", "rz", "ru", "rd"):
        found[f"__{fma}_{mode}(a, b, c)"] = "a * b + c"
        found |= {f"__{letter}{name}_{mode}(a{', b' * ('b' in same)})": same for name, same in ROUNDED.items()}
    return found


FLOAT_INTRINSICS = {
    **rounded("f", "fmaf"),
    **{f"__{name}f(a)": f"{name}(a)" for name in ("exp", "exp10", "log", "log2", "log10", "sin", "cos", "tanh")},
    "__tanf(a / 4)": "tan(a / 4)",
    "__powf(a, b)": "pow(a, b)",
    "__fdividef(a, b)": "a / b",
    "fdividef(a, b)": "a / b",
    "__frsqrt_rn(a)": "1 / sqrt(a)",
    "__fmaf_ieee_rn(a, b, c)": "a * b + c",
    "__saturatef(a * b)": "a * b < 0 ? 0 : a * b > 1 ? 1 : a * b",
    "(__sincosf(a, &p, &q), p * b + q * c)": "sin(a) * b + cos(a) * c",
    **{f"__double2float_{mode}(double(a) * b)": "a * b" for mode in ("rn", "rz", "ru", "rd")},
}


@functools.cache
def kernel_of(expressions, real):
    """A block for each expression, and a thread for each point."""
    cases = "\n".join(f"case {at}: y[i] = {expression}; break;" for at, expression in enumerate(expressions))
    return rg.compile(f"""
        #include <algorithm>
        #include <cmath>
        using T = {real};
        __global__ void evaluate(T* y, const T* points) {{
          int i = blockIdx.x * blockDim.x + threadIdx.x, k;
          const T* x = points + 4 * i;
          T a = x[0], b = x[1], c = x[2], d = x[3], p, q;
          switch (blockIdx.x) {{ {cases} }}
        }}""").evaluate


def differences(expressions, points, step=1e-4):
    """Of fourth order, in double."""
    kernel = kernel_of(tuple(expressions), "double")

    def shifted(axis, steps):
        y, moved = torch.zeros(points.shape[:2], dtype=torch.float64), points.to(torch.float64, copy=True)
        moved[..., axis] += steps * step
        kernel.launch(len(expressions), 4, y, moved)
        return y

    slopes = [8 * (shifted(axis, 1) - shifted(axis, -1)) - (shifted(axis, 2) - shifted(axis, -2)) for axis in range(4)]
    return torch.stack(slopes, 2) / (12 * step)


def partials(expressions, points, device):
    kernel = kernel_of(tuple(expressions), "double" if points.dtype == torch.float64 else "float")
    y, grad = torch.ones(points.shape[:2]).to(device, points.dtype), gradient(kernel, "y, points", device)
    return grad.pullback(*points.shape[:2], y.clone(), points.to(device), seeds={"y": y})["points"].cpu().double()


def compare(spellings, meanings, firsts, dtype, device):
    """A spelling of None is left out."""
    points = torch.tensor([[first, *OTHERS] for first in firsts]).transpose(1, 2).contiguous()
    kept = [at for at, spelling in enumerate(spellings) if spelling]
    spellings, wanted = [spellings[at] for at in kept], differences(meanings, points)[kept]
    got = partials(spellings, points[kept].to(dtype), device)
    right = (got - wanted).abs() <= (1e-5 if dtype == torch.float32 else 1e-9) * (1 + wanted.abs())
    assert not {
        name: (got[at].tolist(), wanted[at].tolist()) for at, name in enumerate(spellings) if not right[at].all()
    }


@pytest.mark.parametrize("spelling", ["float", "double", "overloaded float", "std:: float", "std:: double"])
def test_library(spelling, device):
    def spell(expression):
        if spelling.startswith("std::"):
            return None if expression in CUDA_ONLY else re.sub(r"\b([a-z]\w+)#?\(", r"std::\1(", expression)
        if spelling.startswith("overloaded") and "(4, x)" in expression:
            return None  # CUDA has no such overload
        return expression.replace("#", "f" if spelling == "float" else "")

    dtype = torch.float32 if spelling.endswith("float") else torch.float64
    compare([*map(spell, LIBRARY)], [each.replace("#", "") for each in LIBRARY], LIBRARY.values(), dtype, device)


@pytest.mark.parametrize(
    ("table", "dtype"),
    [(FLOAT_INTRINSICS, torch.float32), (rounded("d", "fma"), torch.float64)],
    ids=["float", "double"],
)
def test_intrinsics(table, dtype, device):
    compare([*table], [*table.values()], [POSITIVE] * len(table), dtype, device)


# An expression, (a, b), and its partials there. `huge` has a square that overflows.
def edges(huge):
    return [
        ("a > 1 ? 2 * a : 3 * a", (1, 0), (3, 0)),
        ("a >= 1 ? 2 * a : 3 * a", (1, 0), (2, 0)),
        ("a > b ? a : b", (1, 1), (0, 1)),
        ("std::max(a, b)", (1, 1), (1, 0)),
        ("fmin(a, b)", (1, 1), (0.5, 0.5)),
        ("fmax(a, b)", (0, 0), (0.5, 0.5)),
        ("fmax(a, a)", (1, 0), (1, 0)),
        ("fmax(a, T(0))", (0, 0), (0.5, 0)),
        ("fmax(a, b)", (math.nan, 1), (0, 1)),
        ("fmin(a, b)", (1, math.nan), (1, 0)),
        ("fabs(a)", (0, 0), (0, 0)),
        ("fabs(a)", (-0.0, 0), (0, 0)),
        ("pow(a, b)", (0, 2), (0, 0)),
        ("pow(a, b)", (0, 1.5), (0, 0)),
        ("pow(a, b)", (0, 1), (1, 0)),
        ("pow(a, 2)", (0, 0), (0, 0)),
        ("pow(a, 0)", (0, 0), (0, 0)),
        ("pow(a, T(3))", (-2, 0), (12, 0)),
        ("a / b", (huge, huge), (1 / huge, -1 / huge)),
        ("a / b", (1 / huge, 1 / huge), (huge, -huge)),
        ("a / b", (0, 1 / huge), (huge, 0)),
        ("atan2(a, b)", (huge, huge), (0.5 / huge, -0.5 / huge)),
        ("hypot(a, b)", (3 * huge, 4 * huge), (0.6, 0.8)),
        ("asinh(a)", (huge, 0), (1 / huge, 0)),
        ("acosh(a)", (huge, 0), (1 / huge, 0)),
        ("tanh(a)", (1000, 0), (0, 0)),
        ("expm1(a)", (-30, 0), (math.exp(-30), 0)),
        ("1 / (1 + exp(-a))", (-1000, 0), (0, 0)),
        ("j1(a)", (0, 0), (0.5, 0)),
        ("cyl_bessel_i1(a)", (0, 0), (0.5, 0)),
        ("a * b", (0, 3), (3, 0)),
        ("(p = sqrt(a), a > 0 ? p : b)", (0, 1), (0, 1)),
        ("(p = sqrt(a), a > 0 ? p : b)", (-1, 1), (0, 1)),
        ("(p = log(a) * b, q = p * p, a > 0 ? q : b)", (0, 1), (0, 1)),
        ("(p = exp(a), a > 20 ? a : log1p(p))", (1000, 0), (1, 0)),
        ("(p = a / b, (b != 0 ? p : 0) + (b > 1 ? p * p : a))", (1, 0), (1, 0)),
        ("(p = a * b, b < 1 ? p : a)", (2, math.inf), (1, 0)),
        ("fmin(1 / a, b)", (0, 1), (0, 1)),
        ("fmax(sqrt(a), b)", (0, 1), (0, 1)),
    ]


@pytest.mark.parametrize(
    ("dtype", "huge"), [(torch.float32, 2.0**70), (torch.float64, 2.0**600)], ids=["float", "double"]
)
def test_edges(dtype, huge, device):
    expressions, points, answers = zip(*edges(huge), strict=True)
    got = partials(expressions, torch.tensor([[(*point, 0, 0)] for point in points], dtype=dtype), device)[:, 0, :2]
    right = torch.isclose(got, torch.tensor(answers, dtype=torch.float64), rtol=1e-6, atol=0).all(1)
    assert not {(expressions[at], points[at]): got[at].tolist() for at in range(len(got)) if not right[at]}


def test_a_replay_takes_the_branch_that_the_forward_took(device):
    """`a * b + c` is zero unless it is fused. Whichever the forward kernel did, its gradient must do."""
    module = rg.compile("""
        __global__ void k(float* y, float* products, const float* x, const float* a, const float* b, const float* c) {
          int i = threadIdx.x;
          float product = a[i] * b[i];
          if (i % 2) products[i] = product;
          y[i] = product + c[i] > 0 ? x[i] : 2 * x[i];
          if (b[i] * a[i + 1] + c[i] > 0) y[i] += 4 * x[i];
        }""")
    a, b = torch.full([257], 1.1, device=device), torch.linspace(1, 2, 256, device=device)
    y, products, x = torch.ones(3, 256, device=device)
    arguments = y, products, x, a, b, -(a[1:] * b)
    found = gradient(module.k, "y, x", device).pullback(1, 256, *arguments, seeds={"y": x})
    module.k.launch(1, 256, *arguments)
    assert torch.equal(found["x"], y)
