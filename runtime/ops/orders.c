/* Ops that follow the order along one dim: running sums and sorting. */
#include <inttypes.h>

#include "dispatch/derivative.h"
#include "dispatch/steps.h"

/* ---- Blocks. A sharded dim becomes two: one that counts the ranks, and one that is whole ---- */

/* The length of a block, or 0 if the dim is whole or there is no room for another. */
static int64_t block_length(const dt_spec *spec, int dim) {
    int64_t pieces = dt_pieces_along(spec, dim);
    return pieces > 1 && spec->ndim < DT_MAX_DIMS ? dt_ceil_div(spec->shape[dim], pieces) : 0;
}

/* A tensor of one value, to be joined to x along a dim. */
static dt_operand margin(dt_chain *c, dt_operand x, int dim, int64_t length, dt_scalar value) {
    if (!x.tensor) {
        return x;
    }
    const dt_spec *spec = x.tensor->spec;
    dt_spec draft =
        dt_spec_replicated(spec, dt_axes_cutting(spec, dim) | dt_axes_of_kind(spec, DT_PARTIAL));
    draft.shape[dim] = length;
    return dt_chain_full(c, &draft, value);
}

/* The last blocks are filled up with `padding`. Under one Shard, no element changes its rank. */
static dt_operand into_blocks(dt_chain *c, dt_operand x, int dim, dt_scalar padding) {
    if (!x.tensor) {
        return x;
    }
    dt_spec draft = *x.tensor->spec;
    int64_t pieces = dt_pieces_along(x.tensor->spec, dim);
    int64_t length = block_length(x.tensor->spec, dim);
    for (unsigned axes = dt_axes_cutting(&draft, dim); axes; axes &= axes - 1) {
        draft.placements[__builtin_ctz(axes)] = dt_cut(dim, 1);
    }
    x = dt_chain_move(c, x, &draft);
    int64_t missing = pieces * length - draft.shape[dim];
    if (missing > 0) {
        x = dt_chain_cat(c, x, margin(c, x, dim, missing, padding), dim);
    }
    memmove(draft.shape + dim + 1, draft.shape + dim, (size_t)(draft.ndim - dim) * sizeof(int64_t));
    draft.shape[dim] = pieces;
    draft.shape[dim + 1] = length;
    return dt_chain_reshape(c, x, draft.ndim + 1, draft.shape);
}

static dt_operand out_of_blocks(dt_chain *c, dt_operand blocks, int dim) {
    return DT_DO(c, "flatten", blocks, dt_whole(dim), dt_whole(dim + 1));
}

static dt_operand every_block(dt_chain *c, dt_operand blocks, int dim) {
    return blocks.tensor ? dt_chain_replicate(c, blocks, dt_axes_cutting(blocks.tensor->spec, dim))
                         : blocks;
}

/* ---- Running sums ---- */

static dt_status scan_signature(const dt_call *call, dt_text *text) {
    int dim = (int)dt_integer_of(call, "dim");
    dt_add_factors_except(text, dt_input(call, 0), dim, 'N');
    dt_text_add(text, "->");
    dt_add_factors_except(text, dt_input(call, 0), dim, 'N');
    return DT_OK;
}

static dt_dtype sum_dtype(const dt_spec *spec) {
    return dt_dtype_kind(spec->dtype) < DT_KIND_FLOAT ? DT_INT64 : spec->dtype;
}

static dt_status scan_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = sum_dtype(dt_input(call, 0));
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

static dt_status scan(dt_launch *work) {
    return work->device->scan(work->results, work->inputs, (int)dt_integer_of(work->call, "dim"),
                              dt_integer_of(work->call, "reverse"));
}

static dt_operand scan_along(dt_chain *c, dt_operand x, int dim, bool reverse) {
    return DT_DO(c, "scan", x, dt_whole(dim), dt_whole(reverse));
}

/* Each block sums by itself, and then adds the totals of those before it. Only totals travel. */
static dt_operand scan_blocks(dt_chain *c, dt_operand x, int dim, bool reverse) {
    const dt_spec *spec = x.tensor->spec;
    int64_t pieces = dt_pieces_along(spec, dim);
    dt_operand blocks = into_blocks(c, dt_chain_widen(c, x), dim, dt_integer(0));
    dt_operand totals = every_block(c, dt_chain_reduce(c, "sum", blocks, 2U << dim), dim);
    dt_operand others = dt_chain_slice(c, totals, dim, reverse, pieces - 1 + reverse);
    dt_operand none = margin(c, others, dim, 1, dt_integer(0));
    dt_operand shifted = dt_chain_cat(c, reverse ? others : none, reverse ? none : others, dim);
    dt_operand starts = scan_along(c, shifted, dim, reverse);
    dt_operand sums = DT_DO(c, "add", scan_along(c, blocks, dim + 1, reverse), starts);
    sums = out_of_blocks(c, sums, dim);
    if (spec->shape[dim] % pieces != 0) {
        sums = DT_DO(c, "clone", dt_chain_slice(c, sums, dim, 0, spec->shape[dim]));
    }
    return dt_chain_cast(c, sums, sum_dtype(spec));
}

