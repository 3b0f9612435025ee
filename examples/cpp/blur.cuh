#pragma once

// Mixes each sample with its neighbours, and bends the result.
__global__ void blur(float* out, const float* in, float strength, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < 1 || i >= n - 1) return;
  out[i] = tanhf(in[i] + strength * (in[i - 1] - 2 * in[i] + in[i + 1]));
}
