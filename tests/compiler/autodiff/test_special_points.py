"""Every rule and stand-in function at 0, ±1 and small whole numbers, to the second order, against mpmath.

The cases are read from the table of partials and from the headers. A new function needs a line here only if mpmath
has none of its name, or if it takes anything but floats.
"""

import functools
import itertools
import math
import re
from pathlib import Path

import mpmath
import pytest
import torch
from torch.testing import assert_close

import retrograde as rg
from retrograde.compiler.autodiff.formulas import _formulas
from retrograde.compiler.autodiff.partials import PARTIALS

mp = mpmath.mp.clone()
mp.dps = 45
HEADERS = Path(rg.__file__).parent / "frontend" / "stubs"


def length(*parts):
    return mp.sqrt(sum(part * part for part in parts))


def trunc(x):
    return mp.sign(x) * mp.floor(abs(x))


# Where C's name is not mpmath's.
MEANINGS = {
    **dict.fromkeys(["norm3d", "norm4d", "length"], length),
    **dict.fromkeys(["rhypot", "rnorm3d", "rnorm4d"], lambda *parts: 1 / length(*parts)),
    **dict.fromkeys(["rint", "nearbyint", "round"], mp.nint),
    **dict.fromkeys(["ldexp", "scalbn", "scalbln"], mp.ldexp),
    **{f"j{order}": functools.partial(mp.besselj, order) for order in (0, 1)},
    **{f"y{order}": functools.partial(mp.bessely, order) for order in (0, 1)},
    **{f"cyl_bessel_i{order}": functools.partial(mp.besseli, order) for order in (0, 1)},
    **{prefix + function.__name__: function for prefix in ("", "f") for function in (abs, min, max)},
    "jn": mp.besselj,
    "yn": mp.bessely,
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "rcbrt": lambda x: mp.sign(x) / mp.cbrt(abs(x)),
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "exp2": lambda x: 2**x,
    "exp10": lambda x: 10**x,
    "log2": lambda x: mp.log(x, 2),
    "logb": lambda x: mp.floor(mp.log(abs(x), 2)),
    "trunc": trunc,
    "pow": mp.power,
    "lgamma": lambda x: mp.log(abs(mp.gamma(x))),
    "tgamma": mp.gamma,
    "erfcx": lambda x: mp.exp(x * x) * mp.erfc(x),
    "erfcinv": lambda x: mp.erfinv(1 - x),
    "normcdf": mp.ncdf,
    "normcdfinv": lambda x: mp.sqrt(2) * mp.erfinv(2 * x - 1),
    "fdim": lambda x, y: max(x - y, 0),
    "fmod": lambda x, y: x - trunc(x / y) * y,
    "remainder": lambda x, y: x - mp.nint(x / y) * y,
    "copysign": lambda x, y: abs(x) if y >= 0 else -abs(x),
    "nextafter": lambda x, y: x,
    "fma": lambda x, y, z: x * y + z,
    "norm": lambda z: abs(z) ** 2,
    "polar": mp.rect,
    "real": mp.re,
    "imag": mp.im,
    "C": mp.mpc,
    "T": mp.mpf,
    "mix": lambda z: mp.re(z) + mp.im(z) * 0.75,
}


def alike(*expressions):
    """Cases are C++, each with its meaning in Python. These read the same in both."""
    return {expression: expression for expression in expressions}


# The rules that are not called by their own name with floats.
SPELLED = {
    **{name: alike(f"a {symbol} b") for name, symbol in {"add": "+", "sub": "-", "div": "/"}.items()},
    **{name: alike(*(f"{name}(a, {n})" for n in (0, 1, 2))) for name in ("ldexp", "scalbn", "scalbln")},
    **{name: alike(*(f"{name}({n}, a)" for n in (0, 1, 2))) for name in ("jn", "yn")},
    "mul": alike("a * b", "a * a"),
    "neg": alike("-a"),
    "rcp": alike("1 / a"),
    "cast": {"float(a) * double(b)": "a * b"},
    "select": {"a < 1 ? a * b : b * b * a": "a * b if a < 1 else b * b * a"},
    "saturate": {"__saturatef(a) * b": "fmin(fmax(a, 0), 1) * b"},
    **{name: {} for name in ("only_if", "with_slope", "detach", "elected")},  # the compiler's own marks
    "pow": {
        **alike("pow(a, b)", "pow(a, a)", "pow(a + 3, a * b)", *(f"pow(T({x}), a)" for x in (0, 1, 2))),
        **alike(*(f"pow(a, T({y}))" for y in (-1, 0, 1, 2, 2.5, 3)), *(f"pow(a, {n})" for n in (0, 1, 2))),
        "pow(a, int(b + 8.25) - 8)": "pow(a, floor(b + 0.25))",
    },
}


