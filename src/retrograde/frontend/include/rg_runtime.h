// Enough of CUDA's runtime for the host code beside a kernel to parse, and to be refused clearly if it is reached.
#pragma once

typedef enum cudaError { cudaSuccess } cudaError_t;
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
typedef unsigned long long cudaTextureObject_t, cudaSurfaceObject_t;
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };

// Clang turns `<<<...>>>` into a call of one of these.
extern "C" cudaError_t cudaConfigureCall(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = 0);
extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, void* stream = 0);

template <class T> cudaError_t cudaMalloc(T**, size_t);
template <class T> cudaError_t cudaMallocManaged(T**, size_t, unsigned flags = 1);
template <class T> cudaError_t cudaMemcpyToSymbol(T&, const void*, size_t, size_t = 0, cudaMemcpyKind = cudaMemcpyDefault);
cudaError_t cudaFree(void*), cudaMemset(void*, int, size_t), cudaMemcpy(void*, const void*, size_t, cudaMemcpyKind);
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t = 0);
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t = 0);
cudaError_t cudaDeviceSynchronize(), cudaStreamSynchronize(cudaStream_t), cudaGetLastError(), cudaPeekAtLastError();
const char* cudaGetErrorString(cudaError_t);

#define RG_TEXTURE(name) \
  template <class T, class... Coordinates> RG_REFUSED("textures cannot be passed; read from an array") T name(cudaTextureObject_t, Coordinates...);
RG_TEXTURE(tex1Dfetch) RG_TEXTURE(tex1D) RG_TEXTURE(tex2D) RG_TEXTURE(tex3D) RG_TEXTURE(tex2DLod) RG_TEXTURE(tex2DLayered)
#undef RG_TEXTURE
