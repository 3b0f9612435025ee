#include <cooperative_groups.h>
#include <cuda/barrier>
#include <cuda/pipeline>
#pragma nv_diag_suppress static_var_with_dynamic_init
__device__ const float table[4] = {1, 2, 3, 4};
__device__ float by_thread() {
  __shared__ __align__(16) float cells[64][2];
  auto pipe = cuda::make_pipeline();
  pipe.producer_acquire();
  cuda::memcpy_async(cells[threadIdx.x], table + 2, cuda::aligned_size_t<4>(8), pipe);
  pipe.producer_commit();
  cuda::pipeline_consumer_wait_prior<0>(pipe);
  return cells[threadIdx.x][1];
}
__device__ float by_block() {
  __shared__ float cells[4];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 1> state;
  const auto block = cooperative_groups::this_thread_block();
  cuda::pipeline<cuda::thread_scope_block> pipe = cuda::make_pipeline(block, &state);
  pipe.producer_acquire();
  cuda::memcpy_async(block, cells, table, sizeof table, pipe);
  pipe.producer_commit(), pipe.consumer_wait();
  const float found = cells[3 - threadIdx.x % 4];
  pipe.consumer_release();
  return found;
}
__device__ float by_barrier() {
  __shared__ float cells[4];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  const auto block = cooperative_groups::this_thread_block();
  if (!threadIdx.x) init(&barrier, block.size());
  block.sync();
  cuda::memcpy_async(block, cells, table, sizeof table, barrier);
  barrier.arrive_and_wait();
  return cells[3 - threadIdx.x % 4];
}
// Probes
by_thread()
by_block()
by_barrier()
size_t(cuda::aligned_size_t<4>(8)) + cuda::aligned_size_t<4>(8).value
sizeof(cuda::barrier<cuda::thread_scope_block>)
// `init` is a friend in the real header. The rest are refused, or only name what is.
// Not compared: init arrival_token arrive wait arrive_and_drop quit pipeline_role producer consumer
