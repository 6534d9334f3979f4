/* Element-wise ops: arithmetic, functions, comparisons, selection and casts. */
#include <math.h>

#include "ops/derivative.h"
#include "ops/steps.h"

static dt_status broadcasting(const dt_call *call, dt_text *text) {
    for (int i = 0; i < call->count; i++) {
        dt_text_add(text, i ? ",..." : "...");
    }
    dt_text_add(text, "->...");
    return DT_OK;
}

static dt_status map(dt_launch *work) {
    for (int i = 0; i < work->call->count; i++) {
        dt_array_broadcast(&work->inputs[i], work->out.ndim, work->out.shape);
    }
    return work->device->map(work->call->op->formula, work->math, &work->out, work->inputs);
}

/* ---- Dtype rules ---- */

/* As in PyTorch, 0-d tensors count only if they are of a higher kind than those with dims, and
 * numbers only if they are of a higher kind than both. */
static dt_dtype promote_from(const dt_call *call, int first) {
    static const dt_dtype of_number[] = {DT_BOOL, DT_INT64, DT_FLOAT32, DT_COMPLEX64};
    dt_dtype tiers[3] = {-1, -1, -1};
    for (int i = first; i < call->count; i++) {
        const dt_operand *operand = &call->operands[i];
        int tier = !operand->tensor ? 2 : operand->tensor->spec->ndim == 0;
        dt_dtype dtype =
            operand->tensor ? operand->tensor->spec->dtype : of_number[operand->scalar.kind];
        tiers[tier] = tiers[tier] < 0 ? dtype : dt_promote(tiers[tier], dtype);
    }
    dt_dtype result = -1;
    for (int tier = 0; tier < 3; tier++) {
        if (tiers[tier] >= 0 &&
            (result < 0 || dt_dtype_kind(tiers[tier]) > dt_dtype_kind(result))) {
            result = tiers[tier];
        }
    }
    return result;
}

static dt_status settle(const dt_call *call, dt_dtype common, dt_dtype out, dt_typing *typing) {
    enum {
        ALL = 1,
        INEXACT = 1,
        REAL = 0,
        FLOAT = 0,
        BOOL = 1
    };
    static const bool takes_complex[] = {
#define TAKES_COMPLEX(name, inputs, dtypes) dtypes,
        DT_FORMULAS(TAKES_COMPLEX)
#undef TAKES_COMPLEX
    };
    if (common == DT_COMPLEX64 && !takes_complex[call->op->formula]) {
        return dt_invalid("does not take complex64");
    }
    *typing = (dt_typing){common, dt_math_dtype(common), out};
    return DT_OK;
}

static dt_status promoted(const dt_call *call, dt_typing *typing) {
    dt_dtype common = promote_from(call, 0);
    return settle(call, common, common, typing);
}

static dt_status numeric(const dt_call *call, dt_typing *typing) {
    DT_TRY(promoted(call, typing));
    return typing->out == DT_BOOL ? dt_invalid("does not take bool; cast it with to() first")
                                  : DT_OK;
}

static dt_status magnitude(const dt_call *call, dt_typing *typing) {
    DT_TRY(numeric(call, typing));
    typing->out = typing->out == DT_COMPLEX64 ? DT_FLOAT32 : typing->out;
    return DT_OK;
}

static dt_status floating(const dt_call *call, dt_typing *typing) {
    dt_dtype common = promote_from(call, 0);
    common = dt_dtype_kind(common) < DT_KIND_FLOAT ? DT_FLOAT32 : common;
    return settle(call, common, common, typing);
}

static dt_status comparing(const dt_call *call, dt_typing *typing) {
    DT_TRY(settle(call, promote_from(call, 0), DT_BOOL, typing));
    /* An operand that did not count in the promotion may not fit: 300 is not the uint8 44. */
    for (int i = 0; dt_dtype_kind(typing->common) == DT_KIND_INTEGER && i < call->count; i++) {
        if (!call->operands[i].tensor || dt_input(call, i)->dtype > typing->common) {
            typing->math = DT_INT64;
        }
    }
    return DT_OK;
}

