"""Attention under any score and mask, with lanes that share a row, and loops that nearly rescale as it does."""

from fuzz.marks import optional

SEEDS = range(65_000_000, 66_000_000)
_UPDATES = {
    "real next = fmax(top, v), old = exp(top - next), p = exp(v - next);\n{0} top = next;": 6,
    "real next = top < v ? v : top, old = exp((top - next) * s), p = exp((v - next) * s);\n{0} top = next;": 2,
    "real old = 1, p = 1 / (1 + v * v);\n{0}": 2,
    "real next = fmax(top, v), old = exp(top - next), p = exp(v - top);\n{0} top = next;": 1,
    "real next = fmax(top, v), old = exp((top - next) * 2), p = exp(v - next);\n{0} top = next;": 1,
    "real next = fmax(top, v), old = exp(top - next), p = exp(v - next);\n{0} top = v;": 1,
    "real next = fmax(top, v + part), old = exp(top - next), p = exp(v - next);\n{0} top = next;": 2,
}


def attending(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow, lanes = (32, 1, 1), "", d.pick(1, 1, 2, 4)
    depth, width, rows, keys = d.pick(12, 20), d.pick(2, 3), d.size(5, 19, 33), d.size(3, 17, 21)
    q, k, values, bias = (d.parameter("x", "const real*") for _ in range(4))
    y, k = d.parameter("y", "real*"), d.pick(k, k, q)
    for array in q, k, values, bias, y:
        d.reach(array, f"2 * ({rows} + {keys}) * 21 + {rows} * {keys}")
    key = d.pick(f"(h * {keys} + j) * {depth} + c", f"c * {keys} + j")
    score = d.pick(
        "dot / 4", "dot / 4", "tanh(dot * s)", f"dot / 4 + {bias}[i * {keys} + j]", "dot / 8 - (i - j) * s / 9"
    )
    stop, mask = d.pick(keys, keys, f"min({keys}, i + 1)"), d.pick("true", "true", "j <= i", "(i + j) % 3 || !j")
    each, column = f"for (int c = 0; c < {width}; c++)", f"(c * {lanes} + part)"
    kept = d.pick("p", "p", "((i + 2 * j) % 4 ? p * 2 : real(0))")
    add = f"{each} sum[c] = sum[c] * old + {kept} * {values}[j * {width * lanes} + {column}];\ntotal = total * old + p;"
    if lanes > 1:
        stop = keys
    lines = [
        f"const int at = blockIdx.x * 32 + threadIdx.x, part = at % {lanes}, h = blockIdx.y;",
        f"const int i = min(at / {lanes}, {rows} - 1);",
        f"real top = {d.pick('-9', '-9', 's')}, total = 0, sum[{width}] = {{}};",
        f"for (int j = 0; j < {stop}; j++) {{\nreal dot = 0;",
        f"for (int c = part; c < {depth}; c += {lanes}) dot += {q}[(h * {rows} + i) * {depth} + c] * {k}[{key}];",
        f"for (int by = 1; by < {lanes}; by *= 2) dot += __shfl_xor_sync(0xffffffffu, dot, by);",
        f"if ({mask}) {{\nreal v = {score};",
        d.weighted(_UPDATES).format(add),
        "}\n}",
        f"if (at / {lanes} < {rows}) {each} {y}[(h * {rows} + i) * {width * lanes} + {column}] = ",
        f"{d.pick('sum[c] / total', 'sum[c] / total', 'sum[c] / (total + 1)')}{optional(' + top + log(total)')};",
    ]
    return "\n".join(lines), [(f"({rows} * {lanes} + 31) / 32",), ("1", "2"), ("1",)], ()
