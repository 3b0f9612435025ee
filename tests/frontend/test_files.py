"""Files as people save them, name their functions, and generate them."""

import numpy as np
import pytest

import retrograde as rg
from retrograde.frontend.unit import Unit
from retrograde.ir.ops import Apply, Call, Opaque, While

HEADER = "// {comment}\n#define GAIN \\\n\t3\n"
MAIN = '#include "gain é.h"\n// {comment}\n__device__ float f(float v) {{\n\treturn GAIN * v;\n}}'


@pytest.mark.parametrize(
    ("encoding", "newline", "comment"),
    [
        ("utf-8-sig", "\r\n", "größe"),
        ("utf-16", "\r\n", "größe"),
        ("utf-16-be", "\n", "größe"),
        ("latin-1", "\r", "größe"),
        ("gbk", "\n", "计算衆"),  # its last byte is a backslash
    ],
)
def test_encodings_and_line_ends(encoding, newline, comment, tmp_path):
    folder = tmp_path / "my kernels é"
    (folder / "include").mkdir(parents=True)
    for name, text in (("include/gain é.h", HEADER), ("main.cu", MAIN)):
        (folder / name).write_text(text.format(comment=comment), encoding=encoding, newline=newline)
    assert rg.load(folder / "main.cu", include_dirs=[folder / "include"]).f(2.0) == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_short_file_of_greek_names(encoding, tmp_path):
    (tmp_path / "f.cu").write_text("__device__ float f(float Δt, float θ, float λ) { return Δt*θ+λ; }", encoding)
    assert rg.load(tmp_path / "f.cu").f(2.0, 3.0, 1.0) == 7


def test_a_column_counts_characters():
    with pytest.raises(rg.SourceError) as caught:
        rg.compile("__device__ int f() { /* größe */ return nothing; }").f()
    assert caught.value.span.text[caught.value.span.column - 1 :].startswith("nothing")


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"\x7fELF\x02\x01\x00\x00\x00", "not a text file"), (b" " * (17 << 20), "16 MiB")],
    ids=["binary", "huge"],
)
def test_what_is_not_source_is_refused(data, cause, tmp_path):
    (tmp_path / "k.cu").write_bytes(data)
    with pytest.raises(rg.Error, match=cause):
        rg.load(tmp_path / "k.cu")


def test_the_toolkits_own_headers_are_passed_over(tmp_path):
    (tmp_path / "cuda_fp16.h").write_text("#error the real one\n")
    (tmp_path / "mine.h").write_text("#include <cuda_fp16.h>\n__device__ float f(float v) { return __half(v); }")
    assert rg.compile("#include <mine.h>", include_dirs=[tmp_path]).f(2049.0) == 2048
    assert Unit("#include <mine.h>", "<source>", [str(tmp_path)], {}).dependencies == [str(tmp_path / "mine.h")]


def test_code_for_nvrtc_declares_its_own_integers():
    assert rg.compile("typedef long long int64_t;\n__device__ int64_t f(int64_t n) { return n << 40; }").f(1) == 1 << 40


NAMED = """
    namespace ns {
    template <class T, int N = 2> __global__ void fill(T* y, T v) { y[0] = v * N + sizeof(T); }
    template <int N> __global__ void sized(float* y) { y[0] = N; }
    template <class T> __global__ void put(T* y) { y[0] = 1; }
    template <class T> __global__ void put(T* y, int v) { y[0] = v; }
    }
    template <int N> struct Tag {};
    template <class T> __global__ void tagged(T* y, Tag<1>) { y[0] = 9; }
    __device__ int which(float v) { return 4; }
    __device__ int which(double v) { return 8; }
    __device__ int which(const float* v, int n) { return n; }
    template <class T> struct Math { static __device__ T twice(T v) { return 2 * v; } };
"""


@pytest.mark.parametrize(
    ("name", "dtype", "arguments", "expected"),
    [
        ("ns::fill<float, 4>", np.float32, [1], 8),
        ("ns::fill<auto, 3>", np.float64, [1], 11),
        ("fill", np.float32, [1.5], 7),
        ("ns::sized<1 + 2>", np.float32, [], 3),
        ("tagged", np.float32, [{}], 9),
        ("put", np.float64, [5], 5),
    ],
)
def test_templates_by_name(name, dtype, arguments, expected):
    y = np.zeros(1, dtype)
    rg.compile(NAMED)[name].launch(1, 1, y, *arguments)
    assert y[0] == expected


