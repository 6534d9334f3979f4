/* The shape family. Each row's ints are its Lua arguments, in order. */
#include <stdlib.h>

#include "layout/reshape.h"
#include "ops/assign.h"
#include "ops/derivative.h"
#include "ops/factory.h"
#include "ops/join.h"
#include "ops/redistribute.h"
#include "ops/views.h"
#include "tensor/coherence.h"
#include "tensor/transfer.h"

static dt_tensor *subject(const dt_call *call) {
    return call->operands[0].tensor;
}

/* A 0-d tensor takes the dims 0 and -1, as in PyTorch. */
static dt_status loose_dim(const dt_call *call, int index, int *dim) {
    return dt_check_dim(call->attributes->ints[index], dt_max(dt_input(call, 0)->ndim, 1), dim);
}

static dt_status reshape(const dt_call *call, dt_tensor **result) {
    return dt_view_reshape(subject(call), call->attributes->count, call->attributes->ints, result);
}

static void derive_reshape(dt_backward *b) {
    b->grads[0] = dt_chain_reshape(b->chain, b->grad, b->specs[0]->ndim, b->specs[0]->shape);
}

static dt_status expand(const dt_call *call, dt_tensor **result) {
    return dt_view_expand(subject(call), call->attributes->count, call->attributes->ints, result);
}

/* Reshapes by replacing the dims [first, end) with `added` (0 or 1) dims of their total size. */
static dt_status regroup(dt_tensor *tensor, int first, int end, int added, dt_tensor **result) {
    const dt_spec *spec = tensor->spec;
    int ndim = (int)spec->ndim - (end - first) + added;
    if (ndim > DT_MAX_DIMS) {
        return dt_invalid("the result would have more than %d dims", DT_MAX_DIMS);
    }
    int64_t shape[DT_MAX_DIMS];
    for (int d = 0; d < ndim; d++) {
        shape[d] = d < first           ? spec->shape[d]
                   : d < first + added ? dt_product(end - first, spec->shape + first)
                                       : spec->shape[d - added + end - first];
    }
    return dt_view_reshape(tensor, ndim, shape, result);
}

static dt_status flatten(const dt_call *call, dt_tensor **result) {
    int first;
    int last;
    DT_TRY(loose_dim(call, 0, &first));
    DT_TRY(loose_dim(call, 1, &last));
    if (first > last) {
        return dt_invalid("the first dim, %d, comes after the last, %d", first, last);
    }
    return regroup(subject(call), first, (int)dt_min(last + 1, dt_input(call, 0)->ndim), 1, result);
}

/* With no dim, drops all those of size 1. */
static dt_status squeeze(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int dim = -1;
    if (call->attributes->count > 0) {
        DT_TRY(loose_dim(call, 0, &dim));
    }
    int64_t shape[DT_MAX_DIMS];
    int ndim = 0;
    for (int d = 0; d < spec->ndim; d++) {
        if (spec->shape[d] != 1 || (dim >= 0 && d != dim)) {
            shape[ndim++] = spec->shape[d];
        }
    }
    return dt_view_reshape(subject(call), ndim, shape, result);
}

static dt_status insert_dim(dt_tensor *tensor, int64_t where, dt_tensor **result) {
    int dim;
    DT_TRY(dt_check_dim(where, tensor->spec->ndim + 1, &dim));
    return regroup(tensor, dim, dim, 1, result);
}

static dt_status unsqueeze(const dt_call *call, dt_tensor **result) {
    return insert_dim(subject(call), call->attributes->ints[0], result);
}

static dt_status transpose(const dt_call *call, dt_tensor **result) {
    int a;
    int b;
    DT_TRY(loose_dim(call, 0, &a));
    DT_TRY(loose_dim(call, 1, &b));
    int order[DT_MAX_DIMS];
    for (int d = 0; d < DT_MAX_DIMS; d++) {
        order[d] = d == a ? b : d == b ? a : d;
    }
    return dt_view_permute(subject(call), order, result);
}

