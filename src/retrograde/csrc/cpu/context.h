// What a kernel compiled for the CPU, the scheduler (scheduler.cpp) and the checker (checker.cpp) share.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

namespace rg {

using Bits = unsigned long long;  // any scalar, zero-extended
using Address = unsigned long long;

struct Extent {
    Address start, size;
    bool holds(Address address) const { return address - start < size; }
};

enum Mode { READ = 1, WRITE = 2, ATOMIC = 4 };

enum class Collective { barrier, converge, warp_barrier, shuffle, ballot, match, gather };

// What a thread brings to a collective, and what it takes away.
struct Arrival {
    Collective kind;
    unsigned mask;  // the lanes that take part
    Bits value;
    unsigned source;  // shuffle: the lane to read
    Bits (*combine)(Bits, Bits);  // gather: folds the lanes' values
    Bits result;  // barrier: the sum of the values
};

struct ThreadContext;

struct Scheduler {
    virtual void attend(Arrival& arrival) = 0;  // returns once the other threads have come
    virtual void pause() = 0;  // lets the block's other threads run
    [[noreturn]] virtual void fail(const char* message) = 0;

    // Ctrl-C abandons a kernel wherever it is in its own code. A call out of it may hold a lock, and finishes first.
    bool interruptible = false;
    volatile bool in_kernel = false, interrupted = false;

    void enter_kernel() {
        in_kernel = true;
        if (interrupted) interrupt();
    }
    void interrupt() {
        interrupted = interruptible;
        if (interrupted && in_kernel) fail("it was interrupted");
    }
};

// Lasts for a call out of the kernel. Host code, which shares `printf`, has no scheduler.
struct Outside {
    Scheduler* scheduler;
    explicit Outside(Scheduler* scheduler) : scheduler(scheduler) {
        if (scheduler) scheduler->in_kernel = false;
    }
    ~Outside() {
        if (scheduler) scheduler->enter_kernel();
    }
};

// Checking mode's view of a launch.
struct Observer {
    // From the kernel.
    virtual void declare(Extent array) = 0;
    virtual void* access(Address address, unsigned size, Address base, int mode, int site) = 0;
    // From the scheduler. Threads are numbered within their block.
    virtual void begin_block(const ThreadContext& context, Extent static_shared, Extent dynamic, Extent stacks) = 0;
    virtual void resume(unsigned thread) = 0;
    virtual void suspend() = 0;
    virtual void wait(Collective kind, int site) = 0;
    virtual void pass_barrier() = 0;
    virtual void pass_warp(unsigned warp, unsigned lanes) = 0;
    virtual void deadlock(unsigned thread, unsigned other) = 0;
};

// The running CUDA thread. Each core has its own.
struct ThreadContext {
    uint3 thread, block, block_dim, grid_dim;
    unsigned char* shared;
    Scheduler* scheduler;
    Observer* observer;
    int site;  // of the next collective
    bool quiet;  // this run only tries another order of threads, so printf prints nothing
};

// What each kernel's library exports, as `rg_kernel`.
struct KernelExports {
    ThreadContext* (*context)();
    void (*run)(const void* arguments);  // one thread; or, if threads do not cooperate, a whole block
};

}  // namespace rg
