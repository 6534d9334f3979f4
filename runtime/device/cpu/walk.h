/* Turning strided arrays of any dtype into the dense runs that kernels take. */
#ifndef DT_DEVICE_CPU_WALK_H
#define DT_DEVICE_CPU_WALK_H

#include "base/numbers.h"
#include "device/cpu/kernels.h"

enum {
    DT_ALL_DIMS = (1 << DT_MAX_DIMS) - 1,
    DT_BLOCK = 512 /* elements that are staged at a time, so that a few buffers stay in L1 */
};

typedef struct dt_block {
    _Alignas(64) char bytes[DT_BLOCK * sizeof(dt_element)];
} dt_block;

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

/* Moves by no more than dt_cursor_run. */
static inline void dt_cursor_advance(dt_cursor *cursor, int64_t count) {
    const dt_walk *walk = cursor->walk;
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

/* Copies and converts `count` elements. Strides count elements. */
void dt_cpu_move(void *to, dt_dtype to_dtype, int64_t to_stride, const void *from,
                 dt_dtype from_dtype, int64_t from_stride, int64_t count);

/* Gives elements densely in `dtype`: where they lie if they are so already, else in `buffer`. */
static inline const void *dt_cpu_stage(void *buffer, dt_dtype dtype, const void *from,
                                       dt_dtype from_dtype, int64_t stride, int64_t count) {
    if (dtype == from_dtype && (stride == 1 || count == 1)) {
        return from;
    }
    dt_cpu_move(buffer, dtype, 1, from, from_dtype, stride, count);
    return buffer;
}

/* The same for the run of an array at a cursor. */
static inline const void *dt_cursor_stage(const dt_cursor *cursor, void *buffer, dt_dtype dtype,
                                          const dt_array *array, int64_t count) {
    return dt_cpu_stage(buffer, dtype, dt_cursor_address(cursor, array), array->dtype,
                        dt_walk_stride(cursor->walk, 0, array), count);
}

#endif
