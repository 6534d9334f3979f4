/* Attention, a band of queries at a time, so that only that band's scores exist.
 *
 * A band is two products with a softmax between them. In decoding it has few rows, and the
 * products read the cached keys and values where they lie. Backward makes each band's weights
 * again, and then takes four more products. */
#include <math.h>
#include <string.h>

#include "device/attention.h"
#include "device/cpu/cpu.h"
#include "device/cpu/product.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    TALLEST_BAND = 128,
    SHORTEST_BAND = 16,
    SHORTEST_CAUSAL_BAND = 32,
    BAND_SCORES = 1 << 17, /* bands shrink towards this many scores as the keys grow */
    WHOLE_VECTORS = 16     /* a row with a multiple of this many scores has no ragged end */
};

typedef struct attention_job {
    dt_array out, q, mask; /* mask.data is NULL if there is none */
    const dt_array *k;
    const dt_array *v;
    const dt_array *grads; /* in backward, where `out` is the result's gradient */
    dt_dtype math;
    double scale;
    bool causal;
    int64_t height; /* of a band */
    int64_t bands;  /* per head */
    char *scratch;  /* for each thread, a band's scores and then its results or their gradients */
    size_t scratch_bytes;
} attention_job;

typedef struct band {
    int64_t batch, head, group;
    int64_t first, rows; /* its queries */
    int64_t keys;        /* that the last of them sees */
    dt_matrix scores;
    char *spare; /* the rest of the scratch */
    char *workspace;
} band;

static const dt_matrix none;

static dt_matrix head_of(const dt_array *array, int64_t batch, int64_t head) {
    int64_t offset = batch * array->stride[0] + head * array->stride[1];
    return (dt_matrix){(char *)array->data + offset * dt_dtype_size(array->dtype), array->dtype,
                       array->stride[2], array->stride[3]};
}

static dt_matrix rows_of(const dt_array *array, const band *b) {
    return dt_matrix_from(head_of(array, b->batch, b->head), b->first, 0);
}

static int64_t visible_keys(const attention_job *job, int64_t query) {
    int64_t keys = job->k->shape[2];
    return job->causal ? dt_max(query + 1 + keys - job->q.shape[2], 0) : keys;
}

/* `head` counts through all batches. */
static band band_at(const attention_job *job, int thread, int64_t head, int64_t number) {
    int64_t heads = job->q.shape[1];
    band b = {.batch = head / heads,
              .head = head % heads,
              .group = head % heads / (heads / job->k->shape[1]),
              .first = number * job->height,
              .workspace = dt_cpu_workspace(thread)};
    b.rows = dt_min(job->height, job->q.shape[2] - b.first);
    b.keys = visible_keys(job, b.first + b.rows - 1);
    b.scores =
        (dt_matrix){job->scratch + (size_t)thread * job->scratch_bytes, job->math, b.keys, 1};
    b.spare = dt_matrix_from(b.scores, b.rows, 0).data;
    return b;
}

/* ---- A band's weights ---- */

static void scale_scores(const attention_job *job, const band *b) {
    int64_t count = b->rows * b->keys;
    dt_buffer factors;
    dt_cpu_move(&factors, job->math, 1, &job->scale, DT_FLOAT64, 0, dt_min(count, DT_BLOCK));
    for (int64_t i = 0; i < count; i += DT_BLOCK) {
        char *block = dt_matrix_from(b->scores, 0, i).data;
        dt_cpu_kernels.map[DT_FORMULA_mul][job->math](block, block, &factors, NULL,
                                                      dt_min(DT_BLOCK, count - i));
    }
}

/* `hidden` is a block full of -infinity. */
static void apply_mask(dt_matrix scores, dt_matrix mask, int64_t count, const dt_buffer *hidden) {
    dt_dtype math = scores.dtype;
    dt_buffer buffer;
    for (int64_t i = 0; i < count; i += DT_BLOCK) {
        int64_t run = dt_min(DT_BLOCK, count - i);
        char *block = dt_matrix_from(scores, 0, i).data;
        const void *terms = dt_cpu_stage(&buffer, math, dt_matrix_from(mask, 0, i).data, mask.dtype,
                                         mask.column_stride, run);
        if (mask.dtype == DT_BOOL) {
            dt_cpu_kernels.map[DT_FORMULA_where][math](block, terms, block, hidden, run);
        } else {
            dt_cpu_kernels.map[DT_FORMULA_add][math](block, block, terms, NULL, run);
        }
    }
}