def rules():
    cases = {}
    for name, formulas in PARTIALS.items():
        cases |= SPELLED.get(name, alike(f"{name}({', '.join('abcd'[: len(_formulas(formulas))])})"))
    return cases


def real_stand_ins():
    return {
        "(sincos(a, &p, &q), p * b + q)": "sin(a) * b + cos(a)",
        "(sincospi(a, &p, &q), p * b + q)": "sinpi(a) * b + cospi(a)",
        "(p = modf(a, &q), p * p * q)": "(a - trunc(a)) ** 2 * trunc(a)",
        "(p = frexp(a + 0.25f, &k), p * p)": "frexp(a + 0.25)[0] ** 2",
        "(p = remquo(a, b, &k), p * p)": "remainder(a, b) ** 2",
        "norm(4, x)": "length(a, b, c, d)",
        "rnorm(3, x)": "1 / length(a, b, c)",
        **alike("abs(a) * b", "min(a, b) * a", "max(a, b) * a"),
        "std::clamp(a * b, T(-1), T(2)) * std::min(a, b)": "fmin(fmax(a * b, -1), 2) * fmin(a, b)",
    }


def complex_stand_ins():
    header, cases = (HEADERS / "rg_complex.h").read_text(), {}
    exported = re.findall(r"RG_EXPORT\((\w+)\)", header)
    for name, operator, parameters in re.findall(r"RG_GIVES\((?:T|RG_C)\) (?:(\w+)|operator(.))\((.*?)\) \{", header):
        kinds = zip(parameters.split(","), ("ab", "cd"), strict=False)
        operands = [f"C({real}, {imag})" if "RG_C" in kind else real for kind, (real, imag) in kinds]
        if operator:
            cases |= alike(f"mix({operator.join(['', *operands][-2:])})")
        elif name in exported:
            cases |= alike(f"mix({name}({', '.join(operands)}))")
    cases |= alike(*(f"mix(pow(C(a, b), {n}))" for n in (0, 1, 2)))
    z, w = "make_cuDoubleComplex(a, b)", "make_cuDoubleComplex(c, d)"
    return cases | {
        f"mix(cuCdiv({z}, {w}))": "mix(C(a, b) / C(c, d))",
        f"mix(cuCfma({z}, cuConj({w}), cuCsub({z}, {w})))": "mix(C(a, b) * C(c, -d) + C(a - c, b - d))",
        f"cuCabs({z})": "length(a, b)",
    }


def half_stand_ins():
    names = re.findall(r"RG_MATH\(H, H2, (\w+)\)", (HEADERS / "rg_half.h").read_text())
    return {f"h{name}(half(a))": f"{name}(a)" for name in names if name != "name"} | {
        "hrcp(half(a))": "1 / a",
        "__habs(half(a)) * __hneg(half(b))": "abs(a) * -b",
        "__hmax(half(a), half(b)) * __hmin(half(a), half(2.5))": "fmax(a, b) * fmin(a, 2.5)",
        "__hfma(half(a), half(b), half(c))": "a * b + c",
        "__high2float(h2exp(__h2div(__floats2half2_rn(1, a), __floats2half2_rn(1, b))))": "exp(a / b)",
        "__nv_bfloat16(a) * hsin(__nv_bfloat16(b))": "a * sin(b)",
    }


class Namespace(dict):
    def __missing__(self, name):
        return MEANINGS.get(name) or getattr(mp, name)


