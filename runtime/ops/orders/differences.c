/* Differences and integrals along a dim. On a sharded one, only the elements at the cuts travel. */
#include "ops/expression_rows.h"

static dt_operand earlier(dt_chain *c, dt_operand x, int64_t dim) {
    return DT_DO(c, "slice", x, dt_whole(dim), dt_whole(0), dt_whole(-1));
}

static dt_operand later(dt_chain *c, dt_operand x, int64_t dim) {
    return DT_DO(c, "slice", x, dt_whole(dim), dt_whole(1));
}

static dt_status diff(const dt_call *call, dt_tensor **result) {
    const dt_operand *before = dt_argument_of(call, "prepend");
    const dt_operand *after = dt_argument_of(call, "append");
    int64_t times = dt_integer_of(call, "n");
    int dim;
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), dt_input(call, 0)->ndim, &dim));
    if (times < 0) {
        return dt_invalid("n must be 0 or more, not %g", (double)times);
    }
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    if (times == 0) {
        return dt_chain_end(&c, DT_DO(&c, "clone", x), result);
    }
    x = before->tensor ? dt_chain_cat(&c, *before, x, dim) : x;
    x = dt_chain_reduce_partials(&c, after->tensor ? dt_chain_cat(&c, x, *after, dim) : x);
    const dt_spec *spec = x.tensor ? x.tensor->spec : dt_input(call, 0);
    x = dt_chain_widen(&c, x);
    for (int64_t i = 0; i < dt_min(times, spec->shape[dim] + 1); i++) {
        dt_operand b = later(&c, x, dim);
        x = DT_DO(&c, spec->dtype == DT_BOOL ? "ne" : "sub", b, earlier(&c, x, dim));
    }
    return dt_chain_end(&c, dt_chain_cast(&c, x, spec->dtype), result);
}

/* The widths between the points x, to be broadcast against y. A vector lies along the dim. */
static dt_operand widths(dt_chain *c, dt_operand x, const dt_spec *y, int dim) {
    int64_t from_last = dim - y->ndim;
    if (x.tensor && x.tensor->spec->ndim == 1) {
        const int64_t shape[DT_MAX_DIMS] = {x.tensor->spec->shape[0], 1, 1, 1, 1, 1, 1, 1};
        x = dt_chain_reshape(c, x, -from_last, shape);
    }
    return DT_DO(c, "diff", x, dt_whole(1), dt_whole(from_last));
}

static dt_status integrate(const dt_call *call, bool running, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    const dt_spec *points = call->arguments[1].tensor ? dt_input(call, 1) : NULL;
    dt_typing typing;
    int dim;
    DT_TRY(dt_floating_typing(call, &typing));
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), spec->ndim, &dim));
    int64_t own = !points || points->ndim == 1 ? 0 : points->ndim + dim - spec->ndim;
    if (points && (points->ndim == 0 || own < 0 || points->shape[own] != spec->shape[dim])) {
        return dt_invalid("x of shape %s needs a point for each entry along dim %d of shape %s",
                          dt_shape_text_of(points).chars, dim, dt_shape_text_of(spec).chars);
    }
    dt_chain c = {0};
    dt_operand y = dt_chain_cast(&c, dt_chain_reduce_partials(&c, call->arguments[0]), typing.math);
    dt_operand dx = points
                        ? widths(&c, dt_chain_cast(&c, call->arguments[1], typing.math), spec, dim)
                        : *dt_argument_of(call, "dx");
    dt_operand a = earlier(&c, y, dim);
    dt_operand b = later(&c, y, dim);
    dt_operand areas = DT_EVALUATE(&c, "(a + b) * (dx / 2)", a, b, dx);
    dt_operand total = running ? DT_DO(&c, "cumsum", areas, dt_whole(dim - spec->ndim))
                               : DT_DO(&c, "sum", areas, DT_INTS(dim - spec->ndim));
    return dt_chain_end(&c, dt_chain_cast(&c, total, typing.out), result);
}

static dt_status trapezoid(const dt_call *call, dt_tensor **result) {
    return integrate(call, false, result);
}

static dt_status cumulative_trapezoid(const dt_call *call, dt_tensor **result) {
    return integrate(call, true, result);
}

#define SAMPLES                                                                                  \
    DT_PARAMETERS(DT_TENSOR("y"), DT_TENSOR("x", DT_EITHER, .doc = "where y was sampled"),       \
                  DT_REAL("dx", .keyword = true, .initial = 1, .doc = "the spacing, without x"), \
                  DT_INTEGER("dim", .keyword = true, .initial = -1))

static dt_op rows[] = {
    {.name = "diff",
     .doc = "Each element less the one before it along a dim, n times over.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("x"), DT_INTEGER("n", DT_EITHER, .initial = 1), DT_LAST_DIM,
         DT_TENSOR("prepend", .keyword = true, .doc = "is first joined to the start of x"),
         DT_TENSOR("append", .keyword = true, .doc = "is first joined to its end")),
     .compose = diff},
    {.name = "trapezoid",
     .aliases = "trapz",
     .doc = "The integral of y along a dim, by the trapezoid rule.",
     .parameters = SAMPLES,
     .compose = trapezoid},
    {.name = "cumulative_trapezoid",
     .doc = "The running integral of y along a dim, by the trapezoid rule.",
     .parameters = SAMPLES,
     .compose = cumulative_trapezoid},
};

DT_OPS("order", rows)
