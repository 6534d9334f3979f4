/* The activation functions that are not primitives. */
#include "ops/expression_rows.h"

static dt_status check_range(const dt_call *call, const dt_typing *typing) {
    (void)typing;
    double least = dt_real_of(call, "min_val");
    double most = dt_real_of(call, "max_val");
    return least <= most ? DT_OK : dt_invalid("min_val, %g, is above max_val, %g", least, most);
}

static dt_status check_divisor(const dt_call *call, const dt_typing *typing) {
    (void)typing;
    return dt_scalar_real(call->arguments[1].scalar) != 0
               ? DT_OK
               : dt_invalid("%s cannot be 0", call->op->parameters[1].name);
}

static dt_status check_shrinking(const dt_call *call, const dt_typing *typing) {
    (void)typing;
    double lambd = dt_real_of(call, "lambd");
    return lambd >= 0 ? DT_OK : dt_invalid("lambd must be 0 or more, not %g", lambd);
}

#define OF_X(row, text) DT_OF_X(row, dt_floating_typing, text)
#define WITH(row, text, ...) DT_ROW(row, dt_floating_typing, text, DT_OPERAND("x"), __VA_ARGS__)

/* clang-format off */
static dt_expression_row rows[] = {
    /* ---- Smooth ---- */
    {WITH(softplus, "log(1 + exp(beta * x)) / beta, and x where beta * x is above the threshold.",
          DT_SETTING("beta", 1), DT_SETTING("threshold", 20)), .op.check_numbers = check_divisor,
     .value = "z = x * beta; where(z > threshold, x, log1p(exp(z)) / beta)",
     .gradients = {"z = x * beta; where(z > threshold, grad, grad * sigmoid(z))"}},
    {OF_X(logsigmoid, "log(sigmoid(x)), without overflow."),
     .value = "minimum(x, 0) - log1p(exp(-abs(x)))",
     .gradients = {"grad * sigmoid(-x)"}},
    {OF_X(mish, "x * tanh(softplus(x))."),
     .value = "x * tanh(log1p(exp(x)))",
     .gradients = {"gate = tanh(log1p(exp(x))); grad * (gate + x * sigmoid(x) * (1 - gate^2))"}},
    {OF_X(softsign, "x / (1 + |x|)."),
     .value = "x / (1 + abs(x))"},
    {DT_OF_X(tanhshrink, dt_floating_typing, "x - tanh(x)."),
     .value = "x - tanh(x)"},

    /* ---- Exponential below 0 ---- */
    {WITH(elu, "x above 0, and alpha * (exp(x) - 1) elsewhere.", DT_SETTING("alpha", 1)),
     DT_IN_PLACE,
     .value = "where(x <= 0, alpha * expm1(x), x)",
     .gradients = {"where(x > 0, grad, grad * alpha * exp(x))"}},
    {WITH(celu, "x above 0, and alpha * (exp(x / alpha) - 1) elsewhere.", DT_SETTING("alpha", 1)),
     DT_IN_PLACE, .op.check_numbers = check_divisor,
     .value = "where(x <= 0, alpha * expm1(x / alpha), x)",
     .gradients = {"where(x > 0, grad, grad * exp(x / alpha))"}},
    {OF_X(selu, "A scaled `elu` that keeps a mean of 0 and a variance of 1."), DT_IN_PLACE,
     .value = "1.050700987355480 * elu(x, 1.673263242354377)"},

    /* ---- Made of straight lines ---- */
    {WITH(leaky_relu, "x above 0, and negative_slope * x elsewhere.",
          DT_SETTING("negative_slope", 0.01)), DT_IN_PLACE,
     .value = "where(x > 0, x, x * negative_slope)",
     .gradients = {"where(x > 0, grad, grad * negative_slope)"}},
    {WITH(sloped_relu, NULL, DT_OPERAND("slope")),
     .value = "where(x > 0, x, x * slope)",
     .gradients = {"where(x > 0, grad, grad * slope)", "where(x > 0, 0, grad * x)"}},
    {DT_ROW(hardtanh, dt_numeric_typing, "Limits x to [min_val, max_val].",
            DT_OPERAND("x"), DT_SETTING("min_val", -1), DT_SETTING("max_val", 1)),
     DT_IN_PLACE, .op.check_numbers = check_range,
     .value = "clamp(x, min_val, max_val)",
     .gradients = {"where(x > min_val & x < max_val, grad, 0)"}},
    {DT_OF_X(relu6, dt_numeric_typing, "Limits x to [0, 6]."), DT_IN_PLACE,
     .value = "hardtanh(x, 0, 6)"},
    /* PyTorch's slope is float32's 1/6 in every dtype. */
    {OF_X(hardsigmoid, "relu6(x + 3) / 6."),
     .value = "clamp(x + 3, 0, 6) / 6",
     .gradients = {"where(x > -3 & x < 3, grad * 0.166666671633720, 0)"}},
    {OF_X(hardswish, "x * relu6(x + 3) / 6."),
     .value = "x * clamp(x + 3, 0, 6) / 6",
     .gradients = {"where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))"}},
    {DT_ROW(threshold, dt_numeric_typing, "x where it is above the threshold, and else the value.",
            DT_OPERAND("x"), DT_REAL("threshold"), DT_REAL("value")), DT_IN_PLACE,
     .value = "where(x <= threshold, value, x)"},
    {WITH(hardshrink, "0 where |x| <= lambd, and x elsewhere.", DT_SETTING("lambd", 0.5)),
     .value = "where(abs(x) <= lambd, 0, x)",
     .gradients = {"where(abs(x) > lambd, grad, 0)"}},
    {WITH(softshrink, "x moved towards 0 by lambd, but not past it.", DT_SETTING("lambd", 0.5)),
     .op.check_numbers = check_shrinking,
     .value = "x - clamp(x, -lambd, lambd)",
     .gradients = {"where(abs(x) > lambd, grad, 0)"}},
};
/* clang-format on */

