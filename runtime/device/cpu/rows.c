/* Kernels that need a whole row at once: softmax, normalization, rotation and running sums. */
#include <math.h>
#include <string.h>

#include "device/cpu/cpu.h"
#include "device/cpu/fused.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    FUSED_ELEMENTS = 2048, /* that a fused map gets at a time, if rows are shorter */
    MOST_INPUTS = 2,
    MOST_PARAMETERS = 2
};

typedef struct rows_job rows_job;

/* Makes row `number` from the inputs' rows. All are dense and of the math dtype, and `out` may be
 * the first input. */
typedef void row_kernel(const rows_job *job, void *out, const void *const *in, int64_t number);

struct rows_job {
    row_kernel *kernel;
    int cost; /* of an element */
    const dt_array *out;
    bool reads_only; /* `out` then only gives the shape */
    const dt_array *inputs;
    int input_count;
    int dim;
    const dt_array *parameters[MOST_PARAMETERS]; /* one row each, or NULL */
    double epsilon;
    bool flag;               /* the kernel's logarithm, center, inverse or reverse */
    const char *turns;       /* for each position, its cosines and then its sines */
    int64_t sharing;         /* how many consecutive rows use one list of positions */
    const dt_launch *launch; /* for a kernel that has a number for each row among the arrays */

    /* Set by `run`. */
    dt_dtype math;
    int64_t count;
    const void *staged[MOST_PARAMETERS];
    const dt_cpu_fusion *prologue, *epilogue; /* or NULL */
    int64_t together;                         /* how many rows those take at a time */
    dt_walk rows;
    char *scratch; /* that many rows for each thread and input */
    size_t row_bytes;
};

/* `room` is for the first input, and for a result that is not written where it belongs. */
static void transform_row(const rows_job *job, const dt_walker *walker, int64_t number,
                          char *room) {
    const dt_array *out = job->out;
    const void *rows[MOST_INPUTS] = {room};
    for (int i = job->prologue != NULL; i < job->input_count; i++) {
        const dt_array *in = &job->inputs[i];
        rows[i] = dt_cpu_stage(room + (size_t)i * job->row_bytes, job->math,
                               dt_walker_address(walker, in), in->dtype, in->stride[job->dim],
                               job->count);
    }
    char *to = job->epilogue ? NULL : dt_walker_address(walker, out);
    bool direct = to && out->dtype == job->math && out->stride[job->dim] == 1;
    job->kernel(job, direct ? to : room, rows, number);
    if (to && !direct && !job->reads_only) {
        dt_cpu_move(to, out->dtype, out->stride[job->dim], room, job->math, 1, job->count);
    }
}

static void transform_rows(const void *context, int thread, int64_t begin, int64_t end) {
    const rows_job *job = context;
    char *room = job->scratch + (size_t)thread * (size_t)job->input_count * job->row_bytes;
    dt_walker walker;
    dt_walker_init(&walker, &job->rows, begin);
    for (; begin < end; begin += job->together) {
        int64_t rows = dt_min(job->together, end - begin);
        if (job->prologue) {
            dt_cpu_run_prologue(job->prologue, begin * job->count, rows * job->count, room,
                                job->math);
        }
        for (int64_t i = 0; i < rows; i++) {
            transform_row(job, &walker, begin + i,
                          room + i * job->count * dt_dtype_size(job->math));
            dt_walker_advance(&walker, 1);
        }
        if (job->epilogue) {
            dt_cpu_run_epilogue(job->epilogue, begin * job->count, rows * job->count, room,
                                job->math);
        }
    }
}

