// Cooperative kernels, written in the usual ways.
#define FULL_MASK 0xffffffffu

__global__ void tree_reduction(float* out, const float* in, int n) {
  extern __shared__ float partial[];
  unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x * 2 + t;
  partial[t] = (i < n ? in[i] * in[i] : 0) + (i + blockDim.x < n ? in[i + blockDim.x] * in[i + blockDim.x] : 0);
  __syncthreads();
  for (unsigned s = blockDim.x / 2; s > 0; s >>= 1) {
    if (t < s) partial[t] += partial[t + s];
    __syncthreads();
  }
  if (t == 0) out[blockIdx.x] = sqrtf(partial[0]);
}

__device__ void last_warp(volatile float* partial, unsigned t) {
  partial[t] += partial[t + 32];
  partial[t] += partial[t + 16];
  partial[t] += partial[t + 8];
  partial[t] += partial[t + 4];
  partial[t] += partial[t + 2];
  partial[t] += partial[t + 1];
}

__global__ void volatile_reduction(float* out, const float* in, int n) {
  extern __shared__ float partial[];
  unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x * 2 + t;
  partial[t] = (i < n ? in[i] * in[i] : 0) + (i + blockDim.x < n ? in[i + blockDim.x] * in[i + blockDim.x] : 0);
  __syncthreads();
  for (unsigned s = blockDim.x / 2; s > 32; s >>= 1) {
    if (t < s) partial[t] += partial[t + s];
    __syncthreads();
  }
  if (t < 32) last_warp(partial, t);
  if (t == 0) out[blockIdx.x] = sqrtf(partial[0]);
}

// A warp for each row.
__global__ void online_softmax(float* out, const float* in, int rows, int width) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / warpSize, lane = threadIdx.x % warpSize;
  if (row >= rows) return;
  const float* x = in + row * width;
  float top = -INFINITY, sum = 0;
  for (int i = lane; i < width; i += warpSize) {
    float next = fmaxf(top, x[i]);
    sum = sum * expf(top - next) + expf(x[i] - next);
    top = next;
  }
  float row_top = top;
  for (int by = 16; by > 0; by /= 2) row_top = fmaxf(row_top, __shfl_xor_sync(FULL_MASK, row_top, by));
  sum *= expf(top - row_top);
  for (int by = 16; by > 0; by /= 2) sum += __shfl_xor_sync(FULL_MASK, sum, by);
  for (int i = lane; i < width; i += warpSize) out[row * width + i] = expf(x[i] - row_top) / sum;
}

// Inclusive, with two buffers that change places.
__global__ void doubling_scan(float* out, const float* in) {
  extern __shared__ float buffers[];
  int t = threadIdx.x, n = blockDim.x, to = 0, from = 1;
  buffers[t] = in[blockIdx.x * n + t];
  __syncthreads();
  for (int by = 1; by < n; by *= 2) {
    to = 1 - to;
    from = 1 - to;
    buffers[to * n + t] = t >= by ? buffers[from * n + t] * buffers[from * n + t - by] : buffers[from * n + t];
    __syncthreads();
  }
  out[blockIdx.x * n + t] = buffers[to * n + t];
}

// Exclusive, up a tree and down again.
__global__ void tree_scan(float* out, const float* in, int n) {
  extern __shared__ float tree[];
  int t = threadIdx.x, stride = 1;
  in += blockIdx.x * n;
  out += blockIdx.x * n;
  tree[2 * t] = in[2 * t];
  tree[2 * t + 1] = in[2 * t + 1];
  for (int active = n >> 1; active > 0; active >>= 1) {
    __syncthreads();
    if (t < active) tree[stride * (2 * t + 2) - 1] += tree[stride * (2 * t + 1) - 1];
    stride *= 2;
  }
  if (t == 0) tree[n - 1] = 0;
  for (int active = 1; active < n; active *= 2) {
    stride >>= 1;
    __syncthreads();
    if (t < active) {
      int left = stride * (2 * t + 1) - 1, right = stride * (2 * t + 2) - 1;
      float held = tree[left];
      tree[left] = tree[right];
      tree[right] += held;
    }
  }
  __syncthreads();
  out[2 * t] = tree[2 * t];
  out[2 * t + 1] = tree[2 * t + 1];
}

#define RADIUS 2
#define SIDE 8

