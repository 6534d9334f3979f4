/* Element-wise composites that round, divide, blend, test, and work on bits or complex numbers. */
#include "ops/expression_rows.h"

/* ---- Dtype rules ---- */

/* float64 holds more integers exactly than float32 does. */
static dt_status testing(const dt_call *call, dt_typing *typing) {
    dt_dtype common = dt_promote_from(call, 0);
    common = dt_dtype_kind(common) < DT_KIND_FLOAT ? DT_FLOAT64 : common;
    return dt_resolve_dtypes(call, common, DT_BOOL, typing);
}

static dt_status bitwise(const dt_call *call, dt_typing *typing) {
    dt_dtype common = dt_promote_from(call, 0);
    if (dt_dtype_kind(common) > DT_KIND_INTEGER) {
        return dt_invalid("needs integers or bools, not %s", dt_dtype_name(common));
    }
    *typing = (dt_typing){common, common == DT_BOOL ? DT_UINT8 : common, common};
    return DT_OK;
}

/* The powers of 2 by which a narrow integer is shifted need not fit its own dtype. */
static dt_status shifting(const dt_call *call, dt_typing *typing) {
    DT_TRY(bitwise(call, typing));
    typing->math = DT_INT64;
    return typing->out == DT_BOOL ? dt_invalid("does not take bool; cast it with to() first")
                                  : DT_OK;
}

/* As for x ^ 2, a bool counts as an integer. */
static dt_status counting(const dt_call *call, dt_typing *typing) {
    dt_dtype common = dt_promote_from(call, 0);
    common = common == DT_BOOL ? DT_INT64 : common;
    return dt_resolve_dtypes(call, common, common, typing);
}

static dt_status joining_parts(const dt_call *call, dt_typing *typing) {
    if (dt_promote_from(call, 0) != DT_FLOAT32) {
        return dt_invalid("needs float32 parts, not %s; cast with to(\"float32\")",
                          dt_dtype_name(dt_promote_from(call, 0)));
    }
    bool is_kernel = call->op->kernel != NULL;
    *typing = (dt_typing){DT_FLOAT32, is_kernel ? DT_COMPLEX64 : DT_FLOAT32, DT_COMPLEX64};
    return DT_OK;
}

static dt_status taking_a_part(const dt_call *call, dt_typing *typing) {
    dt_dtype common = dt_promote_from(call, 0);
    return dt_resolve_dtypes(call, common, common == DT_COMPLEX64 ? DT_FLOAT32 : common, typing);
}

static dt_status taking_imag(const dt_call *call, dt_typing *typing) {
    DT_TRY(taking_a_part(call, typing));
    return typing->common == DT_COMPLEX64
               ? DT_OK
               : dt_invalid("needs complex64 values, not %s", dt_dtype_name(typing->common));
}

static dt_status taking_angle(const dt_call *call, dt_typing *typing) {
    DT_TRY(dt_floating_typing(call, typing));
    typing->out = typing->out == DT_COMPLEX64 ? DT_FLOAT32 : typing->out;
    return DT_OK;
}

static dt_status check_decimals(const dt_call *call, const dt_typing *typing) {
    return dt_dtype_kind(typing->out) < DT_KIND_FLOAT && dt_integer_of(call, "decimals") < 0
               ? dt_invalid("negative decimals need floats; cast with to(\"float64\") first")
               : DT_OK;
}

/* ---- The table ---- */

#define OF_X(row, rule, text) DT_OF_X(row, rule, text), DT_IN_PLACE
#define OF_X_AND_Y(row, rule, text) DT_OF_X_AND_Y(row, rule, text), DT_IN_PLACE
#define DIVISION(row, text) \
    OF_X_AND_Y(row, dt_numeric_typing, text), .op.check_numbers = dt_divisor_fits
#define FACTOR(name) DT_OPERAND(name, .keyword = true, .doc = "default 1")

