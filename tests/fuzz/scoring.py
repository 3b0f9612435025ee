"""Attention that keeps a row of scores in memory, and kernels whose row is not quite what its last sweep stored."""

from fuzz.draft import FULL_MASK

SEEDS = range(69_000_000, 70_000_000)
_MOST_KEYS, _DEPTH = 70, 10
_SYNC = "__syncthreads();"


def _reduced(d, name, join, neutral, group):
    """Most ways leave the group's result in each of its threads."""
    shuffled = f"__shfl_xor_sync({FULL_MASK}, {name}, by)"
    butterfly = f"for (int by = 16; by; by /= 2) {name} = {join.format(name, shuffled)};"
    if group < d.threads:
        return butterfly * (group > 1 and d.chance(0.9))
    tree = f"""spare[t] = {name};\n{_SYNC}
        for (int by = {group} / 2; by; by /= 2) {{
        if (t < by) spare[t] = {join.format("spare[t]", "spare[t + by]")};\n{_SYNC}\n}}
        {name} = spare[{d.weighted({"0": 8, "t % 2": 1})}];\n{_SYNC}"""
    slot = d.weighted({"t % 32": 5, "(t + t / 32) % 32": 1, "t": 1})
    twice = f"""{butterfly}\nif (t % 32 == 0) spare[t / 32] = {name};\n{_SYNC}
        {name} = {slot} < {group // 32} ? spare[{slot}] : real({neutral});\n{butterfly}\n{_SYNC}"""
    return d.weighted({tree: 4, twice: 4, butterfly: 1, "": 0.5})


def scoring(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = (d.pick(32, 64, 64), 1, 1), ""
    group = d.pick(d.threads, d.threads, 32, 1)
    each_block, (lane, part) = d.threads // group, ("t", 0) if group == d.threads else (f"t % {group}", f"t / {group}")
    rows, keys, width = d.size(3, 18), d.size(_MOST_KEYS, 64, literal=0.1), d.size(2, 3)
    q, k, values = (d.parameter("x", "const real*") for _ in range(3))
    y = d.parameter("y", "real*")
    for array in q, k, values, y:
        d.reach(array, f"{(_MOST_KEYS + 64) * _DEPTH}")

    def sweep(statement, stop=keys, counter="j"):
        first = d.weighted({"lane": 12, f"{group - 1} - lane": 1})
        return f"for (int {counter} = {first}; {counter} < {stop}; {counter} += {group}) {{\n{statement}\n}}\n{_SYNC}"

    if group == 1:
        arrays = f"real row[{_MOST_KEYS}], own[{_DEPTH}];"
    elif d.chance(0.5):
        d.shared = each_block * (_MOST_KEYS + _DEPTH) + d.threads
        arrays = f"""extern __shared__ real dynamic[];
            real *own = dynamic + part * {_DEPTH}, *spare = dynamic + {each_block} * ({_DEPTH} + {keys});
            real* row = dynamic + {each_block * _DEPTH} + part * {keys};"""
    else:
        arrays = f"""__shared__ real rows[{each_block}][{_MOST_KEYS}], owns[{each_block}][{_DEPTH}], spare[{d.threads}];
            real *row = rows[part], *own = owns[part];"""
    query, stop = f"{q}[i * {_DEPTH} + c]", d.pick(keys, keys, f"min({keys}, i + 40)")
    staged = d.chance(0.4)
    term = f"{'own[c]' if staged else query} * {k}[j * {_DEPTH} + c]"
    dot = f"real dot = 0;\nfor (int c = 0; c < {_DEPTH}; c++) dot += {term};"
    score = d.pick("dot / 4", "dot / 4", "tanh(dot * s)", "(i + j) % 3 ? dot / 4 : real(-3)", "dot / (lane + 2)")
    odd = d.weighted({"": 6, "if (j % 3) ": 1, f"if (j < {keys} - 1) ": 1, "if (j) ": 1})
    reach = d.weighted({stop: 8, f"{stop} - step": 1, keys: 1})
    meddling = {
        "": 8,
        f"if (lane == 0) row[{d.pick('step', f'{keys} - 1')}] *= 2;\n{_SYNC}": 1,
        sweep("row[j] *= s;", f"{keys} / 2"): 1,
        f"for (int again = 0; again < step; again++) {{\n{sweep('row[j] = sin(row[j]);')}\n}}": 1,
    }
    weight = d.pick("row[j]", "row[j]", "exp(row[j] - top)")
    update = d.pick("row[j] = exp(row[j] - top), total += row[j];", "total += exp(row[j] - top);")
    normalised = d.chance(0.3)
    element = d.weighted({"j": 8, f"{stop} - 1 - j": 1, "j / 2": 1})
    lines = [
        f"const int t = threadIdx.x, lane = {lane}, part = {part}, at = blockIdx.x * {each_block} + part;",
        f"const int i = min(at, {rows} - 1);\n{arrays}\nreal top = -9, total = 0;",
        sweep(f"row[j] = {values}[j];"),
        sweep(f"own[c] = {query};", _DEPTH, "c") * staged,
        sweep(f"{dot}\n{odd}row[j] = {score};", reach),
        sweep("top = fmax(top, row[j]);", stop),
        _reduced(d, "top", "fmax({}, {})", -9, group),
        d.weighted(meddling),
        sweep(update, stop),
        _reduced(d, "total", "{} + {}", 0, group),
        sweep("row[j] = row[j] / (total + 1);", stop) * normalised,
        sweep(
            f"""real sum = 0;
            for (int j = 0; j < {stop}; j++) sum += {weight.replace("j", element)} * {values}[j * {width} + c];
            if (at < {rows}) {y}[i * {width} + c] = sum{" / (total + 1)" * (not normalised)};""",
            width,
            "c",
        ),
    ]
    return "\n".join(lines), [(f"({rows} + {each_block - 1}) / {each_block}",), ("1",), ("1",)], ()
