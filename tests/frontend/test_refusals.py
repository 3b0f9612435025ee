"""What cannot be read is refused at its line. What is not reached does not matter."""

import numpy as np
import pytest

import retrograde as rg

KERNEL = "__global__ void k(float* y, const float* x)"

# The source, with HERE on the line to blame, and words of the cause.
REFUSED = {
    "dropped statement": (f"{KERNEL} {{\n y[0] = x[0];\n y[0] += x[1] * ; // HERE\n}}", "expected expression"),
    "unknown name": (f"{KERNEL} {{\n y[0] = gain * x[0]; // HERE\n}}", "undeclared identifier 'gain'"),
    "a broken overload that would have been chosen": (
        "typedef missing::type real; // HERE\n__device__ float f(real v) { return 3 * v; }\n"
        f"__device__ float f(double v) {{ return 2 * v; }}\n{KERNEL} {{ *y = f(*x); }}",
        "missing",
    ),
    "error in a callee": (
        f"__device__ float f(float v) {{\n return v v; // HERE\n}}\n{KERNEL} {{ *y = f(*x); }}",
        "expected",
    ),
    "bad typedef behind another": (
        f"typedef real_t inner; // HERE\ntypedef inner real;\n{KERNEL} {{ real v = x[0]; y[0] = v; }}",
        "real_t",
    ),
    "lost field": (
        f"struct S {{ float a;\n unknown b; // HERE\n}};\n{KERNEL} {{ *y = ((const S*)x)[1].a; }}",
        "unknown",
    ),
    "bad constant": (f"constexpr int N = SIZE; // HERE\n{KERNEL} {{ y[0] = x[N]; }}", "SIZE"),
    "dropped initial value": (f"__constant__ float gain = GAIN; // HERE\n{KERNEL} {{ *y = gain; }}", "GAIN"),
    "long expression": (f"{KERNEL} {{ *y = 1{' + *x' * 30_000}; }} // HERE", "25,000 operations deep"),
    "bad enumerator before": (f"enum {{ A = FIRST, // HERE\n B }};\n{KERNEL} {{ y[0] = x[B]; }}", "FIRST"),
    "missing header": (f'#include "mine.h"\n{KERNEL} {{ *y = mine(*x); }} // HERE', "Headers not found: 'mine.h'"),
    "semaphores": (f"#include <cuda/semaphore>\n{KERNEL} {{ cuda::f(); }} // HERE", "supported: 'cuda/semaphore'"),
    "brace too many": (f"{KERNEL} {{\n if (x[0] > 0) y[0] = 1; }}\n y[1] = x[1];\n}} // HERE", "closing brace"),
    "brace too few": (f"{KERNEL} {{\n if (x[0] > 0) {{ y[0] = 1;\n}} // HERE", "expected '}'"),
    "kernel lost": (
        "__device__ void f() {}\n__global__ void k(float* y, const float* x { *y = *x; } // HERE",
        "expected",
    ),
    "kernel swallowed": (f"__device__ void f() {{\n{KERNEL} {{ *y = *x; }} // HERE", "not allowed here"),
    "error in an instance": (
        f"template <class T> __device__ T f(T v) {{\n return v.x; // HERE\n}}\n{KERNEL} {{ *y = f(*x); }}",
        "not a structure",
    ),
    "deep choices": (f"{KERNEL} {{ *y = {'*x > 1 ? 1 : ' * 300} 0; }} // HERE", "256 deep"),
    "no body": (f"__device__ float f(float v);\n{KERNEL} {{ *y = f(*x); }} // HERE", "has no body"),
    "destructor": (
        f"struct S {{ float* p; __device__ ~S() {{ *p = 0; }} }};\n{KERNEL} {{ S s{{y}}; }} // HERE",
        "destructor",
    ),
    "destructor of a member of a template": (
        "template <class T> struct S { T* p; __device__ ~S() { *p = 0; } };\nstruct O { S<float> s; };\n"
        f"{KERNEL} {{ O o{{{{y}}}}; }} // HERE",
        "destructor",
    ),
    "virtual": (f"struct S {{ __device__ virtual void f() {{}} }};\n{KERNEL} {{ S s; s.f(); }} // HERE", "virtual"),
    "bit-field": (f"struct S {{ int a : 3; }};\n{KERNEL} {{ S s; s.a = 9; }} // HERE", "bit-fields"),
    "new": (f"{KERNEL} {{\n float* p = new float[2]; // HERE\n}}", "new"),
    "wide integer": (f"{KERNEL} {{\n __int128 n = 1; // HERE\n}}", "__int128"),
    "pointer to member": (f"{KERNEL} {{\n auto p = &float2::x; // HERE\n}}", "not supported"),
    "table of addresses": (
        f'__device__ const char* const names[] = {{"a"}}; // HERE\n{KERNEL} {{ *y = *names[0]; }}',
        "address",
    ),
    "packed": (
        f"struct __attribute__((packed)) S {{ char c; float v; }};\n{KERNEL} {{ *y = ((S*)x)->v; }} // HERE",
        "packed",
    ),
    "heap": (f"{KERNEL} {{\n float* p = (float*)malloc(8); // HERE\n}}", "scratch array"),
    "integer to pointer": (f"{KERNEL} {{\n *y = *(float*)((size_t)x + 4); // HERE\n}}", "turned into a pointer"),
    "backward goto": (f"{KERNEL} {{\n again: *y += *x;\n if (*y < 9) goto again; // HERE\n}}", "forwards"),
    "statement in a switch": (f"{KERNEL} {{\n switch (*y = 1; int(*x)) {{}} // HERE\n}}", "switch"),
    "static variable": (f"{KERNEL} {{ static float sum;\n sum += *x; // HERE\n}}", "static variable 'sum'"),
    "texture": (f"{KERNEL} {{\n *y = tex1Dfetch<float>(0, 1); // HERE\n}}", "textures.*on the CPU"),
    "grid barrier": (
        f"#include <cooperative_groups.h>\n{KERNEL} {{ sync(cooperative_groups::this_grid()); }} // HERE",
        "split the kernel",
    ),
    "barrier in PTX": (f'{KERNEL} {{\n asm volatile("bar.sync 1, 64;"); // HERE\n}}', "cooperate"),
    "tensor cores in PTX": (f'{KERNEL} {{\n asm volatile("wgmma.fence.sync.aligned;"); // HERE\n}}', "tensor core"),
    "cluster": (
        f"#include <cooperative_groups.h>\n{KERNEL} {{ cooperative_groups::this_cluster(); }} // HERE",
        "in clusters",
    ),
    "part of a library": (f"#include <cub/cub.cuh>\n{KERNEL} {{ cub::ThreadTrap(); }} // HERE", "parts of that lib"),
    "unknown name in the arm that runs": (f"{KERNEL} {{ if (false) {{}} else {{ *y = lost; }} }} // HERE", "lost"),
    "unknown name in an arm that may run": (f"{KERNEL} {{ if (*x) {{ *y = lost; }} }} // HERE", "lost"),
    "unknown name after an arm, in one macro": (
        f"#define BOTH {{}} *y = lost;\n{KERNEL} {{ if (false) BOTH }} // HERE",
        "lost",
    ),
    "lambda to pointer": (
        f"{KERNEL} {{\n float (*f)(float) = [](float v) {{ return v; }}; // HERE\n *y = f(*x); }}",
        "cannot be read",
    ),
    "endless recursion": (
        f"__device__ float f(float v) {{ return v > 1 ? f(v / 2) : v; }} // HERE\n{KERNEL} {{ *y = f(*x); }}",
        "recurs|calls itself",
    ),
    "deep branches": (f"{KERNEL} {{ {'if (*x > 1) *y = 1; else ' * 300} ; }} // HERE", "256 deep"),
    "deep brackets": (f"{KERNEL} {{ *y = {'(' * 1100}*x{')' * 1100}; }} // HERE", "1024"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_at_its_line(case):
    source, cause = REFUSED[case]
    y = np.zeros(4, np.float32)
    with pytest.raises(rg.SourceError, match=cause) as caught:
        rg.compile(source).k.launch(1, 1, y, y + 2)
    assert "HERE" in caught.value.span.text
    assert not y.any()


def test_a_file_with_no_usable_function_fails_to_load():
    with pytest.raises(rg.SourceError, match="<source>:1:"):
        rg.compile("import numpy as np\nprint(np.zeros(3))\n")


def test_errors_that_are_not_reached_do_not_matter():
    module = rg.compile(f"""
        #include <not_installed.h>
        #include <vector>
        struct S {{ float v; __device__ float broken() {{ return nothing; }} }};
        __device__ float also_broken(float v) {{ return v +; }}
        template <class T> __device__ T twice(T v) {{ static_assert(sizeof(T) == 4); return 2 * v; }}
        __global__ void other(double* y) {{ *y = twice(*y); }}
        {KERNEL} {{ *y = twice(S{{*x}}.v); }}
        #if 0
        __global__ void left_out() {{}}
        #endif
        int main() {{ std::vector<float> v(3); Library::start(); k << <1, 1 >> > (0, 0); }}""")
    y = np.zeros(1, np.float32)
    module.k.launch(1, 1, y, y + 3)
    assert y[0] == 6
    assert "left_out" not in dir(module)
    with pytest.raises(rg.SourceError, match="expected expression"):
        module.also_broken(1.0)


@pytest.mark.parametrize(("call", "cause"), [("k<<<1, 1>>>(0, 0)", "__global__"), ("cudaFree(0)", "cudaFree")])
def test_a_kernel_may_not_use_the_runtime(call, cause):
    with pytest.raises(rg.SourceError, match=cause):
        rg.compile(f"{KERNEL} {{}}\n__global__ void run() {{ {call}; }}").run.launch(1, 1)


def test_an_error_in_a_file_included_within_a_function(tmp_path):
    (tmp_path / "body.inc").write_text("*y = *x;\n*y *= ;\n")
    with pytest.raises(rg.SourceError, match=r"body\.inc:2:"):
        rg.compile(f'{KERNEL} {{\n#include "body.inc"\n}}', include_dirs=[tmp_path]).k.launch(1, 1, None, None)


def test_what_nvcc_only_warns_of():
    module = rg.compile("""
        __device__ int f(int n) {
        #pragma unroll
          n += 1;
        #pragma unroll 0
          for (int i = 0; i < 3; ++i) n *= 2;
          switch (n) { case 0: int k = 3; n += k; break; case 16: k = 4; n += k; }
          return n;
        }""")
    assert module.f(1) == 20


BROKEN = """
    struct Bad { unknown_t u; float v; static __device__ void bump(float* y) { *y += 1; } using type = float; };
    typedef Bad Alias;
    __device__ Bad& get();
    __device__ unknown_t variable;
    __device__ void procedure(float* y, unknown_t extra = {}) { *y += 1; }
    __device__ void nullary(unknown_t extra = {}) {}
    __device__ float defaulted(float v = 1 + nothing);
    __device__ float defaulted(float v) { return v; }
    template <class T> __device__ void generic(T* y, unknown_t extra = {}) { *y += 1; }
    #define BUMP(y) Alias::bump(y)
"""


@pytest.mark.parametrize(
    "statement",
    [
        *("Bad::bump(y);", "Alias::bump(y);", "BUMP(y);", "Bad b; b.v = 1;", "Bad::type t = *y = 1;"),
        *("get().v = *y = 1;", "*y = variable;", "if (variable) *y = 1;", "procedure(y);", "nullary();"),
        *("*y = defaulted();", "generic(y);", "generic<float>(y);", "for (int i = 0; i < variable; ++i) *y = 1;"),
    ],
)
def test_a_use_of_a_broken_declaration_is_never_dropped(statement):
    with pytest.raises(rg.SourceError, match=r"unknown_t|nothing|no matching function"):
        rg.compile(f"{BROKEN}{KERNEL} {{ {statement} }}").k.launch(1, 1, np.zeros(1, np.float32), None)


def test_a_statement_that_would_overrun_clangs_stack():
    with pytest.raises(rg.SourceError, match=r"<source>:2:.*100,000 operators"):
        rg.compile(f"{KERNEL} {{\n *y = {'- ' * 100_001}1; }}")


def test_a_macro_may_have_a_name_that_our_headers_use():
    source = """#define N 2
        #define first 0
        #include <cuda_fp16.h>
        #include <vector>
        __device__ T scaled(T x) { return N * x + first; }"""
    assert rg.compile(source, defines={"T": "float"}).scaled(1.5) == 3
