/* Running sums, products and extremes along a dim. */
#include "dispatch/derivative.h"
#include "dispatch/expression.h"
#include "ops/blocks.h"
#include "ops/promotion.h"

/* ---- Sums, for which devices have a kernel ---- */

static dt_status scan_signature(const dt_call *call, dt_text *text) {
    int dim = (int)dt_integer_of(call, "dim");
    dt_add_factors_except(text, dt_input(call, 0), dim, 'N');
    dt_text_add(text, "->");
    dt_add_factors_except(text, dt_input(call, 0), dim, 'N');
    return DT_OK;
}

static dt_status scan_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_sum_dtype(call);
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

static dt_status scan(dt_launch *work) {
    return work->device->scan(work->results, work->inputs, (int)dt_integer_of(work->call, "dim"),
                              dt_integer_of(work->call, "reverse"));
}

static dt_operand scan_along(dt_chain *c, dt_operand x, int dim, bool reverse) {
    return DT_DO(c, "scan", x, dt_whole(dim), dt_whole(reverse));
}

/* For each block, the total of its neighbour in the direction from which the scan comes. */
static dt_operand neighbours(dt_chain *c, dt_operand totals, int dim, bool reverse,
                             dt_scalar none) {
    totals = dt_chain_every_block(c, totals, dim);
    dt_operand others = dt_chain_slice(c, totals, dim, reverse, reverse ? INT64_MAX : -1);
    dt_operand margin = dt_chain_margin(c, others, dim, 1, none);
    return dt_chain_cat(c, reverse ? others : margin, reverse ? margin : others, dim);
}

static dt_operand without_padding(dt_chain *c, dt_operand blocks, const dt_spec *spec, int dim) {
    dt_operand x = dt_chain_out_of_blocks(c, blocks, dim);
    return x.tensor && x.tensor->spec->shape[dim] != spec->shape[dim]
               ? DT_DO(c, "clone", dt_chain_slice(c, x, dim, 0, spec->shape[dim]))
               : x;
}

/* Each block sums by itself, and then adds the totals of those before it. Only totals travel. */
static dt_operand scan_blocks(dt_chain *c, dt_operand x, const dt_spec *spec, int dim,
                              bool reverse) {
    dt_operand blocks = dt_chain_into_blocks(c, dt_chain_widen(c, x), dim, dt_integer(0));
    dt_operand totals = dt_chain_reduce(c, "sum", blocks, 2U << dim);
    dt_operand starts =
        scan_along(c, neighbours(c, totals, dim, reverse, dt_integer(0)), dim, reverse);
    return without_padding(c, DT_DO(c, "add", scan_along(c, blocks, dim + 1, reverse), starts),
                           spec, dim);
}

static dt_status check_scan(const dt_call *call, dt_dtype dtype, int *dim) {
    DT_TRY(dt_named_dim(dt_input(call, 0), call, dim));
    return dtype == DT_COMPLEX64 ? dt_invalid("does not take complex64") : DT_OK;
}

static dt_status cumsum(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_dtype dtype = dt_sum_dtype(call);
    int dim;
    DT_TRY(check_scan(call, dtype, &dim));
    bool reverse = dt_integer_of(call, "reverse");
    dt_chain c = {0};
    dt_operand x = dt_chain_cast(&c, call->arguments[0], dt_dtype_of(call, spec->dtype));
    dt_operand sums = spec->ndim == 0              ? DT_DO(&c, "sum", x)
                      : dt_block_length(spec, dim) ? scan_blocks(&c, x, spec, dim, reverse)
                                                   : scan_along(&c, x, dim, reverse);
    return dt_chain_end(&c, dt_chain_cast(&c, sums, dtype), result);
}

static void cumsum_derivative(dt_backward *b) {
    b->grads[0] = DT_DO(b->chain, "cumsum", b->grad, *dt_argument_of(b->call, "dim"),
                        dt_whole(!dt_integer_of(b->call, "reverse")));
}

/* ---- Any associative operation ---- */

typedef struct operation {
    const char *text; /* of an earlier value a and a later one b */
    dt_scalar identity;
    bool reverse; /* whether the scan starts at the end of the dim */
} operation;

static dt_operand combine(dt_chain *c, operation how, dt_operand a, dt_operand b) {
    return DT_EVALUATE(c, how.text, a, b);
}

