/* Moving elements: copy and fill. */
#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    TILE = 64,        /* the side of a transposed tile, in elements */
    SMALL_COPY = 4096 /* elements */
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