static void derive_transpose(dt_backward *b) {
    b->grads[0] = DT_DO_WITH(b->chain, "transpose", b->call->attributes, b->grad);
}

static dt_status permute(const dt_call *call, dt_tensor **result) {
    const dt_attributes *given = call->attributes;
    int64_t ndim = dt_input(call, 0)->ndim;
    int order[DT_MAX_DIMS] = {0};
    unsigned seen = 0;
    for (int d = 0; d < given->count; d++) {
        DT_TRY(dt_check_dim(given->ints[d], ndim, &order[d]));
        seen |= 1U << order[d];
    }
    if (given->count != ndim || seen != (1U << ndim) - 1) {
        return dt_invalid("%s must list each of the %d dims once",
                          dt_shape_text(given->count, given->ints).chars, (int)ndim);
    }
    return dt_view_permute(subject(call), order, result);
}

static void derive_permute(dt_backward *b) {
    const dt_attributes *given = b->call->attributes;
    dt_attributes inverse = {.count = given->count};
    for (int d = 0; d < given->count; d++) {
        inverse.ints[(given->ints[d] + given->count) % given->count] = d;
    }
    b->grads[0] = DT_DO_WITH(b->chain, "permute", &inverse, b->grad);
}

/* ---- Selecting. A slice has four ints, a select two, and an index its own selectors. ---- */

static dt_status list_selectors(const dt_call *call, int64_t ndim, dt_selector *room,
                                const dt_selector **selectors, int *count) {
    const int64_t *ints = call->attributes->ints;
    *selectors = call->selectors;
    *count = call->attributes->flag;
    if (call->attributes->count == 0) {
        return DT_OK;
    }
    if (call->attributes->count == 4 && ints[3] < 1) {
        return dt_invalid("the step must be positive");
    }
    int dim;
    DT_TRY(dt_check_dim(ints[0], ndim, &dim));
    for (int d = 0; d < dim; d++) {
        room[d] = (dt_selector){0, INT64_MAX, 1};
    }
    room[dim] = (dt_selector){ints[1], ints[2], ints[3]};
    *selectors = room;
    *count = dim + 1;
    return DT_OK;
}