def derivatives_along(function, point, direction):
    """The first two, or None unless they are the same on both sides."""
    step = mp.mpf(2) ** -40
    values = [function(*(x + n * step * v for x, v in zip(point, direction, strict=True))) for n in range(-2, 3)]
    if any(value is None for value in values):
        return None
    left, middle, right = ((values[n] - 2 * values[n + 1] + values[n + 2]) / step**2 for n in range(3))
    smooth = max(abs(left - middle), abs(right - middle)) < 1e-8 * (1 + abs(middle)) and abs(middle) < 1e5
    return (float((values[3] - values[1]) / (2 * step)), float(middle)) if smooth else None


@functools.cache
def truth_of(meaning):
    """Points, and the gradient and Hessian at each. An entry is NaN where the function is not smooth in its axes."""
    code, used = compile(meaning, meaning, "eval"), [re.search(rf"\b{name}\b", meaning) for name in "abcd"]

    @functools.cache
    def function(*point):
        try:
            value = eval(code, {}, Namespace(zip("abcd", point, strict=True)))
        except (ZeroDivisionError, ValueError):  # a pole, or outside the domain
            return None
        return value if mp.isfinite(value) and not isinstance(value, mp.mpc) else None

    axes, unit = [axis for axis in range(4) if used[axis]], torch.eye(4, dtype=torch.int64)
    numbers = [(0, 1, -1, 2, -2, 3, 0.5)] * 4 if len(axes) < 3 else [(0, 1, -1), (0, 1), (0, 1, -1, 2, 3), (0, -1)]
    points = list(itertools.product(*(numbers[axis] if used[axis] else [0] for axis in range(4))))
    gradients, hessians = (torch.full([len(points), *shape], math.nan).double() for shape in ([4], [4, 4]))
    for at, point in enumerate(points):
        smooth = [i for i in axes if derivatives_along(function, point, unit[i].tolist())]
        for i in smooth:
            gradients[at, i], hessians[at, i, i] = derivatives_along(function, point, unit[i].tolist())
        for i, j in itertools.combinations(smooth, 2):
            plus, minus = (derivatives_along(function, point, (unit[i] + s * unit[j]).tolist()) for s in (1, -1))
            if plus and minus:
                hessians[at, i, j] = hessians[at, j, i] = (plus[1] - minus[1]) / 4
    assert not hessians.isnan().all(), f"{meaning} is smooth at none of the points"
    return torch.tensor(points, dtype=torch.float64), gradients, hessians


def derivatives(expressions, points):
    """The gradient in reverse and in forward mode, and the Hessian. `points` is by expression, point and axis."""
    real, suffix = ("float", "f") if points.dtype == torch.float32 else ("double", "")
    cases = "\n".join(f"case {at}: y[i] = {expression}; break;" for at, expression in enumerate(expressions))
    cases = re.sub(r"\b(r?norm(?:\dd)?)\((?!C)", rf"\1{suffix}(", cases)  # these have no overloads
    kernel = rg.compile(f"""
        #include <algorithm>
        #include <cuComplex.h>
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        #include <thrust/complex.h>
        using T = {real};
        using C = thrust::complex<T>;
        using thrust::polar;
        __device__ T mix(C z) {{ return z.real() + z.imag() * T(0.75); }}
        __device__ T mix(cuDoubleComplex z) {{ return mix(C(cuCreal(z), cuCimag(z))); }}
        __global__ void evaluate(T* y, const T* points) {{
          int i = blockIdx.x * blockDim.x + threadIdx.x, k;
          const T* x = points + 4 * i;
          T a = x[0], b = x[1], c = x[2], d = x[3], p, q;
          switch (blockIdx.x) {{ {cases} }}
        }}""").evaluate
    shape = tuple(points.shape[:2])
    function = rg.torch.function(kernel, outputs={"y": lambda _: shape}, launch=lambda _: shape)
    points, seed = points.clone().requires_grad_(), points.new_ones(shape).requires_grad_()
    (gradient,) = torch.autograd.grad(function(points), points, seed, create_graph=True)
    # The slope of a gradient by its seed is the tangent.
    columns = [torch.autograd.grad(gradient[..., axis].sum(), (seed, points), retain_graph=True) for axis in range(4)]
    return gradient.detach(), *(torch.stack(parts, 2) for parts in zip(*columns, strict=True))


