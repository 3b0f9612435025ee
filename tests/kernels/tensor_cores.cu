// Each kernel is one warp, and makes y = tanh(c + a b) for row-major matrices of floats, which it narrows itself.
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda;

template <class Element, class T, int m, int n, int k, class Left, class Right, class Sum>
__global__ void fragments(float* y, const float* a, const float* b, const float* c) {
  constexpr bool left_rows = __is_same(Left, wmma::row_major), right_rows = __is_same(Right, wmma::row_major);
  __shared__ __align__(32) T left[m * k], right[k * n];
  __shared__ __align__(32) Sum sums[m * n];
  for (int i = threadIdx.x; i < m * k; i += 32) left[left_rows ? i : i % k * m + i / k] = T(a[i]);
  for (int i = threadIdx.x; i < k * n; i += 32) right[right_rows ? i : i % n * k + i / n] = T(b[i]);
  for (int i = threadIdx.x; i < m * n; i += 32) sums[i % n * m + i / n] = Sum(c[i]);
  __syncthreads();
  wmma::fragment<wmma::matrix_a, m, n, k, Element, Left> p;
  wmma::fragment<wmma::matrix_b, m, n, k, Element, Right> q;
  wmma::fragment<wmma::accumulator, m, n, k, Sum> s;
  wmma::load_matrix_sync(p, left, left_rows ? k : m);
  wmma::load_matrix_sync(q, right, right_rows ? n : k);
  wmma::load_matrix_sync(s, sums, m, wmma::mem_col_major);
  if constexpr (sizeof(T) == 4)
    for (int i = 0; i < p.num_elements; ++i) p.x[i] = wmma::__float_to_tf32(p.x[i]);
  wmma::mma_sync(s, p, q, s);
  for (int i = 0; i < s.num_elements; ++i) s.x[i] = Sum(tanhf(float(s.x[i])));
  wmma::store_matrix_sync(sums, s, n, wmma::mem_row_major);
  for (int i = threadIdx.x; i < m * n; i += 32) y[i] = float(sums[i]);
}

template <class T>
__device__ unsigned pair(float low, float high) {
  T both[2] = {T(low), T(high)};
  return *(unsigned*)both;
}

__device__ void finish(float* y, const float* sums) {
  for (int i = 0; i < 4; ++i) y[(threadIdx.x / 4 + i / 2 * 8) * 8 + threadIdx.x % 4 * 2 + i % 2] = tanhf(sums[i]);
}

#define START                                   \
  int g = threadIdx.x / 4, t = threadIdx.x % 4; \
  float s[4] = {c[g * 8 + 2 * t], c[g * 8 + 2 * t + 1], c[g * 8 + 64 + 2 * t], c[g * 8 + 65 + 2 * t]}
#define SUMS "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])

// The next three fill their registers by the layouts that PTX documents.
__global__ void shallow_bfloat16(float* y, const float* a, const float* b, const float* c) {
  START;
  using T = __nv_bfloat16;
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : SUMS
      : "r"(pair<T>(a[g * 8 + 2 * t], a[g * 8 + 2 * t + 1])), "r"(pair<T>(a[g * 8 + 64 + 2 * t], a[g * 8 + 65 + 2 * t])),
        "r"(pair<T>(b[2 * t * 8 + g], b[2 * t * 8 + 8 + g])));
  finish(y, s);
}

__device__ unsigned rounded(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

__global__ void shallow_tf32(float* y, const float* a, const float* b, const float* c) {
  START;
  asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : SUMS
      : "r"(rounded(a[g * 4 + t])), "r"(rounded(a[g * 4 + 32 + t])), "r"(__float_as_uint(b[t * 8 + g])));
  finish(y, s);
}

__global__ void deep_tf32(float* y, const float* a, const float* b, const float* c) {
  START;
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : SUMS
      : "r"(rounded(a[g * 8 + t])), "r"(rounded(a[g * 8 + 64 + t])), "r"(rounded(a[g * 8 + t + 4])),
        "r"(rounded(a[g * 8 + 68 + t])), "r"(__float_as_uint(b[t * 8 + g])), "r"(__float_as_uint(b[t * 8 + 32 + g])));
  finish(y, s);
}

// 16 x 16 by 16 x 8, summed in half, with each of the moves of matrices.
__global__ void moved_halves(float* y, const float* a, const float* b, const float* c) {
  __shared__ __align__(16) __half left[16][24], right[16][8], sums[16][8];
  START;
  int lane = threadIdx.x;
  for (int i = lane; i < 256; i += 32) left[i / 16][i % 16] = a[i];
  for (int i = lane; i < 128; i += 32) right[i / 8][i % 8] = b[i];
  __syncthreads();
  unsigned p[4], q[2], d[2] = {pair<__half>(s[0], s[1]), pair<__half>(s[2], s[3])};
  auto at = [](const void* place) { return unsigned(__cvta_generic_to_shared(place)); };
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
               : "r"(at(&left[lane % 16][lane / 16 * 8])));
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];" : "=r"(q[0]) : "r"(at(right) + 16 * lane));
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1 + 128];" : "=r"(q[1]) : "r"(at(right[lane % 8])));
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(q[1]));
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1])
      : "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]), "r"(q[0]), "r"(q[1]));
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(at(sums[lane % 16])), "r"(d[0]), "r"(d[1]));
  for (int i = lane; i < 128; i += 32) y[i] = tanhf(sums[i / 8][i % 8]);
}
