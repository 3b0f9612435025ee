"""Loops that carry a state for as long as the data decide, which is longer than their tapes' first window."""

from fuzz.marks import optional

SEEDS = range(77_000_000, 78_000_000)


def _length(d, x, most):
    """It may be the same for a warp or a block."""
    place = d.pick("i", "i", "i / 32", "blockIdx.x")
    return f"int({most} * fabs(sin(7 * {x}[{place}])))"


def _step(d, item):
    update = d.pick(
        "a += sin(a + {}) / 8;",
        "b += a * {0} / 8, a *= 1 - {0} * {0} / (16 + 16 * {0} * {0});",
        "real was = a;\na = a * real(0.9f) + sin(b) / 8, b = b * real(0.9f) + was * {} / 16;",
        "a += cos(a * own + {}) / (8 + hits), hits = (hits + 1) % 5;",
    ).format(item)
    return d.pick(update, update, f"if (sin(3 * {item} + own) > real(0.2f)) {{\n{update}\n}}")


def _march(d, x, w, most, depth=0):
    k = d.name("k")
    step = _step(d, d.pick(f"{w}[{k} % 64]", f"{w}[({k} + i) % 64]", "own", f"{w}[i % 64]"))
    if d.chance(0.2):
        step = f"held[{k} % 3] = a;\n{step}\na += held[({k} + i) % 3] / 8;"
    if not depth and d.chance(0.25):
        step += "\n" + optional(_march(d, x, w, 14, depth + 1))
    length = _length(d, x, most)
    loop = d.pick(
        f"for ({d.index_type} {k} = 0; {k} < {length}; {k}++) {{\n{step}\n}}",
        f"for (int {k} = {length}; {k} > 0; {k} -= step) {{\n{step}\n}}",
        f"for (int {k} = 0; ; {k}++) {{\n{step}\nif ({k} * {k} > {most} * {length}) break;\n}}",
        f"for (int {k} = 0; {k} < {most + 300}; {k}++) {{\nif ({k} % {most} == {length}) break;\n{step}\n}}",
    )
    return d.pick("", "", "if (i % 3) ", "if (blockIdx.x % 2 == 0) ") + loop


def _batches(d, x, w):
    """A block takes a list through a tile, and may vote to stop."""
    size, count = d.pick(4, 6, 8), f"int({d.pick(30, 130)} * fabs(sin(7 * {x}[blockIdx.x])))"
    vote = d.pick("__syncthreads_and(done)", f"__syncthreads_count(done) > {d.threads - d.pick(1, 9)}")
    opening = d.pick(*[f"if ({vote}) break;"] * 3, f"int all = {vote};\nif (all) break;\nb += all;", "__syncthreads();")
    fill = d.pick(*[f"t < {size} && start + t < end"] * 3, f"t < {size} && (start == 0 || t % 2)")
    within = d.pick(f"j < min({size}, end - start)", f"j < {size} && start + j < end")
    stop = d.pick("done = start + j > limit;", "done = ++seen > limit / 2;")
    step = d.pick(*["if (exp(v * own) > real(0.9f)) {{\n{}\n{}\n}}"] * 2, "{}\n{}").format(_step(d, "v"), stop)
    lines = [
        f"__shared__ real tile[{size}];\nconst int end = {count}, limit = {_length(d, x, 150)};",
        "bool done = t % 7 == 6;\nint seen = 0;",
        f"{d.pick('', '', 'if (blockIdx.x != 1) ')}for (int start = 0; start < end; start += {size}) {{\n{opening}",
        f"if ({fill}) tile[t] = {w}[(start + t) % 64] * s;\n__syncthreads();",
        f"for (int j = 0; !done && {within}; j++) {{\nconst real v = tile[j];\n{step}\n}}\n}}",
    ]
    return "\n".join(lines)


def marched(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = (d.pick(32, 48, 64, 128), 1, 1), ""
    blocks = d.size(1, 3)
    x, w, y = d.parameter("x", "const real*"), d.parameter("x", "const real*"), d.parameter("y", "real*")
    for array, length in (x, f"{blocks} * {d.threads}"), (w, "64"), (y, f"{blocks} * {d.threads}"):
        d.reach(array, length)
    loops = [optional(_march(d, x, w, d.pick(20, 45, 100))) for _ in range(d.pick(1, 1, 2))]
    lines = [
        f"const int t = threadIdx.x, i = blockIdx.x * {d.threads} + t;\nconst real own = {x}[i];",
        f"real a = {d.pick('1', 'own', 's')}, b = {d.pick('0', 'own * s')}, held[3] = {{}};\nint hits = 0;",
        *([_batches(d, x, w)] if d.chance(0.4) else loops),
        f"{y}[i] = {d.pick('a + b', 'a * b + a', 'sin(a) + b')};",
    ]
    return "\n".join(lines), [(blocks,), ("1",), ("1",)], ()
