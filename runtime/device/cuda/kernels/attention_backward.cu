/* The gradients of attention, a band of queries at a time, so that only that band's scores exist.
 *
 * A band is five products, by cuBLAS, and one kernel that turns the first two into the band's
 * weights and the gradient of its scores. Under a causal mask a band stops at its last key. */
#include "device/cuda/kernels/groups.cuh"

extern "C" {
#include "device/attention.h"
}

using namespace dt;

namespace {

constexpr int64_t BAND_SCORES = 1 << 25; /* of all heads together */
constexpr int64_t HEIGHT_STEP = 128;     /* the side of cuBLAS's larger tiles */
constexpr int64_t CAUSAL_BANDS = 8;      /* with as many, a ninth of the work is hidden scores */

/* Both arrays are dense, and are overwritten. The sweep's operands are a row's offset and query. */
struct slopes_job {
    grouping groups;
    char *scores; /* become the weights */
    char *slopes; /* the weights' gradient, which becomes that of the unscaled scores */
    int64_t keys;
    int64_t first_visible; /* how many keys the first query sees; each later one sees one more */
    attribute<double> scale;
};

template <class M>
__global__ void __launch_bounds__(BLOCK, is<M, float> ? 3 : 2) find_slopes(JOB(slopes_job)) {
    constexpr int W = LANES<M>;
    M scale = (M)job.scale.get();
    FOR_EACH_ROW (row, job.groups) {
        place<2> at(job.groups.rows, row);
        share<W> mine(job.groups, row, job.keys);
        row_reader<M> scores = {{mine, job.scores + at.offset[0], sizeof(M)}, 0};
        row_reader<M> slopes = {{mine, job.slopes + at.offset[0], sizeof(M)}, 0};
        int visible = (int)dt_min(job.first_visible + at.offset[1], job.keys);
        auto scaled = [&](M score, int number, int i) {
            int key = mine.first + number * mine.span + (i << mine.shift);
            return key < visible ? score * scale : (M)-INFINITY;
        };
        M best = -INFINITY;
        M total = 0; /* of exp(score - best) */
        M usual = 0; /* the same, times the slopes */
        FOR_EACH_BATCH (start, mine) {
            scores.fetch(start, true);
            slopes.fetch(start, true);
            M before = best;
            scores.visit(start, [&](M(&x)[W], int p) {
                UNROLLED for (int i = 0; i < W; i++) {
                    best = larger(best, scaled(x[i], start + p, i));
                }
            });
            M shift = shift_for(best);
            total *= exponential(before - shift);
            usual *= exponential(before - shift);
            scores.visit(start, [&](M(&x)[W], int p) {
                UNROLLED for (int i = 0; i < W; i++) {
                    M term = exponential(scaled(x[i], start + p, i) - shift);
                    total += term;
                    usual = fma(term, slopes.packs[p][i], usual);
                }
            });
        }
        M shift = shift_for(group_largest(best, job.groups.threads));
        total = group_sum(total * exponential(best - shift), job.groups.threads);
        M factor = total == 0 ? 0 : 1 / total;
        usual = group_sum(usual * exponential(best - shift), job.groups.threads) * factor;
        FOR_EACH_BATCH (start, mine) {
            scores.fetch(start, false);
            slopes.fetch(start, false);
            scores.visit(start, [&](M(&x)[W], int p) {
                M slope[W];
                UNROLLED for (int i = 0; i < W; i++) {
                    x[i] = exponential(scaled(x[i], start + p, i) - shift) * factor;
                    slope[i] = (slopes.packs[p][i] - usual) * (x[i] * scale);
                }
                scores.part.store(start + p, x);
                slopes.part.store(start + p, slope);
            });
        }
    }
}

dt_status run_slopes(const dt_array &scores, const dt_array &slopes, int64_t first_visible,
                     const attribute<double> &scale) {
    int size = dt_dtype_size(scores.dtype);
    int64_t stride = size;
    dt_loops rows = {2, {scores.shape[1], scores.shape[0]}, {}};
    rows.stride[0][0] = scores.stride[1] * size;
    rows.stride[1][0] = scores.stride[0] * size;
    rows.stride[0][1] = 1;
    slopes_job job = {plan_groups(&rows, scores.shape[2], size, DT_VECTOR_BYTES / size, &stride, 1),
                      (char *)scores.data,
                      (char *)slopes.data,
                      scores.shape[2],
                      first_visible,
                      scale};
    return launch_groups("attention's gradient",
                         size == 4 ? find_slopes<float> : find_slopes<double>, job);
}

/* ---- The bands. Their arrays are [all heads, rows, columns]. ---- */

dt_array dense(void *data, dt_dtype dtype, int64_t heads, int64_t rows, int64_t columns) {
    return {data, dtype, 3, false, {heads, rows, columns}, {rows * columns, columns, 1}};
}

dt_array rows_of(dt_array array, int64_t first, int64_t count) {
    array.data = (char *)array.data + first * byte_stride(&array, 1);
    array.shape[1] = count;
    return array;
}

dt_array transposed(const dt_array &array) {
    return {array.data,
            array.dtype,
            3,
            false,
            {array.shape[0], array.shape[2], array.shape[1]},
            {array.stride[0], array.stride[2], array.stride[1]}};
}

/* An input in its own dtype, which tensor cores multiply exactly, and in the math dtype. */
struct input {
    dt_array own, wide;