/* How many of a row's scores take part in its softmax. */
static int64_t padded_keys(const attention_job *job, const band *b, int64_t row) {
    int64_t visible = visible_keys(job, b->first + row);
    return dt_min(dt_ceil_div(visible, WHOLE_VECTORS) * WHOLE_VECTORS, b->keys);
}

/* All rows are masked before any is read again, so that no load waits for a narrower store. */
static void hide_keys(const attention_job *job, const band *b) {
    static const double minus_infinity = -INFINITY;
    size_t size = (size_t)dt_dtype_size(job->math);
    dt_buffer hidden;
    dt_cpu_move(&hidden, job->math, 1, &minus_infinity, DT_FLOAT64, 0, dt_min(b->keys, DT_BLOCK));
    for (int64_t row = 0; row < b->rows; row++) {
        int64_t visible = visible_keys(job, b->first + row);
        int64_t padded = padded_keys(job, b, row);
        dt_matrix line = dt_matrix_from(b->scores, row, 0);
        if (job->mask.data) {
            apply_mask(line, dt_matrix_from(rows_of(&job->mask, b), row, 0), visible, &hidden);
        }
        memcpy(dt_matrix_from(line, 0, visible).data, &hidden, (size_t)(padded - visible) * size);
        memset(dt_matrix_from(line, 0, padded).data, 0, (size_t)(b->keys - padded) * size);
    }
}

static void weigh(const attention_job *job, const band *b) {
    dt_cpu_product(b->scores, none, rows_of(&job->q, b),
                   dt_matrix_transposed(head_of(job->k, b->batch, b->group)), b->rows, b->keys,
                   job->q.shape[3], b->workspace);
    scale_scores(job, b);
    if (job->causal || job->mask.data) {
        hide_keys(job, b);
    }
    for (int64_t row = 0; row < b->rows; row++) {
        char *line = dt_matrix_from(b->scores, row, 0).data;
        dt_cpu_kernels.softmax[job->math](line, line, padded_keys(job, b, row), false, true);
    }
}

/* ---- Sharing out the work ---- */

/* Shorter bands skip more of what a causal mask hides, but copy the keys more often. */
static void cut_bands(attention_job *job) {
    int64_t keys = job->k->shape[2];
    int64_t height = dt_max(BAND_SCORES / dt_max(keys, 1) / 16 * 16, SHORTEST_BAND);
    if (job->causal) {
        height = dt_min(height, dt_max(keys / 4 / 16 * 16, SHORTEST_CAUSAL_BAND));
    }
    job->height = dt_min(dt_min(height, TALLEST_BAND), job->q.shape[2]);
    job->bands = dt_ceil_div(job->q.shape[2], job->height);
}

static int64_t band_cost(const attention_job *job) {
    return (job->k->shape[2] + 1) * (job->q.shape[3] + job->out.shape[3]) *
           (dt_dtype_size(job->math) + job->height / 4);
}

/* Each row of a band needs `spare` elements beside its scores. */
static dt_status run(attention_job *job, dt_cpu_task *task, int64_t items, int64_t cost,
                     int64_t spare) {
    int64_t row_bytes = (job->k->shape[2] + spare) * dt_dtype_size(job->math);
    job->scratch_bytes = (size_t)dt_ceil_div(job->height * row_bytes, 64) * 64;
    size_t bytes = job->scratch_bytes * (size_t)dt_cpu_threads_for(items, cost);
    void *scratch = NULL;
    DT_TRY(dt_cpu_allocate(bytes, &scratch));
    job->scratch = scratch;
    dt_cpu_parallel(task, job, items, cost);
    dt_cpu_release(scratch, bytes);
    return DT_OK;
}

/* ---- Forward ---- */

static void attend_bands(const void *context, int thread, int64_t begin, int64_t end) {
    const attention_job *job = context;
    int64_t width = job->out.shape[3];
    for (int64_t item = begin; item < end; item++) {
        band b = band_at(job, thread, item / job->bands, item % job->bands);
        dt_matrix out = rows_of(&job->out, &b);
        dt_matrix results =
            out.dtype == job->math ? out : (dt_matrix){b.spare, job->math, width, 1};
        if (b.keys > 0) {
            weigh(job, &b);
        }
        dt_cpu_product(results, none, b.scores, head_of(job->v, b.batch, b.group), b.rows, width,
                       b.keys, b.workspace);
        if (results.data != out.data) {
            dt_matrix_copy(out, results, b.rows, width);
        }
    }
}

