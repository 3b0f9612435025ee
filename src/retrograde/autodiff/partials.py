"""The derivative of each scalar function. One table serves reverse and forward mode.

A rule has a formula for each operand: `d` times the partial derivative. The operands are `x, y, z, w` and the result
is `r`. Functions are in their double spelling. `... if c else 0` contributes exactly zero where `c` fails.
"""

from __future__ import annotations

import re

PARTIALS = {
    "add": "d, d",
    "sub": "d, -d",
    "neg": "-d",
    "mul": "d * y, d * x",
    "div": "d / y, -(d / y) * r",  # y * y would overflow first
    "rcp": "-(d * r) * r",
    "fma": "d * y, d * x, d",
    "cast": "d",
    "select": "0, d if x else 0, d if not x else 0",
    "only_if": "0, d if x else 0",
    "fabs": "(d if x > 0 else -d) if x != 0 else 0",
    "fmin": "(0.5 * d if x == y else d) if r == x else 0, (0.5 * d if x == y else d) if r == y else 0",
    "fmax": "(0.5 * d if x == y else d) if r == x else 0, (0.5 * d if x == y else d) if r == y else 0",
    "fdim": "d if x > y else 0, -d if x > y else 0",
    "saturate": "d if x >= 0 and x <= 1 else 0",
    "copysign": "(d if r == x else -d) if x != 0 else 0, 0",
    "fmod": "d, -d * rint((x - r) / y)",
    "remainder": "d, -d * rint((x - r) / y)",
    "nextafter": "d, 0",
    "ldexp": "ldexp(d, y), 0",
    "scalbn": "scalbn(d, y), 0",
    "scalbln": "scalbln(d, y), 0",
    "sqrt": "0.5 * d / r",
    "rsqrt": "d * r * (-0.5 * (r * r))",
    "cbrt": "d / (3 * r * r)",
    "rcbrt": "-d * r / (3 * x)",
    "pow": "d * y * pow(x, y - 1) if y != 0 else 0, d * r * log(x) if x != 0 else 0",
    "exp": "d * r",
    "exp2": "d * r * LN2",
    "exp10": "d * r * LN10",
    "expm1": "d * exp(x)",
    "log": "d / x",
    "log2": "d * (1 / LN2) / x",
    "log10": "d * (1 / LN10) / x",
    "log1p": "d / (1 + x)",
    "sin": "d * cos(x)",
    "cos": "-d * sin(x)",
    "tan": "d * (1 + r * r)",
    "sinpi": "d * PI * cospi(x)",
    "cospi": "-d * PI * sinpi(x)",
    "asin": "d * rsqrt((1 - x) * (1 + x))",
    "acos": "-d * rsqrt((1 - x) * (1 + x))",
    "atan": "d / (1 + x * x)",
    "atan2": "d * (y * rhypot(x, y)) * rhypot(x, y), -d * (x * rhypot(x, y)) * rhypot(x, y)",
    "sinh": "d * cosh(x)",
    "cosh": "d * sinh(x)",
    "tanh": "d * (1 - r * r)",
    "asinh": "d * rhypot(x, 1)",
    "acosh": "d * rsqrt(x - 1) * rsqrt(x + 1)",
    "atanh": "d / ((1 - x) * (1 + x))",
    "hypot": ", ".join(f"d * ({v} / r) if r != 0 else 0" for v in "xy"),
    "norm3d": ", ".join(f"d * ({v} / r) if r != 0 else 0" for v in "xyz"),
    "norm4d": ", ".join(f"d * ({v} / r) if r != 0 else 0" for v in "xyzw"),
    "rhypot": ", ".join(f"-d * ({v} * r) * r * r" for v in "xy"),
    "rnorm3d": ", ".join(f"-d * ({v} * r) * r * r" for v in "xyz"),
    "rnorm4d": ", ".join(f"-d * ({v} * r) * r * r" for v in "xyzw"),
    "erf": "d * (2 / ROOT_PI) * exp(-x * x)",
    "erfc": "d * (-2 / ROOT_PI) * exp(-x * x)",
    "erfcx": "d * (erfcx_tail(1 / (x * x)) if x > (8 if SINGLE else 64) else 2 * x * r - 2 / ROOT_PI)",
    "erfinv": "d * (ROOT_PI / 2) * exp(r * r)",
    "erfcinv": "d * (-ROOT_PI / 2) * exp(r * r)",
    "normcdf": "d * (1 / ROOT_2PI) * exp(-0.5 * x * x)",
    "normcdfinv": "d * ROOT_2PI * exp(0.5 * r * r)",
    "lgamma": "d * digamma(x)",
    "tgamma": "d * r * digamma(x)",
    "j0": "-d * j1(x)",
    "j1": "d * (0.5 if x == 0 else j0(x) - r / x)",
    "jn": "0, d * (-j1(y) if x == 0 else 0.5 * (jn(x - 1, y) - jn(x + 1, y)))",
    "y0": "-d * y1(x)",
    "y1": "d * (y0(x) - r / x)",
    "yn": "0, d * (-y1(y) if x == 0 else 0.5 * (yn(x - 1, y) - yn(x + 1, y)))",
    "cyl_bessel_i0": "d * cyl_bessel_i1(x)",
    "cyl_bessel_i1": "d * (0.5 if x == 0 else cyl_bessel_i0(x) - r / x)",
    **dict.fromkeys(["floor", "ceil", "trunc", "rint", "nearbyint", "round", "logb"], "0"),
}

# One that overflowed and was then divided away, as in a sigmoid, must give a zero adjoint no slope rather than NaN.
OVERFLOWING = ("exp", "exp2", "exp10", "expm1", "sinh", "cosh")

# Functions of `x` that CUDA lacks.
HELPERS = {
    "digamma": "digamma_right(1 - x if x < 0.5 else x) - (PI * cospi(x) / sinpi(x) if x < 0.5 else 0)",
    "digamma_right": "log(x + 10) - 0.5 / (x + 10) - digamma_series(1 / ((x + 10) * (x + 10))) - "
    + " - ".join(f"1 / (x + {shift})" for shift in range(10)),
    "digamma_series": "x * (1 / 12 - x * (1 / 120 - x * (1 / 252 - x * (1 / 240 - x * (1 / 132 - x * 691 / 32760)))))",
    # Far out, the two terms of erfcx's slope cancel.
    "erfcx_tail": "-x / ROOT_PI * (1 - 1.5 * x * (1 - 2.5 * x * (1 - 3.5 * x * (1 - 4.5 * x * (1 - 5.5 * x)))))",
}

_ALIASES = {"fdivide": "div", "double2float": "cast"}
_ROUNDED = re.compile(r"__(?:[fd](add|sub|mul|div|rcp|sqrt|rsqrt)|(fma)f?(?:_ieee)?|(double2float))_r[nzud]")


def rule_name(function: str) -> str | None:
    """The entry of `PARTIALS` for any spelling of a function: `exp`, `expf`, `__expf`, `__fmul_rn`."""
    rounded = _ROUNDED.fullmatch(function)
    name = rounded[rounded.lastindex or 0] if rounded else function.removeprefix("__")
    for spelling in (name, name.removesuffix("f")):
        if (found := _ALIASES.get(spelling, spelling)) in PARTIALS:
            return found
    return None


def in_double(function: str) -> str | None:
    """The double form of a function that has a rule."""
    name = rule_name(function)
    return None if name in ("rcp", "saturate") else name
