/* Matrix products. */
#include "ops/op.h"

static dt_status one_dtype(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    for (int i = 1; i < call->count; i++) {
        if (dt_input(call, i)->dtype != dtype) {
            return dt_invalid("the operands must have one dtype, not %s and %s; cast with to()",
                              dt_dtype_name(dtype), dt_dtype_name(dt_input(call, i)->dtype));
        }
    }
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return dtype == DT_BOOL ? dt_invalid("does not take bool; cast it with to() first") : DT_OK;
}

/* A vector counts as one row on the left, and as one column on the right. */
static dt_status matmul_signature(const dt_call *call, dt_text *text) {
    bool rows = dt_input(call, 0)->ndim > 1;
    bool columns = dt_input(call, 1)->ndim > 1;
    dt_text_add(text, "%s,%s->...%s%s", rows ? "...mk" : "k", columns ? "...kn" : "k",
                rows ? "m" : "", columns ? "n" : "");
    return DT_OK;
}

static void broadcast_batch(dt_array *matrices, const dt_array *out) {
    int64_t shape[DT_MAX_DIMS];
    for (int d = 0; d < out->ndim; d++) {
        int from_end = out->ndim - d;
        shape[d] = from_end <= 2 ? matrices->shape[matrices->ndim - from_end] : out->shape[d];
    }
    dt_array_broadcast(matrices, out->ndim, shape);
}

static dt_status matmul(dt_launch *work) {
    dt_array *a = &work->inputs[0];
    dt_array *b = &work->inputs[1];
    if (b->ndim == 1) {
        dt_array_insert_dim(b, 1);
        dt_array_insert_dim(&work->out, work->out.ndim);
    }
    if (a->ndim == 1) {
        dt_array_insert_dim(a, 0);
        dt_array_insert_dim(&work->out, work->out.ndim - 1);
    }
    broadcast_batch(a, &work->out);
    broadcast_batch(b, &work->out);
    return work->device->matmul(&work->out, a, b, work->call->count == 3 ? &work->inputs[2] : NULL);
}

static dt_status linear_signature(const dt_call *call, dt_text *text) {
    dt_text_add(text, "...k,nk%s->...n", call->count == 3 ? ",n" : "");
    return DT_OK;
}

static dt_status linear(dt_launch *work) {
    dt_array weight = work->inputs[1];
    for (int d = 0; d < 2; d++) {
        work->inputs[1].shape[d] = weight.shape[1 - d];
        work->inputs[1].stride[d] = weight.stride[1 - d];
    }
    return matmul(work);
}

static const dt_op rows[] = {
    {.name = "matmul",
     .inputs = 2,
     .self_contained = true,
     .signature = matmul_signature,
     .typing = one_dtype,
     .kernel = matmul,
     .passes = DT_LINEAR,
     .scales = 3},
    {.name = "linear",
     .inputs = 3,
     .optional = 1,
     .self_contained = true,
     .signature = linear_signature,
     .typing = one_dtype,
     .kernel = linear,
     .passes = DT_LINEAR,
     .scales = 3,
     .joins = 4},
};

const dt_family dt_product_ops = {"product", rows, DT_COUNT(rows)};
