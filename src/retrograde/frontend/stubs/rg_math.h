// CUDA's math library and its arithmetic intrinsics.
#pragma once

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define HUGE_VAL __builtin_inf()
#define HUGE_VALF __builtin_inff()
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

// Integers and mixed arguments compute in double, as in <cmath>.
template <class R, class... T> using __rg_promoted = typename __rg_if<(__is_arithmetic(T) && ...), R>::type;

#define RG_UNARY_TO(F, D, name)                               \
  extern "C" RG_LIBRARY F name##f(float);                     \
  extern "C" RG_LIBRARY D name(double);                       \
  RG_FUNCTION F name(float x) { return name##f(x); }          \
  template <class T> RG_FUNCTION __rg_promoted<D, T> name(T x) { return name(double(x)); }
#define RG_BINARY(name)                                              \
  extern "C" RG_LIBRARY float name##f(float, float);                 \
  extern "C" RG_LIBRARY double name(double, double);                 \
  RG_FUNCTION float name(float x, float y) { return name##f(x, y); } \
  template <class T, class U> RG_FUNCTION __rg_promoted<double, T, U> name(T x, U y) { return name(double(x), double(y)); }
#define RG_STD(name) namespace std { using ::name, ::name##f; }
#define RG_TO_INTEGER(I, name) RG_UNARY_TO(I, I, name) RG_STD(name)

#define RG_STANDARD_1(name, ...) RG_UNARY_TO(float, double, name) RG_STD(name)
#define RG_STANDARD_2(name, ...) RG_BINARY(name) RG_STD(name)
#define RG_POSIX_1(name, ...) RG_UNARY_TO(float, double, name)
#define RG_CUDA_1(name, ...) RG_UNARY_TO(float, double, name)
#define RG_CUDA_2(name, ...) extern "C" { RG_LIBRARY float name##f(float, float); RG_LIBRARY double name(double, double); }
#include "../../csrc/math_table.h"

RG_TO_INTEGER(int, ilogb) RG_TO_INTEGER(long, lrint) RG_TO_INTEGER(long, lround)
RG_TO_INTEGER(long long, llrint) RG_TO_INTEGER(long long, llround)

// Those with other parameters. `f` is the suffix of the name, and `T` the type.
#define RG_OF_TYPE(T, f)                                                                                     \
  extern "C" {                                                                                               \
  RG_LIBRARY T fma##f(T, T, T), ldexp##f(T, int), scalbn##f(T, int), jn##f(int, T), yn##f(int, T);           \
  RG_LIBRARY T norm3d##f(T, T, T), rnorm3d##f(T, T, T), norm4d##f(T, T, T, T), rnorm4d##f(T, T, T, T);       \
  RG_FUNCTION T scalbln##f(T x, long n) { return scalbn##f(x, n > 1 << 20 ? 1 << 20 : n < -(1 << 20) ? -(1 << 20) : n); } \
  RG_FUNCTION T nan##f(const char*) { return NAN; }                                                          \
  RG_FUNCTION void sincos##f(T x, T* s, T* c) { *s = sin##f(x), *c = cos##f(x); }                            \
  RG_FUNCTION void sincospi##f(T x, T* s, T* c) { *s = sinpi##f(x), *c = cospi##f(x); }                      \
  }                                                                                                          \
  RG_LIBRARY bool isnan(T), isinf(T), isfinite(T), signbit(T);                                               \
  RG_FUNCTION T abs(T x) { return fabs##f(x); }                                                              \
  RG_FUNCTION T min(T a, T b) { return fmin##f(a, b); }                                                      \
  RG_FUNCTION T max(T a, T b) { return fmax##f(a, b); }                                                      \
  extern "C" {                                                                                               \
  RG_FUNCTION T modf##f(T x, T* whole) {                                                                     \
    *whole = trunc##f(x);                                                                                    \
    return isinf(x) ? copysign##f(0, x) : signbit(x) ? -(trunc##f(x) - x) : x - trunc##f(x); /* keeps -0 */  \
  }                                                                                                          \
  RG_FUNCTION T frexp##f(T x, int* exponent) {                                                               \
    *exponent = x == 0 || !isfinite(x) ? 0 : ilogb##f(x) + 1;                                                \
    return ldexp##f(x, -*exponent);                                                                          \
  }                                                                                                          \
  RG_FUNCTION T remquo##f(T x, T y, int* quotient) {                                                         \
    T small = fmod##f(fabs##f(x), 8 * fabs##f(y)); /* it has the quotient's last three bits */               \
    int bits = int(rint##f((small - remainder##f(small, y)) / fabs##f(y))) & 7;                              \
    *quotient = signbit(x) != signbit(y) ? -bits : bits;                                                     \
    return remainder##f(x, y);                                                                               \
  }                                                                                                          \
  RG_FUNCTION T norm##f(int n, const T* p) {                                                                 \
    T length = 0; /* starts from the largest, as hypot is not smooth at (0, 0) */                            \
    int largest = -1;                                                                                        \
    for (int i = 0; i < n; ++i) if (fabs##f(p[i]) > length) length = fabs##f(p[i]), largest = i;             \
    for (int i = 0; i < n; ++i) length = i == largest ? length : hypot##f(length, p[i]);                     \
    return length;                                                                                           \
  }                                                                                                          \
  RG_FUNCTION T rnorm##f(int n, const T* p) { return 1 / norm##f(n, p); }                                    \
  }
RG_OF_TYPE(float, f)
RG_OF_TYPE(double, )

RG_FUNCTION float fma(float a, float b, float c) { return fmaf(a, b, c); }
template <class T, class U, class V>
RG_FUNCTION __rg_promoted<double, T, U, V> fma(T a, U b, V c) { return fma(double(a), double(b), double(c)); }
RG_FUNCTION float ldexp(float x, int n) { return ldexpf(x, n); }
RG_FUNCTION float scalbn(float x, int n) { return scalbnf(x, n); }
RG_FUNCTION float scalbln(float x, long n) { return scalblnf(x, n); }
RG_FUNCTION float jn(int n, float x) { return jnf(n, x); }
RG_FUNCTION float yn(int n, float x) { return ynf(n, x); }
RG_FUNCTION float modf(float x, float* whole) { return modff(x, whole); }
RG_FUNCTION float frexp(float x, int* exponent) { return frexpf(x, exponent); }
RG_FUNCTION float remquo(float x, float y, int* quotient) { return remquof(x, y, quotient); }
template <class T, class U>
RG_FUNCTION __rg_promoted<double, T, U> remquo(T x, U y, int* quotient) { return remquo(double(x), double(y), quotient); }
#define RG_OF_INTEGER(R) template <class T, typename __rg_if<__is_integral(T), int>::type = 0> RG_FUNCTION R
RG_OF_INTEGER(double) ldexp(T x, int n) { return ldexp(double(x), n); }
RG_OF_INTEGER(double) scalbn(T x, int n) { return scalbn(double(x), n); }
RG_OF_INTEGER(double) scalbln(T x, long n) { return scalbln(double(x), n); }
RG_OF_INTEGER(double) frexp(T x, int* exponent) { return frexp(double(x), exponent); }
RG_OF_INTEGER(bool) isnan(T) { return false; }
RG_OF_INTEGER(bool) isinf(T) { return false; }
RG_OF_INTEGER(bool) isfinite(T) { return true; }
RG_OF_INTEGER(bool) signbit(T x) { return x < 0; }
RG_FUNCTION void sincos(float x, float* s, float* c) { sincosf(x, s, c); }
RG_FUNCTION void sincospi(float x, float* s, float* c) { sincospif(x, s, c); }
RG_FUNCTION double min(float a, double b) { return fmin(double(a), b); }
RG_FUNCTION double min(double a, float b) { return fmin(a, double(b)); }
RG_FUNCTION double max(float a, double b) { return fmax(double(a), b); }
RG_FUNCTION double max(double a, float b) { return fmax(a, double(b)); }
RG_FUNCTION float fdividef(float a, float b) { return a / b; }
RG_FUNCTION int __isnanf(float x) { return isnan(x); }
RG_FUNCTION int __isinff(float x) { return isinf(x); }
RG_FUNCTION int __finitef(float x) { return isfinite(x); }
RG_FUNCTION int __signbitf(float x) { return signbit(x); }

#define RG_INTEGERS(S, U)                                  \
  RG_INTRINSIC S min(S, S), max(S, S), abs(S);             \
  RG_INTRINSIC U min(U, U), max(U, U);                     \
  RG_FUNCTION U min(S a, U b) { return min((U)a, b); }     \
  RG_FUNCTION U min(U a, S b) { return min(a, (U)b); }     \
  RG_FUNCTION U max(S a, U b) { return max((U)a, b); }     \
  RG_FUNCTION U max(U a, S b) { return max(a, (U)b); }
RG_INTEGERS(int, unsigned)
RG_INTEGERS(long, unsigned long)
RG_INTEGERS(long long, unsigned long long)
RG_FUNCTION long labs(long x) { return abs(x); }
RG_FUNCTION long long llabs(long long x) { return abs(x); }
RG_FUNCTION unsigned umin(unsigned a, unsigned b) { return min(a, b); }
RG_FUNCTION unsigned umax(unsigned a, unsigned b) { return max(a, b); }
RG_FUNCTION long long llmin(long long a, long long b) { return min(a, b); }
RG_FUNCTION long long llmax(long long a, long long b) { return max(a, b); }
RG_FUNCTION unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
RG_FUNCTION unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

RG_STD(fma) RG_STD(ldexp) RG_STD(scalbn) RG_STD(scalbln) RG_STD(modf) RG_STD(frexp) RG_STD(remquo) RG_STD(nan)
namespace std { using ::abs, ::isfinite, ::isinf, ::isnan, ::labs, ::llabs, ::signbit; }

// Fast and explicitly rounded forms.
#define RG_ROUNDED(R, name, ...) \
  RG_LIBRARY R name##_rn(__VA_ARGS__), name##_rz(__VA_ARGS__), name##_ru(__VA_ARGS__), name##_rd(__VA_ARGS__);
#define RG_CONVERSIONS(T, name)                                                                             \
  RG_ROUNDED(int, __##T##2int, T) RG_ROUNDED(unsigned, __##T##2uint, T) RG_ROUNDED(long long, __##T##2ll, T) \
  RG_ROUNDED(unsigned long long, __##T##2ull, T)                                                            \
  RG_ROUNDED(T, __ll2##T, long long) RG_ROUNDED(T, __ull2##T, unsigned long long)                           \
  RG_ROUNDED(T, name##add, T, T) RG_ROUNDED(T, name##sub, T, T) RG_ROUNDED(T, name##mul, T, T)              \
  RG_ROUNDED(T, name##div, T, T) RG_ROUNDED(T, name##rcp, T) RG_ROUNDED(T, name##sqrt, T)
extern "C" {
RG_CONVERSIONS(float, __f)
RG_CONVERSIONS(double, __d)
RG_ROUNDED(float, __fmaf, float, float, float) RG_ROUNDED(double, __fma, double, double, double)
RG_ROUNDED(float, __int2float, int) RG_ROUNDED(float, __uint2float, unsigned) RG_ROUNDED(float, __double2float, double)
RG_LIBRARY float __expf(float), __exp10f(float), __logf(float), __log2f(float), __log10f(float), __powf(float, float);
RG_LIBRARY float __sinf(float), __cosf(float), __tanf(float), __tanhf(float), __fdividef(float, float);
RG_LIBRARY float __saturatef(float), __frsqrt_rn(float);
RG_LIBRARY int __popc(unsigned), __popcll(unsigned long long), __clz(int), __clzll(long long);
RG_LIBRARY int __ffs(int), __ffsll(long long), __mul24(int, int), __mulhi(int, int), __hadd(int, int), __rhadd(int, int);
RG_LIBRARY unsigned __brev(unsigned), __umul24(unsigned, unsigned), __umulhi(unsigned, unsigned);
RG_LIBRARY unsigned __uhadd(unsigned, unsigned), __urhadd(unsigned, unsigned);
RG_LIBRARY unsigned __sad(int, int, unsigned), __usad(unsigned, unsigned, unsigned);
RG_LIBRARY unsigned __byte_perm(unsigned, unsigned, unsigned);
RG_LIBRARY unsigned __funnelshift_l(unsigned, unsigned, unsigned), __funnelshift_r(unsigned, unsigned, unsigned);
RG_LIBRARY unsigned __funnelshift_lc(unsigned, unsigned, unsigned), __funnelshift_rc(unsigned, unsigned, unsigned);
RG_LIBRARY unsigned __fns(unsigned, unsigned, int);
RG_LIBRARY long long __mul64hi(long long, long long);
RG_LIBRARY unsigned long long __brevll(unsigned long long), __umul64hi(unsigned long long, unsigned long long);
}
RG_LIBRARY int __dp4a(int, int, int);
RG_LIBRARY unsigned __dp4a(unsigned, unsigned, unsigned);
RG_FUNCTION void __sincosf(float x, float* s, float* c) { *s = __sinf(x), *c = __cosf(x); }
RG_FUNCTION float __fmaf_ieee_rn(float a, float b, float c) { return __fmaf_rn(a, b, c); }
RG_FUNCTION double __int2double_rn(int x) { return x; }
RG_FUNCTION double __uint2double_rn(unsigned x) { return x; }

RG_FUNCTION int __float_as_int(float x) { return __rg_bitcast<int>(x); }
RG_FUNCTION unsigned __float_as_uint(float x) { return __rg_bitcast<unsigned>(x); }
RG_FUNCTION float __int_as_float(int x) { return __rg_bitcast<float>(x); }
RG_FUNCTION float __uint_as_float(unsigned x) { return __rg_bitcast<float>(x); }
RG_FUNCTION long long __double_as_longlong(double x) { return __rg_bitcast<long long>(x); }
RG_FUNCTION double __longlong_as_double(long long x) { return __rg_bitcast<double>(x); }
RG_FUNCTION int __double2hiint(double x) { return int(__double_as_longlong(x) >> 32); }
RG_FUNCTION int __double2loint(double x) { return int(__double_as_longlong(x)); }
RG_FUNCTION double __hiloint2double(int high, int low) {
  return __rg_bitcast<double>((unsigned long long)high << 32 | unsigned(low));
}

#undef RG_UNARY_TO
#undef RG_STD
#undef RG_TO_INTEGER
#undef RG_BINARY
#undef RG_OF_TYPE
#undef RG_OF_INTEGER
#undef RG_INTEGERS
#undef RG_ROUNDED
#undef RG_CONVERSIONS

// The guards keep libc++'s out, which are slow to parse and hold more than a device can run.
#define _LIBCPP___FWD_COMPLEX_H  // and this one would be a second std::complex
#define _LIBCPP___ALGORITHM_MIN_H
#define _LIBCPP___ALGORITHM_MAX_H
namespace std {
RG_FUNCTION float hypot(float x, float y, float z) { return norm3df(x, y, z); }
template <class T, class U, class V> RG_FUNCTION __rg_promoted<double, T, U, V> hypot(T x, U y, V z) { return norm3d(x, y, z); }
template <class T> RG_FUNCTION constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> RG_FUNCTION constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T, class Less> RG_FUNCTION constexpr const T& min(const T& a, const T& b, Less less) { return less(b, a) ? b : a; }
template <class T, class Less> RG_FUNCTION constexpr const T& max(const T& a, const T& b, Less less) { return less(a, b) ? b : a; }
template <class T> RG_FUNCTION constexpr const T& clamp(const T& x, const T& low, const T& high) {
  return std::min(std::max(x, low), high);
}
}