@pytest.mark.parametrize(
    ("cases", "dtype", "tolerance"),
    [
        (rules, torch.float64, 1e-11),
        (rules, torch.float32, 2e-5),
        (real_stand_ins, torch.float64, 1e-11),
        (complex_stand_ins, torch.float64, 1e-11),
        (half_stand_ins, torch.float32, 1e-2),
    ],
    ids=["rules in double", "rules in float", "real", "complex", "half"],
)
def test_where_a_function_is_smooth_both_orders_are_right(cases, dtype, tolerance, device):
    cases = cases()
    tables = zip(*map(truth_of, cases.values()), strict=True)
    points, gradients, hessians = (torch.nn.utils.rnn.pad_sequence(list(t), True, math.nan) for t in tables)
    found = derivatives(cases, points.nan_to_num(0).to(device, dtype))
    wrong = {}
    for mode, got, true in zip(("reverse", "forward", "second"), found, (gradients, gradients, hessians), strict=True):
        right = true.isnan() | ((got.cpu() - true).abs() <= tolerance * (1 + true.abs()))
        for case, point, *axes in (~right).nonzero().tolist():
            at = (case, point, *axes)
            wrong[[*cases][case], mode] = points[case, point].tolist(), axes, got[at].item(), true[at].item()
    assert not wrong, "\n".join(f"{case}: {detail}" for case, detail in wrong.items())


def test_every_stand_in_of_the_math_library_has_a_case():
    defined = re.findall(r"RG_FUNCTION (?:T|void) (\w+)(?:##f)?\((?:T|int n)\b", (HEADERS / "rg_math.h").read_text())
    assert defined
    assert set(defined) <= set(re.findall(r"\w+", " ".join(rules() | real_stand_ins())))


def test_a_tangent_that_a_clamp_has_zeroed_survives_every_infinite_slope(device):
    """Each rule is tried at each number where a domain may end."""
    names = [name for name, formulas in PARTIALS.items() if name not in SPELLED and len(_formulas(formulas)) == 1]
    cases = [*(f"{name}(fmax(a, b))" for name in names), "yn(2, fmax(a, b))", "rhypot(fmax(a, b), 0.0)"]
    points = torch.tensor([[[-9.0, end, 0, 0] for end in (0, 1, -1, 2)]] * len(cases), dtype=torch.float64)
    _, tangents, _ = derivatives(cases, points.to(device))
    assert [case for case, tangent in zip(cases, tangents[..., 0], strict=True) if tangent.any()] == []


TINY = 2.0**-70
CSCH = 1 / math.sinh(1)

