/* Softmax and its logarithm. */
#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/promotion.h"
#include "ops/sides.h"

/* Along a sharded dim, only each row's largest element and its sum travel. */
static dt_operand formula(dt_chain *c, dt_operand x, int dim, bool logarithm) {
    unsigned dims = x.tensor->spec->ndim ? 1U << dim : 0;
    x = dt_chain_widen(c, dt_chain_reduce_partials(c, x));
    dt_operand shifted = DT_DO(c, "sub", x, dt_chain_reduce(c, "max", x, dims));
    dt_operand terms = DT_DO(c, "exp", shifted);
    dt_operand total = dt_chain_reduce(c, "sum", terms, dims);
    dt_chain_drop(c, logarithm ? terms : shifted);
    return logarithm ? DT_DO(c, "sub", shifted, DT_DO(c, "log", total))
                     : DT_DO(c, "div", terms, total);
}

static dt_status whole_signature(const dt_call *call, dt_text *text) {
    dt_text dims = {""};
    dt_add_factors_except(&dims, dt_input(call, 0), (int)dt_integer_of(call, "dim"), 'N');
    dt_text_add(text, "%s->%s", dims.chars, dims.chars);
    return DT_OK;
}

static void whole_fallback(dt_chain *c, const dt_call *call, const dt_launch *launch,
                           dt_operand *results) {
    (void)launch;
    results[0] = formula(c, call->arguments[0], (int)dt_integer_of(call, "dim"),
                         dt_integer_of(call, "logarithm"));
}

static dt_status any_softmax(const dt_call *call, bool logarithm, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_dtype dtype = dt_dtype_of(call, spec->dtype);
    int dim;
    DT_TRY(dt_check_float_dtype(dtype));
    DT_TRY(dt_named_dim(spec, call, &dim));
    dt_operand x = call->arguments[0];
    if (dtype == spec->dtype && dt_pieces_along(spec, dim) == 1) {
        return dt_dispatch_named("whole_softmax",
                                 (dt_call){DT_ARGUMENTS(x, dt_whole(dim), dt_whole(logarithm))},
                                 result);
    }
    dt_chain c = {0};
    x = dtype == spec->dtype ? dt_chain_cast(&c, formula(&c, x, dim, logarithm), dtype)
                             : dt_chain_repeat(&c, call, dt_chain_cast(&c, x, dtype));
    return dt_chain_end(&c, x, result);
}

static dt_status softmax(const dt_call *call, dt_tensor **result) {
    return any_softmax(call, false, result);
}

static dt_status log_softmax(const dt_call *call, dt_tensor **result) {
    return any_softmax(call, true, result);
}

static dt_status softmin(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    dt_operand x =
        dt_chain_cast(&c, call->arguments[0], dt_dtype_of(call, dt_input(call, 0)->dtype));
    return dt_chain_end(&c, DT_DO(&c, "softmax", DT_DO(&c, "neg", x), call->arguments[1]), result);
}

static dt_operand sum_of_row(dt_backward *b, dt_operand x) {
    int64_t ndim = b->specs[0]->ndim;
    unsigned dims = ndim ? 1U << (dt_integer_of(b->call, "dim") + ndim) % ndim : 0;
    return dt_chain_reduce(b->chain, "sum", x, dims);
}

static void softmax_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand grad = dt_chain_widen(c, b->grad);
    dt_operand products = DT_DO(c, "mul", grad, b->result);
    dt_operand usual = sum_of_row(b, products);
    dt_chain_drop(c, products);
    b->grads[0] = DT_DO(c, "mul", DT_DO(c, "sub", grad, usual), b->result);
}

static void log_softmax_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand grad = dt_chain_widen(c, b->grad);
    dt_operand total = sum_of_row(b, grad);
    dt_operand weights = DT_DO(c, "exp", dt_chain_widen(c, b->result));
    dt_operand shares = DT_DO(c, "mul", weights, total);
    dt_chain_drop(c, weights);
    b->grads[0] = DT_DO(c, "sub", grad, shares);
}

#define X_DIM_DTYPE DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("dim"), DT_RESULT_DTYPE)

/* A fused map runs along the last dim. */
static unsigned whole_sides(const dt_launch *launch) {
    const dt_array *x = launch->inputs;
    return dt_integer_of(launch->call, "dim") == x->ndim - 1 ? dt_sides_of_rows(x) : 0;
}

static dt_op rows[] = {
    {.name = "softmax",
     .aliases = "special.softmax",
     .doc = "exp(x), scaled to sum to 1 along a dim. A sharded dim stays sharded.",
     .parameters = X_DIM_DTYPE,
     .compose = softmax,
     .derivative = softmax_derivative,
     .saves = {DT_RESULT}},
    {.name = "log_softmax",
     .aliases = "special.log_softmax",
     .doc = "The logarithm of `softmax`, without overflow.",
     .parameters = X_DIM_DTYPE,
     .compose = log_softmax,
     .derivative = log_softmax_derivative,
     .saves = {DT_RESULT}},
    {.name = "softmin", .doc = "softmax(-x).", .parameters = X_DIM_DTYPE, .compose = softmin},
    {.name = "whole_softmax",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("dim"), DT_BOOLEAN("logarithm")),
     .write_signature = whole_signature,
     .typing = dt_float_typing,
     .fallback = whole_fallback,
     .sides = whole_sides},
};

DT_OPS("network", rows)
