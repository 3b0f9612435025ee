// The bilinear workload with other names, another order, helpers and pointers to the corners.

__device__ float blend(float from, float to, float share) { return share * to + (1.0f - share) * from; }

__device__ int cell(float coordinate, int extent, float& share) {
  const int index = max(0, min(extent - 2, (int)floorf(coordinate)));
  share = coordinate - index;
  return index;
}

__global__ void bilinear(float* samples, const float* texture, const float* where, int rows, int columns, int depth,
                         int count) {
  const int point = threadIdx.x + blockDim.x * blockIdx.x;
  if (point < count) {
    float down, across;
    const int row = cell(where[point * 2 + 1], rows, down), column = cell(where[point * 2], columns, across);
    const float *north = texture + depth * (column + columns * row), *south = north + depth * columns;
    float* sample = samples + depth * point;
    for (int k = 0; k < depth; k++)
      sample[k] = blend(blend(north[k], north[depth + k], across), blend(south[k], south[depth + k], across), down);
  }
}
