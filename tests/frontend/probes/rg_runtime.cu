// These run on the host.
#include <cuda_profiler_api.h>
__device__ float symbol[2];
__global__ void kernel() {}
#define POINTER (float**)0
// Probes
type cudaMalloc(POINTER, 8)
type cudaMallocAsync(POINTER, 8, 0)
type cudaMallocManaged(POINTER, 8)
type cudaMallocHost(POINTER, 8)
type cudaHostAlloc(POINTER, 8, cudaHostAllocDefault)
type cudaHostGetDevicePointer(POINTER, out, 0)
type cudaMallocPitch(POINTER, (size_t*)0, 8, 8)
type cudaMemcpyToSymbol(symbol, out, 8)
type cudaMemcpyToSymbolAsync(symbol, out, 8)
type cudaMemcpyFromSymbol(out, symbol, 8)
type cudaMemcpyFromSymbolAsync(out, symbol, 8)
type cudaGetSymbolAddress((void**)0, symbol)
type cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 8)
type cudaFuncSetCacheConfig(kernel, cudaFuncCachePreferL1)
// @fact: multiProcessorCount, maxThreadsPerBlock, warpSize, sharedMemPerBlock, maxThreadsDim[0], maxGridSize[2]
type +probe::any<struct cudaDeviceProp>().@fact
type tex1Dfetch<float>(cudaTextureObject_t(), i)
type tex1D<float>(cudaTextureObject_t(), f)
type tex2D<float4>(cudaTextureObject_t(), f, f)
type tex3D<float>(cudaTextureObject_t(), f, f, f)
type tex2DLod<float>(cudaTextureObject_t(), f, f, f)
type tex2DLayered<float>(cudaTextureObject_t(), f, f, i)
// A run has one stream and its own events, and knows only some of a device's properties.
// Not compared: cudaStreamPerThread cudaStreamLegacy CUstream_st CUevent_st cudaDeviceProp
// Clang's way to launch, and what CUDA 13 has dropped or changed.
// Not compared: cudaConfigureCall __cudaPushCallConfiguration cudaThreadSynchronize cudaMemPrefetchAsync
