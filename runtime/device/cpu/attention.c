/* Attention, a tile of scores at a time, so that a thread's work stays in its caches.
 *
 * Forward takes two products for a tile, with an online softmax between them: a query's results so
 * far are relative to its largest score so far, and are scaled down when a larger one comes. In
 * decoding a tile has few rows, and the products read the cached keys and values where they lie.
 * Backward makes each tile's weights again from the logsumexp, and takes five products. */
#include <string.h>

#include "device/cpu/attention_tiles.h"
#include "device/cpu/cpu.h"
#include "device/cpu/kernels.h"
#include "device/cpu/product.h"
#include "device/cpu/threads.h"

enum {
    /* A tile and what it is made from fit 512 KiB of cache. */
    TILE_SCORES = DT_TALLEST_BAND * 192,
    BACKWARD_BAND = 126, /* with more terms, a transposed product would go to OpenBLAS */
    BACKWARD_SCORES = BACKWARD_BAND * 96,
    SHORTEST_CAUSAL_BAND = 32,
    FEW_ROWS = 16,  /* for these, converting a half type's keys costs more than it saves */
    PITCH_STEP = 16 /* rows of scores are an odd number of these apart, to use all of a cache */
};

typedef struct attention_job {
    dt_attention given;
    dt_array *out, *lse;
    const dt_array *grad;  /* these three only in backward */
    const dt_array *grads; /* of q, k and v */
    bool accumulates;
    int64_t heads_per_group;
    dt_dtype math;
    int64_t depth, value_width;
    int64_t height, width; /* of a tile */
    int64_t bands;         /* per head */
    int64_t first_head;    /* that the running tasks count from */
    dt_array sums[2];      /* each running task's gradients of k and v */
    char *scratch;
    size_t scratch_bytes; /* per thread */
} attention_job;

/* A thread's scratch, in the math dtype. The last four are for converting what has another. */
typedef struct buffers {
    dt_matrix scores, slopes;
    dt_matrix q, results, keys, values;
} buffers;

/* A thread at work on a band. */
typedef struct worker {
    const attention_job *job;
    const dt_attention_kernels *kernels;
    int thread;
    buffers room;
    dt_band band;
    dt_tile tile;
    dt_matrix q, k, v;
    dt_matrix results; /* or in backward, their gradients */
    void *lse;
    double usual[DT_TALLEST_BAND]; /* each row's result times its gradient */
} worker;

static const dt_matrix none;

static size_t room_for(const attention_job *job, int64_t rows, int64_t columns) {
    return (size_t)dt_ceil_div(rows * columns * dt_dtype_size(job->math), 64) * 64;
}

static dt_matrix take_matrix(const attention_job *job, size_t *used, int64_t rows,
                             int64_t columns) {
    dt_matrix matrix = {job->scratch ? job->scratch + *used : NULL, job->math, columns, 1};
    *used += room_for(job, rows, columns);
    return matrix;
}

static bool converts_keys(const attention_job *job) {
    return job->given.k->dtype != job->math && job->height > FEW_ROWS;
}

/* Gives where the thread's scratch ends. */
static size_t start_worker(worker *w, const attention_job *job, int thread) {
    size_t used = (size_t)thread * job->scratch_bytes;
    int64_t pitch = (dt_ceil_div(job->width, PITCH_STEP) | 1) * PITCH_STEP;
    int64_t converted = converts_keys(job) ? job->width : 0;
    bool hides = job->given.mask || job->given.documents;
    w->job = job;
    w->kernels = &dt_cpu_kernels.attention[job->math];
    w->thread = thread;
    w->room.scores = take_matrix(job, &used, job->height, pitch);
    w->room.slopes = take_matrix(job, &used, job->grad ? job->height : 0, pitch);
    w->room.q = take_matrix(job, &used, job->height, job->depth);
    w->room.results = take_matrix(job, &used, job->height + 1, job->value_width);
    w->room.keys = take_matrix(job, &used, converted, job->depth);
    w->room.values = take_matrix(job, &used, converted, job->value_width);
    w->band.allowed = (uint8_t *)take_matrix(job, &used, hides * job->height, pitch / 4).data;
    w->band.job = &job->given;
    w->band.width = job->width;
    return used;
}

static int64_t span(dt_range range) {
    return dt_max(range.hi - range.lo, 0);
}

static void *row_of(dt_matrix matrix, int64_t row) {
    return dt_matrix_from(matrix, row, 0).data;
}

