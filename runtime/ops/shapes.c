/* The shape family. Each row's ints are its Lua arguments, in order. */
#include <stdlib.h>

#include "ops/derivative.h"
#include "ops/factory.h"
#include "ops/join.h"
#include "ops/redistribute.h"
#include "ops/views.h"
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

static dt_status select_along(const dt_call *call, dt_selector selector, dt_tensor **result) {
    int dim;
    DT_TRY(dt_check_dim(call->attributes->ints[0], dt_input(call, 0)->ndim, &dim));
    dt_selector selectors[DT_MAX_DIMS];
    for (int d = 0; d <= dim; d++) {
        selectors[d] = d == dim ? selector : (dt_selector){0, INT64_MAX, 1};
    }
    return dt_view_select(subject(call), selectors, dim + 1, result);
}

static dt_status slice(const dt_call *call, dt_tensor **result) {
    const int64_t *ints = call->attributes->ints;
    if (ints[3] < 1) {
        return dt_invalid("the step must be positive");
    }
    return select_along(call, (dt_selector){ints[1], ints[2], ints[3]}, result);
}

static dt_status select_index(const dt_call *call, dt_tensor **result) {
    return select_along(call, (dt_selector){call->attributes->ints[1], 0, 0}, result);
}

static dt_status clone_tensor(const dt_call *call, dt_tensor **result) {
    return dt_tensor_move(subject(call), dt_input(call, 0), true, result);
}

/* flag: return while data is in flight */
static dt_status redistribute(const dt_call *call, dt_tensor **result) {
    return dt_convert(subject(call), call->goal, !call->attributes->flag, result);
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

static const dt_op rows[] = {
    {.name = "reshape", .inputs = 1, .compose = reshape},
    {.name = "flatten", .inputs = 1, .compose = flatten},
    {.name = "transpose", .inputs = 1, .compose = transpose},
    {.name = "permute", .inputs = 1, .compose = permute},
    {.name = "squeeze", .inputs = 1, .compose = squeeze},
    {.name = "unsqueeze", .inputs = 1, .compose = unsqueeze},
    {.name = "expand", .inputs = 1, .compose = expand},
    {.name = "slice", .inputs = 1, .compose = slice},
    {.name = "select", .inputs = 1, .compose = select_index},
    {.name = "cat", .compose = dt_cat},
    {.name = "stack", .compose = stack},
    {.name = "tril", .inputs = 1, .compose = tril},
    {.name = "triu", .inputs = 1, .compose = triu},
    {.name = "clone", .inputs = 1, .compose = clone_tensor},
    {.name = "contiguous", .inputs = 1, .compose = contiguous},
    {.name = "redistribute", .internal = true, .inputs = 1, .compose = redistribute},
};

const dt_family dt_shape_ops = {"shape", rows, DT_COUNT(rows)};
