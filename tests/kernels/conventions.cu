#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define THREAD                                         \
  const int i = blockIdx.x * blockDim.x + threadIdx.x; \
  if (i >= n) return

__global__ void product(float* y, const float* a, const float* b, float s, int n) {
  THREAD;
  y[i] = s * a[i] * b[i];
}

__global__ void in_place(float* y, const float* x, int n) {
  THREAD;
  y[i] = y[i] * y[i] + x[i];
}

__global__ void fill_some(float* y, const float* x, int n) {
  THREAD;
  if (i % 3 == 0) y[i] = 7;
  if (i % 3 == 1) y[i] = x[i];
}

__global__ void through_scratch(float* y, float* scratch, const float* x, int n) {
  THREAD;
  float before = scratch[i];
  scratch[i] = sinf(x[i]) * before;
  __syncthreads();
  y[i] = scratch[i ^ 1] * scratch[i];
}

__global__ void two_outputs(float* y, float* z, const float* x, int n) {
  THREAD;
  y[i] = x[i] * x[i];
  z[i] = y[i] * x[i];
}

__global__ void clamped_store(float* y, const float* x, int n) {
  int i = min(int(blockIdx.x * blockDim.x + threadIdx.x), n - 1);
  y[i] = x[i] * x[i];
}

__global__ void store_by_table(float* y, const float* x, const int* table, int n) {
  THREAD;
  y[table[i]] = x[table[i]] * x[0];
}

__global__ void every_lane_stores_the_sum(float* y, const float* x) {
  float v = x[blockIdx.x * 32 + threadIdx.x];
  for (int by = 16; by > 0; by /= 2) v += __shfl_xor_sync(~0u, v, by);
  y[blockIdx.x] = v * v;
}

__global__ void optional(float* y, float* extra, const float* x, const float* bias, int n) {
  THREAD;
  float v = bias ? x[i] * bias[i] : x[i];
  if (extra != nullptr) extra[i] = v * v;
  y[i] = 2 * v;
}

template <class T> __global__ void narrow(T* y, const T* x, const T* w, const int* table, T s, int n) {
  THREAD;
  y[i] = T(float(x[i]) * float(w[table[i]]) * float(s));
}

template <class T> __global__ void look_up(T* y, const T* x, const int* table) { y[threadIdx.x] = x[table[threadIdx.x]]; }

struct Spring {
  float stiffness;
  int power;
  float2 anchor;
};

struct Particle {
  float position;
  int kind;
  double mass;
};

struct Span {
  float* data;
  int length;
};

__global__ void springs(float* y, const float2* points, Spring spring, float3 weights, int n) {
  THREAD;
  float dx = points[i].x - spring.anchor.x, dy = points[i].y - spring.anchor.y;
  y[i] = spring.stiffness * spring.power * (weights.x * dx * dx + weights.y * dy * dy + weights.z);
}

__global__ void particles(double* y, const Particle* all, int n) {
  THREAD;
  y[i] = all[i].position * all[i].mass * all[i].kind;
}

__global__ void spans(Span y, Span x) {
  if (threadIdx.x < y.length) y.data[threadIdx.x] = x.data[threadIdx.x] * x.data[x.length - 1];
}

__device__ float length(const float* x, int n, float scale) {
  float sum = 0;
  for (int i = 0; i < n; ++i) sum += x[i] * x[i];
  return scale * sqrtf(sum);
}

__device__ float square_in_place(float* x) {
  float before = x[0];
  x[0] = before * x[1];
  return before * before;
}

double on_the_host(double a, double b) { return a * a * b; }

__global__ void long_loop(float* y, const float* x, int steps, int n) {
  THREAD;
  float v = x[i];
  for (int step = 0; step < steps; ++step) v += 0.002f * sinf(v);
  y[i] = v;
}
