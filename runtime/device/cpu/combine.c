/* Reducing several arrays element by element, as collectives do with the ranks' terms. */
#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

typedef struct combine_job {
    dt_reduction reduction;
    int64_t divisor;
    const dt_array *out;
    const dt_array *inputs;
    int count;
    dt_walk walk;
    bool stream;
} combine_job;

static void put(const combine_job *job, const dt_walker *walker, void *values, dt_dtype dtype,
                int64_t run) {
    const dt_array *out = job->out;
    if (!job->stream) {
        dt_walker_store(walker, out, values, dtype, run);
        return;
    }
    dt_buffer buffer;
    dt_cpu_stream(dt_walker_address(walker, out),
                  dt_cpu_stage(&buffer, out->dtype, values, dtype, 1, run),
                  run * dt_dtype_size(out->dtype));
}

/* Half types are rounded once, after the last term. */
static void join_terms(const combine_job *job, const dt_walker *walker, int64_t run) {
    dt_dtype math = dt_math_dtype(job->out->dtype);
    dt_map_kernel *kernel = dt_cpu_kernels.map[dt_reduction_formula(job->reduction)][math];
    bool direct = !job->stream && dt_walk_is_dense(&job->walk, job->out, math, run);
    dt_buffer partial;
    dt_buffer buffer;
    const void *so_far = dt_walker_stage(walker, &partial, math, &job->inputs[0], run);
    for (int i = 1; i < job->count; i++) {
        const void *term = dt_walker_stage(walker, &buffer, math, &job->inputs[i], run);
        if (direct && i == job->count - 1) {
            kernel(dt_walker_address(walker, job->out), so_far, term, NULL, run);
            return;
        }
        kernel(&partial, so_far, term, NULL, run);
        so_far = &partial;
    }
    put(job, walker, &partial, math, run);
}

static void average_integers(const combine_job *job, const dt_walker *walker, int64_t run) {
    __int128 sums[DT_BLOCK];
    int64_t buffer[DT_BLOCK];
    for (int64_t j = 0; j < run; j++) {
        sums[j] = 0;
    }
    for (int i = 0; i < job->count; i++) {
        const int64_t *term = dt_walker_stage(walker, buffer, DT_INT64, &job->inputs[i], run);
        for (int64_t j = 0; j < run; j++) {
            sums[j] += term[j];
        }
    }
    for (int64_t j = 0; j < run; j++) {
        buffer[j] = (int64_t)(sums[j] / job->divisor);
    }
    put(job, walker, buffer, DT_INT64, run);
}

/* Each float type is summed in a wider one, so that nothing overflows and equal terms average to
 * themselves. */
static void average_float64(const combine_job *job, const dt_walker *walker, int64_t run) {
    long double sums[DT_BLOCK];
    double buffer[DT_BLOCK];
    for (int64_t j = 0; j < run; j++) {
        sums[j] = -0.0L;
    }
    for (int i = 0; i < job->count; i++) {
        const double *term = dt_walker_stage(walker, buffer, DT_FLOAT64, &job->inputs[i], run);
        for (int64_t j = 0; j < run; j++) {
            sums[j] += term[j];
        }
    }
    for (int64_t j = 0; j < run; j++) {
        buffer[j] = (double)(sums[j] / job->divisor);
    }
    put(job, walker, buffer, DT_FLOAT64, run);
}

