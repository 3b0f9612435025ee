"""Kernels in which a warp sweeps its row in runs, then the row's tail, and then again lane by lane."""

from fuzz.marks import optional

SEEDS = range(79_000_000, 80_000_000)
_TAKE = "{{ real v = {}, next = fmax(top, v);\ntotal = total * exp(top - next) + exp(v - next), top = next; }}"
_NEARLY = [  # in each, the maximum before the tail has a slope
    "{{ real v = {}, next = fmax(top, v);\ntotal = total + exp(v - next), top = next; }}",
    "{{ total += exp({} - top), top += real(0.5f) * top; }}",
    "{{ total *= exp(top / 9), total += exp({} - top); }}",
]
_BUTTERFLY = "for (int by = 16; by > 0; by /= 2) {0} = {1};"


def _total(d, sweep):
    """Gives the statements, and an output's value."""
    summed = _BUTTERFLY.format("total", "total + __shfl_xor_sync(~0u, total, by)")
    if d.chance(0.3):
        term = "total += sin({}) / 4;"
        return [sweep(term, term), summed], "in[c] * total"
    tail = d.pick(_TAKE, _TAKE, *_NEARLY)
    joined = _BUTTERFLY.format("all", "fmax(all, __shfl_xor_sync(~0u, all, by))")
    rescale = d.pick(*["total *= exp(top - all);"] * 3, "if (lane % 2) total *= exp(top - all);")
    return [sweep(_TAKE, tail), "real all = top;", joined, rescale, summed], "exp(in[c] - all) / total"


def swept_by_warps(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    warps, run = d.pick(1, 2, 3), d.pick(2, 4)
    d.block, d.narrow = d.pick((32 * warps, 1, 1), (32, warps, 1)), ""
    rows, width = d.size(1, 4, 7), d.size(130, 200, 256)
    x, y = d.parameter("x", "const real*"), d.parameter("y", "real*")
    pitch = d.pick(width, width, f"({width} + 4)", f"({width} - 2)")
    for array in x, y:
        d.reach(array, f"{rows} * ({width} + 4)")

    def sweep(take, tail):
        runs = f"for (int c = lane; c < length / {run}; c += 32) for (int j = 0; j < {run}; j++)"
        last = f"length / {run} * {run} + lane"
        rest = optional(f"if ({last} < length) " + tail.format(f"in[{last}]"))
        return f"{runs} {take.format(f'in[{run} * c + j]')}\n{rest}"

    statements, value = _total(d, sweep)
    warp = "threadIdx.y" if d.block[1] > 1 else "threadIdx.x / 32"
    lines = [
        f"const int lane = threadIdx.x % 32, row = blockIdx.x * {warps} + {warp};\nif (row >= {rows}) return;",
        f"const int length = {d.pick(width, f'{width} - 1', f'row * 37 % {width} + 1')};",
        f"const real* in = {x} + row * {pitch};\nreal top = -9, total = 0;",
        *statements,
        f"for (int c = lane; c < length; c += 32) {y}[row * {width} + c] = {value};",
    ]
    return "\n".join(lines), [(f"({rows} + {warps - 1}) / {warps}",), ("1",), ("1",)], ()
