"""A source is read again for another GPU only where that can change the chosen function."""

import pytest

import retrograde as rg
from retrograde.frontend.unit import Unit

SOURCE = """
    #define AMPERE 800
    #ifdef __CUDA_ARCH__
    #define ARCH __CUDA_ARCH__
    #else
    #define ARCH 0
    #endif
    #if ARCH >= AMPERE
    #define FAST
    #endif
    #define CALL(name) scale_##name
    [[noreturn]] __device__ void stop(int architecture) { __trap(); }
    namespace inner {
    template <class T = float> __device__ T by_macro(T x) {
    #ifdef FAST
      return 2 * x;
    #else
      stop(__CUDA_ARCH__);
    #endif
    }
    }
    #if __CUDA_ARCH__ > 700
    __device__ float scale_twice(float x) { return 3 * x; }
    #elif __CUDA_ARCH__ == 600
    __device__ float scale_twice(float x) { return 4 * x; }
    #endif
    struct Tile { static constexpr int size = __CUDA_ARCH__ / 100; };
    void launch_them_all();
    __global__ void plain(float* y) { *y *= *y; }
    __global__ void macro(float* y) { *y = inner::by_macro(*y); }
    __global__ void pasted(float* y) { *y = CALL(twice)(*y); }
    __global__ void valued(float* y) { *y *= Tile::size; }
    template <class T> __global__ void generic(float* y) { *y *= T::size; }
    void launch_them_all() { macro<<<1, 1>>>(nullptr), valued<<<1, 1>>>(nullptr); }
"""
EVERY = Unit(SOURCE, "k.cu", [], {}).architectures


@pytest.mark.parametrize(
    ("extra", "name", "architectures"),
    [
        ("", "plain", ()),
        ("", "macro", (500, 800)),
        ("", "pasted", (500, 600, 610, 720)),
        ("", "valued", EVERY),
        ("", "generic<Tile>", EVERY),
        ("#if ARCH < 750\n#error too old\n#endif", "plain", (500, 750)),
        ("#if ARCH < 750\n__device__ float2 operator-(float2 a) { return a; }\n#endif", "plain", (500, 750)),
        ("__device__ constexpr int size = Tile::size;", "plain", EVERY),
        ("#if 0\nvoid open() {\n#endif", "plain", EVERY),
    ],
)
def test_the_architectures_worth_reading(extra, name, architectures):
    assert len(EVERY) > 20
    assert Unit(SOURCE + extra, "k.cu", [], {}).architectures_for(name) == architectures


def test_the_source_has_a_branch_only_where_the_function_does():
    module = rg.compile(SOURCE)
    assert "RG_ARCH" not in rg.gradient(module.plain).source
    assert "#elif RG_ARCH >= 800" in rg.gradient(module.macro).source
