"""Kernels that slide a window: over shared tiles that a loop fills anew, or over images by a flat index."""

from fuzz.marks import optional

SEEDS = range(58_000_000, 59_000_000)


def windowed(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.narrow = ""
    return d.pick(_over_tiles, _over_images)(d)


def _fill(d, length, value, limit):
    """Past `limit`, an iteration but the first may leave what an earlier one stored."""
    is_wanted = f"i < {limit} || start + row == blockIdx.x"
    store = d.pick(
        f"first[i] = i < {limit} ? {value} : real(0);",
        f"if (i < {limit}) first[i] = {value}; else first[i] = 0;",
        f"if ({is_wanted}) first[i] = {value};",
    )
    return f"for (int i = t; i < {length}; i += {d.threads}) {{\n{store}\n}}\n__syncthreads();"


def _taps(d, tile, at, taps):
    term = d.pick("{0} * s", "sin({0}) * (k + 1)", f"{{0}} * {tile}[{at}]")
    load = f"{tile}[{at} + {d.pick('k', 'k', f'{taps - 1} - k', 'k / 2')}]"
    return f"for (int k = 0; k < {taps}; k++) sum += {term.format(load)} / 4;"


def _over_tiles(d):
    d.block = d.pick((32, 1, 1), (64, 1, 1), (8, 4, 1), (20, 1, 1))
    threads, taps, each = d.threads, d.pick(2, 3, 5), d.pick(1, 1, 2)
    width, rows, length = threads * each, d.size(1, 2, 3), d.size(threads, 3 * threads + 5, 150, 7)
    source, target = d.parameter("x", "const real*"), d.parameter("y", "real*")
    for array in source, target:
        d.reach(array, f"{rows} * {length}")
    wide, last = width + 2 * taps, d.pick("first", "second")
    stage = [
        f"for (int i = t; i < {width + taps}; i += {threads}) {{",
        f"real sum = 0;\n{_taps(d, 'first', 'i', taps)}\nsecond[i] = sum;\n}}\n__syncthreads();",
    ]
    lines = [
        f"__shared__ real first[{wide}], second[{wide}];",
        f"const int t = threadIdx.x + {d.block[0]} * threadIdx.y;",
        "real carried = 1;",
        f"for (int row = blockIdx.x; row < {rows}; row += gridDim.x)",
        f"for (int start = 0; start < {length}; start += {width}) {{",
        _fill(d, wide, f"{source}[row * {length} + min(start + i, {length} - 1)]", f"{length} - start"),
        *stage * (last == "second"),
        f"for (int i = t; i < {width} & start + i < {length}; i += {threads}) {{",
        f"real sum = 0;\n{_taps(d, last, 'i', taps)}",
        optional("carried = carried / 2 + sin(sum);"),
        f"{target}[row * {length} + start + i] = sum * carried;\n}}",
        "__syncthreads();\n}",
    ]
    return "\n".join(lines), [("1", rows), ("1",), ("1",)], ()


def _over_images(d):
    d.block, index = (d.pick(32, 64), 1, 1), d.index_type
    images, channels, height, width = d.size(1, 2), d.size(1, 2, 3), d.size(2, 4, 5), d.size(16, 32, 7)
    stride, taps = d.size(1, 2, 3), d.size(1, 2, 3, 4)
    plane, pitch = f"({height} * {width})", f"({width} * {stride} + {taps})"
    total = f"({images} * {channels} * {plane})"
    source, bias, target = d.parameter("x", "const real*"), d.parameter("x", "const real*"), d.parameter("y", "real*")
    d.reach(source, f"{images} * {channels} * {height} * {pitch}")
    d.reach(bias, f"{images} * {channels}")
    d.reach(target, total)
    first, step = "blockIdx.x * blockDim.x + threadIdx.x", "blockDim.x * gridDim.x"
    opening = d.pick(
        f"{index} i = {first};\nif (i < {total}) {{",
        f"for ({index} i = {first}; i < {total}; i += {step}) {{",
        f"long long wide = {first};\nfor (int i = wide; wide < {total}; wide += {step}, i = wide) {{",
    )
    image = d.pick(f"i / ({channels} * {plane})", f"i / {plane} / {channels}") + d.pick("", f" % {images}", " % 1")
    row = d.pick(f"i / {width} % {height}", f"i % {plane} / {width}")
    lines = [
        opening,
        f"const {index} image = {image}, channel = i / {plane} % {channels}, row = {row}, column = i % {width};",
        f"int at = ((image * {channels} + channel) * {height} + row) * {pitch} + column * {stride};",
        f"real sum = {bias}[{d.pick('channel', f'i / {plane}')}];",
        f"for (int k = 0; k < {taps}{d.pick('', f' & column + k < {width}')}; k++) {{",
        f"sum += step == 2 ? sin({source}[at + k]) : {source}[at + k] * s;\n}}",
        f"{target}[i] = sum * sum;\n}}",
    ]
    enough = f"({total} + {d.threads - 1}) / {d.threads}"
    return "\n".join(lines), [(enough, enough, f"{enough} + 1", "2"), ("1",), ("1",)], ()
