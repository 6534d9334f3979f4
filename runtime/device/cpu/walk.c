/* Turning strided arrays of any dtype into the dense runs that kernels take. */
#include "device/cpu/walk.h"

#include <string.h>

static bool continues(const dt_array *array, int outer, int inner, int64_t inner_size) {
    return array->immediate || array->stride[outer] == array->stride[inner] * inner_size;
}

void dt_walk_init(dt_walk *walk, unsigned dims, const dt_array *first, const dt_array *others,
                  int other_count) {
    int last = -1;
    walk->numel = 1;
    walk->size[0] = 1;
    walk->dim[0] = -1;
    for (int d = first->ndim - 1; d >= 0; d--) {
        int64_t size = first->shape[d];
        if (!(dims >> d & 1) || size == 1) {
            continue;
        }
        bool merge = last >= 0 && continues(first, d, walk->dim[last], walk->size[last]);
        for (int i = 0; merge && i < other_count; i++) {
            merge = continues(&others[i], d, walk->dim[last], walk->size[last]);
        }
        if (merge) {
            walk->size[last] *= size;
        } else {
            last++;
            walk->size[last] = size;
            walk->dim[last] = d;
        }
        walk->numel *= size;
    }
    walk->loops = last < 0 ? 1 : last + 1;
}

void dt_walk_follow(dt_walk *walk, const dt_array *array) {
    for (int loop = 1; loop < walk->loops; loop++) {
        int dim = walk->dim[loop];
        int64_t size = walk->size[loop];
        int place = loop;
        for (; place > 0 && array->stride[walk->dim[place - 1]] > array->stride[dim]; place--) {
            walk->dim[place] = walk->dim[place - 1];
            walk->size[place] = walk->size[place - 1];
        }
        walk->dim[place] = dim;
        walk->size[place] = size;
    }
}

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
    dt_block gathered;
    dt_block converted;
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
