// What nvcc declares by itself.
#if !defined(__CUDA_RUNTIME_H__)
#error
#endif
#include <cuda.h>
struct __align__(16) Aligned { char c; };
struct __builtin_align__(8) AlsoAligned { char c; };
__constant__ float in_constant_memory;
__managed__ float managed;
__device__ __forceinline__ void inlined() { __shared__ float shared; }
__host__ __device__ __inline_hint__ void hinted() {}
__global__ void __launch_bounds__(64) __cluster_dims__(1, 1, 1) bounded(const __grid_constant__ int n) {}
__global__ void __maxnreg__(32) capped() {}
// Probes
type Aligned()
type AlsoAligned()
// MSVC's keyword, and a mark on CUDA's own declarations.
// Not compared: __forceinline __device_builtin__
// These follow nvcc's options.
// Not compared: __CUDACC_EXTENDED_LAMBDA__ __CUDACC_RELAXED_CONSTEXPR__
