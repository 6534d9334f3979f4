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
typedef struct dt_cursor {
    const dt_walk *walk;
    int64_t index[DT_MAX_DIMS];
} dt_cursor;

static inline void dt_cursor_init(dt_cursor *cursor, const dt_walk *walk, int64_t position) {
    cursor->walk = walk;
    cursor->index[0] = 0;
    for (int loop = 0; loop < walk->loops; loop++) {
        if (position < walk->size[loop]) {
            cursor->index[loop] = position;
            position = 0;
        } else {
            cursor->index[loop] = position % walk->size[loop];
            position /= walk->size[loop];
        }
    }
}

/* How many elements, up to `most`, are left in the innermost loop. */
static inline int64_t dt_cursor_run(const dt_cursor *cursor, int64_t most) {
    return dt_min(cursor->walk->size[0] - cursor->index[0], most);
}

/* Like dt_cursor_run, but gives several whole runs of the two innermost loops if they are short. */
static inline int64_t dt_cursor_span(const dt_cursor *cursor, int64_t most) {
    const dt_walk *walk = cursor->walk;
    if (walk->loops == 1 || walk->size[0] > dt_min(most, DT_SHORT_RUN) || cursor->index[0] > 0) {
        return dt_cursor_run(cursor, most);
    }
    return dt_min(most / walk->size[0], walk->size[1] - cursor->index[1]) * walk->size[0];
}

/* Moves by no more than a run, or by whole runs within the two innermost loops. */
static inline void dt_cursor_advance(dt_cursor *cursor, int64_t count) {
    const dt_walk *walk = cursor->walk;
    if (count > walk->size[0]) {
        cursor->index[1] += count / walk->size[0] - 1;
        count = walk->size[0];
    }
    cursor->index[0] += count;
    for (int loop = 0; loop + 1 < walk->loops && cursor->index[loop] == walk->size[loop]; loop++) {
        cursor->index[loop] = 0;
        cursor->index[loop + 1]++;
    }
}

/* In bytes. */
static inline int64_t dt_cursor_offset(const dt_cursor *cursor, const dt_array *array) {
    int64_t offset = 0;
    for (int loop = 0; loop < cursor->walk->loops; loop++) {
        offset += cursor->index[loop] * dt_walk_stride(cursor->walk, loop, array);
    }
    return offset * dt_dtype_size(array->dtype);
}

static inline char *dt_cursor_address(const dt_cursor *cursor, const dt_array *array) {
    return (char *)array->data + dt_cursor_offset(cursor, array);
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

/* The two innermost loops from the cursor on, with a run in each row. */
static inline dt_matrix dt_cursor_matrix(const dt_cursor *cursor, const dt_array *array) {
    const dt_walk *walk = cursor->walk;
    return (dt_matrix){dt_cursor_address(cursor, array), array->dtype,
                       walk->loops > 1 ? dt_walk_stride(walk, 1, array) : 0,
                       dt_walk_stride(walk, 0, array)};
}

/* Whether a span of an array is dense and of a dtype, so that a kernel can use it where it is. */
static inline bool dt_walk_is_dense(const dt_walk *walk, const dt_array *array, dt_dtype dtype,
                                    int64_t count) {
    return array->dtype == dtype && dt_walk_stride(walk, 0, array) == 1 &&
           (count <= walk->size[0] || dt_walk_stride(walk, 1, array) == walk->size[0]);
}

/* Copy a span of an array to and from dense elements of `dtype`. */
void dt_cursor_load(const dt_cursor *cursor, void *to, dt_dtype dtype, const dt_array *array,
                    int64_t count);
void dt_cursor_store(const dt_cursor *cursor, const dt_array *array, void *from, dt_dtype dtype,
                     int64_t count);

/* dt_cpu_stage for a span of an array. */
static inline const void *dt_cursor_stage(const dt_cursor *cursor, void *buffer, dt_dtype dtype,
                                          const dt_array *array, int64_t count) {
    if (dt_walk_is_dense(cursor->walk, array, dtype, count)) {
        return dt_cursor_address(cursor, array);
    }
    dt_cursor_load(cursor, buffer, dtype, array, count);
    return buffer;
}

#endif