static void clear(dt_matrix matrix, int64_t count) {
    if (count > 0) {
        memset(matrix.data, 0, (size_t)(count * dt_dtype_size(matrix.dtype)));
    }
}

/* The band's rows of an array in the math dtype: where they lie, or else copied to `room`. Rows
 * that lie far apart crowd a few sets of the cache, which matters if several tiles use them. */
static dt_matrix stage_rows(const worker *w, const dt_array *array, dt_matrix room) {
    dt_matrix rows = dt_band_rows(&w->band, array);
    bool is_worth_packing =
        rows.row_stride != room.row_stride && span(w->band.keys) > w->job->width;
    if (rows.dtype == room.dtype && rows.column_stride == 1 && !is_worth_packing) {
        return rows;
    }
    dt_matrix_copy(room, rows, w->band.rows, room.row_stride);
    return room;
}

/* `head` counts through all batches. */
static void start_band(worker *w, int64_t head, int64_t number) {
    const attention_job *job = w->job;
    const dt_attention *given = &job->given;
    dt_band *band = &w->band;
    band->batch = head / given->q->shape[1];
    band->head = head % given->q->shape[1];
    band->first = number * job->height;
    band->rows = dt_min(job->height, given->q->shape[2] - band->first);
    dt_band_start(band);
    w->q = stage_rows(w, given->q, w->room.q);
    w->k = dt_head_of(given->k, band->batch, band->head / job->heads_per_group);
    w->v = dt_head_of(given->v, band->batch, band->head / job->heads_per_group);
    w->lse = dt_band_rows(band, job->lse).data;
}

/* ---- A tile ---- */

static dt_matrix tile_rows(const worker *w, dt_matrix matrix) {
    return dt_matrix_from(matrix, w->tile.rows.lo, 0);
}

static inline dt_matrix tile_keys(const worker *w, dt_matrix all, dt_matrix room) {
    dt_matrix part = dt_matrix_from(all, w->tile.keys.lo, 0);
    if (!converts_keys(w->job)) {
        return part;
    }
    dt_matrix_copy(room, part, span(w->tile.keys), room.row_stride);
    return room;
}

/* The tile's rows of `to` become its rows of `rows` times the transpose of `keys`. */
static inline void multiply_pairs(const worker *w, dt_matrix to, dt_matrix rows, dt_matrix keys,
                                  int64_t columns) {
    dt_cpu_product(tile_rows(w, to), none, tile_rows(w, rows), dt_matrix_transposed(keys),
                   span(w->tile.rows), span(w->tile.keys), columns, dt_cpu_workspace(w->thread));
}

static inline void add_by_query(const worker *w, dt_matrix sums, dt_matrix weights, dt_matrix keys,
                                int64_t columns) {
    dt_cpu_product(tile_rows(w, sums), tile_rows(w, sums), tile_rows(w, weights), keys,
                   span(w->tile.rows), columns, span(w->tile.keys), dt_cpu_workspace(w->thread));
}

static void *visible_part(const worker *w, dt_matrix scores, int64_t row) {
    return dt_matrix_from(scores, row, w->tile.seen[row].lo - w->tile.keys.lo).data;
}

static void add_mask(const worker *w, int64_t row, void *scores) {
    dt_dtype math = w->job->math;
    dt_range seen = w->tile.seen[row];
    dt_buffer buffer;
    dt_matrix part = dt_matrix_from(dt_band_rows(&w->band, w->job->given.mask), row,
                                    seen.lo + w->tile.key_offset);
    const void *terms =
        dt_cpu_stage(&buffer, math, part.data, part.dtype, part.column_stride, span(seen));
    dt_cpu_kernels.map[DT_FORMULA_add][math](scores, scores, terms, NULL, span(seen));
}

/* The tile's scores, with the masks applied. The kernels scale them as they read them, but a float
 * mask comes after the scale, and a scale that is not positive would spoil -infinity. */
