/* Filling a piece with values that depend only on their global index. docs/cpu.md defines the
 * random streams. */
#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"
#include "device/patterns.h"

enum {
    SPARE_DRAWS = 8 /* a run may start and end in the middle of a Philox block */
};

typedef struct generate_job {
    const dt_array *out;
    const dt_piece *piece;
    dt_pattern_plan plan;
    int cut;      /* the last dim that the piece does not hold whole, or -1 */
    int64_t tail; /* elements in the dims after it */
} generate_job;

typedef union values {
    int64_t integers[DT_BLOCK + SPARE_DRAWS];
    double doubles[DT_BLOCK + SPARE_DRAWS];
    float floats[DT_BLOCK + SPARE_DRAWS];
} values;

static void put(const generate_job *job, void *to, const void *from, dt_dtype dtype,
                int64_t count) {
    dt_cpu_move(to, job->out->dtype, 1, from, dtype, 1, count);
}

static void count_up(const generate_job *job, void *to, int64_t first, int64_t count) {
    const dt_pattern_plan plan = job->plan;
    values run;
    if (plan.whole) {
        for (int64_t i = 0; i < count; i++) {
            run.integers[i] = dt_whole_step(&plan, first + i);
        }
        put(job, to, &run, DT_INT64, count);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        run.doubles[i] = dt_real_step(&plan, first + i);
    }
    put(job, to, &run, DT_FLOAT64, count);
}

static uint64_t wide_draw(const uint32_t *words, int64_t index) {
    return dt_wide_draw(words[2 * index], words[2 * index + 1]);
}

static void draw(const generate_job *job, void *to, int64_t first, int64_t count) {
    const dt_pattern_plan plan = job->plan;
    bool wide = plan.whole || job->out->dtype == DT_FLOAT64;
    int64_t per_block = wide ? 2 : 4;
    int64_t skipped = first % per_block;
    int64_t blocks = dt_ceil_div(skipped + count, per_block);
    uint32_t words[2 * (DT_BLOCK + SPARE_DRAWS)];
    values run;
    dt_cpu_kernels.philox(words, plan.seed, plan.offset, (uint64_t)(first / per_block), blocks);
    dt_dtype dtype = DT_FLOAT64;
    if (plan.kind == DT_PATTERN_NORMAL) {
        dtype = wide ? DT_FLOAT64 : DT_FLOAT32;
        dt_cpu_kernels.normal[dtype](&run, words, blocks * per_block, plan.a, plan.b);
    } else if (plan.kind == DT_PATTERN_UNIFORM && job->out->dtype == DT_FLOAT32 && plan.a == 0 &&
               plan.b == 1) {
        /* The unit values themselves, for dropout above all. Whole blocks compile to vectors. */
        dtype = DT_FLOAT32;
        for (int64_t i = 0; i < 4 * blocks; i++) {
            run.floats[i] = dt_float_unit(words[i]);
        }
    } else if (plan.kind == DT_PATTERN_UNIFORM) {
        for (int64_t i = 0; i < skipped + count; i++) {
            double unit =
                wide ? dt_double_unit(wide_draw(words, i)) : dt_narrow_unit(&plan, words[i]);
            run.doubles[i] = dt_uniform_value(&plan, unit);
        }
    } else {
        for (int64_t i = 0; i < skipped + count; i++) {
            run.integers[i] = dt_integer_value(&plan, wide_draw(words, i));
        }
        dtype = DT_INT64;
    }
    put(job, to, (char *)&run + skipped * dt_dtype_size(dtype), dtype, count);
}

/* The global index of a local element, and how many from there on follow each other globally. */
static int64_t find_run(const generate_job *job, int64_t local, int64_t *length) {
    const dt_piece *piece = job->piece;
    if (job->cut < 0) {
        *length = job->plan.total - local;
        return local;
    }
    int64_t within = local % job->tail;
    int64_t outer = local / job->tail;
    int64_t index = outer % piece->shape[job->cut];
    const dt_range *range = piece->ranges[job->cut];
    for (; index >= range->hi - range->lo; range++) {
        index -= range->hi - range->lo;
    }
    *length = (range->hi - range->lo - index) * job->tail - within;
    int64_t global = (range->lo + index) * job->tail + within;
    int64_t step = job->tail;
    for (int d = job->cut - 1; d >= 0; d--) {
        outer /= piece->shape[d + 1];
        step *= piece->global[d + 1];
        global += dt_piece_global_index(piece, d, outer % piece->shape[d]) * step;
    }
    return global;
}

static void generate_runs(const void *context, int thread, int64_t begin, int64_t end) {
    const generate_job *job = context;
    (void)thread;
    while (begin < end) {
        int64_t count = 0;
        int64_t first = find_run(job, begin, &count);
        count = dt_min(count, dt_min(end - begin, DT_BLOCK));
        void *to = (char *)job->out->data + begin * dt_dtype_size(job->out->dtype);
        switch (job->plan.kind) {
        case DT_PATTERN_ARANGE:
        case DT_PATTERN_LINSPACE:
        case DT_PATTERN_LOGSPACE:
            count_up(job, to, first, count);
            break;
        default:
            draw(job, to, first, count);
        }
        begin += count;
    }
}

dt_status dt_cpu_generate(const dt_array *out, const dt_piece *piece, const dt_pattern *pattern) {
    int64_t total = dt_product(piece->ndim, piece->global);
    generate_job job = {.out = out,
                        .piece = piece,
                        .plan = dt_plan_pattern(pattern, out->dtype, total),
                        .cut = piece->ndim - 1,
                        .tail = 1};
    for (; job.cut >= 0 && piece->shape[job.cut] == piece->global[job.cut]; job.cut--) {
        job.tail *= piece->global[job.cut];
    }
    dt_cpu_parallel(generate_runs, &job, dt_product(piece->ndim, piece->shape), 32);
    return DT_OK;
}
