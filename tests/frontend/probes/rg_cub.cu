#include <cub/block/block_exchange.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
#define RANK int(threadIdx.x)
using Pair = cub::KeyValuePair<int, float>;
struct Last { __device__ int operator()(int, int b) const { return b; } };

struct First { __device__ int operator()(int a, int) const { return a; } };
struct Running {
  int sum;
  __device__ int operator()(int total) { return (sum += total) - total; }
};
__device__ int* numbered() {
  __shared__ int cells[128];
  __syncthreads();
  cells[RANK] = RANK, cells[64 + RANK] = 64 + RANK;
  __syncthreads();
  return cells;
}

// A collective, on storage of its own.
template <class Collective, int Groups = 1> __device__ Collective on_storage() {
  __shared__ typename Collective::TempStorage storage[Groups];
  __syncthreads();
  return Collective(storage[RANK * Groups / 64]);
}
// Only the first thread of each group has a reduction's result.
template <class T> __device__ T in_first(int width, T total) { return RANK % width ? T() : total; }
// Probes
type Pair()
type cub::KeyValuePair<char, double>()
// @pick: ArgMax, ArgMin
// @other: Pair(1,f), Pair(9,f), Pair(1,f2), Pair(1,NAN)
{ Pair a(i, f), b = @other, picked = cub::@pick()(a, b); return make_float2(picked.key, picked.value); }
// @by: BLOCK_REDUCE_WARP_REDUCTIONS, BLOCK_REDUCE_RAKING
in_first(64, on_storage<cub::BlockReduce<float, 64, cub::@by>>().Sum(RANK * f))
in_first(64, on_storage<cub::BlockReduce<int, 64, cub::@by>>().Sum(RANK * f))
in_first(64, on_storage<cub::BlockReduce<int, 64, cub::@by>>().Sum(RANK, 41))
in_first(64, on_storage<cub::BlockReduce<int, 64, cub::@by>>().Reduce(RANK, Last(), 41))
{ int items[] = {RANK, i}; return in_first(64, on_storage<cub::BlockReduce<int, 64>>().Sum(items)); }
// @N: 32, 8
in_first(@N, on_storage<cub::WarpReduce<int, @N>, 64 / @N>().Sum(RANK))
in_first(@N, on_storage<cub::WarpReduce<int, @N>, 64 / @N>().Reduce(RANK, Last(), 5))
// @segmented: HeadSegmentedSum(RANK,RANK%4==0), TailSegmentedSum(RANK,RANK%4==3), HeadSegmentedReduce(RANK,RANK%4==0,Last()), TailSegmentedReduce(RANK,RANK%4==3,Last())
in_first(4, on_storage<cub::WarpReduce<int, @N>, 64 / @N>().@segmented)
// @exchange: StripedToBlocked, BlockedToStriped, WarpStripedToBlocked, BlockedToWarpStriped
{ int in[] = {RANK, 64 + RANK}, out[2]; on_storage<cub::BlockExchange<int, 64, 2>, 1>().@exchange(in, out); return make_int2(out[0], out[1]); }
// @scan: InclusiveSum, ExclusiveSum
{ int sum; on_storage<cub::WarpScan<int, @N>, 64 / @N>().@scan(RANK, sum); return sum; }
{ int last; on_storage<cub::WarpScan<int, @N>, 64 / @N>().InclusiveScan(RANK, last, Last()); return last; }
{ int sum, total; on_storage<cub::BlockScan<int, 64>>().@scan(RANK, sum, total); return make_int2(sum, total); }
{ int sum = RANK; on_storage<cub::BlockScan<int, 64>>().@scan(sum, sum); return sum; }
{ int v[] = {RANK, i}; Running r{9}; on_storage<cub::BlockScan<int, 64>>().@scan(v, v, r); return make_int3(v[0], v[1], in_first(64, r.sum)); }
// @op: First, Last
{ int v[] = {RANK + 1, i}, total; on_storage<cub::BlockScan<int, 64>>().InclusiveScan(v, v, @op(), total); return make_int3(v[0], v[1], total); }
{ int v[] = {RANK + 1, i}; @op op; on_storage<cub::BlockScan<int, 64>>().ExclusiveScan(v, v, i2, op); return make_int2(v[0], v[1]); }
{ int v = RANK; Running r{9}; on_storage<cub::BlockScan<int, 64>>().ExclusiveScan(v, v, @op(), r); return v; }
// @how: DIRECT, STRIPED, VECTORIZE, TRANSPOSE, WARP_TRANSPOSE, WARP_TRANSPOSE_TIMESLICED
{ int v[2]; on_storage<cub::BlockLoad<int, 64, 2, cub::BLOCK_LOAD_@how>>().Load(numbered(), v, 101, -1); return make_int2(v[0], v[1]); }
{ int v[] = {-RANK, i}, *to = numbered(); on_storage<cub::BlockStore<int, 64, 2, cub::BLOCK_STORE_@how>>().Store(to, v, 101); __syncthreads(); return make_int2(to[RANK], to[64 + RANK]); }
// A caller may give dynamic shared memory of the real size, so ours must fit in it.
// @Collective: BlockReduce, BlockScan
sizeof(cub::@Collective<double, 96>::TempStorage) >= 3 * sizeof(double)
// CUB 3 has dropped these names for cuda::std::plus<>, cuda::maximum<> and cuda::minimum<>.
// Not compared: Sum Max Min
// The stand-in's own.
// Not compared: Base
