/* Matrix products. */
#include "base/context.h"
#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/products/scaled_product.h"

static dt_status refuse_dtypes(dt_dtype a, dt_dtype b) {
    return dt_invalid("the operands must have one dtype, not %s and %s; cast with to()",
                      dt_dtype_name(a), dt_dtype_name(b));
}

static const dt_tensor *bias_of(const dt_call *call) {
    return call->count > 2 ? call->arguments[2].tensor : NULL;
}

static bool is_scaled(const dt_call *call) {
    return !bias_of(call) && dt_needs_scaling(dt_input(call, 0)->dtype, dt_input(call, 1)->dtype);
}

static dt_status one_dtype(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = is_scaled(call) ? DT_FLOAT32 : dt_input(call, 0)->dtype;
    for (int i = 1; !is_scaled(call) && i < (bias_of(call) ? 3 : 2); i++) {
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
    int64_t shape[DT_MAX_DIMS] = {0};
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
        dt_array_insert_dim(work->results, work->results->ndim);
    }
    if (a->ndim == 1) {
        dt_array_insert_dim(a, 0);
        dt_array_insert_dim(work->results, work->results->ndim - 1);
    }
    broadcast_batch(a, work->results);
    broadcast_batch(b, work->results);
    return work->device->matmul(work->results, a, b, bias_of(work->call) ? &work->inputs[2] : NULL);
}

static void transpose(dt_array *matrix) {
    dt_array given = *matrix;
    for (int d = 0; d < 2; d++) {
        matrix->shape[d] = given.shape[1 - d];
        matrix->stride[d] = given.stride[1 - d];
    }
}

/* A vector as the weight gives one feature, with no dim for it. */
static dt_status linear_signature(const dt_call *call, dt_text *text) {
    bool is_vector = dt_input(call, 1)->ndim == 1;
    dt_text_add(text, is_vector ? "...k,k,->..." : "...k,nk,n->...n");
    return is_vector && bias_of(call)
               ? dt_invalid("with a bias, the weight must be a matrix, of shape [out, in]")
               : DT_OK;
}

static dt_status linear(dt_launch *work) {
    if (work->inputs[1].ndim == 2) {
        transpose(&work->inputs[1]);
    }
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
        status = work->device->matmul(work->results, &work->inputs[0], &work->inputs[1], NULL);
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
    dt_operand left = b->call->arguments[0];
    dt_operand right = b->call->arguments[1];
    dt_operand grad = b->grad;
    bool is_row = b->specs[0]->ndim == 1;
    bool is_column = b->specs[1]->ndim == 1;
    if (is_column) {
        grad = DT_DO(c, "unsqueeze", grad, dt_whole(-1));
    }
    if (is_row) {
        grad = DT_DO(c, "unsqueeze", grad, dt_whole(-2));
    }
    if (b->wanted[0]) {
        right =
            is_column ? DT_DO(c, "unsqueeze", right, dt_whole(0)) : dt_chain_transpose(c, right);
        b->grads[0] = DT_DO_WIDE(c, "matmul", grad, right);
    }
    if (b->wanted[1]) {
        left = is_row ? DT_DO(c, "unsqueeze", left, dt_whole(0)) : left;
        dt_operand product = b->specs[1]->ndim <= 2
                                 ? DT_DO_WIDE(c, "contract", left, grad)
                                 : DT_DO_WIDE(c, "matmul", dt_chain_transpose(c, left), grad);
        b->grads[1] = is_column ? DT_DO(c, "squeeze", product, dt_whole(1)) : product;
    }
}

static void derive_linear(dt_backward *b) {
    if (b->specs[1]->ndim == 1) {
        derive_matmul(b);
        return;
    }
    const dt_operand *axis = dt_argument_of(b->call, "scatter_axis");
    if (dt_is_given(axis)) { /* both products need the gradient whole, so gather it once */
        dt_spec whole = dt_spec_replicated(b->grad.tensor->spec, 1U << axis->scalar.integer);
        b->grad = dt_chain_move(b->chain, b->grad, &whole);
    }
    if (b->wanted[0]) {
        b->grads[0] = DT_DO_WIDE(b->chain, "matmul", b->grad, b->call->arguments[1]);
    }
    if (b->wanted[1]) {
        b->grads[1] = DT_DO_WIDE(b->chain, "contract", b->grad, b->call->arguments[0]);
    }
    if (b->wanted[2]) {
        b->grads[2] = b->grad;
    }
}

/* Two for each element of the result and each term of its sum. */
static double product_flops(const dt_launch *work) {
    const dt_array *a = work->inputs;
    return 2 * (double)dt_product(work->results->ndim, work->results->shape) *
           (double)a->shape[a->ndim - 1];
}

static double contract_flops(const dt_launch *work) {
    return 2 * (double)dt_product(work->inputs->ndim, work->inputs->shape) *
           (double)work->results->shape[1];
}

static unsigned product_sides(const dt_launch *work) {
    return work->inputs[0].dtype == work->inputs[1].dtype ? DT_EPILOGUE : 0; /* unless scaled */
}

#define PRODUCT                                                                                   \
    .typing = one_dtype, .check_numbers = scaled_only_in_backward, .flops = product_flops,        \
    .passes = DT_LINEAR, .scales = 3, .multiplies = true, .mixes_float16 = true, .saves = {2, 1}, \
    .sides = product_sides

static dt_op rows[] = {
    {.name = "matmul",
     .doc = "The matrix product: batched, with broadcasting. A vector counts as a row on the left "
            "and a column on the right.",
     .parameters = DT_PARAMETERS(DT_TENSOR("a"), DT_TENSOR("b")),
     .write_signature = matmul_signature,
     .kernel = matmul,
     .derivative = derive_matmul,
     PRODUCT},
    {.name = "linear",
     .doc = "x times the transpose of `weight`, plus `bias`.",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("x", .doc = "[..., in]"), DT_TENSOR("weight", .doc = "[out, in]"),
                       DT_TENSOR("bias", .optional = true, .doc = "[out]"),
                       DT_INTEGER("scatter_axis", .hidden = true, .initial = NAN),
                       DT_INTEGER("scatter_dim", .hidden = true),
                       DT_DTYPE("reduce_dtype", .hidden = true, .initial = NAN)),
     .write_signature = linear_signature,
     .kernel = linear,
     .joins = 4,
     .derivative = derive_linear,
     PRODUCT},
    {.name = "contract",
     .parameters = DT_PARAMETERS(DT_TENSOR("a"), DT_TENSOR("b")),
     .write_signature = contract_signature,
     .typing = one_dtype,
     .flops = contract_flops,
     .kernel = contract,
     .sides = product_sides},
};

DT_OPS("product", rows)
