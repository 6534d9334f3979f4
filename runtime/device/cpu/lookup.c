/* Reading, writing and adding at ids: take, index_copy and put move slices, and gather and scatter
 * single elements. */
#include <inttypes.h>
#include <string.h>

#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"
#include "device/formulas.h"

/* A dense array on a block of the cache. */
typedef struct scratch {
    dt_array array;
    size_t bytes; /* 0 if it has no block */
} scratch;

static dt_status new_scratch(scratch *made, const dt_array *like, dt_dtype dtype) {
    size_t bytes = (size_t)(dt_product(like->ndim, like->shape) * dt_dtype_size(dtype));
    made->array = *like;
    made->array.dtype = dtype;
    dt_dense_strides(like->ndim, like->shape, made->array.stride);
    DT_TRY(dt_cpu_allocate(bytes, &made->array.data));
    made->bytes = bytes;
    return DT_OK;
}

static void release_scratch(const scratch *block) {
    if (block->bytes > 0) {
        dt_cpu_release(block->array.data, block->bytes);
    }
}

/* Turns each id into its place in the piece, or -1. */
static dt_status find_places(scratch *found, const dt_array *ids, int dim, const dt_piece *piece) {
    DT_TRY(new_scratch(found, ids, DT_INT64));
    DT_TRY(dt_cpu_copy(&found->array, ids));
    int64_t *places = found->array.data;
    for (size_t i = 0; i < found->bytes / sizeof *places; i++) {
        if (places[i] < 0 || places[i] >= piece->global[dim]) {
            return dt_invalid("index %" PRId64 " is out of range for a dim of size %" PRId64,
                              places[i], piece->global[dim]);
        }
        places[i] = dt_piece_local_index(piece, dim, places[i]);
    }
    return DT_OK;
}

/* ---- Reading ---- */

typedef struct take_job {
    const dt_array *table;
    char *out;
    const int64_t *places; /* in the piece, or -1 */
    int64_t count;
    int64_t step; /* from one slice of the table to the next, in bytes */
    dt_walk outer, inner;
    dt_element identity;
} take_job;

static void take_slice(const take_job *job, char *to, const char *from) {
    dt_dtype dtype = job->table->dtype;
    int64_t run = job->inner.size[0];
    int64_t stride = dt_walk_stride(&job->inner, 0, job->table);
    dt_walker walker;
    dt_walker_init(&walker, &job->inner, 0);
    for (int64_t done = 0; done < job->inner.numel; done += run) {
        dt_cpu_move(to + done * dt_dtype_size(dtype), dtype, 1,
                    from + dt_walker_offset(&walker, job->table), dtype, stride, run);
        dt_walker_advance(&walker, run);
    }
}

static void take_slices(const void *context, int thread, int64_t begin, int64_t end) {
    const take_job *job = context;
    dt_dtype dtype = job->table->dtype;
    int64_t id = begin % job->count;
    dt_walker outer;
    (void)thread;
    dt_walker_init(&outer, &job->outer, begin / job->count);
    for (int64_t slice = begin; slice < end; slice++) {
        char *to = job->out + slice * job->inner.numel * dt_dtype_size(dtype);
        if (job->places[id] < 0) {
            dt_cpu_move(to, dtype, 1, &job->identity, dtype, 0, job->inner.numel);
        } else if (job->inner.numel == 1) {
            memcpy(to, dt_walker_address(&outer, job->table) + job->places[id] * job->step,
                   (size_t)dt_dtype_size(dtype));
        } else {
            take_slice(job, to,
                       dt_walker_address(&outer, job->table) + job->places[id] * job->step);
        }
        if (++id == job->count) {
            id = 0;
            dt_walker_advance(&outer, 1);
        }
    }
}

/* Inlined with a constant size, each memcpy is one instruction. */
static inline __attribute__((always_inline)) void take_line(const take_job *job, char *to,
                                                            const char *from, int64_t size) {
    for (int64_t id = 0; id < job->count; id++) {
        int64_t place = job->places[id];
        const void *element = place < 0 ? (const void *)&job->identity : from + place * job->step;
        memcpy(to + id * size, element, (size_t)size);
    }
}