/* `count` elements, `step` apart, from one that is counted from where the scan starts. */
static dt_operand part(dt_chain *c, operation how, dt_operand x, int dim, int64_t first,
                       int64_t count, int64_t step) {
    int64_t span = count ? (count - 1) * step + 1 : 0;
    int64_t lo = how.reverse && x.tensor ? x.tensor->spec->shape[dim] - first - span : first;
    return DT_DO(c, "slice", x, dt_whole(dim), dt_whole(lo), dt_whole(lo + span), dt_whole(step));
}

/* `op` is "cat" or "stack". The scan meets a before b. */
static dt_operand join(dt_chain *c, operation how, const char *op, dt_operand a, dt_operand b,
                       int dim) {
    return DT_DO(c, op, dt_none(), dt_whole(dim), how.reverse ? b : a, how.reverse ? a : b);
}

/* Scanning the totals of pairs gives the results at the odd indices, and each even one is a step
 * from there. The length halves at each level, so all levels together take linear time. */
static dt_operand scan_pairs(dt_chain *c, operation how, dt_operand x, int dim) {
    int64_t length = x.tensor ? x.tensor->spec->shape[dim] : 0;
    int64_t pairs = length / 2;
    int64_t rest = (length - 1) / 2;
    if (length < 2) {
        return DT_DO(c, "clone", x);
    }
    dt_operand firsts = part(c, how, x, dim, 0, pairs, 2);
    dt_operand odd =
        scan_pairs(c, how, combine(c, how, firsts, part(c, how, x, dim, 1, pairs, 2)), dim);
    dt_operand before = part(c, how, odd, dim, 0, rest, 1);
    dt_operand even = combine(c, how, before, part(c, how, x, dim, 2, rest, 2));
    even = join(c, how, "cat", part(c, how, x, dim, 0, 1, 1), even, dim);
    dt_operand woven = join(c, how, "stack", part(c, how, even, dim, 0, pairs, 1), odd, dim + 1);
    woven = DT_DO(c, "flatten", woven, dt_whole(dim), dt_whole(dim + 1));
    return length % 2 ? join(c, how, "cat", woven, part(c, how, even, dim, pairs, 1, 1), dim)
                      : woven;
}

/* Along a sharded dim only the blocks' totals travel, as for sums. */
static dt_operand scan_with(dt_chain *c, operation how, dt_operand x, int dim) {
    x = dt_chain_reduce_partials(c, x);
    const dt_spec *spec = x.tensor ? x.tensor->spec : NULL;
    if (!spec || spec->ndim == 0) {
        return DT_DO(c, "clone", x);
    }
    int64_t length = spec->ndim + 2 <= DT_MAX_DIMS ? dt_block_length(spec, dim) : 0;
    if (length == 0) {
        return scan_pairs(c, how, dt_chain_replicate(c, x, dt_axes_cutting(spec, dim)), dim);
    }
    dt_operand blocks = scan_pairs(c, how, dt_chain_into_blocks(c, x, dim, how.identity), dim + 1);
    dt_operand totals = part(c, how, blocks, dim + 1, length - 1, 1, 1);
    dt_operand starts =
        scan_pairs(c, how, neighbours(c, totals, dim, how.reverse, how.identity), dim);
    return without_padding(c, combine(c, how, starts, blocks), spec, dim);
}

/* Floats are combined in float64, as sums are, so that the order of the steps hardly shows. */
static dt_status scan_in(dt_dtype dtype, operation how, const dt_call *call, dt_tensor **result) {
    int dim;
    DT_TRY(check_scan(call, dtype, &dim));
    dt_chain c = {0};
    dt_operand x = dt_chain_cast(&c, call->arguments[0], dtype);
    x = dt_chain_cast(&c, x, dt_dtype_kind(dtype) == DT_KIND_FLOAT ? DT_FLOAT64 : dtype);
    return dt_chain_end(&c, dt_chain_cast(&c, scan_with(&c, how, x, dim), dtype), result);
}

static dt_status cumprod(const dt_call *call, dt_tensor **result) {
    operation how = {.text = "a * b", .identity = dt_integer(1)};
    return scan_in(dt_sum_dtype(call), how, call, result);
}

