// The reductions that generated kernels call by name. A kernel's text holds each paragraph that it needs.
#pragma once

#ifndef RG_WARP_SUM
#define RG_WARP_SUM
// The sum over a warp, for every lane. Lanes that are `first` apart are added first, and those `last` apart last.
template <int first = 16, int last = 1, class T>
__device__ __forceinline__ T rg_warp_sum(T v, bool active = true) {
  const T other = __shfl_xor_sync(0xffffffffu, v, first);
  v = active ? v + other : T(0);
  if constexpr (first == last) return v;
  else return rg_warp_sum<(first > last ? first / 2 : first * 2), last>(v, active);
}
#endif

#ifndef RG_WARP_SUM_DOWN
#define RG_WARP_SUM_DOWN
// The sum over a warp, for its first lane.
template <int first = 16, int last = 1, class T>
__device__ __forceinline__ T rg_warp_sum_down(T v, bool active = true) {
  const T other = __shfl_down_sync(0xffffffffu, v, first);
  v = active ? v + other : T(0);
  if constexpr (first == last) return v;
  else return rg_warp_sum_down<(first > last ? first / 2 : first * 2), last>(v, active);
}
#endif

#ifndef RG_BLOCK_SUMS
#define RG_BLOCK_SUMS
// Gives thread 0 the sum of each of `v` over a block of whole warps. `each_thread` is for lanes that may arrive apart.
template <bool each_thread = false, class T, int count>
__device__ __forceinline__ void rg_block_sums(T (&v)[count], T* warp_sums, unsigned rank, unsigned threads) {
  const unsigned warp = rank / 32, lane = rank % 32;
#pragma unroll
  for (int i = 0; i < count; ++i) v[i] = rg_warp_sum(v[i]);
  if (lane == 0) {
#pragma unroll
    for (int i = 0; i < count; ++i) warp_sums[32 * i + warp] = v[i];
  }
  if constexpr (each_thread) __barrier_sync(0);
  else __syncthreads();
  if (__ballot_sync(0xffffffffu, warp == 0) == 0) return;  // a vote shows the compiler that the warp stays together
#pragma unroll
  for (int i = 0; i < count; ++i) v[i] = rg_warp_sum(lane * 32 < threads ? warp_sums[32 * i + lane] : T(0));
}
#endif
