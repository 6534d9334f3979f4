/* Pooling, as a reduction of windows along one image dim after another. The last dim goes first, so
 * that of equal maxima the first in row-major order wins. */
#include <inttypes.h>

#include "dispatch/expression.h"
#include "dispatch/steps.h"
#include "ops/images/images.h"
#include "ops/images/pooling.h"

typedef struct pool {
    int dims;
    dt_windows windows[DT_IMAGE_DIMS];
} pool;

/* ---- Windows. For a mean, the weight of a tap is what its window's sum is divided by. ---- */

static dt_tap tap_of_mean(const dt_windows *w, int64_t window, int64_t tap, int64_t counted) {
    int64_t start = dt_sliding_tap(w, window, 0).index;
    int64_t count = dt_min(start + w->taps, w->size + counted) - dt_max(start, -counted);
    bool inside = start + tap >= 0 && start + tap < w->size;
    return (dt_tap){inside ? start + tap : DT_NO_TAP, (double)count};
}

static dt_tap counting_padding(const dt_windows *w, int64_t window, int64_t tap) {
    return tap_of_mean(w, window, tap, w->padding);
}

static dt_tap skipping_padding(const dt_windows *w, int64_t window, int64_t tap) {
    return tap_of_mean(w, window, tap, 0);
}

/* A tap in the padding repeats the nearest one of the image, which changes no maximum. */
static dt_tap tap_of_maximum(const dt_windows *w, int64_t window, int64_t tap) {
    int64_t start = dt_sliding_tap(w, window, 0).index;
    int64_t first = dt_ceil_div(dt_max(-start, 0), w->dilation);
    int64_t last = (w->size - 1 - start) / w->dilation;
    return dt_sliding_tap(w, window, dt_max(dt_min(tap, last), first));
}

static dt_range adaptive_range(const dt_windows *w, int64_t window) {
    return (dt_range){window * w->size / w->count, dt_ceil_div((window + 1) * w->size, w->count)};
}

static dt_tap adaptive_tap_of_mean(const dt_windows *w, int64_t window, int64_t tap) {
    dt_range range = adaptive_range(w, window);
    int64_t count = range.hi - range.lo;
    return (dt_tap){tap < count ? range.lo + tap : DT_NO_TAP, (double)count};
}

static dt_tap adaptive_tap_of_maximum(const dt_windows *w, int64_t window, int64_t tap) {
    dt_range range = adaptive_range(w, window);
    return (dt_tap){dt_min(range.lo + tap, range.hi - 1), 1};
}

static dt_status check_input(const dt_spec *x, int dims) {
    DT_TRY(dt_check_image(x, dims));
    return x->dtype == DT_BOOL || x->dtype == DT_COMPLEX64
               ? dt_invalid("does not take %s", dt_dtype_name(x->dtype))
               : DT_OK;
}

static dt_status read_sliding(const dt_call *call, dt_tap_function *tap, pool *p) {
    const dt_spec *x = dt_input(call, 0);
    dt_sliding s = {.dims = dt_image_dims(call)};
    int first = (int)x->ndim - s.dims;
    *p = (pool){.dims = s.dims};
    DT_TRY(check_input(x, s.dims));
    DT_TRY(dt_read_sliding(call, true, &s));
    DT_TRY(dt_count_windows(&s, x->shape + first, dt_integer_of(call, "ceil_mode")));
    for (int d = 0; d < s.dims; d++) {
        if (s.padding[d] > dt_extent(&s, d) / 2) {
            return dt_invalid("the padding, %" PRId64 ", may be at most half of the %" PRId64
                              " that the kernel spans",
                              s.padding[d], dt_extent(&s, d));
        }
        p->windows[d] = dt_sliding_windows(&s, d, first + d, x->shape[first + d]);
        p->windows[d].tap = tap;
        p->windows[d].fill = dt_identity(DT_MAX, x->dtype);
    }
    return DT_OK;
}

static pool adaptive(const dt_spec *x, int dims, const int64_t *counts, dt_tap_function *tap) {
    pool p = {.dims = dims};
    for (int d = 0; d < dims; d++) {
        dt_windows *w = &p.windows[d];
        *w = (dt_windows){(int)x->ndim - dims + d, .taps = 1, .tap = tap};
        w->size = x->shape[w->dim];
        w->count = counts[d] < 0 ? w->size : counts[d];
        for (int64_t i = 0; i < w->count; i++) {
            w->taps = dt_max(w->taps, adaptive_range(w, i).hi - adaptive_range(w, i).lo);
        }
    }
    return p;
}

static dt_status read_adaptive(const dt_call *call, dt_tap_function *tap, pool *p) {
    int64_t counts[DT_IMAGE_DIMS] = {0};
    DT_TRY(check_input(dt_input(call, 0), dt_image_dims(call)));
    DT_TRY(dt_per_dim(call, "output_size", dt_image_dims(call), NULL, -1, counts));
    *p = adaptive(dt_input(call, 0), dt_image_dims(call), counts, tap);
    return DT_OK;
}

