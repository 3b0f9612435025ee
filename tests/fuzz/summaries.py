"""A row's statistics: Welford's update, shifts that cancel, state that threads carry together, and near misses."""

from fuzz.marks import optional

SEEDS = range(67_000_000, 68_000_000)
_ALL = "0xffffffffu"
_WELFORD = {
    "n += 1; real step = v - mean; mean += step / n; squares += step * (v - mean);": 5,
    "real step = v - mean; ++count; mean = fma(step, 1 / real(count), mean); squares += (v - mean) * step;": 3,
    "n += 2; real step = v - mean; mean += step / n; squares += step * (v - mean);": 1,
    "n += 1; real step = v - mean; mean += step / n; squares += step * step;": 1,
    "n += 1; v += mean / 4; real step = v - mean; mean += step / n; squares += step * (v - mean);": 1,
}


def _welford(d, x, length):
    run, update = d.pick(1, 1, 2, 4), d.weighted(_WELFORD)
    update = d.pick(
        update, update, f"if (c + j < {length}) {{ {update} }}", f"if (j != 1) {{ {update} }} else n += t % 2;"
    )
    return [
        f"real mean = {d.pick('0', 's')}, squares = {d.pick('0', 's')}, n = {d.pick('0', '0', '3')};",
        f"int count = {d.pick('0', 'step')};",
        f"for (int c = {run} * t; c < {length}; c += {32 * run})\nfor (int j = 0; j < {run}; j++) {{",
        f"real v = {x}[c + j];\n{update}\n}}",
        f"real result = mean{optional(' + sin(squares)')};",
    ]


def _shifted(d, x, length):
    """The lanes that share the maximum may be fewer than those that share the total."""
    ladder = "for (int by = {}; by; by /= 2) {} = {};"
    other = f"__shfl_xor_sync({_ALL}, top, by)"
    power = d.pick("exp({} - top)", "exp({} - top)", "exp(({} - top) * s)", "exp({} - top * 2)")
    return [
        f"real top = -9, total = 0;\nfor (int c = t; c < {length}; c += 32) top = fmax(top, {x}[c]);",
        ladder.format(d.pick(16, 2), "top", f"fmax(top, {other})"),
        f"for (int c = t; c < {length}; c += 32) total += {power.format(f'{x}[c]')};",
        ladder.format(d.pick(16, 16, 2), "total", f"total + __shfl_xor_sync({_ALL}, total, by)"),
        f"real result = {d.pick(power, power, 'exp({} - top)').format(f'{x}[t]')} / (total{d.pick('', '', ' + 1')});",
        optional(f"result += {d.pick('top', 'top', '2 * top')} + log(total);"),
    ]


def _carried(d, x, length):
    size, each = d.pick(2, 16), "for (int j = 0; j < {}; j++)"
    mix = d.pick("", f"result += __shfl_up_sync({_ALL}, state[0], 1) / 4;", "result += tile[0] * state[1] / 4;")
    return [
        f"__shared__ real tile[32];\nreal state[{size}] = {{}}, result = 0;",
        f"for (int c = 0; c < {length}; c++) {{",
        d.pick("", "", f"if (__syncthreads_and({x}[c] > real(0.9f))) break;"),
        f"__syncthreads();\ntile[t] = sin({x}[c + t]{d.pick('', '', ' + state[1]')});\n__syncthreads();",
        f"{each.format(size)} state[j] = state[j] * tile[j] + {x}[c + t], result += state[j] * tile[31 - j] / 64;",
        f"{mix}\n}}",
    ]


def _guarded(d, x, length):
    run, first = d.pick(2, 4), d.pick(0, 0, 0, 1)
    loads = [f"if ({run} * t + {first + j} < {length}) result += sin({x}[{run} * t + {j}]);" for j in range(run)]
    limit, step = f"{run} * t - 9", f"result = sin(result + {x}[c]);"
    loads += [
        f"for (int c = {first}; c < {length} && c <= {limit}; c += {run - 1}) {step}",
        f"for (int c = t; c < {length}; c += {run}) {{\nif (c >= {limit}) break;\n{step}\n}}",
    ]
    return ["real result = 0;", *loads, f"result += __shfl_xor_sync({_ALL}, result, 1);"]


def _updated(d, x, length):
    """An output's element is set and then updated, perhaps under another name."""
    own = "out[blockIdx.x * 32 + t]"
    same = d.pick(own, f"out[blockIdx.x * 32 + (t + 32 * {length}) % 32]")
    return [
        f"{own} = {d.pick('0', f'{x}[t]')};\nfor (int c = t; c < {length}; c += 16) {{",
        f"{own} += sin({x}[c]);",
        optional(f"if ({x}[c] > 0) {same} = {same} * cos({own});"),
        f"}}\nreal result = {own} * {d.pick('1', 's')};",
    ]


def summarised(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = (32, 1, 1), ""
    rows, length = d.size(1, 3, literal=0), d.size(32, 44, 70, 135, literal=0.1)
    x, y = d.parameter("x", "const real*"), d.parameter("y", "real*")
    d.reach(x, f"{rows} * ({length} + 32)"), d.reach(y, f"{rows} * 32")
    lines = d.weighted({_welford: 3, _shifted: 3, _carried: 2, _guarded: 2, _updated: 2})(d, "row", length)
    opening = f"const int t = threadIdx.x;\nconst real* row = {x} + blockIdx.x * {length};\nreal* out = {y};"
    return "\n".join([opening, *lines, f"{y}[blockIdx.x * 32 + t] = result;"]), [(rows,), ("1",), ("1",)], ()
