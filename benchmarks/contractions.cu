// Spellings of a linear layer, a convolution and attention, for contractions.py.

__global__ void linear_plain(float* y, const float* x, const float* w, const float* b, int rows, int in, int out) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows || column >= out) return;
  float sum = b[column];
  for (int i = 0; i < in; ++i) sum += x[row * in + i] * w[column * in + i];
  y[row * out + column] = fmaxf(sum, 0.f);
}

// 64 x 64 results to a block of 256 threads. The sizes are multiples of 64.
__global__ void linear_tuned(float* y, const float* x, const float* w, const float* b, int rows, int in, int out) {
  __shared__ float left[16][64 + 4], right[16][64 + 4];
  const int t = threadIdx.x, tx = t & 15, ty = t >> 4, line = t >> 2, part = (t & 3) << 2;
  const float4* from_x = reinterpret_cast<const float4*>(x + (blockIdx.y * 64 + line) * in + part);
  const float4* from_w = reinterpret_cast<const float4*>(w + (blockIdx.x * 64 + line) * in + part);
  float sum[4][4] = {};
  for (int start = 0; start < in; start += 16, from_x += 4, from_w += 4) {
    const float4 p = *from_x, q = *from_w;
    left[part][line] = p.x, left[part + 1][line] = p.y, left[part + 2][line] = p.z, left[part + 3][line] = p.w;
    right[part][line] = q.x, right[part + 1][line] = q.y, right[part + 2][line] = q.z, right[part + 3][line] = q.w;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 16; ++k)
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) sum[i][j] = fmaf(left[k][4 * ty + i], right[k][4 * tx + j], sum[i][j]);
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 4; ++j) {
      const int column = blockIdx.x * 64 + 4 * tx + j;
      y[(blockIdx.y * 64 + 4 * ty + i) * out + column] = fmaxf(sum[i][j] + b[column], 0.f);
    }
}

__global__ void convolution_plain(float* y, const float* x, const float* w, int N, int C, int K, int H, int W) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < N * K * H * W; i += gridDim.x * blockDim.x) {
    int column = i % W, row = i / W % H, k = i / (W * H) % K, n = i / (W * H * K);
    float sum = 0;
    for (int c = 0; c < C; ++c)
      for (int r = -1; r <= 1; ++r)
        for (int s = -1; s <= 1; ++s) {
          if (row + r < 0 || row + r >= H || column + s < 0 || column + s >= W) continue;
          sum += x[((n * C + c) * H + row + r) * W + column + s] * w[(k * C + c) * 9 + (r + 1) * 3 + s + 1];
        }
    y[i] = sum;
  }
}

// A block makes 16 x 16 pixels of 8 filters, from a shared patch with a halo.
__global__ void convolution_tuned(float* y, const float* x, const float* w, int N, int C, int K, int H, int W) {
  __shared__ float patch[18][18], filters[8][9];
  const int t = threadIdx.y * 16 + threadIdx.x, top = blockIdx.y * 16, left = blockIdx.x * 16;
  const int n = blockIdx.z / (K / 8), first = blockIdx.z % (K / 8) * 8;
  float sum[8] = {};
  for (int c = 0; c < C; ++c) {
    for (int i = t; i < 18 * 18; i += 256) {
      const int row = top + i / 18 - 1, column = left + i % 18 - 1;
      const bool inside = row >= 0 && row < H && column >= 0 && column < W;
      patch[i / 18][i % 18] = inside ? x[((n * C + c) * H + row) * W + column] : 0.f;
    }
    if (t < 72) filters[t / 9][t % 9] = w[((first + t / 9) * C + c) * 9 + t % 9];
    __syncthreads();
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
      const float pixel = patch[threadIdx.y + tap / 3][threadIdx.x + tap % 3];
#pragma unroll
      for (int k = 0; k < 8; ++k) sum[k] += pixel * filters[k][tap];
    }
    __syncthreads();
  }
  if (top + threadIdx.y < H && left + threadIdx.x < W)
    for (int k = 0; k < 8; ++k) y[((n * K + first + k) * H + top + threadIdx.y) * W + left + threadIdx.x] = sum[k];
}