/* ---- Formulas ---- */

/* Integers are averaged in float64, and truncated. A `divisor` that is given replaces the counts.
 */
static dt_operand means(dt_chain *c, dt_operand x, const pool *p, dt_operand divisor) {
    if (!x.tensor) {
        return x;
    }
    dt_dtype dtype = x.tensor->spec->dtype;
    bool counts = !dt_is_given(&divisor);
    x = dt_chain_cast(c, x,
                      dt_dtype_kind(dtype) < DT_KIND_FLOAT ? DT_FLOAT64 : dt_math_dtype(dtype));
    for (int d = p->dims - 1; d >= 0; d--) {
        if (counts) {
            dt_operand weights = dt_chain_tap_weights(c, x, &p->windows[d]);
            dt_operand count = DT_DO(c, "select", weights, dt_whole(0), dt_whole(0));
            divisor = d == p->dims - 1 ? count : DT_DO(c, "mul", divisor, count);
        }
        x = dt_chain_window_sums(c, x, &p->windows[d], false);
    }
    return dt_chain_cast(c, DT_DO(c, "div", x, divisor), dtype);
}

dt_operand dt_chain_adaptive_means(dt_chain *c, dt_operand x, int dims, const int64_t *counts) {
    pool p = x.tensor ? adaptive(x.tensor->spec, dims, counts, adaptive_tap_of_mean) : (pool){0};
    return means(c, x, &p, dt_none());
}

/* Each element's row-major index in its image. */
static dt_operand image_indices(dt_chain *c, const dt_spec *x, const pool *p) {
    dt_operand indices = dt_whole(0);
    int64_t step = 1;
    for (int d = p->dims - 1; d >= 0; d--) {
        indices = DT_DO(c, "add", dt_chain_arange(c, x, p->windows[d].dim, 0, step), indices);
        step *= p->windows[d].size;
    }
    return indices;
}

static dt_operand at_places(dt_chain *c, dt_operand windows, int dim, dt_operand places) {
    dt_operand found = DT_DO(c, "gather", windows, dt_whole(dim), places);
    return DT_DO(c, "squeeze", dt_chain_reduce_partials(c, found), dt_whole(dim));
}

/* `max` would share a gradient among equal values, so it serves only where none is needed. */
static dt_operand maxima(dt_chain *c, dt_operand x, const pool *p, dt_operand *indices) {
    x = dt_chain_reduce_partials(c, x);
    if (x.tensor && indices) {
        *indices = image_indices(c, x.tensor->spec, p);
    }
    for (int d = p->dims - 1; d >= 0 && x.tensor; d--) {
        int dim = p->windows[d].dim;
        dt_operand windows = dt_chain_windows(c, x, &p->windows[d]);
        if (!windows.tensor || (!indices && !windows.tensor->history)) {
            x = dt_chain_reduce_partials(c, DT_DO(c, "max", windows, DT_INTS(dim)));
        } else {
            dt_operand places = DT_DO(c, "argmax", windows, DT_INTS(dim), dt_whole(true));
            places = dt_chain_reduce_partials(c, places);
            x = at_places(c, windows, dim, places);
            if (indices) {
                const dt_spec *spec = windows.tensor->spec;
                dt_windows of_indices = p->windows[d];
                of_indices.fill = dt_integer(0);
                dt_operand all = DT_DO(c, "expand", dt_chain_windows(c, *indices, &of_indices),
                                       dt_list(spec->ndim, spec->shape));
                *indices = at_places(c, all, dim, places);
            }
        }
        dt_chain_drop(c, windows);
    }
    return x;
}

static dt_status run_maxima(const dt_call *call, const pool *p, dt_tensor **results) {
    dt_chain c = {0};
    dt_operand found[2] = {0};
    int count = dt_result_count(call);
    found[0] = maxima(&c, call->arguments[0], p, count > 1 ? &found[1] : NULL);
    return dt_chain_end_all(&c, found, count, results);
}

/* ---- Rows ---- */

static dt_status max_pool(const dt_call *call, dt_tensor **results) {
    pool p;
    DT_TRY(read_sliding(call, tap_of_maximum, &p));
    return run_maxima(call, &p, results);
}

static dt_status adaptive_max_pool(const dt_call *call, dt_tensor **results) {
    pool p;
    DT_TRY(read_adaptive(call, adaptive_tap_of_maximum, &p));
    return run_maxima(call, &p, results);
}

static dt_status avg_pool(const dt_call *call, dt_tensor **result) {
    pool p;
    dt_operand divisor = *dt_argument_of(call, "divisor_override");
    bool padded = dt_integer_of(call, "count_include_pad");
    DT_TRY(read_sliding(call, padded ? counting_padding : skipping_padding, &p));
    if (dt_is_given(&divisor) && divisor.scalar.integer == 0) {
        return dt_invalid("divisor_override cannot be 0");
    }
    dt_chain c = {0};
    return dt_chain_end(&c, means(&c, call->arguments[0], &p, divisor), result);
}

