// Fibres: each CUDA thread of a block that cooperates has its own stack, and they take turns on one core.
#pragma once

#if defined(__x86_64__) && defined(__ELF__) && !defined(RG_PORTABLE_FIBRES)

// Saves the registers that a call must keep, and moves to the other stack. swapcontext would add a system call.
extern "C" void rg_switch(void** from, void* to);
asm(R"(
    .pushsection .text
    .type rg_switch, @function
rg_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

class Fibre {
    void* stack_pointer;

public:
    // `body` must not return.
    void prepare(char* stack, unsigned long size, void (*body)()) {
        void** top = reinterpret_cast<void**>(stack + size);
        top[-1] = nullptr;
        top[-2] = reinterpret_cast<void*>(body);
        stack_pointer = top - 8;
    }
    void switch_to(Fibre& other) { rg_switch(&stack_pointer, other.stack_pointer); }
};

#else

#include <ucontext.h>

class Fibre {
    ucontext_t state;
    char machine_state[1024];  // macOS keeps it past the end of ucontext_t

public:
    void prepare(char* stack, unsigned long size, void (*body)()) {
        getcontext(&state);
        state.uc_stack.ss_sp = stack;
        state.uc_stack.ss_size = size;
        state.uc_link = nullptr;
        makecontext(&state, body, 0);
    }
    void switch_to(Fibre& other) { swapcontext(&state, &other.state); }
};

#endif