static dt_scores find_scores(const worker *w, dt_matrix keys) {
    const dt_attention *given = &w->job->given;
    const dt_tile *tile = &w->tile;
    bool adds = given->mask && given->mask->dtype != DT_BOOL;
    bool scales = adds || !(given->scale >= FLT_MIN);
    multiply_pairs(w, w->room.scores, w->q, keys, w->job->depth);
    for (int64_t row = tile->rows.lo;
         (scales || given->mask || given->documents) && row < tile->rows.hi; row++) {
        int64_t count = span(tile->seen[row]);
        void *scores = count > 0 ? visible_part(w, w->room.scores, row) : NULL;
        if (scores && scales) {
            w->kernels->scale(scores, count, given->scale);
        }
        if (scores && adds) {
            add_mask(w, row, scores);
        }
        if (scores && tile->allowed[row]) {
            w->kernels->hide(scores, tile->allowed[row], count);
        }
    }
    return (dt_scores){w->room.scores.data,
                       w->room.scores.row_stride,
                       tile->rows,
                       tile->keys,
                       tile->seen,
                       w->lse,
                       scales ? 1 : given->scale};
}

/* Dropout's random word for each visible score of a row. */
static const uint32_t *draw_words(const worker *w, int64_t row, uint32_t words[DT_BLOCK + 8]) {
    const dt_attention *given = &w->job->given;
    const uint64_t *state = given->stream->data;
    const int64_t *sizes = given->queries->global;
    uint64_t index = (uint64_t)(dt_piece_global_index(given->queries, 0, w->band.batch) * sizes[1] +
                                dt_piece_global_index(given->queries, 1, w->band.head));
    index = (index * (uint64_t)sizes[2] + (uint64_t)w->band.query[row]) *
                (uint64_t)given->keys->global[2] +
            (uint64_t)(w->tile.seen[row].lo + w->tile.key_offset);
    dt_cpu_kernels.philox(words, state[0], state[1], index / 4,
                          dt_ceil_div((int64_t)(index % 4) + span(w->tile.seen[row]), 4));
    return words + index % 4;
}

static void drop(const worker *w, dt_matrix values, int64_t row, const uint32_t *words) {
    double p = w->job->given.dropout;
    if (span(w->tile.seen[row]) > 0) {
        w->kernels->drop(visible_part(w, values, row), words, span(w->tile.seen[row]), (float)p,
                         dt_dropout_factor(p));
    }
}

/* The work in this many pairs of a query and a key. */
static int64_t cost_of(const attention_job *job, int64_t rows, int64_t keys) {
    return (keys + 1) * (job->depth + job->value_width + 1) * (dt_dtype_size(job->math) + rows / 4);
}

static void for_each_tile(worker *w, void (*run)(const worker *w)) {
    while (dt_band_next_tile(&w->band, &w->tile)) {
        run(w);
        dt_cpu_report_work(w->thread, cost_of(w->job, span(w->tile.rows), span(w->tile.keys)));
    }
}

/* ---- Sharing out the work ---- */

/* Shorter bands skip more of what a causal mask hides, but copy the keys more often. */
static attention_job job_of(dt_attention given, dt_array *out, dt_array *lse, int64_t height,
                            int64_t scores) {
    attention_job job = {given,
                         out,
                         lse,
                         .math = lse->dtype,
                         .depth = given.q->shape[3],
                         .value_width = given.v->shape[3]};
    int64_t keys = dt_keys_held(given.keys, (dt_range){0, given.sight.length}).hi;
    if (given.sight.window) {
        height = dt_min(
            height, dt_max(dt_min(keys, given.sight.window) / 4 / 16 * 16, SHORTEST_CAUSAL_BAND));
    }
    job.heads_per_group = given.q->shape[1] / given.k->shape[1];
    job.height = dt_max(dt_min(height, given.q->shape[2]), 1);
    job.bands = dt_ceil_div(given.q->shape[2], job.height);
    job.width = dt_min(scores / job.height / PITCH_STEP * PITCH_STEP, dt_max(keys, 1));
    if (given.mask || given.documents || given.stream || job.height > FEW_ROWS) {
        job.width = dt_min(job.width, DT_BLOCK);
    }
    return job;
}

static dt_status take_scratch(attention_job *job, int threads, size_t more, size_t *bytes) {
    worker sample;
    job->scratch_bytes = start_worker(&sample, job, 0);
    *bytes = job->scratch_bytes * (size_t)threads + more;
    return dt_cpu_allocate(*bytes, (void **)&job->scratch);
}

/* ---- Forward ---- */

static void attend_tile(const worker *w) {
    const attention_job *job = w->job;
    dt_scores scores = find_scores(w, tile_keys(w, w->k, w->room.keys));
    w->kernels->weigh(&scores, w->results.data, job->value_width);
    for (int64_t row = w->tile.rows.lo; job->given.stream && row < w->tile.rows.hi; row++) {
        uint32_t words[DT_BLOCK + 8];
        drop(w, w->room.scores, row, draw_words(w, row, words));
    }
    add_by_query(w, w->results, w->room.scores, tile_keys(w, w->v, w->room.values),
                 job->value_width);
}