static dt_status run(rows_job *job) {
    dt_cpu_fusion room; /* a launch has at most one */
    job->prologue = dt_cpu_prepare_fusion(&room, job->inputs->fused);
    job->epilogue = dt_cpu_prepare_fusion(&room, job->out->fused);
    job->math = dt_math_dtype(job->out->dtype);
    job->count = job->out->shape[job->dim];
    bool is_fused = job->prologue || job->epilogue;
    job->together = is_fused ? dt_ceil_div(FUSED_ELEMENTS, job->count) : 1;
    job->row_bytes =
        (size_t)dt_ceil_div(job->together * job->count * dt_dtype_size(job->math), 64) * 64;
    dt_walk_init(&job->rows, ~(1U << job->dim), job->out, job->inputs, job->input_count);

    int64_t cost = job->count * (job->cost + (is_fused ? room.cost : 0));
    size_t rows = (size_t)dt_cpu_threads_for(job->rows.numel, cost) * (size_t)job->input_count;
    size_t bytes = (rows + !!job->parameters[0] + !!job->parameters[1]) * job->row_bytes;
    void *scratch = NULL;
    DT_TRY(dt_cpu_allocate(bytes, &scratch));
    job->scratch = scratch;
    for (int i = 0; i < MOST_PARAMETERS; i++) {
        const dt_array *row = job->parameters[i];
        if (row) {
            job->staged[i] = dt_cpu_stage(job->scratch + rows++ * job->row_bytes, job->math,
                                          row->data, row->dtype, row->stride[0], job->count);
        }
    }
    dt_cpu_parallel(transform_rows, job, job->rows.numel, cost);
    dt_cpu_release(scratch, bytes);
    return DT_OK;
}

static rows_job job_of(row_kernel *kernel, int cost, const dt_array *out, const dt_array *in,
                       int dim, bool flag) {
    return (rows_job){.kernel = kernel,
                      .cost = cost,
                      .out = out,
                      .inputs = in,
                      .input_count = 1,
                      .dim = dim,
                      .flag = flag};
}

static void softmax_row(const rows_job *job, void *out, const void *const *in, int64_t number) {
    (void)number;
    dt_cpu_kernels.softmax[job->math](out, in[0], job->count, job->flag);
}

/* x, dim, logarithm */
static dt_status softmax(dt_launch *launch) {
    const dt_array *out = launch->results;
    const dt_array *in = launch->inputs;
    int dim = (int)launch->numbers[1].integer;
    bool logarithm = launch->numbers[2].integer;
    dt_array one_out = {out->data, out->dtype, 1, false, .shape = {1}, .stride = {1}};
    dt_array one_in = {in->data, in->dtype, 1, false, .shape = {1}, .stride = {1}};
    rows_job job = in->ndim > 0 ? job_of(softmax_row, 32, out, in, dim, logarithm)
                                : job_of(softmax_row, 32, &one_out, &one_in, 0, logarithm);
    return run(&job);
}

static char *entry_of(const dt_array *vector, int64_t index) {
    return (char *)vector->data + index * vector->stride[0] * dt_dtype_size(vector->dtype);
}

static double real_at(const dt_array *vector, int64_t index) {
    return dt_scalar_real(dt_scalar_unpack(entry_of(vector, index), vector->dtype));
}

/* The element of a row that its id names, or NULL. */
static char *target_of(const rows_job *job, const void *row, int64_t number) {
    int64_t id = *(const int64_t *)entry_of(&job->launch->inputs[1], number);
    return id >= 0 && id < job->count ? (char *)row + id * dt_dtype_size(job->math) : NULL;
}

static void statistics_row(const rows_job *job, void *out, const void *const *in, int64_t number) {
    const dt_array *results = job->launch->results;
    const char *target = target_of(job, in[0], number);
    (void)out;
    dt_cpu_kernels.exp_total[job->math](entry_of(&results[0], number),
                                        entry_of(&results[1], number), in[0], job->count);
    memcpy(entry_of(&results[2], number), target ? target : (const char *)&(dt_element){0},
           (size_t)dt_dtype_size(job->math));
}

/* logits, ids */
static dt_status softmax_statistics(dt_launch *launch) {
    rows_job job = job_of(statistics_row, 24, launch->inputs, launch->inputs, 1, false);
    job.launch = launch;
    job.reads_only = true;
    return run(&job);
}

static void gradients_row(const rows_job *job, void *out, const void *const *in, int64_t number) {
    const dt_array *given = job->launch->inputs;
    char *target = target_of(job, out, number);
    dt_cpu_kernels.scaled_exp[job->math](out, in[0], job->count, real_at(&given[2], number),
                                         real_at(&given[3], number));
    if (target) {
        dt_cpu_kernels.map[DT_FORMULA_sub][job->math](target, target, entry_of(&given[4], number),
                                                      NULL, 1);
    }
}

