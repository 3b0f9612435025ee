// One call of a gradient on the GPU: its scratch, its fills and copies, and its launches.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "arrays.cuh"

namespace rg {

inline void check(const char* function, cudaError_t status, const char* purpose) {
    if (status != cudaSuccess) fail(function, "CUDA failed %s: %s", purpose, cudaGetErrorString(status));
}

inline int current_device(const char* function) {
    int device = 0;
    check(function, cudaGetDevice(&device), "to find the GPU");
    return device;
}

inline int attribute(const char* function, cudaDeviceAttr which) {
    int value = 0;
    check(function, cudaDeviceGetAttribute(&value, which, current_device(function)), "to describe the GPU");
    return value;
}

// A pool of our own: the default one hands its memory back at every synchronisation.
inline cudaMemPool_t pool(const char* function) {
    static std::mutex lock;
    static std::map<int, cudaMemPool_t> pools;
    const std::lock_guard<std::mutex> locked(lock);
    const int device = current_device(function);
    cudaMemPool_t& pool = pools[device];
    if (!pool) {
        cudaMemPoolProps properties = {};
        properties.allocType = cudaMemAllocationTypePinned;
        properties.location = {cudaMemLocationTypeDevice, device};
        size_t free = 0, total = 0;
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        cudaThreadExchangeStreamCaptureMode(&mode);
        cudaMemGetInfo(&free, &total);
        unsigned long long kept = total / 16;
        cudaError_t status = cudaMemPoolCreate(&pool, &properties);
        if (status == cudaSuccess) status = cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept);
        cudaThreadExchangeStreamCaptureMode(&mode);
        check(function, status, "to make a pool for scratch");
    }
    return pool;
}

inline void* allocate(const char* function, long long bytes, cudaStream_t stream) {
    void* address = nullptr;
    const cudaError_t status = attribute(function, cudaDevAttrMemoryPoolsSupported)  // some virtual GPUs have none
                                   ? cudaMallocFromPoolAsync(&address, bytes ? bytes : 1, pool(function), stream)
                                   : cudaMalloc(&address, bytes ? bytes : 1);
    if (status == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        fail(function, "the GPU has no room for %lld more bytes", bytes);
    }
    check(function, status, "to allocate scratch");
    return address;
}

// Bounds an array by its allocation, if CUDA knows of one. The driver is asked through the runtime, so nothing links
// it.
inline bool locate(const char* function, Memory& memory) {
    using Query = int (*)(unsigned, int*, void**, unsigned long long);
    static const Query query = [function] {
        void* found = nullptr;
#if CUDART_VERSION >= 12050
        check(function, cudaGetDriverEntryPointByVersion("cuPointerGetAttributes", &found, 12000, cudaEnableDefault),
              "to start");
#else
        check(function, cudaGetDriverEntryPoint("cuPointerGetAttributes", &found, cudaEnableDefault), "to start");
#endif
        return (Query)found;
    }();
    int attributes[] = {11, 12};  // CU_POINTER_ATTRIBUTE_RANGE_START_ADDR and RANGE_SIZE
    long long start = 0, size = 0;
    void* answers[] = {&start, &size};
    if (query(2, attributes, answers, (size_t)memory.data) || !size) return false;
    if (!memory.exact) memory.first = start - (long long)memory.data, memory.end = memory.first + size;
    return true;
}

// Of a __device__ or __constant__ variable.
template <class Variable>
void* address_of(const char* function, const Variable& variable) {
    void* address = nullptr;
    check(function, cudaGetSymbolAddress(&address, variable), "to find a variable");
    return address;
}

// A pointer within a struct's adjoint, be that struct on the host or on the GPU.
inline void* pointer_in(const char* function, Memory adjoint, size_t offset) {
    if (!adjoint.data) return nullptr;
    cudaPointerAttributes place;
    if (cudaPointerGetAttributes(&place, adjoint.data) != cudaSuccess || place.type != cudaMemoryTypeDevice)
        return field<void*>(adjoint.data, offset);
    void* pointer = nullptr;
    check(function, cudaMemcpy(&pointer, adjoint.data + offset, sizeof pointer, cudaMemcpyDefault),
          "to read an adjoint");
    return pointer;
}

class Run : public Uses {
public:
    static constexpr int SLOTS = 128;  // over which the threads of a measuring kernel spread their records

    template <int length>
    Run(const char* function, const Launch& launch, Use (&uses)[length]) : Uses(function, uses), stream(launch.stream) {
        const dim3 grid = launch.grid, block = launch.block;
        const unsigned long long threads = 1ull * block.x * block.y * block.z;
        if (!threads || threads > 1024 || block.x > 1024 || block.y > 1024 || block.z > 64)
            fail(function, "a block of (%u, %u, %u) threads cannot be launched", block.x, block.y, block.z);
        if (grid.x >> 31 || grid.y >> 16 || grid.z >> 16)
            fail(function, "a grid of (%u, %u, %u) blocks cannot be launched", grid.x, grid.y, grid.z);
        if (launch.shared_mem >> 31) fail(function, "%zu bytes of shared memory do not fit", launch.shared_mem);
    }

