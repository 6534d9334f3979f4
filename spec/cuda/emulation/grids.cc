/* Runs kernels: one block at a time, and in it one warp at a time, as far as it can go.
 *
 * A CUDA thread runs on a fiber until it meets others or exits. One that never waits leaves its
 * fiber to the next thread, so a kernel without barriers costs a call per thread. */
#include <algorithm>
#include <cstring>
#include <sys/mman.h>
#include <utility>
#include <vector>

#include "accesses.h"
#include "emulation.h"
#include "fiber.h"
#include "kernel.h"

/* Kernels see these under CUDA's names, as constants. */
uint3 thread_index asm("threadIdx");
uint3 block_index asm("blockIdx");
dim3 block_size asm("blockDim");
dim3 grid_size asm("gridDim");

namespace emulation {
namespace {

constexpr int warp_size = 32;
constexpr int most_threads = 1024;
constexpr size_t stack_bytes = (size_t{128} << 10) + 320; /* staggered over the cache's sets */

struct Thread {
    Fiber fiber;
    uint3 index;
    uint32_t mask; /* of the lanes that it waits for */
};

/* Each field is a set of lanes. A live lane that is in none of the others is running. */
struct Warp {
    uint32_t live, unstarted, ready, at_warp, at_block;
    uint64_t offered[warp_size], exchanged[warp_size];
};

struct Barrier {
    const char *file;
    int line;
    Votes votes;
};

void (*body)(const void *);
const void *closure;
bool reversed;

Fiber scheduler;
Thread threads[most_threads];
Warp warps[most_threads / warp_size];
int running; /* the thread's number in its block */
char *stacks;
int stacks_in_use;
uint32_t released; /* the lanes of the running warp whose values have just been exchanged */
Barrier gathering;
Votes last_votes;

uint32_t bit(int lane) {
    return uint32_t{1} << lane;
}

/* Makes the next lane of a set the running thread. */
Thread &take_next(int warp, uint32_t &lanes) {
    int lane = reversed ? warp_size - 1 - __builtin_clz(lanes) : __builtin_ctz(lanes);
    lanes &= ~bit(lane);
    running = warp * warp_size + lane;
    thread_index = threads[running].index;
    return threads[running];
}

void run_unstarted() {
    int stack = stacks_in_use;
    int number = running / warp_size;
    Warp &warp = warps[number];
    while (warp.unstarted) {
        take_next(number, warp.unstarted);
        body(closure);
        warp.live &= ~bit(running % warp_size);
    }
    stacks_in_use -= stacks_in_use == stack;
    Fiber finished;
    finished.switch_to(scheduler);
}

/* Goes straight to the next lane if one is ready, which halves the switches. */
void suspend() {
    Fiber &own = threads[running].fiber;
    Warp &warp = warps[running / warp_size];
    own.switch_to(warp.ready ? take_next(running / warp_size, warp.ready).fiber : scheduler);
}

/* Readies each set of lanes in which all that are alive have arrived with the same mask. */
void release_lanes(int number) {
    Warp &warp = warps[number];
    const Thread *lanes = &threads[number * warp_size];
    for (uint32_t rest = warp.at_warp; rest;) {
        uint32_t mask = lanes[__builtin_ctz(rest)].mask;
        uint32_t arrived = 0;
        for (int lane = 0; lane < warp_size; lane++) {
            arrived |= lanes[lane].mask == mask ? bit(lane) & rest : 0;
        }
        rest &= ~arrived;
        warp.ready |= arrived == (mask & warp.live) ? arrived : 0;
    }
    warp.at_warp &= ~warp.ready;
    memcpy(warp.exchanged, warp.offered, sizeof warp.offered);
}

void run_warp(int number) {
    Warp &warp = warps[number];
    while (warp.unstarted) {
        Fiber fresh;
        fresh.prepare(stacks + stacks_in_use++ * stack_bytes, stack_bytes, run_unstarted);
        running = number * warp_size;
        scheduler.switch_to(fresh);
    }
    while (warp.ready || warp.at_warp) {
        if (!warp.ready) {
            release_lanes(number);
            released = warp.ready;
        }
        if (!warp.ready) {
            fault("lanes %08x of warp %d wait for lanes that never come with the same mask",
                  warp.at_warp, number);
        }
        scheduler.switch_to(take_next(number, warp.ready).fiber);
    }
}

void run_block(int thread_count) {
    int warp_count = (thread_count + warp_size - 1) / warp_size;
    for (int i = 0; i < warp_count; i++) {
        int lanes = std::min(thread_count - i * warp_size, warp_size);
        warps[i].live = warps[i].unstarted = ~uint32_t{0} >> (warp_size - lanes);
    }
    stacks_in_use = 0;
    do {
        gathering = {};
        for (int i = 0; i < warp_count; i++) {
            run_warp(reversed ? warp_count - 1 - i : i);
        }
        for (int i = 0; i < warp_count; i++) {
            warps[i].ready = std::exchange(warps[i].at_block, 0);
        }
        last_votes = gathering.votes;
    } while (gathering.file);
    poison_shared_memory();
}

uint3 position_in(dim3 size, uint64_t number) {
    return {static_cast<unsigned>(number % size.x), static_cast<unsigned>(number / size.x % size.y),
            static_cast<unsigned>(number / size.x / size.y)};
}

uint64_t volume(dim3 size) {
    return uint64_t{size.x} * size.y * size.z;
}

void map_stacks() {
    void *mapping = mmap(nullptr, most_threads * stack_bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) {
        fault("cannot map the threads' stacks");
    }
    madvise(mapping, most_threads * stack_bytes, MADV_NOHUGEPAGE);
    stacks = static_cast<char *>(mapping);
    watch_accesses(stacks, most_threads * stack_bytes);
}

void run_grid(dim3 grid, dim3 block) {
    int thread_count = static_cast<int>(volume(block));
    if (thread_count != static_cast<int>(volume(block_size)) || block.x != block_size.x ||
        block.y != block_size.y) {
        for (int i = 0; i < thread_count; i++) {
            threads[i].index = position_in(block, i);
        }
    }
    grid_size = grid;
    block_size = block;
    forget_allocations();
    for (uint64_t i = 0, blocks = volume(grid); i < blocks; i++) {
        block_index = position_in(grid, reversed ? blocks - 1 - i : i);
        run_block(thread_count);
    }
}

bool is_within(dim3 size, dim3 limit) {
    return volume(size) > 0 && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

} // namespace

cudaError_t launch(const cudaLaunchConfig_t *config, void (*kernel)(const void *),
                   const void *arguments, size_t bytes) {
    Entry entry("launches");
    dim3 grid = config->gridDim;
    dim3 block = config->blockDim;
    if (!is_within(grid, {INT32_MAX, 65535, 65535}) || !is_within(block, {1024, 1024, 64}) ||
        volume(block) > most_threads) {
        complain("cannot launch %u x %u x %u blocks of %u x %u x %u threads", grid.x, grid.y,
                 grid.z, block.x, block.y, block.z);
        return failed(cudaErrorInvalidConfiguration);
    }
    if (!is_stream(config->stream)) {
        return refuse("a launch", "not a stream of this GPU", cudaErrorInvalidResourceHandle);
    }
    if (config->dynamicSmemBytes > 0 || config->numAttrs > 0) {
        fault("dynamic shared memory and launch attributes are not emulated");
    }
    if (!stacks) {
        map_stacks();
        reversed = settings().reversed;
    }
    const auto *first = static_cast<const char *>(arguments);
    enqueue(config->stream, [=, copy = std::vector<char>(first, first + bytes)] {
        body = kernel;
        closure = copy.data();
        run_grid(grid, block);
        return true;
    });
    return cudaSuccess;
}

Votes meet_block(bool vote, const char *file, int line) {
    if (gathering.file && (gathering.line != line || gathering.file != file)) {
        fault("threads of one block wait at different barriers: %s:%d and %s:%d", gathering.file,
              gathering.line, file, line);
    }
    gathering.file = file;
    gathering.line = line;
    (vote ? gathering.votes.yes : gathering.votes.no)++;
    warps[running / warp_size].at_block |= bit(running % warp_size);
    suspend();
    return last_votes;
}

Lanes meet_warp(uint32_t mask, uint64_t value) {
    int lane = running % warp_size;
    Warp &warp = warps[running / warp_size];
    if (!(mask & bit(lane))) {
        fault("lane %d is not in the mask %08x that it passed", lane, mask);
    }
    threads[running].mask = mask;
    warp.offered[lane] = value;
    warp.at_warp |= bit(lane);
    suspend();
    return {mask & released, lane, warp.exchanged};
}

uint64_t shuffle_bits(Shuffle kind, uint32_t mask, uint64_t value, int operand, int width) {
    if (width < 1 || width > warp_size || (width & (width - 1))) {
        fault("a shuffle's width is %d, but must be a power of two up to 32", width);
    }
    Lanes lanes = meet_warp(mask, value);
    int first = lanes.own & -width;
    int source = kind == Shuffle::to_lane ? first + (operand & (width - 1))
                 : kind == Shuffle::up    ? lanes.own - (operand & 31)
                 : kind == Shuffle::down  ? lanes.own + (operand & 31)
                                          : lanes.own ^ (operand & 31);
    if (source >= first + width || (kind == Shuffle::up && source < first)) {
        return value;
    }
    return lanes.present & bit(source) ? lanes.values[source] : ~uint64_t{0};
}

} // namespace emulation