/* logits, ids, shift, factor, hit */
static dt_status softmax_gradients(dt_launch *launch) {
    rows_job job = job_of(gradients_row, 24, launch->results, launch->inputs, 1, false);
    job.launch = launch;
    return run(&job);
}

static void normalize_row(const rows_job *job, void *out, const void *const *in, int64_t number) {
    (void)number;
    dt_cpu_kernels.normalize[job->math](out, in[0], job->staged[0], job->staged[1], job->count,
                                        job->epsilon, job->flag);
}

/* x, weight, bias, eps; or for an RMS norm x, weight, eps */
static dt_status normalize(dt_launch *launch, bool center) {
    const dt_array *in = launch->inputs;
    rows_job job = job_of(normalize_row, 16, launch->results, in, in->ndim - 1, center);
    job.parameters[0] = dt_launch_input(launch, 1);
    job.parameters[1] = center ? dt_launch_input(launch, 2) : NULL;
    job.epsilon = dt_norm_eps(launch->numbers[2 + center], in->dtype);
    return run(&job);
}

/* The normalized shape comes after eps. */
static bool has_layer_rows(const dt_launch *launch) {
    return launch->inputs[4].shape[0] <= 1;
}

static bool has_rms_rows(const dt_launch *launch) {
    return launch->inputs[3].shape[0] <= 1;
}

static dt_status layer_norm(dt_launch *launch) {
    return normalize(launch, true);
}

static dt_status rms_norm(dt_launch *launch) {
    return normalize(launch, false);
}

static void normalize_backward_row(const rows_job *job, void *out, const void *const *in,
                                   int64_t number) {
    (void)number;
    dt_cpu_kernels.normalize_backward[job->math](out, in[0], in[1], job->staged[0], job->count,
                                                 job->epsilon, job->flag);
}

/* grad, x, weight, eps, center */
static dt_status norm_backward(dt_launch *launch) {
    const dt_array *in = launch->inputs;
    rows_job job = job_of(normalize_backward_row, 24, launch->results, in, in->ndim - 1,
                          launch->numbers[4].integer);
    job.input_count = 2;
    job.parameters[0] = dt_launch_input(launch, 2);
    job.epsilon = dt_scalar_real(launch->numbers[3]);
    return run(&job);
}

static void rotate_row(const rows_job *job, void *out, const void *const *in, int64_t number) {
    int64_t times = job->out->shape[job->dim - 1];
    int64_t row = number / job->sharing * times + number % times;
    dt_cpu_kernels.rotate[job->math](out, in[0],
                                     job->turns + row * job->count * dt_dtype_size(job->math),
                                     job->count / 2, job->flag);
}

/* The position of a row of the table, which has a list of them for each row of the ids. */
static int64_t position_at(const dt_launch *launch, int64_t row) {
    const dt_piece *piece = launch->pieces[0];
    const dt_array *ids = dt_launch_input(launch, 4);
    if (!ids) {
        return dt_piece_global_index(piece, piece->ndim - 2, row);
    }
    int64_t times = ids->shape[ids->ndim - 1];
    int64_t at = row / times * ids->stride[0] + row % times * ids->stride[ids->ndim - 1];
    return dt_scalar_unpack((char *)ids->data + at * dt_dtype_size(ids->dtype), ids->dtype).integer;
}

/* Whole turns are taken off while an angle is a double, so that a float can hold what is left. */
static void find_angles(void *angles, dt_dtype math, double position, const double *frequencies,
                        int64_t pairs) {
    const double turn = 6.283185307179586;
    const double rounder = 0x1.8p52; /* a sum with it has no fraction */
    for (int64_t j = 0; math == DT_FLOAT64 && j < pairs; j++) {
        ((double *)angles)[j] = position * frequencies[j];
    }
    for (int64_t j = 0; math != DT_FLOAT64 && j < pairs; j++) {
        double angle = position * frequencies[j];
        ((float *)angles)[j] = (float)(angle - turn * (angle * (1 / turn) + rounder - rounder));
    }
}

