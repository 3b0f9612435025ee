// One call of a function's gradient, on the calling thread: the host's, or one of a kernel's.
#pragma once

#include <stdlib.h>

#include "arrays.cuh"

namespace rg::serial {

RG_ANYWHERE void* pointer_in(const char*, Memory adjoint, size_t offset) {
    return adjoint.data ? field<void*>(adjoint.data, offset) : nullptr;
}

// Each thread in turn of a launch along x.
struct Thread {
    dim3 grid_dim, block_dim;
    uint3 block = {}, thread = {};

    RG_ANYWHERE explicit operator bool() const { return block.x < grid_dim.x; }
    RG_ANYWHERE void operator++() {
        if (++thread.x == block_dim.x) thread.x = 0, ++block.x;
    }
};

class Run : public Uses {
public:
    template <int length>
    RG_ANYWHERE Run(const char* function, const Launch&, Use (&uses)[length]) : Uses(function, uses) {}

    Run(const Run&) = delete;

    RG_ANYWHERE void examine() const { require_adjoints(); }

    RG_ANYWHERE ~Run() {
        while (void** block = latest) {
            latest = (void**)*block;
            free(block);
        }
    }

    RG_ANYWHERE Memory allocate(long long bytes) {
        void** block = (void**)malloc(16 + bytes);
        if (!block) fail(function, "there is no room on the heap for %lld bytes of scratch", bytes);
        *block = latest;
        latest = block;
        return {(char*)block + 16, bytes};
    }

    RG_ANYWHERE void clear(Memory target, long long bytes) {
        if (bytes) memset(target.data, 0, bytes);
    }

    RG_ANYWHERE void copy(Memory target, Memory source, long long bytes) {
        if (bytes) memcpy(target.data, source.data, bytes);
    }

    template <class Value>
    RG_ANYWHERE Value read(Memory source, long long index) {
        return ((Value*)source.data)[index];
    }

    RG_ANYWHERE long long resident(int, long long) { return 1; }

private:
    void** latest = nullptr;  // each block of scratch starts with the address of the one before
};

// These hide CUDA's own, which serve neither the host nor a thread's local variables.

#ifdef __CUDA_ARCH__
#define RG_IF_SHARED(address, atomic) \
    if (!__isLocal(address)) return atomic
#define RG_ON_DEVICE(value) return value
#else
#define RG_IF_SHARED(address, atomic)
#define RG_ON_DEVICE(value)
#endif

#define RG_ATOMIC(name, updated) \
    template <class Value> \
    RG_ANYWHERE Value name(Value* address, typename Undeduced<Value>::type value) { \
        RG_IF_SHARED(address, ::name(address, value)); \
        const Value old = *address; \
        *address = updated; \
        return old; \
    }
RG_ATOMIC(atomicAdd, old + value)
RG_ATOMIC(atomicExch, value)
RG_ATOMIC(atomicMax, old < value ? value : old)

// The volatile result keeps the host's compiler from fusing it with another operation.
#define RG_ROUNDED(name, Real, symbol) \
    RG_ANYWHERE Real name(Real a, Real b) { \
        RG_ON_DEVICE(::name(a, b)); \
        const volatile Real result = a symbol b; \
        return result; \
    }
#pragma nv_diagnostic push
#pragma nv_diag_suppress code_is_unreachable
RG_ROUNDED(__fadd_rn, float, +)
RG_ROUNDED(__fsub_rn, float, -)
RG_ROUNDED(__fmul_rn, float, *)
RG_ROUNDED(__dadd_rn, double, +)
RG_ROUNDED(__dsub_rn, double, -)
RG_ROUNDED(__dmul_rn, double, *)
#pragma nv_diagnostic pop

RG_ANYWHERE float __uint_as_float(unsigned bits) { return field<float>(&bits, 0); }
RG_ANYWHERE double __longlong_as_double(long long bits) { return field<double>(&bits, 0); }

#undef RG_ATOMIC
#undef RG_ROUNDED
#undef RG_IF_SHARED
#undef RG_ON_DEVICE

}  // namespace rg::serial
