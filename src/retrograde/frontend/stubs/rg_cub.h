// CUB's reductions and prefix sums, over shuffles. As in CUB, only the first thread has a reduction's result.
#pragma once
#pragma clang system_header
#include "rg_std.h"

#ifndef CUB_VERSION
#define CUB_VERSION 300001
#endif

namespace cub {

using Sum = cuda::std::plus<>;
using Max = cuda::maximum<>;
struct Min {  // of two that tie, cuda::minimum takes the second
  template <class T, class U> RG_FUNCTION constexpr auto operator()(T a, U b) const { return b < a ? b : a; }
};

template <class Key, class Value> struct KeyValuePair {
  Key key;
  Value value;
  RG_FUNCTION KeyValuePair() {}
  RG_FUNCTION KeyValuePair(Key key, Value value) : key(key), value(value) {}
};
struct ArgMax {
  template <class Pair> RG_FUNCTION Pair operator()(const Pair& a, const Pair& b) const {
    return b.value > a.value || (b.value == a.value && b.key < a.key) ? Pair(b) : Pair(a);
  }
};
struct ArgMin {
  template <class Pair> RG_FUNCTION Pair operator()(const Pair& a, const Pair& b) const {
    return b.value < a.value || (b.value == a.value && b.key < a.key) ? Pair(b) : Pair(a);
  }
};

enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };

namespace detail {

// Combines the first `valid` lanes of each group of `Width` in their order, so `op` need not commute.
template <int Width, class T, class Op> RG_FUNCTION T reduce_lanes(unsigned lanes, T value, Op op, int valid) {
  int lane = __rg_rank_in_block() % Width;
#pragma unroll
  for (int by = 1; by < Width; by *= 2) {
    T next = __rg_any::__shfl_down_sync(lanes, value, by, Width);
    if (lane + by < valid) value = op(value, next);
  }
  return value;
}

template <int Width, class T, class Op> RG_FUNCTION T scan_lanes(unsigned lanes, T value, Op op) {
  int lane = __rg_rank_in_block() % Width;
#pragma unroll
  for (int by = 1; by < Width; by *= 2) {
    T before = __rg_any::__shfl_up_sync(lanes, value, by, Width);
    if (lane >= by) value = op(before, value);
  }
  return value;
}

// One value for each warp of a block of `Threads`.
template <class T, int Threads> struct PerWarp {
  static constexpr int warps = (Threads + 31) / 32;
  union TempStorage {  // a union, so that `T` may have constructors and still be __shared__
    T partial[warps];
    RG_FUNCTION TempStorage() {}
  };
  TempStorage& storage;
  RG_FUNCTION PerWarp(TempStorage& storage) : storage(storage) {}
  static __device__ TempStorage& own() {
    __shared__ TempStorage cub_storage;
    return cub_storage;
  }
  static RG_FUNCTION unsigned lanes() {
    return Threads % 32 == 0 || __rg_rank_in_block() < Threads / 32 * 32 ? ~0u : (1u << Threads % 32) - 1;
  }
};

}

template <class T, int Width = 32, int = 0> struct WarpReduce {
  static_assert(Width <= 32 && (Width & (Width - 1)) == 0, "a logical warp's size must be a power of two");
  struct TempStorage {};
  RG_FUNCTION WarpReduce(TempStorage&) {}
  template <class Op> RG_FUNCTION T Reduce(T value, Op op, int valid = Width) {
    return detail::reduce_lanes<Width>(__rg_lanes(Width), value, op, valid);
  }
  RG_FUNCTION T Sum(T value, int valid = Width) { return Reduce(value, cub::Sum(), valid); }
};

template <class T, int Width = 32, int = 0> struct WarpScan {
  static_assert(Width <= 32 && (Width & (Width - 1)) == 0, "a logical warp's size must be a power of two");
  struct TempStorage {};
  RG_FUNCTION WarpScan(TempStorage&) {}
  template <class Op> RG_FUNCTION void InclusiveScan(T value, T& result, Op op) {
    result = detail::scan_lanes<Width>(__rg_lanes(Width), value, op);
  }
  RG_FUNCTION void InclusiveSum(T value, T& result) { InclusiveScan(value, result, cub::Sum()); }
  RG_FUNCTION void ExclusiveSum(T value, T& result) {
    InclusiveSum(value, value);
    T before = __rg_any::__shfl_up_sync(__rg_lanes(Width), value, 1, Width);
    result = __rg_rank_in_block() % Width == 0 ? T() : before;
  }
};

template <class T, int X, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int Y = 1, int Z = 1, int = 0>
struct BlockReduce : detail::PerWarp<T, X * Y * Z> {
  using Base = detail::PerWarp<T, X * Y * Z>;
  __device__ BlockReduce() : Base(Base::own()) {}
  __device__ BlockReduce(typename Base::TempStorage& storage) : Base(storage) {}

  template <class Op> __device__ T Reduce(T value, Op op, int valid = X * Y * Z) {
    int rank = __rg_rank_in_block();
    valid = ::min(valid, X * Y * Z);
    value = detail::reduce_lanes<32>(Base::lanes(), value, op, ::min(valid - rank / 32 * 32, 32));
    if (rank % 32 == 0) this->storage.partial[rank / 32] = value;
    __syncthreads();
    if (rank == 0) {
#pragma unroll
      for (int warp = 1; warp < Base::warps; ++warp)
        if (warp * 32 < valid) value = op(value, this->storage.partial[warp]);
    }
    return value;
  }
  template <int N, class Op> __device__ T Reduce(T (&values)[N], Op op) {
    T value = values[0];
#pragma unroll
    for (int i = 1; i < N; ++i) value = op(value, values[i]);
    return Reduce(value, op);
  }
  __device__ T Sum(T value, int valid = X * Y * Z) { return Reduce(value, cub::Sum(), valid); }
  template <int N> __device__ T Sum(T (&values)[N]) { return Reduce(values, cub::Sum()); }
};

template <class T, int X, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int Y = 1, int Z = 1, int = 0>
struct BlockScan : detail::PerWarp<T, X * Y * Z> {
  using Base = detail::PerWarp<T, X * Y * Z>;
  __device__ BlockScan() : Base(Base::own()) {}
  __device__ BlockScan(typename Base::TempStorage& storage) : Base(storage) {}

  __device__ void ExclusiveSum(T value, T& result, T& total) {
    int rank = __rg_rank_in_block();
    value = detail::scan_lanes<32>(Base::lanes(), value, cub::Sum());
    if (rank % 32 == 31 || rank == X * Y * Z - 1) this->storage.partial[rank / 32] = value;
    T before = __rg_any::__shfl_up_sync(Base::lanes(), value, 1, 32), sum = T();
    if (rank % 32 == 0) before = T();
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < Base::warps; ++warp) {
      if (warp == rank / 32) before = sum + before;
      sum = sum + this->storage.partial[warp];
    }
    result = before, total = sum;
  }
  __device__ void InclusiveSum(T value, T& result, T& total) {
    ExclusiveSum(value, result, total);
    result = result + value;
  }
  __device__ void ExclusiveSum(T value, T& result) { ExclusiveSum(value, result, value); }
  __device__ void InclusiveSum(T value, T& result) { InclusiveSum(value, result, value); }
};

}
