// Each atom's Lennard-Jones energy, over its list of neighbours.

__global__ void lennard_jones(float* energy, const float* position, const int* neighbours, float depth, float radius,
                              int count, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float x = position[3 * i], y = position[3 * i + 1], z = position[3 * i + 2], sum = 0.0f;
  for (int k = 0; k < count; ++k) {
    int j = neighbours[k * n + i];
    float dx = position[3 * j] - x, dy = position[3 * j + 1] - y, dz = position[3 * j + 2] - z;
    float near = radius * radius / (dx * dx + dy * dy + dz * dz), sixth = near * near * near;
    sum += 4.0f * depth * (sixth * sixth - sixth);
  }
  energy[i] = 0.5f * sum;
}
