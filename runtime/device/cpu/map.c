/* Applying a formula to arrays, a block at a time. */
#include <string.h>

#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    MOST_INPUTS = 3
};

#define COST_FLOAT 32
#define COST_ALL 12
#define COST_REAL 12
#define COST_INEXACT 12
#define COST_INTEGER 12
#define COST_COMPLEX 12
#define COST_BOOL 3
#define TRAITS(name, inputs, dtypes) {#name, inputs, COST_##dtypes},

static const struct {
    const char *name;
    int inputs;
    int cost;
} formulas[DT_FORMULA_COUNT] = {DT_FORMULAS(TRAITS)};

int dt_cpu_formula_cost(dt_formula formula) {
    return formulas[formula].cost;
}

typedef struct map_job {
    dt_map_kernel *kernel;
    dt_dtype math;
    int count;
    const dt_array *out;
    const dt_array *inputs;
    dt_walk walk;
    bool stream;
} map_job;

static void map_runs(const void *context, int thread, int64_t begin, int64_t end) {
    const map_job *job = context;
    const dt_array *out = job->out;
    dt_buffer buffers[MOST_INPUTS];
    dt_buffer result;
    const void *staged[MOST_INPUTS] = {NULL, NULL, NULL};
    const void *source[MOST_INPUTS] = {NULL, NULL, NULL};
    int64_t length[MOST_INPUTS] = {0, 0, 0};
    dt_walker walker;
    (void)thread;
    dt_walker_init(&walker, &job->walk, begin);
    while (begin < end) {
        int64_t run = dt_walker_span(&walker, dt_min(end - begin, DT_BLOCK));
        for (int i = 0; i < dt_min(job->count, MOST_INPUTS); i++) {
            /* A broadcast input is often staged already. */
            const dt_array *in = &job->inputs[i];
            const void *from = dt_walker_address(&walker, in);
            if (from != source[i] || run > length[i]) {
                staged[i] = dt_walker_stage(&walker, &buffers[i], job->math, in, run);
                source[i] = from;
                length[i] = run;
            }
        }
        if (job->stream) {
            job->kernel(&result, staged[0], staged[1], staged[2], run);
            dt_cpu_stream(dt_walker_address(&walker, out), &result,
                          run * dt_dtype_size(out->dtype));
        } else if (dt_walk_is_dense(&job->walk, out, job->math, run)) {
            job->kernel(dt_walker_address(&walker, out), staged[0], staged[1], staged[2], run);
        } else {
            job->kernel(&result, staged[0], staged[1], staged[2], run);
            dt_walker_store(&walker, out, &result, job->math, run);
        }
        dt_walker_advance(&walker, run);
        begin += run;
    }
    if (job->stream) {
        dt_cpu_end_stream();
    }
}

/* The usual small case, without a walk: dense arrays of the math dtype, and immediates. */
static inline bool map_small(dt_map_kernel *kernel, dt_dtype math, const dt_array *out,
                             const dt_array *inputs, int count) {
    int64_t numel = dt_dense_count(out);
    if (out->dtype != math || numel < 0 || numel > 16 * (int64_t)DT_BLOCK) {
        return false;
    }
    dt_buffer buffers[MOST_INPUTS];
    const void *staged[MOST_INPUTS] = {NULL, NULL, NULL};
    for (int i = 0; i < count; i++) {
        const dt_array *in = &inputs[i];
        if (in->immediate && numel <= DT_BLOCK) {
            staged[i] = dt_cpu_stage(&buffers[i], math, in->data, in->dtype, 0, numel);
        } else if (!in->immediate && in->dtype == math && dt_dense_count(in) == numel) {
            staged[i] = in->data;
        } else {
            return false;
        }
    }
    kernel(out->data, staged[0], staged[1], staged[2], numel);
    return true;
}

static dt_status apply(dt_formula formula, dt_dtype math, const dt_array *out,
                       const dt_array *inputs) {
    dt_map_kernel *kernel = dt_cpu_kernels.map[formula][math];
    int count = formulas[formula].inputs;
    if (!kernel) {
        return dt_invalid("%s is not defined for %s", formulas[formula].name, dt_dtype_name(math));
    }
    if (map_small(kernel, math, out, inputs, count)) {
        return DT_OK;
    }
    map_job job = {.kernel = kernel, .math = math, .count = count, .out = out, .inputs = inputs};
    dt_walk_init(&job.walk, DT_ALL_DIMS, out, inputs, count);
    dt_walk_follow(&job.walk, out);
    job.stream = out->dtype == math && dt_walk_should_stream(&job.walk, out, inputs, count);
    dt_cpu_parallel(map_runs, &job, job.walk.numel, formulas[formula].cost);
    return DT_OK;
}

static bool has_zero(const dt_array *out, const dt_array *in, dt_dtype math) {
    dt_walk walk;
    dt_walker walker;
    dt_buffer values;
    uint8_t truths[DT_BLOCK];
    dt_walk_init(&walk, in->immediate ? 0 : DT_ALL_DIMS, out, in, 1);
    dt_walker_init(&walker, &walk, 0);
    for (int64_t left = walk.numel; left > 0;) {
        int64_t run = dt_walker_run(&walker, dt_min(left, DT_BLOCK));
        const void *staged = dt_walker_stage(&walker, &values, math, in, run);
        dt_cpu_move(truths, DT_BOOL, 1, staged, math, 1, run);
        if (memchr(truths, 0, (size_t)run)) {
            return true;
        }
        dt_walker_advance(&walker, run);
        left -= run;
    }
    return false;
}

static dt_status raise_to_immediate(dt_dtype math, const dt_array *out, const dt_array *inputs) {
    dt_formula formula = dt_power_formula(dt_immediate_value(&inputs[1], math));
    if (formula == DT_FORMULA_mul) {
        dt_array twice[2] = {inputs[0], inputs[0]};
        return apply(formula, math, out, twice);
    }
    return apply(formula, math, out, inputs);
}

dt_status dt_cpu_map(dt_formula formula, dt_dtype math, const dt_array *out,
                     const dt_array *inputs) {
    if (formula == DT_FORMULA_pow && inputs[1].immediate) {
        return raise_to_immediate(math, out, inputs);
    }
    if (dt_divides_integers(formula, math) && has_zero(out, &inputs[1], math)) {
        return dt_invalid("integer division by zero");
    }
    return apply(formula, math, out, inputs);
}
