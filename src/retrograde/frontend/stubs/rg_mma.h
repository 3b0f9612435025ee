// mma.h. CUDA leaves it open which lane holds which element. Here a fragment is made of those of PTX's mma.sync.
#pragma once
#pragma clang system_header

#include "rg_half.h"

// One lane's part of c += a b, as the IR's MatrixProduct has it.
template <class T, int N> struct __rg_elements { T x[N]; };
template <class T, int D>
RG_INTRINSIC __rg_elements<float, 4> __rg_mma(__rg_elements<T, 2 * D> a, __rg_elements<T, D> b, __rg_elements<float, 4> c);
RG_INTRINSIC float __rg_tf32(float);

namespace nvcuda {
namespace wmma {

struct row_major;
struct col_major;
struct matrix_a;
struct matrix_b;
struct accumulator;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

__device__ inline float __float_to_tf32(float x) { return __rg_tf32(x); }

// `run` neighbours along the summed axis share a register.
template <class T> struct __rg_stored { using type = T; static constexpr int run = 2; };
template <> struct __rg_stored<precision::tf32> { using type = float; static constexpr int run = 1; };

template <class T, int size> struct __align__(8) __frag_base {
  enum { num_elements = size };
  enum { num_storage_elements = size };
  typedef T element_type;
  typedef typename __rg_stored<T>::type storage_element_type;
  storage_element_type x[size];
};

// An operand of halves has room for 16 elements, and repeats those that it needs.
template <class Use, int m, int n, int k, class T> struct __rg_size {
  static constexpr int needed = (__is_same(Use, matrix_a) ? m * k : __is_same(Use, matrix_b) ? k * n : m * n) / 32;
  static constexpr int held = __is_same(T, __half) && !__is_same(Use, accumulator) ? 16 : needed;
};

template <class Use, int m, int n, int k, class T, class Layout = void>
class fragment : public __frag_base<T, __rg_size<Use, m, n, k, T>::held> {
  static_assert(__is_same(T, __half) || __is_same(T, __nv_bfloat16) || __is_same(T, precision::tf32) || __is_same(T, float),
                "tensor cores are supported for half, bfloat16 and TF32, not for integers or double");
  static_assert(m * n == 256 && (k == 16 ? m == 8 || m == 16 || m == 32 : k == 8 && m == 16), "no such fragment");
};

template <class T, int size>
__device__ inline void fill_fragment(__frag_base<T, size>& f, const typename __rg_stored<T>::type& value) {
#pragma unroll
  for (int i = 0; i < size; ++i) f.x[i] = value;
}

__device__ inline int __rg_lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

// A lane's two neighbours, which alignment lets it move at once.
template <class T> struct __align__(2 * sizeof(T)) __rg_neighbours { T first, second; };

// Register `r` of an operand with 8, 16 or 32 lines, which are the rows of a or the columns of b.
template <int lines, int run, bool along_k, int r, class T>
__device__ inline void __rg_load_operand(T* x, const T* p, int stride) {
  constexpr bool is_a = lines > 8;
  const int line = __rg_lane() / 4 + (is_a ? r % 2 * 8 + r / 4 * 16 : 0);
  const int k = (__rg_lane() % 4 + (is_a ? r / 2 % 2 : r) * 4) * run;
  if constexpr (run == 2 && along_k) {
    const __rg_neighbours<T> pair = *(const __rg_neighbours<T>*)(p + (line * stride + k));
    x[2 * r] = pair.first, x[2 * r + 1] = pair.second;
  } else {
    x[run * r] = p[along_k ? line * stride + k : k * stride + line];
    if constexpr (run == 2) x[2 * r + 1] = p[(k + 1) * stride + line];
  }
  if constexpr (r + 1 < lines / 4) __rg_load_operand<lines, run, along_k, r + 1>(x, p, stride);
}

template <int needed, int held, class T> __device__ inline void __rg_repeat(T* x) {
  if constexpr (held > needed) x[held - 1] = x[(held - 1) % needed], __rg_repeat<needed, held - 1>(x);
}

template <class Use, int m, int n, int k, class T, class Layout>
__device__ inline void load_matrix_sync(fragment<Use, m, n, k, T, Layout>& f, const typename __rg_stored<T>::type* p, unsigned ldm) {
  constexpr bool is_a = __is_same(Use, matrix_a);
  __syncwarp();
  __rg_load_operand<is_a ? m : n, __rg_stored<T>::run, is_a == __is_same(Layout, row_major), 0>(f.x, p, ldm);
  __syncwarp();
  __rg_repeat<__rg_size<Use, m, n, k, T>::needed, __rg_size<Use, m, n, k, T>::held>(f.x);
}

// Where elements `i` and `i + 1` of an accumulator lie. That of 8 rows is held as the transpose of one of 32.
template <int m, bool loads, int i = 0, class T, class P>
__device__ inline void __rg_move_sums(T* x, P* p, int stride, layout_t layout) {
  const int line = __rg_lane() / 4 + i / 2 % 2 * 8 + (m == 16 ? 0 : i / 4 * 16);
  const int across = __rg_lane() % 4 * 2 + (m == 16 ? i / 4 * 8 : 0);
  const bool adjacent = (layout == mem_row_major) == (m != 8);
  P* first = p + (adjacent ? line * stride + across : across * stride + line);
  if constexpr (loads) x[i] = first[0], x[i + 1] = first[adjacent ? 1 : stride];
  else if (adjacent) *(__rg_neighbours<P>*)first = {x[i], x[i + 1]};
  else first[0] = x[i], first[stride] = x[i + 1];
  if constexpr (i < 6) __rg_move_sums<m, loads, i + 2>(x, p, stride, layout);
}

template <int m, int n, int k, class T>
__device__ inline void load_matrix_sync(fragment<accumulator, m, n, k, T>& f, const typename __rg_stored<T>::type* p, unsigned ldm, layout_t layout) {
  __syncwarp();
  __rg_move_sums<m, true>(f.x, p, ldm, layout);
  __syncwarp();
}

template <int m, int n, int k, class T>
__device__ inline void store_matrix_sync(typename __rg_stored<T>::type* p, const fragment<accumulator, m, n, k, T>& f, unsigned ldm, layout_t layout) {
  __syncwarp();
  __rg_move_sums<m, false>(f.x, p, ldm, layout);
  __syncwarp();
}

// One mma.sync. Its b is the first (`part` 0) or last 8 lines of an operand of 16, or else (-1) an operand of 8.
template <int run, int part, class T, class C> __device__ inline __rg_elements<float, 4> __rg_step(const T* a, const T* b, const C* c) {
  constexpr int low = part < 0 ? 0 : part * run, high = part < 0 ? run : low + 2 * run;
  const __rg_elements<float, 4> sums = {{float(c[0]), float(c[1]), float(c[2]), float(c[3])}};
  if constexpr (run == 1) return __rg_mma<T, 2>({{a[0], a[2], a[1], a[3]}}, {{b[low], b[high]}}, sums);
  else return __rg_mma<T, 4>({{a[0], a[1], a[4], a[5], a[2], a[3], a[6], a[7]}}, {{b[low], b[low + 1], b[high], b[high + 1]}}, sums);
}

template <int i = 0, class D> __device__ inline void __rg_keep(D* d, const __rg_elements<float, 4>& sums, bool finite) {
  constexpr float most = sizeof(D) == 2 ? 65504.0f : 3.402823466e38f;
  const float sum = sums.x[i];
  d[i] = D(!finite ? sum : sum != sum ? 0.0f : fminf(fmaxf(sum, -most), most));
  if constexpr (i < 3) __rg_keep<i + 1>(d, sums, finite);
}

template <int m, int n, int k, class D, class T, class A, class B, class C>
__device__ inline void mma_sync(fragment<accumulator, m, n, k, D>& d, const fragment<matrix_a, m, n, k, T, A>& a,
                                const fragment<matrix_b, m, n, k, T, B>& b, const fragment<accumulator, m, n, k, C>& c, bool satf = false) {
  constexpr int run = __rg_stored<T>::run;
  const auto *tall = m == 8 ? b.x + 0 : a.x + 0, *other = m == 8 ? a.x + 0 : b.x + 0;
  const auto first = __rg_step<run, m == 16 ? 0 : -1>(tall, other, c.x);
  const auto second = __rg_step<run, m == 16 ? 1 : -1>(tall + (m == 16 ? 0 : 8), other, c.x + 4);
  __rg_keep(d.x, first, satf), __rg_keep(d.x + 4, second, satf);
}

}  // namespace wmma
}  // namespace nvcuda