def test_overloads_and_static_members_by_name():
    module = rg.compile(NAMED)
    assert [module.which(1.0), module.which(np.float32(1)), module.which(None, 3)] == [8, 4, 3]
    assert [module["which(float)"](1.0), module["Math<double>::twice"](1.5)] == [4, 3]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ns::sized", r'module\["ns::sized<N>"\]'),
        ("ns::sized<float>", "cannot instantiate"),
        ("ns::fil<float>", "ns::fill"),
        ("which<float>", "no template arguments"),
        ("which(int)", r"no overload \(int\)"),
        ("ns::sized<1>; }", "not the name"),
    ],
)
def test_names_that_pick_nothing(name, cause):
    with pytest.raises(rg.Error, match=cause):
        rg.compile(NAMED)[name].launch(1, 1, np.zeros(1, np.float32))


def test_a_struct_parameter_and_variables_with_initial_values():
    module = rg.compile("""
        struct Scene { const float* __restrict__ x; struct { int count; } size; float2 weights; };
        namespace settings { __constant__ float shift[2] = {10, 2 * 10}; }
        __global__ void k(float* y, Scene scene) {
          *y = scene.x[scene.size.count] * scene.weights.y + settings::shift[1];
        }""")
    y, scene = np.zeros(1, np.float32), {"x": np.float32([1, 2]), "size": {"count": 1}, "weights": (3, 4)}
    slopes = rg.gradient(module.k).pullback(1, 1, y, scene, seeds={"y": y + 1})["scene"]
    module.k.launch(1, 1, y, scene)
    assert (y[0], slopes["x"].tolist()) == (28, [0, 4])


def operations(source, kind):
    (call,) = Unit(source, "<source>", [], {}).lower("f").function.body.find(Call)
    return call.callee.body.find(kind)


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (f"return v{' + v' * 5000};", 5000),
        (f"{'v = v + 1;' * 5000} return v;", 5000),
        (f"return {'1 + v * (' * 1000}v{')' * 1000};", 2000),
        (f"return {'- ' * 5000}v;", 5000),
    ],
    ids=["terms", "statements", "brackets", "signs"],
)
def test_generated_code(body, count):
    assert len(operations(f"__device__ float f(float v) {{ {body} }}", Apply)) == count


def test_unroll_counts():
    loop = "for (int i = 0; i < n; ++i) {}\n"
    pragmas = ["#pragma unroll\n", "#pragma unroll 4 // four\n", "#pragma nounroll\n", '_Pragma("unroll 2") ', ""]
    loops = operations(f"__device__ void f(int n) {{\n{loop.join(pragmas)}{loop}}}", While)
    assert [loop.unroll for loop in loops] == [0, 4, 1, 2, None]


def test_inline_ptx_is_printed_back():
    source = """__device__ void f(float v, unsigned n) {
        asm("{ foo.f32 %0, {%0, %1}; }" : "+f"(v) : "f"(2 * v));
        asm volatile("mov.u32 %0, %smid;" : "=r"(n)); }"""
    add, read = operations(source, Opaque)
    assert add.template.format("a", "b", r0="r") == 'r = b; asm("{ foo.f32 %0, {%0, %1}; }" : "+f"(r) : "f"(a));'
    assert (read.effect, read.template.format(r0="r")) == (
        "unordered",
        'asm volatile("mov.u32 %0, %%smid;" : "=r"(r) : );',
    )


def test_printf_and_assert_run_and_a_gradient_passes_them(capfd):
    kernel = rg.compile("""
        __global__ void k(float* y, const float* x) {
          unsigned lane;
          asm("mov.u32 %0, %laneid;" : "=r"(lane));
          assert(x[0] > 0 && "x % 1 must be {positive}");
          const char* format = "%s {%u} %.1f\\n";
          if (threadIdx.x == 33) printf(format, "lane", lane, *y = 2 * x[0]);
        }""").k
    y = np.zeros(1, np.float32)
    assert rg.gradient(kernel).pullback(1, 64, y, y + 3, seeds={"y": y + 1})["x"][0] == 2
    kernel.launch(1, 64, y, y + 3)
    assert capfd.readouterr().out == "lane {1} 6.0\n"
