/* Element-wise ops: arithmetic, functions, comparisons, selection and casts. */
#include "ops/derivative.h"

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

#define ROW(op, count, rule, ...)                                                \
    {                                                                            \
        .name = #op, .inputs = (count), .numbers = true, .self_contained = true, \
        .signature = broadcasting, .typing = (rule), __VA_ARGS__                 \
    }
#define MAP(op, count, rule, ...) \
    ROW(op, count, rule, .kernel = map, .formula = DT_FORMULA_##op, __VA_ARGS__)

static const dt_op rows[] = {
    /* The cast is first, for dt_cast. With the dtype unchanged it is a copy, so Partials pass. */
    {.name = "to",
     .inputs = 1,
     .signature = broadcasting,
     .typing = casting,
     .kernel = convert,
     .passes = DT_ANY_REDUCTION,
     .joins = 1,
     .exact = true},
    MAP(add, 2, promoted, .passes = DT_LINEAR, .joins = 3),
    MAP(sub, 2, numeric, .passes = DT_LINEAR, .joins = 3),
    MAP(mul, 2, promoted, .passes = DT_LINEAR, .scales = 3),
    MAP(div, 2, floating, .passes = DT_LINEAR, .scales = 1, .domain = "nonzero"),
    MAP(pow, 2, numeric, .check_numbers = exponent_fits, .domain = "positive"),
    MAP(remainder, 2, numeric, .check_numbers = divisor_fits, .domain = "nonzero"),
    MAP(maximum, 2, promoted, .check_numbers = numbers_fit, .passes = 1U << DT_MAX, .joins = 3,
        .exact = true),
    MAP(minimum, 2, promoted, .check_numbers = numbers_fit, .passes = 1U << DT_MIN, .joins = 3,
        .exact = true),
    MAP(neg, 1, numeric, .passes = DT_LINEAR, .joins = 1, .exact = true),
    MAP(abs, 1, magnitude, ),
    MAP(floor, 1, numeric, ),
    MAP(relu, 1, numeric, ),
    MAP(exp, 1, floating, ),
    MAP(log, 1, floating, .domain = "positive"),
    MAP(sqrt, 1, floating, .domain = "positive"),
    MAP(rsqrt, 1, floating, .domain = "positive"),
    MAP(sin, 1, floating, ),
    MAP(cos, 1, floating, ),
    MAP(tanh, 1, floating, ),
    MAP(erf, 1, floating, ),
    MAP(sigmoid, 1, floating, ),
    MAP(silu, 1, floating, ),
    ROW(gelu, 1, floating, .kernel = gelu, .formula = DT_FORMULA_gelu),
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
    MAP(clamp, 3, numeric, .check_numbers = numbers_fit),
    MAP(where, 3, choosing, .check_numbers = numbers_fit, .passes = DT_ANY_REDUCTION, .joins = 6,
        .exact = true),
    ROW(masked_fill, 3, masking, .kernel = masked_fill, .formula = DT_FORMULA_where,
        .check_numbers = numbers_fit, .passes = DT_ANY_REDUCTION, .joins = 5, .exact = true),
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
