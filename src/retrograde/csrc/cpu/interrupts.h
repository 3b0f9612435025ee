// Ctrl-C stops a launch of the main thread's. Python sees the signal once the launch has returned.
#pragma once

#include <pthread.h>
#include <signal.h>

#include "faults.h"

namespace interrupts {

static struct sigaction previous;
static pthread_t launcher;
static volatile sig_atomic_t pending;

static void handle(int) {
    if (pthread_equal(pthread_self(), launcher)) pending = true;
    if (!pending) pthread_kill(launcher, SIGINT);
    else if (auto* scheduler = static_cast<rg::Scheduler*>(pthread_getspecific(faults::running))) scheduler->interrupt();
}

static void block() {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

// A child that another thread forks during a launch has none of that launch's threads.
static void leave_launch() {
    struct sigaction present;
    sigaction(SIGINT, nullptr, &present);
    if (present.sa_handler == handle) sigaction(SIGINT, &previous, nullptr);
    pending = false;
    faults::lock = PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void initialise() { pthread_atfork(nullptr, nullptr, leave_launch); }

struct InterruptHandler {
    const bool interruptible;

    explicit InterruptHandler(bool interruptible) : interruptible(interruptible) {
        if (!interruptible) return;
        struct sigaction ours = {};
        ours.sa_handler = handle;
        ours.sa_flags = SA_NODEFER | SA_RESTART;  // it may not return
        launcher = pthread_self();
        sigaction(SIGINT, &ours, &previous);
    }
    ~InterruptHandler() {
        if (!interruptible) return;
        sigaction(SIGINT, &previous, nullptr);
        if (pending) pending = false, raise(SIGINT);
    }
};

}  // namespace interrupts
