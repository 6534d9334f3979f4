/* The floors of memory: "copy:BYTES" on each rank, and "read:BYTES" by all ranks together. */
#include "native.h"
#include "vector.h"

#include <stdlib.h>

/* Reading is timed on a buffer that no cache holds, and the time is scaled to BYTES. */
enum {
    READ_BYTES = 1 << 30,
    BLOCK = 1 << 16, /* floats, few enough for their sum to be exact */
    SUMS = 8
};

static size_t count;
static float *source;
static float *target;
static double total;

static size_t bytes_in(const char *name) {
    return strtoull(strchr(name, ':') + 1, NULL, 10);
}

static void make_source(size_t floats) {
    count = floats;
    source = allocate(count);
    for (size_t i = 0; i < count; i++) {
        source[i] = (float)(i & 3);
    }
}

static void copy(int way) {
    copy_floats(target, source, count, way == 1);
}

static bool take_copy(void) {
    bool right = memcmp(target, source, count * sizeof(float)) == 0;
    memset(target, 0, count * sizeof(float));
    return right;
}

Work prepare_copy(const char *name) {
    make_source(bytes_in(name) / sizeof(Vector) * LANES);
    target = allocate(count);
    return (Work){2, copy, take_copy, 1};
}

/* Reads at several places at once, since some processors then keep more loads in flight. */
static inline __attribute__((always_inline)) float sum_block(const float *block, size_t streams) {
    Vector sums[SUMS] = {0};
    for (size_t i = 0; i < BLOCK / streams; i += SUMS / streams * LANES) {
#pragma GCC unroll 8
        for (size_t k = 0; k < SUMS; k++) {
            sums[k] += load(block + k % streams * (BLOCK / streams) + i + k / streams * LANES);
        }
    }
    Vector all = sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) {
        sum += all[lane];
    }
    return sum;
}

static void read_source(int way) {
    total = 0;
    for (const float *block = source; block < source + count; block += BLOCK) {
        total += way == 0   ? sum_block(block, 1)
                 : way == 1 ? sum_block(block, 2)
                 : way == 2 ? sum_block(block, 4)
                            : sum_block(block, 8);
    }
}

static bool take_total(void) {
    return total == 1.5 * (double)count;
}

Work prepare_read(const char *name) {
    make_source(READ_BYTES / sizeof(float) / ranks / BLOCK * BLOCK);
    double bytes_read = (double)(count * sizeof(float) * ranks);
    return (Work){4, read_source, take_total, (double)bytes_in(name) / bytes_read};
}
