// 8-bit floats, as data. Making one is a bit trick, so it is refused where a derivative would have to pass.
#pragma once
#pragma clang system_header
#include "rg_half.h"

#define __CUDA_FP8_TYPES_EXIST__

typedef unsigned char __nv_fp8_storage_t;
typedef unsigned short __nv_fp8x2_storage_t;
typedef unsigned __nv_fp8x4_storage_t;
typedef enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE } __nv_saturation_t;
typedef enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 } __nv_fp8_interpretation_t;

extern "C++" {
RG_FUNCTION float __rg_from_fp8(unsigned byte, __nv_fp8_interpretation_t format) {
  const bool is_wide = format == __NV_E5M2;
  const int places = is_wide ? 2 : 3, code = byte & 0x7f, exponent = code >> places, fraction = code % (1 << places);
  float size = float(exponent ? fraction + (1 << places) : fraction) * float(1u << max(exponent, 1) - 1);
  size *= is_wide ? 0x1p-16f : 0x1p-9f;
  if (code > (is_wide ? 0x7b : 0x7e)) size = code == 0x7c ? INFINITY : NAN;
  return byte & 0x80 ? -size : size;
}
// It rounds to the nearest, and a tie to even.
RG_FUNCTION __nv_fp8_storage_t __nv_cvt_double_to_fp8(double x, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) {
  const bool is_wide = format != __NV_E4M3;
  const long long bits = __double_as_longlong(x), unit = 1ll << 52, digits = bits & unit - 1 | unit;
  const int places = is_wide ? 2 : 3, largest = is_wide ? 0x7b : 0x7e;
  const int exponent = int(bits >> 52 & 0x7ff) - 1023 + (is_wide ? 15 : 7), shift = min(52 - places + max(1 - exponent, 0), 55);
  const int code = int(digits + (1ll << shift - 1) - 1 + (digits >> shift & 1) >> shift) + (max(exponent - 1, 0) << places);
  return x != x ? 0x7f : min(code, saturation == __NV_SATFINITE ? largest : largest + 1) | int(bits >> 56 & 0x80);
}
RG_FUNCTION __nv_fp8_storage_t __nv_cvt_float_to_fp8(float x, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) {
  return __nv_cvt_double_to_fp8(x, saturation, format);
}
RG_FUNCTION __nv_fp8_storage_t __nv_cvt_halfraw_to_fp8(__half_raw x, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) {
  return __nv_cvt_double_to_fp8(float(__half(x)), saturation, format);
}
RG_FUNCTION __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t x, __nv_fp8_interpretation_t format) {
  return __half(__rg_from_fp8(x, format));
}

#define RG_EIGHT_BITS(name, format)                                                                             \
  struct __nv_fp8_##name {                                                                                      \
    __nv_fp8_storage_t __x;                                                                                     \
    __nv_fp8_##name() = default;                                                                                \
    RG_FUNCTION explicit __nv_fp8_##name(double x) : __x(__nv_cvt_double_to_fp8(x, __NV_SATFINITE, format)) {}  \
    RG_FUNCTION explicit __nv_fp8_##name(__half x) : __nv_fp8_##name(float(x)) {}                               \
    RG_FUNCTION explicit __nv_fp8_##name(__nv_bfloat16 x) : __nv_fp8_##name(float(x)) {}                        \
    RG_FUNCTION explicit operator float() const { return __rg_from_fp8(__x, format); }                          \
    RG_FUNCTION explicit operator double() const { return float(*this); }                                       \
    RG_FUNCTION explicit operator __half() const { return float(*this); }                                       \
    RG_FUNCTION explicit operator __nv_bfloat16() const { return float(*this); }                                \
  };                                                                                                            \
  struct __nv_fp8x2_##name {                                                                                    \
    __nv_fp8x2_storage_t __x;                                                                                   \
    __nv_fp8x2_##name() = default;                                                                              \
    RG_FUNCTION explicit __nv_fp8x2_##name(float2 v) : __x(__nv_fp8_##name(v.x).__x | __nv_fp8_##name(v.y).__x << 8) {} \
    RG_FUNCTION explicit operator float2() const { return {__rg_from_fp8(__x, format), __rg_from_fp8(__x >> 8, format)}; } \
  };                                                                                                            \
  struct __nv_fp8x4_##name {                                                                                    \
    __nv_fp8x4_storage_t __x;                                                                                   \
    __nv_fp8x4_##name() = default;                                                                              \
    RG_FUNCTION explicit __nv_fp8x4_##name(float4 v)                                                            \
        : __x(__nv_fp8x2_##name(float2{v.x, v.y}).__x | unsigned(__nv_fp8x2_##name(float2{v.z, v.w}).__x) << 16) {} \
    RG_FUNCTION explicit operator float4() const {                                                              \
      return {__rg_from_fp8(__x, format), __rg_from_fp8(__x >> 8, format), __rg_from_fp8(__x >> 16, format),    \
              __rg_from_fp8(__x >> 24, format)};                                                                \
    }                                                                                                           \
  };
RG_EIGHT_BITS(e4m3, __NV_E4M3)
RG_EIGHT_BITS(e5m2, __NV_E5M2)
#undef RG_EIGHT_BITS
}
