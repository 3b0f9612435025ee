// Ways for the 64 threads of a block, or for each of its warps, to get the largest of their values.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cub/cub.cuh>

namespace cg = cooperative_groups;

#define T threadIdx.x
#define WAY(name) template <class Op> __device__ float name(float v, const float* x, Op op)

struct Select { __device__ float operator()(float a, float b) const { return a < b ? b : a; } };
struct SelectLast { __device__ float operator()(float a, float b) const { return a > b ? a : b; } };
struct Call { __device__ float operator()(float a, float b) const { return fmaxf(a, b); } };
struct Branch {
  __device__ float operator()(float a, float b) const {
    if (b - a >= 0) a = b;
    return a;
  }
};
struct Standard { __device__ float operator()(float a, float b) const { return std::max(a, b); } };
struct KeepsNan { __device__ float operator()(float a, float b) const { return a > b || isnan(a) ? a : b; } };
struct Halves {
  __device__ float operator()(float a, float b) const { return __hgt(__float2half(b), __float2half(a)) ? b : a; }
};
struct NegatedMinimum { __device__ float operator()(float a, float b) const { return -(-b < -a ? -b : -a); } };

WAY(warp_butterfly) {
  for (int by = 16; by; by /= 2) v = op(v, __shfl_xor_sync(~0u, v, by));
  return v;
}

WAY(warp_butterfly_with_an_index) {
  int at = T;
  for (int by = 1; by < 32; by *= 2) {
    float other = __shfl_xor_sync(~0u, v, by);
    int theirs = __shfl_xor_sync(~0u, at, by);
    if (other > v) v = other, at = theirs;
  }
  return at >= 0 ? v : 0;
}

WAY(warp_tree) {
  for (int by = 16; by; by /= 2) v = op(v, __shfl_down_sync(~0u, v, by));
  return __shfl_sync(~0u, v, 0);
}

WAY(warp_rotation) {
  for (int by = 1; by < 32; by *= 2) v = op(v, __shfl_sync(~0u, v, (T + by) % 32));
  return v;
}

WAY(warp_own_first) {
  float top = v;
  for (int lane = 0; lane < 32; ++lane) top = op(top, __shfl_sync(~0u, v, lane));
  return top;
}

WAY(warp_from_both_sides) {
  float left = v, right = v;
  for (int by = 1; by < 32; by *= 2)
    left = op(left, __shfl_up_sync(~0u, left, by)), right = op(right, __shfl_down_sync(~0u, right, by));
  return op(left, right);
}

WAY(warp_group) { return cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), v, op); }

WAY(warp_greater) { return cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), v, cg::greater<float>()); }

WAY(two_butterflies) {
  __shared__ float partial[2];
  v = warp_butterfly(v, x, op);
  if (T % 32 == 0) partial[T / 32] = v;
  __syncthreads();
  return warp_butterfly(T % 32 < 2 ? partial[T % 32] : -INFINITY, x, op);
}

WAY(own_warp_first) {
  extern __shared__ float partial[];
  v = warp_butterfly(v, x, op);
  if (T % 32 == 31) partial[T / 32] = v;
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / 32; ++warp) v = op(v, partial[warp]);
  return v;
}

WAY(the_other_warp) {
  __shared__ float partial[2];
  v = warp_tree(v, x, op);
  partial[T / 32] = v;
  __syncthreads();
  return op(partial[T / 32], partial[1 - T / 32]);
}

WAY(broadcast_then_own_first) {
  __shared__ float partial[2];
  v = warp_tree(v, x, op);
  partial[T / 32] = v;
  __syncthreads();
  for (int warp = 0; warp < 2; ++warp) v = op(v, partial[warp]);
  return v;
}

WAY(partials_then_own_first) {
  __shared__ float partial[2];
  v = warp_tree(v, x, op);
  partial[T / 32] = v;
  __syncthreads();
  return warp_own_first(partial[T % 2], x, op);
}

