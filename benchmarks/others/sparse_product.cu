// A sparse matrix in compressed rows times a vector, one warp a row.

__global__ void sparse_product(float* y, const float* values, const float* x, const int* columns, const int* row_start,
                               int rows) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  float sum = 0.0f;
  for (int k = row_start[row] + lane; k < row_start[row + 1]; k += 32) sum += values[k] * x[columns[k]];
  for (int offset = 16; offset > 0; offset /= 2) sum += __shfl_down_sync(0xffffffff, sum, offset);
  if (lane == 0) y[row] = sum;
}