static dt_status logical(const dt_call *call, dt_typing *typing) {
    return settle(call, DT_BOOL, DT_BOOL, typing);
}

static dt_status check_condition(const dt_call *call, int index) {
    const dt_operand *condition = &call->operands[index];
    if (condition->tensor ? condition->tensor->spec->dtype != DT_BOOL
                          : condition->scalar.kind != DT_KIND_BOOL) {
        return dt_invalid("the condition must be bool; make one with x:ne(0)");
    }
    return DT_OK;
}

static dt_status choosing(const dt_call *call, dt_typing *typing) {
    DT_TRY(check_condition(call, 0));
    dt_dtype common = promote_from(call, 1);
    return settle(call, common, common, typing);
}

static dt_status masking(const dt_call *call, dt_typing *typing) {
    DT_TRY(check_condition(call, 1));
    if (!call->operands[0].tensor) {
        return dt_invalid("needs a tensor to fill");
    }
    return settle(call, dt_input(call, 0)->dtype, dt_input(call, 0)->dtype, typing);
}

/* Sums and products wrap around, as in PyTorch. Elsewhere a wrapped number would be wrong. */
static dt_status numbers_fit(const dt_call *call, const dt_typing *typing) {
    for (int i = 0; i < call->count; i++) {
        if (!call->operands[i].tensor) {
            DT_TRY(dt_scalar_check(call->operands[i].scalar, typing->common));
        }
    }
    return DT_OK;
}

static dt_status exponent_fits(const dt_call *call, const dt_typing *typing) {
    const dt_operand *exponent = &call->operands[1];
    if (!exponent->tensor && dt_dtype_kind(typing->common) == DT_KIND_INTEGER &&
        exponent->scalar.integer < 0) {
        return dt_invalid("integers have no negative powers; cast with to(\"float32\") first");
    }
    return numbers_fit(call, typing);
}

/* Checked here too, so that ranks with empty pieces fail with the others. */
static dt_status divisor_fits(const dt_call *call, const dt_typing *typing) {
    const dt_operand *divisor = &call->operands[1];
    if (!divisor->tensor && dt_dtype_kind(typing->common) == DT_KIND_INTEGER &&
        divisor->scalar.integer == 0) {
        return dt_invalid("integer division by zero");
    }
    return numbers_fit(call, typing);
}

/* ---- Rows that need more than a formula ---- */

static dt_status masked_fill(dt_launch *work) {
    dt_array kept = work->inputs[0];
    work->inputs[0] = work->inputs[1];
    work->inputs[1] = work->inputs[2];
    work->inputs[2] = kept;
    return map(work);
}

/* flag: use the tanh approximation */
static dt_status gelu(dt_launch *work) {
    dt_formula formula = work->call->attributes->flag ? DT_FORMULA_gelu_tanh : DT_FORMULA_gelu;
    return work->device->map(formula, work->math, &work->out, work->inputs);
}

/* flag: the dtype */
static dt_status casting(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = call->attributes->flag;
    *typing = (dt_typing){dtype, dtype, dtype};
    return dt_check_dtype(dtype);
}

static dt_status convert(dt_launch *work) {
    return work->device->copy(&work->out, work->inputs);
}

/* ---- Derivatives. X, Y and Z are the operands. ---- */

#define DO(name, ...) DT_DO(b->chain, name, __VA_ARGS__)
#define X (b->call->operands[0])
#define Y (b->call->operands[1])
#define Z (b->call->operands[2])
#define GRADIENT(index, value) (b->grads[index] = b->wanted[index] ? (value) : (dt_operand){0})
#define WHERE(mask) DO("where", mask, b->grad, dt_number(0))
#define EXCEPT_WHERE(mask) DO("where", mask, dt_number(0), b->grad)

