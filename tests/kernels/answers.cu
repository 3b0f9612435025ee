__global__ void scale(float* y, const float* x, float s) { y[threadIdx.x] = s * x[threadIdx.x]; }

__global__ void neighbours(float* y, const float* x, int n) {
  float sum = 0;
  for (int i = 0; i + 1 < n; ++i) sum += x[i] * x[i + 1];
  *y = sum;
}

__global__ void break_at_once(float* y, float x, int n) {
  float sum = 0;
  for (int i = 2; i < n; ++i) {
    sum += i * x;
    break;
  }
  *y = sum;
}

__global__ void running_maximum(float* y, const float* c, float x, int n) {
  float best = -INFINITY;
  for (int i = 0; i < n; ++i) {
    if (c[i] == 0) continue;
    best = fmaxf(best, c[i] * x);
  }
  *y = best;
}

__global__ void square_of_sum(float* y, const float* x, int n) {
  float sum = 0;
  for (int i = 0; i < n; ++i) sum += x[i];
  *y = sum * sum;
}

__global__ void repeated_product(float* y, float c, int n) {
  float v = 1;
  for (int i = 0; i < n; ++i) v *= c;
  *y = v;
}

__global__ void guarded_inverse(float* y, const float* x) {
  float v = x[threadIdx.x];
  y[threadIdx.x] = v > 0 ? 1 / v : 0;
}

__global__ void inverse_then_guard(float* y, const float* x) {
  float v = x[threadIdx.x], r = 1 / v;
  y[threadIdx.x] = v > 0 ? r : 0;
}

__global__ void times_first(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x] * x[0]; }

__global__ void same_store(float* y, const float* x) { y[0] = 3 * x[0]; }

__global__ void power(float* y, float a, float b) { *y = pow(a, b); }

__global__ void maximum(float* y, float a, float b) { *y = fmaxf(a, b); }

__global__ void dot(float* y, const float* a, const float* b) {
  __shared__ float products[32];
  products[threadIdx.x] = a[threadIdx.x] * b[threadIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) {
    float sum = 0;
    for (int i = 0; i < blockDim.x; ++i) sum += products[i];
    *y = sum;
  }
}

__global__ void broadcast(float* y, const float* x) { y[threadIdx.x] = __shfl_sync(0xffffffff, x[threadIdx.x], 0); }

__global__ void sum_of_squares(float* y, const float* x) { atomicAdd(y, x[threadIdx.x] * x[threadIdx.x]); }
