#define KERNEL(name) __global__ void name(float* y, const float* x, const float* w, int n, int m, int stride)
#define THREAD                                         \
  const int i = blockIdx.x * blockDim.x + threadIdx.x; \
  if (i >= n) return

KERNEL(pointwise) {
  THREAD;
  y[i] = x[i] * x[i] * w[0];
}

KERNEL(rows) {
  int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column < n && row < m) y[row * n + column] = x[row * stride + column] * w[row * n + column];
}

KERNEL(stencil) {
  int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= n - 1 || row >= m - 1) return;
  int at = row * stride + column;
  y[row * n + column] = x[at] * x[at + 1] + x[at + stride] * w[row * n + column];
}

KERNEL(scattered) {
  THREAD;
  y[i] = x[i * i % n] * x[(i * i + 1) % n] * w[i % m];
}

KERNEL(all_pairs) {
  THREAD;
  float sum = 0;
  for (int j = 0; j < m; ++j) sum += sinf(w[i] * x[j]);
  y[i] = sum;
}

KERNEL(chain) {
  THREAD;
  float v = w[i];
  for (int j = 0; j < m; ++j) v += sinf(v) * x[j] / 64;
  y[i] = v;
}

// Threads skip some passes, and leave at different ones.
KERNEL(fading) {
  THREAD;
  float light = 1, sum = 0;
  for (int j = 0; j < m; ++j) {
    float cover = w[i] * x[j];
    if (cover < 0.25f) continue;
    sum += light * cover;
    light *= 1 / (1 + cover);
    if (light < 0.01f) break;
  }
  y[i] = sum;
}

// The backward pass needs the state whichever way an iteration went.
KERNEL(swaying) {
  THREAD;
  float v = w[i];
  for (int j = 0; j < m; ++j) {
    if (x[j] > 0) v += sinf(v) * x[j] / 8;
    else v += cosf(v) / 8;
  }
  y[i] = v;
}

// Which threads read is not a matter of bounds.
KERNEL(gated) {
  THREAD;
  y[i] = w[i] > 0 ? x[i] * w[i] : 0;
}

// Each run of m threads reads one element of w.
KERNEL(runs) {
  THREAD;
  if (x[i] > -1) y[i] = x[i] * w[i / m % stride];
}

KERNEL(neighbours) {
  THREAD;
  const size_t at = i;
  y[at] = (i > 0 ? x[at - 1] : 1) * x[at] * w[at];
}

// Points of `stride` floats, of which the data choose one.
KERNEL(points) {
  THREAD;
  float sum = 0;
  for (int k = 0; k < m + i % 3; ++k) {
    const float* point = x + stride * int(fabsf(w[(i + k) % n]) * 8);
    if (w[i] > -1) sum += point[0] * point[1] + sinf(point[2]);
  }
  y[i] = sum;
}

KERNEL(planes) {
  THREAD;
  if (i > 0) y[i] = x[i] * x[stride + i - 1] + x[i - 1] * x[stride + i] * w[i];
}

KERNEL(channels) {
  THREAD;
  for (int c = 0; c < m; ++c) y[i * m + c] = x[i * i % n * stride + c] * w[i];
}

KERNEL(quads) {
  THREAD;
  const float* quad = x + i * stride;
  y[i] = (quad[0] * quad[1] + quad[2] * quad[3]) * w[i];
}

KERNEL(normalise_rows) {
  const float* row = x + blockIdx.x * stride;
  float sum = 0;
  for (int j = threadIdx.x; j < m; j += 32) sum += row[j] * row[j];
  for (int by = 16; by > 0; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);
  for (int j = threadIdx.x; j < m; j += 32) y[blockIdx.x * m + j] = row[j] * rsqrtf(sum) * w[j];
}

KERNEL(tiles) {
  __shared__ float tile[32];
  int i = blockIdx.x * 32 + threadIdx.x;
  float sum = 0;
  for (int first = 0; first < m; first += 32) {
    tile[threadIdx.x] = x[first + threadIdx.x];
    __syncthreads();
    for (int j = 0; j < 32; ++j) sum += sinf(w[i] * tile[j]);
    __syncthreads();
  }
  y[i] = sum;
}

// Half of the tile stays from the pass before, so a pass's own loads cannot refill it.
KERNEL(tiles_that_linger) {
  __shared__ float tile[32];
  int i = blockIdx.x * 32 + threadIdx.x;
  float sum = 0;
  for (int first = 0; first < m; first += 32) {
    if (first == 0 || threadIdx.x < 16) tile[threadIdx.x] = x[first + threadIdx.x];
    __syncthreads();
    for (int j = 0; j < 32; ++j) sum += sinf(w[i] * tile[j]);
    __syncthreads();
  }
  y[i] = sum;
}
