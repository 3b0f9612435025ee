"""Softmax and its kin over inputs that tie, with a maximum that the threads find together.

The whole is smooth, and its maximum's terms cancel. So the truth takes that to be constant, through `frozen`.
"""

from fuzz.draft import FULL_MASK

_FROZEN = """#ifdef DUAL_NUMBERS
real frozen(real x) { return x.value; }
#else
__device__ real frozen(real x) { return x; }
#endif"""
_SPELLINGS = [
    "{0} = {0} < {1} ? {1} : {0};",
    "{0} = {0} > {1} ? {0} : {1};",
    "{0} = fmax({0}, {1});",
    "if ({1} > {0}) {0} = {1};",
    "if ({1} - {0} >= 0) {0} = {1};",
    "{0} = -fmin(-{0}, -{1});",
]


def _take(d, candidate, into="top"):
    name = d.name("other")
    return f"{{\nreal {name} = {candidate};\n{d.pick(*_SPELLINGS).format(into, name)}\n}}"


def _in_warp(d):
    halving = d.pick("for (int by = 16; by > 0; by /= 2)", "for (unsigned by = 1; by < 32; by <<= 1)")
    return d.pick(
        f"{halving} {_take(d, f'__shfl_xor_sync({FULL_MASK}, top, by)')}",
        f"{halving} {_take(d, f'__shfl_xor_sync({FULL_MASK}, top, by)')}",
        f"{halving} {_take(d, f'__shfl_sync({FULL_MASK}, top, (t + by) % 32)')}",
        f"{halving} {_take(d, f'__shfl_down_sync({FULL_MASK}, top, by)')}\ntop = __shfl_sync({FULL_MASK}, top, 0);",
        f"real own = top;\nfor (int k = 0; k < 32; k++) {_take(d, f'__shfl_sync({FULL_MASK}, own, k)')}",
    )


def _in_block(d, count, slot):
    """Over `count` slots of `tile`, of which the thread's own is `slot`."""
    start = d.pick("", "top = -9;", f"top = tile[{slot}];")
    index = d.pick("k", f"({slot} + k) % {count}", f"{count} - 1 - k", f"{slot} ^ k")
    scan = f"{start}\nfor (int k = 0; k < {count}; k++) {_take(d, f'tile[{index}]')}"
    if slot != "t":
        return d.pick(scan, scan, f"top = t % 32 < {count} ? tile[t % 32] : real(-9);\n{{\n{_in_warp(d)}\n}}")
    halving = f"for (int by = {count} / 2; by; by >>= 1) {{"
    tree = f"{halving}\nif (t < by) {_take(d, 'tile[t + by]', 'tile[t]')}\n__syncthreads();\n}}\ntop = tile[0];"
    exchange = f"real theirs = tile[t ^ by];\n__syncthreads();\n{_take(d, 'theirs', 'tile[t]')}\n__syncthreads();"
    return d.pick(scan, tree, f"{halving}\n{exchange}\n}}\ntop = tile[t];")


def softmax(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = (d.pick(32, 64, 128), 1, 1), ""
    d.helpers.append(_FROZEN)
    rows, columns = d.size(1, 2, 3, literal=0), d.size(d.threads - 3, d.threads, 2 * d.threads + 5)
    x, y = d.parameter("tied", "const real*"), d.parameter("y", "real*")
    for array in (x, y):
        d.reach(array, f"{rows} * {columns}")
    element = d.pick("{}", "{} * s", "sin({})").format(f"{x}[blockIdx.x * {columns} + j]")
    sweep = f"for ({d.index_type} j = t; j < {columns}; j += {d.pick(d.threads, 'blockDim.x')})"
    lines = ["const int t = threadIdx.x;", "real top = -9, total = 0;", f"{sweep} {_take(d, element)}"]
    if d.chance(0.4):
        d.shared = d.threads
        lines.append("extern __shared__ real dynamic[];\nreal* tile = dynamic;")
    else:
        lines.append(f"__shared__ real tile[{d.threads}];")
    if d.chance(0.4):
        lines += ["tile[t] = top;", "__syncthreads();", _in_block(d, d.threads, "t")]
    else:
        lines += [_in_warp(d), f"if (t % 32 == {d.pick(0, 31)}) tile[t / 32] = top;", "__syncthreads();"]
        lines.append(_in_block(d, d.threads // 32, "(t / 32)"))
    lines += ["top = frozen(top);", f"{sweep} total += exp({element} - top);", "__syncthreads();", "tile[t] = total;"]
    lines += ["__syncthreads();", "total = 0;", f"for (int k = 0; k < {d.threads}; k++) total += tile[k];"]
    result = d.pick("exp({} - top) / total", "{} - top - log(total)", "sin({} + top + log(total))").format(element)
    lines.append(f"{sweep} {y}[blockIdx.x * {columns} + j] = {result};")
    return "\n".join(lines), [(rows,), ("1",), ("1",)], ()
