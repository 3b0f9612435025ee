// Each kernel gives y[i] = sum over j of pull(x[j] - x[i]), with j == i among them. Blocks have 32 threads.
#include <cooperative_groups.h>
#include <cuda_fp16.h>

#define KERNEL(name) __global__ void name(float* y, const float* x, const int* order, float one, int n)
#define START int t = threadIdx.x, i = blockIdx.x * blockDim.x + t; float f = 0
#define OWN START; float xi = i < n ? x[i] : 0
#define FINISH if (i < n) y[i] = f
#define ALL 0xffffffffu

__device__ float pull(float d) {
  float r = rsqrtf(d * d + 1e-9f);
  return d * r * r * r;
}

// The ways to write a difference

#define DIFFERENCE(name, difference)                     \
  KERNEL(name) {                                         \
    OWN;                                                 \
    for (int j = 0; j < n; j++) {                        \
      float xj = x[j], d = difference;                   \
      if (fabsf(d) < 1e3f) f += pull(d);                 \
    }                                                    \
    FINISH;                                              \
  }

DIFFERENCE(negated, -xi + xj)
DIFFERENCE(times_minus_one, fmaf(-1.0f, xi, xj))
DIFFERENCE(rounded, __fadd_rn(xj, -xi))
DIFFERENCE(scaled, xj * one - one * xi)
DIFFERENCE(divided, (xj + one) / one - (one + xi) / one)
DIFFERENCE(shifted, xj + 0.25f * (j - i) - xi - 0.25f * (j - i))
DIFFERENCE(in_double, (double)xj - xi)
DIFFERENCE(nearest_image, xj - xi - 1e3f * rintf((xj - xi) / 1e3f))

// The ways to reach a body

KERNEL(ring) {
  START;
  if (i >= n) return;
  for (int k = 0; k < n; k++) f += pull(x[(i + k) % n] - x[i]);
  FINISH;
}

KERNEL(relative) {
  START;
  if (i >= n) return;
  for (int k = -i; k < n - i; k++) f += pull(x[i + k] - x[i]);
  FINISH;
}

KERNEL(listed) {
  OWN;
  for (int k = 0; k < n; k++) f += pull(x[order[k]] - xi);
  FINISH;
}

KERNEL(stepped_pointer) {
  OWN;
  for (const float* p = x; p != x + n; p++) f += pull(*p - xi);
  FINISH;
}

KERNEL(prefetched) {
  OWN;
  float next = x[0];
  for (size_t j = 0; j < n; j++) {
    float xj = next;
    if (j + 1 < n) next = x[j + 1];
    f += pull(xj - xi);
  }
  FINISH;
}

KERNEL(local_arrays) {
  START;
  float own[2], sums[2] = {};
  int count = min(2, n - 2 * i);
  for (int k = 0; k < count; k++) own[k] = x[2 * i + k];
  for (int j = 0; j < n; j++)
    for (int k = 0; k < count; k++) sums[k] += pull(x[j] - own[k]);
  for (int k = 0; k < count; k++) y[2 * i + k] = sums[k];
}

KERNEL(broadcast_by_shuffle) {
  OWN;
  for (int start = 0; start < n; start += 32) {
    float held = start + t < n ? x[start + t] : 0;
    for (int k = 0; k < min(32, n - start); k++) f += pull(__shfl_sync(ALL, held, k) - xi);
  }
  FINISH;
}

KERNEL(passed_round_a_warp) {
  OWN;
  auto warp = cooperative_groups::tiled_partition<32>(cooperative_groups::this_thread_block());
  for (int start = 0; start < n; start += 32) {
    float xj = start + t < n ? x[start + t] : 0, mass = start + t < n;
    for (int k = 0; k < 32; k++) {
      f += mass * pull(xj - xi);
      xj = warp.shfl(xj, (t + 1) % 32), mass = warp.shfl(mass, (t + 1) % 32);
    }
  }
  FINISH;
}

// The ways to fill a tile

#define TILED(name, fill, difference)                                        \
  KERNEL(name) {                                                             \
    __shared__ float s[64];                                                  \
    OWN;                                                                     \
    for (int start = 0; start < n; start += 32) {                            \
      int j = start + t, half = start & 32;                                  \
      fill;                                                                  \
      __syncthreads();                                                       \
      for (int k = 0; k < 32 && start + k < n; k++)                          \
        if (float d = difference; fabsf(d) < 1e3f) f += pull(d);             \
      __syncthreads();                                                       \
    }                                                                        \
    FINISH;                                                                  \
  }

