/* Matrix products. */
#include "base/context.h"
#include "ops/derivative.h"
#include "ops/scaled_product.h"

static dt_status refuse_dtypes(dt_dtype a, dt_dtype b) {
    return dt_invalid("the operands must have one dtype, not %s and %s; cast with to()",
                      dt_dtype_name(a), dt_dtype_name(b));
}

static bool is_scaled(const dt_call *call) {
    return call->count == 2 && dt_needs_scaling(dt_input(call, 0)->dtype, dt_input(call, 1)->dtype);
}

static dt_status one_dtype(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = is_scaled(call) ? DT_FLOAT32 : dt_input(call, 0)->dtype;
    for (int i = 1; !is_scaled(call) && i < call->count; i++) {
        if (dt_input(call, i)->dtype != dtype) {
            return refuse_dtypes(dtype, dt_input(call, i)->dtype);
        }
    }
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return dtype == DT_BOOL ? dt_invalid("does not take bool; cast it with to() first") : DT_OK;
}

/* Checked at every call, since decisions are cached. */
static dt_status scaled_only_in_backward(const dt_call *call, const dt_typing *typing) {
    (void)typing;
    return is_scaled(call) && dt_context.backward_depth == 0
               ? refuse_dtypes(dt_input(call, 0)->dtype, dt_input(call, 1)->dtype)
               : DT_OK;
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
    if (work->inputs[0].dtype != work->inputs[1].dtype) {
        return dt_scaled_product(work, matmul);
    }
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

static void transpose(dt_array *matrix) {
    dt_array given = *matrix;
    for (int d = 0; d < 2; d++) {
        matrix->shape[d] = given.shape[1 - d];
        matrix->stride[d] = given.stride[1 - d];
    }
}

static dt_status linear(dt_launch *work) {
    transpose(&work->inputs[1]);
    return matmul(work);
}

/* "abm,abn->mn": the sum of outer products that a weight's gradient is. Flattening the leading dims
 * first would gather those that are cut unevenly, or on two axes. */
static dt_status contract_signature(const dt_call *call, dt_text *text) {
    dt_text leading = {""};
    dt_add_factors(&leading, 'a', (int)dt_input(call, 0)->ndim - 1);
    dt_text_add(text, "%sm,%sn->mn", leading.chars, leading.chars);
    return DT_OK;
}

/* Merges the leading dims. If their strides do not allow that, *copy gets a block to release. */
static dt_status as_matrix(const dt_device *device, dt_array *array, void **copy, size_t *bytes) {
    int last = array->ndim - 1;
    int64_t rows = 1;
    int64_t step = array->shape[last];
    bool even = true;
    for (int d = last - 1; d >= 0; d--) {
        step = rows == 1 && array->shape[d] > 1 ? array->stride[d] : step;
        even = even && (array->shape[d] == 1 || array->stride[d] == step * rows);
        rows *= array->shape[d];
    }
    *bytes = (size_t)(rows * array->shape[last] * dt_dtype_size(array->dtype));
    if (!even && *bytes > 0) {
        dt_array source = *array;
        DT_TRY(device->allocate(*bytes, copy));
        array->data = *copy;
        dt_dense_strides(array->ndim, array->shape, array->stride);
        DT_TRY(device->copy(array, &source));
        step = array->shape[last];
    }
    *array = (dt_array){.data = array->data,
                        .dtype = array->dtype,
                        .ndim = 2,
                        .shape = {rows, array->shape[last]},
                        .stride = {step, array->stride[last]}};
    return DT_OK;
}

static dt_status contract(dt_launch *work) {
    if (work->inputs[0].dtype != work->inputs[1].dtype) {
        return dt_scaled_product(work, contract);
    }
    void *copies[2] = {NULL, NULL};
    size_t bytes[2] = {0, 0};
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && i < 2; i++) {
        status = as_matrix(work->device, &work->inputs[i], &copies[i], &bytes[i]);
    }
    if (status == DT_OK) {
        transpose(&work->inputs[0]);
        status = work->device->matmul(&work->out, &work->inputs[0], &work->inputs[1], NULL);
    }
    for (int i = 0; i < 2; i++) {
        if (copies[i]) {
            work->device->release(copies[i], bytes[i]);
        }
    }
    return status;
}

static void derive_matmul(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand left = b->call->operands[0];
    dt_operand right = b->call->operands[1];
    dt_operand grad = b->grad;
    bool is_row = b->specs[0]->ndim == 1;
    bool is_column = b->specs[1]->ndim == 1;
    if (is_column) {
        grad = DT_DO_WITH(c, "unsqueeze", DT_INTS(-1), grad);
    }
    if (is_row) {
        grad = DT_DO_WITH(c, "unsqueeze", DT_INTS(-2), grad);
    }
    if (b->wanted[0]) {
        right = is_column ? DT_DO_WITH(c, "unsqueeze", DT_INTS(0), right)
                          : DT_DO_WITH(c, "transpose", DT_INTS(-1, -2), right);
        b->grads[0] = DT_DO_WIDE(c, "matmul", NULL, grad, right);
    }
    if (b->wanted[1]) {
        left = is_row ? DT_DO_WITH(c, "unsqueeze", DT_INTS(0), left) : left;
        dt_operand product =
            b->specs[1]->ndim <= 2
                ? DT_DO_WIDE(c, "contract", NULL, left, grad)
                : DT_DO_WIDE(c, "matmul", NULL, DT_DO_WITH(c, "transpose", DT_INTS(-1, -2), left),
                             grad);
        b->grads[1] = is_column ? DT_DO_WITH(c, "squeeze", DT_INTS(1), product) : product;
    }
}

static void derive_linear(dt_backward *b) {
    const dt_attributes *scatter = b->call->attributes;
    if (scatter->count == 2) { /* both products need the gradient whole, so gather it once */
        dt_spec whole = dt_spec_replicated(b->grad.tensor->spec, 1U << scatter->ints[0]);
        b->grad = dt_chain_move(b->chain, b->grad, &whole);
    }
    if (b->wanted[0]) {
        b->grads[0] = DT_DO_WIDE(b->chain, "matmul", NULL, b->grad, b->call->operands[1]);
    }
    if (b->wanted[1]) {
        b->grads[1] = DT_DO_WIDE(b->chain, "contract", NULL, b->grad, b->call->operands[0]);
    }
    if (b->call->count == 3) {
        b->grads[2] = b->grad;
    }
}

static const dt_op rows[] = {
    {.name = "matmul",
     .inputs = 2,
     .self_contained = true,
     .signature = matmul_signature,
     .typing = one_dtype,
     .check_numbers = scaled_only_in_backward,
     .kernel = matmul,
     .passes = DT_LINEAR,
     .scales = 3,
     .multiplies = true,
     .derivative = derive_matmul,
     .mixes_float16 = true,
     .saves = {2, 1}},
    {.name = "linear",
     .inputs = 3,
     .optional = 1,
     .self_contained = true,
     .signature = linear_signature,
     .typing = one_dtype,
     .check_numbers = scaled_only_in_backward,
     .kernel = linear,
     .passes = DT_LINEAR,
     .scales = 3,
     .multiplies = true,
     .joins = 4,
     .scatters = true,
     .derivative = derive_linear,
     .mixes_float16 = true,
     .saves = {2, 1, 0}},
    {.name = "contract",
     .internal = true,
     .inputs = 2,
     .signature = contract_signature,
     .typing = one_dtype,
     .kernel = contract},
};

const dt_family dt_product_ops = {"product", rows, DT_COUNT(rows)};
