/* What a kernel that g++ has compiled asks of the emulated GPU. shim.h builds CUDA C++ on it. */
#ifndef DT_EMULATION_KERNEL_H
#define DT_EMULATION_KERNEL_H

#include <cuda_runtime_api.h>
#include <stdint.h>

namespace emulation {

/* Queues a grid. Each of its threads calls `body` with the same copy of `closure`. */
cudaError_t launch(const cudaLaunchConfig_t *config, void (*body)(const void *closure),
                   const void *closure, size_t closure_bytes);

/* Waits for the block's other threads, and gives how many of all had `vote`, and how many not. */
struct Votes {
    int yes, no;
};
Votes meet_block(bool vote, const char *file, int line);

/* Waits for the lanes in `mask`, and gives each one's value. Lanes that have exited are absent. */
struct Lanes {
    uint32_t present;
    int own;
    const uint64_t *values;
};
Lanes meet_warp(uint32_t mask, uint64_t value);

/* Reading a lane that takes no part is undefined, and gives all ones. */
enum class Shuffle {
    to_lane,
    up,
    down,
    butterfly
};
uint64_t shuffle_bits(Shuffle kind, uint32_t mask, uint64_t value, int operand, int width);

} // namespace emulation

#endif
