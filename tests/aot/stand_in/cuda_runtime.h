// As much of CUDA's runtime as exported gradients and the tests' programs use, on the CPU back end's scheduler.
// A program fails at exit if it has left memory allocated, and at once if it frees or copies what it should not.
#pragma once

#include <algorithm>
#include <array>
#include <cassert>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <tuple>
#include <vector>

#undef assert
#include "cpu/cuda.h"
#undef assert
#undef printf
#undef __global__
#define __global__
#include <cassert>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) float2 {
    float x, y;
};
struct float3 {
    float x, y, z;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }

#define CUDART_VERSION 13000
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation, cudaErrorNotSupported };
enum cudaMemcpyKind {
    cudaMemcpyHostToHost,
    cudaMemcpyHostToDevice,
    cudaMemcpyDeviceToHost,
    cudaMemcpyDeviceToDevice,
    cudaMemcpyDefault
};
enum cudaDeviceAttr {
    cudaDevAttrPageableMemoryAccess = 0,
    cudaDevAttrMultiProcessorCount = 2,
    cudaDevAttrMaxSharedMemoryPerBlockOptin,
    cudaDevAttrMemoryPoolsSupported
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeDevice };
enum {
    cudaEnableDefault,
    cudaFuncAttributeMaxDynamicSharedMemorySize,
    cudaMemAllocationTypePinned,
    cudaMemLocationTypeDevice,
    cudaMemPoolAttrReleaseThreshold
};
using cudaStream_t = struct CUstream_st*;
using cudaMemPool_t = struct CUmemPoolHandle_st*;
struct cudaFuncAttributes {
    int ptxVersion = getenv("STAND_IN_PTX") ? atoi(getenv("STAND_IN_PTX")) : 90;
    size_t sharedSizeBytes = 0;
    int maxDynamicSharedSizeBytes = 48 << 10;
};
struct cudaMemPoolProps {
    int allocType;
    struct {
        int type, id;
    } location;
};
struct cudaPointerAttributes {
    cudaMemoryType type;
};

namespace stand_in {

struct Launch {  // the scheduler's
    const rg::KernelExports* kernel;
    const void* arguments;
    void* observer;
    uint3 grid, block;
    unsigned shared_bytes, cores, order;
    bool fibres, interruptible;
    char failure[256];
};
extern "C" const char* rg_launch(Launch*);

// A test imposes another GPU's limits through the environment.
inline int most_shared() { return getenv("STAND_IN_SHARED") ? atoi(getenv("STAND_IN_SHARED")) : 227 << 10; }
inline bool has_pools() { return !getenv("STAND_IN_NO_POOLS"); }

[[noreturn]] inline void die(const char* why) {
    fprintf(stderr, "stand-in for CUDA: %s\n", why);
    _Exit(70);
}

inline struct Heap : std::map<const char*, size_t> {
    ~Heap() {
        fflush(stdout);
        if (!empty()) die("memory has leaked");
    }
    const value_type* holding(const void* address) const {
        auto after = upper_bound((const char*)address);
        return after != begin() && (const char*)address < (--after)->first + after->second ? &*after : nullptr;
    }
    void require_within(const void* address, size_t bytes) const {
        const value_type* block = holding(address);
        if (block && (const char*)address + bytes > block->first + block->second) die("an allocation was overrun");
    }
} heap;

template <class Thread>
static cudaError_t run(dim3 grid, dim3 block, size_t shared, const Thread& thread) {
    if (!grid.x || !grid.y || !grid.z || block.x * block.y * block.z - 1 >= 1024) return cudaErrorInvalidValue;
    if (shared > most_shared()) return cudaErrorInvalidValue;
    const rg::KernelExports kernel = {[] { return &rg::context; }, [](const void* call) { (*(const Thread*)call)(); }};
    Launch launch = {&kernel, &thread, nullptr, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, unsigned(shared),
                     2,       7,       true};
    // The scheduler takes all of a thread's own storage for shared memory.
    std::thread([&] {
        if (const char* failure = rg_launch(&launch)) die(failure);
    }).join();
    return cudaSuccess;
}

// `kernel<<<shape>>>(arguments)` is rewritten as `kernel | stand_in::Shape(shape)(arguments)`.
struct Shape {
    dim3 grid, block;
    size_t shared;
    Shape(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = nullptr)
        : grid(grid), block(block), shared(shared) {}
    template <class... Arguments>
    auto operator()(Arguments... arguments) const {
        return std::pair(*this, std::tuple(arguments...));
    }
};

template <class... Parameters, class Arguments>
static void operator|(void (*kernel)(Parameters...), std::pair<Shape, Arguments> call) {
    run(call.first.grid, call.first.block, call.first.shared, [&] { std::apply(kernel, call.second); });
}

template <class... Parameters, size_t... at>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<at...>) {
    kernel(*(Parameters*)arguments[at]...);
}

