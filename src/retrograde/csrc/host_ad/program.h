// What a printed host function is written against. It needs no standard header, so each function compiles quickly.
#pragma once

#include "../retrograde.cuh"
#include "ranges.h"

namespace rg::host_ad {

using Bits = unsigned long long;  // any scalar or address, in the low bytes
using Id = unsigned;              // a number's place on the tape; 0 for one that depends on no named input

// A set of the types that have adjoints. As in Clad, an array of integers may, through copies and kernels.
enum : unsigned char { F16 = 1, BF16 = 2, F32 = 4, F64 = 8, I32 = 16, I64 = 32 };
using Floats = unsigned char;

enum class Space : unsigned char { host, device, both };  // managed and pinned memory are `both`

// What a kernel does with one of its flattened parameters, or with a module's variable.
struct Parameter {
    const char* name;
    Floats floats;  // a scalar's type, or those that an array is accessed or else declared as
    bool is_pointer, loaded, written, writes_integers;
    // These matter if it overlaps another array.
    bool loaded_late;                  // after a write to another
    bool loaded_in_a_later_iteration;  // of a loop that writes to another
    int lockstep_group;  // if not 0: each iteration of one loop takes the same new element of all arrays in this group
    bool only_copied;  // nothing computes with its elements, so they may be floats of any type
    bool only_indexes;  // its integers reach no float
    Bits sources;  // bit `at % 64` is set for each parameter whose bits may reach the integers that it is given
};

struct Kernel {
    const char* name;
    int number, count;
    const Parameter* parameters;
    bool repeatable;  // a second run gives the same results, but for the rounding of atomic sums
};

struct Shape {
    unsigned grid[3], block[3];
    Size shared;
};

struct Operand {
    Bits value;
    Id id;
    Range reach;  // the bytes that a kernel may touch, from where a pointer points
};

// The custom derivative of one call. It gives an adjoint for each floating-point argument.
struct Pullback {
    virtual ~Pullback() {}
    virtual void operator()(void* const* pointers, const double* seeds, double* adjoints) = 0;
};

// One run of a host function. Every access to memory and to the device goes through it.
class Run {
public:
    int site = 0;        // the line being run, for errors
    int processors = 1;  // the device's

    // The id of a number that has `slope` by `source`, as well as what `id` has so far.
    virtual Id depend(Id id, Id source, double slope) = 0;
    // As `depend`, for an operation that has no derivative.
    virtual Id obstruct(Id id, Id source) = 0;

    // These come before the access itself. `type` is 0 for what is not a float.
    virtual Id load(const void* address, Size bytes, Floats type) = 0;
    virtual void store(void* address, Size bytes, Floats type, Id id) = 0;
    virtual void load_pointer(const void* address) = 0;
    virtual void store_pointer(void* address) = 0;

    virtual void* allocate(Size bytes, Space space) = 0;
    virtual void* table(const void* contents, Size bytes) = 0;
    virtual void release(void* address) = 0;
    virtual Size size_of(void* allocation) = 0;
    virtual void copy(void* to, const void* from, Size bytes) = 0;
    virtual void fill(void* to, int byte, Size bytes) = 0;
    virtual void launch(const Kernel& kernel, const Shape& shape, const Operand* operands) = 0;
    virtual double milliseconds() = 0;                                   // once the device is idle
    virtual int print(const char* stream, const char* format, ...) = 0;  // a null stream is stdout, any other stderr
    virtual long long seconds() = 0;                                     // since 1970
    virtual int random() = 0;
    virtual void seed(unsigned seed) = 0;
    [[noreturn]] virtual void fail(const char* cause) = 0;

    // In each iteration of a loop, so that Ctrl-C can stop it.
    void iterate() {
        if (++iterations % (1 << 16) == 0) poll();
    }

    // Round a call whose inside is not recorded: one with a custom derivative, or of a function compiled elsewhere.
    // The run owns `pullback`, which is null if there is none. `results` gets an id for each float.
    virtual void enter(void* const* pointers, int pointer_count, const Id* arguments, int argument_count,
                       bool has_pullback) = 0;
    virtual void leave(Pullback* pullback, Id* results, int result_count) = 0;
    virtual void* shadow(const void* pointer) = 0;  // within a pullback
    // Before code that is compiled elsewhere is given a pointer, and after that code.
    virtual void lend(const void* pointer, bool is_written, Floats floats, bool has_integers) = 0;
    virtual void take_back() = 0;

    // For forward mode, as in twins.h.
    virtual void pair(const void* pointer, void* tangent) = 0;
    virtual void* twin(const void* pointer, bool gets_tangents) = 0;
    virtual bool has_tangents(const void* pointer, Size bytes) = 0;
    virtual void copy_tangents(void* to, const void* from, Size bytes) = 0;

protected:
    ~Run() {}
    virtual void poll() = 0;

private:
    unsigned iterations = 0;
};

// Takes the flattened parameters and then the module's variables, and gives the flattened result.
using Function = void (*)(Run& run, const Operand* arguments, Operand* results);

template <class Code>
Pullback* pullback(Code code) {
    struct Held : Pullback {
        Code code;
        explicit Held(Code code) : code(code) {}
        void operator()(void* const* pointers, const double* seeds, double* adjoints) override {
            code(pointers, seeds, adjoints);
        }
    };
    return new Held(code);
}

template <class T>
Bits bits(T value) {
    Bits bits = 0;
    memcpy(&bits, &value, sizeof(T));
    return bits;
}

inline void* advance(void* pointer, Size bytes) { return static_cast<char*>(pointer) + bytes; }
inline Size distance(void* to, void* from) { return static_cast<char*>(to) - static_cast<char*>(from); }

template <class T>
T read(const void* address) {
    T value;
    memcpy(&value, address, sizeof(T));
    return value;
}

template <class T>
void write(void* address, T value) {
    memcpy(address, &value, sizeof(T));
}

// What printed expressions take from CUDA that it has only on the device.
inline float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
inline double __longlong_as_double(Bits bits) { return bit_cast<double>(bits); }
template <class Unsigned, class T>
T rg_trips(T start, T stop, T step) {
    return start < stop ? T((Unsigned(stop) - Unsigned(start) - 1) / Unsigned(step) + 1) : T(0);
}

}  // namespace rg::host_ad
