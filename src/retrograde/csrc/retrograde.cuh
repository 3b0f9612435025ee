// What retrograde's generated kernels need beyond CUDA itself. It compiles with NVRTC and nvcc, and with a plain
// C++ compiler, for which cpu/ gives CUDA's own names their meaning.
#pragma once

#ifdef __CUDACC__
#ifndef __CUDACC_RTC__
#include <assert.h>
#include <stdio.h>
#include <string.h>
#endif
#define RG_EXTERN_SHARED(name) extern __shared__ __align__(16) unsigned char name[]
#else
#include "cpu/cuda.h"
#endif

#define RG_INLINE __host__ __device__ __forceinline__

namespace rg {

template <class To, class From>
RG_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// N values that move in one access.
template <class T, int N>
struct __align__(sizeof(T) * N) Pack {
    T v[N];
};

// A __constant__ array as a kernel's parameter.
template <int size>
struct __align__(16) Constants {
    unsigned char bytes[size];
};

__device__ __forceinline__ void trap() { __trap(); }

// The voting forms that CUDA's __barrier_sync lacks. It serves a warp whose lanes may arrive apart, which ptxas can
// forget to gather for __syncthreads.
#if __CUDA_ARCH__ >= 700
__device__ __forceinline__ int sync_each_thread_count(int vote) {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; barrier.red.popc.u32 %0, 0, p; }" : "+r"(vote)::"memory");
    return vote;
}
#else
__device__ __forceinline__ int sync_each_thread_count(int vote) { return __syncthreads_count(vote); }
#endif
__device__ __forceinline__ int sync_each_thread_or(int vote) { return sync_each_thread_count(vote) != 0; }
__device__ __forceinline__ int sync_each_thread_and(int vote) { return sync_each_thread_count(!vote) == 0; }

