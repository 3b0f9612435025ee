// CUDA's execution model for a plain C++ compiler. No standard header is used: each would double the compile time.
#pragma once

#include "context.h"
#include "intrinsics.h"
#include "math_library.h"

#define __global__ inline
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static thread_local  // a block's threads all run on one core
#define RG_EXTERN_SHARED(name) unsigned char* const name = rg::context.shared

#define threadIdx (rg::context.thread)
#define blockIdx (rg::context.block)
#define blockDim (rg::context.block_dim)
#define gridDim (rg::context.grid_dim)
constexpr int warpSize = 32;

#define memcpy __builtin_memcpy
#define memset __builtin_memset
#define printf(...) (rg::context.quiet ? 0 : (rg::Outside(rg::context.scheduler), __builtin_printf(__VA_ARGS__)))
#define assert(condition) ((condition) ? (void)0 : rg::context.scheduler->fail("an assertion failed: " #condition))

namespace rg {

static thread_local ThreadContext context;

template <class T> struct Identity { using type = T; };
template <class T> using Same = typename Identity<T>::type;  // takes no part in deduction

template <class T>
inline Bits to_bits(T value) {
    static_assert(sizeof(T) <= sizeof(Bits), "a warp operation takes at most 8 bytes");
    Bits bits = 0;
    memcpy(&bits, &value, sizeof(T));
    return bits;
}

template <class T>
inline T from_bits(Bits bits) {
    T value;
    memcpy(&value, &bits, sizeof(T));
    return value;
}

inline int lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize; }

inline Bits attend(Collective kind, unsigned mask, Bits value, unsigned source = 0,
                   Bits (*fold)(Bits, Bits) = nullptr) {
    Arrival arrival{kind, mask, value, source, fold, 0};
    context.scheduler->attend(arrival);
    return arrival.result;
}

// As PTX's shfl.sync: a source beyond the caller's segment gives the caller's own value.
template <class T>
inline T shuffle(unsigned mask, T value, int source, bool within) {
    return from_bits<T>(attend(Collective::shuffle, mask, to_bits(value), within ? source : lane()));
}

template <class T, class Update>
inline T atomically(T* address, Update update) {
    T old, next;
    __atomic_load(address, &old, __ATOMIC_RELAXED);
    do next = update(old);
    while (!__atomic_compare_exchange(address, &old, &next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return old;
}

// Checking mode.

inline void at(int site) { context.site = site; }

inline void declare(const volatile void* array, Address bytes) {
    const Outside outside(context.scheduler);
    context.observer->declare({Address(array), bytes});
}

template <class T>
inline T* checked(T* pointer, const volatile void* base, int mode, int site) {
    const Outside outside(context.scheduler);
    return static_cast<T*>(context.observer->access(Address(pointer), sizeof(T), Address(base), mode, site));
}

// The library's entry point: `kernel`, called with arguments that are laid out as a C struct.

template <class T>
__forceinline__ T next_argument(const void* packed, Address& end) {
    end = (end + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    return *reinterpret_cast<const T*>(static_cast<const char*>(packed) + end - sizeof(T));
}

struct InOrder {  // braces, unlike a call's parentheses, evaluate from left to right
    template <class... Parameters>
    __forceinline__ InOrder(void (*kernel)(Parameters...), Same<Parameters>... arguments) { kernel(arguments...); }
};

template <bool whole_block, class... Parameters>
__forceinline__ void run(void (*kernel)(Parameters...), const void* packed) {
    const uint3 size = whole_block ? blockDim : uint3{1, 1, 1};
    for (unsigned z = 0; z < size.z; ++z)
        for (unsigned y = 0; y < size.y; ++y)
            for (unsigned x = 0; x < size.x; ++x) {
                if (whole_block) threadIdx = {x, y, z};
                Address end = 0;
                InOrder{kernel, next_argument<Parameters>(packed, end)...};
            }
}

}  // namespace rg

#define RG_EXPORT(kernel, whole_block) \
    extern "C" __attribute__((visibility("default"))) const rg::KernelExports rg_kernel = { \
        [] { return &rg::context; }, [](const void* rg_packed) { rg::run<whole_block>(::kernel, rg_packed); }};

[[noreturn]] inline void __trap() {
    rg::context.scheduler->fail("it reached a trap or a failed assertion");
    __builtin_unreachable();
}
inline float __uint_as_float(unsigned bits) { return rg::from_bits<float>(bits); }
inline double __longlong_as_double(long long bits) { return rg::from_bits<double>(bits); }
inline long long clock64() {
    static long long ticks;
    return __atomic_add_fetch(&ticks, 1, __ATOMIC_RELAXED);
}
inline long clock() { return clock64(); }

// Barriers and fences.

inline void __syncthreads() { rg::attend(rg::Collective::barrier, 0, 0); }
inline void __barrier_sync(unsigned) { __syncthreads(); }
inline int __syncthreads_count(int vote) { return unsigned(rg::attend(rg::Collective::barrier, 0, vote != 0)); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { rg::attend(rg::Collective::warp_barrier, mask, 0); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }

// Warp operations.

#define __activemask() unsigned(rg::attend(rg::Collective::converge, 0, __LINE__))

template <class T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return rg::shuffle(mask, value, (rg::lane() & -width) | (source & (width - 1)), true);
}
template <class T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    const int source = rg::lane() - int(delta % warpSize);
    return rg::shuffle(mask, value, source, source >= (rg::lane() & -width));
}
template <class T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    const int source = rg::lane() + int(delta % warpSize);
    return rg::shuffle(mask, value, source, source <= (rg::lane() | (width - 1)));
}
template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
    const int source = rg::lane() ^ (flip & (warpSize - 1));
    return rg::shuffle(mask, value, source, source <= (rg::lane() | (width - 1)));
}

