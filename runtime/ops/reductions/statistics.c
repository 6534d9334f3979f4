/* Reductions that are formulas of simpler ones, so that none gathers a sharded dim. Half types are
 * computed in float32. */
#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/promotion.h"

/* Gets x in its math dtype and with no Partial axes, and gives its result with the dims kept. */
typedef dt_operand statistic(dt_chain *c, dt_operand x, unsigned dims, double parameter);

static dt_operand prepared(dt_chain *c, dt_operand x) {
    return dt_chain_widen(c, dt_chain_reduce_partials(c, x));
}

static dt_status compute(statistic *formula, const dt_call *call, double parameter,
                         dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    unsigned dims;
    dt_dtype dtype = dt_dtype_of(call, spec->dtype);
    DT_TRY(dt_check_float_dtype(dtype));
    DT_TRY(dt_listed_dims(spec, call, &dims));
    dt_chain c = {0};
    dt_operand x = dt_chain_cast(&c, call->arguments[0], dtype);
    dt_operand value = formula(&c, prepared(&c, x), dims, parameter);
    if (!dt_integer_of(call, "keepdim")) {
        value = dt_chain_drop_dims(&c, value, spec, dims);
    }
    return dt_chain_end(&c, dt_chain_cast(&c, value, dtype), result);
}

/* What a derivative starts from. All are in the math dtype, and have the input's ndim. */
typedef struct known {
    unsigned dims;
    dt_operand x;
    dt_operand grad;
} known;

static dt_operand with_dims(dt_backward *b, dt_operand reduced, unsigned dims) {
    return dt_chain_keep_dims(b->chain, dt_chain_widen(b->chain, reduced), b->specs[0], dims);
}

static known recall(dt_backward *b) {
    known k = {0};
    b->chain->status = dt_listed_dims(b->specs[0], b->call, &k.dims);
    dt_operand x = b->call->arguments[0];
    k.x =
        prepared(b->chain, dt_chain_cast(b->chain, x, dt_dtype_of(b->call, x.tensor->spec->dtype)));
    k.grad = with_dims(b, b->grad, k.dims);
    return k;
}

/* ---- Norms ---- */

static dt_operand norm_of(dt_chain *c, dt_operand x, unsigned dims, double p) {
    if (p == 2) {
        return DT_DO(c, "sqrt", dt_chain_reduce(c, "sum", DT_DO(c, "mul", x, x), dims));
    }
    if (p == 0) {
        return dt_chain_reduce(c, "sum", DT_DO(c, "ne", x, dt_whole(0)), dims);
    }
    dt_operand size = DT_DO(c, "abs", x);
    if (p == 1 || isinf(p)) {
        return dt_chain_reduce(c, p == 1 ? "sum" : p > 0 ? "max" : "min", size, dims);
    }
    dt_operand total = dt_chain_reduce(c, "sum", DT_DO(c, "pow", size, dt_number(p)), dims);
    return DT_DO(c, "pow", total, dt_number(1 / p));
}

static dt_status norm(const dt_call *call, dt_tensor **result) {
    double p = dt_real_of(call, "p");
    if (isnan(p)) {
        return dt_invalid("p must be a number, not NaN");
    }
    return compute(norm_of, call, p, result);
}

/* The gradient of |x|'s elements, for a p other than 0. It may be NaN where x is 0. */
static dt_operand gradient_of_sizes(dt_chain *c, known k, dt_operand y, double p) {
    if (p == 1) {
        return k.grad;
    }
    dt_operand size = DT_DO(c, "abs", k.x);
    if (isinf(p)) {
        return dt_chain_share_among_ties(c, size, y, k.grad, k.dims);
    }
    return DT_DO(c, "mul", k.grad, DT_DO(c, "pow", DT_DO(c, "div", size, y), dt_number(p - 1)));
}

