// What the kernels of a PyTorch extension use, and enough of its host side for clang to find its way through.
#pragma once
#pragma clang system_header
#include "rg_complex.h"
#include "rg_half.h"
#include "rg_host.h"
#include "rg_std.h"

#define C10_HOST_DEVICE __host__ __device__
#define C10_DEVICE __device__
#define C10_ALWAYS_INLINE inline
#define C10_RESTRICT __restrict__
#define C10_WARP_SIZE 32
#define C10_LAUNCH_BOUNDS_1(...)
#define C10_LAUNCH_BOUNDS_2(...)
// PyTorch's own headers use these outside any function, where an unknown name would spoil what follows.
#define TORCH_API
#define TORCH_CUDA_CU_API
#define TORCH_CUDA_CPP_API
#define C10_API
#define C10_HOST __host__
#define C10_CLANG_DIAGNOSTIC_PUSH()
#define C10_CLANG_DIAGNOSTIC_POP()
#define C10_CLANG_HAS_WARNING(flag) 0
#define C10_DIAGNOSTIC_PUSH_AND_IGNORED_IF_DEFINED(flag)
#define C10_DIAGNOSTIC_POP()
#define __ubsan_ignore_undefined__
#define __ubsan_ignore_float_divide_by_zero__
#define __ubsan_ignore_signed_int_overflow__
#define CUDA_KERNEL_ASSERT(condition) \
  if (!(condition)) { ::printf("%s:%d: assertion failed: %s\n", __FILE__, __LINE__, #condition), ::__trap(); }
// The count is hidden, so the body may change `i`.
#define CUDA_KERNEL_LOOP_TYPE(i, n, T) \
  for (int64_t __rg_index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; __rg_index < (n); __rg_index += blockDim.x * gridDim.x) \
    if (T i = __rg_index; false) {} else
#define CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_LOOP_TYPE(i, n, int)

#ifndef RG_EXTENSION  // rg.torch.load runs the host side, and has its own stand-in for it
void pytorch_host_code();
#define TORCH_CHECK(...) pytorch_host_code()
#define AT_DISPATCH_ALL_TYPES(...) pytorch_host_code()
#define AT_DISPATCH_FLOATING_TYPES(...) pytorch_host_code()
#define AT_DISPATCH_FLOATING_TYPES_AND(...) pytorch_host_code()
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) pytorch_host_code()
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) pytorch_host_code()
#define RG_JOINED(a, b) a##b
#define RG_BINDINGS(number, m) template <class Module> void RG_JOINED(__rg_bindings, number)(Module & m)
#define PYBIND11_MODULE(name, m) RG_BINDINGS(__COUNTER__, m)
#define TORCH_LIBRARY(name, m) RG_BINDINGS(__COUNTER__, m)
#define TORCH_LIBRARY_FRAGMENT(name, m) RG_BINDINGS(__COUNTER__, m)
#define TORCH_LIBRARY_IMPL(name, key, m) RG_BINDINGS(__COUNTER__, m)
namespace c10 { template <class T> class optional; template <class T> class ArrayRef; }
namespace at { struct Tensor { virtual ~Tensor(); }; }
#endif

// With its own kind or an integer, the result is rounded to 16 bits. With a float or a double, it is not.
#define RG_MIXED(H, op, T, R)                                   \
  RG_FUNCTION R operator op(H a, T b) { return R(a) op R(b); }  \
  RG_FUNCTION R operator op(T a, H b) { return R(a) op R(b); }
#define RG_OPERATOR(H, op)                                                                                    \
  RG_FUNCTION H operator op(H a, H b) { return float(a) op float(b); }                                        \
  RG_MIXED(H, op, float, float) RG_MIXED(H, op, double, double) RG_MIXED(H, op, int, H) RG_MIXED(H, op, long, H) \
  RG_FUNCTION H& operator op##=(H& a, H b) { return a = a op b; }

#define RG_SIXTEEN_BITS(H, Cuda, S, is_half)                                            \
  namespace c10 {                                                                       \
  struct RG_LAYOUT(scalar) H {                                                          \
    union { S __x; unsigned short x; };                                                 \
    struct from_bits_t {};                                                              \
    static RG_FUNCTION constexpr from_bits_t from_bits() { return {}; }                 \
    H() = default;                                                                      \
    RG_FUNCTION constexpr H(float x) : __x(S(x)) {}                                     \
    RG_FUNCTION H(unsigned short bits, from_bits_t) : __x(__rg_bitcast<S>(bits)) {}     \
    RG_FUNCTION H(const Cuda& h) : __x(h.__x) {}                                        \
    RG_FUNCTION constexpr operator float() const { return __x; }                        \
    RG_FUNCTION operator Cuda() const { return __x; }                                   \
  };                                                                                    \
  RG_OPERATOR(H, +) RG_OPERATOR(H, -) RG_OPERATOR(H, *) RG_OPERATOR(H, /)               \
  RG_FUNCTION H operator-(H a) { return -float(a); }                                    \
  }                                                                                     \
  template <> struct std::numeric_limits<c10::H> : __rg_limits<c10::H, is_half> {       \
    static constexpr bool is_iec559 = is_half;                                          \
  };                                                                                    \
  template <class = void> RG_FUNCTION c10::H atomicAdd(c10::H* address, c10::H value) { \
    return float(__rg_any::atomicAdd(&address->__x, value.__x));                        \
  }

