/* Layer norm and RMS norm, over the last dim or the last few. */
#include "device/conventions.h"
#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/sides.h"

enum {
    X,
    WEIGHT,
    BIAS
};

static dt_status check_eps(const dt_call *call, const dt_typing *typing) {
    (void)typing;
    return !dt_argument_of(call, "eps")->tensor && dt_real_of(call, "eps") < 0
               ? dt_invalid("eps cannot be negative")
               : DT_OK;
}

static bool centers(const dt_call *call) {
    return dt_argument_of(call, "bias") != NULL;
}

static int normalized_dims(const dt_call *call) {
    const int64_t *shape;
    return (int)dt_max(dt_list_of(call, "normalized_shape", &shape), 1);
}

/* "...AB,AB,AB->...AB" */
static dt_status signature(const dt_call *call, dt_text *text) {
    const dt_spec *x = dt_input(call, X);
    const int64_t *shape;
    int count = dt_list_of(call, "normalized_shape", &shape);
    if (count > x->ndim || (count > 0 && memcmp(shape, x->shape + x->ndim - count,
                                                (size_t)count * sizeof *shape) != 0)) {
        return dt_invalid("the normalized_shape %s must be the end of the input's shape, %s",
                          dt_shape_text(count, shape).chars, dt_shape_text_of(x).chars);
    }
    dt_text row = {""};
    dt_add_factors(&row, 'A', normalized_dims(call));
    dt_text_add(text, "...%s,%s%s%s->...%s", row.chars, row.chars, centers(call) ? "," : "",
                centers(call) ? row.chars : "", row.chars);
    return DT_OK;
}

/* Merges the normalized dims into one. */
static dt_operand as_rows(dt_chain *c, const dt_call *call, dt_operand x) {
    int dims = normalized_dims(call);
    return x.tensor && dims > 1 ? DT_DO(c, "flatten", x, dt_whole(-dims)) : x;
}

static dt_operand eps_of(const dt_call *call, dt_dtype dtype) {
    dt_operand eps = *dt_argument_of(call, "eps");
    return eps.tensor ? eps : dt_number(dt_norm_eps(eps.scalar, dtype));
}

static dt_operand mean_of_row(dt_chain *c, dt_operand x) {
    return DT_DO(c, "mean", x, DT_INTS(-1), dt_whole(true));
}

/* Gives the normalized x, and in `factor` what its rows were multiplied by. */
static dt_operand normalized(dt_chain *c, dt_operand x, dt_operand eps, bool center,
                             dt_operand *factor) {
    x = dt_chain_widen(c, x);
    x = center ? DT_DO(c, "sub", x, mean_of_row(c, x)) : x;
    *factor = DT_DO(c, "rsqrt", DT_DO(c, "add", mean_of_row(c, DT_DO(c, "mul", x, x)), eps));
    return DT_DO(c, "mul", x, *factor);
}

static void normalize(dt_chain *c, const dt_call *call, const dt_launch *launch,
                      dt_operand *results) {
    const dt_operand *in = call->arguments;
    dt_operand factor;
    dt_operand y =
        normalized(c, as_rows(c, call, in[X]), eps_of(call, launch->math), centers(call), &factor);
    y = dt_chain_reshape(c, y, dt_input(call, X)->ndim, dt_input(call, X)->shape);
    y = in[WEIGHT].tensor ? DT_DO(c, "mul", y, in[WEIGHT]) : y;
    results[0] = centers(call) && in[BIAS].tensor ? DT_DO(c, "add", y, in[BIAS]) : y;
}

static void normalize_backward(dt_chain *c, const dt_call *call, const dt_launch *launch,
                               dt_operand *results) {
    const dt_operand *weight = dt_argument_of(call, "weight");
    bool center = dt_integer_of(call, "center");
    dt_operand factor;
    dt_operand y = normalized(c, call->arguments[1], *dt_argument_of(call, "eps"), center, &factor);
    dt_operand grad = dt_chain_widen(c, call->arguments[0]);
    (void)launch;
    grad = weight->tensor ? DT_DO(c, "mul", grad, *weight) : grad;
    dt_operand along_y = DT_DO(c, "mul", y, mean_of_row(c, DT_DO(c, "mul", grad, y)));
    grad = center ? DT_DO(c, "sub", grad, mean_of_row(c, grad)) : grad;
    results[0] = DT_DO(c, "mul", DT_DO(c, "sub", grad, along_y), factor);
}

