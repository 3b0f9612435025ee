// The parts of the C++ library that device code uses, also under the names `cuda::std` and `thrust`.
#pragma once
#pragma clang system_header
#pragma clang force_cuda_host_device begin
#include <__utility/declval.h>
#pragma clang force_cuda_host_device end
#include <limits>
#include <type_traits>
#include <__functional/operations.h>
#include <__utility/forward.h>
#include <__utility/move.h>

#ifndef CCCL_VERSION
#define CCCL_VERSION 3000001
#endif
#ifndef THRUST_VERSION
#define THRUST_VERSION 300001
#endif

// The limits of a 16-bit float `H`, which has the fraction and the exponent of IEEE 754's half, or of bfloat16.
template <class H, bool is_half> struct __rg_limits : std::numeric_limits<float> {
  static constexpr int digits = is_half ? 11 : 8, digits10 = is_half ? 3 : 2, max_digits10 = is_half ? 5 : 4;
  static constexpr int min_exponent = is_half ? -13 : -125, min_exponent10 = is_half ? -4 : -37;
  static constexpr int max_exponent = is_half ? 16 : 128, max_exponent10 = is_half ? 4 : 38;
  static RG_FUNCTION constexpr H min() { return is_half ? 0x1p-14f : 0x1p-126f; }
  static RG_FUNCTION constexpr H max() { return is_half ? 0x1.ffcp15f : 0x1.fep127f; }
  static RG_FUNCTION constexpr H lowest() { return -float(max()); }
  static RG_FUNCTION constexpr H epsilon() { return is_half ? 0x1p-10f : 0x1p-7f; }
  static RG_FUNCTION constexpr H denorm_min() { return is_half ? 0x1p-24f : 0x1p-133f; }
  static RG_FUNCTION constexpr H round_error() { return 0.5f; }
  static RG_FUNCTION constexpr H infinity() { return INFINITY; }
  static RG_FUNCTION constexpr H quiet_NaN() { return NAN; }
  static RG_FUNCTION constexpr H signaling_NaN() { return NAN; }
};

// libcu++, unlike the C++ library, knows CUDA's 16-bit floats.
struct __half;
struct __nv_bfloat16;
namespace __rg_sixteen_bits {
template <class T> using Only = typename __rg_if<__is_same(T, __half) || __is_same(T, __nv_bfloat16), T>::type;
#define RG_STANDARD_1(name, ...) template <class T> RG_FUNCTION Only<T> name(T x) { return ::name##f(x); }
#define RG_STANDARD_2(name, ...) template <class T> RG_FUNCTION Only<T> name(T x, T y) { return ::name##f(x, y); }
#define RG_POSIX_1(...)
#define RG_CUDA_1(...)
#define RG_CUDA_2(...)
#include "../../csrc/math_table.h"
template <class T> RG_FUNCTION typename __rg_if<__is_integral(T), float>::type copysign(T x, float y) { return ::copysignf(x, y); }
template <class T> RG_FUNCTION Only<T> abs(T x) { return ::fabsf(x); }
template <class T> RG_FUNCTION Only<T> ldexp(T x, int n) { return ::ldexpf(x, n); }
template <class T> RG_FUNCTION Only<T> scalbn(T x, int n) { return ::scalbnf(x, n); }
template <class T> RG_FUNCTION Only<T> frexp(T x, int* exponent) { return ::frexpf(x, exponent); }
}
namespace cuda::std {
using namespace ::std;
using namespace __rg_sixteen_bits;
struct identity { template <class T> RG_FUNCTION constexpr T&& operator()(T&& x) const { return static_cast<T&&>(x); } };
}
#ifdef RG_ONE_NUMERIC_LIMITS  // after `using namespace cuda::std`, a second template of this name would be ambiguous
template <> struct std::numeric_limits<__half> : __rg_limits<__half, true> {};
template <> struct std::numeric_limits<__nv_bfloat16> : __rg_limits<__nv_bfloat16, false> {};
#else
namespace cuda::std {
template <class T> struct numeric_limits : ::std::numeric_limits<T> {};
template <class T> struct numeric_limits<const T> : numeric_limits<T> {};
template <> struct numeric_limits<__half> : __rg_limits<__half, true> {};
template <> struct numeric_limits<__nv_bfloat16> : __rg_limits<__nv_bfloat16, false> {};
}
#endif

#define RG_FUNCTOR(name, result)                                                                   \
  template <class T = void> struct name {                                                          \
    RG_FUNCTION constexpr T operator()(const T& a, const T& b) const { return result; }            \
  };                                                                                               \
  template <> struct name<void> {                                                                  \
    template <class T, class U> RG_FUNCTION constexpr auto operator()(T a, U b) const { return result; } \
  };

namespace cuda { RG_FUNCTOR(maximum, a < b ? b : a) RG_FUNCTOR(minimum, a < b ? a : b) }
namespace thrust { using cuda::maximum, cuda::minimum, std::max, std::min, std::multiplies, std::plus; }
#undef RG_FUNCTOR
