#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <ATen/ceil_div.h>
#include <ATen/core/TensorAccessor.h>
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/detail/KernelUtils.h>
#include <c10/cuda/CUDAMathCompat.h>
#include <torch/version.h>
C10_HOST_DEVICE C10_ALWAYS_INLINE void anywhere(float* C10_RESTRICT) {}
C10_DEVICE void on_the_device() {}
C10_LAUNCH_BOUNDS_1(64) __global__ void bounded() {}
C10_LAUNCH_BOUNDS_2(64, 2) __global__ void bounded_twice() {}

// So that the host can run a loop, these hide CUDA's variables.
#define AS_ONE_THREAD const dim3 blockIdx(1), threadIdx(2), blockDim(4), gridDim(3);
// Probes
// @T: at::Half, at::BFloat16, __half, float, double, bool, char, int8_t, uint8_t, int16_t, int, int64_t, c10::complex<float>, c10::complex<double>
// @cuda: true, false
type at::acc_type<@T, @cuda>()
type typename at::AccumulateType<@T, @cuda>::type()
type at::opmath_type<@T>()
type typename at::OpMathType<@T>::type()
type at::opmath_type<__nv_bfloat16>()
// @H: c10::Half, c10::BFloat16
// @fact: is_specialized, is_signed, is_integer, is_exact, has_infinity, has_quiet_NaN, has_signaling_NaN, is_iec559, is_bounded, is_modulo, digits, digits10, max_digits10, radix, min_exponent, min_exponent10, max_exponent, max_exponent10
// @limit: min, max, lowest, epsilon, round_error, infinity, quiet_NaN, denorm_min
{ return std::numeric_limits<@H>::@fact; }
std::numeric_limits<@H>::@limit()
std::numeric_limits<const @H>::max()
// @trait: is_floating_point, is_arithmetic, is_signed, is_trivially_copyable, is_class
std::@trait<@H>::value
// @op: +, -, *, /
// @x: f2, d2, i, l, 2049 * i, short(i), true, c10::Half(f2), c10::BFloat16(f2)
@H(@x)
@H(f) @op @x
@x @op @H(f)
@H(f) < @x
{ @H a = f; a @op= @x; return a; }
{ auto a = @x; a @op= @H(f); return a; }
-@H(f)
+@H(f)
int(@H(f2))
@H(0x3f80, @H::from_bits())
@H(0x3f80, @H::from_bits_t())
c10::Half(__half(f))
__half2float(c10::Half(f))
c10::BFloat16(__nv_bfloat16(f))
// @math: exp, std::exp, sqrt, std::abs, fabs, rsqrt, isnan
type @math(@H(f))
// @binary: pow, std::pow, fmax, max, std::max, atan2
type @binary(@H(f), @x)
std::max(@H(f), @H(f2))
// @y: f, d, c10::Half(f)
// @unary: abs, exp, ceil, floor, log, log1p, sqrt, rsqrt, tan, tanh, normcdf
type c10::cuda::compat::@unary(@y)
// @two: pow, min, max, copysign
type c10::cuda::compat::@two(@y, @x)
c10::cuda::compat::max(NAN, f)
c10::cuda::compat::pow(f, i)
type c10::cuda::compat::sincos(f, &f2, &f3)
at::ceil_div(i, 2)
at::ceil_div(l, 2l)
// @A: at::Half, at::BFloat16, float, double, int
type gpuAtomicAdd((@A*)0, f)
type gpuAtomicAddNoReturn((@A*)0, f)
type atomicAdd((@A*)0, f)
// @Accessor: PackedTensorAccessor32, PackedTensorAccessor64, GenericPackedTensorAccessor
// @Traits: DefaultPtrTraits, RestrictPtrTraits
{ return probe::Type<at::@Accessor<float, 3, at::@Traits>>::value; }
// @use: size(0), stride(1), data()[0], operator[](1)[2], operator[](1).size(0)
type probe::any<at::@Accessor<float, 2>&>().@use
type probe::any<at::TensorAccessor<float, 2>&>().@use
// The stand-in also lets a const accessor write, so only what it reads is compared.
type +probe::any<const at::@Accessor<float, 1>&>()[0]
type +probe::any<const at::@Accessor<float, 2>&>()[0][0]
type probe::any<at::PackedTensorAccessor<float, 1>&>()[0]
type probe::any<at::DefaultPtrTraits<float>::PtrType&>()[0]
{ AS_ONE_THREAD int sum = 0; CUDA_KERNEL_LOOP(index, 20 * i) sum = 3 * sum + index; return sum; }
{ AS_ONE_THREAD int sum = 0; CUDA_KERNEL_LOOP(index, 20 * i) { index += 5; sum = 3 * sum + index; } return sum; }
{ AS_ONE_THREAD int sum = 0; CUDA_KERNEL_LOOP(index, 20 * i) { if (index == 18) continue; if (index > 40) break; sum += index; } return sum; }
{ AS_ONE_THREAD int passes = 0; CUDA_KERNEL_LOOP_TYPE(index, 100 * i, signed char) ++passes; return passes; }
{ AS_ONE_THREAD int size = 0; CUDA_KERNEL_LOOP_TYPE(index, 7, int64_t) size = sizeof index; return size; }
{ int calls = 0; CUDA_KERNEL_ASSERT(++calls) return calls; }
TORCH_VERSION_MAJOR
TORCH_VERSION_MINOR
// PyTorch's asserts on the host, so only its type is probed.
// Not compared: copysign
// The host's side is only named. It is never run.
// Not compared: pytorch_host_code CustomClassHolder Tensor optional ArrayRef TORCH_CHECK PYBIND11_MODULE TORCH_LIBRARY TORCH_LIBRARY_FRAGMENT TORCH_LIBRARY_IMPL
// Not compared: AT_DISPATCH_ALL_TYPES AT_DISPATCH_FLOATING_TYPES AT_DISPATCH_FLOATING_TYPES_AND AT_DISPATCH_FLOATING_TYPES_AND2 AT_DISPATCH_FLOATING_TYPES_AND_HALF
// Other names for ceil_div, in headers that PyTorch has dropped or that need cuBLAS.
// Not compared: THCCeilDiv ATenCeilDiv
// Members that the real classes hide, or hold as bits.
// Not compared: __x data_ sizes_ strides_
// Attributes and pragmas, which have no value.
// Not compared: TORCH_API TORCH_CUDA_CU_API TORCH_CUDA_CPP_API C10_API C10_HOST C10_CLANG_HAS_WARNING
// Not compared: C10_CLANG_DIAGNOSTIC_PUSH C10_CLANG_DIAGNOSTIC_POP C10_DIAGNOSTIC_PUSH_AND_IGNORED_IF_DEFINED C10_DIAGNOSTIC_POP
// Not compared: __ubsan_ignore_undefined__ __ubsan_ignore_float_divide_by_zero__ __ubsan_ignore_signed_int_overflow__
// It is in an anonymous union here, which has no name to probe it by.
// Not compared: x
at::Half(f).x
at::BFloat16(f).x
