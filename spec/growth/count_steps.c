/* The counters of the library that `make test-growth` builds. */
#include <malloc.h>

#include "dtlua.h"

static double steps;
static double allocated;

dt_status __real_dt_cpu_allocate(size_t bytes, void **block);

/* The linker sends the allocations of tensors here. */
dt_status __wrap_dt_cpu_allocate(size_t bytes, void **block) {
    allocated += (double)bytes;
    return __real_dt_cpu_allocate(bytes, block);
}

/* The compiler calls this in every basic block. */
void __sanitizer_cov_trace_pc(void) {
    steps++;
}

DT_API double dt_steps_taken(void) {
    return steps;
}

DT_API double dt_bytes_allocated(void) {
    return allocated;
}

DT_API double dt_bytes_on_heap(void) {
    struct mallinfo2 heap = mallinfo2();
    return (double)(heap.uordblks + heap.hblkhd);
}
