// CUB's loads, stores, reductions and scans. As in CUB, only the first thread has a reduction's result.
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
#define RG_ARRANGEMENTS(X) X##_DIRECT, X##_STRIPED, X##_VECTORIZE, X##_TRANSPOSE, X##_WARP_TRANSPOSE, X##_WARP_TRANSPOSE_TIMESLICED
enum BlockLoadAlgorithm { RG_ARRANGEMENTS(BLOCK_LOAD) };
enum BlockStoreAlgorithm { RG_ARRANGEMENTS(BLOCK_STORE) };
#undef RG_ARRANGEMENTS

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

// Each thread moves its own items: the algorithms that transpose differ only in speed.
template <int Threads, int Items, int How> struct Arranged {
  struct alignas(How < BLOCK_LOAD_TRANSPOSE ? 1 : 16) TempStorage {};  // what a caller puts after it stays aligned
  RG_FUNCTION Arranged() {}
  RG_FUNCTION Arranged(TempStorage&) {}
  template <class Move> static RG_FUNCTION void each(Move move) {
    int rank = __rg_rank_in_block();
#pragma unroll
    for (int i = 0; i < Items; ++i) move(i, How == BLOCK_LOAD_STRIPED ? i * Threads + rank : rank * Items + i);
  }
};

// One value for each warp of a block of `Threads`, and `Spare` more.
template <class T, int Threads, int Spare = 0> struct PerWarp {
  static constexpr int warps = (Threads + 31) / 32;
  struct Trivial { T partial[warps + Spare]; };  // which a caller may put in a union
  union Unmade { T partial[warps + Spare]; RG_FUNCTION Unmade() {} };  // `T` may have constructors and still be __shared__
  using TempStorage = std::conditional_t<__is_trivially_constructible(T), Trivial, Unmade>;
  TempStorage& storage;
  __device__ PerWarp() : storage(own()) {}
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

template <class T, int X, int Items, BlockLoadAlgorithm How = BLOCK_LOAD_DIRECT, int Y = 1, int Z = 1, int = 0>
struct BlockLoad : detail::Arranged<X * Y * Z, Items, How> {
  using detail::Arranged<X * Y * Z, Items, How>::Arranged;
  template <class In> RG_FUNCTION void Load(In in, T (&items)[Items]) { this->each([&](int i, int at) { items[i] = in[at]; }); }
  template <class In> RG_FUNCTION void Load(In in, T (&items)[Items], int valid) {
    this->each([&](int i, int at) { if (at < valid) items[i] = in[at]; });
  }
  template <class In, class Default> RG_FUNCTION void Load(In in, T (&items)[Items], int valid, Default beyond) {
    this->each([&](int i, int) { items[i] = beyond; });
    Load(in, items, valid);
  }
};

template <class T, int X, int Items, BlockStoreAlgorithm How = BLOCK_STORE_DIRECT, int Y = 1, int Z = 1, int = 0>
struct BlockStore : detail::Arranged<X * Y * Z, Items, How> {
  using detail::Arranged<X * Y * Z, Items, How>::Arranged;
  template <class Out> RG_FUNCTION void Store(Out out, T (&items)[Items]) { this->each([&](int i, int at) { out[at] = items[i]; }); }
  template <class Out> RG_FUNCTION void Store(Out out, T (&items)[Items], int valid) {
    this->each([&](int i, int at) { if (at < valid) out[at] = items[i]; });
  }
};

template <class T, int Width = 32, int = 0> struct WarpReduce {
  static_assert(Width <= 32 && (Width & (Width - 1)) == 0, "a logical warp's size must be a power of two");
  struct TempStorage {};
  RG_FUNCTION WarpReduce(TempStorage&) {}
  template <class Op> RG_FUNCTION T Reduce(T value, Op op, int valid = Width) {
    return detail::reduce_lanes<Width>(__rg_lanes(Width), value, op, valid);
  }
  RG_FUNCTION T Sum(T value, int valid = Width) { return Reduce(value, cub::Sum(), valid); }

  // The first lane of each segment gets its result.
  template <class Flag, class Op> RG_FUNCTION T TailSegmentedReduce(T value, Flag is_last, Op op) { return segments(value, later(is_last), op); }
  template <class Flag, class Op> RG_FUNCTION T HeadSegmentedReduce(T value, Flag is_first, Op op) { return segments(value, later(is_first) >> 1, op); }
  template <class Flag> RG_FUNCTION T TailSegmentedSum(T value, Flag is_last) { return TailSegmentedReduce(value, is_last, cub::Sum()); }
  template <class Flag> RG_FUNCTION T HeadSegmentedSum(T value, Flag is_first) { return HeadSegmentedReduce(value, is_first, cub::Sum()); }

 private:
  // The flags from this lane on.
  static RG_FUNCTION unsigned later(bool flag) { return __ballot_sync(__rg_lanes(Width), flag) >> __rg_rank_in_block() % 32; }
  template <class Op> static RG_FUNCTION T segments(T value, unsigned ends, Op op) {
    const int followers = __ffs(ends | 1u << (Width - 1 - __rg_rank_in_block() % Width)) - 1;
#pragma unroll
    for (int by = 1; by < Width; by *= 2) {
      const T next = __rg_any::__shfl_down_sync(__rg_lanes(Width), value, by, Width);
      if (by <= followers) value = op(value, next);
    }
    return value;
  }
};

template <class T, int X, int Items, bool = false, int Y = 1, int Z = 1, int = 0> class BlockExchange {
 public:
  struct alignas(16) TempStorage { T __rg_items[X * Y * Z * Items]; };
  __device__ BlockExchange(TempStorage& storage) : storage(storage) {}

#define RG_EXCHANGE(name, from, to)                                                                                 \
  template <class Out> __device__ void name(const T (&in)[Items], Out (&out)[Items]) { exchange<from, to>(in, out); } \
  __device__ void name(T (&items)[Items]) { exchange<from, to>(items, items); }
  RG_EXCHANGE(StripedToBlocked, X * Y * Z, 1) RG_EXCHANGE(BlockedToStriped, 1, X * Y * Z)
  RG_EXCHANGE(WarpStripedToBlocked, warp, 1) RG_EXCHANGE(BlockedToWarpStriped, 1, warp)
#undef RG_EXCHANGE

 private:
  static constexpr int warp = X * Y * Z < 32 ? X * Y * Z : 32;

  // Runs of `stripe` threads take turns.
  template <int stripe> __device__ T& place(int item) {
    const int rank = __rg_rank_in_block();
    return storage.__rg_items[(rank / stripe * Items + item) * stripe + rank % stripe];
  }
  template <int from, int to, class Out> __device__ void exchange(const T (&in)[Items], Out (&out)[Items]) {
#pragma unroll
    for (int item = 0; item < Items; ++item) place<from>(item) = in[item];
    from * to <= 32 && warp < X * Y * Z ? __syncwarp() : __syncthreads();
#pragma unroll
    for (int item = 0; item < Items; ++item) out[item] = place<to>(item);
  }

  TempStorage& storage;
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
  using Base::Base;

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
struct BlockScan : detail::PerWarp<T, X * Y * Z, 1> {
  using Base = detail::PerWarp<T, X * Y * Z, 1>;
  using Base::Base;

  // `in` and `out` are items or arrays of them. `last` takes the block's total, or is a functor that turns it into a prefix.
#define RG_SCAN(name, ...) template <class In, class Out, class Op = cub::Sum, class Last = T> __device__ void name(const In& in, Out& out, __VA_ARGS__)
  RG_SCAN(InclusiveScan, Op op, Last&& last = T()) { scan<true>(in, out, op, last, false, T()); }
  RG_SCAN(InclusiveSum, Last&& last = T()) { scan<true>(in, out, Op(), last, false, T()); }
  RG_SCAN(ExclusiveScan, T start, Op op, Last&& last = T()) { scan<false>(in, out, op, last, true, start); }
  RG_SCAN(ExclusiveScan, Op op, Last& last) { scan<false>(in, out, op, last, false, T()); }
  RG_SCAN(ExclusiveSum, Last&& last = T()) { scan<false>(in, out, Op(), last, true, T()); }
#undef RG_SCAN

 private:
  template <bool inclusive, class In, class Out, class Op, class Last>
  __device__ void scan(const In& in, Out& out, Op op, Last& last, bool has_start, T start) {
    static_assert(__is_same(std::remove_extent_t<Out>, T), "a scan's results must have its own type");
    constexpr int count = sizeof(Out) / sizeof(T);
    const int rank = __rg_rank_in_block();
    T items[count], (&partial)[Base::warps + 1] = this->storage.partial;
#pragma unroll
    for (int i = 0; i < count; ++i)
      if constexpr (std::is_array_v<In>) items[i] = in[i];
      else items[i] = in;
    T own = items[0];
#pragma unroll
    for (int i = 1; i < count; ++i) own = op(own, items[i]);
    own = detail::scan_lanes<32>(Base::lanes(), own, op);
    if (rank % 32 == 31 || rank == X * Y * Z - 1) partial[rank / 32] = own;
    T before = __rg_any::__shfl_up_sync(Base::lanes(), own, 1, 32);
    __syncthreads();
    T total = partial[0];
#pragma unroll
    for (int warp = 1; warp < Base::warps; ++warp) {
      if (warp == rank / 32) before = rank % 32 ? T(op(total, before)) : total;
      total = op(total, partial[warp]);
    }
    if constexpr (__is_same(Last, T)) {
      last = total;
    } else {  // as in CUB, the first warp calls it, and its first lane's result counts
      if (rank < 32) start = last(total);
      if (rank == 0) partial[Base::warps] = start;
      __syncthreads();
      start = partial[Base::warps], has_start = true;
    }
    if (has_start) before = rank ? T(op(start, before)) : start;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const T after = i || rank || has_start ? T(op(before, items[i])) : items[i];
      reinterpret_cast<T*>(&out)[i] = inclusive ? after : before, before = after;
    }
  }
};

}
