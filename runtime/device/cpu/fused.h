/* Running a fused map on a part of its elements, for the kernels that it is a prologue or an
 * epilogue of. */
#ifndef DT_DEVICE_CPU_FUSED_H
#define DT_DEVICE_CPU_FUSED_H

#include "device/cpu/walk.h"
#include "device/fused.h"

enum {
    DT_FUSED_BLOCK_BYTES = 2048 /* of each value, so that a dozen of them stay in L1 */
};

typedef struct dt_fused_block {
    _Alignas(DT_CACHE_LINE) char bytes[DT_FUSED_BLOCK_BYTES];
} dt_fused_block;

/* Steps that are one call of a kernel: a single one, or several on the accumulator. */
typedef struct dt_fused_segment {
    const dt_fused_step *steps, *last;
    const dt_accumulator_step *operations; /* NULL if it is not for the accumulator */
    int first;                             /* the value that the accumulator starts as */
} dt_fused_segment;

/* A map that is ready to run. Any number of threads may share it. */
typedef struct dt_cpu_fusion {
    const dt_fused_map *map;
    dt_walk walk;
    int64_t cost;      /* of an element, as dt_cpu_parallel counts */
    uint32_t dense;    /* a mask of the arrays that lie in row-major order */
    uint32_t varying;  /* of those that are read for each block */
    uint32_t fetched;  /* of those that are worth prefetching */
    uint32_t streamed; /* of those that are written past the caches */
    int segment_count;
    dt_fused_segment segments[DT_FUSED_STEPS];
    dt_accumulator_step operations[3 * DT_FUSED_STEPS];
    dt_fused_block constants[DT_FUSED_ARRAYS];
} dt_cpu_fusion;

/* Gives `room`, or NULL if there is no map. */
const dt_cpu_fusion *dt_cpu_prepare_fusion(dt_cpu_fusion *room, const dt_fused_map *map);

/* These take `count` dense elements of a dtype, which are those from `first` on in row-major order.
 * A kernel must pass over each element just once. */

void dt_cpu_run_prologue(const dt_cpu_fusion *fusion, int64_t first, int64_t count, void *to,
                         dt_dtype dtype);

/* The elements are first rounded to the dtype of the kernel's result. */
void dt_cpu_run_epilogue(const dt_cpu_fusion *fusion, int64_t first, int64_t count,
                         const void *from, dt_dtype dtype);

/* The same for a dense tile of a result whose rows have `step` elements. */
void dt_cpu_run_epilogue_on_tile(const dt_cpu_fusion *fusion, int64_t first, int64_t step,
                                 dt_matrix tile, int64_t height, int64_t width);

#endif
