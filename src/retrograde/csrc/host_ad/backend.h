// How a host function's run reaches the device. All work goes to one stream, in order.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "program.h"

namespace rg::host_ad {

// Ends a run. `site` numbers a line of the function, or is -1 for the line being run.
struct Failure {
    std::string cause;
    int site = -1;
};

struct Argument {
    Bits value;
    Size size;          // the bytes from a pointer to the end of what the kernel may touch
    void* adjoint;      // a scalar's is one element on the device
    bool named;         // the gradient takes an adjoint for it
    bool read;          // the gradient reads the array's contents
    bool reaches_back;  // the kernel may use negative indices, so the array does not start at the pointer
    Floats holds;       // if not 0: the floats that the array really holds, which the kernel takes as another type
};

struct Launch {
    int kernel;
    int plan;  // the back end's own, from `prepare` to `pull_back`
    Shape shape;
    std::vector<Argument> arguments;  // the kernel's flattened parameters, then its variables
};

enum class Direction { within_device, to_device, to_host };

// Each method may throw a Failure, except `release`.
class Backend {
public:
    virtual void* allocate(Size bytes) = 0;  // aligned to 256 bytes
    virtual void release(void* address) = 0;
    // Host memory may be used again as soon as this returns.
    virtual void copy(void* to, const void* from, Size bytes, Direction direction) = 0;
    virtual void fill(void* to, int byte, Size bytes) = 0;
    virtual void add(void* to, const void* from, Size bytes, Floats type) = 0;
    // `widen_or_round`, for `count` elements of a 16-bit `type`.
    virtual void convert(void* floats, void* narrow, Size count, Floats type, bool widens) = 0;
    virtual void synchronize() = 0;  // the whole device
    virtual void poll() {}           // throws if the user has interrupted the run

    virtual void launch(const Launch& launch) = 0;
    // Chooses the gradient by the arguments that are `named`, and may name more. Sets `read` and `plan`.
    // Adjoints do not exist yet, but have their alignment. False if the kernel has no such gradient.
    virtual bool prepare(Launch& launch) = 0;
    // Throws what made `prepare` give false.
    [[noreturn]] virtual void refuse(const Launch& launch) = 0;
    // As `execute_kernel`, but the adjoints of a parameter that has only one type of 16-bit floats are floats.
    // No two adjoints overlap. Arrays may, and those not `read` may be gone.
    virtual void pull_back(const Launch& launch) = 0;

protected:
    ~Backend() {}
};

// A flattened parameter of the host function, or a module's variable.
struct Input {
    const char* name;
    Bits value;
    Size size;        // of an array, in bytes. FAR if unknown, which only `Space::host` may be
    void* adjoint;    // of a named array, in the same space
    double gradient;  // of a named scalar, after the run
    bool is_pointer, named, read_only;
    bool may_free;  // if the function frees this device array, so does the back end
    Space space;
    Floats floats;
    bool has_integers;  // its elements hold anything but floats
    bool written;       // by the run, even if that failed
};

struct Options {
    Size limit = -1;       // on the bytes of values kept for the backward pass; -1 leaves it to the run
    Size available = FAR;  // on the device, of which a run then plans to use at most half
    int processors = 1;
    bool is_repeat = false;  // of a call that has been made, so it prints nothing and must compute the same
};

struct Statistics {
    Size most_kept = 0;  // bytes
    Size repeated = 0;   // steps
};

}  // namespace rg::host_ad