/* For slices of one element. The items are the lines of the table along the dim. */
static void take_lines(const void *context, int thread, int64_t begin, int64_t end) {
    take_job job = *(const take_job *)context; /* which no store can change */
    int size = dt_dtype_size(job.table->dtype);
    dt_walker outer;
    (void)thread;
    dt_walker_init(&outer, &job.outer, begin);
    for (int64_t line = begin; line < end; line++) {
        char *to = job.out + line * job.count * size;
        if (size == 4) {
            take_line(&job, to, dt_walker_address(&outer, job.table), 4);
        } else {
            take_line(&job, to, dt_walker_address(&outer, job.table), size);
        }
        dt_walker_advance(&outer, 1);
    }
}

dt_status dt_cpu_take(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                      const dt_piece *piece) {
    int size = dt_dtype_size(table->dtype);
    take_job job = {.table = table,
                    .out = out->data,
                    .count = dt_product(ids->ndim, ids->shape),
                    .step = table->stride[dim] * size,
                    .identity = dt_scalar_pack(dt_identity(DT_SUM, out->dtype), out->dtype)};
    dt_walk_init(&job.outer, (1U << dim) - 1, table, NULL, 0);
    dt_walk_init(&job.inner, ~((2U << dim) - 1), table, NULL, 0);
    scratch places = {0};
    dt_status status = find_places(&places, ids, dim, piece);
    job.places = places.array.data;
    if (status == DT_OK && job.inner.numel == 1) {
        dt_cpu_parallel(take_lines, &job, job.outer.numel, 16 * job.count);
    } else if (status == DT_OK) {
        dt_cpu_parallel(take_slices, &job, job.outer.numel * job.count,
                        2 * job.inner.numel * size + DT_CACHE_LINE);
    }
    release_scratch(&places);
    return status;
}

typedef struct gather_job {
    char *out;
    dt_array starts; /* the table's first slice, repeated along the dim */
    const int64_t *places;
    int64_t step; /* along the table's dim, in elements */
    dt_walk walk;
    dt_element identity;
} gather_job;

/* Inlined with a constant size, each memcpy is one instruction. */
static inline __attribute__((always_inline)) void
gather_run(const gather_job *job, const char *from, int64_t first, int64_t count, int64_t size) {
    int64_t stride = dt_walk_stride(&job->walk, 0, &job->starts);
    for (int64_t i = 0; i < count; i++) {
        int64_t place = job->places[first + i];
        const void *element = place < 0 ? (const void *)&job->identity
                                        : from + (i * stride + place * job->step) * size;
        memcpy(job->out + (first + i) * size, element, (size_t)size);
    }
}

static void gather_elements(const void *context, int thread, int64_t begin, int64_t end) {
    const gather_job *job = context;
    int size = dt_dtype_size(job->starts.dtype);
    dt_walker walker;
    (void)thread;
    dt_walker_init(&walker, &job->walk, begin);
    while (begin < end) {
        int64_t run = dt_walker_run(&walker, end - begin);
        const char *from = dt_walker_address(&walker, &job->starts);
        if (size == 4) {
            gather_run(job, from, begin, run, 4);
        } else if (size == 8) {
            gather_run(job, from, begin, run, 8);
        } else {
            gather_run(job, from, begin, run, size);
        }
        dt_walker_advance(&walker, run);
        begin += run;
    }
}

dt_status dt_cpu_gather(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                        const dt_piece *piece) {
    gather_job job = {.out = out->data,
                      .starts = *table,
                      .step = table->stride[dim],
                      .identity = dt_scalar_pack(dt_identity(DT_SUM, out->dtype), out->dtype)};
    job.starts.stride[dim] = 0;
    dt_walk_init(&job.walk, DT_ALL_DIMS, out, &job.starts, 1);
    scratch places = {0};
    dt_status status = find_places(&places, ids, dim, piece);
    if (status == DT_OK && table->shape[dim] == 0) {
        status = dt_cpu_fill(out, job.identity);
    } else if (status == DT_OK) {
        job.places = places.array.data;
        dt_cpu_parallel(gather_elements, &job, job.walk.numel, 32);
    }
    release_scratch(&places);
    return status;
}

/* ---- Writing ---- */

static dt_array slices_of(dt_array array, int dim, int64_t first, int64_t count) {
    array.data = (char *)array.data + first * array.stride[dim] * dt_dtype_size(array.dtype);
    array.shape[dim] = count;
    return array;
}