# An expression, (a, b), the gradient, and the Hessian.
EDGES = [
    ("atan2(a, b)", (0, 0), [0, 0], [[0, 0], [0, 0]]),
    ("arg(C(a, b))", (0, 0), [0, 0], [[0, 0], [0, 0]]),
    ("atan2(a, T(0))", (0, 0), [0, 0], [[0, 0], [0, 0]]),
    ("pow(a, b)", (TINY, 0), [0, math.log(TINY)], [[0, 1 / TINY], [1 / TINY, math.log(TINY) ** 2]]),
    ("__powf(a, b)", (0, 2), [0, 0], [[2, 0], [0, 0]]),
    ("__powf(a, 1)", (0, 0), [1, 0], [[0, 0], [0, 0]]),
    ("__powf(a, b)", (2, 0), [0, math.log(2)], [[0, 0.5], [0.5, math.log(2) ** 2]]),
    ("j1(a)", (2**-20, 0), [0.5, 0], [[-3 / 8 * 2**-20, 0], [0, 0]]),
    ("cyl_bessel_i1(a)", (2**-20, 0), [0.5, 0], [[3 / 8 * 2**-20, 0], [0, 0]]),
    ("tanh(C(a, M_PI_2)).real()", (1, 0), [-(CSCH**2), 0], [[2 * CSCH**2 / math.tanh(1), 0], [0, 0]]),
    ("tanh(C(1, a)).imag()", (math.pi / 2, 0), [-(CSCH**2), 0], [[0, 0], [0, 0]]),
    ("mix(tanh(C(a, b)))", (1000, 1), [0, 0], [[0, 0], [0, 0]]),
    ("1 / (1 + exp(-a))", (-1000, 0), [0, 0], [[0, 0], [0, 0]]),
    ("sqrt(fmax(a, T(0))) * b + a * b", (-1, 2), [2, -1], [[0, 1], [1, 0]]),
    ("exp(a * b) * sqrt(1 + a * b)", (0, 0), [0, 0], [[0, 1.5], [1.5, 0]]),
    ("(p = log(a), a > 0 ? p : a * b)", (0, 0), [0, 0], [[0, 1], [1, 0]]),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_conventions_and_points_near_the_special_ones(dtype, device):
    points = torch.tensor([[(*point, 0, 0)] for _, point, _, _ in EDGES], dtype=dtype, device=device)
    found = (part[:, 0].tolist() for part in derivatives([edge[0] for edge in EDGES], points))
    for (expression, _, gradient, hessian), reverse, forward, second in zip(EDGES, *found, strict=True):
        got = [*reverse[:2], *forward[:2], *second[0][:2], *second[1][:2]]
        assert got == pytest.approx([*gradient, *gradient, *hessian[0], *hessian[1]], 1e-5, 1e-6), expression


def test_complex_numbers_of_mixed_precision_compute_in_double():
    function = rg.compile("""
        #include <thrust/complex.h>
        __device__ double f(float a) {
          thrust::complex<float> z(a, 0);
          thrust::complex<double> w(0.1, 0);
          static_assert(sizeof(z * 2) == 8 && sizeof(2.0f / z) == 8 && sizeof(z *= 2.0) == 8 && sizeof(w * a) == 16);
          return (z * 0.1 + 0.1 / z + (z - w) * (w + z) + pow(z, 0.1)).real();
        }""").f
    assert function(3.0) == pytest.approx(0.3 + 0.1 / 3 + 8.99 + 3**0.1, 1e-14)
    assert rg.differentiate(function).execute(3.0, 1.0) == pytest.approx(0.1 - 0.1 / 9 + 6 + 0.1 * 3**-0.9, 1e-14)


def two_orders(function, *operands):
    """The gradients of a real loss, and the gradients of a mixture of those."""

    def mixed(parts):
        weighted = [part * (0.5 + at + (0.75j if part.is_complex() else 0)) for at, part in enumerate(parts)]
        return sum(part.real.sum() for part in weighted)

    operands = [operand.clone().requires_grad_() for operand in operands]
    results = function(*operands)
    first = torch.autograd.grad(
        mixed(results if isinstance(results, tuple) else [results]), operands, create_graph=True
    )
    return first, torch.autograd.grad(mixed(first), operands, materialize_grads=True)


def grid(device, dtype, *numbers):
    return torch.tensor(list(itertools.product(*numbers)), dtype=dtype, device=device).unbind(1)


def test_elementwise_powers(device):
    power = rg.elementwise(
        rg.compile("#include <cuda/std/complex>\ntemplate <class T> __device__ T f(T a, T b) { return pow(a, b); }").f
    )
    for dtype in (torch.float64, torch.complex128):
        operands = grid(device, dtype, (1, 2, 0.5), (0, 1, -1, 2))
        assert_close(two_orders(power, *operands), two_orders(lambda a, b: (b * a.log()).exp(), *operands))
        zero = torch.zeros(1, dtype=dtype, device=device)
        for n in (1, 2, 3):
            got = two_orders(lambda a, n=n, zero=zero: power(a, zero + n), zero)
            assert_close(got, two_orders(lambda a, n=n: math.prod([a] * n) + 0 * a * a, zero))


ALL = (0, 1, -1, 2)
OPERATORS = {
    "div_grad": (lambda dy, a, b: (dy / b.conj(), -dy * (a / b / b).conj()), ALL, ALL, (1, -1, 2)),
    "sigmoid_backward": (lambda g, y: g * ((1 - y) * y).conj(), ALL, ALL),
    "tanh_backward": (lambda g, y: g * (1 - y * y).conj(), ALL, ALL),
    "logit_backward": (lambda g, x: g / (x * (1 - x)), ALL, (0.5, 0.25)),
}


@pytest.mark.parametrize("name", rg.ops.__all__)
def test_the_ready_operators(name, device):
    meaning, *numbers = OPERATORS[name]
    operands = grid(device, torch.float64 if name == "logit_backward" else torch.complex128, *numbers)
    assert_close(two_orders(getattr(rg.ops, name), *operands), two_orders(meaning, *operands))
