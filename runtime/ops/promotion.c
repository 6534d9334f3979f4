/* The dtype rules that several families share. */
#include "ops/promotion.h"

#include "dispatch/steps.h"

dt_dtype dt_promote_from(const dt_call *call, int first) {
    static const dt_dtype of_number[] = {DT_BOOL, DT_INT64, DT_FLOAT32, DT_COMPLEX64};
    dt_dtype tiers[3] = {-1, -1, -1};
    for (int i = first; i < call->count; i++) {
        const dt_operand *operand = &call->arguments[i];
        if (!dt_has_operand(call, i)) {
            continue;
        }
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

dt_status dt_resolve_dtypes(const dt_call *call, dt_dtype common, dt_dtype out, dt_typing *typing) {
    enum {
        ALL = 1,
        INEXACT = 1,
        REAL = 0,
        FLOAT = 0,
        INTEGER = 0,
        COMPLEX = 1,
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

dt_status dt_promoted_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype common = dt_promote_from(call, 0);
    return dt_resolve_dtypes(call, common, common, typing);
}

dt_status dt_numeric_typing(const dt_call *call, dt_typing *typing) {
    DT_TRY(dt_promoted_typing(call, typing));
    return typing->out == DT_BOOL ? dt_invalid("does not take bool; cast it with to() first")
                                  : DT_OK;
}

dt_status dt_floating_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype common = dt_promote_from(call, 0);
    common = dt_dtype_kind(common) < DT_KIND_FLOAT ? DT_FLOAT32 : common;
    return dt_resolve_dtypes(call, common, common, typing);
}

dt_status dt_logical_typing(const dt_call *call, dt_typing *typing) {
    return dt_resolve_dtypes(call, DT_BOOL, DT_BOOL, typing);
}

dt_status dt_check_float_dtype(dt_dtype dtype) {
    return dt_check_floats(&(dt_spec){.dtype = dtype});
}

dt_status dt_numbers_fit(const dt_call *call, const dt_typing *typing) {
    for (int i = 0; i < call->count; i++) {
        if (!call->arguments[i].tensor && dt_has_operand(call, i)) {
            DT_TRY(dt_scalar_check(call->arguments[i].scalar, typing->common));
        }
    }
    return DT_OK;
}

dt_status dt_divisor_fits(const dt_call *call, const dt_typing *typing) {
    const dt_operand *divisor = &call->arguments[1];
    if (!divisor->tensor && dt_dtype_kind(typing->common) == DT_KIND_INTEGER &&
        divisor->scalar.integer == 0) {
        return dt_invalid("integer division by zero");
    }
    return dt_numbers_fit(call, typing);
}
