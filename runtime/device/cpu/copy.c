/* Moving elements: copy, fill and take. */
#include <inttypes.h>

#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    TILE = 64,         /* the side of a transposed tile, in elements */
    SMALL_COPY = 16384 /* elements */
};

typedef struct copy_job {
    const dt_array *out;
    const dt_array *in;
    dt_walk walk;
    int64_t width, height; /* of the plane that is transposed */
} copy_job;

static void copy_runs(const void *context, int thread, int64_t begin, int64_t end) {
    const copy_job *job = context;
    const dt_walk *walk = &job->walk;
    dt_walker walker;
    (void)thread;
    dt_walker_init(&walker, walk, begin);
    while (begin < end) {
        int64_t run = dt_walker_run(&walker, end - begin);
        int64_t rows = 1;
        if (run == walk->size[0] && walk->loops > 1) {
            rows = dt_min((end - begin) / run, walk->size[1] - walker.index[1]);
        }
        dt_matrix_copy(dt_walker_matrix(&walker, job->out), dt_walker_matrix(&walker, job->in),
                       rows, run);
        dt_walker_advance(&walker, rows * run);
        begin += rows * run;
    }
}

static void stream_runs(const void *context, int thread, int64_t begin, int64_t end) {
    const copy_job *job = context;
    dt_walker walker;
    (void)thread;
    dt_walker_init(&walker, &job->walk, begin);
    while (begin < end) {
        int64_t run = dt_walker_run(&walker, end - begin);
        dt_cpu_stream(dt_walker_address(&walker, job->out), dt_walker_address(&walker, job->in),
                      run * dt_dtype_size(job->out->dtype));
        dt_walker_advance(&walker, run);
        begin += run;
    }
    dt_cpu_end_stream();
}

/* The two inner loops count tiles. A tile is read along loop 1 into a buffer and written along
 * loop 0, so both arrays are touched in runs, even if their strides collide in the cache. */
static void copy_tiles(const void *context, int thread, int64_t begin, int64_t end) {
    const copy_job *job = context;
    dt_dtype dtype = job->out->dtype;
    dt_matrix buffer = {dt_cpu_workspace(thread), dtype,
                        TILE + DT_CACHE_LINE / dt_dtype_size(dtype), 1};
    for (int64_t tile = begin; tile < end; tile++) {
        dt_walker corner;
        dt_walker_init(&corner, &job->walk, tile);
        corner.index[0] *= TILE;
        corner.index[1] *= TILE;
        int64_t width = dt_min(TILE, job->width - corner.index[0]);
        int64_t height = dt_min(TILE, job->height - corner.index[1]);
        dt_matrix_copy(buffer, dt_matrix_transposed(dt_walker_matrix(&corner, job->in)), width,
                       height);
        dt_matrix_copy(dt_walker_matrix(&corner, job->out), dt_matrix_transposed(buffer), height,
                       width);
    }
}

/* Makes the job one of tiles, if `in` runs along another loop than `out` does. */
static bool plan_tiles(copy_job *job) {
    dt_walk *walk = &job->walk;
    int along = 0;
    for (int loop = 1; loop < walk->loops; loop++) {
        int64_t stride = dt_walk_stride(walk, loop, job->in);
        if (stride != 0 && stride < dt_walk_stride(walk, along, job->in)) {
            along = loop;
        }
    }
    if (along == 0 || walk->size[along] < 8 || walk->size[0] < 8) {
        return false;
    }
    int dim = walk->dim[along];
    job->width = walk->size[0];
    job->height = walk->size[along];
    walk->dim[along] = walk->dim[1];
    walk->size[along] = walk->size[1];
    walk->dim[1] = dim;
    walk->size[0] = dt_ceil_div(job->width, TILE);
    walk->size[1] = dt_ceil_div(job->height, TILE);
    walk->numel = dt_product(walk->loops, walk->size);
    return true;
}

dt_status dt_cpu_copy(const dt_array *out, const dt_array *in) {
    int64_t cost = dt_dtype_size(out->dtype) + dt_dtype_size(in->dtype);
    int64_t count = dt_dense_count(out);
    if (count > 0 && count < SMALL_COPY && !in->immediate && dt_dense_count(in) > 0) {
        dt_cpu_move(out->data, out->dtype, 1, in->data, in->dtype, 1, count);
        return DT_OK;
    }
    copy_job job = {.out = out, .in = in};
    dt_walk_init(&job.walk, DT_ALL_DIMS, out, in, 1);
    dt_walk_follow(&job.walk, out);
    if (plan_tiles(&job)) {
        cost *= 2 * dt_min(job.width, TILE) * dt_min(job.height, TILE);
        dt_cpu_parallel(copy_tiles, &job, job.walk.numel, cost);
    } else if (job.walk.numel > 0) {
        bool stream = dt_walk_is_dense(&job.walk, in, out->dtype, 1) &&
                      dt_walk_should_stream(&job.walk, out, in, 1);
        dt_cpu_parallel(stream ? stream_runs : copy_runs, &job, job.walk.numel, cost);
    }
    return DT_OK;
}

dt_status dt_cpu_fill(const dt_array *out, dt_element value) {
    dt_array in = {.data = &value, .dtype = out->dtype, .immediate = true};
    return dt_cpu_copy(out, &in);
}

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

static dt_status find_places(int64_t *places, int64_t count, const dt_array *ids, int dim,
                             const dt_piece *piece) {
    dt_array dense = *ids;
    dense.data = places;
    dense.dtype = DT_INT64;
    dt_dense_strides(dense.ndim, dense.shape, dense.stride);
    DT_TRY(dt_cpu_copy(&dense, ids));
    for (int64_t i = 0; i < count; i++) {
        if (places[i] < 0 || places[i] >= piece->global[dim]) {
            return dt_invalid("index %" PRId64 " is out of range for a dim of size %" PRId64,
                              places[i], piece->global[dim]);
        }
        places[i] = dt_piece_local_index(piece, dim, places[i]);
    }
    return DT_OK;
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

    size_t bytes = (size_t)job.count * sizeof(int64_t);
    void *places = NULL;
    DT_TRY(dt_cpu_allocate(bytes, &places));
    dt_status status = find_places(places, job.count, ids, dim, piece);
    if (status == DT_OK) {
        job.places = places;
        dt_cpu_parallel(take_slices, &job, job.outer.numel * job.count,
                        2 * job.inner.numel * size + DT_CACHE_LINE);
    }
    dt_cpu_release(places, bytes);
    return status;
}
