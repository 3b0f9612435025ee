// The arrays of one call of a gradient: how far each extends, and which of them overlap.
#pragma once

#include <cuda_runtime.h>
#include <stdio.h>
#include <string.h>

#include <stdexcept>
#include <type_traits>

struct __half;
struct __nv_bfloat16;

#define RG_ANYWHERE __host__ __device__ inline

namespace rg {

struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Throws an Error. Device code cannot, so there it prints the message and traps.
template <class... Details>
RG_ANYWHERE void fail(const char* function, const char* format, Details... details) {
#ifdef __CUDA_ARCH__
    printf("the gradient of %s: ", function);
    printf(format, details..., 0);
    __trap();
#else
    char message[600];
    const int start = snprintf(message, 300, "the gradient of %.200s: ", function);
    snprintf(message + start, sizeof message - start, format, details..., 0);
    throw Error(message);
#endif
}

struct Launch {
    dim3 grid, block;
    size_t shared_mem;
    cudaStream_t stream;
};

// A pointer, and the bytes from `first` up to `end` around it that may be reached through it.
struct Memory {
    static constexpr long long FAR = 1ll << 56;

    char* data = nullptr;
    long long first = -FAR, end = FAR;
    bool exact = false;  // otherwise these are only bounds

    Memory() = default;
    RG_ANYWHERE Memory(const volatile void* pointer) : data((char*)pointer) {}
    RG_ANYWHERE Memory(const volatile void* pointer, long long bytes)
        : data((char*)pointer), first(0), end(bytes), exact(true) {}

    template <class Element>
    RG_ANYWHERE operator Element*() const {
        return (Element*)data;
    }

    RG_ANYWHERE Memory part(long long offset, long long bytes) const { return {data ? data + offset : data, bytes}; }
    RG_ANYWHERE bool aligned() const { return (size_t)data % 16 == 0; }
    RG_ANYWHERE bool within(long long bytes) const { return exact && first >= 0 && 0 < end && end <= bytes; }
    RG_ANYWHERE bool measured() const { return exact || !data; }
    RG_ANYWHERE bool overlaps(const Memory& other) const {
        const long long gap = (long long)other.data - (long long)data;
        const bool both = data && other.data && first < end && other.first < other.end;
        return both && first < gap + other.end && gap + other.first < end;
    }
};

// Stands for any class of this size, so that a gradient's header needs none of the program's own.
template <size_t size>
struct Object {
    unsigned char bytes[size];

    template <class Given, class = std::enable_if_t<sizeof(Given) == size && !std::is_scalar_v<Given>>>
    RG_ANYWHERE Object(const Given& object) {
        memcpy(bytes, &object, size);
    }
};

template <class Value>
RG_ANYWHERE Value field(const void* object, size_t offset) {
    Value value;
    memcpy(&value, (const char*)object + offset, sizeof value);
    return value;
}

template <class Given, class Wanted>
constexpr bool stands_for = std::is_same_v<Given, Wanted> || std::is_void_v<Wanted>;
template <class Given, size_t size>
constexpr bool stands_for<Given, Object<size>> = sizeof(Given) == size && !std::is_scalar_v<Given>;

template <class Given, class Wanted>
RG_ANYWHERE constexpr bool points_to() {
    if constexpr (std::is_const_v<Given> && !std::is_const_v<Wanted>) return false;
    else if constexpr (std::is_integral_v<Wanted> && (std::is_integral_v<Given> || std::is_enum_v<Given>))
        return sizeof(Given) == sizeof(Wanted);
    else return stands_for<std::remove_cv_t<Given>, std::remove_cv_t<Wanted>>;
}

// A parameter that takes a pointer, or what `sized` gives.
template <class Element>
struct Array {
    Memory memory;

    RG_ANYWHERE Array(std::nullptr_t) {}
    template <class Given, class = std::enable_if_t<points_to<Given, Element>()>>
    RG_ANYWHERE Array(Given* pointer) : memory(pointer) {}
    template <class Given, class = std::enable_if_t<points_to<Given, Element>()>>
    RG_ANYWHERE Array(Array<Given> other) : memory(other.memory) {}
};

// A pointer with its count of elements, which then need not be measured.
template <class Element>
RG_ANYWHERE Array<Element> sized(Element* pointer, size_t count) {
    Array<Element> array(pointer);
    array.memory = {pointer, (long long)(count * sizeof(Element))};
    return array;
}

enum Role : unsigned {
    READ_ONLY = 0,
    WRITTEN = 1,
    CONVERTED = 2,  // its adjoint is summed in a wider type and then stored, so cannot be shared
};

// An argument that is an array, or has an adjoint, or both.
struct Use {
    const char* name;
    Memory *array, *adjoint;
    unsigned roles;

    RG_ANYWHERE Memory* side(int number) const { return number ? adjoint : array; }
};

class Uses {
public:
    template <int length>
    RG_ANYWHERE Uses(const char* function, Use (&uses)[length]) : function(function), uses(uses), count(length) {}