WAY(guarded_scan) {
  __shared__ float tile[64];
  tile[T] = v;
  __syncthreads();
  for (int j = 0; j < 64; ++j)
    if (j != T && tile[j] > v) v = tile[j];
  return v;
}

WAY(rotated_scan) {
  __shared__ float tile[64];
  tile[T] = v;
  __syncthreads();
  float top = -INFINITY;
  for (int j = 0; j < 64; ++j) top = op(top, tile[(T + j) % 64]);
  return top;
}

WAY(shared_butterfly) {
  __shared__ float tile[64];
  tile[T] = v;
  for (int by = 32; by; by /= 2) {
    __syncthreads();
    float other = tile[T ^ by];
    __syncthreads();
    tile[T] = op(tile[T], other);
  }
  return tile[T];
}

WAY(shared_butterfly_that_stores_only_gains) {
  __shared__ float tile[64];
  tile[T] = v;
  for (int by = 32; by; by /= 2) {
    __syncthreads();
    float other = tile[T ^ by];
    __syncthreads();
    if (other > tile[T]) tile[T] = other;
  }
  return tile[T];
}

WAY(shared_tree) {
  __shared__ float tile[64];
  tile[T] = v;
  for (int by = 32; by; by /= 2) {
    __syncthreads();
    if (T < by) tile[T] = op(tile[T], tile[T + by]);
  }
  __syncthreads();
  return tile[0];
}

WAY(block_reduce) {
  __shared__ typename cub::BlockReduce<float, 64>::TempStorage storage;
  __shared__ float top;
  v = cub::BlockReduce<float, 64>(storage).Reduce(v, op);
  if (T == 0) top = v;
  __syncthreads();
  return top;
}

WAY(each_reads_the_row) {
  for (int j = 0; j < 64; ++j) v = op(v, x[j]);
  __syncthreads();
  return v;
}

#define KERNEL(way) \
  template <class Op> __global__ void by_##way(float* y, const float* x) { y[T] = way(x[T], x, Op()); }
KERNEL(warp_butterfly) KERNEL(warp_butterfly_with_an_index) KERNEL(warp_tree) KERNEL(warp_rotation)
KERNEL(warp_own_first) KERNEL(warp_from_both_sides) KERNEL(warp_group) KERNEL(warp_greater) KERNEL(two_butterflies)
KERNEL(own_warp_first) KERNEL(the_other_warp) KERNEL(guarded_scan) KERNEL(rotated_scan) KERNEL(shared_butterfly)
KERNEL(shared_butterfly_that_stores_only_gains) KERNEL(shared_tree) KERNEL(block_reduce) KERNEL(each_reads_the_row)
KERNEL(broadcast_then_own_first) KERNEL(partials_then_own_first)

// Each lane's sum is relative to its own maximum, so the two must stay together.
__global__ void online_softmax(float* y, const float* x) {
  float top = x[T], total = 1;
  for (int by = 16; by; by /= 2) {
    float other = __shfl_xor_sync(~0u, top, by), theirs = __shfl_xor_sync(~0u, total, by);
    if (other > top) total = total * expf(top - other) + theirs, top = other;
    else total += theirs * expf(other - top);
  }
  y[T] = expf(x[T] - top) / total;
}

__global__ void bitonic_sort(float* y, const float* x) {
  float v = x[T];
  for (int size = 2; size <= 32; size *= 2)
    for (int by = size / 2; by; by /= 2) {
      float other = __shfl_xor_sync(~0u, v, by);
      bool keeps_smaller = !(T & by) == !(T % 32 & size);
      v = keeps_smaller ? (other < v ? other : v) : (other > v ? other : v);
    }
  y[T] = v;
}

__global__ void pool(float* y, const float* x) {
  __shared__ float tile[64];
  tile[T] = x[T];
  __syncthreads();
  float low = INFINITY;
  for (int j = 0; j < 4; ++j)
    if (tile[min(T + j, 63)] < low) low = tile[min(T + j, 63)];
  y[T] = low;
}
