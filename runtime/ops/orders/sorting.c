/* Sorting. It finds the indices, and gathers the values at those. */
#include <inttypes.h>

#include "ops/blocks.h"

/* The second operand is an outline of the result's dim. */
static dt_status order_signature(const dt_call *call, dt_text *text) {
    int dim = (int)dt_integer_of(call, "dim");
    dt_add_factors_except(text, dt_input(call, 0), dim, 'N');
    dt_text_add(text, ",KZ->");
    dt_add_factors_except(text, dt_input(call, 0), dim, 'K');
    return DT_OK;
}

static dt_status order_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), DT_INT64};
    return DT_OK;
}

static dt_status order(dt_launch *work) {
    return work->device->sort(work->results, work->inputs, (int)dt_integer_of(work->call, "dim"),
                              dt_integer_of(work->call, "descending"));
}

static dt_operand first_along(dt_chain *c, dt_operand x, int dim, int64_t count, bool descending) {
    if (!x.tensor) {
        return x;
    }
    return DT_DO(c, "order", x, dt_chain_outline(c, x.tensor->spec, -1, count), dt_whole(dim),
                 dt_whole(descending));
}

/* The index at which each block starts, shaped to be added to indices within the blocks. */
static dt_operand block_starts(dt_chain *c, const dt_spec *spec, int dim) {
    dt_spec draft = dt_spec_replicated(spec, ~0U);
    draft.ndim++;
    draft.shape[dim] = dt_pieces_along(spec, dim);
    return dt_chain_arange(c, &draft, dim, 0, dt_block_length(spec, dim));
}

/* A padding that sorts last. */
static dt_scalar last_of(dt_dtype dtype, bool descending) {
    return !descending && dt_dtype_kind(dtype) == DT_KIND_FLOAT
               ? dt_real(NAN)
               : dt_identity(descending ? DT_MAX : DT_MIN, dtype);
}

/* Each block has `count` candidates, and only those travel. */
static dt_operand first_of_blocks(dt_chain *c, dt_operand x, int dim, int64_t count,
                                  bool descending) {
    const dt_spec *spec = x.tensor->spec;
    dt_scalar last = last_of(spec->dtype, descending);
    dt_operand blocks = dt_chain_into_blocks(c, dt_chain_reduce_partials(c, x), dim, last);
    dt_operand places = first_along(c, blocks, dim + 1, count, descending);
    dt_operand candidates = DT_DO(c, "gather", blocks, dt_whole(dim + 1), places);
    candidates = dt_chain_out_of_blocks(c, dt_chain_every_block(c, candidates, dim), dim);
    dt_operand indices = DT_DO(c, "add", places, block_starts(c, spec, dim));
    indices = dt_chain_out_of_blocks(c, dt_chain_every_block(c, indices, dim), dim);
    dt_operand winners = first_along(c, candidates, dim, count, descending);
    return DT_DO(c, "gather", indices, dt_whole(dim), winners);
}

/* The indices of the first `k` elements in order, or of all if that is NULL. If *x has to move for
 * that, it becomes the moved tensor, so that the values need not move again. */
static dt_operand ranking(dt_chain *c, const dt_call *call, const dt_operand *k, bool descending,
                          dt_operand *x) {
    const dt_spec *spec = dt_input(call, 0);
    int dim = 0;
    c->status = dt_named_dim(spec, call, &dim);
    int64_t size = spec->ndim ? spec->shape[dim] : 1;
    int64_t count = k ? k->scalar.integer : size;
    if (c->status == DT_OK && spec->dtype == DT_COMPLEX64) {
        c->status = dt_invalid("complex64 values have no order");
    }
    if (c->status == DT_OK && (count < 0 || count > size)) {
        c->status = dt_invalid("cannot take %" PRId64 " of the %" PRId64 " elements along dim %d",
                               count, size, dim);
    }
    if (c->status != DT_OK || spec->ndim == 0) {
        return DT_DO(
            c, "squeeze",
            first_along(c, DT_DO(c, "flatten", dt_chain_detach(c, *x)), 0, count, descending));
    }
    if (count > 0 && count < dt_block_length(spec, dim)) {
        return first_of_blocks(c, dt_chain_detach(c, *x), dim, count, descending);
    }
    if (dt_axes_cutting(spec, dim)) {
        dt_operand arguments[] = {*x, dt_chain_outline(c, spec, -1, count), dt_whole(dim),
                                  dt_whole(descending)};
        dt_chain_align(c, "order", arguments);
        *x = arguments[0];
    }
    return first_along(c, dt_chain_detach(c, *x), dim, count, descending);
}

static dt_status sorted(const dt_call *call, const dt_operand *k, bool descending,
                        dt_tensor **results) {
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    dt_operand indices = ranking(&c, call, k, descending, &x);
    dt_operand both[] = {DT_DO(&c, "gather", x, *dt_argument_of(call, "dim"), indices), indices};
    return dt_chain_end_all(&c, both, DT_COUNT(both), results);
}

