// Each custom derivative is twice the true one, so that a test sees which was used.
__device__ real by_value(real a, real b) { return sin(a) * b; }

__device__ void by_reference(real& a, real b) { a = sin(a) * b; }

__device__ void by_pointer(real* out, const real* in, int n) {
  for (int k = 0; k < n; ++k) out[k] = in[k] * in[k];
}

__device__ real dot(const real* a, const real* b, int n) {
  real sum = 0;
  for (int k = 0; k < n; ++k) sum += a[k] * b[k];
  return sum;
}

namespace clad::custom_derivatives {

__device__ void by_value_pullback(real a, real b, real d_y, real* d_a, real* d_b) {
  *d_a += 2 * cos(a) * b * d_y;
  *d_b += 2 * sin(a) * d_y;
}

__device__ void by_reference_pullback(real& a, real b, real* d_a, real* d_b) {
  *d_b += 2 * sin(a) * *d_a;
  *d_a *= 2 * cos(a) * b;
}

__device__ void by_pointer_pullback(real* out, const real* in, int n, real* d_out, real* d_in, int* d_n) {
  for (int k = 0; k < n; ++k) {
    d_in[k] += 4 * in[k] * d_out[k];
    d_out[k] = 0;
  }
}

__device__ void dot_pullback(const real* a, const real* b, int n, real d_y, real* d_a, real* d_b, int* d_n) {
  for (int k = 0; k < n; ++k) {
    d_a[k] += 2 * b[k] * d_y;
    d_b[k] += 2 * a[k] * d_y;
  }
}

}

namespace retrograde::custom_derivatives {

__device__ void floorf_pullback(float a, float d_y, float* d_a) { *d_a += d_y; }

}

__global__ void values_in_a_loop(real* y, const real* x, const real* w) {
  int i = threadIdx.x;
  real v = x[i];
  for (int k = 0; k < i % 4; ++k) v = by_value(v, w[k]) + by_value(v, v);
  y[i] = v;
}

__global__ void references_in_a_loop(real* y, const real* x, const real* w) {
  int i = threadIdx.x;
  real v = x[i];
  for (int k = 0; k < i % 4; ++k) by_reference(v, w[k]);
  by_reference(y[i], v);
}

__global__ void pointers(real* y, const real* x, const real* w) {
  int i = threadIdx.x;
  real sums[2] = {x[i] + w[0], x[i] * w[1]}, squares[2];
  by_pointer(squares, sums, 2);
  sums[0] = squares[0] + squares[1];
  by_pointer(y + i, sums, 1);
}

__global__ void pointers_that_threads_share(real* y, const real* x, const real* w) {
  __shared__ real staged[40];
  int i = threadIdx.x;
  staged[i] = x[i];
  __syncthreads();
  y[i] = dot(staged + i / 4 * 4, w, 4) + dot(w, w, 3) * x[i];
}

__global__ void built_in(real* y, const real* x, const real* w) { y[threadIdx.x] = floorf(x[threadIdx.x] * w[0]) * w[1]; }