    Run(const Run&) = delete;

    // Checks a caller's pointers, and bounds those that came with no size.
    void examine() {
        require_adjoints();
        for (const Use& use : *this)
            for (int side = 0; side < 2; ++side) {
                Memory* const memory = use.side(side);
                if (!memory || !memory->data || (use.array && memory->exact) || locate(function, *memory)) continue;
                // A graph's own memory has no allocation yet.
                if (!attribute(function, cudaDevAttrPageableMemoryAccess) && !is_capturing())
                    fail(function, "%s'%s' does not point to memory that the GPU can reach",
                         side ? "the adjoint of " : "", use.name);
            }
    }

    ~Run() {
        for (void* address : scratch)
            if (cudaFreeAsync(address, stream) == cudaErrorNotSupported) cudaGetLastError(), cudaFree(address);
    }

    Memory allocate(long long bytes) {
        scratch.reserve(scratch.size() + 1);
        return {scratch.emplace_back(rg::allocate(function, bytes, stream)), bytes};
    }

    void clear(Memory target, long long bytes) {
        if (bytes) check(cudaMemsetAsync(target.data, 0, bytes, stream), "to zero an array");
    }

    void copy(Memory target, Memory source, long long bytes) {
        if (bytes)
            check(cudaMemcpyAsync(target.data, source.data, bytes, cudaMemcpyDefault, stream), "to copy an array");
    }

    // A copy of all that may lie behind a pointer.
    Memory copy_of(Memory source) {
        if (!source.data) return {};
        if (source.end == Memory::FAR) fail(function, "an array's size is needed: pass rg::sized(pointer, count)");
        const long long bytes = source.end - source.first;
        const Memory whole = allocate(bytes + 256).part((size_t)(source.data + source.first) % 256, bytes);
        copy(whole, source.data + source.first, bytes);
        return whole.data - source.first;
    }

    template <class Value>
    Value read(Memory source, long long index) {
        Value value;
        fetch(&value, source.data + index * sizeof value, sizeof value, "its loops must be counted first");
        return value;
    }

    // Runs `measuring`, which records how far the kernel reaches into each of `arrays` arrays.
    template <class Measuring>
    void measure(int arrays, Measuring measuring) {
        const char* const reason =
            "its arrays must be measured first, unless they are passed as rg::sized(pointer, count)";
        refuse_capture(reason);
        std::vector<long long> records(2 * SLOTS * arrays);
        const long long bytes = records.size() * sizeof records[0];
        const Memory recorded = allocate(bytes);
        clear(recorded, bytes);
        measuring(recorded);
        fetch(records.data(), recorded.data, bytes, reason);
        learn(records.data(), SLOTS);
    }

    // How many blocks of a kernel the GPU holds at once.
    template <class Kernel>
    long long resident(Kernel* kernel, int threads, long long shared) {
        int each = 0;
        allow_shared(kernel, shared);
        check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared), "to size a grid");
        return 1ll * (each ? each : 1) * attribute(function, cudaDevAttrMultiProcessorCount);
    }

    template <class... Parameters>
    void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, long long shared,
                typename Undeduced<Parameters>::type... arguments) {
        if (!grid.x || !grid.y || !grid.z) return;
        void* addresses[] = {(void*)&arguments..., nullptr};
        allow_shared(kernel, shared);
        check(cudaLaunchKernel(kernel, grid, block, addresses, shared, stream), "to launch a kernel");
    }

private:
    void check(cudaError_t status, const char* purpose) const { rg::check(function, status, purpose); }

    // The null stream too may be capturing: under `--default-stream per-thread` it is the thread's own.
    bool is_capturing() const {
        cudaStreamCaptureStatus capturing = cudaStreamCaptureStatusNone;
        check(cudaStreamIsCapturing(stream, &capturing), "to examine the stream");
        return capturing != cudaStreamCaptureStatusNone;
    }

    void refuse_capture(const char* reason) const {
        if (is_capturing()) fail(function, "it cannot be captured in a graph, as %s", reason);
    }

    void fetch(void* target, const void* source, size_t bytes, const char* reason) const {
        refuse_capture(reason);
        check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "to read a count");
        check(cudaStreamSynchronize(stream), "to read a count");
    }

    template <class Kernel>
    void allow_shared(Kernel* kernel, long long shared) const {
        if (!shared) return;
        cudaFuncAttributes known;
        check(cudaFuncGetAttributes(&known, kernel), "to describe a kernel");
        if (shared <= known.maxDynamicSharedSizeBytes) return;
        const int most = attribute(function, cudaDevAttrMaxSharedMemoryPerBlockOptin) - int(known.sharedSizeBytes);
        if (shared > most)
            fail(function, "it needs %lld bytes of dynamic shared memory, but only %d fit", shared, most);
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
              "to allow shared memory");
    }

    const cudaStream_t stream;
    std::vector<void*> scratch;
};

}  // namespace rg
