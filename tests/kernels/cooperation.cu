// `x` and `y` have an element for each thread. `n` is a little less than their length.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cub/cub.cuh>

namespace cg = cooperative_groups;

#define ALL 0xffffffffu
#define KERNEL(name) __global__ void name(real* y, const real* x, int n)
#define INDICES const int t = threadIdx.x, size = blockDim.x, i = blockIdx.x * size + t, lane = t % 32

// Shared memory.

KERNEL(carved) {
  INDICES;
  extern __shared__ real pool[];
  real *first = pool, *second = &first[size];
  int* order = (int*)&second[size];
  first[t] = x[i];
  second[t] = sin(x[i]);
  order[t] = (7 * t + n) % size;
  __syncthreads();
  y[i] = first[order[size - 1 - t]] * second[(t + 1) % size];
}

KERNEL(reused_as_another_type) {
  INDICES;
  extern __shared__ __align__(8) unsigned char bytes[];
  real* values = reinterpret_cast<real*>(bytes);
  int* order = reinterpret_cast<int*>(bytes);
  values[t] = x[i] * x[i];
  __syncthreads();
  real next = values[(t + 1) % size];
  __syncthreads();
  order[t] = (t * t + n) % size;
  __syncthreads();
  int source = order[size - 1 - t];
  __syncthreads();
  values[t] = next * x[i];
  __syncthreads();
  y[i] = values[source] * next;
}

KERNEL(overwritten_in_a_loop) {
  INDICES;
  __shared__ real cells[128];
  cells[t] = x[i];
  for (int step = 0; step < n % 5 + 2; ++step) {
    __syncthreads();
    real next = sin(cells[(t + 1) % size]) * cells[(t + size - 1) % size] + cells[t];
    __syncthreads();
    cells[t] = next;
  }
  y[i] = cells[t];
}

__device__ real block_sum(real v) {
  __shared__ real per_warp[32], total;
  for (int by = 16; by > 0; by /= 2) v += __shfl_down_sync(ALL, v, by);
  if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = v;
  __syncthreads();
  if (threadIdx.x < 32) {
    v = threadIdx.x < blockDim.x / 32 ? per_warp[threadIdx.x] : 0;
    for (int by = 16; by > 0; by /= 2) v += __shfl_down_sync(ALL, v, by);
    if (threadIdx.x == 0) total = v;
  }
  __syncthreads();
  return total;
}

KERNEL(shared_in_a_function) {
  INDICES;
  real centred = x[i] - block_sum(x[i]) / size;
  y[i] = centred * rsqrt(block_sum(centred * centred));
}

KERNEL(all_store_the_same_to_shared) {
  INDICES;
  __shared__ real scale;
  if (t % 3 == 1) scale = x[blockIdx.x] * x[5];
  __syncthreads();
  y[i] = scale * scale * x[i];
}

// `n` is the length of the pool here.
KERNEL(large_pool) {
  INDICES;
  extern __shared__ real pool[];
  int gap = n / size;
  pool[t * gap + gap - 1] = x[i] * x[i];
  __syncthreads();
  y[i] = sin(pool[(t + 3) % size * gap + gap - 1]) * x[i];
}

KERNEL(large_static_array) {
  INDICES;
  __shared__ real pool[40000 / sizeof(real)];
  int gap = 40000 / sizeof(real) / size;
  pool[t * gap] = x[i] * x[i];
  __syncthreads();
  y[i] = sin(pool[(t + 3) % size * gap]) * x[i];
}

// Barriers.

KERNEL(barrier_after_return) {
  INDICES;
  __shared__ real cells[128];
  if (i >= n) return;
  int present = min(size, n - (i - t));
  cells[t] = x[i] * x[i];
  __syncthreads();
  real next = cells[(t + 1) % present];
  if (t % 4 == 3) {
    y[i] = next;
    return;
  }
  __syncthreads();
  cells[t] = next * x[i];
  __syncthreads();
  y[i] = cells[(t + 2) % present] * next;
}

KERNEL(return_from_a_loop_with_barriers) {
  INDICES;
  __shared__ real cells[128];
  real v = x[i];
  for (int step = 0;; ++step) {
    cells[t] = v;
    __syncthreads();
    v = sin(v) + cells[(t + 1) % size] * real(0.5);
    __syncthreads();
    if (step >= (t * 5 + n) % 7) {
      y[i] = v;
      return;
    }
  }
}

KERNEL(barrier_under_uniform_conditions) {
  INDICES;
  __shared__ real cells[128];
  real v = x[i];
  if (blockIdx.x % 2) {
    cells[t] = v * v;
    __syncthreads();
    v *= cells[size - 1 - t];
  } else {
    for (int step = 0; step < n; ++step) {
      if (step % 2) continue;
      cells[t] = v;
      __syncthreads();
      v = sin(cells[(t + step) % size] + v);
      __syncthreads();
      if (step > 4 + (x[0] > 0)) break;
    }
  }
  y[i] = v;
}

