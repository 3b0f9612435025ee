#define RANK int(threadIdx.x)
__device__ unsigned* own_cell() {
  __shared__ unsigned cells[64];
  cells[RANK] = RANK;
  return cells + RANK;
}
// Probes
// @launch: threadIdx, blockIdx, blockDim, gridDim
type +@launch.x
type +warpSize
// @shuffle: __shfl_sync, __shfl_up_sync, __shfl_down_sync, __shfl_xor_sync
// @x: f, d, i, u, l, short(i), true
type @shuffle(~0u, @x, 1)
// @width: 32, 8
{ return @shuffle(~0u, RANK, 3, @width); }
// @vote: __any_sync, __all_sync, __uni_sync, __ballot_sync, __match_any_sync, __reduce_add_sync, __reduce_min_sync, __reduce_max_sync
{ return @vote(~0u, RANK / 40); }
{ int all; unsigned lanes = __match_all_sync(~0u, RANK / 40, &all); return make_uint2(lanes, all); }
// @barrier: __syncthreads_and, __syncthreads_or, __syncthreads_count
{ return @barrier(RANK % 3); }
// @T: int, unsigned, unsigned long long, float, double, float2, float4
// @scope: atomicAdd, atomicSub, atomicSub_block, atomicSub_system
type @scope((@T*)0, @T())
// @atomic: atomicAdd, atomicSub, atomicExch, atomicMin, atomicMax, atomicInc, atomicDec, atomicAnd, atomicOr, atomicXor
{ unsigned *cell = own_cell(), old = @atomic(cell, u); return make_uint2(old, *cell); }
// @load: __ldg, __ldca, __ldcg, __ldcs, __ldlu, __ldcv
type @load((const @T*)0)
// @store: __stwb, __stcg, __stcs, __stwt
type @store((@T*)0, @T())
// Gone since Volta.
// Not compared: __shfl __shfl_up __shfl_down __shfl_xor
