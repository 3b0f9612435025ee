// CUDA's math library. What C has comes from the system's library; the rest is computed in double, to within a few
// units in the last place, since tests take finite differences through it.
#pragma once

#define RG_FROM_C(Double, Float, name, ...) \
    extern "C" Double name(double, ##__VA_ARGS__) noexcept; \
    extern "C" Float name##f(float, ##__VA_ARGS__) noexcept;
#define RG_OVERLOAD_1(name) inline float name(float x) { return name##f(x); }
#define RG_OVERLOAD_2(name) inline float name(float x, float y) { return name##f(x, y); }
#define RG_VIA_DOUBLE(name) \
    inline float name##f(float x) { return float(name(double(x))); } \
    RG_OVERLOAD_1(name)

// CUDA's own are defined further down, as they use the others.
#define RG_STANDARD_1(name, ...) RG_FROM_C(double, float, name) RG_OVERLOAD_1(name)
#define RG_STANDARD_2(name, ...) \
    extern "C" double name(double, double) noexcept; \
    extern "C" float name##f(float, float) noexcept; \
    RG_OVERLOAD_2(name)
#define RG_POSIX_1(name, ...) extern "C" double name(double) noexcept; RG_VIA_DOUBLE(name)
#define RG_CUDA_1(...)
#define RG_CUDA_2(...)
#include "../math_table.h"

RG_FROM_C(int, int, ilogb) RG_FROM_C(long, long, lrint) RG_FROM_C(long, long, lround)
RG_FROM_C(long long, long long, llrint) RG_FROM_C(long long, long long, llround)
RG_FROM_C(double, float, ldexp, int) RG_FROM_C(double, float, scalbn, int)

extern "C" {
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
double jn(int, double) noexcept, yn(int, double) noexcept;
}

inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float ldexp(float x, int n) { return ldexpf(x, n); }
inline float scalbn(float x, int n) { return scalbnf(x, n); }
inline float jnf(int n, float x) { return float(jn(n, x)); }
inline float ynf(int n, float x) { return float(yn(n, x)); }

template <class T> inline bool isnan(T x) { return __builtin_isnan(x); }
template <class T> inline bool isinf(T x) { return __builtin_isinf(x); }
template <class T> inline bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> inline bool signbit(T x) { return __builtin_signbit(x); }

namespace rg {

constexpr double pi = 3.141592653589793, root_pi = 1.772453850905516, root_two = 1.4142135623730951;
constexpr double infinity = __builtin_inf();

// The modified Bessel function of order 0 or 1: by its power series, or far out by its asymptotic one.
inline double bessel_i(int order, double x) {
    const double size = fabs(x), sign = order && x < 0 ? -1 : 1;
    double term = 1, sum = 1;
    if (size < 25) {
        for (int k = 1; term > 1e-18 * sum; ++k) sum += term *= size * size / (4.0 * k * (k + order));
        return order ? sum * x / 2 : sum;
    }
    if (size == infinity) return sign * size;
    for (int k = 1; k < 25; ++k) sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8.0 * k * size);
    const double root = exp(size / 2);  // the whole exponential overflows before the result does
    return sign * (root * sum / sqrt(2 * pi * size)) * root;
}

inline double erfinv_near_zero(double y) {
    double x = y * root_pi / 2;
    for (int step = 0; step < 5; ++step) x -= (erf(x) - y) * exp(x * x) * root_pi / 2;
    return x;
}

inline double sin_pi(double x) {
    const double turn = remainder(x, 2.0), size = fabs(turn), folded = size > 0.5 ? 1 - size : size;
    return copysign(sin(pi * folded), folded == 0 ? x : turn);
}

inline double cos_pi(double x) {
    const double size = fabs(remainder(x, 2.0));
    return size < 0.25 ? cos(pi * size) : sin(pi * (0.5 - size));
}

inline double scaled_erfc(double x) {
    if (x < -27) return infinity;
    if (x < 25) return exp(x * x) * (1 + fma(x, x, -(x * x))) * erfc(x);  // the second factor restores x * x's rounding
    double term = 1, sum = 1;
    for (int k = 1; k < 10; ++k) sum += term *= (0.5 - k) / (x * x);
    return sum / root_pi / x;
}

inline double inverse_erfc(double y) {
    if (y >= 0.5 && y <= 1.5) return erfinv_near_zero(1 - y);
    const double tail = y > 1 ? 2 - y : y, target = log(tail);
    double x = sqrt(-target);
    for (int step = 0; step < 6 && tail > 0; ++step) {  // Newton's method on log(erfc(x)), which cannot underflow
        const double scaled = scaled_erfc(x);
        x += (log(scaled) - x * x - target) * scaled * root_pi / 2;
    }
    return y > 1 ? -x : x;
}

inline double inverse_erf(double y) {
    return fabs(y) <= 0.5 ? erfinv_near_zero(y) : copysign(inverse_erfc(1 - fabs(y)), y);
}

inline double normal_cdf(double x) {
    if (!(x < -1 && x > -40)) return erfc(-x / root_two) / 2;
    return scaled_erfc(-x / root_two) / 2 * (1 - fma(x, x, -(x * x)) / 2) * exp(-(x * x) / 2);
}

}  // namespace rg

#define RG_STANDARD_1(...)
#define RG_STANDARD_2(...)
#define RG_POSIX_1(...)
#define RG_CUDA_1(name, partials, ...) inline double name(double x) { return __VA_ARGS__; } RG_VIA_DOUBLE(name)
#define RG_CUDA_2(name, partials, ...) \
    inline double name(double x, double y) { return __VA_ARGS__; } \
    inline float name##f(float x, float y) { return float(name(double(x), double(y))); }
#include "../math_table.h"

#define RG_BOTH_PRECISIONS(T, f) \
    inline T norm3d##f(T x, T y, T z) { return T(hypot(hypot(double(x), double(y)), double(z))); } \
    inline T norm4d##f(T x, T y, T z, T w) { return T(hypot(norm3d(x, y, z), double(w))); } \
    inline T rnorm3d##f(T x, T y, T z) { return T(1 / norm3d(x, y, z)); } \
    inline T rnorm4d##f(T x, T y, T z, T w) { return T(1 / norm4d(x, y, z, w)); }
RG_BOTH_PRECISIONS(double, )
RG_BOTH_PRECISIONS(float, f)

template <class A, class B>
inline auto min(A a, B b) { return decltype(a + b)(b) < decltype(a + b)(a) || a != a ? b : a; }
template <class A, class B>
inline auto max(A a, B b) { return decltype(a + b)(a) < decltype(a + b)(b) || a != a ? b : a; }
template <class T> inline auto abs(T x) { return x <= 0 ? 0 - x : x; }

#undef RG_OVERLOAD_1
#undef RG_OVERLOAD_2
#undef RG_FROM_C
#undef RG_VIA_DOUBLE
#undef RG_BOTH_PRECISIONS