static void norm_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    double p = dt_real_of(b->call, "p");
    if (p == 0) {
        dt_spec draft = dt_spec_reduced(b->specs[0]);
        b->grads[0] = dt_chain_full(c, &draft, dt_integer(0));
        return;
    }
    known k = recall(b);
    dt_operand y = with_dims(b, b->result, k.dims);
    dt_operand zero = dt_whole(0);
    if (p == 2) {
        dt_operand divisor =
            DT_DO(c, "masked_fill", y, DT_DO(c, "eq", y, zero), dt_number(INFINITY));
        b->grads[0] = DT_DO(c, "mul", DT_DO(c, "div", k.grad, divisor), k.x);
        return;
    }
    dt_operand up = gradient_of_sizes(c, k, y, p);
    dt_operand down = DT_DO(c, "neg", up);
    dt_operand slope = DT_DO(c, "where", DT_DO(c, "lt", k.x, zero), down, up);
    b->grads[0] = DT_DO(c, "where", DT_DO(c, "eq", k.x, zero), zero, slope);
}

/* ---- Variance ---- */

/* The deviations add up to 0, so the gradient through the mean is 0 too. */
static dt_operand deviations(dt_chain *c, dt_operand x, unsigned dims) {
    return DT_DO(c, "sub", x, dt_chain_reduce(c, "mean", dt_chain_detach(c, x), dims));
}

static double degrees_of_freedom(dt_operand x, unsigned dims, double correction) {
    return x.tensor ? fmax((double)dt_count_along(x.tensor->spec, dims) - correction, 0) : 0;
}

static dt_operand variance_of(dt_chain *c, dt_operand x, unsigned dims, double correction) {
    dt_operand squares = DT_DO(c, "pow", deviations(c, x, dims), dt_whole(2));
    return DT_DO(c, "div", dt_chain_reduce(c, "sum", squares, dims),
                 dt_number(degrees_of_freedom(x, dims, correction)));
}

/* As a norm, so that equal elements have a gradient of 0. */
static dt_operand deviation_of(dt_chain *c, dt_operand x, unsigned dims, double correction) {
    int64_t listed[DT_MAX_DIMS];
    dt_operand length =
        DT_DO(c, "norm", deviations(c, x, dims), dt_dims_list(dims, listed), dt_whole(true));
    return DT_DO(c, "div", length, dt_number(sqrt(degrees_of_freedom(x, dims, correction))));
}

static dt_status dispersion(statistic *formula, const dt_call *call, dt_tensor **result) {
    double correction = dt_real_of(call, "correction");
    if (!isfinite(correction)) {
        return dt_invalid("the correction must be finite, not %g", correction);
    }
    if (dt_integer_of(call, "unbiased")) {
        return compute(formula, call, correction, result);
    }
    return correction == 1 ? compute(formula, call, 0, result)
                           : dt_invalid("give either unbiased or correction, not both");
}

static dt_status variance(const dt_call *call, dt_tensor **result) {
    return dispersion(variance_of, call, result);
}

static dt_status deviation(const dt_call *call, dt_tensor **result) {
    return dispersion(deviation_of, call, result);
}

static dt_status with_mean(statistic *formula, const dt_call *call, dt_tensor **results) {
    const dt_operand *in = call->arguments;
    dt_chain c = {0};
    dt_tensor *made = NULL;
    dt_operand first = dt_chain_adopt(&c, dispersion(formula, call, &made), &made);
    return dt_chain_end_all(&c, (dt_operand[]){first, DT_DO(&c, "mean", in[0], in[1], in[2])}, 2,
                            results);
}

static dt_status var_mean(const dt_call *call, dt_tensor **results) {
    return with_mean(variance_of, call, results);
}

static dt_status std_mean(const dt_call *call, dt_tensor **results) {
    return with_mean(deviation_of, call, results);
}

/* ---- Logsumexp ---- */

