#include <cuda_fp16.h>

#define THREAD                                         \
  const int i = blockIdx.x * blockDim.x + threadIdx.x; \
  if (i >= n) return

__global__ void product(double* y, const double* a, const double* b, double s, int n) {
  THREAD;
  y[i] = s * a[i] * b[i];
}

// With a stride of 0 the threads share one element, and with less than the width their rows overlap.
__global__ void rows(double* y, const double* x, int stride, int width, int n) {
  THREAD;
  double sum = 0;
  for (int j = 0; j < width; ++j) sum += x[i * stride + j] * x[i * stride + j];
  y[i] = sum;
}

__global__ void look_up(double* y, const double* x, const int* table, int n) {
  THREAD;
  y[i] = x[table[i]] * x[table[i]];
}

__global__ void optional(double* y, const double* x, const double* bias, int n) {
  THREAD;
  y[i] = bias ? x[i] * bias[0] : x[i];
}

// Which elements of y it reaches depends on what it has written to `scratch`.
__global__ void through_scratch(double* y, double* scratch, const double* x, int shift, int n) {
  THREAD;
  scratch[i + shift] = x[i] * x[i];
  __syncthreads();
  if (scratch[(i ^ 1) + shift] > 1) y[i] = scratch[(i ^ 1) + shift] * x[i];
}

__global__ void halves(__half* y, const __half* x, const int* table, int n) {
  THREAD;
  y[i] = x[table[i]];
}

__global__ void iterate(double* y, const double* x, int steps, int n) {
  THREAD;
  double v = x[i];
  for (int step = 0; step < steps; ++step) v *= 1 + 0.001 * v;
  y[i] = v;
}

__global__ void last_reads_all(double* y, double* partial, const double* x) {
  partial[blockIdx.x] = x[blockIdx.x] * x[blockIdx.x];
  __threadfence();
  y[0] = partial[0];
}

// x has a ghost cell at each end.
__global__ void stencil(double* y, const double* x, int n) {
  THREAD;
  y[i] = x[i - 1] * x[i + 1];
}

__global__ void pairs(double* y, const double* x, int n) {
  THREAD;
  y[i] = x[2 * i] * x[2 * i + 1];
}

template <class Real>
__global__ void within(Real* y, const Real* x, int from, int n) {
  THREAD;
  y[i] = x[from + i / 2];
}
