// CUDA's runtime, in terms of a few calls that the front end lowers itself (host_calls.py).
//
// A run puts all work on one stream, in program order, which every use of streams and events allows. A call that
// fails ends the run, so each gives cudaSuccess.
#pragma once

typedef enum cudaError {
  cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation, cudaErrorNoDevice = 100, cudaErrorNotReady = 600
} cudaError_t;
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st { double time; }* cudaEvent_t;
typedef unsigned long long cudaTextureObject_t, cudaSurfaceObject_t;
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum {
  cudaStreamDefault, cudaStreamNonBlocking, cudaEventDefault = 0, cudaEventBlockingSync, cudaEventDisableTiming,
  cudaHostAllocDefault = 0, cudaHostAllocPortable, cudaHostAllocMapped, cudaHostAllocWriteCombined = 4,
  cudaHostRegisterDefault = 0, cudaMemAttachGlobal = 1, cudaCpuDeviceId = -1
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8, cudaFuncAttributePreferredSharedMemoryCarveout };
enum cudaFuncCache { cudaFuncCachePreferNone, cudaFuncCachePreferShared, cudaFuncCachePreferL1, cudaFuncCachePreferEqual };
enum cudaDeviceAttr {
  cudaDevAttrMaxThreadsPerBlock = 1, cudaDevAttrMaxSharedMemoryPerBlock = 8, cudaDevAttrWarpSize = 10, cudaDevAttrMultiProcessorCount = 16
};
struct cudaDeviceProp {
  int multiProcessorCount, maxThreadsPerBlock = 1024, warpSize = 32;
  size_t sharedMemPerBlock = 48 << 10;
  int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {2147483647, 65535, 65535};
};
#define cudaStreamPerThread ((cudaStream_t)0)
#define cudaStreamLegacy ((cudaStream_t)0)

// Clang turns `<<<...>>>` into a call of one of these.
extern "C" cudaError_t cudaConfigureCall(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = 0);
extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, void* stream = 0);

void *__rg_allocate_on_device(size_t), *__rg_allocate_managed(size_t);
void __rg_copy(void*, const void*, size_t), __rg_fill(void*, int, size_t), __rg_fail(const char*);
void __rg_on_device(const void*);  // says where an argument must be, which picks the back end
void __rg_events_are_timed();      // without this, __rg_event_time need not wait for the device
double __rg_milliseconds(), __rg_event_time();
int __rg_processors();

#define RG_CALL(name, parameters, ...) inline cudaError_t name parameters { __VA_ARGS__; return cudaSuccess; }

template <class T> RG_CALL(cudaMalloc, (T** made, size_t bytes), *made = (T*)__rg_allocate_on_device(bytes))
template <class T> RG_CALL(cudaMallocAsync, (T** made, size_t bytes, cudaStream_t), cudaMalloc(made, bytes))
template <class T> RG_CALL(cudaMallocManaged, (T** made, size_t bytes, unsigned = 1), *made = (T*)__rg_allocate_managed(bytes))
template <class T> RG_CALL(cudaMallocHost, (T** made, size_t bytes, unsigned = 0), cudaMallocManaged(made, bytes))
template <class T> RG_CALL(cudaHostAlloc, (T** made, size_t bytes, unsigned), cudaMallocManaged(made, bytes))
template <class T> RG_CALL(cudaHostGetDevicePointer, (T** made, void* host, unsigned), *made = (T*)host)
template <class T> RG_CALL(cudaMallocPitch, (T** made, size_t* pitch, size_t width, size_t height),
                           cudaMalloc(made, (*pitch = (width + 511) / 512 * 512) * height))
RG_CALL(cudaFree, (void* memory), __rg_on_device(memory), free(memory))
RG_CALL(cudaFreeAsync, (void* memory, cudaStream_t), cudaFree(memory))
RG_CALL(cudaFreeHost, (void* memory), free(memory))

RG_CALL(cudaMemset, (void* to, int byte, size_t bytes), __rg_on_device(to), __rg_fill(to, byte, bytes))
RG_CALL(cudaMemsetAsync, (void* to, int byte, size_t bytes, cudaStream_t = 0), cudaMemset(to, byte, bytes))
RG_CALL(cudaMemcpy, (void* to, const void* from, size_t bytes, cudaMemcpyKind kind),
        if (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice) __rg_on_device(to);
        if (kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice) __rg_on_device(from);
        __rg_copy(to, from, bytes))
RG_CALL(cudaMemcpyAsync, (void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t = 0), cudaMemcpy(to, from, bytes, kind))
RG_CALL(cudaMemcpy2D, (void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind kind),
        for (size_t row = 0; row < height; ++row) cudaMemcpy((char*)to + row * to_pitch, (const char*)from + row * from_pitch, width, kind))
RG_CALL(cudaMemcpy2DAsync, (void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t = 0),
        cudaMemcpy2D(to, to_pitch, from, from_pitch, width, height, kind))
RG_CALL(cudaMemset2D, (void* to, size_t pitch, int byte, size_t width, size_t height),
        for (size_t row = 0; row < height; ++row) cudaMemset((char*)to + row * pitch, byte, width))
