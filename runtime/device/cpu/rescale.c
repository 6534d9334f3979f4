/* (x - mean) * scale + shift in one pass, where the three are constant along x's last dims. That is
 * all that a batch norm does in inference. */
#include <string.h>

#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    CONSTANTS = 3,
    SHORTEST_RUN = 8
};

typedef float floats __attribute__((vector_size(16)));

typedef struct rescale_job {
    float *out;
    const float *x;
    dt_array constants[CONSTANTS];
    dt_walk runs;
    int64_t length; /* of a run */
} rescale_job;

static void rescale_runs(const void *context, int thread, int64_t begin, int64_t end) {
    const rescale_job *job = context;
    int64_t length = job->length;
    dt_walker walker;
    (void)thread;
    dt_walker_init(&walker, &job->runs, begin);
    for (int64_t run = begin; run < end; run++, dt_walker_advance(&walker, 1)) {
        float mean = *(const float *)dt_walker_address(&walker, &job->constants[0]);
        float scale = *(const float *)dt_walker_address(&walker, &job->constants[1]);
        float shift = *(const float *)dt_walker_address(&walker, &job->constants[2]);
        const float *x = job->x + run * length;
        float *out = job->out + run * length;
        int64_t i = 0;
#pragma GCC unroll 4
        for (; i + 4 <= length; i += 4) {
            floats values;
            memcpy(&values, x + i, sizeof values);
            values = (values - mean) * scale + shift;
            memcpy(out + i, &values, sizeof values);
        }
        for (; i < length; i++) {
            out[i] = (x[i] - mean) * scale + shift;
        }
    }
}

/* Gives the number of dims before those along which nothing but x varies. */
static int describe(const dt_launch *launch, rescale_job *job) {
    const dt_array *out = launch->results;
    int leading = 0;
    for (int i = 0; i < CONSTANTS; i++) {
        job->constants[i] = launch->inputs[1 + i];
        dt_array_broadcast(&job->constants[i], out->ndim, out->shape);
        for (int d = leading; d < out->ndim; d++) {
            leading = job->constants[i].stride[d] != 0 && out->shape[d] > 1 ? d + 1 : leading;
        }
    }
    job->length = dt_product(out->ndim - leading, out->shape + leading);
    return leading;
}

static dt_status rescale(dt_launch *launch) {
    rescale_job job = {.out = launch->results->data, .x = launch->inputs->data};
    unsigned leading = (1U << describe(launch, &job)) - 1;
    dt_walk_init(&job.runs, leading, launch->results, job.constants, CONSTANTS);
    dt_cpu_parallel(rescale_runs, &job, job.runs.numel, 8 * job.length);
    return DT_OK;
}

static bool accepts(const dt_launch *launch) {
    rescale_job job;
    describe(launch, &job);
    bool floats_only = true;
    for (int i = 0; i <= CONSTANTS; i++) {
        floats_only = floats_only && launch->inputs[i].dtype == DT_FLOAT32;
    }
    return floats_only && job.length >= SHORTEST_RUN &&
           dt_dense_count(launch->inputs) == launch->result_piece->numel;
}

DT_FAST_KERNEL(cpu, rescale, rescale, accepts, 0)