__global__ void halo_convolution(float* out, const float* in, const float* weights, int width, int height) {
  __shared__ float tile[SIDE + 2 * RADIUS][SIDE + 2 * RADIUS];
  for (int ty = threadIdx.y; ty < SIDE + 2 * RADIUS; ty += SIDE)
    for (int tx = threadIdx.x; tx < SIDE + 2 * RADIUS; tx += SIDE) {
      int x = blockIdx.x * SIDE + tx - RADIUS, y = blockIdx.y * SIDE + ty - RADIUS;
      tile[ty][tx] = x >= 0 && x < width && y >= 0 && y < height ? in[y * width + x] : 0.0f;
    }
  __syncthreads();
  int x = blockIdx.x * SIDE + threadIdx.x, y = blockIdx.y * SIDE + threadIdx.y;
  if (x >= width || y >= height) return;
  float sum = 0;
  for (int j = 0; j <= 2 * RADIUS; ++j)
    for (int i = 0; i <= 2 * RADIUS; ++i) sum += weights[j * (2 * RADIUS + 1) + i] * tile[threadIdx.y + j][threadIdx.x + i];
  out[y * width + x] = sum;
}

__global__ void tiled_transpose(float* out, const float* in, int width, int height) {
  __shared__ float tile[32][33];
  int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 32 + threadIdx.y;
  for (int j = 0; j < 32; j += 8)
    if (x < width && y + j < height) tile[threadIdx.y + j][threadIdx.x] = in[(y + j) * width + x];
  __syncthreads();
  x = blockIdx.y * 32 + threadIdx.x;
  y = blockIdx.x * 32 + threadIdx.y;
  for (int j = 0; j < 32; j += 8)
    if (x < height && y + j < width) out[(y + j) * height + x] = tile[threadIdx.x][threadIdx.y + j];
}

__device__ float3 attract(float4 me, float4 other, float3 acc, float softening) {
  float3 r = make_float3(other.x - me.x, other.y - me.y, other.z - me.z);
  float inverse = rsqrtf(r.x * r.x + r.y * r.y + r.z * r.z + softening);
  float pull = other.w * inverse * inverse * inverse;
  return make_float3(acc.x + r.x * pull, acc.y + r.y * pull, acc.z + r.z * pull);
}

__global__ void tiled_nbody(float3* out, const float4* bodies, float softening, int n) {
  extern __shared__ float4 staged[];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float4 me = i < n ? bodies[i] : make_float4(0, 0, 0, 0);
  float3 acc = {0, 0, 0};
  for (int first = 0; first < n; first += blockDim.x) {
    int j = first + threadIdx.x;
    staged[threadIdx.x] = j < n ? bodies[j] : make_float4(0, 0, 0, 0);
    __syncthreads();
    for (int k = 0; k < blockDim.x; ++k) acc = attract(me, staged[k], acc, softening);
    __syncthreads();
  }
  if (i < n) out[i] = acc;
}

#define BINS 16

// Each weight is shared between the two nearest bins.
__global__ void weighted_histogram(float* out, const float* in, const float* weights, int n) {
  __shared__ float bins[BINS];
  if (threadIdx.x < BINS) bins[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    int bin = (int)in[i];
    float part = in[i] - bin;
    atomicAdd(&bins[bin], weights[i] * (1 - part));
    atomicAdd(&bins[bin + 1], weights[i] * part);
  }
  __syncthreads();
  if (threadIdx.x < BINS) atomicAdd(&out[threadIdx.x], bins[threadIdx.x]);
}

#define DEPTH 8
#define KEYS 16

// A thread for each query.
__global__ void tiled_attention(float* out, const float* q, const float* k, const float* v, float scale, int n) {
  __shared__ float keys[KEYS][DEPTH], values[KEYS][DEPTH];
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  float query[DEPTH], acc[DEPTH], top = -INFINITY, sum = 0;
  for (int d = 0; d < DEPTH; ++d) {
    query[d] = row < n ? q[row * DEPTH + d] : 0;
    acc[d] = 0;
  }
  for (int first = 0; first < n; first += KEYS) {
    for (int at = threadIdx.x; at < KEYS * DEPTH; at += blockDim.x) {
      bool inside = first + at / DEPTH < n;
      keys[at / DEPTH][at % DEPTH] = inside ? k[first * DEPTH + at] : 0;
      values[at / DEPTH][at % DEPTH] = inside ? v[first * DEPTH + at] : 0;
    }
    __syncthreads();
    for (int j = 0; j < KEYS && first + j < n; ++j) {
      float score = 0;
      for (int d = 0; d < DEPTH; ++d) score += query[d] * keys[j][d];
      score *= scale;
      float next = fmaxf(top, score), fade = expf(top - next), weight = expf(score - next);
      sum = sum * fade + weight;
      for (int d = 0; d < DEPTH; ++d) acc[d] = acc[d] * fade + weight * values[j][d];
      top = next;
    }
    __syncthreads();
  }
  if (row < n)
    for (int d = 0; d < DEPTH; ++d) out[row * DEPTH + d] = acc[d] / sum;
}
