/* Copies of a tensor, in its own layout or in another. */
#include "dispatch/derivative.h"
#include "dispatch/redistribute.h"
#include "tensor/identity.h"
#include "tensor/transfer.h"

static dt_status clone_tensor(const dt_call *call, dt_tensor **result) {
    return dt_tensor_move(call->arguments[0].tensor, dt_input(call, 0), true, result);
}

static dt_status redistribute(const dt_call *call, dt_tensor **result) {
    return dt_convert(call->arguments[0].tensor, call->goal, !dt_integer_of(call, "async"), result);
}

/* The gradient goes back the same way. If it is Partial, that waits for the source's other uses,
 * so that they share one reduction. */
static void derive_redistribute(dt_backward *b) {
    const dt_spec *source = b->specs[0];
    const dt_spec *grad = b->grad.tensor->spec;
    const dt_operand *dtype = dt_argument_of(b->call, "backward_dtype");
    dt_spec layout = dt_spec_reduced(source);
    layout.dtype = dt_is_given(dtype) ? (dt_dtype)dtype->scalar.integer : grad->dtype;
    bool may_wait = !dt_is_given(dtype) && grad->mesh == source->mesh;
    b->grads[0] = may_wait && dt_axes_of_kind(grad, DT_PARTIAL)
                      ? b->grad
                      : dt_chain_move(b->chain, b->grad, &layout);
}

/* x's value, on the mirror that it has been gathered into: see tensor/unit.h. */
static dt_status unshard(const dt_call *call, dt_tensor **result) {
    const dt_tensor *x = call->arguments[0].tensor;
    const dt_tensor *copy = call->arguments[1].tensor;
    DT_TRY(dt_tensor_alias(copy, copy->spec, result));
    dt_tensor_set_identity(*result, copy->spec->dtype == x->spec->dtype
                                        ? dt_tensor_identity(x)
                                        : dt_identity_with(x, (uint64_t)copy->spec->dtype));
    (*result)->rewrites = x->rewrites;
    return DT_OK;
}

/* Decided by the global strides, so that the result is a copy in every layout or in none. */
static dt_status contiguous(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    if (!dt_is_dense((int)spec->ndim, spec->shape, call->arguments[0].tensor->global_stride)) {
        return clone_tensor(call, result);
    }
    *result = dt_tensor_retain(call->arguments[0].tensor);
    return DT_OK;
}

#define COPY(op, body, derive, text, ...)                                                        \
    {                                                                                            \
        .name = #op, .doc = (text), .parameters = DT_PARAMETERS(__VA_ARGS__), .compose = (body), \
        .derivative = (derive), .any_precision = true                                            \
    }
#define BACKWARD_DTYPE DT_DTYPE("backward_dtype", .hidden = true, .initial = NAN)

static dt_op rows[] = {
    COPY(clone, clone_tensor, dt_pass_gradient, "A copy with its own memory, in the same layout.",
         DT_TENSOR("x")),
    COPY(contiguous, contiguous, dt_pass_gradient,
         "A view of x if its strides are row-major, otherwise a copy whose strides are.",
         DT_TENSOR("x")),
    COPY(redistribute, redistribute, derive_redistribute, NULL, DT_TENSOR("x"), BACKWARD_DTYPE,
         DT_BOOLEAN("async", .hidden = true)),
    COPY(unshard, unshard, derive_redistribute, NULL, DT_TENSOR("x"), DT_TENSOR("copy"),
         BACKWARD_DTYPE),
};

DT_OPS("shape", rows)
