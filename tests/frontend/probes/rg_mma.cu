#include <mma.h>
using namespace nvcuda::wmma;
// Which lane holds which element is left open, so only what passes through memory is compared.
template <class T, int m, int n> __device__ float product(layout_t layout) {
  __shared__ __align__(32) T left[2][32 * 16], right[2][32 * 16];
  __shared__ __align__(32) float sums[2][256];
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  for (int i = lane; i < 32 * 16; i += 32) left[warp][i] = T(float(i % 7)), right[warp][i] = T(float(i % 5));
  __syncwarp();
  fragment<matrix_a, m, n, 16, T, row_major> a;
  fragment<matrix_b, m, n, 16, T, col_major> b;
  fragment<accumulator, m, n, 16, float> c;
  fill_fragment(c, 1.0f);
  load_matrix_sync(a, left[warp], 16);
  load_matrix_sync(b, right[warp], 16);
  mma_sync(c, a, b, c);
  store_matrix_sync(sums[warp], c, layout == mem_row_major ? n : m, layout);
  __syncwarp();
  return sums[warp][7 * lane];
}
template <class Use, int m, class T> using Operand = fragment<Use, m, 256 / m, 16, T, row_major>;
using Rounded = fragment<matrix_a, 16, 16, 8, precision::tf32, col_major>;
// Probes
// They are never defined, or are the header's own.
// Not compared: row_major col_major matrix_a matrix_b accumulator tf32 __frag_base
// @T: __half, __nv_bfloat16
// @M: 8, 16, 32
// @U: matrix_a, matrix_b
product<@T, @M, 256 / @M>(mem_row_major)
product<__half, 16, 16>(mem_col_major)
int(Operand<@U, @M, @T>::num_elements)
sizeof(Operand<@U, @M, @T>) + alignof(Operand<@U, @M, @T>)
int(fragment<accumulator, @M, 256 / @M, 16, __half>::num_elements)
int(Rounded::num_elements) + int(Rounded::num_storage_elements)
type +Rounded().x[0]
type Rounded::storage_element_type()
type Operand<matrix_a, 16, @T>::element_type(1.0f)
