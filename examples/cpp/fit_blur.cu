// Recovers a blur's strength by gradient descent, with the header that `retrograde emit` writes.
// CMakeLists.txt builds it.
#include <cmath>
#include <cstdio>

#include "blur.cuh"
#include "blur_grad.cuh"

int main() {
  const int n = 4096, block = 256, grid = n / block;
  float *in, *out, *target, *d_out, *d_in, *d_strength;
  for (float** array : {&in, &out, &target, &d_out, &d_in}) {
    cudaMallocManaged(array, n * sizeof(float));
    cudaMemset(*array, 0, n * sizeof(float));
  }
  cudaMallocManaged(&d_strength, sizeof(float));
  cudaDeviceSynchronize();
  for (int i = 0; i < n; ++i) in[i] = std::sin(1.3f * i);
  blur<<<grid, block>>>(target, in, 0.25f, n);

  float strength = 0;
  for (int step = 0; step < 40; ++step) {
    blur<<<grid, block>>>(out, in, strength, n);
    cudaDeviceSynchronize();
    for (int i = 0; i < n; ++i) d_out[i] = 2 * (out[i] - target[i]) / n;  // of the mean squared error
    *d_strength = 0;
    blur_grad::execute_kernel(grid, block, out, in, strength, n, d_out, d_in, d_strength);
    cudaDeviceSynchronize();
    strength -= 0.5f * *d_strength;
  }
  printf("strength = %.4f, and should be 0.2500\n", strength);
  for (float* array : {in, out, target, d_out, d_in, d_strength}) cudaFree(array);
}
