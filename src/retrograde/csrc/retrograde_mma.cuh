// A warp's matrix product, c += a b, where a has 16 rows and b has 8 columns, and its derivatives.
//
// Lane 4 g + t holds D elements of row g of a, then D of row g + 8; D of column g of b; and of c, columns 2 t and
// 2 t + 1 of row g, then of row g + 8. Its elements of a and of b lie at the same places along the summed axis.
#pragma once

#include "retrograde.cuh"

namespace rg {
namespace mma {

__device__ __forceinline__ int own_lane() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}

// c + a b
template <class T, int D>
__device__ inline Pack<T, 4> add_to_c(Pack<T, 2 * D> a, Pack<T, D> b, Pack<T, 4> c) {
    const int lane = own_lane();
    for (int t = 0; t < 4; ++t)
        for (int k = 0; k < D; ++k) {
            const T upper = __shfl_sync(~0u, a.v[k], t, 4), lower = __shfl_sync(~0u, a.v[D + k], t, 4);
            for (int n = 0; n < 2; ++n) {
                const T right = __shfl_sync(~0u, b.v[k], lane % 4 * 8 + 4 * n + t);
                c.v[n] += upper * right, c.v[2 + n] += lower * right;
            }
        }
    return c;
}

// An adjoint of zero may be that of a result that a mask hid, and that was made from infinities or NaNs.
template <class T>
__device__ __forceinline__ T term(T adjoint, T factor) { return adjoint != 0 ? adjoint * factor : T(0); }

// a + c transpose(b)
template <class T, int D>
__device__ inline Pack<T, 2 * D> add_to_a(Pack<T, 2 * D> a, Pack<T, D> b, Pack<T, 4> c) {
    const int lane = own_lane();
    for (int t = 0; t < 4; ++t)
        for (int n = 0; n < 2; ++n) {
            const T upper = __shfl_sync(~0u, c.v[n], t, 4), lower = __shfl_sync(~0u, c.v[2 + n], t, 4);
            for (int k = 0; k < D; ++k) {
                const T right = __shfl_sync(~0u, b.v[k], 8 * t + 4 * n + lane % 4);
                a.v[k] += term(upper, right), a.v[D + k] += term(lower, right);
            }
        }
    return a;
}

// b + transpose(a) c
template <class T, int D>
__device__ inline Pack<T, D> add_to_b(Pack<T, 2 * D> a, Pack<T, D> b, Pack<T, 4> c) {
    const int lane = own_lane();
    for (int g = 0; g < 8; ++g)
        for (int lower = 0; lower < 2; ++lower) {
            const T even = __shfl_sync(~0u, c.v[2 * lower], 4 * g + lane / 8);
            const T odd = __shfl_sync(~0u, c.v[2 * lower + 1], 4 * g + lane / 8);
            for (int k = 0; k < D; ++k)
                b.v[k] += term(lane / 4 % 2 ? odd : even, __shfl_sync(~0u, a.v[lower * D + k], 4 * g + lane % 4));
        }
    return b;
}

// What a tensor core reads of a number. Floats are TF32, of which it ignores the last 13 bits.
template <class T>
__device__ __forceinline__ float as_read(T x) { return float(x); }
__device__ __forceinline__ float as_read(float x) { return bit_cast<float>(bit_cast<unsigned>(x) & 0xffffe000u); }

// c + a b on tensor cores. This one serves where the processor has none for these types.
template <class T, int D>
__device__ inline Pack<float, 4> multiply_add(Pack<T, 2 * D> a, Pack<T, D> b, Pack<float, 4> c) {
    Pack<float, 2 * D> left;
    Pack<float, D> right;
    for (int k = 0; k < D; ++k) {
        left.v[k] = as_read(a.v[k]), left.v[D + k] = as_read(a.v[D + k]);
        right.v[k] = as_read(b.v[k]);
    }
    return add_to_c(left, right, c);
}

// The instructions take the two rows of a by turns, a register of each.
#define RG_MMA_SHALLOW(T, D, shape, types) \
    __device__ __forceinline__ Pack<float, 4> multiply_add(Pack<T, 2 * D> a, Pack<T, D> b, Pack<float, 4> c) { \
        const auto left = bit_cast<Pack<unsigned, 2>>(a); \
        asm volatile("mma.sync.aligned." shape ".row.col.f32." types ".f32 " \
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
                     : "+f"(c.v[0]), "+f"(c.v[1]), "+f"(c.v[2]), "+f"(c.v[3]) \
                     : "r"(left.v[0]), "r"(left.v[1]), "r"(bit_cast<unsigned>(b))); \
        return c; \
    }
#define RG_MMA_DEEP(T, D, shape, types) \
    __device__ __forceinline__ Pack<float, 4> multiply_add(Pack<T, 2 * D> a, Pack<T, D> b, Pack<float, 4> c) { \
        const auto left = bit_cast<Pack<unsigned, 4>>(a); \
        const auto right = bit_cast<Pack<unsigned, 2>>(b); \
        asm volatile("mma.sync.aligned." shape ".row.col.f32." types ".f32 " \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                     : "+f"(c.v[0]), "+f"(c.v[1]), "+f"(c.v[2]), "+f"(c.v[3]) \
                     : "r"(left.v[0]), "r"(left.v[2]), "r"(left.v[1]), "r"(left.v[3]), "r"(right.v[0]), \
                       "r"(right.v[1])); \
        return c; \
    }

#if __CUDA_ARCH__ >= 750
RG_MMA_SHALLOW(half, 2, "m16n8k8", "f16.f16")
#endif
#if __CUDA_ARCH__ >= 800
RG_MMA_DEEP(half, 4, "m16n8k16", "f16.f16")
RG_MMA_SHALLOW(bfloat16, 2, "m16n8k8", "bf16.bf16")
RG_MMA_DEEP(bfloat16, 4, "m16n8k16", "bf16.bf16")
RG_MMA_SHALLOW(float, 1, "m16n8k4", "tf32.tf32")
RG_MMA_DEEP(float, 2, "m16n8k8", "tf32.tf32")
#elif __CUDA_ARCH__ >= 750
__device__ __forceinline__ Pack<float, 4> multiply_add(Pack<half, 8> a, Pack<half, 4> b, Pack<float, 4> c) {
    c = multiply_add(Pack<half, 4>{{a.v[0], a.v[1], a.v[4], a.v[5]}}, Pack<half, 2>{{b.v[0], b.v[1]}}, c);
    return multiply_add(Pack<half, 4>{{a.v[2], a.v[3], a.v[6], a.v[7]}}, Pack<half, 2>{{b.v[2], b.v[3]}}, c);
}
#endif

#undef RG_MMA_SHALLOW
#undef RG_MMA_DEEP

}  // namespace mma
}  // namespace rg
