/* A view of the sliding windows along a dim. */
#include <inttypes.h>

#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"

/* Of a tensor whose dim is whole. A 0-d tensor has one window, with no dim to count it. */
static dt_status view_windows(const dt_tensor *base, int dim, int64_t size, int64_t step,
                              dt_tensor **result) {
    dt_spec draft = *base->spec;
    int last = (int)draft.ndim++;
    draft.shape[dim] = (draft.shape[dim] - size) / step + 1;
    draft.shape[last] = size;
    const dt_spec *spec;
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_alias(base, spec, result));
    dt_tensor *view = *result;
    step = draft.shape[dim] > 1 ? step : 1; /* one that is never taken may be huge */
    view->stride[dim] *= step;
    view->global_stride[dim] *= step;
    view->stride[last] = last ? base->stride[dim] : 1;
    view->global_stride[last] = last ? base->global_stride[dim] : 1;
    dt_tensor_mix_identity(view, dt_mix(dt_facts(spec)->entry.hash, step * DT_MAX_DIMS + dim));
    return DT_OK;
}

static dt_status windows(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int64_t size = dt_integer_of(call, "size");
    int64_t step = dt_integer_of(call, "step");
    int dim;
    DT_TRY(dt_named_dim(spec, call, &dim));
    int64_t length = spec->ndim ? spec->shape[dim] : 1;
    if (size < 0 || size > length || step < 1) {
        return dt_invalid("needs a size from 0 to %" PRId64 " and a positive step, not %" PRId64
                          " and %" PRId64,
                          length, size, step);
    }
    if (spec->ndim == DT_MAX_DIMS) {
        return dt_invalid("the result would have more than %d dims", DT_MAX_DIMS);
    }
    dt_chain c = {0};
    dt_tensor *made = NULL;
    dt_operand whole = call->arguments[0];
    if (dt_axes_cutting(spec, dim)) {
        dt_spec draft = dt_spec_gathered(spec, dim);
        DT_TRY(dt_spec_intern(&draft, &spec));
        whole = dt_chain_adopt(&c, dt_tensor_mirror(whole.tensor, spec, &made), &made);
    }
    dt_status status = whole.tensor ? view_windows(whole.tensor, dim, size, step, &made) : c.status;
    return dt_chain_end(&c, dt_chain_adopt(&c, status, &made), result);
}

/* Each element gets the sum over the windows that hold it, which those of its index tell. */
static void derive_windows(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_spec *spec = b->specs[0];
    if (spec->ndim == 0) {
        b->grads[0] = DT_DO(c, "sum", b->grad);
        return;
    }
    int dim = (int)((dt_integer_of(b->call, "dim") + spec->ndim) % spec->ndim);
    dt_spec line = dt_spec_replicated(spec, ~0U);
    memset(line.shape, 0, sizeof line.shape);
    line.ndim = 1;
    line.shape[0] = spec->shape[dim];
    dt_operand ids = DT_DO(c, "sliding_windows", dt_chain_arange(c, &line, 0, 0, 1), dt_whole(0),
                           b->call->arguments[2], b->call->arguments[3]);
    int64_t order[DT_MAX_DIMS];
    for (int d = 0; d <= spec->ndim; d++) {
        order[d] = d <= dim ? d : d == dim + 1 ? spec->ndim : d - 1;
    }
    dt_operand values = DT_DO(c, "permute", b->grad, dt_list(spec->ndim + 1, order));
    dt_operand outline = dt_chain_outline(c, spec, dim, spec->shape[dim]);
    b->grads[0] = DT_DO(c, "put_sums", values, DT_DO(c, "contiguous", ids), outline, dt_whole(dim));
}

static dt_op rows[] = {
    {.name = "sliding_windows",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("dim"), DT_INTEGER("size"), DT_INTEGER("step")),
     .compose = windows,
     .derivative = derive_windows},
};

DT_OPS("shape", rows)
