// 16-bit floats and their pairs. Each operation computes in float and rounds once.
#pragma once
#pragma clang system_header

#define __CUDA_FP16_TYPES_EXIST__
#define __CUDA_BF16_TYPES_EXIST__

// Operators are templates, so that a file's own win, and so that `h * 2.0f` is float's.
#define RG_OF(H, R) template <class T, typename __rg_if<__is_same(T, H), int>::type = 0> RG_FUNCTION R

#define RG_ARITHMETIC(H, H2, name, op)                                                      \
  RG_FUNCTION H __h##name(H a, H b) { return H(float(a) op float(b)); }                     \
  RG_FUNCTION H2 __h##name##2(H2 a, H2 b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; } \
  RG_FUNCTION H __h##name##_rn(H a, H b) { return __h##name(a, b); }                        \
  RG_FUNCTION H2 __h##name##2_rn(H2 a, H2 b) { return __h##name##2(a, b); }                 \
  RG_OF(H, T) operator op(T a, T b) { return __h##name(a, b); }                             \
  RG_OF(H2, H2) operator op(T a, T b) { return __h##name##2(a, b); }                        \
  RG_OF(H, T&) operator op##=(T& a, H b) { return a = __h##name(a, b); }                    \
  RG_OF(H2, T&) operator op##=(T& a, H2 b) { return a = __h##name##2(a, b); }
#define RG_COMPARISON(H, H2, name, op)                                                      \
  RG_FUNCTION bool __h##name(H a, H b) { return float(a) op float(b); }                     \
  RG_FUNCTION H2 __h##name##2(H2 a, H2 b) { return {H(__h##name(a.x, b.x)), H(__h##name(a.y, b.y))}; } \
  RG_FUNCTION bool __hb##name##2(H2 a, H2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
  RG_OF(H2, bool) operator op(T a, T b) { return __hb##name##2(a, b); }
#define RG_STEP(H, op, by)                                        \
  RG_OF(H, T&) operator op(T& a) { return a = __hadd(a, H(by)); } \
  RG_OF(H, T) operator op(T& a, int) {                            \
    T old = a;                                                    \
    return op a, old;                                             \
  }
#define RG_UNARY(H, H2, one, two, result)       \
  RG_FUNCTION H one(H h) {                      \
    float x = h;                                \
    return H(result);                           \
  }                                             \
  RG_FUNCTION H2 two(H2 a) { return {one(a.x), one(a.y)}; }
#define RG_MATH(H, H2, name) RG_UNARY(H, H2, h##name, h2##name, name##f(x))
#define RG_PICK(H, H2, name)                                            \
  RG_FUNCTION H __h##name(H a, H b) { return H(f##name##f(a, b)); }     \
  RG_FUNCTION H2 __h##name##2(H2 a, H2 b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }
#define RG_INTEGER(H, n, I, i)                                                      \
  RG_FUNCTION H __##i##2##n##_rn(I x) { return H(x); }                              \
  RG_FUNCTION I __##n##2##i##_rn(H h) { return __float2##i##_rn(h); }               \
  RG_FUNCTION I __##n##2##i##_rz(H h) { return __float2##i##_rz(h); }               \
  RG_FUNCTION I __##n##2##i##_ru(H h) { return __float2##i##_ru(h); }               \
  RG_FUNCTION I __##n##2##i##_rd(H h) { return __float2##i##_rd(h); }

// `h` is the nearest. One more in its bits is the next away from zero.
#define RG_DIRECTED(H, n, I, i, way, steps)                                          \
  RG_FUNCTION H __##i##2##n##_##way(I x) {                                           \
    const double h = float(H(x)), away = fabs(h) - fabs(double(x));                  \
    return __short_as_##n(__##n##_as_short(H(x)) + (steps));                         \
  }
#define RG_FROM_INTEGER(H, n, I, i)                                                  \
  RG_DIRECTED(H, n, I, i, rz, -(away > 0))                                           \
  RG_DIRECTED(H, n, I, i, ru, h > 0 ? away < 0 : -(away > 0))                        \
  RG_DIRECTED(H, n, I, i, rd, h < 0 ? away < 0 : -(away > 0))

// `H` and `H2` are the types, `S` is the compiler's own, and `n` is how the functions' names spell it.
#define RG_SIXTEEN_BITS(H, H2, S, n)                                                                         \
  struct __align__(2) H##_raw { unsigned short x; };                                                         \
  struct RG_LAYOUT(scalar) H {                                                                               \
    S __x;                                                                                                   \
    H() = default;                                                                                           \
    RG_FUNCTION constexpr H(float x) : __x(S(x)) {}                                                          \
    RG_FUNCTION constexpr H(double x) : __x(S(x)) {}                                                         \
    RG_FUNCTION constexpr H(int x) : __x(S(x)) {}                                                            \
    template <class T, class = __rg_promoted<void, T>> RG_FUNCTION constexpr H(T x) : __x(S(x)) {}           \
    RG_FUNCTION H(H##_raw raw) : __x(__rg_bitcast<S>(raw.x)) {}                                              \
    RG_FUNCTION constexpr operator float() const { return __x; }                                             \
    template <class T, T lowest = __rg_narrow<T>::lowest> RG_FUNCTION operator T() const {                  \
      return __x != __x ? 0 : T(fminf(fmaxf(__x, lowest), __rg_narrow<T>::highest));                        \
    }                                                                                                       \
    RG_FUNCTION operator H##_raw() const { return {__rg_bitcast<unsigned short>(__x)}; }                     \
  };                                                                                                         \
  struct RG_LAYOUT(vector) __align__(4) H2 {                                                                 \
    H x, y;                                                                                                  \
    H2() = default;                                                                                          \
    RG_FUNCTION constexpr H2(H x, H y) : x(x), y(y) {}                                                       \
  };                                                                                                         \
  RG_FUNCTION H __float2##n(float x) { return x; }                                                           \
  RG_FUNCTION H __float2##n##_rn(float x) { return x; }                                                      \
  RG_FUNCTION H __double2##n(double x) { return x; }                                                         \
  RG_FUNCTION float __##n##2float(H h) { return h; }                                                         \
  RG_FUNCTION H2 __float2##n##2_rn(float x) { return {H(x), H(x)}; }                                         \
  RG_FUNCTION H2 __floats2##n##2_rn(float x, float y) { return {H(x), H(y)}; }                               \
  RG_FUNCTION H2 __float22##n##2_rn(float2 v) { return {H(v.x), H(v.y)}; }                                   \
  RG_FUNCTION float2 __##n##22float2(H2 v) { return {float(v.x), float(v.y)}; }                              \
  RG_FUNCTION H2 make_##n##2(H x, H y) { return {x, y}; }                                                    \
  RG_FUNCTION H2 __halves2##n##2(H x, H y) { return {x, y}; }                                                \
  RG_FUNCTION H2 __##n##2##n##2(H x) { return {x, x}; }                                                      \
  RG_FUNCTION H __low2##n(H2 v) { return v.x; }                                                              \
  RG_FUNCTION H __high2##n(H2 v) { return v.y; }                                                             \
  RG_FUNCTION H2 __low2##n##2(H2 v) { return {v.x, v.x}; }                                                   \
  RG_FUNCTION H2 __high2##n##2(H2 v) { return {v.y, v.y}; }                                                  \
  RG_FUNCTION H2 __lows2##n##2(H2 a, H2 b) { return {a.x, b.x}; }                                            \
  RG_FUNCTION H2 __highs2##n##2(H2 a, H2 b) { return {a.y, b.y}; }                                           \
  RG_FUNCTION H2 __lowhigh2highlow(H2 v) { return {v.y, v.x}; }                                              \
  RG_FUNCTION float __low2float(H2 v) { return v.x; }                                                        \
  RG_FUNCTION float __high2float(H2 v) { return v.y; }                                                       \
  RG_FUNCTION short __##n##_as_short(H h) { return __rg_bitcast<short>(h.__x); }                             \
  RG_FUNCTION unsigned short __##n##_as_ushort(H h) { return __rg_bitcast<unsigned short>(h.__x); }          \
  RG_FUNCTION H __short_as_##n(short bits) { return H##_raw{(unsigned short)bits}; }                         \
  RG_FUNCTION H __ushort_as_##n(unsigned short bits) { return H##_raw{bits}; }                               \
  RG_INTEGER(H, n, int, int) RG_INTEGER(H, n, unsigned, uint) RG_INTEGER(H, n, long long, ll)                \
  RG_FROM_INTEGER(H, n, int, int) RG_FROM_INTEGER(H, n, unsigned, uint)                                      \
  RG_ARITHMETIC(H, H2, add, +) RG_ARITHMETIC(H, H2, sub, -) RG_ARITHMETIC(H, H2, mul, *) RG_ARITHMETIC(H, H2, div, /) \
  RG_FUNCTION H2 __h2div(H2 a, H2 b) { return a / b; }                                                       \
  RG_FUNCTION H __hfma(H a, H b, H c) { return fmaf(a, b, c); }                                              \
  RG_FUNCTION H2 __hfma2(H2 a, H2 b, H2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }        \
  RG_COMPARISON(H, H2, eq, ==) RG_COMPARISON(H, H2, lt, <) RG_COMPARISON(H, H2, le, <=)                      \
  RG_COMPARISON(H, H2, gt, >) RG_COMPARISON(H, H2, ge, >=) RG_COMPARISON(H, H2, neu, !=)                     \
  RG_FUNCTION bool __hne(H a, H b) { return __hlt(a, b) || __hgt(a, b); }                                    \
  RG_FUNCTION bool __hisnan(H h) { return isnan(float(h)); }                                                 \
  RG_FUNCTION int __hisinf(H h) { return isinf(float(h)) ? (float(h) < 0 ? -1 : 1) : 0; }                    \
  RG_PICK(H, H2, min) RG_PICK(H, H2, max)                                                                    \
  RG_UNARY(H, H2, __hneg, __hneg2, -x) RG_UNARY(H, H2, __habs, __habs2, fabsf(x)) RG_UNARY(H, H2, hrcp, h2rcp, 1 / x) \
  RG_OF(H, T) operator+(T a) { return a; }                                                                   \
  RG_STEP(H, ++, 1) RG_STEP(H, --, -1)                                                                       \
  RG_OF(H, T) operator-(T a) { return __hneg(a); }                                                           \
  RG_OF(H2, H2) operator-(T a) { return __hneg2(a); }                                                        \
  RG_MATH(H, H2, sqrt) RG_MATH(H, H2, rsqrt) RG_MATH(H, H2, exp) RG_MATH(H, H2, exp2) RG_MATH(H, H2, exp10)  \
  RG_MATH(H, H2, log) RG_MATH(H, H2, log2) RG_MATH(H, H2, log10) RG_MATH(H, H2, sin) RG_MATH(H, H2, cos)     \
  RG_MATH(H, H2, tanh) RG_MATH(H, H2, floor) RG_MATH(H, H2, ceil) RG_MATH(H, H2, trunc) RG_MATH(H, H2, rint) \
  RG_SHUFFLES(H) RG_SHUFFLES(H2)                                                                             \
  namespace __rg_any { RG_INTRINSIC S atomicAdd(S*, S); }                                                    \
  RG_OF(H, T) atomicAdd(T* address, H value) { return __rg_any::atomicAdd(&address->__x, value.__x); }       \
  RG_OF(H2, T) atomicAdd(T* address, H2 v) { return {atomicAdd(&address->x, v.x), atomicAdd(&address->y, v.y)}; }

extern "C++" {
// A conversion to one of these integers saturates, where one from float would wrap.
template <class T, class = void> struct __rg_narrow {};
template <class T> struct __rg_narrow<T, typename __rg_if<__is_integral(T) && sizeof(T) <= 2 && !__is_same(T, bool)>::type> {
  static constexpr int highest = (1 << (8 * sizeof(T) - __is_signed(T))) - 1, lowest = __is_signed(T) ? -highest - 1 : 0;
};

RG_SIXTEEN_BITS(__half, __half2, _Float16, half)
RG_SIXTEEN_BITS(__nv_bfloat16, __nv_bfloat162, __bf16, bfloat16)
typedef __half half, __nv_half, nv_half;
typedef __half2 half2, __nv_half2, nv_half2;
typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;
}

#undef RG_OF
#undef RG_ARITHMETIC
#undef RG_COMPARISON
#undef RG_STEP
#undef RG_UNARY
#undef RG_MATH
#undef RG_PICK
#undef RG_INTEGER
#undef RG_DIRECTED
#undef RG_FROM_INTEGER
#undef RG_SIXTEEN_BITS
