"""The CPU's math library and intrinsics, against SciPy, mpmath and exact answers."""

import mpmath
import numpy as np
import pytest
import torch
from runtime.handwritten import code, run
from scipy import special

WIDE = np.concatenate([np.linspace(-6, 6, 120), [-26, -20, 1e-9, 1e-30, 24.9, 25.1, 40, 80, 700]])
UNIT = np.concatenate([np.linspace(0.001, 0.999, 100), 10.0 ** -np.arange(2, 290, 10)])
FUNCTIONS = {
    "erfinv": (special.erfinv, np.concatenate([UNIT[:114], -1 + 10.0 ** -np.arange(1, 16)])),
    "erfcinv": (special.erfcinv, 2 * UNIT),
    "erfcx": (special.erfcx, WIDE),
    "normcdf": (np.vectorize(mpmath.ncdf, [float]), WIDE),
    "normcdfinv": (special.ndtri, UNIT),
    "cyl_bessel_i0": (special.i0, WIDE),
    "cyl_bessel_i1": (special.i1, WIDE),
    "j1": (special.j1, UNIT),
    "y0": (special.y0, UNIT / 2),
    "sinpi": (lambda x: np.sin(np.longdouble(x) * np.arccos(np.longdouble(-1))), np.linspace(-6.01, 6.02, 129)),
    "cospi": (lambda x: np.cos(np.longdouble(x) * np.arccos(np.longdouble(-1))), np.linspace(-6.01, 6.02, 129)),
    "exp10": (special.exp10, WIDE / 4),
    "rsqrt": (lambda x: x**-0.5, UNIT),
    "rcbrt": (lambda x: 1 / np.cbrt(x), WIDE),
}


@pytest.mark.parametrize(
    ("ctype", "suffix", "dtype", "rtol"), [("double", "", "f8", 1e-13), ("float", "f", "f4", 2e-7)]
)
def test_special_functions(ctype, suffix, dtype, rtol):
    x = np.stack([points for _, points in FUNCTIONS.values()]).astype(dtype)
    body = "".join(f"y[{129 * at} + t] = {name}{suffix}(x[{129 * at} + t]);" for at, name in enumerate(FUNCTIONS))
    y = np.zeros_like(x)
    run(code(f"{ctype}* y, {ctype}* x", body), 1, 129, torch.from_numpy(y), torch.from_numpy(x))
    for (name, (truth, _)), points, got in zip(FUNCTIONS.items(), x, y, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, truth(points.astype("f8")).astype(dtype), rtol=rtol, err_msg=name)


EXACT = {
    "erfinv(one)": np.inf,
    "erfinv(one + 1)": np.nan,
    "erfcinv(2 * one)": -np.inf,
    "erfcinv(-one)": np.nan,
    "normcdfinv(one / 2)": 0,
    "normcdf(-one / 0)": 0,
    "erfcx(one / 0)": 0,
    "cyl_bessel_i1(-one / 0)": -np.inf,
    "sinpi(1e15 * one + 1)": 0,
    "cospi(one / 2)": 0,
    "norm3d(2 * one, 3, 6) + norm4df(one, 1, 1, 1)": 9,
    "rnorm4d(one, 1, 1, 1) + rhypotf(0, 4 * one)": 0.75,
    "__saturatef(2 * one) + __saturatef(-one) + __fdividef(one, 4)": 1.25,
    "__fadd_ru(one, 1e-20f)": 1 + 2**-23,
    "__fsub_rd(one, 1e-20f)": 1 - 2**-24,
    "__fmaf_rz(-one, 1, 1e-20f)": -1 + 2**-24,
    "__ddiv_ru(one, 3) - __ddiv_rd(one, 3)": 2**-54,
    "__dsqrt_ru(2 * one) - __dsqrt_rz(2 * one)": 2**-52,
    "__int2float_rz(n * 33554431)": 33554430,
    "__double2float_ru(one + 1e-12)": 1 + 2**-23,
    "__float2int_rn(2.5f * n) + 10 * __float2int_rd(-0.5f * n)": -8,
    "__float2int_rz(1e20f * n)": 2**31 - 1,
    "__float2uint_rn(-5.0f * n)": 0,
    "__popc(255 * n) + 100 * __clz(n - 1) + 10000 * __ffs(8 * n)": 43208,
    "__brev(6 * n)": 0x60000000,
    "__umulhi(0x80000000u * n, 6)": 3,
    "__mul64hi(-n, 5)": -1,
    "__mul24(0x1ffffff * n, 5)": -5,
    "__byte_perm(0x33221100 * n, 0x77665544, 0x7140)": 0x77114400,
    "__funnelshift_l(0x80000000u, n, 33)": 3,
    "__funnelshift_rc(0, 5 * n, 40)": 5,
    "__rhadd(-4 * n, 1) + __sad(-n, 4, 10)": 14,
    "min(-n, 2u) + max(-3ll, -5ll * n) + abs(-7 * n)": 6,
}


def test_edges_and_intrinsics(device):
    body = "const double one = y[0]; const int n = one;" + "".join(
        f"y[{at}] = {text};" for at, text in enumerate(EXACT)
    )
    y = torch.ones(len(EXACT), dtype=torch.float64, device=device)
    run(code("double* y", body), 1, 1, y)
    np.testing.assert_equal(dict(zip(EXACT, y.tolist(), strict=True)), EXACT)