/* The largest element keeps exp from overflowing, unless it is infinite or there is none. */
static dt_operand shift_for(dt_chain *c, dt_operand x, unsigned dims) {
    if (!x.tensor || dt_count_along(x.tensor->spec, dims) == 0) {
        return dt_whole(0);
    }
    dt_operand top = dt_chain_reduce(c, "max", x, dims);
    dt_operand infinite = DT_DO(c, "eq", DT_DO(c, "abs", top), dt_number(INFINITY));
    return DT_DO(c, "masked_fill", top, infinite, dt_whole(0));
}

static dt_operand logsumexp_of(dt_chain *c, dt_operand x, unsigned dims, double unused) {
    (void)unused;
    dt_operand shift = shift_for(c, x, dims);
    dt_operand terms = DT_DO(c, "exp", DT_DO(c, "sub", x, shift));
    return DT_DO(c, "add", DT_DO(c, "log", dt_chain_reduce(c, "sum", terms, dims)), shift);
}

/* Like exp and log, it takes integers as float32. */
static dt_status logsumexp(const dt_call *call, dt_tensor **result) {
    if (dt_dtype_kind(dt_input(call, 0)->dtype) >= DT_KIND_FLOAT) {
        return compute(logsumexp_of, call, 0, result);
    }
    dt_chain c = {0};
    dt_operand x = dt_chain_cast(&c, call->arguments[0], DT_FLOAT32);
    return dt_chain_end(&c, dt_chain_repeat(&c, call, x), result);
}

/* A half-type result is too coarse to be an exponent, so it is computed again. */
static void logsumexp_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    known k = recall(b);
    dt_operand y = dt_is_half(b->specs[0]->dtype) ? logsumexp_of(c, k.x, k.dims, 0)
                                                  : with_dims(b, b->result, k.dims);
    b->grads[0] = DT_DO(c, "mul", k.grad, DT_DO(c, "exp", DT_DO(c, "sub", k.x, y)));
}

#define WITH_CORRECTION                                                    \
    DT_PARAMETERS(DT_REDUCTION_PARAMETERS,                                 \
                  DT_REAL("correction", .keyword = true, .initial = 1,     \
                          .doc = "it divides by the count less this"),     \
                  DT_BOOLEAN("unbiased", .keyword = true, .initial = true, \
                             .doc = "false means a correction of 0"))

static dt_op rows[] = {
    {.name = "var", .doc = "The variance.", .parameters = WITH_CORRECTION, .compose = variance},
    {.name = "std",
     .doc = "The standard deviation.",
     .parameters = WITH_CORRECTION,
     .compose = deviation},
    {.name = "var_mean",
     .doc = "The variance and the mean.",
     .parameters = WITH_CORRECTION,
     .results = {{.name = "var"}, {.name = "mean"}},
     .compose = var_mean},
    {.name = "std_mean",
     .doc = "The standard deviation and the mean.",
     .parameters = WITH_CORRECTION,
     .results = {{.name = "std"}, {.name = "mean"}},
     .compose = std_mean},
    {.name = "norm",
     .doc = "The p-norm. `x:norm(1)` is the 2-norm along dim 1, and `x:norm{p = 1}` the 1-norm.",
     .parameters = DT_PARAMETERS(DT_REDUCTION_PARAMETERS,
                                 DT_REAL("p", .keyword = true, .initial = 2,
                                         .doc = "any number; 0 counts the elements that are not 0"),
                                 DT_RESULT_DTYPE),
     .compose = norm,
     .derivative = norm_derivative,
     .saves = {1 | DT_RESULT}},
    {.name = "logsumexp",
     .aliases = "special.logsumexp",
     .doc = "log(sum(exp(x))), without overflow.",
     .parameters = DT_PARAMETERS(DT_REDUCTION_PARAMETERS),
     .compose = logsumexp,
     .derivative = logsumexp_derivative,
     .saves = {1 | DT_RESULT}},
};

DT_OPS("reduction", rows)
