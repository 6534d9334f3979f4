/* Reducing several arrays element by element, as collectives do with the ranks' terms. */
#include <math.h>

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
} combine_job;

/* Half types are rounded once, after the last term. */
static void join_terms(const combine_job *job, const dt_cursor *cursor, int64_t run) {
    dt_dtype math = dt_math_dtype(job->out->dtype);
    dt_map_kernel *kernel = dt_cpu_kernels.map[dt_cpu_reduction_formula(job->reduction)][math];
    bool direct = dt_walk_is_dense(&job->walk, job->out, math, run);
    dt_block partial;
    dt_block buffer;
    const void *so_far = dt_cursor_stage(cursor, &partial, math, &job->inputs[0], run);
    for (int i = 1; i < job->count; i++) {
        const void *term = dt_cursor_stage(cursor, &buffer, math, &job->inputs[i], run);
        if (direct && i == job->count - 1) {
            kernel(dt_cursor_address(cursor, job->out), so_far, term, NULL, run);
            return;
        }
        kernel(&partial, so_far, term, NULL, run);
        so_far = &partial;
    }
    dt_cursor_store(cursor, job->out, &partial, math, run);
}

static void average_integers(const combine_job *job, const dt_cursor *cursor, int64_t run) {
    __int128 sums[DT_BLOCK];
    int64_t buffer[DT_BLOCK];
    for (int64_t j = 0; j < run; j++) {
        sums[j] = 0;
    }
    for (int i = 0; i < job->count; i++) {
        const int64_t *term = dt_cursor_stage(cursor, buffer, DT_INT64, &job->inputs[i], run);
        for (int64_t j = 0; j < run; j++) {
            sums[j] += term[j];
        }
    }
    for (int64_t j = 0; j < run; j++) {
        buffer[j] = (int64_t)(sums[j] / job->divisor);
    }
    dt_cursor_store(cursor, job->out, buffer, DT_INT64, run);
}

/* Divides first wherever a sum of float64 terms has overflowed. */
static void mend_overflow(const combine_job *job, const dt_cursor *cursor, double *means,
                          int64_t run) {
    double sums[DT_BLOCK];
    double buffer[DT_BLOCK];
    double probe = 0;
    dt_cpu_kernels.fold[DT_FORMULA_add][DT_FLOAT64](&probe, means, run);
    if (isfinite(probe)) {
        return;
    }
    for (int i = 0; i < job->count; i++) {
        const double *term = dt_cursor_stage(cursor, buffer, DT_FLOAT64, &job->inputs[i], run);
        for (int64_t j = 0; j < run; j++) {
            sums[j] = (i == 0 ? 0 : sums[j]) + term[j] / (double)job->divisor;
            means[j] = i == job->count - 1 && !isfinite(means[j]) ? sums[j] : means[j];
        }
    }
}

/* Sums in float64, so that narrower types cannot overflow and equal terms average to themselves.
 * A complex number counts as two floats. `divisors` holds the divisor once for each of them. */
static void average_floats(const combine_job *job, const dt_cursor *cursor, const double *divisors,
                           int64_t run) {
    dt_dtype dtype = job->out->dtype;
    dt_dtype part = dtype == DT_COMPLEX64 ? DT_FLOAT32 : dtype;
    int64_t parts = dtype == DT_COMPLEX64 ? 2 * run : run;
    double sums[2 * DT_BLOCK];
    double widened[2 * DT_BLOCK];
    dt_block buffer;
    const void *term = dt_cursor_stage(cursor, &buffer, dtype, &job->inputs[0], run);
    dt_cpu_move(sums, DT_FLOAT64, 1, term, part, 1, parts);
    for (int i = 1; i < job->count; i++) {
        term = dt_cursor_stage(cursor, &buffer, dtype, &job->inputs[i], run);
        term = dt_cpu_stage(widened, DT_FLOAT64, term, part, 1, parts);
        dt_cpu_kernels.map[DT_FORMULA_add][DT_FLOAT64](sums, sums, term, NULL, parts);
    }
    dt_cpu_kernels.map[DT_FORMULA_div][DT_FLOAT64](sums, sums, divisors, NULL, parts);
    if (dtype == DT_FLOAT64) {
        mend_overflow(job, cursor, sums, run);
    }
    if (dtype == DT_COMPLEX64) {
        dt_cpu_move(&buffer, part, 1, sums, DT_FLOAT64, 1, parts);
        dt_cursor_store(cursor, job->out, &buffer, dtype, run);
    } else {
        dt_cursor_store(cursor, job->out, sums, DT_FLOAT64, run);
    }
}

static void combine_runs(const void *context, int thread, int64_t begin, int64_t end) {
    const combine_job *job = context;
    bool whole = dt_dtype_kind(job->out->dtype) <= DT_KIND_INTEGER;
    double *divisors = (double *)dt_cpu_workspace(thread);
    if (job->reduction == DT_AVG) {
        dt_cpu_move(divisors, DT_FLOAT64, 1, &job->divisor, DT_INT64, 0,
                    2 * dt_min(end - begin, DT_BLOCK));
    }
    dt_cursor cursor;
    dt_cursor_init(&cursor, &job->walk, begin);
    while (begin < end) {
        int64_t run = dt_cursor_span(&cursor, dt_min(end - begin, DT_BLOCK));
        if (job->reduction != DT_AVG) {
            join_terms(job, &cursor, run);
        } else if (whole) {
            average_integers(job, &cursor, run);
        } else {
            average_floats(job, &cursor, divisors, run);
        }
        dt_cursor_advance(&cursor, run);
        begin += run;
    }
}

dt_status dt_cpu_combine(dt_reduction reduction, int64_t divisor, const dt_array *out,
                         const dt_array *inputs, int count) {
    dt_formula formula = dt_cpu_reduction_formula(reduction);
    dt_dtype math = dt_math_dtype(out->dtype);
    if (!dt_cpu_kernels.map[formula][math]) {
        return dt_invalid("%s is not defined for %s", dt_reduction_name(reduction),
                          dt_dtype_name(math));
    }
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
    dt_cpu_parallel(combine_runs, &job, job.walk.numel,
                    (int64_t)(count + 1) * dt_dtype_size(out->dtype));
    return DT_OK;
}
