/* The gradients of attention, a band of queries at a time, so that only that band's scores exist.
 *
 * A band is five products, by cuBLAS, and one kernel that turns the first two into the band's
 * weights and the gradient of its scores. It takes only the keys that its positions let it see. The
 * heads of a group are rows of one product. */
#include "device/cuda/kernels/attention.cuh"

using namespace dt;

namespace {

constexpr int64_t BAND_SCORES = 1 << 25; /* of all heads together */
constexpr int64_t HEIGHT_STEP = 128;     /* the side of cuBLAS's larger tiles */
constexpr int64_t CAUSAL_BANDS = 8;      /* with as many, a ninth of the work is hidden scores */

/* The scores and slopes are dense [b, h, rows, keys], and are overwritten. */
struct slopes_job {
    attention_options options;
    void *scores; /* products, which become the weights */
    void *slopes; /* the weights' gradient, which becomes that of the products */
    void *usual;  /* each row's result times its gradient */
    operand lse;
    dt_divider rows, heads;
    int64_t all_rows, first_query;
    dt_range keys;
};

/* A warp takes a row. */
template <class M> __global__ void __launch_bounds__(BLOCK) find_slopes(JOB(slopes_job)) {
    const attention_options &options = job.options;
    FOR_EACH_ITEM (item, job.all_rows * WARP) {
        int64_t row = item / WARP;
        int64_t batch = row;
        int64_t query = job.first_query + divide(batch, job.rows);
        int64_t head = divide(batch, job.heads);
        dt_range seen = options.keys_seen(query);
        M shift = *(const M *)job.lse.at(batch, head, query, 0);
        M sum = *(const M *)job.lse.at(batch, head, query, 1);
        M factor = sum == 0 ? 0 : 1 / sum;
        M usual = ((const M *)job.usual)[row];
        M scale = (M)options.scale.get();
        int64_t at = row * (job.keys.hi - job.keys.lo) + item % WARP;
        ROLLED for (int64_t key = job.keys.lo + item % WARP; key < job.keys.hi;
                    key += WARP, at += WARP) {
            M weight = 0;
            M slope = 0;
            if (key >= seen.lo && key < seen.hi && options.allows(batch, head, query, key)) {
                M score = options.score(((M *)job.scores)[at], batch, head, query, key);
                bool is_kept = !options.stream || options.keeps(batch, head, query, key);
                M kept = !options.stream ? 1 : is_kept ? (M)options.kept_factor : 0;
                weight = exponential(score - shift) * factor;
                slope = (((M *)job.slopes)[at] * kept - usual) * (weight * scale);
                weight *= kept;
            }
            ((M *)job.scores)[at] = weight;
            ((M *)job.slopes)[at] = slope;
        }
    }
}

/* ---- The bands ---- */

dt_array rows_of(dt_array array, dt_range rows) {
    array.data = (char *)array.data + rows.lo * byte_stride(&array, array.ndim - 2);
    array.shape[array.ndim - 2] = rows.hi - rows.lo;
    return array;
}

/* A dense [b, h, rows, x] as the matrices [b * groups, h / groups * rows, x]. */
dt_array by_groups(const dt_array &array, int64_t groups) {
    const int64_t *shape = array.shape;
    int64_t rows = shape[1] / groups * shape[2];
    return {array.data,
            array.dtype,
            3,
            false,
            {shape[0] * groups, rows, shape[3]},
            {rows * shape[3], shape[3], 1},
            nullptr};
}

dt_array transposed(const dt_array &array) {
    return {array.data,
            array.dtype,
            3,
            false,
            {array.shape[0], array.shape[2], array.shape[1]},
            {array.stride[0], array.stride[2], array.stride[1]},
            nullptr};
}

dt_status multiply(dt_array out, dt_array a, dt_array b, bool add = false) {
    return dt_cuda_multiply_batches(&out, &a, &b, add);
}

/* Dense matrices in an input's own dtype, which tensor cores multiply exactly, and in the math
 * dtype. */
struct input {
    dt_array own, wide;

    dt_status stage(scratch *memory, dt_array given, int64_t groups) {
        DT_TRY(dt_scratch_stage(memory, &given, given.dtype));
        own = wide = by_groups(given, groups);
        return DT_OK;
    }

    dt_status widen(scratch *memory) {
        return dt_is_half(own.dtype) ? dt_scratch_stage(memory, &wide, DT_FLOAT32) : DT_OK;
    }
};

struct backward {
    const dt_array *in, *grads;
    int64_t groups;
    input k, v;
    slopes_job slopes;

    /* A dense array like some rows of q, but with other columns, in the math dtype. */
    dt_status take(scratch *memory, dt_range rows, int64_t columns, dt_array *array) const {
        *array = rows_of(in[DT_ATTENTION_Q], rows);
        array->shape[3] = columns;
        return dt_scratch_array(memory, array, grads->dtype);
    }

    dt_status find_usual(scratch *memory, dt_range rows, dt_array *usual) const {
        dt_array factors[] = {rows_of(in[DT_ATTENTION_GRAD], rows),
                              rows_of(in[DT_ATTENTION_OUT], rows)};
        dt_array products;
        DT_TRY(take(memory, rows, factors->shape[3], &products));
        DT_TRY(take(memory, rows, 1, usual));
        DT_TRY(dt_cuda_device->map(DT_FORMULA_mul, products.dtype, &products, factors));
        return dt_cuda_device->reduce(DT_SUM, 1, usual, &products);
    }