template <class T> RG_CALL(cudaMemcpyToSymbol, (T& symbol, const void* from, size_t bytes, size_t offset = 0, cudaMemcpyKind = cudaMemcpyDefault),
                           __rg_copy((char*)&symbol + offset, from, bytes))
template <class T> RG_CALL(cudaMemcpyFromSymbol, (void* to, T& symbol, size_t bytes, size_t offset = 0, cudaMemcpyKind = cudaMemcpyDefault),
                           __rg_copy(to, (const char*)&symbol + offset, bytes))
template <class T> RG_CALL(cudaMemcpyToSymbolAsync, (T& symbol, const void* from, size_t bytes, size_t offset = 0, cudaMemcpyKind = cudaMemcpyDefault, cudaStream_t = 0),
                           cudaMemcpyToSymbol(symbol, from, bytes, offset))
template <class T> RG_CALL(cudaMemcpyFromSymbolAsync, (void* to, T& symbol, size_t bytes, size_t offset = 0, cudaMemcpyKind = cudaMemcpyDefault, cudaStream_t = 0),
                           cudaMemcpyFromSymbol(to, symbol, bytes, offset))
template <class T> RG_CALL(cudaGetSymbolAddress, (void** address, T& symbol), *address = (void*)&symbol)
RG_CALL(cudaHostRegister, (void*, size_t, unsigned)) RG_CALL(cudaHostUnregister, (void*))
RG_CALL(cudaProfilerStart, ()) RG_CALL(cudaProfilerStop, ())
RG_CALL(cudaMemPrefetchAsync, (const void*, size_t, int, cudaStream_t = 0))

RG_CALL(cudaDeviceSynchronize, ()) RG_CALL(cudaThreadSynchronize, ()) RG_CALL(cudaDeviceReset, ())
RG_CALL(cudaGetLastError, ()) RG_CALL(cudaPeekAtLastError, ())
inline const char* cudaGetErrorString(cudaError_t error) { return error ? (const char*)"unknown error" : "no error"; }
inline const char* cudaGetErrorName(cudaError_t error) { return error ? (const char*)"cudaErrorUnknown" : "cudaSuccess"; }

RG_CALL(cudaStreamCreate, (cudaStream_t* made), *made = nullptr)
RG_CALL(cudaStreamCreateWithFlags, (cudaStream_t* made, unsigned), *made = nullptr)
RG_CALL(cudaStreamCreateWithPriority, (cudaStream_t* made, unsigned, int), *made = nullptr)
RG_CALL(cudaStreamDestroy, (cudaStream_t)) RG_CALL(cudaStreamSynchronize, (cudaStream_t)) RG_CALL(cudaStreamQuery, (cudaStream_t))
RG_CALL(cudaStreamWaitEvent, (cudaStream_t, cudaEvent_t, unsigned = 0))
RG_CALL(cudaEventCreate, (cudaEvent_t* made, unsigned = 0), *made = (cudaEvent_t)malloc(sizeof(CUevent_st)))
RG_CALL(cudaEventCreateWithFlags, (cudaEvent_t* made, unsigned), cudaEventCreate(made))
RG_CALL(cudaEventRecord, (cudaEvent_t event, cudaStream_t = 0), event->time = __rg_event_time())
RG_CALL(cudaEventSynchronize, (cudaEvent_t)) RG_CALL(cudaEventQuery, (cudaEvent_t))
RG_CALL(cudaEventElapsedTime, (float* time, cudaEvent_t start, cudaEvent_t end), __rg_events_are_timed(), *time = end->time - start->time)
RG_CALL(cudaEventDestroy, (cudaEvent_t event), free(event))

// A run sees one device: the one that its arrays are on.
RG_CALL(cudaGetDevice, (int* device), *device = 0) RG_CALL(cudaGetDeviceCount, (int* count), *count = 1)
RG_CALL(cudaSetDevice, (int device), if (device) __rg_fail("this picks another device, but a host function runs on one"))
RG_CALL(cudaGetDeviceProperties, (cudaDeviceProp* facts, int), *facts = {__rg_processors()})
RG_CALL(cudaDeviceGetAttribute, (int* value, cudaDeviceAttr which, int),
        *value = which == cudaDevAttrMultiProcessorCount ? __rg_processors() : which == cudaDevAttrWarpSize ? 32
               : which == cudaDevAttrMaxThreadsPerBlock ? 1024 : 48 << 10)
template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel*, cudaFuncAttribute, int);
template <class Kernel> cudaError_t cudaFuncSetCacheConfig(Kernel*, cudaFuncCache);
#undef RG_CALL

#define RG_TEXTURE(name, ...) template <class T> RG_INTRINSIC T name(cudaTextureObject_t, __VA_ARGS__);
RG_TEXTURE(tex1Dfetch, int) RG_TEXTURE(tex1D, float) RG_TEXTURE(tex2D, float, float) RG_TEXTURE(tex3D, float, float, float)
RG_TEXTURE(tex2DLod, float, float, float) RG_TEXTURE(tex2DLayered, float, float, int)
#undef RG_TEXTURE