#define UNARY(op, value)                      \
    static void derive_##op(dt_backward *b) { \
        b->grads[0] = value;                  \
    }
#define BINARY(op, of_x, of_y)                \
    static void derive_##op(dt_backward *b) { \
        GRADIENT(0, of_x);                    \
        GRADIENT(1, of_y);                    \
    }
#define TIMES(slope) DO("mul", b->grad, slope)
#define SCALED(value, factor) DO("mul", value, dt_number(factor))
#define SQUARE(value) DO("mul", value, value)

BINARY(add, b->grad, b->grad)
BINARY(sub, b->grad, DO("neg", b->grad))
BINARY(mul, TIMES(Y), TIMES(X))
BINARY(div, DO("div", b->grad, Y), TIMES(DO("neg", DO("div", DO("div", X, Y), Y))))

/* How often y goes into x. x / y could round up to a whole number, as 1 / 0.1 does to 10 where the
 * remainder says 9. Without the remainder, the quotient is as good as whole. */
static dt_operand whole_quotient(dt_backward *b) {
    dt_operand x = dt_chain_widen(b->chain, dt_chain_settle(b->chain, X));
    dt_operand y = dt_chain_widen(b->chain, dt_chain_settle(b->chain, Y));
    dt_operand multiple = DO("sub", x, DO("remainder", x, y));
    return DO("floor", DO("add", DO("div", multiple, y), dt_number(0.5)));
}

BINARY(remainder, b->grad, TIMES(DO("neg", whole_quotient(b))))

UNARY(neg, DO("neg", b->grad))
UNARY(abs, DO("sub", WHERE(DO("gt", X, dt_number(0))), WHERE(DO("lt", X, dt_number(0)))))
UNARY(floor, dt_chain_full(b->chain, b->grad.tensor->spec, dt_real(0)))
UNARY(relu, EXCEPT_WHERE(DO("le", b->result, dt_number(0))))
UNARY(exp, TIMES(b->result))
UNARY(log, DO("div", b->grad, X))
UNARY(sqrt, DO("div", b->grad, SCALED(b->result, 2)))
UNARY(rsqrt, TIMES(DO("mul", SQUARE(b->result), SCALED(b->result, -0.5))))
UNARY(sin, TIMES(DO("cos", X)))
UNARY(cos, TIMES(DO("neg", DO("sin", X))))
UNARY(tanh, TIMES(DO("sub", dt_number(1), SQUARE(b->result))))
UNARY(erf, TIMES(SCALED(DO("exp", DO("neg", SQUARE(X))), M_2_SQRTPI)))
UNARY(sigmoid, TIMES(DO("mul", b->result, DO("sub", dt_number(1), b->result))))
UNARY(silu, DO("silu_backward", b->grad, X))
UNARY(gelu, DO(b->call->attributes->flag ? "gelu_tanh_backward" : "gelu_backward", b->grad, X))

/* x^0 is flat in x, and 0^y in y, though the general formulas give NaN there. */
static void derive_pow(dt_backward *b) {
    dt_operand zero = dt_number(0);
    dt_dtype dtype = b->grad.tensor->spec->dtype;
    if (b->wanted[0] && !Y.tensor) {
        double power = dt_scalar_real(Y.scalar);
        b->grads[0] =
            power == 0 ? dt_chain_full(b->chain, b->grad.tensor->spec, dt_real(0))
                       : TIMES(SCALED(power == 2 ? X : DO("pow", X, dt_number(power - 1)), power));
    } else if (b->wanted[0]) {
        dt_operand power = dt_chain_cast(b->chain, Y, dtype);
        dt_operand slope = DO("mul", power, DO("pow", X, DO("sub", power, dt_number(1))));
        b->grads[0] = TIMES(DO("where", DO("eq", power, zero), zero, slope));
    }
    if (b->wanted[1]) {
        dt_operand base = dt_chain_cast(b->chain, X, dtype);
        double number = dt_scalar_real(X.scalar);
        dt_operand slope =
            DO("mul", b->result, X.tensor ? DO("log", base) : dt_number(log(number)));
        dt_operand flat = DO("logical_and", X.tensor ? DO("eq", X, zero) : dt_whole(number == 0),
                             DO("ge", Y, zero));
        b->grads[1] = TIMES(DO("where", flat, zero, slope));
    }
}

