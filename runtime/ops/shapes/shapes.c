/* Views that rearrange the dims of a tensor. */
#include "dispatch/derivative.h"
#include "dispatch/views.h"

static dt_tensor *subject(const dt_call *call) {
    return call->arguments[0].tensor;
}

/* A 0-d tensor takes the dims 0 and -1, as in PyTorch. */
static dt_status loose_dim(const dt_call *call, const char *name, int *dim) {
    return dt_check_dim(dt_integer_of(call, name), dt_max(dt_input(call, 0)->ndim, 1), dim);
}

static dt_status reshape(const dt_call *call, dt_tensor **result) {
    const int64_t *shape;
    int ndim = dt_list_of(call, "shape", &shape);
    return dt_view_reshape(subject(call), ndim, shape, result);
}

static void derive_reshape(dt_backward *b) {
    b->grads[0] = dt_chain_reshape(b->chain, b->grad, b->specs[0]->ndim, b->specs[0]->shape);
}

static dt_status expand(const dt_call *call, dt_tensor **result) {
    const int64_t *shape;
    int ndim = dt_list_of(call, "shape", &shape);
    return dt_view_expand(subject(call), ndim, shape, result);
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
    DT_TRY(loose_dim(call, "first", &first));
    DT_TRY(loose_dim(call, "last", &last));
    if (first > last) {
        return dt_invalid("the first dim, %d, comes after the last, %d", first, last);
    }
    return regroup(subject(call), first, (int)dt_min(last + 1, dt_input(call, 0)->ndim), 1, result);
}

/* With no dim, drops all those of size 1. */
static dt_status squeeze(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int dim = -1;
    if (dt_is_given(dt_argument_of(call, "dim"))) {
        DT_TRY(loose_dim(call, "dim", &dim));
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

static dt_status unsqueeze(const dt_call *call, dt_tensor **result) {
    int dim;
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), dt_input(call, 0)->ndim + 1, &dim));
    return regroup(subject(call), dim, dim, 1, result);
}

static dt_status transpose(const dt_call *call, dt_tensor **result) {
    int a;
    int b;
    DT_TRY(loose_dim(call, "a", &a));
    DT_TRY(loose_dim(call, "b", &b));
    int order[DT_MAX_DIMS];
    for (int d = 0; d < DT_MAX_DIMS; d++) {
        order[d] = d == a ? b : d == b ? a : d;
    }
    return dt_view_permute(subject(call), order, result);
}

static void derive_transpose(dt_backward *b) {
    b->grads[0] = dt_chain_repeat(b->chain, b->call, b->grad);
}

static dt_status permute(const dt_call *call, dt_tensor **result) {
    const int64_t *dims;
    int count = dt_list_of(call, "dims", &dims);
    int64_t ndim = dt_input(call, 0)->ndim;
    int order[DT_MAX_DIMS] = {0};
    unsigned seen = 0;
    for (int d = 0; d < count; d++) {
        DT_TRY(dt_check_dim(dims[d], ndim, &order[d]));
        seen |= 1U << order[d];
    }
    if (count != ndim || seen != (1U << ndim) - 1) {
        return dt_invalid("%s must list each of the %d dims once", dt_shape_text(count, dims).chars,
                          (int)ndim);
    }
    return dt_view_permute(subject(call), order, result);
}

static void derive_permute(dt_backward *b) {
    const int64_t *dims;
    int count = dt_list_of(b->call, "dims", &dims);
    int64_t inverse[DT_MAX_DIMS];
    for (int d = 0; d < count; d++) {
        inverse[(dims[d] + count) % count] = d;
    }
    b->grads[0] = DT_DO(b->chain, "permute", b->grad, dt_list(count, inverse));
}

#define VIEW(op, others, derive, text, ...)                                      \
    {                                                                            \
        .name = #op, .aliases = (others), .doc = (text),                         \
        .parameters = DT_PARAMETERS(DT_TENSOR("x"), __VA_ARGS__), .compose = op, \
        .derivative = (derive), .any_precision = true                            \
    }

static dt_op rows[] = {
    VIEW(reshape, "view", derive_reshape, "A view with another shape. One size may be -1.",
         DT_INTEGERS("shape")),
    VIEW(expand, "broadcast_to", dt_pass_gradient,
         "A view that repeats dims of size 1. -1 keeps a size.", DT_INTEGERS("shape")),
    VIEW(flatten, NULL, derive_reshape,
         "Merges the dims from `first` to `last`, by default all of them.",
         DT_INTEGER("first", .optional = true),
         DT_INTEGER("last", .optional = true, .initial = -1)),
    VIEW(squeeze, NULL, derive_reshape,
         "Drops a dim if it has size 1, or by default all such dims.",
         DT_INTEGER("dim", .optional = true, .initial = NAN)),
    VIEW(unsqueeze, NULL, derive_reshape, "A view with a new dim of size 1 at this position.",
         DT_INTEGER("dim")),
    VIEW(transpose, "swapaxes|swapdims", derive_transpose, "A view with two dims swapped.",
         DT_INTEGER("a"), DT_INTEGER("b")),
    VIEW(permute, NULL, derive_permute, "A view with the dims in this order.", DT_INTEGERS("dims")),
};

DT_OPS("shape", rows)
