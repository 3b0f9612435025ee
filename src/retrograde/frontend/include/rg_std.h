// The parts of the C++ library that device code uses, also under the names `cuda::std` and `thrust`.
#pragma once
#pragma clang system_header
#include <limits>
#include <type_traits>
#include <__functional/operations.h>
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
namespace std { using namespace ::std; }
}
namespace thrust {
using cuda::maximum, cuda::minimum, std::max, std::min, std::multiplies, std::plus;
template <class T> class device_vector;
template <class T> class host_vector;

// Within a kernel, these run on the calling thread.
struct execution_policy {};
constexpr execution_policy seq, device;
template <class T, class Sum = std::remove_const_t<T>, class Op = plus<Sum>>
RG_FUNCTION Sum reduce(execution_policy, T* first, T* last, Sum sum = Sum(), Op op = Op()) {
  for (ptrdiff_t i = 0; i < last - first; ++i) sum = op(sum, first[i]);
  return sum;
}
template <class T, class Sum, class Op = plus<Sum>>
RG_FUNCTION Sum* inclusive_scan(execution_policy, T* first, T* last, Sum* out, Op op = Op()) {
  Sum sum = Sum();
  for (ptrdiff_t i = 0; i < last - first; ++i) out[i] = sum = i ? op(sum, first[i]) : Sum(first[i]);
  return out + (last - first);
}
template <class T, class Sum, class Op = plus<Sum>>
RG_FUNCTION Sum* exclusive_scan(execution_policy, T* first, T* last, Sum* out, std::remove_cv_t<Sum> sum = Sum(), Op op = Op()) {
  for (ptrdiff_t i = 0; i < last - first; ++i) {
    Sum next = op(sum, first[i]);
    out[i] = sum, sum = next;
  }
  return out + (last - first);
}
}
#undef RG_FUNCTOR
