// A long loop that carries one float.

__global__ void long_loop(float* y, const float* x, int steps, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float v = x[i];
  for (int t = 0; t < steps; ++t) v -= 1e-6f * v * v;
  y[i] = v;
}