// The 16-bit float nearest to x, ties to even, where the hardware has no such conversion.
template <int fraction_bits>
RG_INLINE unsigned short narrow(double x) {
    constexpr int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
    if (x != x) return 0x7fff;
    const unsigned long long bits = bit_cast<unsigned long long>(x);
    const int sign = int(bits >> 48 & 0x8000), exponent = int(bits >> 52 & 0x7ff) - 1023 + bias;
    if (exponent > 2 * bias) return sign | infinity;
    if (exponent < -fraction_bits) return sign;
    const int dropped = 52 - fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    const unsigned long long digits = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    const int rounded = int((digits + (1ull << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped);
    return sign | (rounded + (exponent < 1 ? 0 : (exponent - 1) << fraction_bits));
}

// The 16-bit floats are only stored, moved and converted. They have the layout of __half and __nv_bfloat16.
struct half {
    unsigned short bits;

    half() = default;
#ifdef __CUDA_ARCH__
    RG_INLINE explicit half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    RG_INLINE explicit half(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
    RG_INLINE explicit operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
#else
    RG_INLINE explicit half(float x) : bits(narrow<10>(x)) {}
    RG_INLINE explicit half(double x) : bits(narrow<10>(x)) {}
    RG_INLINE explicit operator float() const {
        const unsigned moved = (bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13;
        return (bits & 0x7c00) == 0x7c00 ? bit_cast<float>(moved | 0x7f800000) : bit_cast<float>(moved) * 0x1p112f;
    }
#endif
};

struct bfloat16 {
    unsigned short bits;

    bfloat16() = default;
#if __CUDA_ARCH__ >= 800
    RG_INLINE explicit bfloat16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
#else
    RG_INLINE explicit bfloat16(float x) {
        const unsigned wide = bit_cast<unsigned>(x);
        bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
#endif
    RG_INLINE explicit bfloat16(double x) : bits(narrow<7>(x)) {}
    RG_INLINE explicit operator float() const { return bit_cast<float>(unsigned(bits) << 16); }
};

template <class T>
__device__ __forceinline__ T add_by_swapping(T* address, T value) {
    unsigned short seen = address->bits, expected;
    do {
        expected = seen;
        seen = atomicCAS(&address->bits, expected, T(float(bit_cast<T>(expected)) + float(value)).bits);
    } while (seen != expected);
    return bit_cast<T>(seen);
}

// A float atomic in shared memory is a compare-and-swap loop anyway, and one loop can serve a whole pack.
template <int N>
__device__ __forceinline__ void add_by_swapping(Pack<float, N>* address, Pack<float, N> value) {
    using Bits = Pack<unsigned long long, N / 2>;
    Bits seen = bit_cast<Bits>(*address), expected;
    do {
        expected = seen;
        Pack<float, N> sum = bit_cast<Pack<float, N>>(expected);
#pragma unroll
        for (int i = 0; i < N; ++i) sum.v[i] += value.v[i];
        if constexpr (N == 2) seen.v[0] = atomicCAS((unsigned long long*)address, expected.v[0], bit_cast<Bits>(sum).v[0]);
        else seen = atomicCAS((Bits*)address, expected, bit_cast<Bits>(sum));
    } while (seen.v[0] != expected.v[0] || seen.v[N / 2 - 1] != expected.v[N / 2 - 1]);
}

template <int N>
__device__ __forceinline__ void atomic_add(Pack<float, N>* address, Pack<float, N> value) {
#if __CUDA_ARCH__ >= 900
    if (__isGlobal(address)) {
        if constexpr (N == 2) return (void)atomicAdd(reinterpret_cast<float2*>(address), bit_cast<float2>(value));
        if constexpr (N == 4) return (void)atomicAdd(reinterpret_cast<float4*>(address), bit_cast<float4>(value));
    }
#endif
// Where retrograde itself reads this, it sees the plain additions below.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1203 && !defined(RG_INTRINSIC)
    if (__isShared(address)) return add_by_swapping(address, value);
#endif
#pragma unroll
    for (int i = 0; i < N; ++i) atomicAdd(&address->v[i], value.v[i]);
}

}  // namespace rg

__device__ __forceinline__ rg::half atomicAdd(rg::half* address, rg::half value) {
#if __CUDA_ARCH__ >= 700
    asm volatile("atom.add.noftz.f16 %0, [%1], %0;" : "+h"(value.bits) : "l"(address) : "memory");
    return value;
#else
    return rg::add_by_swapping(address, value);
#endif
}

__device__ __forceinline__ rg::bfloat16 atomicAdd(rg::bfloat16* address, rg::bfloat16 value) {
#if __CUDA_ARCH__ >= 900
    asm volatile("atom.add.noftz.bf16 %0, [%1], %0;" : "+h"(value.bits) : "l"(address) : "memory");
    return value;
#else
    return rg::add_by_swapping(address, value);
#endif
}

// CUDA's shuffles and cached accesses, extended to our types. On the CPU they already take any type.
#ifdef __CUDACC__
namespace rg {

template <int size> struct BuiltIn;
template <> struct BuiltIn<1> { using type = unsigned char; };
template <> struct BuiltIn<2> { using type = unsigned short; };
template <> struct BuiltIn<4> { using type = unsigned; };
template <> struct BuiltIn<8> { using type = uint2; };
template <> struct BuiltIn<16> { using type = uint4; };

// A type of the same size that CUDA knows. For any type but ours there is none, which disables the overloads below.
template <class T> struct Carrier {};
template <> struct Carrier<bool> : BuiltIn<1> {};
template <> struct Carrier<half> : BuiltIn<2> {};
template <> struct Carrier<bfloat16> : BuiltIn<2> {};
template <class T, int N> struct Carrier<Pack<T, N>> : BuiltIn<sizeof(T) * N> {};

}  // namespace rg

#define RG_FOR_OUR_TYPES template <class T, class C = typename rg::Carrier<T>::type> __device__ __forceinline__
#define RG_SHUFFLE(name) \
    RG_FOR_OUR_TYPES T name(unsigned mask, T value, int selector, int width = 32) { \
        return rg::bit_cast<T>(C(name(mask, unsigned(rg::bit_cast<C>(value)), selector, width))); \
    }
#define RG_LOAD(name) \
    RG_FOR_OUR_TYPES T name(const T* address) { return rg::bit_cast<T>(name(reinterpret_cast<const C*>(address))); }
#define RG_STORE(name) \
    RG_FOR_OUR_TYPES void name(T* address, T value) { name(reinterpret_cast<C*>(address), rg::bit_cast<C>(value)); }

RG_SHUFFLE(__shfl_sync) RG_SHUFFLE(__shfl_up_sync) RG_SHUFFLE(__shfl_down_sync) RG_SHUFFLE(__shfl_xor_sync)
RG_LOAD(__ldg) RG_LOAD(__ldca) RG_LOAD(__ldcg) RG_LOAD(__ldcs) RG_LOAD(__ldcv) RG_LOAD(__ldlu)
RG_STORE(__stcg) RG_STORE(__stcs) RG_STORE(__stwb) RG_STORE(__stwt)

#undef RG_FOR_OUR_TYPES
#undef RG_SHUFFLE
#undef RG_LOAD
#undef RG_STORE
#endif

#undef RG_INLINE
