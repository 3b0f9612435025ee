"""Calls of functions with custom derivatives.

`steeper` changes no value, but doubles a dual number's slope. The rules here say so too, and the bodies do not, so a
compiler that passed over a rule would be found out.
"""

from typing import NamedTuple

from fuzz.addresses import own_pointee, plain_input
from fuzz.expressions import local, real
from fuzz.marks import optional


class Rules(NamedTuple):
    function: str
    pullback: str
    pushforward: str


_PAIR = "clad::ValueAndPushforward<real, real>"
_BY_VALUE = Rules(
    "real NAME(real a, real b) { return steeper(a * sin(b)); }",
    """void NAME_pullback(real a, real b, real d_r, real* d_a, real* d_b) {
    *d_a += 2 * sin(b) * d_r;
    *d_b += 2 * a * cos(b) * d_r;
    }""",
    _PAIR
    + """ NAME_pushforward(real a, real b, real d_a, real d_b) {
    return {NAME(a, b), 2 * (d_a * sin(b) + a * cos(b) * d_b)};
    }""",
)
_READS = Rules(
    """real NAME(const real* p, int m, real b) {
    real sum = 0;
    for (int e = 0; e < m; e++) sum += sin(p[e] * b);
    return steeper(sum);
    }""",
    """void NAME_pullback(const real* p, int m, real b, real d_r, real* d_p, int*, real* d_b) {
    for (int e = 0; e < m; e++) {
    real slope = 2 * cos(p[e] * b) * d_r;
    d_p[e] += slope * b;
    *d_b += slope * p[e];
    }
    }""",
    _PAIR
    + """ NAME_pushforward(const real* p, int m, real b, const real* d_p, int, real d_b) {
    real slope = 0;
    for (int e = 0; e < m; e++) slope += 2 * cos(p[e] * b) * (d_p[e] * b + p[e] * d_b);
    return {NAME(p, m, b), slope};
    }""",
)
_UPDATES = Rules(
    "void NAME(real& a, real b) { a = steeper(0.25f * sin(a + b)); }",
    """void NAME_pullback(real& a, real b, real* d_a, real* d_b) {
    real slope = 0.5f * cos(a + b) * *d_a;
    *d_a = slope;
    *d_b += slope;
    }""",
    """void NAME_pushforward(real& a, real b, real& d_a, real d_b) {
    d_a = 0.5f * cos(a + b) * (d_a + d_b);
    NAME(a, b);
    }""",
)
_OVERWRITES = Rules(
    "void NAME(real& a, real b) { a = steeper(0.25f * sin(b)); }",
    """void NAME_pullback(real& a, real b, real* d_a, real* d_b) {
    *d_b += 0.5f * cos(b) * *d_a;
    *d_a = 0;
    }""",
    """void NAME_pushforward(real& a, real b, real& d_a, real d_b) {
    d_a = 0.5f * cos(b) * d_b;
    NAME(a, b);
    }""",
)
_LETS_THROUGH = Rules(
    "void NAME(real& a, real b) { a += 0.125f; }",
    "void NAME_pullback(real& a, real b, real* d_a, real* d_b) {}",
    "void NAME_pushforward(real& a, real b, real& d_a, real d_b) { NAME(a, b); }",
)


def _define(d, function, *rules):
    name = d.name("helper")
    lines = [f"__device__ {function}", "namespace clad::custom_derivatives {", *(f"__device__ {r}" for r in rules), "}"]
    d.helpers.append(optional("\n".join(lines).replace("NAME", name)))
    return name


def call_by_value(d, scope):
    """Either rule serves both modes."""
    name = _define(d, _BY_VALUE.function, *d.pick(_BY_VALUE[1:2], _BY_VALUE[2:], _BY_VALUE[1:]))
    result = d.name("v")
    return f"real {result} = {name}(sin({real(d, scope, 1)}), {real(d, scope, 1)});", scope.plus(variables=result)


def call_to_read(d, scope):
    axis, result = d.pick(*scope.axes), d.name("v")
    places = [f"{plain_input(d, f'{axis.extent} + 12')} + {axis.name}, {d.pick(1, 3, f'(int){axis.name} % 4')}"]
    places += [f"{name}, {length}" for name, length in scope.rows] * 2
    places += [f"&{tile.at(f't % {tile.length - 1}')}, 2" for tile in scope.tiles if not tile.narrow]
    call = f"{_define(d, *_READS)}({d.pick(*places)}, sin({real(d, scope, 1)}))"
    return f"real {result} = 0.125f * {call};", scope.plus(variables=result)


def call_to_write(d, scope):
    name, target = _define(d, *d.pick(_UPDATES, _OVERWRITES, _LETS_THROUGH)), own_pointee(d, scope) or local(d, scope)
    return f"{name}({target}, {real(d, scope, 1)});", scope
