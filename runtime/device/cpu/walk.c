/* Turning strided arrays of any dtype into the dense runs that kernels take. */
#include "device/cpu/walk.h"

#include "device/cpu/cpu.h"

enum {
    SHORTEST_STREAMED_RUN = 1024, /* bytes */
    SMALLEST_STREAM = 16384
};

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

bool dt_walk_should_stream(const dt_walk *walk, const dt_array *out, const dt_array *inputs,
                           int count) {
    int size = dt_dtype_size(out->dtype);
    if (walk->numel * size < SMALLEST_STREAM || walk->size[0] * size < SHORTEST_STREAMED_RUN ||
        dt_walk_stride(walk, 0, out) != 1) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        if (inputs[i].data == out->data) {
            return false;
        }
    }
    return dt_cpu_is_uncacheable(out->data);
}

void dt_walker_load(const dt_walker *walker, void *to, dt_dtype dtype, const dt_array *array,
                    int64_t count) {
    int64_t run = dt_min(count, walker->walk->size[0]);
    dt_matrix_copy((dt_matrix){to, dtype, run, 1}, dt_walker_matrix(walker, array), count / run,
                   run);
}

void dt_walker_store(const dt_walker *walker, const dt_array *array, void *from, dt_dtype dtype,
                     int64_t count) {
    int64_t run = dt_min(count, walker->walk->size[0]);
    dt_matrix_copy(dt_walker_matrix(walker, array), (dt_matrix){from, dtype, run, 1}, count / run,
                   run);
}