/* [b, h, 1, x] as [b, groups, h / groups, x]. */
static void heads_to_rows(dt_array *array, int64_t groups) {
    array->shape[2] = array->shape[1] / groups;
    array->stride[2] = array->stride[1];
    array->shape[1] = groups;
    array->stride[1] *= array->shape[2];
}

static attention_job job_of(dt_attention given, const dt_array *out) {
    return (attention_job){.out = *out,
                           .q = *given.q,
                           .k = given.k,
                           .v = given.v,
                           .mask = given.mask ? *given.mask : (dt_array){0},
                           .math = dt_math_dtype(given.q->dtype),
                           .scale = given.scale,
                           .causal = given.causal};
}

static dt_status attention(dt_launch *launch) {
    attention_job job = job_of(dt_attention_of(launch), launch->results);
    const dt_array *k = job.k;
    if (job.q.shape[2] == 1) {
        /* One query sees every key, and the heads of a group can share one pass over them. */
        job.causal = false;
        heads_to_rows(&job.out, k->shape[1]);
        heads_to_rows(&job.q, k->shape[1]);
        heads_to_rows(&job.mask, k->shape[1]);
    }
    cut_bands(&job);
    int64_t items = job.q.shape[0] * job.q.shape[1] * job.bands;
    return run(&job, attend_bands, items, band_cost(&job), job.out.shape[3]);
}

/* ---- Backward ---- */

/* Adds the transpose of `weights` times the band's `rows` to a head's gradient of k or v. The last
 * band sees every key, so it goes first and has nothing to add to. */
static void add_by_key(const attention_job *job, const band *b, const dt_array *grad,
                       dt_matrix weights, dt_matrix rows) {
    bool last = b->first + b->rows == job->q.shape[2];
    for (int64_t key = 0; key < b->keys; key += DT_PANEL) {
        dt_matrix sums = dt_matrix_from(head_of(grad, b->batch, b->head), key, 0);
        dt_cpu_product(sums, last ? none : sums,
                       dt_matrix_transposed(dt_matrix_from(weights, 0, key)), rows,
                       dt_min(DT_PANEL, b->keys - key), grad->shape[3], b->rows, b->workspace);
    }
}

static void derive_band(const attention_job *job, const band *b) {
    dt_matrix grad = rows_of(&job->out, b);
    dt_matrix slopes = {b->spare, job->math, b->keys, 1};
    weigh(job, b);
    add_by_key(job, b, &job->grads[2], b->scores, grad);
    dt_cpu_product(slopes, none, grad, dt_matrix_transposed(head_of(job->v, b->batch, b->group)),
                   b->rows, b->keys, job->out.shape[3], b->workspace);
    for (int64_t row = 0; row < b->rows; row++) {
        dt_cpu_kernels.softmax_backward[job->math](dt_matrix_from(slopes, row, 0).data,
                                                   dt_matrix_from(b->scores, row, 0).data, b->keys,
                                                   job->scale);
    }
    dt_cpu_product(rows_of(&job->grads[0], b), none, slopes, head_of(job->k, b->batch, b->group),
                   b->rows, job->q.shape[3], b->keys, b->workspace);
    add_by_key(job, b, &job->grads[1], slopes, rows_of(&job->q, b));
}

/* All of a head's bands add to the same gradients, so one thread takes them. */
static void derive_heads(const void *context, int thread, int64_t begin, int64_t end) {
    const attention_job *job = context;
    for (int64_t head = begin; head < end; head++) {
        for (int64_t number = job->bands - 1; number >= 0; number--) {
            band b = band_at(job, thread, head, number);
            derive_band(job, &b);
        }
    }
}

static dt_status attention_backward(dt_launch *launch) {
    attention_job job =
        job_of(dt_attention_backward_of(launch), &launch->inputs[DT_ATTENTION_GRAD]);
    job.grads = launch->results;
    cut_bands(&job);
    return run(&job, derive_heads, job.q.shape[0] * job.q.shape[1], 2 * job.bands * band_cost(&job),
               job.k->shape[2]);
}

DT_FAST_KERNEL(cpu, attention, attention, NULL, 0)
DT_FAST_KERNEL(cpu, attention_backward, attention_backward, dt_attention_backward_is_plain, 0)
