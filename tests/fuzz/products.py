"""Kernels that multiply two matrices, in a thread's loop or through shared tiles, and some that nearly do."""

from fuzz.marks import optional

SEEDS = range(59_000_000, 60_000_000)
NARROW_SEEDS = range(61_000_000, 62_000_000)  # of 16-bit operands, large enough to be packed for tensor cores


def _operand(d, array, lines, depth):
    """Gives the text of an element, for a line and a place along the sum."""
    index = d.pick(f"({{0}}) * {depth} + {{1}}", f"({{1}}) * {lines} + {{0}}", "({0}) * step + {1}")
    d.reach(array, f"{lines} * {depth} + 3 * {lines} + {depth}")
    load = f"{array}[{index}]"
    if d.narrow:
        return d.pick(*[f"real({load})"] * 3, f"(({{0}}) % 3 ? real({load}) : real(0))")
    return d.pick(load, load, load, f"sin({load})", f"fmax({load}, real(0))", f"(({{0}}) % 3 ? {load} : real(0))")


def multiplied_in_16_bits(d):
    d.narrow, d.precision = d.pick("float16", "bfloat16"), "float"
    return _multiplied(d, "const narrow*", (65, 72), (66, 80), (67, 96))


def multiplied(d):
    d.narrow = ""
    return _multiplied(d, "const real*", (16, 19, 3), (16, 33, 5), (16, 21, 2))


def _multiplied(d, operand, *sizes):
    """Gives the body, the grid's extents, and no spare dimensions."""
    side = d.pick(4, 8)
    d.block, each = (side, side, 1), d.pick(1, 1, 2)
    rows, columns, depth = (d.size(*values) for values in sizes)
    first, target = d.parameter("x", operand), d.parameter("y", "real*")
    second = d.pick(first, *[d.parameter("x", operand)] * 3)
    left, right = _operand(d, first, rows, depth), _operand(d, second, columns, depth)
    d.reach(target, f"{rows} * {columns}")
    place = f"blockIdx.y * {side * each} + ty, n = blockIdx.x * {side} + tx"
    lines = [f"const {d.index_type} tx = threadIdx.x, ty = threadIdx.y, m = {place};", f"real sum[{each}] = {{}};"]
    own, row = f"for (int i = 0; i < {each}; i++)", f"m + {side} * i"
    add = d.weighted({"sum[i] += {} * {};": 6, "sum[i] = fma({}, {}, sum[i]);": 2, "sum[i] = sum[i] / 2 + {} * {};": 1})
    if d.chance(0.5):
        stop, mask = d.pick(depth, depth, f"min({depth}, int(m) + 1)"), d.pick("", "", " && k != n", " && k <= m")
        lines += [
            f"for (int k = 0; k < {stop}; k++) {own}",
            f"if ({row} < {rows} && n < {columns}{mask}) {add.format(left.format(row, 'k'), right.format('n', 'k'))}",
        ]
    else:
        stages = d.pick(1, 1, 2, 3)

        def fetch(stage, start):
            return f"""{own} left[{stage}][ty + {side} * i][tx] = {row} < {rows} && {start} + tx < {depth}
                ? {left.format(row, f"{start} + tx")} : real(0);
                right[{stage}][ty][tx] = n < {columns} && {start} + ty < {depth}
                ? {right.format("n", f"{start} + ty")} : real(0);"""

        term = add.format(f"left[stage][ty + {side} * i][k]", "right[stage][k][tx]")
        multiply = f"for (int k = 0; k < {side}; k++) {own} {term}\nstage = (stage + 1) % {stages};"
        lines += [
            f"__shared__ real left[{stages}][{side * each}][{side}], right[{stages}][{side}][{side + 1}];",
            "int stage = 0;",
            *(fetch(stage, stage * side) for stage in range(stages - 1)),
            f"for (int start = {(stages - 1) * side}; start < {depth}; start += {side}) {{",
            fetch(f"(stage + {stages - 1}) % {stages}", "start"),
            f"__syncthreads();\n{multiply}\n__syncthreads();\n}}",
            "__syncthreads();",
            *[multiply] * (stages - 1),
        ]
    result = d.pick("sum[i]", "sum[i] * s", "sin(sum[i] / 4)", "sum[i] * sum[0]")
    lines += [
        optional(f"{own} sum[i] += s;"),
        f"{own} if ({row} < {rows} && n < {columns}) {target}[({row}) * {columns} + n] {d.pick('=', '+=')} {result};",
    ]
    across, down = f"({columns} + {side - 1}) / {side}", f"({rows} + {side * each - 1}) / {side * each}"
    return "\n".join(lines), [(across, f"{across} + 1"), (down, down, "1"), ("1",)], ()
