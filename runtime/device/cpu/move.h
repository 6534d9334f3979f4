/* Copying and converting runs and blocks of strided elements, on one thread. */
#ifndef DT_DEVICE_CPU_MOVE_H
#define DT_DEVICE_CPU_MOVE_H

#include "base/dtype.h"
#include "base/numbers.h"

enum {
    DT_CACHE_LINE = 64,
    DT_BLOCK = 512 /* elements that are staged at a time, so that a few buffers stay in L1 */
};

typedef struct dt_buffer {
    _Alignas(64) char bytes[DT_BLOCK * sizeof(dt_element)];
} dt_buffer;

/* Copies and converts `count` elements. Strides count elements. */
void dt_cpu_move(void *to, dt_dtype to_dtype, int64_t to_stride, const void *from,
                 dt_dtype from_dtype, int64_t from_stride, int64_t count);

/* A memcpy that writes past the caches, which saves reading the lines that it overwrites. Other
 * threads may not see the bytes until this one has called dt_cpu_end_stream. */
void dt_cpu_stream(void *to, const void *from, int64_t bytes);
void dt_cpu_end_stream(void);

/* Starts to fetch lines that will soon be written, from memory or from another core's cache. */
static inline void dt_cpu_prefetch_to_write(const void *start, size_t bytes) {
    for (const char *line = start; line < (const char *)start + bytes; line += DT_CACHE_LINE) {
#ifdef __x86_64__
        __asm__("prefetchw %0" : : "m"(*line)); /* the builtin needs -mprfchw */
#else
        __builtin_prefetch(line, 1);
#endif
    }
}

/* Gives elements densely in `dtype`: where they lie if they are so already, else in `buffer`. */
static inline const void *dt_cpu_stage(void *buffer, dt_dtype dtype, const void *from,
                                       dt_dtype from_dtype, int64_t stride, int64_t count) {
    if (dtype == from_dtype && (stride == 1 || count == 1)) {
        return from;
    }
    dt_cpu_move(buffer, dtype, 1, from, from_dtype, stride, count);
    return buffer;
}

/* Strides count elements. */
typedef struct dt_matrix {
    char *data;
    dt_dtype dtype;
    int64_t row_stride;
    int64_t column_stride;
} dt_matrix;

/* The part of a matrix that starts at an element. */
static inline dt_matrix dt_matrix_from(dt_matrix matrix, int64_t row, int64_t column) {
    matrix.data +=
        (row * matrix.row_stride + column * matrix.column_stride) * dt_dtype_size(matrix.dtype);
    return matrix;
}

static inline dt_matrix dt_matrix_transposed(dt_matrix matrix) {
    return (dt_matrix){matrix.data, matrix.dtype, matrix.column_stride, matrix.row_stride};
}

void dt_matrix_copy(dt_matrix to, dt_matrix from, int64_t rows, int64_t columns);

#endif
