/* Reductions. ints: the dims, or none for all of them. flag: keep them, with size 1. */
#include <string.h>

#include "ops/derivative.h"
#include "ops/steps.h"

static dt_status reduced_dims(const dt_call *call, unsigned *dims) {
    return dt_listed_dims(dt_input(call, 0), call->attributes, dims);
}

static void add_result(const dt_call *call, unsigned dims, bool keep, dt_text *text) {
    for (int d = 0; d < dt_input(call, 0)->ndim; d++) {
        dt_add_factors(text, dims >> d & 1 ? '1' : (char)('a' + d), keep || !(dims >> d & 1));
    }
}

/* "abc->a1c". A second operand has the shape of the result with its dims kept. */
static dt_status reducing(const dt_call *call, dt_text *text) {
    unsigned dims;
    DT_TRY(reduced_dims(call, &dims));
    dt_add_factors(text, 'a', (int)dt_input(call, 0)->ndim);
    if (call->count == 2) {
        dt_text_add(text, ",");
        add_result(call, dims, true, text);
    }
    dt_text_add(text, "->");
    add_result(call, dims, call->attributes->flag, text);
    return DT_OK;
}

/* Gives the kernel's output the input's ndim. */
static dt_status keep_dims(dt_launch *work, unsigned *dims) {
    DT_TRY(reduced_dims(work->call, dims));
    for (int d = 0; !work->call->attributes->flag && *dims >> d; d++) {
        if (*dims >> d & 1) {
            dt_array_insert_dim(&work->out, d);
        }
    }
    return DT_OK;
}

static dt_status reduce(dt_launch *work) {
    unsigned dims;
    DT_TRY(keep_dims(work, &dims));
    return work->device->reduce(work->call->op->reduction, 1, &work->out, work->inputs);
}

/* Each rank divides by the global count, so that the terms add up to the mean. */
static dt_status average(dt_launch *work) {
    unsigned dims;
    DT_TRY(keep_dims(work, &dims));
    int64_t count = dt_count_along(dt_input(work->call, 0), dims);
    return work->device->reduce(DT_AVG, count, &work->out, work->inputs);
}

static dt_status locate(dt_launch *work) {
    unsigned dims;
    DT_TRY(keep_dims(work, &dims));
    return work->device->locate(&work->out, &work->inputs[0], &work->inputs[1], dims,
                                work->pieces[0]);
}

static dt_status giving(dt_dtype dtype, dt_typing *typing) {
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

static dt_status widening(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    return giving(dt_dtype_kind(dtype) < DT_KIND_FLOAT ? DT_INT64 : dtype, typing);
}

static dt_status inexact(const dt_call *call, dt_typing *typing) {
    const dt_spec *spec = dt_input(call, 0);
    DT_TRY(spec->dtype == DT_COMPLEX64 ? DT_OK : dt_check_floats(spec));
    return giving(spec->dtype, typing);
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
                              dt_shape_text((int)spec->ndim, spec->shape).chars);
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
    dt_attributes kept = *call->attributes;
    kept.flag = 1;
    dt_chain c = {0};
    /* Reduced once, so that both passes see the same roundings. */
    dt_operand x = dt_chain_settle(&c, dt_chain_detach(&c, call->operands[0]));
    dt_operand extreme = DT_DO_WITH(&c, dt_reduction_name(call->op->reduction), &kept, x);
    return dt_chain_end(&c, DT_DO_WITH(&c, "locate", call->attributes, x, extreme), result);
}

/* ---- Derivatives ---- */

/* The result's gradient, with the reduced dims kept. */
static dt_operand kept_gradient(dt_backward *b, unsigned *dims) {
    b->chain->status = dt_listed_dims(b->specs[0], b->call->attributes, dims);
    return b->chain->status == DT_OK ? dt_chain_keep_dims(b->chain, b->grad, b->specs[0], *dims)
                                     : b->grad;
}

static void spread(dt_backward *b, dt_operand grad) {
    dt_attributes whole = {.count = (int32_t)b->specs[0]->ndim};
    memcpy(whole.ints, b->specs[0]->shape, sizeof whole.ints);
    b->grads[0] = DT_DO_WITH(b->chain, "expand", &whole, grad);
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
    dt_operand x = dt_chain_widen(c, dt_chain_settle(c, b->call->operands[0]));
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
    dt_operand x = dt_chain_settle(c, b->call->operands[0]);
    dt_operand extreme = dt_chain_keep_dims(c, dt_chain_settle(c, b->result), b->specs[0], dims);
    b->grads[0] = dt_chain_share_among_ties(c, x, extreme, grad, dims);
}

#define REDUCE(op, rule, body, how, commuting, ...)                                                \
    {                                                                                              \
        .name = #op, .inputs = 1, .self_contained = true, .signature = reducing, .typing = (rule), \
        .kernel = (body), .reduction = (how), .passes = (commuting), .scales = 1, __VA_ARGS__      \
    }

static const dt_op rows[] = {
    REDUCE(sum, widening, reduce, DT_SUM, DT_LINEAR, .derivative = sum_derivative,
           .any_precision = true),
    REDUCE(mean, inexact, average, DT_SUM, DT_LINEAR, .derivative = mean_derivative,
           .any_precision = true),
    REDUCE(prod, widening, reduce, DT_PRODUCT, 1U << DT_PRODUCT, .derivative = prod_derivative,
           .saves = {1}),
    REDUCE(max, ordered, reduce, DT_MAX, 1U << DT_MAX, .exact = true,
           .derivative = extreme_derivative, .saves = {1 | DT_RESULT}),
    REDUCE(min, ordered, reduce, DT_MIN, 1U << DT_MIN, .exact = true,
           .derivative = extreme_derivative, .saves = {1 | DT_RESULT}),
    REDUCE(any, truth, reduce, DT_MAX, 1U << DT_MAX, ),
    REDUCE(all, truth, reduce, DT_MIN, 1U << DT_MIN, ),
    {.name = "argmax",
     .inputs = 1,
     .self_contained = true,
     .compose = find_extreme,
     .reduction = DT_MAX},
    {.name = "argmin",
     .inputs = 1,
     .self_contained = true,
     .compose = find_extreme,
     .reduction = DT_MIN},
    {.name = "locate",
     .internal = true,
     .inputs = 2,
     .signature = reducing,
     .typing = position,
     .kernel = locate,
     .reduction = DT_MIN},
};

const dt_family dt_reduction_ops = {"reduction", rows, DT_COUNT(rows)};
