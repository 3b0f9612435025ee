// cuBLAS's gemm, gemv, dot, axpy and scal as plain kernels, which are differentiated as the user's own are.
//
// A handle holds nothing: a run has one stream, and a copy finds a scalar on either side, whatever the pointer mode.
#pragma once
#pragma clang system_header
#include "parallel.h"

typedef struct cublasContext* cublasHandle_t;
typedef enum {
  CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_NOT_INITIALIZED, CUBLAS_STATUS_ALLOC_FAILED = 3, CUBLAS_STATUS_INVALID_VALUE = 7,
  CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_MAPPING_ERROR = 11, CUBLAS_STATUS_EXECUTION_FAILED = 13,
  CUBLAS_STATUS_INTERNAL_ERROR, CUBLAS_STATUS_NOT_SUPPORTED, CUBLAS_STATUS_LICENSE_ERROR
} cublasStatus_t;
typedef enum { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C } cublasOperation_t;
typedef enum { CUBLAS_POINTER_MODE_HOST, CUBLAS_POINTER_MODE_DEVICE } cublasPointerMode_t;
typedef enum { CUBLAS_DEFAULT_MATH, CUBLAS_TENSOR_OP_MATH, CUBLAS_PEDANTIC_MATH, CUBLAS_TF32_TENSOR_OP_MATH } cublasMath_t;

namespace __rg_blas {

using __rg_parallel::fetch, __rg_parallel::launch_map;

// A negative step starts from the far end.
template <class T> struct Strided {
  T* items;
  long step, first;
  Strided(T* items, int count, int step) : items(items), step(step), first(step < 0 ? (1L - count) * step : 0) {}
  RG_FUNCTION T& operator[](long i) const { return items[first + i * step]; }
};

// Where beta is 0, the old value may be anything. A finite one still is beta's slope.
template <class T> RG_FUNCTION void update(T& result, T alpha, T sum, T beta) {
  const T old = result;
  result = alpha * sum + beta * (beta == 0 && !isfinite(old) ? T(0) : +old);
}

constexpr int side = 16;

// Matrices lie by columns. A warp runs along whichever axis of an operand is contiguous.
template <bool a_is_transposed, bool b_is_transposed, class T>
__global__ void gemm(T* c, const T* a, const T* b, T alpha, T beta, int m, int n, int k, long lda, long ldb, long ldc) {
  __shared__ T of_a[side][side + 1], of_b[side][side + 1];
  const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.x * side, column = blockIdx.y * side;
  T sum = 0;
  for (int start = 0; start < k; start += side) {
    if constexpr (a_is_transposed) of_a[x][y] = row + y < m && start + x < k ? +a[start + x + (row + y) * lda] : 0;
    else of_a[y][x] = row + x < m && start + y < k ? +a[row + x + (start + y) * lda] : 0;
    if constexpr (b_is_transposed) of_b[x][y] = column + x < n && start + y < k ? +b[column + x + (start + y) * ldb] : 0;
    else of_b[y][x] = column + y < n && start + x < k ? +b[start + x + (column + y) * ldb] : 0;
    __syncthreads();
    for (int at = 0; at < side; ++at) sum += of_a[at][x] * of_b[y][at];
    __syncthreads();
  }
  if (row + x < m && column + y < n) update(c[row + x + (column + y) * ldc], alpha, sum, beta);
}

// A warp for each column.
template <class T> __global__ void gemv_transposed(Strided<T> y, const T* a, Strided<const T> x, T alpha, T beta, int m, int n, long lda) {
  const int column = blockIdx.x * blockDim.y + threadIdx.y;
  T sum = 0;
  if (column < n)
    for (int row = threadIdx.x; row < m; row += 32) sum += a[row + column * lda] * x[row];
  for (int by = 16; by; by /= 2) sum += __shfl_down_sync(~0u, sum, by);
  if (column < n && !threadIdx.x) update(y[column], alpha, sum, beta);
}

template <class T>
void gemm(cublasOperation_t of_a, cublasOperation_t of_b, int m, int n, int k, const T* alpha, const T* a, int lda, const T* b, int ldb,
          const T* beta, T* c, int ldc) {
  if (m < 0 || n < 0 || k < 0) __rg_fail("gemm is given a negative size");
  if (lda < ::max(1, of_a ? +k : +m) || ldb < ::max(1, of_b ? +n : +k) || ldc < ::max(1, m))
    __rg_fail("gemm is given a leading dimension that is less than its matrix's rows");
  const T scale = fetch(alpha), kept = fetch(beta);
  for (long done = 0; m && done < n; done += 65535 * side) {  // as many columns as a grid can have
    const int columns = ::min(n - done, 65535L * side);
    const dim3 grid((m + side - 1L) / side, (columns + side - 1) / side), block(side, side);
#define RG_GEMM(...) gemm<__VA_ARGS__><<<grid, block>>>(c + done * ldc, a, b + done * (of_b ? 1 : +ldb), scale, kept, m, columns, k, lda, ldb, ldc)
    if (of_a && of_b) RG_GEMM(true, true);
    else if (of_a) RG_GEMM(true, false);
    else if (of_b) RG_GEMM(false, true);
    else RG_GEMM(false, false);
#undef RG_GEMM
  }
}

template <class T>
void gemv(cublasOperation_t of_a, int m, int n, const T* alpha, const T* a, int lda, const T* x, int x_step, const T* beta, T* y, int y_step) {
  if (m < 0 || n < 0 || !x_step || !y_step) __rg_fail("gemv is given a negative size, or a step of 0");
  if (lda < ::max(1, m)) __rg_fail("gemv is given a leading dimension that is less than its matrix's rows");
  if (!m || !n) return;
  const T scale = fetch(alpha), kept = fetch(beta);
  if (of_a) {
    gemv_transposed<<<(n + 7L) / 8, dim3(32, 8)>>>(Strided<T>(y, n, y_step), a, Strided<const T>(x, m, x_step), scale, kept, m, n, lda);
  } else {
    launch_map(m, [y = Strided<T>(y, m, y_step), x = Strided<const T>(x, n, x_step), a, scale, kept, n, lda](int row) {
      T sum = 0;
      for (int column = 0; column < n; ++column) sum += a[row + column * long(lda)] * x[column];
      update(y[row], scale, sum, kept);
    });
  }
}

template <class T> void dot(int count, const T* x, int x_step, const T* y, int y_step, T* result) {
  const auto products = [x = Strided<const T>(x, count, x_step), y = Strided<const T>(y, count, y_step)](int i) { return x[i] * y[i]; };
  const T sum = __rg_parallel::reduce<true>(::max(count, 0), __rg_parallel::computed(products), cub::Sum(), T(0));
  __rg_copy(result, &sum, sizeof sum);
}

template <class T> void axpy(int count, const T* alpha, const T* x, int x_step, T* y, int y_step) {
  if (!y_step && count > 1) __rg_fail("axpy is given a step of 0 for its result");
  const auto add = [x = Strided<const T>(x, count, x_step), y = Strided<T>(y, count, y_step), scale = fetch(alpha)](int i) { y[i] += scale * x[i]; };
  launch_map(::max(count, 0), add);
}

template <class T> void scal(int count, const T* alpha, T* x, int step) {
  if (step > 0) launch_map(::max(count, 0), [x, step, scale = fetch(alpha)](int i) { x[i * long(step)] *= scale; });
}

}

