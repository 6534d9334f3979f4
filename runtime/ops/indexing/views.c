/* Taking a part of a tensor as a view, and writing to one. */
#include "dispatch/views.h"
#include "dispatch/assign.h"
#include "dispatch/derivative.h"
#include "layout/reshape.h"

static dt_status select_part(const dt_call *call, dt_tensor **result) {
    dt_selector selectors[DT_MAX_DIMS];
    int count;
    DT_TRY(dt_selectors_of(call, dt_input(call, 0)->ndim, selectors, &count));
    const dt_operand *even = dt_argument_of(call, "even");
    return dt_view_select(call->arguments[0].tensor, selectors, count, even && even->scalar.integer,
                          result);
}

/* Whether every rank holds the same elements of both, as the same kind of term. */
static dt_status lie_alike(const dt_spec *a, const dt_spec *b, bool *alike) {
    *alike = a->dtype == b->dtype;
    for (int axis = 0; axis < dt_spec_axes(a); axis++) {
        *alike =
            *alike && (dt_same_placement(a->placements[axis], b->placements[axis]) ||
                       (dt_is_sharded(a->placements[axis]) && dt_is_sharded(b->placements[axis])));
    }
    return *alike && a->mesh ? dt_same_ownership(a, b, alike) : DT_OK;
}

/* Whether terms that lie as in `layout` can join a sum with no communication. */
static bool can_join(const dt_spec *sum, const dt_spec *layout) {
    bool can = sum->dtype == layout->dtype;
    for (int axis = 0; axis < dt_spec_axes(sum); axis++) {
        dt_placement lies = sum->placements[axis];
        bool linear = lies.reduction == DT_SUM || lies.reduction == DT_AVG;
        can = can && (lies.kind != DT_PARTIAL || linear) &&
              (dt_same_placement(lies, layout->placements[axis]) ||
               layout->placements[axis].kind == DT_REPLICATE);
    }
    return can;
}

/* Adds the gradient to its window of `so_far`, unless that would move more data than a new tensor
 * of `layout` needs. The parts of a split then share one tensor, where each would have filled and
 * added a whole one. */
static bool add_to_window(dt_backward *b, const dt_spec *layout, const dt_selector *selectors,
                          int count) {
    dt_chain *c = b->chain;
    dt_tensor *made = NULL;
    dt_operand window =
        dt_chain_adopt(c, dt_view_window(b->so_far, selectors, count, &made), &made);
    if (!window.tensor) {
        return false;
    }
    const dt_spec *spec = window.tensor->spec;
    dt_operand grad = dt_chain_reshape(c, b->grad, spec->ndim, spec->shape);
    bool alike = false;
    c->status = grad.tensor ? lie_alike(spec, grad.tensor->spec, &alike) : c->status;
    if (c->status != DT_OK || !(alike || can_join(spec, layout))) {
        return false;
    }
    if (!alike) {
        c->status = dt_add_to_window(window.tensor, grad.tensor);
        return true;
    }
    dt_operand part =
        dt_chain_adopt(c, dt_tensor_alias(window.tensor, grad.tensor->spec, &made), &made);
    if (part.tensor) {
        c->status =
            dt_execute_in_place(&(dt_call){.op = dt_op_find("add"), DT_ARGUMENTS(part, grad)});
    }
    return true;
}

/* Zeros, with the gradient in the part. A Partial gradient stays one where that is free. */
static void derive_selection(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_spec *grad = b->grad.tensor->spec;
    dt_spec layout = *b->specs[0];
    layout.dtype = grad->dtype;
    for (int axis = 0; axis < dt_spec_axes(grad); axis++) {
        if (!dt_is_sharded(layout.placements[axis])) {
            bool partial = grad->placements[axis].kind == DT_PARTIAL;
            layout.placements[axis] = partial ? grad->placements[axis] : dt_replicate();
        }
    }
    dt_selector selectors[DT_MAX_DIMS];
    int count = 0;
    c->status = dt_selectors_of(b->call, layout.ndim, selectors, &count);
    bool stepped = count > 0 && selectors[count - 1].step > 1;
    if (c->status != DT_OK ||
        (b->so_far && !stepped && add_to_window(b, &layout, selectors, count))) {
        return;
    }
    dt_operand target = b->grads[0] = dt_chain_full(c, &layout, dt_real(0));
    if (stepped) {
        target = dt_chain_repeat(c, b->call, target);
        count = 0;
    }
    if (c->status == DT_OK) {
        c->status = dt_assign(target.tensor, selectors, count, &b->grad);
    }
}

static dt_status assign(const dt_call *call) {
    dt_selector selectors[DT_MAX_DIMS];
    int count;
    DT_TRY(dt_selectors_of(call, 0, selectors, &count));
    return dt_assign(call->arguments[0].tensor, selectors, count, &call->arguments[1]);
}

/* A loop that fills a tensor row by row passes one gradient along, and clears it row by row. */
static void derive_assign(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand selectors = *dt_argument_of(b->call, "selectors");
    if (b->wanted[1]) {
        dt_operand part = DT_DO(c, "index", b->grad, selectors);
        b->grads[1] = b->so_far ? DT_DO(c, "clone", part) : part;
    }
    if (b->wanted[0]) {
        b->grads[0] = b->so_far ? b->grad : DT_DO(c, "clone", b->grad);
    }
    if (b->grads[0].tensor && c->status == DT_OK) {
        c->status =
            assign(&(dt_call){b->call->op, DT_ARGUMENTS(b->grads[0], dt_number(0), selectors)});
    }
}

#define SELECTORS DT_INTEGERS("selectors", .optional = true) /* lo, hi and step for each dim */
#define PART(op, text, ...)                                                                   \
    {                                                                                         \
        .name = #op, .doc = (text), .parameters = DT_PARAMETERS(DT_TENSOR("x"), __VA_ARGS__), \
        .compose = select_part, .derivative = derive_selection, .any_precision = true,        \
        .accumulates = true                                                                   \
    }

static dt_op rows[] = {
    PART(slice, "The half-open range [lo, hi) of a dim. Bounds past the ends are clamped.",
         DT_INTEGER("dim"), DT_INTEGER("lo", .optional = true),
         DT_INTEGER("hi", .optional = true, .initial = 0x1p53),
         DT_INTEGER("step", .optional = true, .initial = 1), DT_BOOLEAN("even", .hidden = true)),
    PART(select, "A view of one index of a dim, without that dim.", DT_INTEGER("dim"),
         DT_INTEGER("index")),
    PART(index, NULL, SELECTORS),
    {.name = "assign",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_OPERAND("value"), SELECTORS),
     .in_place = true,
     .write = assign,
     .derivative = derive_assign,
     .any_precision = true,
     .overwrites = true},
};

DT_OPS("shape", rows)
