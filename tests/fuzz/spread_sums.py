"""Products whose sums are made in the output itself, or in parts by a group of lanes, and some that nearly are."""

from fuzz.draft import FULL_MASK

SEEDS = range(73_000_000, 74_000_000)


def _in_the_output(d, term, y, rows, columns, depth):
    """A thread to a row."""
    each, element = f"for (int n = 0; n < {columns}; n++)", f"{y}[m * {columns} + n]"
    update = d.weighted(
        {
            f"{element} += {term};": 4,
            f"atomicAdd(&{element}, {term});": 2,
            f"{element} = {element} * s + {term};": 2,
            f"if (n != k) {element} += {term};": 1,
            f"{element} += {term}, {y}[m * {columns}] += s;": 1,
        }
    )
    update = d.pick(update, update, f"if (m % 3) {{\n{update}\n}}")
    stop = d.pick(depth, depth, f"min({depth}, m)")
    steps = d.pick("{0} {1} {{\n{2}\n}}", "{1} {0} {{\n{2}\n}}", "{0} if (k != 1) {1} {{\n{2}\n}}")
    first = d.pick("", f"{each} {element} = 0;", f"{each} {element} = s * n;", f"{each} if (n) {element} = 0;")
    last = d.pick("", "", f"{each} {element} = sin({element});", f"{y}[m * {columns}] *= s;")
    loops = steps.format(f"for (int k = 0; k < {stop}; k++)", each, update)
    return [
        f"const int m = blockIdx.x * {d.threads} + threadIdx.x;\nif (m >= {rows}) return;",
        first,
        loops,
        last,
    ], rows


def _in_parts(d, term, y, rows, columns, depth):
    """A group of lanes to an element."""
    group = d.pick(8, 32, d.threads)
    width, kind = min(group, 32), d.pick("xor", "down")
    first, last = d.weighted({(width // 2, 0): 6, (width // 4, 0): 1, (width // 2, 1): 1})
    join = d.weighted({"sum + {}": 8, "sum + {} * 2": 1, "sum - {}": 1}).format(
        f"__shfl_{kind}_sync({FULL_MASK}, sum, by, {width})"
    )
    reduce = f"for (int by = {first}; by > {last}; by /= 2) sum = {join};"
    if group > 32:
        warps = f"""{reduce}\nif (t % 32 == 0) parts[t / 32] = sum;\n__syncthreads();
            sum = parts[0] + parts[{d.pick(1, 1, 0)}];"""
        tree = f"""parts[t] = sum;\n__syncthreads();
            for (int by = 32; by > {last}; by /= 2) {{\nif (t < by) parts[t] += parts[t + by];\n__syncthreads();\n}}
            sum = parts[{d.pick(0, 0, "t")}];"""
        reduce = f"__shared__ real parts[64];\n{d.pick(warps, tree)}"
    loop = f"for (int k = lane; k < {depth}; k += {group}) sum += {term};"
    exists = f"m < {rows}"
    lines = [
        f"const int t = threadIdx.x, lane = t % {group}, at = (blockIdx.x * {d.threads} + t) / {group};",
        f"const int m = at / {columns}, n = at % {columns};\nreal sum = {d.pick(0, 0, 's')}, other = 0;",
        f"if ({exists}{d.weighted({'': 6, ' && lane != 2': 1})}) {loop}",
        d.weighted({"": 6, "other = sum;": 1, "sum = sin(sum);": 1}),
        reduce,
        f"if ({exists} && lane == {d.pick(0, 0, 0, 1)}) {y}[at] = {d.pick('sum', 'sin(sum / 4)')} + other;",
    ]
    return lines, f"{rows} * {columns} * {group}"


def spread(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = (d.pick(32, 64), 1, 1), ""
    rows, columns, depth = d.size(3, 5), d.size(2, 3, 7), d.size(70, 130, 9)
    left, right, y = d.parameter("x", "const real*"), d.parameter("x", "const real*"), d.parameter("y", "real*")
    for array in left, right, y:
        d.reach(array, f"({rows} + {columns}) * {depth}")
    term = f"{left}[m * {depth} + k] * {right}[{d.pick(f'n * {depth} + k', f'k * {columns} + n')}]"
    lines, threads = d.pick(_in_the_output, _in_parts)(d, term, y, rows, columns, depth)
    return "\n".join(lines), [(f"({threads} + {d.threads - 1}) / {d.threads}",), ("1",), ("1",)], ()
