// The parts of the C++ library that device code uses, also under the names `cuda::std` and `thrust`.
#pragma once
#pragma clang system_header
#include <limits>
#include <type_traits>
#include <__utility/declval.h>
#include <__utility/forward.h>
#include <__utility/move.h>

#define RG_FUNCTOR(name, result)                                                                   \
  template <class T = void> struct name {                                                          \
    RG_FUNCTION constexpr T operator()(const T& a, const T& b) const { return result; }            \
  };                                                                                               \
  template <> struct name<void> {                                                                  \
    template <class T, class U> RG_FUNCTION constexpr auto operator()(T a, U b) const { return result; } \
  };

namespace cuda {
RG_FUNCTOR(maximum, a < b ? b : a) RG_FUNCTOR(minimum, b < a ? b : a)
namespace std {
using namespace ::std;
RG_FUNCTOR(plus, a + b) RG_FUNCTOR(multiplies, a * b)
template <class T> RG_FUNCTION void swap(T& a, T& b) {
  T first = a;
  a = b, b = first;
}
}
}
namespace thrust {
using cuda::maximum, cuda::minimum, cuda::std::multiplies, cuda::std::plus, cuda::std::swap, std::max, std::min;
template <class T> class device_vector;
template <class T> class host_vector;
}
#undef RG_FUNCTOR
