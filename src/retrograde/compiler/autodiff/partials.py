"""The derivative of each scalar function, for reverse and forward mode alike. Most are in csrc/math_table.h.

A rule has a formula for each operand: `d` times the partial derivative. The operands are `x, y, z, w` and the result
is `r`. Functions are in their double spelling. `... if c else 0` contributes exactly zero where `c` fails.
`varies(y)` is false for a literal or a converted integer.

A second derivative differentiates these formulas. So where a function is smooth, a special case must have the right
slope as well as the right value.
"""

from __future__ import annotations

import re
from pathlib import Path

_MATH_TABLE = (Path(__file__).parents[2] / "csrc" / "math_table.h").read_text(encoding="ascii")
_ROWS = re.findall(r'^RG_\w+\((\w+),((?:\s*"[^"]*")+)', _MATH_TABLE, re.MULTILINE)

# The IR's primitives, and the functions whose parameters do not fit the math table.
PARTIALS = {
    "add": "d, d",
    "sub": "d, -d",
    "neg": "-d",
    "mul": "d * y, d * x",
    "div": "d / y, -(d / y) * r",  # y * y would overflow first
    "rcp": "-(d * r) * r",
    "fma": "d * y, d * x, d",
    "cast": "d",
    "detach": "0",
    "elected": "0, 0, 0",
    "select": "0, d if x else 0, d if not x else 0",
    "only_if": "0, d if x else 0",
    "with_slope": "0, d",
    "saturate": "d if x >= 0 and x <= 1 else 0",
    "ldexp": "ldexp(d, y), 0",
    "scalbn": "scalbn(d, y), 0",
    "scalbln": "scalbln(d, y), 0",
    "norm3d": ", ".join(f"d * ({v} / r) if r != 0 else 0" for v in "xyz"),
    "norm4d": ", ".join(f"d * ({v} / r) if r != 0 else 0" for v in "xyzw"),
    "rnorm3d": ", ".join(f"-d * ({v} * r) * r * r" for v in "xyz"),
    "rnorm4d": ", ".join(f"-d * ({v} * r) * r * r" for v in "xyzw"),
    # CUDA's jn is NaN at 0 from the second order on, so the slope there comes from the series.
    "jn": "0, d * (-j1(y) if x == 0 else (0.5 if x == 1 else 0.25 * y if x == 2 else 0) if y == 0 "
    "else 0.5 * (jn(x - 1, y) - jn(x + 1, y)))",
    "yn": "0, d * (-y1(y) if x == 0 else 0.5 * (yn(x - 1, y) - yn(x + 1, y)))",
    **{name: "".join(strings.split('"')[1::2]) for name, strings in _ROWS},
}

# One that overflowed and was then divided away, as in a sigmoid, must give a zero adjoint no slope rather than NaN.
OVERFLOWING = ("exp", "exp2", "exp10", "expm1", "sinh", "cosh")

# Their slopes are infinite at the end of their domains, where a clamp leaves its result. A zero tangent must stay zero.
SINGULAR = (
    *("div", "rcp", "sqrt", "rsqrt", "cbrt", "rcbrt", "pow", "log", "log2", "log10", "log1p"),
    *("asin", "acos", "acosh", "atanh", "erfinv", "erfcinv", "normcdfinv", "lgamma", "tgamma", "y0", "y1", "yn"),
    *("rhypot", "rnorm3d", "rnorm4d"),
)

# Functions of `x`, or of `x` and `y`, that CUDA lacks.
HELPERS = {
    "lower_power": "pow(1 if y == 1 and x == 0 else x, y - 1)",  # the fast pow(0, 0) is NaN
    # Near zero, the two terms of the slopes of j1 and i1 cancel when differentiated.
    "bessel_is_small": "fabs(x) < (1 / 2 if SINGLE else 1 / 32)",
    "bessel_series": "1 / 2 + x * (3 / 16 + x * (5 / 384 + x * (7 / 18432)))",
    "digamma": "digamma_right(1 - x if x < 0.5 else x) - (PI * cospi(x) / sinpi(x) if x < 0.5 else 0)",
    "digamma_right": "log(x + 10) - 0.5 / (x + 10) - digamma_series(1 / ((x + 10) * (x + 10))) - "
    + " - ".join(f"1 / (x + {shift})" for shift in range(10)),
    "digamma_series": "x * (1 / 12 - x * (1 / 120 - x * (1 / 252 - x * (1 / 240 - x * (1 / 132 - x * 691 / 32760)))))",
    # Far out, the two terms of erfcx's slope cancel.
    "erfcx_tail": "-x / ROOT_PI * (1 - 1.5 * x * (1 - 2.5 * x * (1 - 3.5 * x * (1 - 4.5 * x * (1 - 5.5 * x)))))",
}

_ALIASES = {"fdivide": "div", "double2float": "cast", "tf32": "cast"}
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
