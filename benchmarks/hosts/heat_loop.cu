// The heat workload in a time loop with swapped buffers. Its arrays are on the device.
#include <utility>

#include "../workloads/heat.cu"

extern "C" void solve(float* result, const float* start, const float* kappa, float dt, int n, int steps) {
  const size_t bytes = sizeof(float) * n * n;
  float *u, *next;
  cudaMallocAsync(&u, bytes, 0);
  cudaMallocAsync(&next, bytes, 0);
  cudaMemcpy(u, start, bytes, cudaMemcpyDeviceToDevice);
  cudaMemcpy(next, start, bytes, cudaMemcpyDeviceToDevice);
  const dim3 block(32, 8), grid((n + block.x - 1) / block.x, (n + block.y - 1) / block.y);
  for (int step = 0; step < steps; ++step) {
    heat<<<grid, block>>>(next, u, kappa, dt, n, n);
    std::swap(u, next);
  }
  cudaMemcpy(result, u, bytes, cudaMemcpyDeviceToDevice);
  cudaFreeAsync(u, 0);
  cudaFreeAsync(next, 0);
}
