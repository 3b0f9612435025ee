"""Floats that one launch or copy leaves in memory, and a later one takes as another type."""

import numpy as np
import pytest

import retrograde as rg

KERNELS = """
#include <cuda_fp16.h>
#include <cstring>
#define I threadIdx.x
template <class T> __global__ void copy(T* o, const T* i) { o[I] = i[I]; }
__global__ void pick(char* o, const void* i, const int* rows) { ((uint2*)o)[I] = ((const uint2*)i)[rows[I]]; }
__global__ void clear(int4* o) { o[I] = make_int4(0, 0, 0, 0); }
__global__ void twice(float* o, const float* i) { o[I] = 2 * i[I]; }
__global__ void scatter(float* o, const float* i, const int* at) { o[at[I]] = i[I]; }
__global__ void narrow(__half* o, const float* i) { o[I] = i[I]; }
__global__ void widen(float* o, const __half* i) { o[I] = i[I]; }
__global__ void count(int* o, int from) { o[I] = from + I; }
__global__ void weigh(float* o, const float* i, const int* by) { o[I] = i[I] * by[I]; }
__global__ void flip(unsigned* o) { o[I] ^= 0x80000000u; }
__global__ void most(int* m, const float* i) { atomicMax(m, __float_as_int(i[I])); }
__global__ void twice_and_most(float* o, int* m, const float* i) {
  o[I] = 2 * i[I], atomicMax(m, __float_as_int(i[I]));
}
__global__ void scale(float* o, const float* i, const int* m) { o[I] = i[I] / __int_as_float(*m); }
__global__ void divide(float* o, const float* i, const float* m) { o[I] = i[I] / *m; }
__global__ void divide_by(float* o, const float* i, float m) { o[I] = i[I] / m; }
__global__ void best(unsigned long long* key, const float* i) {
  atomicMax(key, (unsigned long long)__float_as_uint(i[I]) << 32 | I);
}
__global__ void winner(float* o, const float* i, const unsigned long long* key) { o[I] = i[*key & 0xffffffff]; }
"""
FUNCTION = """void %s(float* y, const float* x) {
  float *a, *b, *c;
  int* m;
  cudaMalloc(&a, 32), cudaMalloc(&b, 32), cudaMalloc(&c, 128), cudaMalloc(&m, 32);
  cudaMemcpy(a, x, 32, cudaMemcpyDefault), cudaMemset(b, 0, 32), cudaMemset(m, 0, 32);
  %s
  cudaMemcpy(y, b, 32, cudaMemcpyDefault);
}
"""
X, SEED, ZEROS = np.arange(1, 9, dtype=np.float32), np.float32([3, 1, 4, 1, 5, 9, 2, 6]), np.zeros(4)
OVER_THE_LARGEST = [*SEED[:7] / 8, -(SEED[:7] @ X[:7]) / 64]
RIGHT = {
    "maximum": ("most<<<1, 8>>>(m, a); scale<<<1, 8>>>(b, a, m);", OVER_THE_LARGEST),
    "maximum_read_as_a_float": ("most<<<1, 8>>>((int*)m, a); divide<<<1, 8>>>(b, a, (float*)m);", OVER_THE_LARGEST),
    "maximum_copied_first": (
        "most<<<1, 8>>>(m, a); copy<<<1, 1>>>(m + 1, m); scale<<<1, 8>>>(b, a, m + 1);",
        OVER_THE_LARGEST,
    ),
    "maximum_through_the_host": (
        "most<<<1, 8>>>(m, a); float top; cudaMemcpy(&top, m, 4, cudaMemcpyDefault); divide_by<<<1, 8>>>(b, a, top);",
        OVER_THE_LARGEST,
    ),
    "maximum_through_a_host_integer": (
        "most<<<1, 8>>>(m, a); int bits; float top; cudaMemcpy(&bits, m, 4, cudaMemcpyDefault); memcpy(&top, &bits, 4);"
        "divide_by<<<1, 8>>>(b, a, top);",
        OVER_THE_LARGEST,
    ),
    "copied_from_an_offset": ("copy<<<1, 1>>>((int4*)b, (int4*)(a + 4));", [*ZEROS, *SEED[:4]]),
    "copied_twice": ("copy<<<1, 8>>>((int*)c + 8, (int*)a); copy<<<1, 4>>>((long*)b, (long*)(c + 8));", SEED),
    "rows_picked": (
        "count<<<1, 2>>>(m, 1); pick<<<1, 2>>>((char*)b, a, m);",
        [0, 0, *SEED[:4], 0, 0],
    ),
    "halves_copied_as_floats": (
        "narrow<<<1, 8>>>((__half*)c, a); copy<<<1, 1>>>((float4*)c + 1, (float4*)c);"
        "widen<<<1, 8>>>(b, (__half*)c + 8);",
        SEED,
    ),
    "one_copy_moves_floats_and_then_halves": (
        "twice<<<1, 4>>>(c, a); copy<<<1, 1>>>((int4*)c + 1, (int4*)c); twice<<<1, 4>>>(a, c + 4);"
        "narrow<<<1, 8>>>((__half*)c, a); copy<<<1, 1>>>((int4*)c + 1, (int4*)c); widen<<<1, 8>>>(b, (__half*)c + 8);",
        [*4 * SEED[:4], *SEED[4:]],
    ),
    "signs_flipped_at_an_offset": (
        "twice<<<1, 8>>>(b, a); flip<<<1, 4>>>((unsigned*)b + 4);",
        [*2 * SEED[:4], *-2 * SEED[4:]],
    ),
    "half_cleared": ("twice<<<1, 8>>>(b, a); clear<<<1, 1>>>((int4*)b + 1);", [*2 * SEED[:4], *ZEROS]),
    "overwritten_by_integers": ("twice<<<1, 8>>>(b, a); copy<<<1, 4>>>((int*)b, m);", [*ZEROS, *2 * SEED[4:]]),
    "integers_in_the_same_workspace": (
        "count<<<1, 8>>>(m, 0); scatter<<<1, 8>>>(c, a, m); count<<<1, 8>>>((int*)c + 8, 1);"
        "weigh<<<1, 8>>>(b, c, (int*)c + 8);",
        SEED * X,
    ),
    "memory_reused_for_integers": (
        "twice<<<1, 8>>>(c, a); count<<<1, 8>>>((int*)c, 1); weigh<<<1, 8>>>(b, a, (int*)c);",
        SEED * X,
    ),
    "maximum_only_reported": (
        "twice_and_most<<<1, 8>>>(b, m, a); float top; cudaMemcpy(&top, m, 4, cudaMemcpyDefault); if (top > 9) return;",
        2 * SEED,
    ),
    "key_only_indexes": (
        "best<<<1, 8>>>((unsigned long long*)m, a); winner<<<1, 8>>>(b, a, (unsigned long long*)m);",
        [0] * 7 + [SEED.sum()],
    ),
}
REFUSED = {
    "bits_as_numbers": "weigh<<<1, 4>>>(b, a, (int*)a + 4);",
    "floats_read_as_halves": "widen<<<1, 8>>>(b, (__half*)a);",
}


@pytest.fixture(scope="module")
def module():
    bodies = {name: body for name, (body, _) in RIGHT.items()} | REFUSED
    return rg.compile(KERNELS + "".join(FUNCTION % each for each in bodies.items()))


def gradient(function, device):
    adjoint = np.zeros_like(X)
    rg.gradient(function, "y, x").execute(X * 0, X, SEED.copy(), adjoint, device=device)
    return adjoint


@pytest.mark.parametrize("name", RIGHT)
def test_right(module, name, device):
    assert gradient(module[name], device).tolist() == list(RIGHT[name][1])


@pytest.mark.parametrize("name", REFUSED)
def test_refused(module, name):
    with pytest.raises(rg.SourceError, match="another type"):
        gradient(module[name], "cpu")