inline int query_range(unsigned, int*, void** answers, unsigned long long address) {
    if (const auto* block = heap.holding((void*)address))
        *(const char**)answers[0] = block->first, *(size_t*)answers[1] = block->second;
    return 0;
}

}  // namespace stand_in

template <class... Parameters>
static cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                                    size_t shared, cudaStream_t) {
    return stand_in::run(grid, block, shared,
                         [&] { stand_in::call(kernel, arguments, std::index_sequence_for<Parameters...>()); });
}

template <class T>
cudaError_t cudaMalloc(T** address, size_t bytes) {
    if (bytes >> 34) return cudaErrorMemoryAllocation;
    if (posix_memalign((void**)address, 256, bytes)) return cudaErrorMemoryAllocation;
    memset((void*)*address, 0xff, bytes);  // reading it unwritten gives NaN
    stand_in::heap[(char*)*address] = bytes;
    return cudaSuccess;
}

inline cudaError_t cudaFree(void* address) {
    if (address && !stand_in::heap.erase((char*)address)) stand_in::die("what was freed is not allocated");
    free(address);
    return cudaSuccess;
}

inline cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind) {
    stand_in::heap.require_within(target, bytes), stand_in::heap.require_within(source, bytes);
    memmove(target, source, bytes);
    return cudaSuccess;
}

inline cudaError_t cudaMemset(void* target, int value, size_t bytes) {
    stand_in::heap.require_within(target, bytes);
    memset(target, value, bytes);
    return cudaSuccess;
}

template <class T>
cudaError_t cudaMallocManaged(T** address, size_t bytes) {
    return cudaMalloc(address, bytes);
}
inline cudaError_t cudaMallocFromPoolAsync(void** address, size_t bytes, cudaMemPool_t, cudaStream_t) {
    return stand_in::has_pools() ? cudaMalloc(address, bytes) : cudaErrorNotSupported;
}
inline cudaError_t cudaFreeAsync(void* address, cudaStream_t) {
    return stand_in::has_pools() ? cudaFree(address) : cudaErrorNotSupported;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t = 0) {
    return cudaMemcpy(to, from, bytes, kind);
}
inline cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t = 0) {
    return cudaMemset(target, value, bytes);
}
template <class T>
cudaError_t cudaMemcpyToSymbol(T& symbol, const void* source, size_t bytes) {
    return memcpy(&symbol, source, bytes), cudaSuccess;
}
template <class T>
cudaError_t cudaGetSymbolAddress(void** address, const T& symbol) {
    return *address = (void*)&symbol, cudaSuccess;
}

inline cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
    return found->type = stand_in::heap.holding(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered,
           cudaSuccess;
}
inline cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** found, int, int) {
    return *found = (void*)stand_in::query_range, cudaSuccess;
}
inline cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 1ull << 32, cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
    *value = which == cudaDevAttrMaxSharedMemoryPerBlockOptin ? stand_in::most_shared()
             : which == cudaDevAttrMemoryPoolsSupported       ? stand_in::has_pools()
                                                              : which;
    return cudaSuccess;
}
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
    return *status = cudaStreamCaptureStatus(!!getenv("STAND_IN_CAPTURING")), cudaSuccess;
}
inline cudaError_t cudaStreamCreate(cudaStream_t* stream) {
    return *stream = (cudaStream_t)&stand_in::heap, cudaSuccess;
}
template <class F>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* each, F*, int, size_t) {
    return *each = 1, cudaSuccess;
}
inline const char* cudaGetErrorString(cudaError_t status) { return status ? "an error" : "no error"; }

#define SUCCEEDS(name) \
    template <class... Any> \
    cudaError_t name(Any...) { \
        return cudaSuccess; \
    }
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaMemPoolCreate)
SUCCEEDS(cudaMemPoolSetAttribute)
SUCCEEDS(cudaFuncGetAttributes)
SUCCEEDS(cudaFuncSetAttribute)
#undef SUCCEEDS