static void attend_bands(const void *context, int thread, int64_t begin, int64_t end) {
    const attention_job *job = context;
    int64_t width = job->value_width;
    worker w;
    start_worker(&w, job, thread);
    for (int64_t item = begin; item < end; item++) {
        start_band(&w, item / job->bands, item % job->bands);
        dt_matrix out = dt_band_rows(&w.band, job->out);
        w.results = out.dtype == job->math && width > 0 ? out : w.room.results;
        w.kernels->start(w.results.data, w.band.rows, width, w.lse, dt_lowest_shift(job->math));
        for_each_tile(&w, attend_tile);
        w.kernels->finish(w.results.data, w.band.rows, width, w.lse);
        if (w.results.data != out.data) {
            dt_matrix_copy(out, w.results, w.band.rows, width);
        }
    }
}

/* [b, h, 1, x] as [b, groups, h / groups, x]. */
static void heads_to_rows(dt_array *array, int64_t groups) {
    if (array) {
        array->shape[2] = array->shape[1] / groups;
        array->stride[2] = array->stride[1];
        array->shape[1] = groups;
        array->stride[1] *= array->shape[2];
    }
}

static dt_status attention_forward(dt_launch *launch) {
    dt_attention given = dt_attention_of(launch);
    dt_array *by_head[] = {given.q, given.mask, &launch->results[0], &launch->results[1]};
    /* With one query, the heads of a group share one pass over the keys. */
    for (int i = 0; given.queries->shape[2] == 1 && !given.stream && i < DT_COUNT(by_head); i++) {
        heads_to_rows(by_head[i], given.k->shape[1]);
    }
    attention_job job =
        job_of(given, &launch->results[0], &launch->results[1], DT_TALLEST_BAND, TILE_SCORES);
    int64_t items = given.q->shape[0] * given.q->shape[1] * job.bands;
    int64_t cost = cost_of(&job, job.height, dt_min(given.k->shape[2], given.sight.length));
    cost *= job.height <= FEW_ROWS ? DT_COLD_BYTE : 1; /* of a KV cache */
    size_t bytes;
    DT_TRY(take_scratch(&job, dt_cpu_threads_for(items, cost), 0, &bytes));
    dt_cpu_parallel(attend_bands, &job, items, cost);
    dt_cpu_release(job.scratch, bytes);
    return DT_OK;
}

/* ---- Backward ---- */

/* Adds the transpose of the tile's `weights` times its `rows` to the task's gradient of k or v. */
static void add_by_key(const worker *w, const dt_array *grads, dt_matrix weights, dt_matrix rows) {
    int64_t task = w->band.batch * w->job->given.q->shape[1] + w->band.head - w->job->first_head;
    dt_matrix sums = dt_matrix_from(dt_head_of(grads, 0, task), w->tile.keys.lo, 0);
    dt_cpu_product(sums, sums, dt_matrix_transposed(tile_rows(w, weights)), tile_rows(w, rows),
                   span(w->tile.keys), sums.row_stride, span(w->tile.rows),
                   dt_cpu_workspace(w->thread));
}

static void derive_tile(const worker *w) {
    const attention_job *job = w->job;
    const buffers *room = &w->room;
    dt_matrix keys = tile_keys(w, w->k, room->keys);
    dt_scores scores = find_scores(w, keys);
    multiply_pairs(w, room->slopes, w->results, tile_keys(w, w->v, room->values), job->value_width);
    if (!job->given.stream) {
        w->kernels->derive(&scores, room->slopes.data, w->usual, job->given.scale);
    }
    for (int64_t row = w->tile.rows.lo; job->given.stream && row < w->tile.rows.hi; row++) {
        uint32_t block[DT_BLOCK + 8];
        const uint32_t *words = draw_words(w, row, block);
        scores.rows = (dt_range){row, row + 1};
        drop(w, room->slopes, row, words);
        w->kernels->derive(&scores, room->slopes.data, w->usual, job->given.scale);
        drop(w, room->scores, row, words);
    }
    add_by_key(w, &job->sums[1], room->scores, w->results);
    add_by_key(w, &job->sums[0], room->slopes, w->q);
    add_by_query(w, dt_band_rows(&w->band, job->grads), room->slopes, keys, job->depth);
}

