// Thread indices, barriers, warp operations, atomics, and loads and stores with a cache hint.
#pragma once

extern const __device__ uint3 threadIdx, blockIdx;
extern const __device__ dim3 blockDim, gridDim;
constexpr int warpSize = 32;

extern "C" __attribute__((annotate("intrinsic"))) __device__ void __syncthreads();  // clang knows it, for the device only
RG_INTRINSIC void __syncwarp(unsigned mask = 0xffffffff), __nanosleep(unsigned);
RG_INTRINSIC int __syncthreads_and(int), __syncthreads_or(int), __syncthreads_count(int);
RG_FUNCTION void __barrier_sync(unsigned) { __syncthreads(); }  // with no count, each barrier is for the whole block
RG_INTRINSIC void __threadfence(), __threadfence_block(), __threadfence_system();
// These only order a launch against its neighbours, which ours never overlap.
RG_FUNCTION void cudaGridDependencySynchronize() {}
RG_FUNCTION void cudaTriggerProgrammaticLaunchCompletion() {}
RG_INTRINSIC unsigned __activemask(), __ballot_sync(unsigned mask, int predicate);
RG_FUNCTION int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
RG_FUNCTION int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }
RG_FUNCTION int __uni_sync(unsigned mask, int predicate) { return __all_sync(mask, predicate) | !__any_sync(mask, predicate); }

#define RG_SHUFFLES(T)                                                                                       \
  RG_INTRINSIC T __shfl_sync(unsigned mask, T, int lane, int width = 32);                                    \
  RG_INTRINSIC T __shfl_up_sync(unsigned mask, T, unsigned delta, int width = 32);                           \
  RG_INTRINSIC T __shfl_down_sync(unsigned mask, T, unsigned delta, int width = 32);                         \
  RG_INTRINSIC T __shfl_xor_sync(unsigned mask, T, int lane_mask, int width = 32);
#define RG_WARP(T) RG_SHUFFLES(T) RG_INTRINSIC unsigned __match_any_sync(unsigned mask, T);
RG_WARP(int) RG_WARP(unsigned) RG_WARP(long) RG_WARP(unsigned long) RG_WARP(long long) RG_WARP(unsigned long long)
RG_WARP(float) RG_WARP(double)
#undef RG_WARP

namespace __rg_any {  // an object of any type goes scalar by scalar
template <class T> RG_INTRINSIC T __shfl_sync(unsigned mask, T, int lane, int width);
template <class T> RG_INTRINSIC T __shfl_up_sync(unsigned mask, T, unsigned delta, int width);
template <class T> RG_INTRINSIC T __shfl_down_sync(unsigned mask, T, unsigned delta, int width);
template <class T> RG_INTRINSIC T __shfl_xor_sync(unsigned mask, T, int lane_mask, int width);
}

RG_FUNCTION unsigned __rg_rank_in_block() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
// The lanes of this thread's group, where a warp is cut into groups of `size`.
RG_FUNCTION unsigned __rg_lanes(unsigned size) {
  return size == 32 ? ~0u : ((1u << size) - 1) << (__rg_rank_in_block() % 32 / size * size);
}

template <class T> RG_FUNCTION unsigned __match_all_sync(unsigned mask, T value, int* all) {
  *all = __all_sync(mask, __match_any_sync(mask, value) == __ballot_sync(mask, 1));
  return *all ? mask : 0;
}

// The forms from before Volta, which took the whole warp.
template <class T> RG_FUNCTION T __shfl(T v, int lane, int width = 32) { return __shfl_sync(~0u, v, lane, width); }
template <class T> RG_FUNCTION T __shfl_up(T v, unsigned by, int width = 32) { return __shfl_up_sync(~0u, v, by, width); }
template <class T> RG_FUNCTION T __shfl_down(T v, unsigned by, int width = 32) { return __shfl_down_sync(~0u, v, by, width); }
template <class T> RG_FUNCTION T __shfl_xor(T v, int by, int width = 32) { return __shfl_xor_sync(~0u, v, by, width); }

RG_INTRINSIC int __reduce_add_sync(unsigned, int), __reduce_min_sync(unsigned, int), __reduce_max_sync(unsigned, int);
RG_INTRINSIC unsigned __reduce_add_sync(unsigned, unsigned), __reduce_min_sync(unsigned, unsigned);
RG_INTRINSIC unsigned __reduce_max_sync(unsigned, unsigned), __reduce_and_sync(unsigned, unsigned);
RG_INTRINSIC unsigned __reduce_or_sync(unsigned, unsigned), __reduce_xor_sync(unsigned, unsigned);

#define RG_ADDING(T, scope)                            \
  RG_INTRINSIC T atomicAdd##scope(T*, T);              \
  template <class = void> RG_FUNCTION T atomicSub##scope(T* address, T value) { return atomicAdd##scope(address, -value); }
#define RG_BITWISE(T, scope)                                                                       \
  RG_INTRINSIC T atomicExch##scope(T*, T), atomicMin##scope(T*, T), atomicMax##scope(T*, T);       \
  RG_INTRINSIC T atomicAnd##scope(T*, T), atomicOr##scope(T*, T), atomicXor##scope(T*, T), atomicCAS##scope(T*, T, T);
#define RG_ATOMICS(scope)                                                                                         \
  RG_ADDING(int, scope) RG_ADDING(unsigned, scope) RG_ADDING(unsigned long long, scope)                           \
  RG_ADDING(float, scope) RG_ADDING(double, scope)                                                                \
  RG_BITWISE(int, scope) RG_BITWISE(unsigned, scope) RG_BITWISE(unsigned long long, scope)                        \
  RG_INTRINSIC long long atomicMin##scope(long long*, long long), atomicMax##scope(long long*, long long);        \
  RG_INTRINSIC unsigned atomicInc##scope(unsigned*, unsigned), atomicDec##scope(unsigned*, unsigned);             \
  RG_INTRINSIC float atomicExch##scope(float*, float);
RG_ATOMICS() RG_ATOMICS(_block) RG_ATOMICS(_system)
#undef RG_ADDING
#undef RG_BITWISE
#undef RG_ATOMICS

RG_INTRINSIC unsigned short atomicCAS(unsigned short*, unsigned short, unsigned short);
template <class = void> RG_FUNCTION float2 atomicAdd(float2* p, float2 v) { return {atomicAdd(&p->x, v.x), atomicAdd(&p->y, v.y)}; }
template <class = void> RG_FUNCTION float4 atomicAdd(float4* p, float4 v) {
  return {atomicAdd(&p->x, v.x), atomicAdd(&p->y, v.y), atomicAdd(&p->z, v.z), atomicAdd(&p->w, v.w)};
}

#define RG_LOAD(name) template <class T> RG_INTRINSIC T name(const T*);
#define RG_STORE(name) template <class T> RG_INTRINSIC void name(T*, typename __rg_if<true, T>::type);
RG_LOAD(__ldg) RG_LOAD(__ldca) RG_LOAD(__ldcg) RG_LOAD(__ldcs) RG_LOAD(__ldlu) RG_LOAD(__ldcv)
RG_STORE(__stwb) RG_STORE(__stcg) RG_STORE(__stcs) RG_STORE(__stwt)
#undef RG_LOAD
#undef RG_STORE

// The inline PTX that takes such an address is given the pointer again, so any number that stands for it will do.
RG_INTRINSIC unsigned __isGlobal(const void*), __isShared(const void*), __isLocal(const void*);
RG_FUNCTION size_t __cvta_generic_to_shared(const void* pointer) { return (size_t)pointer; }
