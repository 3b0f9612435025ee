"""Kernels in which a block sweeps its row several times, each time sharing it out in another way."""

from fuzz.marks import optional

SEEDS = range(57_000_000, 58_000_000)


def _sweep(d, length, work):
    """`work` gives the statement for a column and its value."""
    run, threads = d.pick(1, 2, 4), d.threads
    thread = d.pick("t", "t", f"({threads - 1} - t)")
    loop = f"for ({d.index_type} c = {run} * {thread}; c < {length}; c += {run * threads}) {{"
    each = f"for (int j = 0; j < {run}; j++)"
    if d.chance(0.4):
        return f"{loop}\n{each} {work('c + j', 'real(in[c + j])')}\n}}"
    stop = d.pick("", "", "if (j == step + t % 2) break; ")
    change = optional(f"{each} {{ {stop}held[j] = sin(held[j]) + held[0] * s; }}")
    use = work("c + j", d.pick("held[j]", "held[j]", "held[0]"))
    return f"{loop}\nreal held[{run}];\n{each} held[j] = in[c + j];\n{change}\n{each} {use}\n}}"


def _exchange(d):
    """Through a tile that each use reads in its own way."""
    threads = d.threads
    slots = d.random.sample(["t", f"{threads - 1} - t", "t / 2", "0", f"(t + step) % {threads}"], 2)
    between = d.pick("__syncthreads();", "__syncthreads();", "if (step > 1) __syncthreads();", "")
    reads = [f"total = sin(tile[{slots[0]}]);", between, f"total += tile[{slots[1]}] / 8;"]
    return "\n".join([f"tile[{d.pick('t', f'{threads - 1} - t')}] = total;", "__syncthreads();", *reads])


def swept(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = (d.pick(32, 64), 1, 1), d.pick("", "float16", "bfloat16")
    rows, length = d.size(1, 3, 4), d.size(40, 128, 260, d.pick(64, 70))
    pitch = d.pick(length, length, f"({length} + 4)")
    item = "narrow" if d.narrow else "real"
    source, target = d.parameter("x", f"const {item}*"), d.parameter("y", "real*")
    d.reach(source, f"({rows} - 1) * {pitch} + ({length} + 3) / 4 * 4")
    d.reach(target, f"{rows} * ({length} + 4)")
    lines = [
        f"__shared__ real tile[{d.threads}];",
        "const int t = threadIdx.x;",
        f"for (int row = blockIdx.x; row < {rows}; row += gridDim.x) {{",
        f"const {item}* in = {source} + row * {pitch};",
        f"real total = 0, *out = {target} + row * ({length} + 4);",
    ]
    for _ in range(d.pick(1, 1, 2)):
        sweep = _sweep(d, length, lambda column, value: f"total += cos({value}) * {value} / 8;")
        lines += [optional(sweep), optional(f"{_exchange(d)}\n__syncthreads();")]
    write = d.pick("out[{0}] = {1};", "out[{0}] += {1};", "out[{0}] = out[{0}] - {1};", "out[{0}] = {1} - out[{0}];")
    lines += [_sweep(d, length, lambda column, value: write.format(column, f"{value} * total")), "}"]
    return "\n".join(lines), [("1", "2", rows), ("1",), ("1",)], ()
