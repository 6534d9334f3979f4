/* Checks each load and store that a kernel makes. */
#ifndef DT_EMULATION_ACCESSES_H
#define DT_EMULATION_ACCESSES_H

#include <cstddef>

namespace emulation {

/* Code that runs on these stacks is device code. */
void watch_accesses(const char *stacks, size_t bytes);

/* Before a grid, since allocations may have come and gone. */
void forget_allocations();

/* After a block, so that the next finds no plausible values there. */
void poison_shared_memory();

} // namespace emulation

#endif
