/* Fibers: stacks that take turns on one thread. */
#ifndef DT_EMULATION_FIBER_H
#define DT_EMULATION_FIBER_H

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && !defined(DT_PORTABLE_FIBERS)

/* Pushes the registers that a call must keep, changes stacks, and pops those of the other fiber.
 * swapcontext does the same 20 times more slowly, because it also swaps the signal mask. */
extern "C" void dt_switch_stack(void **from, void *to);
asm(R"(
    .pushsection .text
    .type dt_switch_stack, @function
dt_switch_stack:
    .irp register, rbx, rbp, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp register, r15, r14, r13, r12, rbp, rbx
    pop %\register
    .endr
    ret
    .size dt_switch_stack, . - dt_switch_stack
    .popsection
)");

struct Fiber {
    void *top;

    /* `start` must not return. The stack's end is aligned to 16 bytes. */
    void prepare(char *stack, size_t bytes, void (*start)()) {
        auto *end = reinterpret_cast<uintptr_t *>(stack + bytes);
        end[-1] = 0; /* where debuggers stop */
        end[-2] = reinterpret_cast<uintptr_t>(start);
        top = end - 2 - 6;
    }

    void switch_to(Fiber &other) {
        dt_switch_stack(&top, other.top);
    }
};

#else

#include <ucontext.h>

struct Fiber {
    ucontext_t context;

    void prepare(char *stack, size_t bytes, void (*start)()) {
        getcontext(&context);
        context.uc_stack = {stack, 0, bytes};
        context.uc_link = nullptr;
        makecontext(&context, start, 0);
    }

    void switch_to(Fiber &other) {
        swapcontext(&context, &other.context);
    }
};

#endif

#endif
