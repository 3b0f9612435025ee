// CUDA's float and integer intrinsics. The fast approximations are computed in full precision.
#pragma once

#include "math_library.h"

extern "C" int fesetround(int) noexcept;

namespace rg {

// <fenv.h>'s FE_TONEAREST, FE_TOWARDZERO, FE_UPWARD and FE_DOWNWARD.
#ifdef __x86_64__
enum class Rounding { rn = 0, rz = 0xc00, ru = 0x800, rd = 0x400 };
#elif defined(__aarch64__)
enum class Rounding { rn = 0, rz = 0xc00000, ru = 0x400000, rd = 0x800000 };
#else
enum class Rounding { rn = 0, rz = 1, ru = 2, rd = 3 };
#endif

template <Rounding mode, class Operation, class... Operands>
inline auto rounded(Operation operation, Operands... operands) {
    if constexpr (mode == Rounding::rn) return operation(operands...);
    fesetround(int(mode));
    const auto hidden = [](auto value) { volatile auto kept = value; return kept; };  // pins the work between the calls
    const auto result = hidden(operation(hidden(operands)...));
    fesetround(int(Rounding::rn));
    return result;
}

// A whole number as an integer. Out of range it saturates, and NaN gives 0.
template <class Integer>
inline Integer saturated(double whole) {
    constexpr bool is_signed = Integer(-1) < 0;
    constexpr Integer highest = Integer(~0ull >> (64 - 8 * sizeof(Integer) + is_signed)), lowest = ~highest;
    return whole != whole ? 0 : whole >= double(highest) ? highest : whole <= double(lowest) ? lowest : Integer(whole);
}

}  // namespace rg

// Templates, so that the compiler spends no time on those that a kernel does not use.
#define RG_ROUNDED(To, name, mode, parameters, expression, ...) \
    template <rg::Rounding rounding = rg::Rounding::mode> \
    inline To name##_##mode parameters { \
        return rg::rounded<rounding>([] parameters { return To(expression); }, __VA_ARGS__); \
    }
#define RG_ARITHMETIC(T, letter, fused, mode) \
    RG_ROUNDED(T, __##letter##add, mode, (T x, T y), x + y, x, y) \
    RG_ROUNDED(T, __##letter##sub, mode, (T x, T y), x - y, x, y) \
    RG_ROUNDED(T, __##letter##mul, mode, (T x, T y), x * y, x, y) \
    RG_ROUNDED(T, __##letter##div, mode, (T x, T y), x / y, x, y) \
    RG_ROUNDED(T, __##letter##rcp, mode, (T x), 1 / x, x) \
    RG_ROUNDED(T, __##letter##sqrt, mode, (T x), sqrt(x), x) \
    RG_ROUNDED(T, fused, mode, (T x, T y, T z), fma(x, y, z), x, y, z)
#define RG_CONVERSIONS(Integer, short_name, mode, to_whole) \
    RG_ROUNDED(float, __##short_name##2float, mode, (Integer x), x, x) \
    RG_ROUNDED(double, __##short_name##2double, mode, (Integer x), x, x) \
    template <class I = Integer> \
    inline I __float2##short_name##_##mode(float x) { return rg::saturated<I>(to_whole(x)); } \
    template <class I = Integer> \
    inline I __double2##short_name##_##mode(double x) { return rg::saturated<I>(to_whole(x)); }
#define RG_MODE(mode, to_whole) \
    RG_ARITHMETIC(float, f, __fmaf, mode) \
    RG_ARITHMETIC(double, d, __fma, mode) \
    RG_ROUNDED(float, __double2float, mode, (double x), x, x) \
    RG_CONVERSIONS(int, int, mode, to_whole) \
    RG_CONVERSIONS(unsigned, uint, mode, to_whole) \
    RG_CONVERSIONS(long long, ll, mode, to_whole) \
    RG_CONVERSIONS(unsigned long long, ull, mode, to_whole)
RG_MODE(rn, rint) RG_MODE(rz, trunc) RG_MODE(ru, ceil) RG_MODE(rd, floor)
#undef RG_ROUNDED
#undef RG_ARITHMETIC
#undef RG_CONVERSIONS
#undef RG_MODE

// The C library's own headers and symbols use some of these names, so macros keep ours apart.
#define __expf(x) expf(x)
#define __exp10f(x) exp10f(x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define __log10f(x) log10f(x)
#define __sinf(x) sinf(x)
#define __cosf(x) cosf(x)
#define __tanf(x) tanf(x)
#define __tanhf(x) tanhf(x)
#define __powf(x, y) powf(x, y)
inline float __fdividef(float x, float y) { return x / y; }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }

namespace rg {
inline unsigned long long joined(unsigned low, unsigned high) { return high * (1ull << 32) | low; }
}  // namespace rg

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned long long __brevll(unsigned long long x) {
    unsigned long long reversed = 0;
    for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline int __mulhi(int x, int y) { return static_cast<long long>(x) * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return static_cast<unsigned long long>(x) * y >> 32; }
inline long long __mul64hi(long long x, long long y) { return __int128(x) * y >> 64; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) { return __uint128_t(x) * y >> 64; }
inline int __mul24(int x, int y) { return (int(unsigned(x) << 8) >> 8) * (int(unsigned(y) << 8) >> 8); }
inline unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }
inline int __hadd(int x, int y) { return (static_cast<long long>(x) + y) >> 1; }
inline int __rhadd(int x, int y) { return (static_cast<long long>(x) + y + 1) >> 1; }
inline unsigned __uhadd(unsigned x, unsigned y) { return (static_cast<long long>(x) + y) >> 1; }
inline unsigned __urhadd(unsigned x, unsigned y) { return (static_cast<long long>(x) + y + 1) >> 1; }
inline unsigned __sad(int x, int y, unsigned sum) { return sum + (x < y ? unsigned(y) - x : unsigned(x) - y); }
inline unsigned __usad(unsigned x, unsigned y, unsigned sum) { return sum + (x < y ? y - x : x - y); }

inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    unsigned result = 0;
    for (int at = 0; at < 4; ++at) result |= (rg::joined(x, y) >> 8 * (selector >> 4 * at & 7) & 0xff) << 8 * at;
    return result;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) {
    return rg::joined(low, high) << n % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) { return rg::joined(low, high) >> n % 32; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned n) {
    return n < 32 ? __funnelshift_l(low, high, n) : low;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned n) {
    return n < 32 ? __funnelshift_r(low, high, n) : high;
}

inline unsigned __fns(unsigned mask, unsigned base, int offset) {
    if (offset == 0) return mask >> base & 1 ? base : ~0u;
    for (int step = offset < 0 ? -1 : 1; base < 32; base += step)
        if (mask >> base & 1 && (offset -= step) == 0) return base;
    return ~0u;
}

template <class Integer>
inline Integer __dp4a(Integer x, Integer y, Integer sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (Integer(unsigned(x) << shift) >> 24) * (Integer(unsigned(y) << shift) >> 24);
    return sum;
}
