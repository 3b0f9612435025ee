"""A tile that a block keeps from step to step, and that each thread sweeps for a length of its own."""

from fuzz.marks import optional

SEEDS = range(75_000_000, 76_000_000)


def _length(d, x):
    """It may be the same for some group of threads, and the host may have a bound for it."""
    group = d.pick("t", "t", "t / 4", "t / 32", "0")
    return d.pick(
        f"int(3 * fabs(sin({x}[step * {d.threads} + {group}]))) + 1",
        f"int(3 * fabs(sin({x}[step * {d.threads} + {group}])))",
        f"({group} + step) % 4",
        f"int(2 + 2 * sin(real({group} + step + 1)))",
    )


def _sweep(d, x):
    slot = d.pick("j", "j", "0", f"(t + j) % {d.threads}", "t / 32 + j")
    term = d.pick("total += sin({} * own) / 4;", "total = sin(total + {});", "total = total * cos({}) + own;")
    term = term.format(f"tile[{slot}]")
    if d.chance(0.3):
        term = f"for (int r = 0; r < {d.pick('2', _length(d, x))}; r++) {term}"
    loop = d.pick(
        f"for (int j = 0; j < {_length(d, x)}; j++) {{\n{term}\n}}",
        f"for (int j = 0; j < {_length(d, x)}; j++) {{\nif ((t + j) % 3) {term}\n}}",
        f"for (int j = 0; j < 8; j++) {{\n{term}\nif (j >= {_length(d, x)}) break;\n}}",
    )
    return optional(d.pick("", "", "if (t % 5) ", "if ((t / 32 + step) % 2) ") + loop)


def swept_unevenly(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = (d.pick(32, 48, 64), 1, 1), ""
    threads, blocks, steps = d.threads, d.size(1, 3), d.size(2, 5, 9)
    x, y = d.parameter("x", "const real*"), d.parameter("y", "real*")
    for array in x, y:
        d.reach(array, f"{blocks} * {steps} * {threads}")
    place = f"tile[{d.pick('t', f'(t + step) % {threads}', f'(t + step) % {threads}')}]"
    lines = [
        f"__shared__ real tile[{threads}];\nconst int t = threadIdx.x;\nreal total = 0;\ntile[t] = s;",
        f"for (int step = 0; step < {steps}; step++) {{",
        f"const int at = (blockIdx.x * {steps} + step) * {threads} + t;\nconst real own = {x}[at];",
        f"__syncthreads();\n{place} = sin({d.pick(place, place, 'total')} + own);\n__syncthreads();",
        d.pick("", "total = own;"),
        *(_sweep(d, x) for _ in range(d.pick(1, 1, 2))),
        f"{y}[at] = total;\n}}",
    ]
    return "\n".join(lines), [(blocks,), ("1",), ("1",)], ()
