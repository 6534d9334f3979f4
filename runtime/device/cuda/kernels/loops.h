/* Planning a launch on the host: strided arrays become a few nested loops, and those become a
 * numbering of work items that a thread can undo quickly. */
#ifndef DT_DEVICE_CUDA_KERNELS_LOOPS_H
#define DT_DEVICE_CUDA_KERNELS_LOOPS_H

#include "base/numbers.h"
#include "device/device.h"

enum {
    DT_EVERY_DIM = (1 << DT_MAX_DIMS) - 1,
    DT_MOST_OPERANDS = 4,
    DT_VECTOR_BYTES = 16 /* the widest access that a thread can make */
};

/* Loops over some dims of arrays that agree in them, innermost first. There is always one. */
typedef struct dt_loops {
    int count;
    int64_t size[DT_MAX_DIMS];
    int64_t stride[DT_MAX_DIMS][DT_MOST_OPERANDS]; /* in bytes */
} dt_loops;

/* Takes the dims in the bit mask `dims`, with the sizes of the first array and in the order of its
 * memory. Dims of size 1 are dropped, and neighbours are merged if every array allows it. */
void dt_loops_init(dt_loops *loops, unsigned dims, const dt_array *const *arrays, int count);

static inline int64_t dt_loops_numel(const dt_loops *loops) {
    return dt_product(loops->count, loops->size);
}

/* The largest power of two, up to DT_VECTOR_BYTES, that divides a number or an address. */
static inline int dt_alignment(uint64_t bits) {
    return 1 << __builtin_ctzll(bits | DT_VECTOR_BYTES);
}

/* The alignment that all of an operand's innermost runs have, if the first is at `data`. */
int dt_loops_alignment(const dt_loops *loops, int operand, const void *data);

/* The widest unit in which the first two operands' innermost runs, which are dense, can move. */
int dt_loops_unit(const dt_loops *loops, int size, const void *first, const void *second);

/* Makes the innermost loop step over `factor` elements at a time. The last step may be short. */
void dt_loops_widen(dt_loops *loops, int64_t factor);

/* Division by a constant. For n and `value` below 2^31 it is (n * magic / 2^32 + n) >> shift. */
typedef struct dt_divider {
    int64_t value;
    uint32_t magic;
    uint32_t shift;
} dt_divider;

dt_divider dt_make_divider(int64_t value);

/* Numbered items that cover some loops. An item is up to `depth` elements, so that a thread has
 * several loads in flight for one round of index arithmetic. For that, the longest loop is cut
 * into `depth` parts, and an item has the same place in each: 10 elements at depth 4 are the items
 * {0, 3, 6, 9}, {1, 4, 7} and {2, 5, 8}. Neighbouring items stay neighbours in memory. */
typedef struct dt_sweep {
    int64_t items;
    int loops;
    int cut;                        /* which loop */
    int whole_parts;                /* how many parts have every place */
    int64_t last_part;              /* the length of the one after them */
    int64_t jump[DT_MOST_OPERANDS]; /* from one part to the next, in bytes */
    dt_divider size[DT_MAX_DIMS];
    int64_t stride[DT_MAX_DIMS][DT_MOST_OPERANDS];
} dt_sweep;

void dt_sweep_init(dt_sweep *sweep, const dt_loops *loops, int depth);

static inline int64_t dt_array_numel(const dt_array *array) {
    return dt_product(array->ndim, array->shape);
}

bool dt_array_is_dense(const dt_array *array);

/* The array with a stride of 0 wherever its size is 1, so that it can follow a larger one. */
dt_array dt_broadcast_ones(const dt_array *array);

#endif