/* In order, so that the last of equal ids wins. Consecutive places take one copy. */
static dt_status write_slices(const dt_array *out, const dt_array *source, const int64_t *places,
                              int dim) {
    int64_t count = source->shape[dim];
    if (dt_product(source->ndim, source->shape) == count) { /* each slice is one element */
        int64_t size = dt_dtype_size(out->dtype);
        for (int64_t i = 0; i < count; i++) {
            if (places[i] >= 0) {
                memcpy((char *)out->data + places[i] * out->stride[dim] * size,
                       (char *)source->data + i * source->stride[dim] * size, (size_t)size);
            }
        }
        return DT_OK;
    }
    for (int64_t first = 0, end = 1; first < count; first = end++) {
        if (places[first] < 0) {
            continue;
        }
        while (end < count && places[end] == places[end - 1] + 1) {
            end++;
        }
        dt_array to = slices_of(*out, dim, places[first], end - first);
        dt_array from = slices_of(*source, dim, first, end - first);
        DT_TRY(dt_cpu_copy(&to, &from));
    }
    return DT_OK;
}

/* x, dim, ids, source */
static dt_status index_copy(dt_launch *launch) {
    const dt_array *out = launch->results;
    const dt_array *source = &launch->inputs[3];
    int dim = (int)(launch->numbers[1].integer + out->ndim) % out->ndim;
    if (out->data != launch->inputs[0].data) {
        DT_TRY(dt_cpu_copy(out, &launch->inputs[0]));
    }
    if (source->shape[dim] == 0) {
        return DT_OK;
    }
    scratch places = {0};
    dt_status status = find_places(&places, &launch->inputs[2], dim, launch->result_piece);
    status = status == DT_OK ? write_slices(out, source, places.array.data, dim) : status;
    release_scratch(&places);
    return status;
}

DT_FAST_KERNEL(cpu, index_copy, index_copy, NULL, 0)

/* ---- Adding. A thread owns a part of the sums, and adds to it in the order of the ids ---- */

/* Adds values [outer, count, inner] to sums [outer, size, inner]. Both are dense, in `math`. */
typedef struct add_job {
    char *sums;
    const char *values;
    const int64_t *places;
    dt_dtype math;
    dt_reduction reduction; /* a scatter may also multiply, or keep the largest or smallest */
    int64_t outer, size, count, inner;
} add_job;

/* The items are the slices of the sums. */
static void put_slices(const void *context, int thread, int64_t begin, int64_t end) {
    const add_job *job = context;
    dt_map_kernel *add = dt_cpu_kernels.map[DT_FORMULA_add][job->math];
    int64_t bytes = job->inner * dt_dtype_size(job->math);
    (void)thread;
    for (int64_t outer = begin / job->size; outer * job->size < end; outer++) {
        for (int64_t id = 0; id < job->count; id++) {
            int64_t slice = outer * job->size + job->places[id];
            if (job->places[id] >= 0 && slice >= begin && slice < end) {
                char *sum = job->sums + slice * bytes;
                add(sum, sum, job->values + (outer * job->count + id) * bytes, NULL, job->inner);
            }
        }
    }
}

/* Adds `count` neighbouring values, each to its own line of the sums. */
static void scatter_run(const add_job *job, int64_t first_sum, int64_t first_value, int64_t count) {
    const int64_t *places = job->places + first_value;
#define SCATTER(formula, name, T, dtype)                                                       \
    case dtype:                                                                                \
        for (int64_t i = 0; i < count; i++) {                                                  \
            if (places[i] >= 0) {                                                              \
                T *sum = (T *)job->sums + first_sum + places[i] * job->inner + i;              \
                *sum = dt_##formula##_##name(*sum, ((const T *)job->values)[first_value + i]); \
            }                                                                                  \
        }                                                                                      \
        break;
#define REDUCE(how, formula)               \
    if (job->reduction == (how)) {         \
        switch (job->math) {               \
            DT_EACH_REAL(SCATTER, formula) \
        default:                           \
            break;                         \
        }                                  \
    }
    REDUCE(DT_SUM, add)
    REDUCE(DT_PRODUCT, mul)
    REDUCE(DT_MAX, maximum)
    REDUCE(DT_MIN, minimum)
#undef REDUCE
#undef SCATTER
}

/* For slices of one float32. The items are the lines of the sums along the dim. */
static void put_lines(const void *context, int thread, int64_t begin, int64_t end) {
    const add_job *job = context;
    (void)thread;
    for (int64_t line = begin; line < end; line++) {
        float *sums = (float *)job->sums + line * job->size;
        const float *values = (const float *)job->values + line * job->count;
        for (int64_t id = 0; id < job->count; id++) {
            if (job->places[id] >= 0) {
                sums[job->places[id]] += values[id];
            }
        }
    }
}