TILED(filled_by_branch, if (j < n) s[t] = x[j]; else s[t] = 0, s[k] - xi)
TILED(partly_filled, if (j < n) s[t] = x[j], s[k] - xi)
TILED(filled_by_a_few, for (int q = t; t < 5 && q < 32; q += 5) s[q] = x[min(start + q, n - 1)], s[k] - xi)
TILED(filled_from_a_list, if (j < n) s[31 - t] = x[order[j]], s[31 - k] - xi)
TILED(filled_scaled, s[t] = (j < n ? x[j] : 0) * one, s[k] - one * xi)
TILED(filled_negated, s[t] = -x[min(j, n - 1)] * (j < n), -(s[k] + xi))
TILED(filled_by_turns, s[half + t] = j < n ? x[j] : 0, s[half + k] - xi)

KERNEL(own_from_the_tile) {
  __shared__ float s[64];
  START;
  for (int q = t; q < n; q += blockDim.x) s[q] = x[q];
  __syncthreads();
  for (int j = 0; j < n && i < n; j++) f += pull(s[j] - s[i]);
  FINISH;
}

KERNEL(two_tiles) {
  __shared__ float targets[32], sources[64];
  START;
  if (i < n) targets[t] = x[i];
  for (int q = t; q < n; q += blockDim.x) sources[q] = x[q];
  __syncthreads();
  for (int j = 0; j < n && i < n; j++) f += pull(sources[j] - targets[t]);
  FINISH;
}

KERNEL(double_buffered) {
  __shared__ float s[2][32];
  OWN;
  s[0][t] = x[t];
  for (int start = 0, now = 0; start < n; start += 32, now ^= 1) {
    __syncthreads();
    if (start + 32 + t < n) s[now ^ 1][t] = x[start + 32 + t];
    for (int k = 0; k < min(32, n - start); k++) f += pull(s[now][k] - xi);
  }
  FINISH;
}

KERNEL(tile_of_halves) {
  __shared__ __half s[64];
  START;
  for (int q = t; q < n; q += 32) s[q] = __float2half(x[q]);
  __syncthreads();
  float xi = __half2float(__float2half(x[min(i, n - 1)]));
  for (int j = 0; j < n; j++) f += pull(__half2float(s[j]) - xi);
  FINISH;
}

KERNEL(tile_used_again) {
  __shared__ float s[64];
  OWN;
  for (int turn = 0; turn < one; turn++) {
    for (int q = t; q < 64; q += 32) s[q] = q < n ? x[q] : 0;
    __syncthreads();
    for (int j = 0; j < n; j++) f += pull(s[j] - xi);
    for (int width = 32; width; width /= 2) {
      __syncthreads();
      if (t < width) s[t] = fmaxf(s[t], s[t + width]);
    }
    __syncthreads();
    if (s[0] > 1e6f) f = 0;
    __syncthreads();
  }
  FINISH;
}

// The tile's floats lie beside bytes.
KERNEL(tile_with_flags) {
  extern __shared__ char bytes[];
  float* s = (float*)bytes;
  char* present = bytes + 32 * sizeof(float);
  OWN;
  for (int start = 0; start < n; start += 32) {
    if ((present[t] = start + t < n)) s[t] = x[start + t];
    __syncthreads();
    for (int k = 0; k < 32; k++)
      if (present[k]) f += pull(s[k] - xi);
    __syncthreads();
  }
  FINISH;
}

// One thread a pair

KERNEL(flat_pairs) {
  int pair = blockIdx.x * blockDim.x + threadIdx.x;
  if (pair < n * n) atomicAdd(&y[pair / n], pull(x[pair % n] - x[pair / n]));
}

KERNEL(square_of_pairs) {
  __shared__ float rows[4], columns[8];
  int i = blockIdx.y * 4 + threadIdx.y, j = blockIdx.x * 8 + threadIdx.x;
  if (threadIdx.x == 0 && i < n) rows[threadIdx.y] = x[i];
  if (threadIdx.y == 0 && j < n) columns[threadIdx.x] = x[j];
  __syncthreads();
  if (i < n && j < n) atomicAdd(&y[i], pull(columns[threadIdx.x] - rows[threadIdx.y]));
}

// Bodies of x, y, z and mass, in a batch along blockIdx.y

__device__ float3 operator-(float4 a, float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }

__device__ void attract(float3& total, float3 d, float mass) {
  float r = rsqrtf(d.x * d.x + d.y * d.y + d.z * d.z + 1e-9f), strength = mass * r * r * r;
  total.x += d.x * strength, total.y += d.y * strength, total.z += d.z * strength;
}

__global__ void tile_of_vectors(float3* y, const float4* bodies, int n) {
  extern __shared__ float4 tile[];
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  bodies += (size_t)blockIdx.y * n;
  float4 me = i < n ? bodies[i] : float4{};
  float3 total = {};
  for (int start = 0; start < n; start += blockDim.x) {
    if (start + t < n) tile[t] = bodies[start + t];
    else tile[t] = float4{};
    __syncthreads();
    for (int k = 0; k < blockDim.x; k++) attract(total, tile[k] - me, tile[k].w);
    __syncthreads();
  }
  if (i < n) y[blockIdx.y * n + i] = total;
}

