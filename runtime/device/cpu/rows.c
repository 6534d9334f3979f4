/* Softmax and normalization: kernels that need a whole row at once. */
#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

typedef struct rows_job {
    const dt_array *out;
    const dt_array *in;
    int dim;
    dt_dtype math;
    dt_walk rows;
    char *scratch; /* a row for each thread */
    size_t row_bytes;

    bool softmax;
    bool logarithm;
    const void *weight;
    const void *bias;
    double epsilon;
    bool center;
} rows_job;

static void transform_rows(const void *context, int thread, int64_t begin, int64_t end) {
    const rows_job *job = context;
    const dt_array *out = job->out;
    const dt_array *in = job->in;
    int64_t count = in->shape[job->dim];
    bool direct = out->dtype == job->math && out->stride[job->dim] == 1;
    void *buffer = job->scratch + (size_t)thread * job->row_bytes;
    dt_walker walker;
    dt_walker_init(&walker, &job->rows, begin);
    for (int64_t i = begin; i < end; i++) {
        const void *row = dt_cpu_stage(buffer, job->math, dt_walker_address(&walker, in), in->dtype,
                                       in->stride[job->dim], count);
        void *to = dt_walker_address(&walker, out);
        void *result = direct ? to : buffer;
        if (job->softmax) {
            dt_cpu_kernels.softmax[job->math](result, row, count, job->logarithm, false);
        } else {
            dt_cpu_kernels.normalize[job->math](result, row, job->weight, job->bias, count,
                                                job->epsilon, job->center);
        }
        if (!direct) {
            dt_cpu_move(to, out->dtype, out->stride[job->dim], buffer, job->math, 1, count);
        }
        dt_walker_advance(&walker, 1);
    }
}

static const void *stage_parameter(const rows_job *job, void *buffer, const dt_array *parameter) {
    if (!parameter) {
        return NULL;
    }
    return dt_cpu_stage(buffer, job->math, parameter->data, parameter->dtype,
                        parameter->stride[parameter->ndim - 1], job->in->shape[job->dim]);
}

static dt_status run(rows_job *job, const dt_array *weight, const dt_array *bias) {
    int64_t count = job->in->shape[job->dim];
    int64_t cost = count * (job->softmax ? 32 : 16);
    job->math = dt_math_dtype(job->in->dtype);
    job->row_bytes = (size_t)dt_ceil_div(count * dt_dtype_size(job->math), 64) * 64;
    dt_walk_init(&job->rows, ~(1U << job->dim), job->out, job->in, 1);

    size_t threads = (size_t)dt_cpu_threads_for(job->rows.numel, cost);
    size_t bytes = (threads + (job->softmax ? 0 : 2)) * job->row_bytes;
    void *scratch = NULL;
    DT_TRY(dt_cpu_allocate(bytes, &scratch));
    job->scratch = scratch;
    if (!job->softmax) {
        job->weight = stage_parameter(job, job->scratch + threads * job->row_bytes, weight);
        job->bias = stage_parameter(job, job->scratch + (threads + 1) * job->row_bytes, bias);
    }
    dt_cpu_parallel(transform_rows, job, job->rows.numel, cost);
    dt_cpu_release(scratch, bytes);
    return DT_OK;
}

dt_status dt_cpu_softmax(const dt_array *out, const dt_array *in, int dim, bool logarithm) {
    rows_job job = {.out = out, .in = in, .dim = dim, .softmax = true, .logarithm = logarithm};
    if (in->ndim > 0) {
        return run(&job, NULL, NULL);
    }
    dt_array one_out = {out->data, out->dtype, 1, false, {1}, {1}};
    dt_array one_in = {in->data, in->dtype, 1, false, {1}, {1}};
    job.out = &one_out;
    job.in = &one_in;
    job.dim = 0;
    return run(&job, NULL, NULL);
}

dt_status dt_cpu_normalize(const dt_array *out, const dt_array *in, const dt_array *weight,
                           const dt_array *bias, double epsilon, bool center) {
    rows_job job = {
        .out = out, .in = in, .dim = in->ndim - 1, .epsilon = epsilon, .center = center};
    return run(&job, weight, bias);
}