DT_ELEMENTWISE_OPS("elementwise", rows)

/* ---- Those that know of dims ---- */

static dt_status glu(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int dim;
    DT_TRY(dt_check_floats(spec));
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), spec->ndim, &dim));
    int64_t half = spec->shape[dim] / 2;
    if (spec->shape[dim] % 2 != 0) {
        return dt_invalid("dim %d of shape %s has no halves; it needs an even size", dim,
                          dt_shape_text_of(spec).chars);
    }
    dt_chain c = {0};
    dt_operand x = dt_chain_reduce_partials(&c, call->arguments[0]);
    dt_operand first = dt_chain_widen(&c, dt_chain_slice(&c, x, dim, 0, half));
    dt_operand second = dt_chain_widen(&c, dt_chain_slice(&c, x, dim, half, 2 * half));
    dt_operand gated = DT_EVALUATE(&c, "first * sigmoid(second)", first, second);
    return dt_chain_end(&c, dt_chain_cast(&c, gated, spec->dtype), result);
}

static dt_status prelu(const dt_call *call, dt_tensor **result) {
    const dt_spec *x = dt_input(call, 0);
    const dt_spec *weight = dt_input(call, 1);
    int64_t count = dt_facts(weight)->numel;
    DT_TRY(dt_check_floats(x));
    if (weight->ndim > 1 || (count != 1 && (x->ndim < 2 || count != x->shape[1]))) {
        return dt_invalid("a weight of shape %s does not fit x of shape %s; it needs one slope, or "
                          "one for each channel, which is dim 1",
                          dt_shape_text_of(weight).chars, dt_shape_text_of(x).chars);
    }
    const int64_t shape[DT_MAX_DIMS] = {count, 1, 1, 1, 1, 1, 1};
    dt_chain c = {0};
    dt_operand slopes = dt_chain_reshape(&c, call->arguments[1], dt_max(x->ndim - 1, 0), shape);
    return dt_chain_end(&c, DT_DO(&c, "sloped_relu", call->arguments[0], slopes), result);
}

static dt_op along_dims[] = {
    {.name = "glu",
     .doc = "The first half of a dim, times the sigmoid of its second half.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_LAST_DIM),
     .compose = glu},
    {.name = "prelu",
     .doc = "`leaky_relu` with slopes that can be learned.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("x"), DT_TENSOR("weight", .doc = "one slope, or one for each entry of dim 1")),
     .compose = prelu},
};

DT_OPS("network", along_dims)