__global__ void tile_of_planes(float3* y, const float4* bodies, int n) {
  extern __shared__ float planes[];
  float *xs = planes, *ys = xs + blockDim.x, *zs = ys + blockDim.x, *masses = zs + blockDim.x;
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  float4 me = bodies[blockIdx.y * n + min(i, n - 1)];
  float3 total = {};
  for (int start = 0; start < n; start += blockDim.x) {
    float4 body = start + t < n ? bodies[blockIdx.y * n + start + t] : float4{};
    xs[t] = body.x, ys[t] = body.y, zs[t] = body.z, masses[t] = body.w;
    __syncthreads();
    for (int k = 0; k < blockDim.x; k++) attract(total, float4{xs[k], ys[k], zs[k]} - me, masses[k]);
    __syncthreads();
  }
  if (i < n) y[blockIdx.y * n + i] = total;
}

__global__ void tile_copied_flat(float3* y, const float* bodies, int n) {
  extern __shared__ float flat[];
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  bodies += 4 * blockIdx.y * n;
  float me[3], d[3];
  float3 total = {};
  for (int c = 0; c < 3; c++) me[c] = i < n ? bodies[4 * i + c] : 0;
  for (int start = 0; start < n; start += blockDim.x) {
    int count = min(n - start, (int)blockDim.x);
    for (int q = t; q < 4 * count; q += blockDim.x) flat[q] = bodies[4 * start + q];
    __syncthreads();
    for (int k = 0; k < count; k++) {
      for (int c = 0; c < 3; c++) d[c] = flat[4 * k + c] - me[c];
      attract(total, {d[0], d[1], d[2]}, flat[4 * k + 3]);
    }
    __syncthreads();
  }
  if (i < n) y[blockIdx.y * n + i] = total;
}

// One block takes two steps of x += pull / 16, so that the bodies are computed values.

#define STEPPED(name, before, publish, other, after)           \
  KERNEL(name) {                                               \
    __shared__ float s[32];                                    \
    OWN;                                                       \
    before;                                                    \
    for (int step = 0; step < 2 * one; step++) {               \
      publish;                                                 \
      __syncthreads();                                         \
      f = 0;                                                   \
      for (int j = 0; j < n; j++) f += pull(other - xi);       \
      xi += f / 16;                                            \
      __syncthreads();                                         \
      after;                                                   \
    }                                                          \
    if (i < n) y[i] = xi;                                      \
  }

STEPPED(stored_before_a_step, , s[t] = xi, s[j], )
STEPPED(stored_after_a_step, s[t] = xi, , s[j], if (i < n) s[t] = xi)
STEPPED(stored_in_the_output, , if (i < n) y[i] = xi, y[j], )
STEPPED(shuffled_each_step, , , __shfl_sync(ALL, xi, j), )

// These are linear, so that every term counts. `order` says which slots are filled.

#define LINEAR(name, fill, own)                              \
  KERNEL(name) {                                             \
    __shared__ float s[32];                                  \
    OWN;                                                     \
    s[t] = 0;                                                \
    for (int start = 0; start < n; start += 32) {            \
      int j = start + t;                                     \
      bool on = j < n && order[j] % 3;                       \
      fill;                                                  \
      __syncthreads();                                       \
      for (int k = 0; k < 32; k++) f += s[k] - (own);        \
      __syncthreads();                                       \
    }                                                        \
    FINISH;                                                  \
  }

LINEAR(masked, s[t] = on ? x[j] : 0, xi)
LINEAR(partly_refilled, if (on) s[t] = x[j], xi)
LINEAR(partly_doubled, if (j < n) s[t] = x[j]; if (on) s[t] *= 2, xi)
LINEAR(added_to, s[t] = j < n ? x[j] : 0; if (on) atomicAdd(&s[t], x[j]), xi)
LINEAR(own_doubled, s[t] = j < n ? x[j] : 0, k % 2 ? xi : 2 * xi)

// These subtract neighbours and results, not bodies.

KERNEL(stencil_in_a_tile) {
  __shared__ float s[34];
  OWN;
  for (int q = t; q < 34; q += 32) s[q] = x[min(max(i - t + q - 1, 0), n - 1)];
  __syncthreads();
  f = pull(s[t] - xi) + pull(s[t + 2] - s[t + 1]) + pull(x[(i + 1) % n] - xi);
  FINISH;
}

KERNEL(less_the_largest) {
  OWN;
  float largest = x[0], mean = x[0];
  for (int j = 1; j < n; j++) {
    if (x[j] > largest) largest = x[j];
    mean += (x[j] - mean) / (j + 1);
  }
  float top = -1e30f, total = 0;
  for (int j = 0; j + 1 < n; j += 2)
    for (int k = j; k < j + 2; k++) {
      float next = fmaxf(top, x[k]);
      total = total * expf(top - next) + 1, top = next;
    }
  if (i < n) total *= expf(top - fmaxf(top, xi));
  f = expf(xi - largest) * mean + total;
  FINISH;
}