static void derive_band(worker *w) {
    const attention_job *job = w->job;
    const dt_band *band = &w->band;
    dt_matrix out = dt_band_rows(band, job->out);
    void *spare_row = row_of(w->room.results, job->height);
    w->results = stage_rows(w, job->grad, w->room.results);
    for (int64_t row = 0; row < band->rows; row++) {
        const void *result = dt_cpu_stage(spare_row, job->math, row_of(out, row), out.dtype,
                                          out.column_stride, job->value_width);
        w->usual[row] = w->kernels->dot(row_of(w->results, row), result, job->value_width);
    }
    clear(dt_band_rows(band, job->grads), job->accumulates ? 0 : band->rows * job->depth);
    for_each_tile(w, derive_tile);
}

/* All of a head's bands add to the same gradients, so one thread takes them. */
static void derive_heads(const void *context, int thread, int64_t begin, int64_t end) {
    const attention_job *job = context;
    worker w;
    start_worker(&w, job, thread);
    for (int64_t task = begin; task < end; task++) {
        for (const dt_array *sums = job->sums; sums < job->sums + 2; sums++) {
            clear(dt_head_of(sums, 0, task), sums->stride[1]);
        }
        for (int64_t number = 0; number < job->bands; number++) {
            start_band(&w, job->first_head + task, number);
            derive_band(&w);
        }
    }
}

/* Any number of dense heads like those of a gradient. */
static dt_array heads_like(const dt_array *grad, void *data) {
    return (dt_array){data, grad->dtype,
                      .stride = {0, grad->shape[2] * grad->shape[3], grad->shape[3], 1}};
}

static void add_to_group(const attention_job *job, int64_t task) {
    int64_t head = job->first_head + task;
    for (int i = 0; i < 2; i++) {
        dt_array groups = heads_like(&job->grads[1 + i], job->grads[1 + i].data);
        dt_matrix sum = dt_head_of(&groups, 0, head / job->heads_per_group);
        clear(sum, head % job->heads_per_group == 0 ? groups.stride[1] : 0);
        dt_cpu_kernels.map[DT_FORMULA_add][job->math](
            sum.data, sum.data, dt_head_of(&job->sums[i], 0, task).data, NULL, groups.stride[1]);
    }
}

/* The heads of a group are summed apart, one for each thread at a time, and then added in order. So
 * a single group can use many threads, and their number changes no bit. */
static dt_status sum_gradients(dt_launch *launch) {
    dt_array *in = launch->inputs;
    attention_job job = job_of(dt_attention_of(launch), &in[DT_ATTENTION_OUT],
                               &in[DT_ATTENTION_LSE], BACKWARD_BAND, BACKWARD_SCORES);
    job.grad = &in[DT_ATTENTION_GRAD];
    job.grads = launch->results;
    job.accumulates = launch->numbers[DT_ATTENTION_ACCUMULATE].integer;
    const int64_t *k = job.given.k->shape;
    int64_t heads = k[0] * job.given.q->shape[1];
    int64_t cost = 2 * dt_max(job.bands, 1) * cost_of(&job, job.height, k[2]);
    int threads = dt_cpu_threads_for(heads, cost);
    int64_t apart = job.heads_per_group > 1 ? threads : 0;
    size_t of_k = room_for(&job, apart * k[2], job.depth);
    size_t of_v = room_for(&job, apart * k[2], job.value_width);
    size_t bytes;
    DT_TRY(take_scratch(&job, threads, of_k + of_v, &bytes));
    job.sums[0] =
        heads_like(&job.grads[1], apart ? job.scratch + bytes - of_v - of_k : job.grads[1].data);
    job.sums[1] = heads_like(&job.grads[2], apart ? job.scratch + bytes - of_v : job.grads[2].data);
    for (int64_t tasks; job.first_head < heads; job.first_head += tasks) {
        tasks = apart ? dt_min(apart, heads - job.first_head) : heads;
        dt_cpu_parallel(derive_heads, &job, tasks, cost);
        for (int64_t task = 0; apart && task < tasks; task++) {
            add_to_group(&job, task);
        }
    }
    dt_cpu_release(job.scratch, bytes);
    return DT_OK;
}

static dt_status attention_backward(dt_launch *launch) {
    return dt_run_with_wide_gradients(sum_gradients, launch);
}

DT_FAST_KERNEL(cpu, attention_forward, attention_forward, NULL, 0)
DT_FAST_KERNEL(cpu, attention_backward, attention_backward, NULL, 0)
