// What nvcc declares before the first line of every file. The parser reads this in place of the CUDA toolkit.
//
// A function with no body here is one of three things: RG_LIBRARY, a pure function of scalars that keeps its name in
// the generated code; RG_INTRINSIC, which the front end lowers itself; or neither, which parses but is refused if reached.
#pragma once
#pragma clang system_header

#define __CUDACC__ 1
#define __NVCC__ 1
// These hold where there is no nvcc to ask: see macros.py.
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __CUDACC_RELAXED_CONSTEXPR__ 1
#define __CUDACC_EXTENDED_LAMBDA__ 1
#define CUDA_VERSION 13000
#define CUDART_VERSION 13000
#define __CUDA_RUNTIME_H__

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __managed__ __device__
#define __forceinline__ __inline__
#define __forceinline __inline__
#define __inline_hint__
#define __grid_constant__
#define __device_builtin__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __cluster_dims__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)

#define RG_FUNCTION __host__ __device__ inline
#define RG_LIBRARY __attribute__((annotate("library"))) __host__ __device__
#define RG_INTRINSIC __attribute__((annotate("intrinsic"))) __host__ __device__
#define RG_REFUSED(reason) __attribute__((annotate(reason))) __host__ __device__
#define RG_LAYOUT(kind) __attribute__((annotate(#kind)))

extern "C++" {  // one node of the tree, which is quick to pass over

template <class T> using __rg_type = T;
template <bool, class T = void> struct __rg_if {};
template <class T> struct __rg_if<true, T> { using type = T; };
template <class To, class From> RG_INTRINSIC To __rg_bitcast(From);

#include "rg_c_library.h"
#include "rg_vectors.h"
#include "rg_math.h"
#include "rg_threads.h"
#include "rg_runtime.h"

}
