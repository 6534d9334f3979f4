/* Checks each load and store that a kernel makes.
 *
 * With -fsanitize=kernel-address the compiler calls a function before every access, and leaves it
 * to us to define. A kernel may reach its stack, an allocation, and the module's own data, which
 * holds the constants and the shared arrays. */
#include "accesses.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <vector>

#include "emulation.h"

extern const uint3 threadIdx, blockIdx;

/* The linker's names for the two ends of this module. */
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace emulation {
namespace {

struct Range {
    uintptr_t begin, end;

    bool holds(uintptr_t address, size_t bytes) const {
        return address >= begin && address + bytes <= end;
    }
};

Range stacks;
Range recent[4];
unsigned replaced;
auto &shared_stores = *new std::vector<Range>;

[[noreturn]] void report(const char *problem, uintptr_t address, size_t bytes, bool store,
                         const char *code) {
    Dl_info module = {};
    dladdr(code, &module);
    fault("%s: thread (%u, %u, %u) of block (%u, %u, %u) %s %zu bytes at %#zx\n"
          "  for its line: addr2line -Cfie %s %#tx",
          problem, threadIdx.x, threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z,
          store ? "writes" : "reads", bytes, address, module.dli_fname, code - 1 - __ehdr_start);
}

__attribute__((noinline)) void check_slowly(uintptr_t address, size_t bytes, size_t alignment,
                                            bool store, const void *caller) {
    const auto *code = static_cast<const char *>(caller);
    if (address % alignment != 0) {
        report("misaligned address", address, bytes, store, code);
    }
    Range module = {reinterpret_cast<uintptr_t>(__ehdr_start), reinterpret_cast<uintptr_t>(_end)};
    if (module.holds(address, bytes)) {
        if (store) {
            shared_stores.push_back({address, address + bytes});
        }
        return;
    }
    Allocation found = allocation_of(reinterpret_cast<void *>(address), bytes);
    if (!found.end) {
        report(found.space == Space::pageable ? "a kernel uses host memory" : "out of bounds",
               address, bytes, store, code);
    }
    recent[replaced++ % std::size(recent)] = {found.begin, found.end};
}

inline __attribute__((always_inline)) void check(uintptr_t address, size_t bytes, size_t alignment,
                                                 bool store) {
    char here;
    if (stacks.holds(address, bytes) || !stacks.holds(reinterpret_cast<uintptr_t>(&here), 1)) {
        return;
    }
    for (const Range &range : recent) {
        if (range.holds(address, bytes) && address % alignment == 0) {
            return;
        }
    }
    check_slowly(address, bytes, alignment, store, __builtin_return_address(0));
}

} // namespace

void watch_accesses(const char *begin, size_t bytes) {
    stacks = {reinterpret_cast<uintptr_t>(begin), reinterpret_cast<uintptr_t>(begin + bytes)};
}

void forget_allocations() {
    std::fill(std::begin(recent), std::end(recent), Range{});
}

void poison_shared_memory() {
    for (Range range : shared_stores) {
        memset(reinterpret_cast<void *>(range.begin), 0xFF, range.end - range.begin);
    }
    shared_stores.clear();
}

} // namespace emulation

/* The compiler picks a sized function when the type promises that alignment, as uint4 does. */
#define SIZED(bytes)                                        \
    void __asan_load##bytes##_noabort(uintptr_t address) {  \
        emulation::check(address, bytes, bytes, false);     \
    }                                                       \
    void __asan_store##bytes##_noabort(uintptr_t address) { \
        emulation::check(address, bytes, bytes, true);      \
    }

extern "C" {

SIZED(1)
SIZED(2)
SIZED(4)
SIZED(8)
SIZED(16)

void __asan_loadN_noabort(uintptr_t address, size_t bytes) {
    emulation::check(address, bytes, 1, false);
}

void __asan_storeN_noabort(uintptr_t address, size_t bytes) {
    emulation::check(address, bytes, 1, true);
}

void __asan_handle_no_return() {
}
void __asan_before_dynamic_init(const char *) {
}
void __asan_after_dynamic_init() {
}
}