/* flag: a tie gives x the whole gradient, as in a clamp with one bound, and not half of it */
static void derive_extreme(dt_backward *b) {
    bool largest = b->call->op->formula == DT_FORMULA_maximum;
    dt_operand loses = DO(largest ? "lt" : "gt", X, Y);
    if (b->call->attributes->flag) {
        GRADIENT(0, EXCEPT_WHERE(loses));
        GRADIENT(1, WHERE(loses));
        return;
    }
    dt_operand shared = DO("where", DO("eq", X, Y), SCALED(b->grad, 0.5), b->grad);
    GRADIENT(0, DO("where", loses, dt_number(0), shared));
    GRADIENT(1, DO("where", DO(largest ? "gt" : "lt", X, Y), dt_number(0), shared));
}

static dt_operand is_below(dt_backward *b, dt_operand low, dt_operand high) {
    if (low.tensor || high.tensor) {
        return DO("lt", low, high);
    }
    return dt_whole(dt_scalar_real(low.scalar) < dt_scalar_real(high.scalar));
}

/* The gradient goes to the operand whose value was taken. Crossed bounds give the upper one. */
static void derive_clamp(dt_backward *b) {
    dt_operand under = is_below(b, X, Y);
    dt_operand over = is_below(b, Z, X);
    dt_operand crossed = b->wanted[1] || b->wanted[2] ? is_below(b, Z, Y) : dt_whole(0);
    GRADIENT(0, EXCEPT_WHERE(DO("logical_or", under, over)));
    GRADIENT(1, WHERE(DO("logical_and", under, DO("logical_not", crossed))));
    GRADIENT(2, WHERE(DO("logical_or", over, crossed)));
}

static void derive_where(dt_backward *b) {
    GRADIENT(1, WHERE(X));
    GRADIENT(2, EXCEPT_WHERE(X));
}

static void derive_masked_fill(dt_backward *b) {
    GRADIENT(0, EXCEPT_WHERE(Y));
    GRADIENT(2, WHERE(Y));
}

/* ---- The table ---- */

#define ROW(op, count, rule, ...)                                                \
    {                                                                            \
        .name = #op, .inputs = (count), .numbers = true, .self_contained = true, \
        .signature = broadcasting, .typing = (rule), __VA_ARGS__                 \
    }