// A thread to a query, in two passes.
__global__ void attention_plain(float* y, const float* q, const float* k, const float* v, int T, int D) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, head = blockIdx.y * T * D;
  if (i >= T) return;
  const float scale = rsqrtf(D);
  auto score = [&](int j) {
    float sum = 0;
    for (int d = 0; d < D; ++d) sum += q[head + i * D + d] * k[head + j * D + d];
    return sum * scale;
  };
  float top = -INFINITY, total = 0, sum[128];
  for (int j = 0; j < T; ++j) top = fmaxf(top, score(j));
  for (int d = 0; d < D; ++d) sum[d] = 0;
  for (int j = 0; j < T; ++j) {
    const float weight = expf(score(j) - top);
    total += weight;
    for (int d = 0; d < D; ++d) sum[d] += weight * v[head + j * D + d];
  }
  for (int d = 0; d < D; ++d) y[head + i * D + d] = sum[d] / total;
}

// A warp to a query of 64 numbers, over shared tiles of 32 keys. Each lane scores a key, and sums two columns.
__global__ void attention_tuned(float* y, const float* q, const float* k, const float* v, int T, int D) {
  __shared__ float queries[8][64], keys[32][65], values[32][64];
  const int lane = threadIdx.x, warp = threadIdx.y, i = blockIdx.x * 8 + warp, head = blockIdx.y * T * 64;
  for (int d = lane; d < 64; d += 32) queries[warp][d] = q[head + i * 64 + d] * 0.125f;
  float top = -INFINITY, total = 0, low = 0, high = 0;
  for (int start = 0; start < T; start += 32) {
    __syncthreads();
    for (int at = warp * 32 + lane; at < 32 * 64; at += 256)
      keys[at / 64][at % 64] = k[head + start * 64 + at], values[at / 64][at % 64] = v[head + start * 64 + at];
    __syncthreads();
    float score = 0;
    for (int d = 0; d < 64; ++d) score += queries[warp][d] * keys[lane][d];
    float next = score;
    for (int by = 16; by; by >>= 1) next = fmaxf(next, __shfl_xor_sync(~0u, next, by));
    next = fmaxf(next, top);
    const float weight = __expf(score - next), old = __expf(top - next);
    total = total * old + weight, low *= old, high *= old, top = next;
    for (int j = 0; j < 32; ++j) {
      const float theirs = __shfl_sync(~0u, weight, j);
      low += theirs * values[j][lane], high += theirs * values[j][lane + 32];
    }
  }
  for (int by = 16; by; by >>= 1) total += __shfl_xor_sync(~0u, total, by);
  y[head + i * 64 + lane] = low / total, y[head + i * 64 + lane + 32] = high / total;
}

// A warp to an output.
__global__ void linear_lanes(float* y, const float* x, const float* w, const float* b, int rows, int inputs, int outputs) {
  const int lane = threadIdx.x % 32, column = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, row = blockIdx.y;
  if (column >= outputs) return;
  float sum = 0;
  for (int k = lane; k < inputs; k += 32) sum += x[row * inputs + k] * w[column * inputs + k];
  for (int by = 16; by; by /= 2) sum += __shfl_down_sync(~0u, sum, by);
  if (lane == 0) y[row * outputs + column] = fmaxf(sum + b[column], 0);
}

template <class Join>
__device__ float over_block(float own, float* parts, Join join) {
  parts[threadIdx.x] = own;
  __syncthreads();
  for (int by = blockDim.x / 2; by; by /= 2) {
    if (threadIdx.x < by) parts[threadIdx.x] = join(parts[threadIdx.x], parts[threadIdx.x + by]);
    __syncthreads();
  }
  own = parts[0];
  __syncthreads();
  return own;
}

// A block to a query, with its scores in shared memory.
__global__ void attention_row(float* y, const float* q, const float* k, const float* v, int T, int D) {
  __shared__ float scores[2048], parts[128];
  const int i = blockIdx.x, t = threadIdx.x, head = blockIdx.y * T * D;
  float top = -INFINITY, total = 0;
  for (int j = t; j < T; j += blockDim.x) {
    float sum = 0;
    for (int d = 0; d < D; ++d) sum += q[head + i * D + d] * k[head + j * D + d];
    top = fmaxf(top, scores[j] = sum * rsqrtf(D));
  }
  top = over_block(top, parts, [](float a, float b) { return fmaxf(a, b); });
  for (int j = t; j < T; j += blockDim.x) total += scores[j] = expf(scores[j] - top);
  total = over_block(total, parts, [](float a, float b) { return a + b; });
  for (int d = t; d < D; d += blockDim.x) {
    float sum = 0;
    for (int j = 0; j < T; ++j) sum += scores[j] * v[head + j * D + d];
    y[head + i * D + d] = sum / total;
  }
}
