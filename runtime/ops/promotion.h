/* The dtype rules that several families share, and their checks of operands that are numbers. */
#ifndef DT_OPS_PROMOTION_H
#define DT_OPS_PROMOTION_H

#include "dispatch/op.h"

static inline bool dt_has_operand(const dt_call *call, int position) {
    return dt_is_operand(&call->op->parameters[position]) &&
           dt_is_given(&call->arguments[position]);
}

/* What the operands from a position on promote to. As in PyTorch, 0-d tensors count only if they
 * are of a higher kind than those with dims, and numbers only if they are of a higher kind than
 * both. */
dt_dtype dt_promote_from(const dt_call *call, int first);

/* Fills `typing`, unless the row's formula lacks that dtype. */
dt_status dt_resolve_dtypes(const dt_call *call, dt_dtype common, dt_dtype out, dt_typing *typing);

dt_status dt_promoted_typing(const dt_call *call, dt_typing *typing);
dt_status dt_numeric_typing(const dt_call *call, dt_typing *typing);  /* refuses bool */
dt_status dt_floating_typing(const dt_call *call, dt_typing *typing); /* integers become float32 */
dt_status dt_logical_typing(const dt_call *call, dt_typing *typing);  /* all become bool */

/* The option with which a reduction or a scan is given its dtype, and the dtype that a call asks
 * for with it. */
#define DT_RESULT_DTYPE \
    DT_DTYPE("dtype", .keyword = true, .initial = NAN, .doc = "to which x is first cast")

static inline dt_dtype dt_dtype_of(const dt_call *call, dt_dtype otherwise) {
    const dt_operand *dtype = dt_argument_of(call, "dtype");
    return dtype && dt_is_given(dtype) ? (dt_dtype)dtype->scalar.integer : otherwise;
}

/* That of a sum or product of x, in which integers and bools become int64. */
static inline dt_dtype dt_sum_dtype(const dt_call *call) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    return dt_dtype_of(call, dt_dtype_kind(dtype) < DT_KIND_FLOAT ? DT_INT64 : dtype);
}

dt_status dt_check_float_dtype(dt_dtype dtype);

/* Sums and products wrap around, as in PyTorch. Elsewhere a wrapped number would be wrong. */
dt_status dt_numbers_fit(const dt_call *call, const dt_typing *typing);

/* The device refuses an integer divisor of 0 too, but ranks with empty pieces must also fail. */
dt_status dt_divisor_fits(const dt_call *call, const dt_typing *typing);

#endif
