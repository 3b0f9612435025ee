// The scalar functions behind rg.ops. T is float, double, or a cuda::std::complex of either.

#include <cuda/std/complex>

template <class T>
__device__ T conjugate(T x) {
  return x;
}

template <class T>
__device__ cuda::std::complex<T> conjugate(cuda::std::complex<T> z) {
  return {z.real(), -z.imag()};
}

// div_grad is the pullback of this.
template <class T>
__device__ T divide(T a, T b) {
  return a / b;
}

template <class T>
__device__ T sigmoid_backward(T grad_output, T output) {
  return grad_output * conjugate((T(1) - output) * output);
}

template <class T>
__device__ T tanh_backward(T grad_output, T output) {
  return grad_output * conjugate(T(1) - output * output);
}

// A negative eps stands for none. A NaN in x is not outside, and so passes through the division.
template <class T>
__device__ T logit_backward(T grad_output, T x, double eps) {
  const T low = eps < 0 ? T(0) : T(eps), outside = eps < 0 ? T(NAN) : T(0);
  const T inside = grad_output / (x * (T(1) - x));
  return x < low || x > T(1) - low ? outside : inside;
}
