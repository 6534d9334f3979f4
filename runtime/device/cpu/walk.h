/* Turning strided arrays of any dtype into the dense runs that kernels take. */
#ifndef DT_DEVICE_CPU_WALK_H
#define DT_DEVICE_CPU_WALK_H

#include "device/cpu/kernels.h"
#include "device/cpu/move.h"

enum {
    DT_ALL_DIMS = (1 << DT_MAX_DIMS) - 1,
    DT_SHORT_RUN = 32 /* up to here, staging several runs beats a kernel call for each */
};

/* Nested loops over some dims of arrays that agree in them, innermost first. Dims of size 1 are
 * dropped, and neighbours are merged if every array allows it. There is always one loop. */
typedef struct dt_walk {
    int loops;
    int64_t numel;
    int64_t size[DT_MAX_DIMS];
    int dim[DT_MAX_DIMS]; /* whose stride the loop follows; -1 if there is only one element */
} dt_walk;

/* Visits the dims in the bit mask `dims` in row-major order, with the sizes of `first`. */
void dt_walk_init(dt_walk *walk, unsigned dims, const dt_array *first, const dt_array *others,
                  int other_count);

/* Reorders the loops so that an array's smaller strides are inside. */
void dt_walk_follow(dt_walk *walk, const dt_array *array);

static inline int64_t dt_walk_stride(const dt_walk *walk, int loop, const dt_array *array) {
    return array->immediate || walk->dim[loop] < 0 ? 0 : array->stride[walk->dim[loop]];
}

/* A place in a walk that is not empty. */
typedef struct dt_walker {
    const dt_walk *walk;
    int64_t index[DT_MAX_DIMS];
} dt_walker;

static inline void dt_walker_init(dt_walker *walker, const dt_walk *walk, int64_t position) {
    *walker = (dt_walker){.walk = walk};
    for (int loop = 0; loop < walk->loops; loop++) {
        if (position < walk->size[loop]) {
            walker->index[loop] = position;
            position = 0;
        } else {
            walker->index[loop] = position % walk->size[loop];
            position /= walk->size[loop];
        }
    }
}

/* How many elements, up to `most`, are left in the innermost loop. */
static inline int64_t dt_walker_run(const dt_walker *walker, int64_t most) {
    return dt_min(walker->walk->size[0] - walker->index[0], most);
}

/* Like dt_walker_run, but gives as many whole runs of the two innermost loops as fit. */
static inline int64_t dt_walker_runs(const dt_walker *walker, int64_t most) {
    const dt_walk *walk = walker->walk;
    if (walk->loops == 1 || walk->size[0] > most || walker->index[0] > 0) {
        return dt_walker_run(walker, most);
    }
    return dt_min(most / walk->size[0], walk->size[1] - walker->index[1]) * walk->size[0];
}

/* One run, or several if they are short. */
static inline int64_t dt_walker_span(const dt_walker *walker, int64_t most) {
    return walker->walk->size[0] > DT_SHORT_RUN ? dt_walker_run(walker, most)
                                                : dt_walker_runs(walker, most);
}

/* Moves by no more than a run, or by whole runs within the two innermost loops. */
static inline void dt_walker_advance(dt_walker *walker, int64_t count) {
    const dt_walk *walk = walker->walk;
    if (count > walk->size[0]) {
        walker->index[1] += count / walk->size[0] - 1;
        count = walk->size[0];
    }
    walker->index[0] += count;
    for (int loop = 0; loop + 1 < walk->loops && walker->index[loop] == walk->size[loop]; loop++) {
        walker->index[loop] = 0;
        walker->index[loop + 1]++;
    }
}

/* In bytes. */
static inline int64_t dt_walker_offset(const dt_walker *walker, const dt_array *array) {
    int64_t offset = 0;
    for (int loop = 0; loop < walker->walk->loops; loop++) {
        offset += walker->index[loop] * dt_walk_stride(walker->walk, loop, array);
    }
    return offset * dt_dtype_size(array->dtype);
}

static inline char *dt_walker_address(const dt_walker *walker, const dt_array *array) {
    return (char *)array->data + dt_walker_offset(walker, array);
}

/* The number of elements if they lie side by side in row-major order, and otherwise -1. */
static inline int64_t dt_dense_count(const dt_array *array) {
    int64_t count = 1;
    for (int d = array->ndim - 1; d >= 0; d--) {
        if (array->stride[d] != count && array->shape[d] != 1) {
            return -1;
        }
        count *= array->shape[d];
    }
    return count;
}

/* The two innermost loops from the walker on, with a run in each row. */
static inline dt_matrix dt_walker_matrix(const dt_walker *walker, const dt_array *array) {
    const dt_walk *walk = walker->walk;
    return (dt_matrix){dt_walker_address(walker, array), array->dtype,
                       walk->loops > 1 ? dt_walk_stride(walk, 1, array) : 0,
                       dt_walk_stride(walk, 0, array)};
}

/* Whether a span of an array is dense and of a dtype, so that a kernel can use it where it is. */
static inline bool dt_walk_is_dense(const dt_walk *walk, const dt_array *array, dt_dtype dtype,
                                    int64_t count) {
    return array->dtype == dtype && dt_walk_stride(walk, 0, array) == 1 &&
           (count <= walk->size[0] || dt_walk_stride(walk, 1, array) == walk->size[0]);
}

/* Whether to write `out` with dt_cpu_stream: it has long dense runs in a block too large to be
 * cached, and is not being read. */
bool dt_walk_should_stream(const dt_walk *walk, const dt_array *out, const dt_array *inputs,
                           int count);

/* Copy a span of an array to and from dense elements of `dtype`. */
void dt_walker_load(const dt_walker *walker, void *to, dt_dtype dtype, const dt_array *array,
                    int64_t count);
void dt_walker_store(const dt_walker *walker, const dt_array *array, void *from, dt_dtype dtype,
                     int64_t count);

/* dt_cpu_stage for a span of an array. */
static inline const void *dt_walker_stage(const dt_walker *walker, void *buffer, dt_dtype dtype,
                                          const dt_array *array, int64_t count) {
    if (dt_walk_is_dense(walker->walk, array, dtype, count)) {
        return dt_walker_address(walker, array);
    }
    dt_walker_load(walker, buffer, dtype, array, count);
    return buffer;
}

#endif