static void sum_normalized(dt_chain *c, const dt_call *call, const dt_launch *launch,
                           dt_operand *results) {
    dt_operand x = dt_chain_widen(c, call->arguments[1]);
    dt_operand eps = *dt_argument_of(call, "eps");
    dt_operand y = dt_integer_of(call, "center")
                       ? DT_DO(c, "layer_norm", x, dt_none(), dt_none(), eps)
                       : DT_DO(c, "rms_norm", x, dt_none(), eps);
    int64_t dims[DT_MAX_DIMS];
    int count = launch->inputs[1].ndim - 1;
    for (int d = 0; d < count; d++) {
        dims[d] = d;
    }
    dt_operand terms = DT_DO(c, "mul", call->arguments[0], y);
    results[0] = count > 0 ? DT_DO(c, "sum", terms, dt_list(count, dims)) : terms;
}

/* The gradient of the bias is left with x's shape, to be summed. */
static void derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_operand *given = b->call->arguments;
    dt_operand eps = eps_of(b->call, b->specs[X]->dtype);
    bool center = centers(b->call);
    dt_operand in[] = {as_rows(c, b->call, b->grad), as_rows(c, b->call, given[X]),
                       as_rows(c, b->call, given[WEIGHT]), eps, dt_whole(center)};
    if (b->wanted[X]) {
        dt_chain_align(c, "norm_backward", in);
        b->grads[X] = DT_DO(c, "norm_backward", in[0], in[1], in[2], eps, in[4]);
    }
    if (b->wanted[WEIGHT]) {
        b->grads[WEIGHT] = DT_DO(c, "norm_weight_backward", in[0], in[1], eps, in[4]);
    }
    if (center && b->wanted[BIAS]) {
        b->grads[BIAS] = in[0];
    }
    for (int i = X; i <= WEIGHT + center; i++) {
        const dt_spec *x = b->specs[X];
        int64_t ndim = i == WEIGHT ? dt_min(normalized_dims(b->call), x->ndim) : x->ndim;
        b->grads[i] = dt_chain_reshape(c, b->grads[i], ndim, x->shape + x->ndim - ndim);
    }
}

static unsigned either_side(const dt_launch *launch) {
    return dt_sides_of_rows(&launch->inputs[X]);
}

#define X_AND_WEIGHT DT_TENSOR("x"), DT_TENSOR("weight", .optional = true)
#define NORMALIZED_SHAPE                             \
    DT_INTEGERS("normalized_shape", .keyword = true, \
                .doc = "the last few sizes, to take those dims together")
#define NORM(eps)                                                                        \
    .write_signature = signature, .typing = dt_float_typing, .check_numbers = check_eps, \
    .fallback = normalize, .sides = either_side, .derivative = derivative,               \
    .saves = {1 << X | 1 << WEIGHT | 1 << (eps), 1 << X | 1 << (eps)}

static dt_op rows[] = {
    {.name = "layer_norm",
     .doc =
         "Gives the last dim mean 0 and variance 1, then multiplies by `weight` and adds `bias`.",
     .parameters = DT_PARAMETERS(X_AND_WEIGHT, DT_TENSOR("bias", .optional = true),
                                 DT_REAL("eps", .keyword = true, .run_time = true, .initial = 1e-5),
                                 NORMALIZED_SHAPE),
     NORM(3)},
    {.name = "rms_norm",
     .doc = "Divides the last dim by its root mean square, then multiplies by `weight`.",
     .parameters = DT_PARAMETERS(
         X_AND_WEIGHT,
         DT_REAL("eps", .keyword = true, .run_time = true, .initial = NAN,
                 .doc = "by default the machine epsilon of float32, or of float64 for that dtype"),
         NORMALIZED_SHAPE),
     NORM(2)},
    {.name = "norm_backward",
     .parameters = DT_PARAMETERS(DT_TENSOR("grad"), X_AND_WEIGHT, DT_REAL("eps", .run_time = true),
                                 DT_BOOLEAN("center")),
     .signature = "...D,...D,D->...D",
     .typing = dt_float_typing,
     .fallback = normalize_backward,
     .sides = either_side},
    {.name = "norm_weight_backward",
     .parameters = DT_PARAMETERS(DT_TENSOR("grad"), DT_TENSOR("x"),
                                 DT_REAL("eps", .run_time = true), DT_BOOLEAN("center")),
     .results = {{.name = "sums", .wide = true}},
     .signature = "...D,...D->D",
     .typing = dt_float_typing,
     .fallback = sum_normalized},
};

DT_OPS("network", rows)
