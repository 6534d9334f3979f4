/* Reductions that are one kernel or little more, and the search for an extreme. */
#include "dispatch/derivative.h"
#include "ops/expression_rows.h"
#include "ops/sides.h"

static dt_status reduced_dims(const dt_call *call, unsigned *dims) {
    return dt_listed_dims(dt_input(call, 0), call, dims);
}

static void add_result(const dt_call *call, unsigned dims, bool keep, dt_text *text) {
    for (int d = 0; d < dt_input(call, 0)->ndim; d++) {
        dt_add_factors(text, dims >> d & 1 ? '1' : (char)('a' + d), keep || !(dims >> d & 1));
    }
}

/* "abc->a1c". A target has the shape of the result with its dims kept. */
static dt_status reducing(const dt_call *call, dt_text *text) {
    unsigned dims;
    DT_TRY(reduced_dims(call, &dims));
    dt_add_factors(text, 'a', (int)dt_input(call, 0)->ndim);
    if (dt_argument_of(call, "target")) {
        dt_text_add(text, ",");
        add_result(call, dims, true, text);
    }
    dt_text_add(text, "->");
    add_result(call, dims, dt_integer_of(call, "keepdim"), text);
    return DT_OK;
}

/* Gives the kernel's output the input's ndim. */
static dt_status keep_dims(dt_launch *work, unsigned *dims) {
    DT_TRY(reduced_dims(work->call, dims));
    for (int d = 0; !dt_integer_of(work->call, "keepdim") && *dims >> d; d++) {
        if (*dims >> d & 1) {
            dt_array_insert_dim(work->results, d);
        }
    }
    return DT_OK;
}

static dt_status reduce(dt_launch *work) {
    unsigned dims;
    DT_TRY(keep_dims(work, &dims));
    return work->device->reduce(work->call->op->reduction, 1, work->results, work->inputs);
}

/* Each rank divides by the global count, so that the terms add up to the mean. */
static dt_status average(dt_launch *work) {
    unsigned dims;
    DT_TRY(keep_dims(work, &dims));
    int64_t count = dt_count_along(dt_input(work->call, 0), dims);
    return work->device->reduce(DT_AVG, count, work->results, work->inputs);
}

enum {
    SHORTEST_REDUCED_RUN = 64,
    SHORTEST_KEPT_RUN = 256,
    STRIP = 512,      /* about how many neighbouring results a thread takes at least */
    SEGMENT = 1 << 17 /* and how many terms, if it shares a result with others */
};

/* A prologue computes neighbouring elements, so the last dims that are all reduced, or all kept,
 * must hold a fair number. */
static unsigned reduction_sides(const dt_launch *work) {
    const dt_array *in = work->inputs;
    unsigned dims;
    if (reduced_dims(work->call, &dims) != DT_OK) {
        return 0;
    }
    int64_t run = 1;
    bool is_reduced = false;
    for (int d = in->ndim - 1;
         d >= 0 && (run == 1 || in->shape[d] == 1 || is_reduced == (dims >> d & 1)); d--) {
        is_reduced = run == 1 ? dims >> d & 1 : is_reduced;
        run *= in->shape[d];
    }
    if (run < (is_reduced ? SHORTEST_REDUCED_RUN : SHORTEST_KEPT_RUN)) {
        return 0;
    }
    int64_t terms = dt_product(in->ndim, in->shape);
    int64_t strips = work->result_piece->numel / (is_reduced ? 1 : dt_min(run, STRIP));
    return dt_has_enough_parts(terms, dt_max(strips, terms / SEGMENT)) ? DT_PROLOGUE : 0;
}

static dt_status locate(dt_launch *work) {
    unsigned dims;
    DT_TRY(keep_dims(work, &dims));
    return work->device->locate(work->results, &work->inputs[0], &work->inputs[3], dims,
                                work->pieces[0]);
}