#define RG_CALL(name, parameters, ...) template <class = void> cublasStatus_t name parameters { __VA_ARGS__; return CUBLAS_STATUS_SUCCESS; }
// Each is a template so that only those in use are instantiated.
#define RG_ROUTINE(name, T, parameters, own, ...)                                                                    \
  template <class Real = T> cublasStatus_t name parameters { return __rg_blas::own<Real>(__VA_ARGS__), CUBLAS_STATUS_SUCCESS; }
#define RG_ROUTINES(S, T, v2)                                                                                                          \
  RG_ROUTINE(cublas##S##gemm##v2, T, (cublasHandle_t, cublasOperation_t of_a, cublasOperation_t of_b, int m, int n, int k, const T* alpha, \
             const T* a, int lda, const T* b, int ldb, const T* beta, T* c, int ldc), gemm, of_a, of_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc) \
  RG_ROUTINE(cublas##S##gemv##v2, T, (cublasHandle_t, cublasOperation_t of_a, int m, int n, const T* alpha, const T* a, int lda, const T* x, \
             int x_step, const T* beta, T* y, int y_step), gemv, of_a, m, n, alpha, a, lda, x, x_step, beta, y, y_step)               \
  RG_ROUTINE(cublas##S##dot##v2, T, (cublasHandle_t, int n, const T* x, int x_step, const T* y, int y_step, T* result), dot, n, x, x_step, y, y_step, result) \
  RG_ROUTINE(cublas##S##axpy##v2, T, (cublasHandle_t, int n, const T* alpha, const T* x, int x_step, T* y, int y_step), axpy, n, alpha, x, x_step, y, y_step) \
  RG_ROUTINE(cublas##S##scal##v2, T, (cublasHandle_t, int n, const T* alpha, T* x, int step), scal, n, alpha, x, step)
RG_ROUTINES(S, float, ) RG_ROUTINES(D, double, ) RG_ROUTINES(S, float, _v2) RG_ROUTINES(D, double, _v2)

RG_CALL(cublasCreate, (cublasHandle_t* made), *made = nullptr) RG_CALL(cublasDestroy, (cublasHandle_t))
RG_CALL(cublasSetStream, (cublasHandle_t, cudaStream_t)) RG_CALL(cublasSetPointerMode, (cublasHandle_t, cublasPointerMode_t))
RG_CALL(cublasSetMathMode, (cublasHandle_t, cublasMath_t))
RG_CALL(cublasSetMatrix, (int rows, int columns, int size, const void* from, int from_rows, void* to, int to_rows),
        const bool is_dense = from_rows == rows && to_rows == rows;
        cudaMemcpy2D(to, long(to_rows) * size, from, long(from_rows) * size, long(rows) * size * (is_dense ? +columns : 1), is_dense ? 1 : +columns, cudaMemcpyDefault))
RG_CALL(cublasGetMatrix, (int rows, int columns, int size, const void* from, int from_rows, void* to, int to_rows),
        cublasSetMatrix(rows, columns, size, from, from_rows, to, to_rows))
RG_CALL(cublasSetVector, (int count, int size, const void* from, int from_step, void* to, int to_step), cublasSetMatrix(1, count, size, from, from_step, to, to_step))
RG_CALL(cublasGetVector, (int count, int size, const void* from, int from_step, void* to, int to_step), cublasSetMatrix(1, count, size, from, from_step, to, to_step))
inline const char* cublasGetStatusString(cublasStatus_t status) { return status ? (const char*)"an error" : "success"; }
#undef RG_ROUTINES
#undef RG_ROUTINE
#undef RG_CALL