/* `frequencies` is room for those of the pairs. */
static void tabulate_turns(const dt_launch *launch, dt_matrix turns, int64_t rows,
                           double *frequencies) {
    const dt_array *given = dt_launch_input(launch, 5);
    int64_t pairs = turns.row_stride / 2;
    dt_dtype math = turns.dtype;
    if (given) {
        dt_cpu_move(frequencies, DT_FLOAT64, 1, given->data, given->dtype, given->stride[0], pairs);
    }
    for (int64_t j = 0; !given && j < pairs; j++) {
        frequencies[j] = dt_turn_frequency(dt_scalar_real(launch->numbers[2]), j, pairs);
    }
    for (int64_t row = 0; row < rows; row++) {
        char *cosines = dt_matrix_from(turns, row, 0).data;
        char *sines = dt_matrix_from(turns, row, pairs).data;
        double position = (double)launch->numbers[1].integer + (double)position_at(launch, row);
        find_angles(sines, math, position, frequencies, pairs);
        dt_cpu_kernels.map[DT_FORMULA_cos][math](cosines, sines, NULL, NULL, pairs);
        dt_cpu_kernels.map[DT_FORMULA_sin][math](sines, sines, NULL, NULL, pairs);
    }
}

/* x, offset, theta, inverse, position_ids, frequencies */
static dt_status rope(dt_launch *launch) {
    const dt_array *in = launch->inputs;
    const dt_array *ids = dt_launch_input(launch, 4);
    int last = in->ndim - 1;
    int64_t lists = ids && ids->ndim == 2 ? ids->shape[0] : 1;
    int64_t rows = lists * in->shape[last - 1];
    dt_dtype math = dt_math_dtype(in->dtype);
    size_t table_bytes = (size_t)(rows * in->shape[last] * dt_dtype_size(math));
    size_t bytes = table_bytes + (size_t)in->shape[last] / 2 * sizeof(double);
    void *turns = NULL;
    DT_TRY(dt_cpu_allocate(bytes, &turns));
    tabulate_turns(launch, (dt_matrix){turns, math, in->shape[last], 1}, rows,
                   (double *)((char *)turns + table_bytes));
    rows_job job = job_of(rotate_row, 12, launch->results, in, last, launch->numbers[3].integer);
    job.turns = turns;
    job.sharing = 1;
    for (int d = lists > 1; d < last; d++) {
        job.sharing *= in->shape[d];
    }
    dt_status status = run(&job);
    dt_cpu_release(turns, bytes);
    return status;
}

DT_FAST_KERNEL(cpu, whole_softmax, softmax, NULL, 0)
DT_FAST_KERNEL(cpu, softmax_statistics, softmax_statistics, NULL, 0)
DT_FAST_KERNEL(cpu, softmax_gradients, softmax_gradients, NULL, 0)
DT_FAST_KERNEL(cpu, layer_norm, layer_norm, has_layer_rows, 0)
DT_FAST_KERNEL(cpu, rms_norm, rms_norm, has_rms_rows, 0)
DT_FAST_KERNEL(cpu, norm_backward, norm_backward, NULL, 0)
DT_FAST_KERNEL(cpu, rope, rope, NULL, 0)

#define SCAN(T, TOTAL)                                      \
    do {                                                    \
        TOTAL total = 0;                                    \
        for (int64_t done = 0; done < job->count; done++) { \
            int64_t i = job->flag ? last - done : done;     \
            total += ((const T *)in[0])[i];                 \
            ((T *)out)[i] = (T)total;                       \
        }                                                   \
    } while (0)

static void scan_row(const rows_job *job, void *out, const void *const *in, int64_t number) {
    int64_t last = job->count - 1;
    (void)number;
    if (job->math == DT_FLOAT32) {
        SCAN(float, double);
    } else if (job->math == DT_FLOAT64) {
        SCAN(double, double);
    } else {
        SCAN(uint64_t, uint64_t);
    }
}

dt_status dt_cpu_scan(const dt_array *out, const dt_array *in, int dim, bool reverse) {
    rows_job job = job_of(scan_row, 16, out, in, dim, reverse);
    return run(&job);
}