/* clang-format off */
static dt_expression_row rows[] = {
    /* ---- Rounding ---- */
    {OF_X(ceil, dt_numeric_typing, "The smallest whole number that is not below x."),
     .value = "-floor(-x)",
     .gradients = {"0"}},
    {OF_X(trunc, dt_numeric_typing, "x rounded towards 0."), DT_ALSO("fix"),
     .value = "is_float ? copysign(floor(abs(x)), x) : clone(x)",
     .gradients = {"0"}},
    {OF_X(frac, dt_numeric_typing, "x - trunc(x), which has the sign of x."),
     .value = "x - trunc(x)",
     .gradients = {"grad"}},
    {DT_ROW(round, dt_numeric_typing,
            "The nearest multiple of 10^-decimals. A tie goes to the even one.",
            DT_OPERAND("x"), DT_INTEGER("decimals", .keyword = true)),
     DT_IN_PLACE, DT_ALSO("special.round"), .op.check_numbers = check_decimals,
     .value = "decimals < 0 ? round(x / 10^-decimals) * 10^-decimals : !is_float ? clone(x) :"
              "decimals > 0 ? round(x * 10^decimals) / 10^decimals : round_to_even(x)",
     .gradients = {"0"}},
    /* Floats from 1 / epsilon on have no fraction, so adding that rounds. */
    {DT_OF_X(round_to_even, dt_floating_typing, NULL),
     .value = "a = abs(x); where(a < 1 / epsilon, copysign(a + 1 / epsilon - 1 / epsilon, x), x)"},

    /* ---- Division ---- */
    {DT_OF_X_AND_Y(quotient, dt_numeric_typing, NULL),
     .op.formula = DT_FORMULA_quotient},
    {DIVISION(trunc_divide, NULL),
     .value = "is_float ? trunc(x / y) : quotient(x, y)",
     .gradients = {"0", "0"}},
    /* x / y could round up to a whole number, as 1 / 0.1 does to 10 where the remainder says 9. */
    {DIVISION(floor_divide, "x / y, rounded down. Integers stay integers."),
     .value = "rest = fmod(x, y); below = rest != 0 & (rest < 0) != (y < 0);"
              "is_float ? where(y == 0, x / y, copysign(round((x - rest) / y) - below, x / y))"
              "         : quotient(x, y) - below",
     .gradients = {"0", "0"}},
    {DIVISION(fmod, "The remainder with the sign of x."),
     .value = "is_float ? copysign(remainder(abs(x), abs(y)), x) : x - quotient(x, y) * y",
     .gradients = {"grad", "-grad * trunc(x / y)"}},

    /* ---- Signs and extremes ---- */
    {OF_X(sign, dt_promoted_typing, "1 above 0, -1 below, and otherwise 0."),
     .value = "where(x > 0, 1.0, where(x < 0, -1.0, 0.0))",
     .gradients = {"0"}},
    {OF_X(sgn, dt_promoted_typing, "x / abs(x), and 0 at 0. For real numbers it is `sign`."),
     .value = "is_complex ? where(x == 0, 0, x / abs(x)) : sign(x)"},
    {OF_X_AND_Y(copysign, dt_floating_typing, "The size of x with the sign of y."),
     .op.formula = DT_FORMULA_copysign,
     .gradients = {"grad * where(x == 0, 0, result / x)", "0"}},
    {OF_X_AND_Y(heaviside, dt_promoted_typing, "1 where x is above 0, 0 below, and y at 0."),
     .value = "where(x == 0, y, x > 0)"},
    {DT_OF_X_AND_Y(fmax, dt_promoted_typing, "The larger of each pair of elements. NaN loses."),
     .value = "where(x >= y | isnan(y), x, y)",
     .gradients = {"where(x == y, grad / 2, where(x > y | isnan(y), grad, 0))",
                   "where(x == y, grad / 2, where(x > y | isnan(y), 0, grad))"}},
    {DT_OF_X_AND_Y(fmin, dt_promoted_typing, "The smaller of each pair of elements. NaN loses."),
     .value = "where(x <= y | isnan(y), x, y)",
     .gradients = {"where(x == y, grad / 2, where(x < y | isnan(y), grad, 0))",
                   "where(x == y, grad / 2, where(x < y | isnan(y), 0, grad))"}},
    {DT_ROW(nan_to_num, dt_promoted_typing,
            "Replaces NaN and the infinities, by default with 0 and the dtype's finite extremes.",
            DT_OPERAND("x"), DT_SETTING("nan", 0), DT_SETTING("posinf", NAN),
            DT_SETTING("neginf", NAN)), DT_IN_PLACE,
     .value = "!is_float & !is_complex ? clone(x) : where(isnan(x), nan,"
              "  where(x >= inf, given(posinf) ? posinf : largest,"
              "  where(x <= -inf, given(neginf) ? neginf : -largest, x)))"},

    /* ---- Several operations with one rounding ---- */
    {OF_X(square, counting, "x * x."),
     .value = "x^2"},
    {DT_ROW(add_scaled, dt_promoted_typing, NULL,
            DT_OPERAND("x"), DT_OPERAND("y"), DT_OPERAND("alpha")), DT_IN_PLACE,
     .value = "x + alpha * y"},
    {DT_ROW(sub_scaled, dt_numeric_typing, NULL,
            DT_OPERAND("x"), DT_OPERAND("y"), DT_OPERAND("alpha")), DT_IN_PLACE,
     .value = "x - alpha * y"},
    {DT_ROW(rsub, dt_numeric_typing, "y - alpha * x.",
            DT_OPERAND("x"), DT_OPERAND("y"), FACTOR("alpha")),
     .value = "y - (given(alpha) ? alpha * x : x)"},
    {DT_ROW(addcmul, dt_numeric_typing, "x + value * a * b.",
            DT_OPERAND("x"), DT_OPERAND("a"), DT_OPERAND("b"), FACTOR("value")), DT_IN_PLACE,
     .value = "x + (given(value) ? value * a : a) * b"},
    {DT_ROW(addcdiv, dt_floating_typing, "x + value * a / b.",
            DT_OPERAND("x"), DT_OPERAND("a"), DT_OPERAND("b"), FACTOR("value")), DT_IN_PLACE,
     .value = "x + (given(value) ? value * a : a) / b"},
    {DT_ROW(lerp, dt_floating_typing, "x + weight * (y - x), which is exact at both ends.",
            DT_OPERAND("x"), DT_OPERAND("y"), DT_OPERAND("weight")), DT_IN_PLACE,
     .value = "span = y - x; where(abs(weight) < 0.5, x + weight * span, y - (1 - weight) * span)",
     .gradients = {"grad * (1 - weight)", "grad * weight", "grad * (y - x)"}},

    /* ---- Tests ---- */
    {DT_OF_X(isfinite, testing, "Which elements are neither infinite nor NaN, as bool."),
     .value = "x - x == 0"},
    {DT_OF_X(isinf, testing, "Which elements are infinite, as bool."),
     .value = "is_complex ? isinf(real(x)) | isinf(imag(x)) : abs(x) == inf"},
    {DT_OF_X(isposinf, testing, "Which elements are +infinity, as bool."),
     .value = "x >= inf"},
    {DT_OF_X(isneginf, testing, "Which elements are -infinity, as bool."),
     .value = "x <= -inf"},
    {DT_OF_X(isreal, testing, "Which elements have no imaginary part, as bool."),
     .value = "is_complex ? imag(x) == 0 : x == x | isnan(x)"},
    {DT_OF_X(signbit, testing, "Which elements have their sign bit set, as -0 does."),
     .value = "copysign(1, x) < 0"},
    {DT_ROW(isclose, testing, "Where |x - y| <= atol + rtol * |y|, as bool.",
            DT_OPERAND("x"), DT_OPERAND("y"), DT_SETTING("rtol", 1e-5), DT_SETTING("atol", 1e-8),
            DT_BOOLEAN("equal_nan", .keyword = true, .doc = "whether NaN is close to NaN")),
     .value = "gap = abs(x - y); close = x == y | gap < inf & gap <= atol + abs(rtol * y);"
              "equal_nan ? close | isnan(x) & isnan(y) : close"},
    {OF_X_AND_Y(logical_xor, dt_logical_typing, "Where just one is true or not 0, as bool."),
     .value = "x != y"},

    /* ---- Bits. Sums wrap around, so all follow from `bitwise_and` ---- */
    {OF_X_AND_Y(bitwise_and, bitwise, "The bits that both have."),
     .op.formula = DT_FORMULA_bitwise_and, .op.check_numbers = dt_numbers_fit},
    {OF_X_AND_Y(bitwise_or, bitwise, "The bits that either has."),
     .value = "x + y - bitwise_and(x, y)"},
    {OF_X_AND_Y(bitwise_xor, bitwise, "The bits that just one has."),
     .value = "x + y - 2 * bitwise_and(x, y)"},
    {OF_X(bitwise_not, dt_promoted_typing, "Flips every bit, or a bool."),
     .value = "is_bool ? !x : bitwise_xor(x, x * 0 - 1)"},
    {OF_X_AND_Y(bitwise_left_shift, shifting, "x times 2^y, less the bits that do not fit."),
     .value = "x * 2^y"},
    {OF_X_AND_Y(bitwise_right_shift, shifting, "x divided by 2^y, and rounded down."),
     .value = "where(y < 0 | y > 62, where(x < 0, -1, 0), floor_divide(x, 2^clamp(y, 0, 62)))"},

    /* ---- Complex numbers ---- */
    {DT_ROW(complex, joining_parts, "Joins real and imaginary parts into complex64.",
            DT_OPERAND("real"), DT_OPERAND("imag")),
     .op.formula = DT_FORMULA_from_parts},
    {DT_ROW(polar, joining_parts, "The complex64 numbers with these absolute values and angles.",
            DT_OPERAND("abs"), DT_OPERAND("angle")),
     .value = "complex(abs * cos(angle), abs * sin(angle))"},
    {DT_OF_X(real, taking_a_part, "A copy of the real parts."),
     .value = "is_complex ? x : clone(x)"},
    {DT_OF_X(imag, taking_imag, "A copy of the imaginary parts."),
     .op.formula = DT_FORMULA_imag},
    {DT_OF_X(conj, dt_promoted_typing, "A copy with the imaginary parts negated."),
     DT_ALSO("conj_physical"),
     .value = "is_complex ? complex(real(x), -imag(x)) : clone(x)"},
    {DT_OF_X(angle, taking_angle, "The angle of a complex number; pi for a negative real one."),
     .value = "is_complex ? atan2(imag(x), real(x)) : atan2(0, x)",
     .gradients = {"0"}},
};
/* clang-format on */