static dt_status giving(dt_dtype dtype, dt_typing *typing) {
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

static dt_status widening(const dt_call *call, dt_typing *typing) {
    return giving(dt_sum_dtype(call), typing);
}

static dt_status inexact(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_dtype_of(call, dt_input(call, 0)->dtype);
    DT_TRY(dtype == DT_COMPLEX64 ? DT_OK : dt_check_float_dtype(dtype));
    return giving(dtype, typing);
}

static dt_status counting(const dt_call *call, dt_typing *typing) {
    (void)call;
    *typing = (dt_typing){DT_BOOL, DT_BOOL, DT_INT64};
    return DT_OK;
}

static dt_status ordered(const dt_call *call, dt_typing *typing) {
    const dt_spec *spec = dt_input(call, 0);
    if (spec->dtype == DT_COMPLEX64) {
        return dt_invalid("complex64 values have no order");
    }
    unsigned dims;
    DT_TRY(reduced_dims(call, &dims));
    for (int d = 0; dims >> d; d++) {
        if ((dims >> d & 1) && spec->shape[d] == 0) {
            return dt_invalid("there is no extreme of nothing: dim %d of shape %s is empty", d,
                              dt_shape_text_of(spec).chars);
        }
    }
    return giving(spec->dtype, typing);
}

static dt_status truth(const dt_call *call, dt_typing *typing) {
    (void)call;
    return giving(DT_BOOL, typing);
}

static dt_status position(const dt_call *call, dt_typing *typing) {
    (void)call;
    return giving(DT_INT64, typing);
}

/* The extreme is found first, then the lowest global index that holds it. Neither gathers. */
static dt_status find_extreme(const dt_call *call, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    dt_chain c = {0};
    /* Reduced once, so that both passes see the same roundings. */
    dt_operand x = dt_chain_reduce_partials(&c, dt_chain_detach(&c, call->arguments[0]));
    dt_operand extreme =
        DT_DO(&c, dt_reduction_name(call->op->reduction), x, in[1], dt_whole(true));
    return dt_chain_end(&c, DT_DO(&c, "locate", x, in[1], in[2], extreme), result);
}

static dt_status aminmax(const dt_call *call, dt_tensor **results) {
    const dt_operand *in = call->arguments;
    dt_chain c = {0};
    dt_operand x = dt_chain_reduce_partials(&c, in[0]);
    dt_operand least = DT_DO(&c, "min", x, in[1], in[2]);
    return dt_chain_end_all(&c, (dt_operand[]){least, DT_DO(&c, "max", x, in[1], in[2])}, 2,
                            results);
}

/* ---- Derivatives ---- */

/* The result's gradient, with the reduced dims kept. */
static dt_operand kept_gradient(dt_backward *b, unsigned *dims) {
    b->chain->status = dt_listed_dims(b->specs[0], b->call, dims);
    return b->chain->status == DT_OK ? dt_chain_keep_dims(b->chain, b->grad, b->specs[0], *dims)
                                     : b->grad;
}

static void spread(dt_backward *b, dt_operand grad) {
    b->grads[0] = DT_DO(b->chain, "expand", grad, dt_list(b->specs[0]->ndim, b->specs[0]->shape));
}

static void sum_derivative(dt_backward *b) {
    unsigned dims;
    spread(b, kept_gradient(b, &dims));
}

static void mean_derivative(dt_backward *b) {
    unsigned dims;
    dt_operand grad = kept_gradient(b, &dims);
    spread(b, DT_DO(b->chain, "div", grad, dt_whole(dt_count_along(b->specs[0], dims))));
}

/* The product of an element's neighbours is 0 if they have a zero, and otherwise comes from that
 * of all the elements that are not zero. */
static void prod_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    unsigned dims;
    dt_operand grad = kept_gradient(b, &dims);
    dt_operand x = dt_chain_widen(c, dt_chain_reduce_partials(c, b->call->arguments[0]));
    dt_operand zero = DT_DO(c, "eq", x, dt_whole(0));
    dt_operand alone = DT_DO(c, "eq", zero, dt_chain_reduce(c, "sum", zero, dims));
    dt_operand factors = DT_DO(c, "masked_fill", x, zero, dt_whole(1));
    dt_operand others = DT_DO(c, "div", dt_chain_reduce(c, "prod", factors, dims), factors);
    b->grads[0] = DT_DO(c, "mul", grad, DT_DO(c, "where", alone, others, dt_whole(0)));
}