KERNEL(voting_barriers) {
  INDICES;
  __shared__ real cells[128];
  real v = x[i];
  cells[t] = v;
  int positive = __syncthreads_count(v > 0);
  v = v * positive / 16 + cells[(t + 1) % size];
  if (__syncthreads_and(v < 100)) v *= x[i];
  if (__syncthreads_and(v < 0)) v = 0;
  while (__syncthreads_or(fabs(v) > 1)) v = v / 2 + v * v / 100;
  y[i] = v;
}

KERNEL(voting_barriers_after_return) {
  INDICES;
  if (t >= 32 && blockIdx.x == 1) return;
  real v = x[i];
  if (__syncthreads_and(t < 32)) v *= v;
  if (__syncthreads_or(t >= 32)) v = sin(v);
  y[i] = v;
}

KERNEL(warp_barriers_and_fences) {
  INDICES;
  __shared__ real cells[128];
  cells[t] = x[i];
  __threadfence_block();
  __syncwarp();
  real v = cells[t ^ 5] * x[i];
  __syncwarp();
  if (lane < 16) {
    cells[t] = v * v;
    __syncwarp(0xffff);
    v += cells[t ^ 15];
  }
  __threadfence();
  y[i] = v;
}

KERNEL(exchange_through_global_memory) {
  INDICES;
  y[i] = x[i] * x[i];
  __syncthreads();
  real next = y[i - t + (t + 1) % size];
  __syncthreads();
  y[i] = sin(next) * y[i];
}

// Warps.

KERNEL(votes) {
  INDICES;
  real v = x[i];
  unsigned positive = __ballot_sync(ALL, v > 0);
  if (__any_sync(ALL, v > 2)) v *= v;
  if (__all_sync(ALL, v > -2)) v = sin(v);
  y[i] = v * __popc(positive & ((1u << lane) - 1)) + __shfl_sync(ALL, v, __ffs(positive) - 1);
}

KERNEL(mask_from_a_ballot) {
  INDICES;
  unsigned mask = __ballot_sync(ALL, x[i] > 0);
  if (x[i] > 0) y[i] = x[i] * __shfl_sync(mask, x[i] * x[i], 31 - __clz(mask));
}

KERNEL(two_masks_at_one_shuffle) {
  INDICES;
  unsigned mask = lane % 2 ? 0xaaaaaaaa : 0x55555555;
  y[i] = x[i] * __shfl_xor_sync(mask, x[i] * x[i], 6) + __shfl_sync(mask, sin(x[i]), lane % 2 + 4);
}

KERNEL(partial_warp) {
  INDICES;
  int present = min(32, size - t / 32 * 32);
  unsigned mask = present == 32 ? ALL : (1u << present) - 1;
  real v = x[i] * x[i];
  for (int by = 16; by > 0; by /= 2) {
    real other = __shfl_down_sync(mask, v, by);
    if (lane + by < present) v += other;
  }
  y[i] = x[i] * __shfl_sync(mask, v, 0) + x[3];
}

KERNEL(shuffle_after_return) {
  INDICES;
  if (lane >= 24) return;
  y[i] = x[i] * __shfl_xor_sync(0x00ffffff, x[i] * x[i], 7) + __shfl_sync(0x00ffffff, x[i], lane / 2);
}

KERNEL(lanes_meet_from_two_branches) {
  INDICES;
  real v = x[i];
  if (lane % 2)
    v *= __shfl_xor_sync(ALL, v * v, 1);
  else
    v += __shfl_xor_sync(ALL, sin(v), 1);
  y[i] = v;
}

KERNEL(warp_barrier_from_two_branches) {
  INDICES;
  __shared__ real cells[128];
  if (lane % 2) {
    cells[t] = x[i] * x[i];
    __syncwarp();
    y[i] = cells[t - 1] * x[i];
  } else {
    cells[t] = sin(x[i]);
    __syncwarp();
    y[i] = cells[t + 1] + x[i];
  }
}

KERNEL(lanes_leave_a_loop_at_different_times) {
  INDICES;
  real v = x[i];
  unsigned mask = ALL;
  for (int step = 0;; ++step) {
    bool stays = step < (lane * 3 + n) % 5;
    mask = __ballot_sync(mask, stays);
    if (!stays) break;
    v = sin(v) + __shfl_sync(mask, v, __ffs(mask) - 1) / 2;
  }
  y[i] = v;
}