/* The items are the lines of the sums along the dim. */
static void scatter_lines(const void *context, int thread, int64_t begin, int64_t end) {
    const add_job *job = context;
    (void)thread;
    while (begin < end) {
        int64_t outer = begin / job->inner;
        int64_t inner = begin % job->inner;
        int64_t run = dt_min(job->inner - inner, end - begin);
        for (int64_t id = 0; id < job->count; id++) {
            scatter_run(job, outer * job->size * job->inner + inner,
                        (outer * job->count + id) * job->inner + inner, run);
        }
        begin += run;
    }
}

/* A sum of nothing is +0. */
static dt_status fill_with_identity(const dt_array *out, dt_reduction reduction) {
    dt_scalar identity = reduction == DT_SUM ? dt_integer(0) : dt_identity(reduction, out->dtype);
    return dt_cpu_fill(out, dt_scalar_pack(identity, out->dtype));
}

typedef struct add_buffers {
    scratch places, values, sums;
} add_buffers;

static dt_status add_with(add_buffers *buffers, const dt_array *out, const dt_array *values,
                          int dim, bool slices, dt_reduction reduction) {
    dt_dtype math = dt_math_dtype(out->dtype);
    if (values->dtype != math || dt_dense_count(values) < 0) {
        DT_TRY(new_scratch(&buffers->values, values, math));
        DT_TRY(dt_cpu_copy(&buffers->values.array, values));
        values = &buffers->values.array;
    }
    const dt_array *sums = out;
    if (out->dtype != math) {
        DT_TRY(new_scratch(&buffers->sums, out, math));
        sums = &buffers->sums.array;
    }
    DT_TRY(fill_with_identity(sums, reduction));
    add_job job = {.sums = sums->data,
                   .values = values->data,
                   .places = buffers->places.array.data,
                   .math = math,
                   .reduction = reduction,
                   .outer = dt_product(dim, out->shape),
                   .size = out->shape[dim],
                   .inner = dt_product(out->ndim - dim - 1, out->shape + dim + 1)};
    job.count = dt_product(values->ndim, values->shape) / (job.outer * job.inner);
    if (slices && job.inner == 1 && math == DT_FLOAT32) {
        dt_cpu_parallel(put_lines, &job, job.outer, 16 * job.count);
    } else if (slices) {
        dt_cpu_parallel(put_slices, &job, job.outer * job.size,
                        job.count * (12 * job.inner + DT_CACHE_LINE) / job.size + 1);
    } else {
        dt_cpu_parallel(scatter_lines, &job, job.outer * job.inner, 32 * job.count);
    }
    return sums == out ? DT_OK : dt_cpu_copy(out, sums);
}

static dt_status add_at(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                        const dt_piece *piece, bool slices, dt_reduction reduction) {
    if (dt_product(ids->ndim, ids->shape) == 0) {
        return fill_with_identity(out, reduction);
    }
    add_buffers buffers = {0};
    dt_status status = find_places(&buffers.places, ids, dim, piece);
    if (status == DT_OK) {
        status = add_with(&buffers, out, values, dim, slices, reduction);
    }
    release_scratch(&buffers.places);
    release_scratch(&buffers.values);
    release_scratch(&buffers.sums);
    return status;
}

dt_status dt_cpu_put(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                     const dt_piece *piece) {
    return add_at(out, values, ids, dim, piece, true, DT_SUM);
}

dt_status dt_cpu_scatter(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                         const dt_piece *piece) {
    return add_at(out, values, ids, dim, piece, false, DT_SUM);
}

/* values, ids, outline, dim */
#define SCATTER_KERNEL(op, reduction)                                                           \
    static dt_status op(dt_launch *launch) {                                                    \
        return add_at(launch->results, &launch->inputs[0], &launch->inputs[1],                  \
                      (int)launch->numbers[3].integer, launch->result_piece, false, reduction); \
    }
SCATTER_KERNEL(scatter_products, DT_PRODUCT)
SCATTER_KERNEL(scatter_maxima, DT_MAX)
SCATTER_KERNEL(scatter_minima, DT_MIN)

static bool is_not_bool(const dt_launch *launch) {
    return launch->results->dtype != DT_BOOL;
}

DT_FAST_KERNEL(cpu, scatter_products, scatter_products, is_not_bool, 0)
DT_FAST_KERNEL(cpu, scatter_maxima, scatter_maxima, is_not_bool, 0)
DT_FAST_KERNEL(cpu, scatter_minima, scatter_minima, is_not_bool, 0)