static void extreme_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    unsigned dims;
    dt_operand grad = kept_gradient(b, &dims);
    dt_operand x = dt_chain_reduce_partials(c, b->call->arguments[0]);
    dt_operand extreme =
        dt_chain_keep_dims(c, dt_chain_reduce_partials(c, b->result), b->specs[0], dims);
    b->grads[0] = dt_chain_share_among_ties(c, x, extreme, grad, dims);
}

#define OVER_DIMS(op, text) \
    .name = #op, .doc = (text), .parameters = DT_PARAMETERS(DT_REDUCTION_PARAMETERS)
#define WITH_DTYPE(op, text)    \
    .name = #op, .doc = (text), \
    .parameters = DT_PARAMETERS(DT_REDUCTION_PARAMETERS, DT_RESULT_DTYPE)
#define REDUCE(rule, body, how, commuting)                                               \
    .write_signature = reducing, .typing = (rule), .kernel = (body), .reduction = (how), \
    .passes = (commuting), .scales = 1, .sides = reduction_sides

static dt_op rows[] = {
    {WITH_DTYPE(sum, "The sum. Over a sharded dim it does not communicate, and gives a Partial."),
     REDUCE(widening, reduce, DT_SUM, DT_LINEAR), .derivative = sum_derivative,
     .any_precision = true},
    {WITH_DTYPE(mean, "The mean. Over a sharded dim it does not communicate, and gives a Partial."),
     REDUCE(inexact, average, DT_SUM, DT_LINEAR), .derivative = mean_derivative,
     .any_precision = true},
    {WITH_DTYPE(prod, "The product of the elements."),
     REDUCE(widening, reduce, DT_PRODUCT, 1U << DT_PRODUCT), .derivative = prod_derivative,
     .saves = {1}},
    {OVER_DIMS(max, "The largest values, without their indices. NaN wins."),
     REDUCE(ordered, reduce, DT_MAX, 1U << DT_MAX), .aliases = "amax", .exact = true,
     .derivative = extreme_derivative, .saves = {1 | DT_RESULT}},
    {OVER_DIMS(min, "The smallest values, without their indices. NaN wins."),
     REDUCE(ordered, reduce, DT_MIN, 1U << DT_MIN), .aliases = "amin", .exact = true,
     .derivative = extreme_derivative, .saves = {1 | DT_RESULT}},
    {OVER_DIMS(any, "Whether any element is true or not 0, as bool."),
     REDUCE(truth, reduce, DT_MAX, 1U << DT_MAX)},
    {OVER_DIMS(all, "Whether every element is true or not 0, as bool."),
     REDUCE(truth, reduce, DT_MIN, 1U << DT_MIN)},
    {.name = "aminmax",
     .doc = "The smallest and the largest values. NaN wins.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGERS("dim", DT_EITHER),
                                 DT_BOOLEAN("keepdim", .keyword = true)),
     .results = {{.name = "min"}, {.name = "max"}},
     .compose = aminmax},
    {OVER_DIMS(argmax, "The index of the largest element, from 0. Ties go to the lowest."),
     .compose = find_extreme, .reduction = DT_MAX},
    {OVER_DIMS(argmin, "The index of the smallest element, from 0. Ties go to the lowest."),
     .compose = find_extreme, .reduction = DT_MIN},
    {.name = "locate",
     .parameters = DT_PARAMETERS(DT_REDUCTION_PARAMETERS, DT_TENSOR("target")),
     .write_signature = reducing,
     .typing = position,
     .kernel = locate,
     .reduction = DT_MIN},
};

DT_OPS("reduction", rows)

/* clang-format off */
static dt_expression_row sums[] = {
    {DT_ROW(count_nonzero, counting, "How many elements are true or not 0.",
            DT_REDUCTION_PARAMETERS),
     .value = "sum(x, dim, keepdim)"},
    {DT_ROW(nansum, widening, "The sum of the elements that are not NaN.",
            DT_REDUCTION_PARAMETERS, DT_RESULT_DTYPE),
     .value = "sum(masked_fill(x, isnan(x), 0), dim, keepdim)"},
    {DT_ROW(nanmean, inexact, "The mean of the elements that are not NaN.",
            DT_REDUCTION_PARAMETERS, DT_RESULT_DTYPE),
     .value = "nansum(x, dim, keepdim) / sum(!isnan(x), dim, keepdim)"},
};
/* clang-format on */

DT_EXPRESSION_OPS("reduction", sums)