static dt_status cumsum(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int dim;
    DT_TRY(dt_named_dim(spec, call, &dim));
    if (spec->dtype == DT_COMPLEX64) {
        return dt_invalid("does not take complex64");
    }
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    if (spec->ndim == 0) {
        return dt_chain_end(&c, DT_DO(&c, "sum", x), result);
    }
    bool reverse = dt_integer_of(call, "reverse");
    dt_operand sums = block_length(spec, dim) ? scan_blocks(&c, x, dim, reverse)
                                              : scan_along(&c, x, dim, reverse);
    return dt_chain_end(&c, sums, result);
}

static void cumsum_derivative(dt_backward *b) {
    b->grads[0] = DT_DO(b->chain, "cumsum", b->grad, *dt_argument_of(b->call, "dim"),
                        dt_whole(!dt_integer_of(b->call, "reverse")));
}

/* ---- Sorting. It finds the indices, and gathers the values at those ---- */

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
    return dt_chain_arange(c, &draft, dim, 0, block_length(spec, dim));
}

/* Each block nominates `count` elements, and only those travel. The padding sorts last. */
static dt_operand first_of_blocks(dt_chain *c, dt_operand x, int dim, int64_t count,
                                  bool descending) {
    const dt_spec *spec = x.tensor->spec;
    dt_scalar last = dt_identity(descending ? DT_MAX : DT_MIN, spec->dtype);
    if (!descending && dt_dtype_kind(spec->dtype) == DT_KIND_FLOAT) {
        last = dt_real(NAN);
    }
    dt_operand blocks = into_blocks(c, dt_chain_reduce_partials(c, x), dim, last);
    dt_operand places = first_along(c, blocks, dim + 1, count, descending);
    dt_operand nominees = DT_DO(c, "gather", blocks, dt_whole(dim + 1), places);
    nominees = out_of_blocks(c, every_block(c, nominees, dim), dim);
    dt_operand indices = DT_DO(c, "add", places, block_starts(c, spec, dim));
    indices = out_of_blocks(c, every_block(c, indices, dim), dim);
    dt_operand winners = first_along(c, nominees, dim, count, descending);
    return DT_DO(c, "gather", indices, dt_whole(dim), winners);
}

/* `k` is how many to take, or NULL for all. */
static dt_status sorted(const dt_call *call, const dt_operand *k, bool descending,
                        dt_tensor **results) {
    const dt_spec *spec = dt_input(call, 0);
    int dim;
    DT_TRY(dt_named_dim(spec, call, &dim));
    int64_t size = spec->ndim ? spec->shape[dim] : 1;
    int64_t count = k ? k->scalar.integer : size;
    if (spec->dtype == DT_COMPLEX64) {
        return dt_invalid("complex64 values have no order");
    }
    if (count < 0 || count > size) {
        return dt_invalid("cannot take %" PRId64 " of the %" PRId64 " elements along dim %d", count,
                          size, dim);
    }
    dt_chain c = {0};
    dt_operand x = dt_chain_detach(&c, call->arguments[0]);
    x = spec->ndim ? x : dt_chain_reshape(&c, x, 1, &size);
    dt_operand indices = x.tensor && count > 0 && count < block_length(spec, dim)
                             ? first_of_blocks(&c, x, dim, count, descending)
                             : first_along(&c, x, dim, count, descending);
    indices = spec->ndim ? indices : DT_DO(&c, "squeeze", indices);
    dt_operand both[] = {DT_DO(&c, "gather", call->arguments[0], dt_whole(dim), indices), indices};
    return dt_chain_end_all(&c, both, DT_COUNT(both), results);
}

static dt_status sort(const dt_call *call, dt_tensor **results) {
    return sorted(call, NULL, dt_integer_of(call, "descending"), results);
}

static dt_status topk(const dt_call *call, dt_tensor **results) {
    return sorted(call, dt_argument_of(call, "k"), dt_integer_of(call, "largest"), results);
}

#define X_DIM_REVERSE \
    DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("dim"), DT_BOOLEAN("reverse", .hidden = true))
#define LAST_DIM DT_INTEGER("dim", .optional = true, .initial = -1)

static dt_op rows[] = {
    {.name = "cumsum",
     .doc = "The running sums along a dim.",
     .parameters = X_DIM_REVERSE,
     .compose = cumsum,
     .derivative = cumsum_derivative},
    {.name = "sort",
     .doc = "Sorts along a dim. NaN counts as the largest, and equal elements keep their order.",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("x"), LAST_DIM, DT_BOOLEAN("descending", .keyword = true)),
     .results = {{.name = "values"}, {.name = "indices"}},
     .compose = sort},
    {.name = "topk",
     .doc = "The k largest or smallest elements, in order. NaN counts as the largest, and ties go "
            "to the lowest index.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("k"), LAST_DIM,
                                 DT_BOOLEAN("largest", .keyword = true, .initial = true)),
     .results = {{.name = "values"}, {.name = "indices"}},
     .compose = topk},
    {.name = "scan",
     .parameters = X_DIM_REVERSE,
     .write_signature = scan_signature,
     .typing = scan_typing,
     .kernel = scan,
     .passes = DT_LINEAR,
     .scales = 1},
    {.name = "order",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("outline"), DT_INTEGER("dim"),
                                 DT_BOOLEAN("descending")),
     .write_signature = order_signature,
     .typing = order_typing,
     .kernel = order},
};

DT_OPS("order", rows)
