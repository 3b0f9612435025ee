// One leapfrog step of the 3-D wave equation, fourth order in space.

__global__ void wave(float* next, const float* now, const float* before, const float* speed, float dt, int n) {
  int x = blockIdx.x * blockDim.x + threadIdx.x;
  int y = blockIdx.y * blockDim.y + threadIdx.y;
  int z = blockIdx.z * blockDim.z + threadIdx.z;
  if (x < 2 || y < 2 || z < 2 || x >= n - 2 || y >= n - 2 || z >= n - 2) return;
  const float weights[3] = {-7.5f, 4.0f / 3.0f, -1.0f / 12.0f};
  int at = (z * n + y) * n + x;
  float laplacian = weights[0] * now[at];
  for (int r = 1; r <= 2; ++r)
    laplacian += weights[r] * (now[at + r] + now[at - r] + now[at + r * n] + now[at - r * n] + now[at + r * n * n] +
                               now[at - r * n * n]);
  float courant = speed[at] * dt;
  next[at] = 2.0f * now[at] - before[at] + courant * courant * laplacian;
}