    dt_status run_slopes(scratch *memory, dt_range rows, dt_range keys, const dt_array &weights,
                         const dt_array &slope) const {
        dt_array usual;
        DT_TRY(find_usual(memory, rows, &usual));
        slopes_job job = slopes;
        job.scores = weights.data;
        job.slopes = slope.data;
        job.usual = usual.data;
        job.rows = dt_make_divider(rows.hi - rows.lo);
        job.all_rows = weights.shape[0] * weights.shape[1];
        job.first_query = rows.lo;
        job.keys = keys;
        return launch_items("attention's gradient",
                            usual.dtype == DT_FLOAT32 ? find_slopes<float> : find_slopes<double>,
                            job.all_rows * WARP, job);
    }

    dt_status run_band(dt_range rows, dt_range keys) const {
        scratch memory;
        input q, grad;
        dt_array weights, slope, of_q;
        DT_TRY(q.stage(&memory, rows_of(in[DT_ATTENTION_Q], rows), groups));
        DT_TRY(grad.stage(&memory, rows_of(in[DT_ATTENTION_GRAD], rows), groups));
        DT_TRY(q.widen(&memory));
        DT_TRY(grad.widen(&memory));
        DT_TRY(take(&memory, rows, keys.hi - keys.lo, &weights));
        DT_TRY(take(&memory, rows, keys.hi - keys.lo, &slope));
        DT_TRY(take(&memory, rows, grads[0].shape[3], &of_q));
        weights = by_groups(weights, groups);
        slope = by_groups(slope, groups);
        DT_TRY(multiply(weights, q.own, transposed(rows_of(k.own, keys))));
        DT_TRY(multiply(slope, grad.own, transposed(rows_of(v.own, keys))));
        DT_TRY(run_slopes(&memory, rows, keys, weights, slope));
        DT_TRY(
            multiply(rows_of(by_groups(grads[1], groups), keys), transposed(slope), q.wide, true));
        DT_TRY(multiply(rows_of(by_groups(grads[2], groups), keys), transposed(weights), grad.wide,
                        true));
        DT_TRY(multiply(by_groups(of_q, groups), slope, rows_of(k.wide, keys)));
        dt_array terms[] = {rows_of(grads[0], rows), of_q};
        return dt_cuda_device->map(DT_FORMULA_add, of_q.dtype, terms, terms);
    }
};

int64_t band_height(const dt_attention &given) {
    const int64_t *q = given.q->shape;
    int64_t keys =
        given.sight.window ? dt_min(given.k->shape[2], given.sight.window) : given.k->shape[2];
    int64_t height =
        dt_min(BAND_SCORES / (q[0] * q[1] * keys), given.sight.window ? keys / CAUSAL_BANDS : q[2]);
    return dt_max(dt_ceil_div(height, HEIGHT_STEP), 1) * HEIGHT_STEP;
}

/* cuBLAS's fastest kernels want rows that are multiples of 16 bytes. */
dt_range band_keys(const dt_attention &given, dt_range rows) {
    int64_t first = dt_piece_global_index(given.queries, 2, rows.lo);
    int64_t last = dt_piece_global_index(given.queries, 2, rows.hi - 1);
    dt_range keys = dt_keys_held(
        given.keys, {dt_keys_seen(given.sight, first).lo, dt_keys_seen(given.sight, last).hi});
    return {keys.lo < keys.hi ? keys.lo / 8 * 8 : keys.hi, keys.hi};
}

} // namespace

static dt_status sum_gradients(dt_launch *work) {
    dt_attention given = dt_attention_of(work);
    bool accumulates = work->numbers[DT_ATTENTION_ACCUMULATE].integer;
    for (const dt_array *grad = work->results + accumulates; grad < work->results + 3; grad++) {
        DT_TRY(grad->data ? dt_cuda_fill(grad, dt_element()) : (dt_status)DT_OK);
    }
    int64_t queries = given.q->shape[2];
    if (queries == 0 || given.k->shape[2] == 0) {
        return DT_OK;
    }
    scratch memory;
    backward job = {work->inputs, work->results, given.k->shape[1], {}, {}, {}};
    DT_TRY(job.slopes.options.init(&memory, work, given));
    job.slopes.lse = operand::of(&work->inputs[DT_ATTENTION_LSE]);
    job.slopes.heads = dt_make_divider(given.q->shape[1]);
    DT_TRY(job.k.stage(&memory, *given.k, job.groups));
    DT_TRY(job.v.stage(&memory, *given.v, job.groups));
    DT_TRY(job.k.widen(&memory));
    for (int64_t first = 0, height = band_height(given); first < queries; first += height) {
        dt_range rows = {first, dt_min(first + height, queries)};
        dt_range keys = band_keys(given, rows);
        DT_TRY(keys.lo < keys.hi ? job.run_band(rows, keys) : (dt_status)DT_OK);
    }
    return DT_OK;
}

static dt_status attention_backward(dt_launch *work) {
    return dt_run_with_wide_gradients(sum_gradients, work);
}

/* The products must stop at the length, so the host has to know it. */
static bool accepts(const dt_launch *work) {
    return !work->pieces[DT_ATTENTION_LENGTH] && work->inputs[DT_ATTENTION_Q].shape[3] > 0 &&
           work->inputs[DT_ATTENTION_V].shape[3] > 0;
}

DT_FAST_KERNEL(cuda, attention_backward, attention_backward, accepts, 0)
