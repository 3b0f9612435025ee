// Softmax cross-entropy, one warp a row.

__global__ void cross_entropy(float* loss, const float* logits, const int* labels, int rows, int classes) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  const float* scores = logits + (size_t)row * classes;
  float top = -INFINITY;
  for (int c = lane; c < classes; c += 32) top = fmaxf(top, scores[c]);
  for (int offset = 16; offset > 0; offset >>= 1) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, offset));
  float total = 0.0f;
  for (int c = lane; c < classes; c += 32) total += expf(scores[c] - top);
  for (int offset = 16; offset > 0; offset >>= 1) total += __shfl_xor_sync(0xffffffff, total, offset);
  if (lane == 0) loss[row] = logf(total) + top - scores[labels[row]];
}
