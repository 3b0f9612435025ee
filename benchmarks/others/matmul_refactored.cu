// The matmul workload with other names, another order, helpers and flat tiles.

constexpr int SIDE = 16;

__device__ float entry(const float* matrix, int row, int column, int rows, int columns) {
  if (row >= rows || column >= columns) return 0.0f;
  return matrix[column + columns * row];
}

__device__ float dot(const float* across, const float* down, float total) {
  for (int i = 0; i != SIDE; i++) total += down[SIDE * i] * across[i];
  return total;
}

__global__ void matmul(float* product, const float* left, const float* right, int height, int width, int depth) {
  __shared__ float rights[SIDE * SIDE], lefts[SIDE * SIDE];
  const int j = threadIdx.x + SIDE * blockIdx.x, i = threadIdx.y + SIDE * blockIdx.y;
  const int own = threadIdx.x + SIDE * threadIdx.y;
  float total = 0.0f;
  for (int tile = 0; tile < (depth + SIDE - 1) / SIDE; ++tile) {
    rights[own] = entry(right, SIDE * tile + threadIdx.y, j, depth, width);
    lefts[own] = entry(left, i, SIDE * tile + threadIdx.x, height, depth);
    __syncthreads();
    total = dot(lefts + SIDE * threadIdx.y, rights + threadIdx.x, total);
    __syncthreads();
  }
  if (j < width && i < height) product[j + width * i] = total;
}
