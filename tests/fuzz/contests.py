"""Kernels whose threads take an atomic maximum or minimum of floats, in an output or in shared memory."""

from fuzz.marks import optional

SEEDS = range(71_000_000, 72_000_000)

# For `take_largest` and `take_smallest`. The truth has plain tests in their place.
_BITS = {
    "float": ("int", "__float_as_int", "__int_as_float"),
    "double": ("unsigned long long", "__double_as_longlong", "__longlong_as_double"),
}
_LOOPS = (
    """do {{
      was = seen;
      seen = atomicCAS(({word}*)p, was, {bits}({extremum}(v, {value}(was))));
    }} while (seen != was);""",
    """while (v {beats} {value}(seen)) {{
      was = seen;
      if ((seen = atomicCAS(({word}*)p, was, {bits}(v))) == was) break;
    }}""",
)


def atomics(real, seed):
    words = dict(zip(("word", "bits", "value"), _BITS[real], strict=True))
    return "".join(
        f"__device__ void take_{name}(real* p, real v) {{\n  {words['word']} seen = {words['bits']}(*p), was;\n"
        f"  {_LOOPS[seed % 2].format(extremum=extremum, beats=beats, **words)}\n}}\n"
        for name, extremum, beats in (("largest", "fmax", ">"), ("smallest", "fmin", "<"))
    )


def contested(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = (d.pick(8, 32, 48), 1, 1), ""
    length, bins = d.size(5, 40, 130), d.size(1, 3, 7)
    source, target = d.parameter("x", "const real*"), d.parameter("y", "real*")
    take, place = d.pick("take_largest", "take_smallest"), d.pick(f"i % {bins}", f"i * i % {bins}", "0")
    value = d.pick("{0}[i]", "sin({0}[i]) * s", "{0}[i] * {0}[i] * {0}[i] + s").format(source)
    guard = d.pick("", "", "if (i % 3 != step) ")
    if d.chance(0.5):
        d.reach(source, length)
        d.reach(target, bins)
        loop = f"for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < {length}; i += gridDim.x * blockDim.x)"
        return f"{loop} {guard}{take}({target} + {place}, {value});", [("1", "2", "5"), ("1",), ("1",)], ()
    rows = d.size(1, 3)
    for array in source, target:
        d.reach(array, f"{rows} * {length}")
    each = f"for (int i = row * {length} + threadIdx.x; i < (row + 1) * {length}; i += blockDim.x)"
    lines = [
        "__shared__ real best[8];",
        f"for (int row = blockIdx.x; row < {rows}; row += gridDim.x) {{",
        f"if (threadIdx.x < 8) best[threadIdx.x] = {d.pick('real(0.3f)', 's / 4')};",
        "__syncthreads();",
        f"{each} {guard}{take}(best + ({place}) % 8, {value});",
        "__syncthreads();",
        f"{each} {target}[i] = best[({place}) % 8]{optional(f' * cos({source}[i])')};",
        "__syncthreads();",
        "}",
    ]
    return "\n".join(lines), [("1", "2", rows), ("1",), ("1",)], ()
