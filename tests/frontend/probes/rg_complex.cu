#include <c10/util/complex.h>
#include <complex>
#include <cuComplex.h>
#include <cuda/std/complex>
#include <thrust/complex.h>
// Probes
// @in: cuda::std, thrust, c10
// @T: float, double
@in::complex<@T>(f)
@in::complex<@T>()
// @zeroed: cuda::std, c10
{ float sum = 0; for (int n = 0; n < i; ++n) { @zeroed::complex<float> z, all[4]; all[n / 2] += 1, z += 1; sum += z.real() + all[n / 2].real(); } return sum; }
// @op: +, -, *, /
@in::complex<@T>(f, f2) @op @in::complex<@T>(f3, -f)
@in::complex<@T>(f, f2) @op @T(f3)
@T(f3) @op @in::complex<@T>(f, f2)
{ @in::complex<@T> z(1, 2); z @op= @T(2); return z; }
@in::complex<@T>(f, f2) == @in::complex<@T>(f, f2)
@in::complex<@T>(f) != @T(f)
-@in::complex<@T>(f, f2)
@in::complex<double>(@in::complex<float>(f, f2))
@in::polar(@T(f), @T(f2))
type @in::complex<@T>::value_type()
// @library: cuda::std, thrust
// @function: real, imag, conj, abs, arg, norm, exp, log, log10, sqrt, sinh, cosh, tanh, sin, cos, tan
@library::@function(@library::complex<@T>(-f, f3))
std::@function(c10::complex<@T>(-f, f3))
@library::pow(@library::complex<@T>(f, f3), @library::complex<@T>(f3, -f))
@library::pow(@library::complex<@T>(f, f3), @T(f3))
@library::pow(@library::complex<@T>(f, f3), 2)
@library::pow(@T(f3), @library::complex<@T>(f, f3))
thrust::complex<float>(f, f2) @op d
d @op thrust::complex<float>(f, f2)
@in::complex<float>(f, f2) @op i
@library::pow(@library::complex<float>(f, f3), d)
thrust::complex<float>(f, f2) @op thrust::complex<double>(d, d2)
// std::complex is the same type as the others here, so it is aligned to its size, and not as a T.
sizeof(std::complex<@T>)
