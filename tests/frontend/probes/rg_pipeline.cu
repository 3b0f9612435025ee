#include <cuda_pipeline.h>
__device__ float2 copied(const void* from, int zeros) {
  __shared__ float2 cells[64];
  __pipeline_memcpy_async(cells + threadIdx.x, from, 8, zeros);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  return cells[threadIdx.x];
}
__device__ const float2 pair = {1, 2};
// Probes
copied(&pair, 0)
copied(&pair, 4)