    RG_ANYWHERE void require_adjoints() const {
        for (const Use& use : *this) {
            if (!use.adjoint) continue;
            if (use.array && !use.array->data) *use.adjoint = {};
            else if (!use.adjoint->data) fail(function, "the adjoint of '%s' is a null pointer", use.name);
            else if (use.array && use.array->exact && !use.adjoint->exact)
                *use.adjoint = use.adjoint->part(0, use.array->end);
        }
    }

    RG_ANYWHERE Use* begin() const { return uses; }
    RG_ANYWHERE Use* end() const { return uses + count; }

    // Whether two arrays that should be apart might not be, for all that is known of them.
    RG_ANYWHERE bool in_doubt() const {
        bool doubt = false;
        for_overlaps([&](const Use& a, int a_side, const Use& b, int b_side) {
            doubt |= !a.side(a_side)->exact || !b.side(b_side)->exact;
        });
        return doubt;
    }

    // Refuses the overlaps that would change a gradient. False if adjoints overlap, so that all sums must be atomic.
    RG_ANYWHERE bool apart() const {
        for (const Use& use : *this)
            if (use.array && use.adjoint && use.array->measured() && use.array->data &&
                use.adjoint->end < use.array->end)
                fail(function, "the adjoint of '%s' has %lld bytes, and needs %lld", use.name, use.adjoint->end,
                     use.array->end);
        bool apart = true;
        for_overlaps([&](const Use& a, int a_side, const Use& b, int b_side) {
            const char *owner = "the adjoint of ", *a_owner = a_side ? owner : "", *b_owner = b_side ? owner : "";
            if (a_side && b_side && !(a.roles | b.roles)) apart = false;
            else if (a_side || b_side)
                fail(function, "%s'%s' overlaps %s'%s': give each adjoint memory of its own", a_owner, a.name, b_owner,
                     b.name);
            else
                fail(function, "'%s' overlaps '%s', and '%s' is written: to differentiate, pass them apart", a.name,
                     b.name, a.roles & WRITTEN ? a.name : b.name);
        });
        return apart;
    }

    // For each array in turn, `slots` records of how far it is reached downwards and then as many upwards, plus FAR.
    RG_ANYWHERE void learn(const long long* records, int slots) const {
        for (const Use& use : *this) {
            if (!use.array) continue;
            long long down = 0, up = 0;
            for (int slot = 0; slot < slots; ++slot) {
                down = records[slot] > down ? records[slot] : down;
                up = records[slots + slot] > up ? records[slots + slot] : up;
            }
            records += 2 * slots;
            long long first = up ? Memory::FAR - down : 0, end = up ? up - Memory::FAR : 0;
            if (use.roles & CONVERTED && first > 0) first = 0;  // its adjoint is rewritten from the start
            for (int side = 0; side < 2; ++side)
                if (Memory* memory = use.side(side); memory && !memory->exact) {
                    memory->first = first > memory->first ? first : memory->first;
                    memory->end = end < memory->end ? end : memory->end;
                    memory->exact = true;
                }
        }
    }

    // The bytes of scratch that can stand in for an array.
    RG_ANYWHERE long long size_of(const Memory& array) const {
        for (const Use& use : *this)
            if (use.array == &array && array.data && array.first < 0)
                fail(function, "'%s' is used at negative indices: pass the start of the array", use.name);
        return array.data && array.end > 0 ? array.end : 0;
    }

    const char* const function;

private:
    template <class Visit>
    RG_ANYWHERE void for_overlaps(Visit visit) const {
        for (int one = 0; one < 2 * count; ++one)
            for (int other = one + 1; other < 2 * count; ++other) {
                const Use &a = uses[one / 2], &b = uses[other / 2];
                const Memory *first = a.side(one % 2), *second = b.side(other % 2);
                const bool matters = one % 2 || other % 2 || ((a.roles | b.roles) & WRITTEN);
                if (first && second && matters && first->overlaps(*second)) visit(a, one % 2, b, other % 2);
            }
    }

    Use* const uses;
    const int count;
};

template <class Value>
struct Undeduced {
    using type = Value;
};

// How often `for (i = start; i < stop; i += step)` runs.
template <class Unsigned, class Integer>
RG_ANYWHERE Integer trips(Integer start, Integer stop, Integer step) {
    return start < stop ? Integer((Unsigned(stop) - Unsigned(start) - 1) / Unsigned(step) + 1) : Integer(0);
}

#ifndef __CUDA_ARCH__
// Of the functions that slopes are written with, CUDA has only this one on the device alone.
RG_ANYWHERE double rhypot(double x, double y) { return 1 / hypot(x, y); }
RG_ANYWHERE float rhypotf(float x, float y) { return 1 / hypotf(x, y); }
#endif

}  // namespace rg