inline unsigned __ballot_sync(unsigned mask, int vote) { return rg::attend(rg::Collective::ballot, mask, vote != 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T>
inline unsigned __match_any_sync(unsigned mask, T value) {
    return rg::attend(rg::Collective::match, mask, rg::to_bits(value));
}

#define RG_REDUCE(name, expression) \
    template <class T> \
    inline T __reduce_##name##_sync(unsigned mask, T value) { \
        return T(rg::attend(rg::Collective::gather, mask, value, 0, [](rg::Bits left, rg::Bits right) { \
            const T a = T(left), b = T(right); \
            return rg::Bits(expression); \
        })); \
    }
RG_REDUCE(add, a + b) RG_REDUCE(min, min(a, b)) RG_REDUCE(max, max(a, b))
RG_REDUCE(and, a & b) RG_REDUCE(or, a | b) RG_REDUCE(xor, a ^ b)
#undef RG_REDUCE

// Atomics, and accesses with a cache hint.

#define RG_SCOPES(name) \
    template <class T, class... Values> inline T name##_block(T* p, Values... v) { return name(p, v...); } \
    template <class T, class... Values> inline T name##_system(T* p, Values... v) { return name(p, v...); }
#define RG_ATOMIC(name, expression) \
    template <class T> \
    inline T name(T* address, rg::Same<T> value) { \
        return rg::atomically(address, [=](T old) { return T(expression); }); \
    } \
    RG_SCOPES(name)
RG_ATOMIC(atomicAdd, old + value) RG_ATOMIC(atomicSub, old - value) RG_ATOMIC(atomicExch, value)
RG_ATOMIC(atomicMin, min(old, value)) RG_ATOMIC(atomicMax, max(old, value))
RG_ATOMIC(atomicAnd, old & value) RG_ATOMIC(atomicOr, old | value) RG_ATOMIC(atomicXor, old ^ value)
RG_ATOMIC(atomicInc, old >= value ? 0 : old + 1) RG_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)

template <class T>
inline T atomicCAS(T* address, rg::Same<T> expected, rg::Same<T> value) {
    if (!__atomic_compare_exchange(address, &expected, &value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        rg::context.scheduler->pause();  // this may be a wait for a lock that a thread of this block holds
    return expected;
}
RG_SCOPES(atomicCAS)
#undef RG_ATOMIC
#undef RG_SCOPES

#define RG_LOAD(name) template <class T> inline T name(const T* address) { return *address; }
#define RG_STORE(name) template <class T> inline void name(T* address, rg::Same<T> value) { *address = value; }
RG_LOAD(__ldg) RG_LOAD(__ldca) RG_LOAD(__ldcg) RG_LOAD(__ldcs) RG_LOAD(__ldcv) RG_LOAD(__ldlu)
RG_STORE(__stcg) RG_STORE(__stcs) RG_STORE(__stwb) RG_STORE(__stwt)
#undef RG_LOAD
#undef RG_STORE
