// The heat workload with other names, another order, helpers and a struct.

struct Field {
  const float* cells;
  int pitch;
  __device__ float at(int row, int column) const { return cells[column + pitch * row]; }
};

__device__ bool interior(int index, int extent) { return index > 0 && index + 1 < extent; }

__device__ float curvature(Field f, int row, int column) {
  return f.at(row - 1, column) + f.at(row, column + 1) - 4.0f * f.at(row, column) + f.at(row + 1, column) +
         f.at(row, column - 1);
}

__global__ void heat(float* result, const float* field, const float* conductivity, float step, int columns, int rows) {
  const int row = threadIdx.y + blockDim.y * blockIdx.y, column = threadIdx.x + blockDim.x * blockIdx.x;
  if (interior(row, rows) && interior(column, columns)) {
    Field f{field, columns};
    float change = Field{conductivity, columns}.at(row, column) * curvature(f, row, column);
    result[row * columns + column] = step * change + f.at(row, column);
  }
}