static dt_status select_part(const dt_call *call, dt_tensor **result) {
    dt_selector room[DT_MAX_DIMS];
    const dt_selector *selectors;
    int count;
    DT_TRY(list_selectors(call, dt_input(call, 0)->ndim, room, &selectors, &count));
    return dt_view_select(subject(call), selectors, count, result);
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

/* Adds the gradient to its window of `so_far`, unless that would move data. The parts of a split
 * then share one tensor, where each would have filled and added a whole one. */
static bool add_to_window(dt_backward *b, const dt_selector *selectors, int count) {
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
    if (c->status != DT_OK || !alike) {
        return false;
    }
    dt_operand part =
        dt_chain_adopt(c, dt_tensor_alias(window.tensor, grad.tensor->spec, &made), &made);
    if (part.tensor) {
        c->status = dt_execute_in_place(&(dt_call){
            .op = dt_op_find("add"), .attributes = &dt_no_attributes, DT_OPERANDS(part, grad)});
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
    dt_selector room[DT_MAX_DIMS];
    const dt_selector *selectors = NULL;
    int count = 0;
    c->status = list_selectors(b->call, layout.ndim, room, &selectors, &count);
    bool stepped = count > 0 && selectors[count - 1].step > 1;
    if (c->status != DT_OK || (b->so_far && !stepped && add_to_window(b, selectors, count))) {
        return;
    }
    dt_operand target = b->grads[0] = dt_chain_full(c, &layout, dt_real(0));
    if (stepped) {
        target = DT_DO_WITH(c, "slice", b->call->attributes, target);
        count = 0;
    }
    if (c->status == DT_OK) {
        c->status = dt_assign(target.tensor, selectors, count, &b->grad);
    }
}

static dt_status assign(const dt_call *call) {
    return dt_assign(subject(call), call->selectors, call->attributes->flag, &call->operands[1]);
}

static void derive_assign(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_call *call = b->call;
    if (b->wanted[1]) {
        b->grads[1] = dt_chain_run(c, "index",
                                   (dt_call){.attributes = call->attributes,
                                             .selectors = call->selectors,
                                             DT_OPERANDS(b->grad)});
    }
    if (b->wanted[0]) {
        b->grads[0] = DT_DO(c, "clone", b->grad);
    }
    if (b->grads[0].tensor) {
        dt_operand zero = dt_number(0);
        c->status = dt_assign(b->grads[0].tensor, call->selectors, call->attributes->flag, &zero);
    }
}

/* ---- Copying and joining ---- */

static dt_status clone_tensor(const dt_call *call, dt_tensor **result) {
    return dt_tensor_move(subject(call), dt_input(call, 0), true, result);
}

/* flag: return while data is in flight. ints: the dtype in which the gradient travels, if any */
static dt_status redistribute(const dt_call *call, dt_tensor **result) {
    return dt_convert(subject(call), call->goal, !call->attributes->flag, result);
}

/* The gradient goes back the same way. If it is Partial, that waits for the source's other uses,
 * so that they share one reduction. */
static void derive_redistribute(dt_backward *b) {
    const dt_spec *source = b->specs[0];
    const dt_spec *grad = b->grad.tensor->spec;
    const dt_attributes *given = b->call->attributes;
    dt_spec layout = dt_spec_replicated(source, dt_axes_of_kind(source, DT_PARTIAL));
    layout.dtype = given->count ? (dt_dtype)given->ints[0] : grad->dtype;
    bool may_wait = !given->count && grad->mesh == source->mesh;
    b->grads[0] = may_wait && dt_axes_of_kind(grad, DT_PARTIAL)
                      ? b->grad
                      : dt_chain_move(b->chain, b->grad, &layout);
}

/* A copy in another layout whose memory can be taken back: see dt_tensor_evict. */
static dt_status lend(const dt_call *call, dt_tensor **result) {
    DT_TRY(dt_tensor_mirror(subject(call), call->goal, result));
    dt_mirror *mirror = (*result)->storage->mirror;
    mirror->evictable = !mirror->severed;
    return DT_OK;
}

/* Decided by the global strides, so that the result is a copy in every layout or in none. */
static dt_status contiguous(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    if (!dt_is_dense((int)spec->ndim, spec->shape, subject(call)->global_stride)) {
        return clone_tensor(call, result);
    }
    *result = dt_tensor_retain(subject(call));
    return DT_OK;
}

static dt_status stack(const dt_call *call, dt_tensor **result) {
    dt_operand *layers = calloc((size_t)call->count, sizeof *layers);
    if (!layers) {
        return dt_no_memory();
    }
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && i < call->count; i++) {
        status = insert_dim(call->operands[i].tensor, call->attributes->ints[0], &layers[i].tensor);
    }
    if (status == DT_OK) {
        status = dt_cat(&(dt_call){.op = call->op,
                                   .count = call->count,
                                   .operands = layers,
                                   .attributes = call->attributes},
                        result);
    }
    for (int i = 0; i < call->count; i++) {
        dt_tensor_release(layers[i].tensor);
    }
    free(layers);
    return status;
}

static void derive_cat(dt_backward *b) {
    int64_t dim = (b->call->attributes->ints[0] + b->specs[0]->ndim) % b->specs[0]->ndim;
    int64_t at = 0;
    for (int i = 0; i < b->call->count; at += b->specs[i++]->shape[dim]) {
        if (b->wanted[i]) {
            int64_t end = at + b->specs[i]->shape[dim];
            b->grads[i] = DT_DO_WITH(b->chain, "slice", DT_INTS(dim, at, end, 1), b->grad);
        }
    }
}

static void derive_stack(dt_backward *b) {
    for (int i = 0; i < b->call->count; i++) {
        if (b->wanted[i]) {
            b->grads[i] =
                DT_DO_WITH(b->chain, "select", DT_INTS(b->call->attributes->ints[0], i), b->grad);
        }
    }
}

/* ---- Triangles ---- */

/* first, first + 1, ... along one of the last two dims of a matrix, cut as the matrix is there. */
static dt_status count_along(const dt_spec *matrix, int dim, int64_t first, dt_tensor **result) {
    dt_spec draft = dt_spec_replicated(matrix, ~dt_axes_cutting(matrix, dim));
    draft.dtype = DT_INT64;
    for (int d = 0; d < draft.ndim; d++) {
        draft.shape[d] = d == dim ? draft.shape[d] : 1;
    }
    const dt_spec *spec;
    DT_TRY(dt_spec_intern(&draft, &spec));
    dt_pattern steps = {.kind = DT_PATTERN_ARANGE, .a = dt_integer(first), .b = dt_integer(1)};
    return dt_generate(spec, &steps, result);
}

/* Keeps the elements whose column compares so with their row plus the diagonal. */
static dt_status triangle(const dt_call *call, const char *comparison, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int ndim = (int)spec->ndim;
    if (ndim < 2) {
        return dt_invalid("needs at least 2 dims, not shape %s",
                          dt_shape_text(ndim, spec->shape).chars);
    }
    dt_operand indices[2] = {{0}};
    dt_operand choice[] = {{0}, call->operands[0], {.scalar = {.kind = DT_KIND_BOOL}}};
    dt_status status = count_along(spec, ndim - 1, 0, &indices[0].tensor);
    if (status == DT_OK) {
        status = count_along(spec, ndim - 2, call->attributes->ints[0], &indices[1].tensor);
    }
    if (status == DT_OK) {
        status = dt_run(comparison, indices, 2, NULL, &choice[0].tensor);
    }
    if (status == DT_OK) {
        status = dt_run("where", choice, 3, NULL, result);
    }
    dt_tensor_release(indices[0].tensor);
    dt_tensor_release(indices[1].tensor);
    dt_tensor_release(choice[0].tensor);
    return status;
}

static dt_status tril(const dt_call *call, dt_tensor **result) {
    return triangle(call, "le", result);
}

static dt_status triu(const dt_call *call, dt_tensor **result) {
    return triangle(call, "ge", result);
}

#define ROW(op, count, body, derive, ...)                                          \
    {                                                                              \
        .name = #op, .inputs = (count), .compose = (body), .derivative = (derive), \
        .any_precision = true, __VA_ARGS__                                         \
    }

static const dt_op rows[] = {
    ROW(reshape, 1, reshape, derive_reshape, ),
    ROW(flatten, 1, flatten, derive_reshape, ),
    ROW(transpose, 1, transpose, derive_transpose, ),
    ROW(permute, 1, permute, derive_permute, ),
    ROW(squeeze, 1, squeeze, derive_reshape, ),
    ROW(unsqueeze, 1, unsqueeze, derive_reshape, ),
    ROW(expand, 1, expand, dt_pass_gradient, ),
    ROW(slice, 1, select_part, derive_selection, .accumulates = true),
    ROW(select, 1, select_part, derive_selection, .accumulates = true),
    ROW(cat, 0, dt_cat, derive_cat, ),
    ROW(stack, 0, stack, derive_stack, ),
    ROW(tril, 1, tril, NULL, ),
    ROW(triu, 1, triu, NULL, ),
    ROW(clone, 1, clone_tensor, dt_pass_gradient, ),
    ROW(contiguous, 1, contiguous, dt_pass_gradient, ),
    ROW(index, 1, select_part, derive_selection, .accumulates = true, .internal = true),
    ROW(assign, 2, NULL, derive_assign, .internal = true, .numbers = true, .write = assign),
    ROW(redistribute, 1, redistribute, derive_redistribute, .internal = true),
    ROW(lend, 1, lend, derive_redistribute, .internal = true),
};

const dt_family dt_shape_ops = {"shape", rows, DT_COUNT(rows)};