#define MAP(op, count, rule, ...) \
    ROW(op, count, rule, .kernel = map, .formula = DT_FORMULA_##op, __VA_ARGS__)
#define SLOPE(op) MAP(op, 2, floating, .internal = true)
#define DERIVE(op, ...) .derivative = derive_##op, .saves = {__VA_ARGS__}

static const dt_op rows[] = {
    /* The cast is first, for dt_cast. With the dtype unchanged it is a copy, so Partials pass. */
    {.name = "to",
     .inputs = 1,
     .signature = broadcasting,
     .typing = casting,
     .kernel = convert,
     .passes = DT_ANY_REDUCTION,
     .joins = 1,
     .exact = true,
     .derivative = dt_pass_gradient,
     .any_precision = true},
    MAP(add, 2, promoted, .passes = DT_LINEAR, .joins = 3, DERIVE(add, 0)),
    MAP(sub, 2, numeric, .passes = DT_LINEAR, .joins = 3, DERIVE(sub, 0)),
    MAP(mul, 2, promoted, .passes = DT_LINEAR, .scales = 3, .multiplies = true, DERIVE(mul, 2, 1)),
    MAP(div, 2, floating, .domain = "nonzero", DERIVE(div, 2, 3)),
    MAP(pow, 2, numeric, .check_numbers = exponent_fits, .domain = "positive",
        DERIVE(pow, 3, 3 | DT_RESULT)),
    MAP(remainder, 2, numeric, .check_numbers = divisor_fits, .domain = "nonzero",
        DERIVE(remainder, 0, 3)),
    MAP(maximum, 2, promoted, .check_numbers = numbers_fit, .passes = 1U << DT_MAX, .joins = 3,
        .exact = true, DERIVE(extreme, 3, 3)),
    MAP(minimum, 2, promoted, .check_numbers = numbers_fit, .passes = 1U << DT_MIN, .joins = 3,
        .exact = true, DERIVE(extreme, 3, 3)),
    MAP(neg, 1, numeric, .passes = DT_LINEAR, .joins = 1, .exact = true, DERIVE(neg, 0)),
    MAP(abs, 1, magnitude, DERIVE(abs, 1)),
    MAP(floor, 1, numeric, DERIVE(floor, 0)),
    MAP(relu, 1, numeric, DERIVE(relu, DT_RESULT)),
    MAP(exp, 1, floating, DERIVE(exp, DT_RESULT)),
    MAP(log, 1, floating, .domain = "positive", DERIVE(log, 1)),
    MAP(sqrt, 1, floating, .domain = "positive", DERIVE(sqrt, DT_RESULT)),
    MAP(rsqrt, 1, floating, .domain = "positive", DERIVE(rsqrt, DT_RESULT)),
    MAP(sin, 1, floating, DERIVE(sin, 1)),
    MAP(cos, 1, floating, DERIVE(cos, 1)),
    MAP(tanh, 1, floating, DERIVE(tanh, DT_RESULT)),
    MAP(erf, 1, floating, DERIVE(erf, 1)),
    MAP(sigmoid, 1, floating, DERIVE(sigmoid, DT_RESULT)),
    MAP(silu, 1, floating, DERIVE(silu, 1)),
    ROW(gelu, 1, floating, .kernel = gelu, .formula = DT_FORMULA_gelu, DERIVE(gelu, 1)),
    SLOPE(silu_backward),
    SLOPE(gelu_backward),
    SLOPE(gelu_tanh_backward),
    MAP(eq, 2, comparing, ),
    MAP(ne, 2, comparing, ),
    MAP(lt, 2, comparing, ),
    MAP(le, 2, comparing, ),
    MAP(gt, 2, comparing, ),
    MAP(ge, 2, comparing, ),
    MAP(isnan, 1, comparing, ),
    MAP(logical_and, 2, logical, ),
    MAP(logical_or, 2, logical, ),
    MAP(logical_not, 1, logical, ),
    MAP(clamp, 3, numeric, .check_numbers = numbers_fit, DERIVE(clamp, 7, 7, 7)),
    MAP(where, 3, choosing, .check_numbers = numbers_fit, .passes = DT_ANY_REDUCTION, .joins = 6,
        .exact = true, DERIVE(where, 0, 1, 1)),
    ROW(masked_fill, 3, masking, .kernel = masked_fill, .formula = DT_FORMULA_where,
        .check_numbers = numbers_fit, .passes = DT_ANY_REDUCTION, .joins = 5, .exact = true,
        DERIVE(masked_fill, 2, 0, 2)),
};

const dt_family dt_elementwise_ops = {"elementwise", rows, DT_COUNT(rows)};

dt_status dt_cast(dt_tensor *tensor, dt_dtype dtype, dt_tensor **result) {
    if (tensor->spec->dtype == dtype) {
        *result = dt_tensor_retain(tensor);
        return DT_OK;
    }
    dt_call call = {
        .op = rows, .attributes = &(dt_attributes){.flag = dtype}, DT_OPERANDS(dt_of(tensor))};
    return dt_dispatch(&call, result);
}