/* The narrower types. A complex number counts as two floats. */
static void average_floats(const combine_job *job, const dt_walker *walker, int64_t run) {
    dt_dtype dtype = job->out->dtype;
    dt_dtype part = dtype == DT_COMPLEX64 ? DT_FLOAT32 : dtype;
    int64_t parts = dtype == DT_COMPLEX64 ? 2 * run : run;
    double sums[2 * DT_BLOCK];
    double widened[2 * DT_BLOCK];
    dt_buffer buffer;
    const void *term = dt_walker_stage(walker, &buffer, dtype, &job->inputs[0], run);
    dt_cpu_move(sums, DT_FLOAT64, 1, term, part, 1, parts);
    for (int i = 1; i < job->count; i++) {
        term = dt_walker_stage(walker, &buffer, dtype, &job->inputs[i], run);
        term = dt_cpu_stage(widened, DT_FLOAT64, term, part, 1, parts);
        dt_cpu_kernels.map[DT_FORMULA_add][DT_FLOAT64](sums, sums, term, NULL, parts);
    }
    dt_cpu_move(widened, DT_FLOAT64, 1, &job->divisor, DT_INT64, 0, parts);
    dt_cpu_kernels.map[DT_FORMULA_div][DT_FLOAT64](sums, sums, widened, NULL, parts);
    if (dtype == DT_COMPLEX64) {
        dt_cpu_move(&buffer, part, 1, sums, DT_FLOAT64, 1, parts);
        put(job, walker, &buffer, dtype, run);
    } else {
        put(job, walker, sums, DT_FLOAT64, run);
    }
}

/* The same values in one pass, for the usual case. Returns false in any other. */
static bool average_dense_float32(const combine_job *job, const dt_walker *walker, int64_t run) {
    const float *terms[64];
    float means[DT_BLOCK];
    if (job->count > DT_COUNT(terms) || run % DT_AVERAGE_STEP != 0) {
        return false;
    }
    for (int i = 0; i < job->count; i++) {
        if (!dt_walk_is_dense(&job->walk, &job->inputs[i], DT_FLOAT32, run)) {
            return false;
        }
        terms[i] = (const float *)dt_walker_address(walker, &job->inputs[i]);
    }
    dt_cpu_kernels.average(means, terms, job->count, run, job->divisor);
    put(job, walker, means, DT_FLOAT32, run);
    return true;
}

static void combine_runs(const void *context, int thread, int64_t begin, int64_t end) {
    const combine_job *job = context;
    bool whole = dt_dtype_kind(job->out->dtype) <= DT_KIND_INTEGER;
    (void)thread;
    dt_walker walker;
    dt_walker_init(&walker, &job->walk, begin);
    while (begin < end) {
        int64_t run = dt_walker_span(&walker, dt_min(end - begin, DT_BLOCK));
        if (job->reduction != DT_AVG) {
            join_terms(job, &walker, run);
        } else if (whole) {
            average_integers(job, &walker, run);
        } else if (job->out->dtype == DT_FLOAT64) {
            average_float64(job, &walker, run);
        } else if (!average_dense_float32(job, &walker, run)) {
            average_floats(job, &walker, run);
        }
        dt_walker_advance(&walker, run);
        begin += run;
    }
    if (job->stream) {
        dt_cpu_end_stream();
    }
}

dt_status dt_cpu_combine(dt_reduction reduction, int64_t divisor, const dt_array *out,
                         const dt_array *inputs, int count) {
    dt_formula formula = dt_reduction_formula(reduction);
    dt_dtype math = dt_math_dtype(out->dtype);
    DT_TRY(dt_check_reduction(reduction, math));
    if (count == 1 && (reduction != DT_AVG || divisor == 1)) {
        return dt_cpu_copy(out, inputs);
    }
    if (count == 2 && reduction != DT_AVG) {
        return dt_cpu_map(formula, math, out, inputs);
    }
    combine_job job = {
        .reduction = reduction, .divisor = divisor, .out = out, .inputs = inputs, .count = count};
    dt_walk_init(&job.walk, DT_ALL_DIMS, out, inputs, count);
    dt_walk_follow(&job.walk, out);
    job.stream = dt_walk_should_stream(&job.walk, out, inputs, count);
    dt_cpu_parallel(combine_runs, &job, job.walk.numel,
                    (int64_t)(count + 1) * dt_dtype_size(out->dtype));
    return DT_OK;
}
