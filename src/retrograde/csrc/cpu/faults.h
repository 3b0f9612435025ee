// While a kernel runs, its faults must not end the process. As on a GPU, an integer division by zero gives some
// value, and an access to memory that is not there fails the launch.
#pragma once

#include <pthread.h>
#include <signal.h>

#include "context.h"

namespace faults {

constexpr int signals[] = {SIGFPE, SIGSEGV, SIGBUS, SIGILL}, count = sizeof signals / sizeof *signals;
static struct sigaction previous[count];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int launches;
static pthread_key_t running;  // each core's Scheduler. Unlike a thread_local, it is safe to read in a handler

__attribute__((constructor)) static void initialise() { pthread_key_create(&running, nullptr); }

// Steps over a `div` or `idiv`, and leaves a quotient of all ones.
static bool skip_division(void* state) {
#if defined(__x86_64__) && defined(__linux__)
    greg_t* registers = static_cast<ucontext_t*>(state)->uc_mcontext.gregs;
    const unsigned char* code = reinterpret_cast<unsigned char*>(registers[REG_RIP]);
    bool wide = false;
    for (; *code == 0x66 || *code == 0x64 || (*code & 0xf0) == 0x40; ++code) wide = (*code & 0xf8) == 0x48;
    if ((*code++ & 0xfe) != 0xf6) return false;
    const int form = *code >> 6;
    int base = *code++ & 7;
    if (form != 3 && base == 4) base = *code++ & 7;
    code += form == 1 ? 1 : form == 2 || (form == 0 && base == 5) ? 4 : 0;
    registers[REG_RIP] = reinterpret_cast<greg_t>(code);
    registers[REG_RAX] = wide ? -1 : 0xffffffff;
    registers[REG_RDX] = 0;
    return true;
#else
    return false;
#endif
}

static void handle(int number, siginfo_t* details, void* state) {
    if (auto* scheduler = static_cast<rg::Scheduler*>(pthread_getspecific(running))) {
        if (number == SIGFPE && skip_division(state)) return;
        scheduler->fail(number == SIGFPE   ? "it divided an integer by zero"
                        : number == SIGILL ? "it reached code whose behaviour is undefined"
                                           : "it made a null or out-of-bounds access; check=True finds the line");
    }
    // Not a kernel's fault. The instruction runs again, and meets the handler that was there before.
    for (int i = 0; i < count; ++i)
        if (signals[i] == number) sigaction(number, &previous[i], nullptr);
    if (details->si_code <= 0) raise(number);
}

// Keeps the handlers in place for as long as any launch runs.
struct FaultHandlers {
    FaultHandlers() {
        struct sigaction ours = {};
        ours.sa_sigaction = handle;
        ours.sa_flags = SA_SIGINFO | SA_NODEFER;
        pthread_mutex_lock(&lock);
        if (launches++ == 0)
            for (int i = 0; i < count; ++i) sigaction(signals[i], &ours, &previous[i]);
        pthread_mutex_unlock(&lock);
    }
    ~FaultHandlers() {
        pthread_mutex_lock(&lock);
        if (--launches == 0)
            for (int i = 0; i < count; ++i) sigaction(signals[i], &previous[i], nullptr);
        pthread_mutex_unlock(&lock);
    }
};

}  // namespace faults
