/* Filling a piece with values that depend only on their global index. docs/cpu.md defines the
 * random streams. */
#include <math.h>
#include <string.h>

#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    SPARE_DRAWS = 8 /* a run may start and end in the middle of a Philox block */
};

typedef struct generate_job {
    const dt_array *out;
    const dt_piece *piece;
    const dt_pattern *pattern;
    int64_t total; /* elements in the whole tensor */
    int cut;       /* the last dim that the piece does not hold whole, or -1 */
    int64_t tail;  /* elements in the dims after it */
    double a, b;
    double lowest, highest; /* the values of out's dtype at the two ends of [a, b) */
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
    const dt_pattern *pattern = job->pattern;
    values run;
    if (pattern->a.kind <= DT_KIND_INTEGER && pattern->b.kind <= DT_KIND_INTEGER) {
        for (int64_t i = 0; i < count; i++) {
            run.integers[i] = (int64_t)((uint64_t)pattern->a.integer +
                                        (uint64_t)(first + i) * (uint64_t)pattern->b.integer);
        }
        put(job, to, &run, DT_INT64, count);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        run.doubles[i] = job->a + (double)(first + i) * job->b;
    }
    put(job, to, &run, DT_FLOAT64, count);
}

static double spaced(const generate_job *job, int64_t index) {
    int64_t last = job->total - 1;
    if (index == 0 || index == last) {
        return index == 0 ? job->a : job->b;
    }
    double span = job->b - job->a;
    double step = isinf(span) ? job->b / (double)last - job->a / (double)last : span / (double)last;
    return index < job->total / 2 ? job->a + step * (double)index
                                  : job->b - step * (double)(last - index);
}

static void space_evenly(const generate_job *job, void *to, int64_t first, int64_t count) {
    bool powers = job->pattern->kind == DT_PATTERN_LOGSPACE;
    values run;
    for (int64_t i = 0; i < count; i++) {
        double value = spaced(job, first + i);
        run.doubles[i] = powers ? pow(job->pattern->base, value) : value;
    }
    put(job, to, &run, DT_FLOAT64, count);
}

static uint64_t wide_draw(const uint32_t *words, int64_t index) {
    return (uint64_t)words[2 * index] << 32 | words[2 * index + 1];
}

static void draw_uniform(const generate_job *job, double *out, const uint32_t *words,
                         int64_t count) {
    dt_dtype dtype = job->out->dtype;
    int bits = dtype == DT_FLOAT16 ? 11 : dtype == DT_BFLOAT16 ? 8 : 24;
    double unit = 1.0 / (1 << bits);
    /* A span too large for float64 is crossed in two halves. */
    double factor = isinf(job->b - job->a) ? 2 : 1;
    double start = job->a / factor;
    double span = job->b / factor - start;
    double lowest = job->lowest;
    double highest = job->highest;
    for (int64_t i = 0; i < count; i++) {
        double u = dtype == DT_FLOAT64 ? (double)(int64_t)(wide_draw(words, i) >> 11) * 0x1p-53
                                       : (int32_t)(words[i] >> (32 - bits)) * unit;
        double value = (start + span * u) * factor;
        value = value < lowest ? lowest : value;
        out[i] = value > highest ? highest : value;
    }
}

static void draw(const generate_job *job, void *to, int64_t first, int64_t count) {
    const dt_pattern *pattern = job->pattern;
    bool wide = pattern->kind == DT_PATTERN_INTEGERS || job->out->dtype == DT_FLOAT64;
    int64_t per_block = wide ? 2 : 4;
    int64_t skipped = first % per_block;
    int64_t blocks = dt_ceil_div(skipped + count, per_block);
    uint32_t words[2 * (DT_BLOCK + SPARE_DRAWS)];
    values run;
    dt_cpu_kernels.philox(words, pattern->seed, pattern->offset, (uint64_t)(first / per_block),
                          blocks);
    dt_dtype dtype = DT_FLOAT64;
    if (pattern->kind == DT_PATTERN_NORMAL) {
        dtype = wide ? DT_FLOAT64 : DT_FLOAT32;
        dt_cpu_kernels.normal[dtype](&run, words, blocks * per_block, job->a, job->b);
    } else if (pattern->kind == DT_PATTERN_UNIFORM) {
        draw_uniform(job, run.doubles, words, skipped + count);
    } else {
        uint64_t low = (uint64_t)dt_scalar_pack(pattern->a, DT_INT64).aligned;
        uint64_t span = (uint64_t)dt_scalar_pack(pattern->b, DT_INT64).aligned - low;
        for (int64_t i = 0; i < skipped + count; i++) {
            uint64_t above = (uint64_t)((unsigned __int128)wide_draw(words, i) * span >> 64);
            run.integers[i] = (int64_t)(low + above);
        }
        dtype = DT_INT64;
    }
    put(job, to, (char *)&run + skipped * dt_dtype_size(dtype), dtype, count);
}

/* The global index of a local element, and how many from there on follow each other globally. */
static int64_t find_run(const generate_job *job, int64_t local, int64_t *length) {
    const dt_piece *piece = job->piece;
    if (job->cut < 0) {
        *length = job->total - local;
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
        switch (job->pattern->kind) {
        case DT_PATTERN_ARANGE:
            count_up(job, to, first, count);
            break;
        case DT_PATTERN_LINSPACE:
        case DT_PATTERN_LOGSPACE:
            space_evenly(job, to, first, count);
            break;
        default:
            draw(job, to, first, count);
        }
        begin += count;
    }
}

static double rounded(double value, dt_dtype dtype) {
    dt_element element = dt_scalar_pack(dt_real(value), dtype);
    return dt_scalar_unpack(&element, dtype).real;
}

/* The next value of a float dtype below one of its values. */
static double below(double value, dt_dtype dtype) {
    if (dtype == DT_FLOAT64) {
        return nextafter(value, -INFINITY);
    }
    if (!dt_is_half(dtype)) {
        return nextafterf((float)value, -INFINITY);
    }
    uint16_t bits = 0;
    dt_element element = dt_scalar_pack(dt_real(value == 0 ? -0.0 : value), dtype);
    memcpy(&bits, &element, sizeof bits);
    bits = (uint16_t)(value > 0 ? bits - 1 : bits + 1);
    return dt_scalar_unpack(&bits, dtype).real;
}

static void find_bounds(generate_job *job) {
    dt_dtype dtype = job->out->dtype;
    double a = rounded(job->a, dtype);
    double b = rounded(job->b, dtype);
    job->lowest = a < job->a ? -below(-a, dtype) : a;
    job->highest = b < job->b ? b : below(b, dtype);
    if (job->lowest > job->highest) { /* the dtype has no value in [a, b) */
        job->lowest = a;
        job->highest = a;
    }
}

dt_status dt_cpu_generate(const dt_array *out, const dt_piece *piece, const dt_pattern *pattern) {
    generate_job job = {.out = out,
                        .piece = piece,
                        .pattern = pattern,
                        .total = dt_product(piece->ndim, piece->global),
                        .cut = piece->ndim - 1,
                        .tail = 1,
                        .a = dt_scalar_real(pattern->a),
                        .b = dt_scalar_real(pattern->b)};
    for (; job.cut >= 0 && piece->shape[job.cut] == piece->global[job.cut]; job.cut--) {
        job.tail *= piece->global[job.cut];
    }
    if (pattern->kind == DT_PATTERN_UNIFORM) {
        find_bounds(&job);
    }
    dt_cpu_parallel(generate_runs, &job, dt_product(piece->ndim, piece->shape), 32);
    return DT_OK;
}