    /* Each of `heads` heads gets its own copy of its group. */
    dt_status stage(scratch *memory, const dt_array *given, int64_t heads) {
        const int64_t *shape = given->shape;
        const int64_t *stride = given->stride;
        dt_array copy = {given->data,
                         given->dtype,
                         5,
                         false,
                         {shape[0], shape[1], heads / shape[1], shape[2], shape[3]},
                         {stride[0], stride[1], 0, stride[2], stride[3]}};
        DT_TRY(dt_scratch_stage(memory, &copy, copy.dtype));
        own = wide = dense(copy.data, copy.dtype, shape[0] * heads, shape[2], shape[3]);
        return DT_OK;
    }

    dt_status widen(scratch *memory) {
        return dt_is_half(own.dtype) ? dt_scratch_stage(memory, &wide, DT_FLOAT32) : DT_OK;
    }
};

struct backward {
    input q, k, v, grad;
    dt_array sums[3]; /* the gradients of q, k and v */
    dt_array scores, slopes;
    attribute<double> scale;
    bool causal;

    /* The last band sees every key, so it goes first and has nothing to add to. */
    dt_status run_band(int64_t first, int64_t rows) const {
        int64_t later = q.own.shape[1] - first - rows;
        int64_t keys = k.own.shape[1] - (causal ? later : 0);
        dt_array weights = dense(scores.data, scores.dtype, scores.shape[0], rows, keys);
        dt_array slope = dense(slopes.data, scores.dtype, scores.shape[0], rows, keys);
        DT_TRY(multiply(weights, rows_of(q.own, first, rows), transposed(rows_of(k.own, 0, keys))));
        DT_TRY(
            multiply(slope, rows_of(grad.own, first, rows), transposed(rows_of(v.own, 0, keys))));
        DT_TRY(run_slopes(weights, slope, causal ? keys - rows + 1 : keys, scale));
        DT_TRY(multiply(rows_of(sums[0], first, rows), slope, rows_of(k.wide, 0, keys)));
        DT_TRY(multiply(rows_of(sums[1], 0, keys), transposed(slope), rows_of(q.wide, first, rows),
                        later > 0));
        return multiply(rows_of(sums[2], 0, keys), transposed(weights),
                        rows_of(grad.wide, first, rows), later > 0);
    }

    static dt_status multiply(dt_array out, dt_array a, dt_array b, bool add = false) {
        return dt_cuda_multiply_batches(&out, &a, &b, add);
    }
};

int64_t band_height(int64_t heads, int64_t queries, int64_t keys, bool causal) {
    int64_t height = dt_min(BAND_SCORES / (heads * keys), causal ? keys / CAUSAL_BANDS : queries);
    return dt_min(dt_max(dt_ceil_div(height, HEIGHT_STEP), 1) * HEIGHT_STEP, queries);
}

} // namespace

static dt_status attention_backward(dt_launch *work) {
    const dt_array *grads = work->results;
    const dt_array *grad = &work->inputs[DT_ATTENTION_GRAD];
    auto [q, k, v, mask, scale, causal] = dt_attention_backward_of(work);
    int64_t heads = q->shape[0] * q->shape[1];
    int64_t queries = q->shape[2];
    int64_t height = band_height(heads, queries, k->shape[2], causal);
    dt_dtype math = grads[0].dtype;
    scratch memory;
    backward job = {};
    DT_TRY(job.scale.init(&memory, work, DT_ATTENTION_SCALE, scale));
    job.causal = causal;
    DT_TRY(job.q.stage(&memory, q, q->shape[1]));
    DT_TRY(job.k.stage(&memory, k, q->shape[1]));
    DT_TRY(job.v.stage(&memory, v, q->shape[1]));
    DT_TRY(job.grad.stage(&memory, grad, q->shape[1]));
    DT_TRY(job.q.widen(&memory));
    DT_TRY(job.k.widen(&memory));
    DT_TRY(job.grad.widen(&memory));
    job.scores = job.slopes = dense(nullptr, math, heads, height, k->shape[2]);
    DT_TRY(dt_scratch_array(&memory, &job.scores, math));
    DT_TRY(dt_scratch_array(&memory, &job.slopes, math));
    for (int i = 0; i < 3; i++) {
        job.sums[i] = dense(grads[i].data, math, heads, grads[i].shape[2], grads[i].shape[3]);
    }
    for (int64_t first = (queries - 1) / height * height; first >= 0; first -= height) {
        DT_TRY(job.run_band(first, dt_min(height, queries - first)));
    }
    return DT_OK;
}

DT_FAST_KERNEL(cuda, attention_backward, attention_backward, dt_attention_backward_is_plain, 0)