static dt_status logcumsumexp(const dt_call *call, dt_tensor **result) {
    operation how = {"logaddexp(a, b)", dt_real(-INFINITY), dt_integer_of(call, "reverse")};
    DT_TRY(dt_check_floats(dt_input(call, 0)));
    return scan_in(dt_input(call, 0)->dtype, how, call, result);
}

/* An element gets grad * exp(x - y) from its own result y and from each later one. Those sums are
 * taken in logarithms too, so the gradient's two signs are kept apart. A half-type result is too
 * coarse to be an exponent, so it is computed again. */
static void logcumsumexp_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand x = dt_chain_widen(c, dt_chain_reduce_partials(c, b->call->arguments[0]));
    dt_operand y = dt_is_half(b->specs[0]->dtype) ? dt_chain_repeat(c, b->call, x) : b->result;
    dt_operand grad = dt_chain_widen(c, dt_chain_reduce_partials(c, b->grad));
    dt_operand dim = *dt_argument_of(b->call, "dim");
    b->grads[0] = DT_EVALUATE(c,
                              "size = where(y == -inf, -inf, log(abs(grad)) - y);"
                              "exp(logcumsumexp(where(grad > 0, size, -inf), dim, 1) + x)"
                              "  - exp(logcumsumexp(where(grad >= 0, -inf, size), dim, 1) + x)",
                              x, y, grad, dim);
}

/* An element's index is the latest so far at which x was its own running extreme. */
static dt_status running_extreme(const dt_call *call, dt_tensor **results) {
    const dt_spec *spec = dt_input(call, 0);
    int dim;
    DT_TRY(check_scan(call, spec->dtype, &dim));
    operation how = {.text = call->op->reduction == DT_MAX ? "where(b >= a | isnan(b), b, a)"
                                                           : "where(b <= a | isnan(b), b, a)",
                     .identity = dt_identity(call->op->reduction, spec->dtype)};
    dt_chain c = {0};
    dt_operand x = dt_chain_reduce_partials(&c, call->arguments[0]);
    dt_operand values = scan_with(&c, how, x, dim);
    dt_operand places = spec->ndim ? dt_chain_arange(&c, spec, dim, 0, 1) : dt_whole(0);
    dt_operand records =
        DT_EVALUATE(&c, "where(x == values | isnan(x), places, 0)", x, values, places);
    dt_operand indices = scan_with(
        &c, (operation){.text = "maximum(a, b)", .identity = dt_integer(0)}, records, dim);
    return dt_chain_end_all(&c, (dt_operand[]){values, indices}, 2, results);
}

#define X_DIM DT_TENSOR("x"), DT_INTEGER("dim")
#define REVERSE DT_BOOLEAN("reverse", .hidden = true)
#define EXTREME(op, how, text)                                                            \
    {                                                                                     \
        .name = #op, .doc = (text), .parameters = DT_PARAMETERS(X_DIM),                   \
        .results = {{.name = "values"}, {.name = "indices"}}, .compose = running_extreme, \
        .reduction = (how)                                                                \
    }

static dt_op rows[] = {
    {.name = "cumsum",
     .doc = "The running sums along a dim.",
     .parameters = DT_PARAMETERS(X_DIM, REVERSE, DT_RESULT_DTYPE),
     .compose = cumsum,
     .derivative = cumsum_derivative},
    {.name = "cumprod",
     .doc = "The running products along a dim.",
     .parameters = DT_PARAMETERS(X_DIM, DT_RESULT_DTYPE),
     .compose = cumprod},
    {.name = "logcumsumexp",
     .doc = "log(cumsum(exp(x))), without overflow.",
     .parameters = DT_PARAMETERS(X_DIM, REVERSE),
     .compose = logcumsumexp,
     .derivative = logcumsumexp_derivative,
     .saves = {1 | DT_RESULT}},
    EXTREME(cummax, DT_MAX,
            "The largest element so far along a dim. NaN wins, and ties go to the latest."),
    EXTREME(cummin, DT_MIN,
            "The smallest element so far along a dim. NaN wins, and ties go to the latest."),
    {.name = "scan",
     .parameters = DT_PARAMETERS(X_DIM, REVERSE),
     .write_signature = scan_signature,
     .typing = scan_typing,
     .kernel = scan,
     .passes = DT_LINEAR,
     .scales = 1},
};

DT_OPS("order", rows)
