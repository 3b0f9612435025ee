// Each stores x[i] * x[i ^ 1] in y[i], by a way on which a derivative is easily lost.
#include <cstring>

#define KERNEL(name) __global__ void name(float* y, const float* x, void* scratch)
#define I threadIdx.x

KERNEL(untyped_scratch) {
  float* staged = (float*)((char*)scratch + 16);
  staged[I] = x[I];
  __syncthreads();
  y[I] = staged[I] * staged[I ^ 1];
}

__device__ float global_staging[32];

KERNEL(device_variable) {
  global_staging[I] = x[I];
  __syncthreads();
  y[I] = global_staging[I] * global_staging[I ^ 1];
}

KERNEL(two_names_for_extern_shared) {
  extern __shared__ float written[];
  extern __shared__ float2 read[];
  written[I] = x[I];
  __syncthreads();
  y[I] = read[I / 2].x * read[I / 2].y;
}

KERNEL(copied_as_int4) {
  __shared__ __align__(16) float staged[32];
  if (I < 8) reinterpret_cast<int4*>(staged)[I] = reinterpret_cast<const int4*>(x)[I];
  __syncthreads();
  y[I] = staged[I] * staged[I ^ 1];
}

KERNEL(stored_as_int4) {
  __shared__ __align__(16) float staged[32];
  staged[I] = x[I] * x[I ^ 1];
  __syncthreads();
  if (I < 8) reinterpret_cast<int4*>(y)[I] = reinterpret_cast<int4*>(staged)[I];
}

KERNEL(copied_as_bytes) {
  float other;
  for (int k = 0; k < 4; ++k) ((char*)&other)[k] = ((const char*)&x[I ^ 1])[k];
  y[I] = x[I] * other;
}

KERNEL(copied_by_memcpy) {
  float pair[2];
  memcpy(pair, x + I / 2 * 2, sizeof pair);
  y[I] = pair[0] * pair[1];
}

KERNEL(moved_as_a_double) {
  double both = reinterpret_cast<const double*>(x)[I / 2];
  float2 pair = *reinterpret_cast<float2*>(&both);
  y[I] = pair.x * pair.y;
}

KERNEL(shuffled_as_an_integer) { y[I] = x[I] * __int_as_float(__shfl_xor_sync(~0u, __float_as_int(x[I]), 1)); }

KERNEL(kept_in_an_integer_array) {
  __shared__ int staged[32];
  staged[I] = __float_as_int(x[I]);
  __syncthreads();
  y[I] = x[I] * __int_as_float(staged[I ^ 1]);
}

KERNEL(through_a_union) {
  union {
    float value;
    unsigned bits;
  } a, b;
  a.value = -x[I ^ 1];
  b.bits = a.bits ^ 0x80000000u;
  y[I] = x[I] * b.value;
}

KERNEL(address_as_an_integer) { y[I] = x[I] * *(const float*)((size_t)x + 4 * (I ^ 1)); }

KERNEL(address_in_shared_memory) {
  __shared__ const float* addresses[32];
  addresses[I] = x + I;
  __syncthreads();
  y[I] = x[I] * *addresses[I ^ 1];
}

KERNEL(address_in_scratch) {
  const float** addresses = (const float**)scratch;
  addresses[I] = x + I;
  __syncthreads();
  y[I] = x[I] * *addresses[I ^ 1];
}

KERNEL(output_s_address_in_scratch) {
  float** addresses = (float**)scratch;
  addresses[I ^ 1] = y + (I ^ 1);
  y[I] = 0;
  __syncthreads();
  *addresses[I] = x[I] * x[I ^ 1];
}

KERNEL(address_in_a_local_array) {
  const float* sources[3] = {x, y, x};
  y[I] = x[I] * sources[I % 2 * 2][I ^ 1];
}

KERNEL(address_shuffled) { y[I] = x[I] * *(const float*)__shfl_xor_sync(~0u, (unsigned long long)(x + I), 1); }

KERNEL(loaded_by_ptx) {
  float other;
  asm("ld.global.f32 %0, [%1];" : "=f"(other) : "l"(x + (I ^ 1)));
  y[I] = x[I] * other;
}

__device__ float product(const float* x, int count) { return count ? *x * product(x + 1, count - 1) : 1; }

KERNEL(recursion) { y[I] = product(x + I / 2 * 2, 2); }

__device__ float times(float a, float b) { return a * b; }
__device__ float swapped(float a, float b) { return b * a; }

KERNEL(function_pointer) { y[I] = (I % 2 ? times : swapped)(x[I], x[I ^ 1]); }

KERNEL(both_store_then_read_back) {
  float* pairs = (float*)scratch;
  pairs[I / 2] = x[I] * x[I ^ 1];
  __syncwarp();
  y[I] = pairs[I / 2];
}

KERNEL(summed_in_scratch) {
  float* sums = (float*)scratch;
  sums[I] = 0;
  __syncthreads();
  atomicAdd(&sums[I / 2], x[I] * x[I ^ 1] / 2);
  __syncthreads();
  y[I] = sums[I / 2];
}

KERNEL(input_changed_and_put_back) {
  float* own = const_cast<float*>(x) + I;
  *own *= 2;
  __syncthreads();
  y[I] = *own * x[I ^ 1] / 4;
  __syncthreads();
  *own /= 2;
}