DT_ELEMENTWISE_OPS("elementwise", rows)

/* ---- One bound ---- */

/* As in PyTorch, an element that equals a number gets no gradient, and one that equals another
 * tensor's gets half. */
static dt_status bound(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    dt_operand limit = call->arguments[1];
    bool lower = call->op->reduction == DT_MAX;
    const char *extreme = lower ? "maximum" : "minimum";
    if (limit.tensor || dt_dtype_kind(dt_input(call, 0)->dtype) != DT_KIND_FLOAT) {
        return dt_chain_end(&c, DT_DO(&c, extreme, x, limit), result);
    }
    x = dt_chain_reduce_partials(&c, x);
    dt_operand inside = DT_DO(&c, lower ? "gt" : "lt", x, limit);
    dt_operand limited = DT_DO(&c, extreme, dt_chain_detach(&c, x), limit);
    return dt_chain_end(&c, DT_DO(&c, "where", inside, x, limited), result);
}

#define BOUND(op, limit, how, text)                                                       \
    {                                                                                     \
        .name = #op, .doc = (text),                                                       \
        .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_OPERAND(limit)), .compose = bound, \
        .reduction = (how), .in_place = true                                              \
    }

static dt_op bounds[] = {
    BOUND(clamp_min, "min", DT_MAX, "Raises the elements that are below `min` to it."),
    BOUND(clamp_max, "max", DT_MIN, "Lowers the elements that are above `max` to it."),
};

DT_OPS("elementwise", bounds)
