#include <cuda/functional>
#include <cuda/std/cmath>
#include <cuda/std/limits>
#include <cuda/std/type_traits>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <functional>
#include <thrust/execution_policy.h>
#include <thrust/extrema.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/version.h>
// Probes
cuda::std::identity()(f)
// @T: __half, __nv_bfloat16, float, double, int, unsigned char, const __half
// @fact: is_specialized, is_signed, is_integer, is_exact, has_infinity, has_quiet_NaN, has_signaling_NaN, is_iec559, is_bounded, digits, digits10, max_digits10, radix, min_exponent, min_exponent10, max_exponent, max_exponent10
// @limit: min, max, lowest, epsilon, round_error, infinity, quiet_NaN, signaling_NaN, denorm_min
{ return cuda::std::numeric_limits<@T>::@fact; }
cuda::std::numeric_limits<@T>::@limit()
// @S: float, double, char, long
{ return std::numeric_limits<@S>::@fact; }
std::numeric_limits<@S>::@limit()
// @trait: is_floating_point, is_arithmetic, is_integral, is_signed, is_scalar
cuda::std::@trait<@T>::value
// @H: __half, __nv_bfloat16, float, int
// @unary: abs, fabs, sqrt, cbrt, exp, exp2, expm1, log, log2, log10, log1p, logb, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh, lgamma, tgamma, floor, ceil, trunc, rint, nearbyint, round, isnan, isinf, isfinite, signbit, ilogb
type cuda::std::@unary(@H(f))
// @binary: fmin, fmax, copysign, pow, atan2, hypot
type cuda::std::@binary(@H(f), @H(f2))
type cuda::std::@binary(@H(f), f2)
cuda::std::sqrt(@H(f2))
cuda::std::fmax(@H(f2), @H(f))
cuda::std::ldexp(@H(f2), i)
cuda::std::pow(f, i)
// @functor: cuda::maximum, cuda::minimum, thrust::maximum, thrust::minimum, thrust::plus, thrust::multiplies, cuda::std::plus, std::minus, std::less
@functor<float>()(f, f2)
@functor<float>()(NAN, f2)
signbit(@functor<float>()(0.0f, -0.0f))
@functor<int>()(f, f2)
@functor<>()(i, f2)
@functor<>()(__half(f), __half(f2))
// @pick: thrust::min, thrust::max, cuda::std::min, cuda::std::max
@pick(f, f2)
@pick(NAN, f2)
signbit(@pick(0.0f, -0.0f))
type std::declval<float&>() + 0
// @policy: thrust::seq, thrust::device
// @start: 0, 0.25f, 0.25
type thrust::reduce(@policy, &f, &f + 1, @start)
{ float x[] = {f, f2, f3}; return thrust::reduce(thrust::seq, x, x + 3); }
{ float x[] = {f, f2, f3}; return thrust::reduce(thrust::seq, x, x + 3, @start); }
{ float x[] = {f, f2, f3}; return thrust::reduce(thrust::seq, x, x + 3, @start, thrust::multiplies<float>()); }
// @Out: int, float, double
{ float x[] = {f, f2, f3}; @Out y[3]; thrust::inclusive_scan(thrust::seq, x, x + 3, y); return make_double3(y[0], y[1], y[2]); }
{ float x[] = {f, f2, f3}; @Out y[3]; thrust::exclusive_scan(thrust::seq, x, x + 3, y); return make_double3(y[0], y[1], y[2]); }
{ float x[] = {f, f2, f3}; @Out y[3]; thrust::exclusive_scan(thrust::seq, x, x + 3, y, @start); return make_double3(y[0], y[1], y[2]); }
{ float x[] = {f, f2, f3}; thrust::inclusive_scan(thrust::seq, x, x + 3, x, thrust::maximum<float>()); return x[2]; }
{ float x[] = {f, f2, f3}; return thrust::exclusive_scan(thrust::seq, x, x + 3, x, 1.0f, thrust::multiplies<float>())[-1]; }
// These are only named, for host code that is never run.
// Not compared: device_vector host_vector execution_policy
