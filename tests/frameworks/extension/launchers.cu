// Launchers with no PyTorch in sight, which bindings.cpp calls.
#include <cuda_runtime.h>

template <class T, bool negated> __global__ void cube_kernel(T* y, const T* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = (negated ? -x[i] : x[i]) * x[i] * x[i];
}

template <class T, bool negated> void launch_cube(T* y, const T* x, int n, cudaStream_t stream) {
  auto kernel = &cube_kernel<T, negated>;
  kernel<<<(n + 31) / 32, 32, 0, stream>>>(y, x, n);
}
template void launch_cube<double, true>(double*, const double*, int, cudaStream_t);

void launch_plain_cube(double* y, const double* x, int n) { launch_cube<double, false>(y, x, n, 0); }