KERNEL(warps_loop_for_different_times) {
  INDICES;
  real v = x[i];
  for (int step = 0; step <= i / 32; ++step) v = sin(v) * __shfl_up_sync(ALL, v, step + 1) + x[i];
  y[i] = v;
}

KERNEL(warps_of_a_cube) {
  int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, i = blockIdx.y * 64 + t;
  y[i] = x[i] * __shfl_xor_sync(ALL, x[i] * x[threadIdx.y], 9) + x[threadIdx.z] * x[threadIdx.x];
}

// Atomics.

KERNEL(atomic_sums) {
  INDICES;
  __shared__ real bins[4];
  if (t < 4) bins[t] = x[t];
  __syncthreads();
  atomicAdd(&bins[t % 4], x[i] * x[i] / 8);
  atomicSub(&bins[t % 3], sin(x[i]));
  __syncthreads();
  atomicAdd(&y[t % 7], bins[t % 4] * x[i]);
  atomicSub(&y[i % 11], x[i] * x[0]);
}

KERNEL(store_then_atomic_sums) {
  INDICES;
  if (t == 0) y[blockIdx.x] = x[i] * x[i];
  __syncthreads();
  atomicAdd(&y[blockIdx.x], sin(x[i]));
}

__global__ void atomics_off_the_path(real* y, const real* x, int* counts, real* total) {
  INDICES;
  counts[4 + atomicAdd(&counts[0], 1)] = i;
  atomicMax(&counts[1], i);
  atomicCAS(&counts[2], 0, i);
  atomicOr(&counts[3], __activemask());
  atomicAdd(total, x[i]);
  y[i] = x[i] * x[i];
}

KERNEL(counts_decide_the_weights) {
  INDICES;
  __shared__ int counts[2], last;
  if (t < 2) counts[t] = last = 0;
  __syncthreads();
  atomicAdd(&counts[x[i] > 0], 1);
  if (x[i] > 1) atomicMax(&last, i);
  __syncthreads();
  y[i] = x[i] * x[last] / counts[x[i] > 0];
}

// Libraries.

__device__ real group_sum(cg::thread_group group, real* cells, real v) {
  int rank = group.thread_rank();
  for (int half = group.size() / 2; half > 0; half /= 2) {
    cells[rank] = v;
    group.sync();
    if (rank < half) v += cells[rank + half];
    group.sync();
  }
  return v;
}

KERNEL(block_and_grid_groups) {
  __shared__ real cells[128];
  cg::thread_block block = cg::this_thread_block();
  cg::grid_group grid = cg::this_grid();
  int i = grid.thread_rank();
  real v = group_sum(block, cells, x[i] * x[grid.size() - 1 - i]);
  cg::sync(block);
  y[i] = v * group_sum(cg::tiled_partition(block, 8), cells + block.thread_rank() / 8 * 8, x[i]);
}

KERNEL(tile_shuffles) {
  INDICES;
  auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  real v = x[i];
  if (tile.meta_group_rank() % 3) v = tile.shfl(v, 3) * tile.shfl_up(v, 1) + tile.shfl_down(v, 2) * tile.shfl_xor(v, 5);
  tile.sync();
  y[i] = v * tile.thread_rank();
}

KERNEL(tile_reductions_and_scans) {
  INDICES;
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  auto tile = cg::tiled_partition<4>(warp);
  real v = x[i];
  y[i] = cg::reduce(warp, v, cg::plus<real>()) * cg::reduce(tile, v, cg::greater<real>()) +
         cg::inclusive_scan(warp, v * v) * cg::exclusive_scan(tile, v);
}

KERNEL(cub_reductions) {
  INDICES;
  using Block = cub::BlockReduce<real, 64>;
  using Warp = cub::WarpReduce<real>;
  __shared__ typename Block::TempStorage block_storage;
  __shared__ typename Warp::TempStorage warp_storage[2];
  __shared__ real top;
  real highest = Block(block_storage).Reduce(x[i], cub::Max());
  if (t == 0) top = highest;
  __syncthreads();
  real sum = Block(block_storage).Sum(exp(x[i] - top), 50), warp_sum = Warp(warp_storage[t / 32]).Sum(x[i] * x[i]);
  if (t == 0) y[i + 1] = log(sum) + top;
  if (lane == 0) y[i] = sqrt(warp_sum);
}

KERNEL(cached_loads_and_stores) {
  INDICES;
  real v = __ldg(&x[i]) * __ldca(&x[(i + 1) % n]) + __ldcg(x + i) * __ldcs(x + i / 2) + __ldlu(x + i) * __ldcv(x);
  if (t % 4 == 0) __stcs(y + i, v);
  if (t % 4 == 1) __stcg(y + i, v);
  if (t % 4 == 2) __stwb(y + i, v);
  if (t % 4 == 3) __stwt(y + i, v);
}