static dt_status sort(const dt_call *call, dt_tensor **results) {
    return sorted(call, NULL, dt_integer_of(call, "descending"), results);
}

static dt_status topk(const dt_call *call, dt_tensor **results) {
    return sorted(call, dt_argument_of(call, "k"), dt_integer_of(call, "largest"), results);
}

static dt_status argsort(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    dt_operand x = dt_chain_detach(&c, call->arguments[0]);
    return dt_chain_end(&c, ranking(&c, call, NULL, dt_integer_of(call, "descending"), &x), result);
}

static dt_status msort(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    return dt_chain_end(&c, DT_DO(&c, "sort", call->arguments[0], dt_whole(0)), result);
}

static dt_status kthvalue(const dt_call *call, dt_tensor **results) {
    const dt_spec *spec = dt_input(call, 0);
    int64_t k = dt_integer_of(call, "k");
    int dim;
    DT_TRY(dt_named_dim(spec, call, &dim));
    int64_t size = spec->ndim ? spec->shape[dim] : 1;
    if (k < 1 || k > size) {
        return dt_invalid("k must be from 1 to the %" PRId64 " elements along dim %d, not %" PRId64,
                          size, dim, k);
    }
    dt_spec draft =
        dt_spec_replicated(spec, dt_axes_cutting(spec, dim) | dt_axes_of_kind(spec, DT_PARTIAL));
    draft.dtype = DT_INT64;
    draft.shape[dim] = spec->ndim > 0;
    dt_chain c = {0};
    dt_operand index = dt_chain_full(&c, &draft, dt_integer(k - 1));
    index = spec->ndim ? DT_DO(&c, "nth_indices", call->arguments[0], dt_whole(dim), index) : index;
    dt_operand both[] = {DT_DO(&c, "gather", call->arguments[0], dt_whole(dim), index), index};
    for (int i = 0; i < DT_COUNT(both) && !dt_integer_of(call, "keepdim"); i++) {
        both[i] = DT_DO(&c, "squeeze", both[i], dt_whole(dim));
    }
    return dt_chain_end_all(&c, both, DT_COUNT(both), results);
}

/* Sorts each rank's block of a vector by itself. */
static dt_status sort_blocks(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_chain c = {0};
    if (!dt_block_length(spec, 0)) {
        return dt_chain_end(&c, DT_DO(&c, "sort", call->arguments[0]), result);
    }
    dt_operand x = dt_chain_reduce_partials(&c, call->arguments[0]);
    x = DT_DO(&c, "sort", dt_chain_into_blocks(&c, x, 0, last_of(spec->dtype, false)));
    x = dt_chain_slice(&c, dt_chain_out_of_blocks(&c, x, 0), 0, 0, spec->shape[0]);
    return dt_chain_end(&c, x, result);
}

#define SORTING                                                                     \
    DT_PARAMETERS(DT_TENSOR("x"), DT_LAST_DIM, DT_BOOLEAN("descending", DT_EITHER), \
                  DT_BOOLEAN("stable", .keyword = true, .doc = "changes nothing: it always is"))
#define VALUES_AND_INDICES .results = {{.name = "values"}, {.name = "indices"}}

static dt_op rows[] = {
    {.name = "sort",
     .doc = "Sorts along a dim. NaN counts as the largest, and equal elements keep their order.",
     .parameters = SORTING,
     VALUES_AND_INDICES,
     .compose = sort},
    {.name = "argsort",
     .doc = "The indices that sort x along a dim, as those of `sort`.",
     .parameters = SORTING,
     .compose = argsort},
    {.name = "msort",
     .doc = "The values of x, sorted along dim 0.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x")),
     .compose = msort},
    {.name = "topk",
     .doc = "The k largest or smallest elements, in order. NaN counts as the largest, and ties go "
            "to the lowest index.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("k"), DT_LAST_DIM,
                                 DT_BOOLEAN("largest", DT_EITHER, .initial = true),
                                 DT_BOOLEAN("sorted", DT_EITHER, .initial = true,
                                            .doc = "changes nothing: they always are")),
     VALUES_AND_INDICES,
     .compose = topk},
    {.name = "kthvalue",
     .doc = "The k-th smallest element along a dim, counting from 1, as `sort` orders them.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("k"), DT_LAST_DIM,
                                 DT_BOOLEAN("keepdim", DT_EITHER)),
     VALUES_AND_INDICES,
     .compose = kthvalue},
    {.name = "sort_blocks", .parameters = DT_PARAMETERS(DT_TENSOR("x")), .compose = sort_blocks},
    {.name = "order",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("outline"), DT_INTEGER("dim"),
                                 DT_BOOLEAN("descending")),
     .write_signature = order_signature,
     .typing = order_typing,
     .kernel = order},
};

DT_OPS("order", rows)
