/* Copying and converting runs and blocks of strided elements, on one thread. */
#include "device/cpu/move.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "device/cpu/kernels.h"

enum {
    NARROW = 8 /* rows shorter than this cost more in calls than in elements */
};

/* Inlined with a constant size, each memcpy is one instruction. */
static inline __attribute__((always_inline)) void move_sized(char *to, int64_t to_stride,
                                                             const char *from, int64_t from_stride,
                                                             int64_t count, int64_t size) {
    int64_t i = 0;
    if (from_stride == 0 && to_stride == 1) {
        char pattern[32];
        for (int64_t j = 0; j < 32; j += size) {
            memcpy(pattern + j, from, (size_t)size);
        }
        for (; (i * size) + 32 <= count * size; i += 32 / size) {
            memcpy(to + i * size, pattern, 32);
        }
    }
#pragma GCC unroll 4
    for (; i < count; i++) {
        memcpy(to + i * to_stride * size, from + i * from_stride * size, (size_t)size);
    }
}

static void move_bits(void *to, int64_t to_stride, const void *from, int64_t from_stride,
                      int64_t count, int size) {
    if (to_stride == 1 && from_stride == 1) {
        memcpy(to, from, (size_t)(count * size));
    } else if (size == 4) {
        move_sized(to, to_stride, from, from_stride, count, 4);
    } else if (size == 8) {
        move_sized(to, to_stride, from, from_stride, count, 8);
    } else if (size == 2) {
        move_sized(to, to_stride, from, from_stride, count, 2);
    } else {
        move_sized(to, to_stride, from, from_stride, count, 1);
    }
}

/* At most DT_BLOCK dense elements. */
static void convert(void *to, dt_dtype to_dtype, const void *from, dt_dtype from_dtype,
                    int64_t count) {
    dt_convert_kernel *direct = dt_cpu_kernels.convert[to_dtype][from_dtype];
    if (direct) {
        direct(to, from, count);
        return;
    }
    float between[DT_BLOCK];
    dt_cpu_kernels.convert[DT_FLOAT32][from_dtype](between, from, count);
    dt_cpu_kernels.convert[to_dtype][DT_FLOAT32](to, between, count);
}

static void move_by_blocks(char *to, dt_dtype to_dtype, int64_t to_stride, const char *from,
                           dt_dtype from_dtype, int64_t from_stride, int64_t count) {
    int to_size = dt_dtype_size(to_dtype);
    int from_size = dt_dtype_size(from_dtype);
    dt_buffer gathered;
    dt_buffer converted;
    for (int64_t i = 0; i < count; i += DT_BLOCK) {
        int64_t run = dt_min(DT_BLOCK, count - i);
        const void *source = from + i * from_stride * from_size;
        void *target = to + i * to_stride * to_size;
        if (from_stride != 1) {
            move_bits(&gathered, 1, source, from_stride, run, from_size);
            source = &gathered;
        }
        convert(to_stride == 1 ? target : &converted, to_dtype, source, from_dtype, run);
        if (to_stride != 1) {
            move_bits(target, to_stride, &converted, 1, run, to_size);
        }
    }
}

void dt_cpu_move(void *to, dt_dtype to_dtype, int64_t to_stride, const void *from,
                 dt_dtype from_dtype, int64_t from_stride, int64_t count) {
    if (to_dtype == from_dtype) {
        move_bits(to, to_stride, from, from_stride, count, dt_dtype_size(to_dtype));
    } else if (from_stride == 0) {
        dt_element value;
        convert(&value, to_dtype, from, from_dtype, 1);
        move_bits(to, to_stride, &value, 0, count, dt_dtype_size(to_dtype));
    } else {
        move_by_blocks(to, to_dtype, to_stride, from, from_dtype, from_stride, count);
    }
}

void dt_cpu_stream(void *to, const void *from, int64_t bytes) {
    int64_t done = dt_min((int64_t)(-(uintptr_t)to % DT_CACHE_LINE), bytes);
    int64_t lines = (bytes - done) / DT_CACHE_LINE;
    memcpy(to, from, (size_t)done);
    dt_cpu_kernels.stream((char *)to + done, (const char *)from + done, lines);
    done += lines * DT_CACHE_LINE;
    memcpy((char *)to + done, (const char *)from + done, (size_t)(bytes - done));
}

void dt_cpu_end_stream(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static void copy_rows(dt_matrix to, dt_matrix from, int64_t rows, int64_t columns) {
    int64_t size = dt_dtype_size(to.dtype);
    int64_t to_step = to.row_stride * size;
    int64_t from_step = from.row_stride * dt_dtype_size(from.dtype);
    bool plain = to.dtype == from.dtype && to.column_stride == 1 && from.column_stride == 1;
    for (int64_t row = 0; row < rows; row++) {
        if (plain) {
            memcpy(to.data + row * to_step, from.data + row * from_step, (size_t)(columns * size));
        } else {
            dt_cpu_move(to.data + row * to_step, to.dtype, to.column_stride,
                        from.data + row * from_step, from.dtype, from.column_stride, columns);
        }
    }
}

void dt_matrix_copy(dt_matrix to, dt_matrix from, int64_t rows, int64_t columns) {
    if (columns >= NARROW || rows < 2 * NARROW) {
        copy_rows(to, from, rows, columns);
        return;
    }
    for (int64_t row = 0; row < rows; row += DT_BLOCK / 4) {
        copy_rows(dt_matrix_transposed(dt_matrix_from(to, row, 0)),
                  dt_matrix_transposed(dt_matrix_from(from, row, 0)), columns,
                  dt_min(DT_BLOCK / 4, rows - row));
    }
}