RG_SIXTEEN_BITS(Half, __half, _Float16, true)
RG_SIXTEEN_BITS(BFloat16, __nv_bfloat16, __bf16, false)
#undef RG_MIXED
#undef RG_OPERATOR
#undef RG_SIXTEEN_BITS

namespace c10 {
namespace cuda::compat {
using namespace ::std;
using ::normcdf, ::rsqrt, ::sincos;
// Unlike the C++ library's, these keep a float a float beside an integer.
#define RG_BINARY(name, in_c)                                                                                 \
  RG_FUNCTION float name(float x, float y) { return ::in_c##f(x, y); }                                        \
  RG_FUNCTION double name(double x, double y) { return ::in_c(x, y); }                                        \
  template <class T, class U, class = enable_if_t<is_same_v<T, double> != is_same_v<U, double>>>              \
  RG_FUNCTION double name(T x, U y) { return ::in_c(double(x), double(y)); }
RG_BINARY(pow, pow) RG_BINARY(copysign, copysign) RG_BINARY(min, fmin) RG_BINARY(max, fmax)
#undef RG_BINARY
}
}

namespace at {

using namespace c10;
template <class T> struct OpMathType { using type = T; };
template <> struct OpMathType<Half> { using type = float; };
template <> struct OpMathType<BFloat16> { using type = float; };
template <> struct OpMathType<complex<Half>> { using type = complex<float>; };
template <class T> using opmath_type = typename OpMathType<T>::type;

template <class T, bool on_cuda> struct AccumulateType {
  using type = std::conditional_t<std::is_integral_v<T> && !std::is_same_v<T, bool>, int64_t, opmath_type<T>>;
};
template <> struct AccumulateType<__half, true> { using type = float; };
template <> struct AccumulateType<__nv_bfloat16, true> { using type = float; };  // what a 16-bit array picks for BFloat16
template <> struct AccumulateType<float, false> { using type = double; };
template <> struct AccumulateType<complex<float>, false> { using type = complex<double>; };
template <class T, bool on_cuda> using acc_type = typename AccumulateType<T, on_cuda>::type;

template <class T> struct DefaultPtrTraits { using PtrType = T*; };
template <class T> struct RestrictPtrTraits { using PtrType = T* __restrict__; };

template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
struct RG_LAYOUT(accessor) GenericPackedTensorAccessor {
  typename Traits<T>::PtrType data_;
  Index sizes_[N], strides_[N];

  RG_FUNCTION T* data() const { return data_; }
  RG_FUNCTION Index size(Index axis) const { return sizes_[axis]; }
  RG_FUNCTION Index stride(Index axis) const { return strides_[axis]; }
  RG_FUNCTION decltype(auto) operator[](Index i) const {
    if constexpr (N == 1) {
      return data_[i * strides_[0]];
    } else {
      GenericPackedTensorAccessor<T, N - 1, Traits, Index> row;
      row.data_ = data_ + i * strides_[0];
      memcpy(row.sizes_, sizes_ + 1, sizeof row.sizes_);
      memcpy(row.strides_, strides_ + 1, sizeof row.strides_);
      return row;
    }
  }
};
#define RG_ACCESSOR(name, Default)                                                                      \
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = Default> \
  using name = GenericPackedTensorAccessor<T, N, Traits, Index>;
RG_ACCESSOR(PackedTensorAccessor32, int32_t) RG_ACCESSOR(PackedTensorAccessor64, int64_t)
RG_ACCESSOR(PackedTensorAccessor, int64_t) RG_ACCESSOR(TensorAccessor, int64_t)
#undef RG_ACCESSOR

template <class T> RG_FUNCTION T ceil_div(T a, T b) { return (a + b - 1) / b; }
namespace cuda {
// Two types, so that the real one, or a user's copy of it, is the better overload and no redefinition.
template <class T, class U> RG_FUNCTION T ATenCeilDiv(T a, U b) { return ceil_div<T>(a, b); }
namespace detail {}
}
namespace native {}

}

namespace torch { using namespace at; struct CustomClassHolder { virtual ~CustomClassHolder(); }; }
namespace pybind11 {}
namespace py = pybind11;

template <class T, class U> RG_FUNCTION T THCCeilDiv(T a, U b) { return at::ceil_div<T>(a, b); }
template <class T> RG_FUNCTION T gpuAtomicAdd(T* p, typename __rg_if<true, T>::type value) { return atomicAdd(p, value); }
template <class T> RG_FUNCTION void gpuAtomicAddNoReturn(T* p, typename __rg_if<true, T>::type value) { atomicAdd(p, value); }

#ifdef RG_EXTENSION
#include "extension/tensors.h"
#endif