static dt_status adaptive_avg_pool(const dt_call *call, dt_tensor **result) {
    pool p;
    DT_TRY(read_adaptive(call, adaptive_tap_of_mean, &p));
    dt_chain c = {0};
    return dt_chain_end(&c, means(&c, call->arguments[0], &p, dt_none()), result);
}

/* The root has an infinite slope at 0, so a window whose sum is 0 gets no gradient. */
static dt_operand roots_of_sums(dt_chain *c, dt_operand x, const pool *p, dt_operand power) {
    dt_operand taps = dt_whole(1);
    for (int d = 0; d < p->dims; d++) {
        taps.scalar.integer *= p->windows[d].taps;
    }
    dt_operand mean = means(c, DT_DO(c, "pow", x, power), p, dt_none());
    return DT_EVALUATE(c, "total = mean * taps; masked_fill(total, total == 0, 0)^(1 / power)",
                       mean, taps, power);
}

static dt_status lp_pool(const dt_call *call, dt_tensor **result) {
    pool p;
    double power = dt_real_of(call, "norm_type");
    DT_TRY(dt_check_floats(dt_input(call, 0)));
    DT_TRY(read_sliding(call, isinf(power) ? tap_of_maximum : skipping_padding, &p));
    if (power == 0 || isnan(power)) {
        return dt_invalid("norm_type must be a number other than 0, not %g", power);
    }
    dt_chain c = {0};
    dt_operand x = dt_chain_widen(&c, call->arguments[0]);
    if (isinf(power)) {
        dt_operand sign = dt_number(copysign(1, power));
        x = DT_DO(&c, "mul", maxima(&c, DT_DO(&c, "mul", DT_DO(&c, "abs", x), sign), &p, NULL),
                  sign);
    } else {
        x = roots_of_sums(&c, x, &p, dt_number(power));
    }
    return dt_chain_end(&c, dt_chain_cast(&c, x, dt_input(call, 0)->dtype), result);
}

#define IMAGE DT_TENSOR("x", .doc = "[batch, channels, image], or without the batch")
#define KERNEL DT_PER_DIM("kernel_size", NULL), DT_PER_DIM("stride", "by default the kernel's size")
#define PADDING DT_PER_DIM("padding", "at each end; at most half of the kernel")
#define CEIL_MODE \
    DT_BOOLEAN("ceil_mode", DT_EITHER, .doc = "whether a last window may reach past the end")
#define OUTPUT_SIZE \
    DT_INTEGERS("output_size", DT_EITHER, .initial = -1, .doc = "false or -1 keeps a dim's size")
#define RETURN_INDICES \
    DT_BOOLEAN("return_indices", DT_EITHER, .doc = "also gives each one's index in its flat image")

static const dt_parameter of_max[] = {
    IMAGE, KERNEL, PADDING, DT_PER_DIM("dilation", "default 1"), CEIL_MODE, RETURN_INDICES, {0}};
static const dt_parameter of_avg[] = {IMAGE,
                                      KERNEL,
                                      PADDING,
                                      CEIL_MODE,
                                      DT_BOOLEAN("count_include_pad", DT_EITHER, .initial = 1),
                                      DT_INTEGER("divisor_override", DT_EITHER, .initial = NAN),
                                      {0}};
static const dt_parameter of_lp[] = {IMAGE, DT_REAL("norm_type"), KERNEL, CEIL_MODE, {0}};
static const dt_parameter of_adaptive_max[] = {IMAGE, OUTPUT_SIZE, RETURN_INDICES, {0}};
static const dt_parameter of_adaptive_avg[] = {IMAGE, OUTPUT_SIZE, {0}};

#define WITH_INDICES .results = {{"values"}, {"indices", .requested_by = "return_indices"}}
#define POOL(kind, n, text, ...)                                              \
    {                                                                         \
        .name = #kind "_pool" #n "d", .doc = (text), .parameters = of_##kind, \
        .compose = kind##_pool, __VA_ARGS__                                   \
    }
#define POOLS(n)                                                                                   \
    POOL(max, n, "The largest value in each window. Of equal ones the first wins.", WITH_INDICES), \
        POOL(avg, n, "The mean of each window.", ),                                                \
        POOL(lp, n, "sum(x ^ norm_type) ^ (1 / norm_type) over each window.", ),                   \
        POOL(adaptive_max, n, "The maxima of windows that give the result a chosen size.",         \
             WITH_INDICES),                                                                        \
        POOL(adaptive_avg, n, "The means of windows that give the result a chosen size.", )

static dt_op rows[] = {POOLS(1), POOLS(2), POOLS(3)};

DT_OPS("convolution", rows)
