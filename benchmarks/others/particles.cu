// Particle to grid: each particle spreads its mass over nine cells with quadratic B-spline weights.

__global__ void particles(float* grid, const float* position, const float* mass, int side, int n) {
  int p = blockIdx.x * blockDim.x + threadIdx.x;
  if (p >= n) return;
  int base[2];
  float weights[2][3];
  for (int axis = 0; axis < 2; ++axis) {
    float x = position[2 * p + axis];
    base[axis] = (int)(x - 0.5f);
    float f = x - base[axis];
    weights[axis][0] = 0.5f * (1.5f - f) * (1.5f - f);
    weights[axis][1] = 0.75f - (f - 1.0f) * (f - 1.0f);
    weights[axis][2] = 0.5f * (f - 0.5f) * (f - 0.5f);
  }
  for (int i = 0; i < 3; ++i)
    for (int j = 0; j < 3; ++j)
      atomicAdd(&grid[(base[0] + i) * side + base[1] + j], mass[p] * weights[0][i] * weights[1][j]);
}
