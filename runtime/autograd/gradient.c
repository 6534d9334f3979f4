/* Fitting gradients to tensors, and calling derivatives. */
#include "autograd/gradient.h"

#include <stdlib.h>

#include "base/context.h"
#include "dispatch/derivative.h"
#include "dispatch/redistribute.h"

dt_operand dt_gradient_widen(dt_chain *c, dt_operand grad) {
    if (!grad.tensor || !dt_is_half(grad.tensor->spec->dtype)) {
        return grad;
    }
    dt_spec wide = *grad.tensor->spec;
    wide.dtype = DT_FLOAT32;
    return dt_chain_move(c, grad, &wide);
}

/* Where the other gradient is Partial, one that is replicated becomes a term too, for nothing.
 * Otherwise their sum would be reduced at once. */
static dt_operand as_terms(dt_chain *c, dt_operand grad, const dt_spec *other) {
    dt_spec terms = *grad.tensor->spec;
    for (int axis = 0; axis < dt_spec_axes(&terms); axis++) {
        if (terms.placements[axis].kind == DT_REPLICATE &&
            other->placements[axis].kind == DT_PARTIAL) {
            terms.placements[axis] = other->placements[axis];
        }
    }
    return dt_chain_move(c, grad, &terms);
}

/* One wide operand makes the sum wide, so the other needs no copy. But a Partial of a half type
 * would be reduced at each addition. */
dt_operand dt_gradient_add(dt_chain *c, dt_operand a, dt_operand b) {
    const dt_spec *first = a.tensor->spec;
    a = as_terms(c, a, b.tensor->spec);
    b = as_terms(c, b, first);
    if (c->status != DT_OK) {
        return (dt_operand){0};
    }
    if (dt_axes_of_kind(b.tensor->spec, DT_PARTIAL)) {
        b = dt_gradient_widen(c, b);
    }
    if (b.tensor &&
        (dt_is_half(b.tensor->spec->dtype) || dt_axes_of_kind(a.tensor->spec, DT_PARTIAL))) {
        a = dt_gradient_widen(c, a);
    }
    return DT_DO(c, "add", a, b);
}

dt_operand dt_gradient_unbroadcast(dt_chain *c, dt_operand grad, const dt_spec *operand) {
    const dt_spec *had = grad.tensor->spec;
    int64_t dims[DT_MAX_DIMS];
    int count = 0;
    for (int d = 0; d < had->ndim; d++) {
        int64_t own = d + operand->ndim - had->ndim;
        if (own < 0 || operand->shape[own] != had->shape[d]) {
            dims[count++] = d;
        }
    }
    if (count > 0) {
        grad =
            DT_DO_WIDE(c, "sum", grad, dt_list(count, dims), dt_whole(had->ndim == operand->ndim));
    }
    return dt_chain_reshape(c, grad, operand->ndim, operand->shape);
}

/* Whether a row's derivative only selects, adds or moves the elements of its gradient. */
static bool passes_terms(const dt_op *op) {
    return op->any_precision || (!op->multiplies && (op->passes || !op->saves[0]));
}

/* Brings a gradient into a layout, if that ends all of its Partials, by sending terms of a dtype.
 */
static dt_operand reduce_in(dt_chain *c, dt_operand grad, dt_spec layout, dt_dtype dtype) {
    if (!dt_axes_of_kind(grad.tensor->spec, DT_PARTIAL) || dt_axes_of_kind(&layout, DT_PARTIAL)) {
        return grad;
    }
    layout.dtype = dtype;
    const dt_spec *goal = dt_chain_intern(c, &layout);
    dt_tensor *sum = NULL;
    return goal ? dt_chain_adopt(c, dt_reduce_terms(grad.tensor, goal, &sum), &sum) : dt_of(NULL);
}

/* Work is shared out as it was in forward. On a replicated axis a Partial gradient is left to go
 * on, so that a weight's is reduced at its leaf, in a bucket. But it cannot be multiplied, so
 * before a derivative that does, it is reduced once for all the operands. */
dt_operand dt_gradient_conform(dt_chain *c, dt_operand grad, const dt_node *node) {
    const dt_spec *own = node->spec;
    const dt_spec *had = grad.tensor->spec;
    const dt_op *op = node->kind == DT_NODE_OP ? node->call.op : NULL;
    dt_spec goal = *own;
    goal.dtype = op && op->any_precision ? had->dtype : own->dtype;
    unsigned reduced = goal.dtype == had->dtype && op && passes_terms(op) ? node->reduce_axes : ~0U;
    goal.dtype = dt_gradient_dtype(goal.dtype);
    reduced = node->kind == DT_NODE_FROM_LOCAL && node->border.declared ? 0 : reduced;
    for (int axis = 0; axis < dt_spec_axes(own); axis++) {
        dt_placement lies = had->placements[axis];
        if (own->placements[axis].kind == DT_PARTIAL) {
            goal.placements[axis] = dt_replicate();
        } else if (own->placements[axis].kind == DT_REPLICATE &&
                   (!(reduced >> axis & 1) || (op && lies.kind != DT_PARTIAL))) {
            goal.placements[axis] = lies;
        }
    }
    if (dt_dtype_kind(node->reduce_dtype) == DT_KIND_FLOAT) {
        grad = reduce_in(c, grad, goal, node->reduce_dtype);
    }
    return dt_chain_move(c, grad, &goal);
}

/* A derivative gets its saved values in the dtype of its gradient, unless it can do without. */
static dt_operand saved_value(dt_chain *c, const dt_node *node, size_t index) {
    dt_tensor *value = node->saved_count ? node->saved[index].tensor : NULL;
    return value && value->spec->dtype == DT_FLOAT16 && !node->call.op->mixes_float16
               ? dt_chain_cast(c, dt_of(value), DT_FLOAT32)
               : dt_of(value);
}

void dt_gradient_derive(dt_chain *c, const dt_node *node, dt_operand grad, dt_tensor *so_far,
                        dt_operand *grads) {
    size_t count = (size_t)node->count;
    dt_operand *operands = malloc(count * (sizeof(dt_operand) + sizeof(dt_spec *) + sizeof(bool)));
    if (!operands) {
        c->status = dt_no_memory();
        return;
    }
    const dt_spec **specs = (const dt_spec **)(operands + count);
    bool *wanted = (bool *)(specs + count);
    dt_call call = dt_node_call(node, operands);
    for (size_t i = 0; i < count; i++) {
        const dt_edge *edge = &node->inputs[i];
        operands[i].tensor = saved_value(c, node, i).tensor;
        specs[i] = edge->spec;
        wanted[i] = edge->node != NULL;
    }
    dt_operand result = saved_value(c, node, count);
    dt_call_observer observer = dt_context.observers.call;
    dt_context.observers.call = NULL;
    if (c->status == DT_OK) {
        call.op->derivative(&(dt_backward){c, &call, specs, wanted, result, grad, grads, so_far});
    }
    dt_context.observers.call = observer;
    if (observer && c->status == DT_OK) {
        bool has_added = so_far && !grads[0].tensor;
        grads[0] = has_added ? dt_of(so_far) : grads[0];
        c->status = observer(&(dt_called){
            DT_CALL_DERIVATIVE, &call, grads, call.count, {grad.tensor, result.tensor}});
        grads[0] = has_added ? dt_of(NULL) : grads[0];
    }
    free(operands);
}
