/* Attention, a band of queries at a time, so that only that band's scores exist.
 *
 * A band is two products with a softmax between them. In decoding it has few rows, and the
 * products read the cached keys and values where they lie. */
#include <math.h>

#include "device/cpu/cpu.h"
#include "device/cpu/product.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    TALLEST_BAND = 128,
    SHORTEST_BAND = 16,
    BAND_SCORES = 1 << 17 /* bands shrink towards this many scores as the keys grow */
};

typedef struct attention_job {
    dt_array out, q, mask; /* mask.data is NULL if there is none */
    const dt_array *k;
    const dt_array *v;
    dt_dtype math;
    double scale;
    bool causal;
    int64_t height; /* of a band */
    int64_t bands;  /* per head */
    char *scratch;  /* for each thread, a band's scores and then its results */
    size_t scratch_bytes;
} attention_job;

static dt_matrix head_of(const dt_array *array, int64_t batch, int64_t head) {
    int64_t offset = batch * array->stride[0] + head * array->stride[1];
    return (dt_matrix){(char *)array->data + offset * dt_dtype_size(array->dtype), array->dtype,
                       array->stride[2], array->stride[3]};
}

static int64_t visible_keys(const attention_job *job, int64_t query) {
    int64_t keys = job->k->shape[2];
    return job->causal ? dt_max(query + 1 + keys - job->q.shape[2], 0) : keys;
}

static void clear(dt_matrix matrix, int64_t count) {
    static const dt_element zero;
    dt_cpu_move(matrix.data, matrix.dtype, 1, &zero, matrix.dtype, 0, count);
}

/* `factors` and `hidden` are blocks full of the scale and of -infinity. */
static void scale_and_mask(const attention_job *job, dt_matrix scores, dt_matrix mask,
                           int64_t count, const dt_buffer *factors, const dt_buffer *hidden) {
    dt_dtype math = job->math;
    dt_buffer buffer;
    for (int64_t i = 0; i < count; i += DT_BLOCK) {
        int64_t run = dt_min(DT_BLOCK, count - i);
        char *block = dt_matrix_from(scores, 0, i).data;
        dt_cpu_kernels.map[DT_FORMULA_mul][math](block, block, factors, NULL, run);
        if (!mask.data) {
            continue;
        }
        const void *terms = dt_cpu_stage(&buffer, math, dt_matrix_from(mask, 0, i).data, mask.dtype,
                                         mask.column_stride, run);
        if (mask.dtype == DT_BOOL) {
            dt_cpu_kernels.map[DT_FORMULA_where][math](block, terms, block, hidden, run);
        } else {
            dt_cpu_kernels.map[DT_FORMULA_add][math](block, block, terms, NULL, run);
        }
    }
}

static void weigh(const attention_job *job, dt_matrix scores, int64_t batch, int64_t head,
                  int64_t first, int64_t rows) {
    static const double minus_infinity = -INFINITY;
    int64_t keys = scores.row_stride;
    dt_buffer factors;
    dt_buffer hidden;
    dt_cpu_move(&factors, job->math, 1, &job->scale, DT_FLOAT64, 0, dt_min(keys, DT_BLOCK));
    dt_cpu_move(&hidden, job->math, 1, &minus_infinity, DT_FLOAT64, 0, dt_min(keys, DT_BLOCK));
    for (int64_t row = 0; row < rows; row++) {
        int64_t visible = visible_keys(job, first + row);
        dt_matrix line = dt_matrix_from(scores, row, 0);
        dt_matrix mask = {0};
        if (job->mask.data) {
            mask = dt_matrix_from(head_of(&job->mask, batch, head), first + row, 0);
        }
        scale_and_mask(job, line, mask, visible, &factors, &hidden);
        dt_cpu_kernels.softmax[job->math](line.data, line.data, visible, false, true);
        clear(dt_matrix_from(line, 0, visible), keys - visible);
    }
}

static void attend_band(const attention_job *job, int thread, int64_t batch, int64_t head,
                        int64_t first) {
    int64_t rows = dt_min(job->height, job->q.shape[2] - first);
    int64_t keys = visible_keys(job, first + rows - 1);
    int64_t depth = job->q.shape[3];
    int64_t width = job->out.shape[3];
    int64_t group = head / (job->q.shape[1] / job->k->shape[1]);
    char *workspace = dt_cpu_workspace(thread);
    dt_matrix scores = {job->scratch + (size_t)thread * job->scratch_bytes, job->math, keys, 1};
    dt_matrix results = {dt_matrix_from(scores, rows, 0).data, job->math, width, 1};
    dt_matrix none = {0};
    if (keys > 0) {
        dt_cpu_product(scores, none, dt_matrix_from(head_of(&job->q, batch, head), first, 0),
                       dt_matrix_transposed(head_of(job->k, batch, group)), rows, keys, depth,
                       workspace);
        weigh(job, scores, batch, head, first, rows);
    }
    dt_cpu_product(results, none, scores, head_of(job->v, batch, group), rows, width, keys,
                   workspace);
    dt_matrix_copy(dt_matrix_from(head_of(&job->out, batch, head), first, 0), results, rows, width);
}

static void attend_bands(const void *context, int thread, int64_t begin, int64_t end) {
    const attention_job *job = context;
    int64_t heads = job->q.shape[1];
    for (int64_t item = begin; item < end; item++) {
        int64_t head = item / job->bands;
        attend_band(job, thread, head / heads, head % heads, item % job->bands * job->height);
    }
}

/* [b, h, 1, x] as [b, groups, h / groups, x]. */
static void heads_to_rows(dt_array *array, int64_t groups) {
    array->shape[2] = array->shape[1] / groups;
    array->stride[2] = array->stride[1];
    array->shape[1] = groups;
    array->stride[1] *= array->shape[2];
}

dt_status dt_cpu_attention(const dt_array *out, const dt_array *q, const dt_array *k,
                           const dt_array *v, const dt_array *mask, double scale, bool causal) {
    attention_job job = {.out = *out,
                         .q = *q,
                         .k = k,
                         .v = v,
                         .math = dt_math_dtype(q->dtype),
                         .scale = scale,
                         .causal = causal};
    if (mask) {
        job.mask = *mask;
    }
    if (q->shape[2] == 1) {
        /* One query sees every key, and the heads of a group can share one pass over them. */
        job.causal = false;
        heads_to_rows(&job.out, k->shape[1]);
        heads_to_rows(&job.q, k->shape[1]);
        heads_to_rows(&job.mask, k->shape[1]);
    }
    int64_t keys = k->shape[2];
    int64_t queries = job.q.shape[2];
    int64_t size = dt_dtype_size(job.math);
    int64_t fitting = dt_max(BAND_SCORES / dt_max(keys, 1) / 16 * 16, SHORTEST_BAND);
    job.height = dt_min(dt_min(fitting, TALLEST_BAND), queries);
    job.bands = dt_ceil_div(queries, job.height);
    job.scratch_bytes = (size_t)dt_ceil_div(job.height * (keys + out->shape[3]) * size, 64) * 64;

    int64_t items = job.q.shape[0] * job.q.shape[1] * job.bands;
    int64_t cost = (keys + 1) * (q->shape[3] + out->shape[3]) * (size + job.height / 4);
    size_t bytes = job.scratch_bytes * (size_t)dt_cpu_threads_for(items, cost);
    void *scratch = NULL;
    DT_TRY(dt_cpu_allocate(bytes, &scratch));
    job.scratch = scratch;
    dt_cpu_parallel(attend_bands, &job, items, cost);
    dt_cpu_release(scratch, bytes);
    return DT_OK;
}
