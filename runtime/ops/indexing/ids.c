/* Checking and shaping the operands of the ops on ids. */
#include "ops/indexing/ids.h"

dt_status dt_lookup_typing(const dt_call *call, dt_typing *typing) {
    DT_TRY(dt_moving_typing(call, typing));
    return dt_check_ids(dt_argument_of(call, "ids")->tensor->spec);
}

dt_status dt_check_source_dtype(const dt_spec *x, const dt_spec *source) {
    if (source->dtype != x->dtype) {
        return dt_invalid("the source must have the tensor's dtype, %s, not %s; cast with to()",
                          dt_dtype_name(x->dtype), dt_dtype_name(source->dtype));
    }
    return DT_OK;
}

dt_status dt_check_covers(const dt_spec *x, const dt_spec *ids, int free_dim) {
    bool fits = dt_max(x->ndim, 1) == dt_max(ids->ndim, 1);
    for (int d = 0; fits && d < dt_max(x->ndim, 1); d++) {
        fits = d == free_dim || (ids->ndim ? ids->shape[d] : 1) <= (x->ndim ? x->shape[d] : 1);
    }
    if (!fits) {
        return dt_invalid(
            "ids of shape %s do not fit a tensor of shape %s: they need as many dims, "
            "and no larger ones%s",
            dt_shape_text_of(ids).chars, dt_shape_text_of(x).chars,
            free_dim < 0 ? "" : " except the one that they index");
    }
    return DT_OK;
}

dt_operand dt_chain_covered(dt_chain *c, dt_operand x, const dt_spec *ids, int free_dim) {
    x = dt_chain_with_a_dim(c, x);
    for (int d = 0; x.tensor && d < x.tensor->spec->ndim; d++) {
        int64_t size = ids->ndim ? ids->shape[d] : 1;
        if (d != free_dim && size < x.tensor->spec->shape[d]) {
            x = dt_chain_slice(c, x, d, 0, size);
        }
    }
    return x;
}

dt_operand dt_chain_with_a_dim(dt_chain *c, dt_operand x) {
    int64_t one = 1;
    return x.tensor && x.tensor->spec->ndim == 0 ? dt_chain_reshape(c, x, 1, &one) : x;
}

dt_operand dt_chain_along(dt_chain *c, dt_operand vector, int dim, int64_t ndim) {
    for (int d = dim + 1; d < ndim; d++) {
        vector = DT_DO(c, "unsqueeze", vector, dt_whole(-1));
    }
    return vector;
}

dt_spec dt_vector_like(const dt_spec *like, int dim, int64_t size) {
    dt_spec draft = {
        .mesh = like->mesh, .device = like->device, .dtype = DT_INT64, .ndim = 1, .shape = {size}};
    dt_copy_cuts(&draft, 0, like, dim);
    return draft;
}

dt_operand dt_chain_scalar(dt_chain *c, dt_operand value, const dt_spec *like, dt_dtype dtype) {
    dt_spec draft = {.mesh = like->mesh, .device = like->device, .dtype = dtype};
    dt_operand zero = dt_chain_full(c, &draft, dt_integer(0));
    return DT_EVALUATE(c, "masked_fill(zero, !zero, value)", zero, value);
}

dt_operand dt_chain_wrap_ids(dt_chain *c, dt_operand ids, int64_t size) {
    if (c->status == DT_OK) {
        c->status = dt_check_ids(ids.tensor->spec);
    }
    ids = dt_chain_cast(c, dt_chain_reduce_partials(c, ids), DT_INT64);
    dt_operand n = dt_whole(size);
    return DT_EVALUATE(c, "where(ids < 0 & ids >= -n, ids + n, ids)", ids, n);
}
