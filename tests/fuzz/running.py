"""Running extrema over inputs that tie, sums that they rescale, and loops that are nearly either."""

from fuzz.marks import optional

SEEDS = range(63_000_000, 64_000_000)
_SELECTIONS = [
    "top = fmax(top, v);",
    "top = fmax(v, top);",
    "top = fmin(fmax(top, v), v + 1);",
    "top = top > v ? top : v;",
    "if (v > top) top = v, total = w * s;",
    "if (v >= top) top = v, at = j;",
    "if (v > top) total = sin(w);\ntop = fmax(top, v);",
    "top = fmax(fmax(top, v), w);",
    "if (w > top) top = w;\nif (v > top) top = v;",
    "if (j % 3) top = fmax(top, v);\nelse if (w > top) top = w;",
    "top = fmax(top, v), total = fmin(total, w);",
    "top = fmax(top, v), total += v * w;",
    "top = fmax(top, v), total += top;",
    "total += v, top = fmax(top, total);",
    "top = fmax(top * real(0.5f), v);",
]
_RESCALINGS = [
    "real next = fmax(top, v), old = exp(top - next);\ntotal = total * old + {} * exp(v - next), top = next;",
    "real was = top;\nif (v > top) top = v;\ntotal = fma(total, exp((was - top) * s), exp((v - top) * s) * {});",
    "if (v > top) total = total * exp(top - v) + {0}, top = v;\nelse total += {0} * exp(v - top);",
    "if (v > top) total *= exp(top - v), top = v;\ntotal -= j % 4 ? exp(v - top) * {} : real(0);",
    "if (v > top) total = total * exp(top - v) + {0}, top = v;\nelse total += w * exp(v - top);",
    "real next = fmax(top, v);\ntotal = total * exp(top - next) + {} * exp(v - top), top = next;",
    "real next = fmax(top, v);\ntotal = total * exp(top - next) + {}, top = next;",
]


def _step(d):
    step = d.pick(*_SELECTIONS) if d.chance(0.55) else d.pick(*_RESCALINGS).format(d.pick("w", "real(1)", "sin(w)"))
    return d.pick(step, step, f"if ((i + j) % 5) {{\n{step}\n}}")


def _by_tiles(d, x, columns):
    """Gives the opening of the nest, and the element. Some tiles keep what an earlier iteration left in them."""
    size, pitch = d.pick(d.threads, d.threads, d.threads // 2, 2 * d.threads), d.pick(1, 1, 2)
    count = f"min({size}, {columns} - start)"
    guard = d.pick(f"u < {count}", f"start + u < {columns}")
    store = f"tile[{pitch} * u] = {d.pick('{}', '{} * 2').format(f'{x}[start + u]')};"
    store += f"\ntile[2 * u + 1] = {x}[start + u] + 1;" * (pitch - 1)
    fill = f"for (int u = t; u < {size}; u += {d.threads})" if size != d.threads or d.chance(0.3) else "int u = t;\n"
    sweep = d.pick(f"k < {count}; k++) {{", f"k < {size}; k++) if (start + k < {columns}) {{")
    if d.chance(0.2):
        guard, sweep = (
            d.pick(f"{guard} && (start == 0 || u % 2)", f"start == 0 || u + 1 < {count}"),
            f"k < {count}; k++) {{",
        )
        d.reach(x, str(size))
    opening = f"__shared__ real tile[{size * pitch}];\nfor (int start = 0; start < {columns}; start += {size}) {{"
    opening += f"\n__syncthreads();\n{fill} if ({guard}) {{\n{store}\n}}\n__syncthreads();"
    return f"{opening}\nfor (int k = 0; {sweep}\nint j = start + k;", f"tile[{pitch} * k + {d.pick(0, pitch - 1)}]"


def running(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = (d.pick(8, 32), 1, 1), ""
    blocks, columns = d.size(1, 2, literal=0), d.size(1, 6, 21, 70, literal=0.1)
    # A thread's own number has its own array. From a scanned one, the maximum would count as one that threads share.
    x, other, own = (d.parameter("level", "const real*") for _ in range(3))
    y = d.parameter("y", "real*")
    rows = f"{blocks} * {d.threads}"
    for array, length in (x, f"{rows} * {columns}"), (other, f"{rows} + {columns}"), (own, rows), (y, rows):
        d.reach(array, length)
    element = d.pick(f"{x}[i * {columns} + j]", f"{x}[j * {rows} + i]", f"{x}[j]")
    opening = d.pick(
        f"for ({d.index_type} j = 0; j < {columns}; j++) {{",
        f"for (int j = {columns} - 1; j >= t % 3; j -= step) {{",
        f"for (int a = 0; a < {columns}; a += 5) {{\nfor (int j = a; j < min(a + 5, {columns}); j++) {{",
        f"for (int j = 0; j < {columns}; j++) {{\nif ({d.pick('top', f'{other}[j]')} > real(0.6f)) break;",
    )
    if d.chance(0.5):
        opening, element = _by_tiles(d, x, columns)
    lines = [
        "const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;",
        f"real top = {d.pick('-9', f'{own}[i]')}, total = {d.pick('0', 's')};\nint at = 0;",
        opening,
        f"real v = {element}{d.pick('', f' - {own}[i]')}, w = {other}[{d.pick('j', 'i + j')}];",
        _step(d),
        "}" * (opening.count("{") - opening.count("}")),
        f"{y}[i] = real(0){optional(' + sin(top)')}{optional(' + total * (at + 1)')};",
    ]
    return "\n".join(lines), [(blocks,), ("1",), ("1",)], ()
