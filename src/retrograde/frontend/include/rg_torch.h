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
#define CUDA_KERNEL_ASSERT assert
#define CUDA_KERNEL_LOOP_TYPE(i, n, T) for (T i = T(blockIdx.x) * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
#define CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_LOOP_TYPE(i, n, int)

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

// With its own kind or an integer, the result is rounded to 16 bits. With a float or a double, it is not.
#define RG_MIXED(H, op, T, R)                                   \
  RG_FUNCTION R operator op(H a, T b) { return R(a) op R(b); }  \
  RG_FUNCTION R operator op(T a, H b) { return R(a) op R(b); }
#define RG_OPERATOR(H, op)                                                                                    \
  RG_FUNCTION H operator op(H a, H b) { return float(a) op float(b); }                                        \
  RG_MIXED(H, op, float, float) RG_MIXED(H, op, double, double) RG_MIXED(H, op, int, H) RG_MIXED(H, op, long, H) \
  RG_FUNCTION H& operator op##=(H& a, H b) { return a = a op b; }

#define RG_SIXTEEN_BITS(H, Cuda, S, largest, smallest, step)                            \
  namespace c10 {                                                                       \
  struct RG_LAYOUT(scalar) H {                                                          \
    S __x;                                                                              \
    H() = default;                                                                      \
    RG_FUNCTION constexpr H(float x) : __x(S(x)) {}                                     \
    RG_FUNCTION H(const Cuda& h) : __x(h.__x) {}                                        \
    RG_FUNCTION constexpr operator float() const { return __x; }                        \
    RG_FUNCTION operator Cuda() const { return __x; }                                   \
  };                                                                                    \
  RG_OPERATOR(H, +) RG_OPERATOR(H, -) RG_OPERATOR(H, *) RG_OPERATOR(H, /)               \
  RG_FUNCTION H operator-(H a) { return -float(a); }                                    \
  }                                                                                     \
  template <> struct std::numeric_limits<c10::H> {                                      \
    static constexpr bool is_specialized = true, is_integer = false, has_infinity = true; \
    static constexpr c10::H max() { return largest; }                                   \
    static constexpr c10::H lowest() { return -largest; }                               \
    static constexpr c10::H min() { return smallest; }                                  \
    static constexpr c10::H epsilon() { return step; }                                  \
    static constexpr c10::H infinity() { return INFINITY; }                             \
  };                                                                                    \
  template <> struct __rg_wider<c10::H> { using type = float; };                        \
  template <class = void> RG_FUNCTION c10::H atomicAdd(c10::H* address, c10::H value) { \
    return float(__rg_any::atomicAdd(&address->__x, value.__x));                        \
  }

template <class T> struct __rg_wider { using type = T; };
RG_SIXTEEN_BITS(Half, __half, _Float16, 65504.0f, 0x1p-14f, 0x1p-10f)
RG_SIXTEEN_BITS(BFloat16, __nv_bfloat16, __bf16, 0x1.fep127f, 0x1p-126f, 0x1p-7f)
#undef RG_MIXED
#undef RG_OPERATOR
#undef RG_SIXTEEN_BITS

namespace c10 {
template <class T> class optional;
template <class T> class ArrayRef;
namespace cuda::compat { using namespace ::std; using ::max, ::min, ::normcdf, ::rsqrt, ::sincos; }
}

namespace at {

using namespace c10;
struct Tensor { virtual ~Tensor(); };
template <class T> using opmath_type = typename __rg_wider<T>::type;
template <class T, bool on_cuda> using acc_type = std::conditional_t<std::is_integral_v<T>, int64_t, opmath_type<T>>;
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
template <class T> RG_FUNCTION T ATenCeilDiv(T a, T b) { return ceil_div(a, b); }
namespace detail {}
}
namespace native {}

}

namespace torch { using namespace at; }
namespace pybind11 {}
namespace py = pybind11;

template <class T> RG_FUNCTION T THCCeilDiv(T a, T b) { return at::ceil_div(a, b); }
template <class T> RG_FUNCTION T gpuAtomicAdd(T* p, typename __rg_if<true, T>::type value) { return atomicAdd(p, value); }
template <class T> RG_FUNCTION void gpuAtomicAddNoReturn(T* p, typename __rg_if<true, T>::type value) { atomicAdd(p, value); }
