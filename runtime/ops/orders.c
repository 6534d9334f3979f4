/* Ops that follow the order along one dim: running sums and sorting. ints: the dim. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "ops/derivative.h"
#include "ops/factory.h"
#include "ops/steps.h"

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
        x = DT_DO_WITH(c, "cat", DT_INTS(dim), x, margin(c, x, dim, missing, padding));
    }
    memmove(draft.shape + dim + 1, draft.shape + dim, (size_t)(draft.ndim - dim) * sizeof(int64_t));
    draft.shape[dim] = pieces;
    draft.shape[dim + 1] = length;
    return dt_chain_reshape(c, x, draft.ndim + 1, draft.shape);
}

static dt_operand out_of_blocks(dt_chain *c, dt_operand blocks, int dim) {
    return DT_DO_WITH(c, "flatten", DT_INTS(dim, dim + 1), blocks);
}

static dt_operand every_block(dt_chain *c, dt_operand blocks, int dim) {
    return blocks.tensor ? dt_chain_replicate(c, blocks, dt_axes_cutting(blocks.tensor->spec, dim))
                         : blocks;
}

/* Runs a row on a 0-d tensor as on a vector. */
static dt_status as_vector(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    int64_t one = 1;
    dt_operand vector = dt_chain_reshape(&c, call->operands[0], 1, &one);
    vector = DT_DO_WITH(&c, call->op->name, call->attributes, vector);
    return dt_chain_end(&c, DT_DO(&c, "squeeze", vector), result);
}

/* ---- Running sums. flag: from the end ---- */

static dt_status scan_signature(const dt_call *call, dt_text *text) {
    int dim = (int)call->attributes->ints[0];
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
    const dt_attributes *given = work->call->attributes;
    return work->device->scan(&work->out, work->inputs, (int)given->ints[0], given->flag);
}

static dt_operand scan_along(dt_chain *c, dt_operand x, int dim, bool reverse) {
    return DT_DO_WITH(c, "scan", (&(dt_attributes){.count = 1, .ints = {dim}, .flag = reverse}), x);
}

/* Each block sums by itself, and then adds the totals of those before it. Only totals travel. */
static dt_operand scan_blocks(dt_chain *c, dt_operand x, int dim, bool reverse) {
    const dt_spec *spec = x.tensor->spec;
    int64_t pieces = dt_pieces_along(spec, dim);
    dt_operand blocks = into_blocks(c, dt_chain_widen(c, x), dim, dt_integer(0));
    dt_operand totals = every_block(c, dt_chain_reduce(c, "sum", blocks, 2U << dim), dim);
    dt_operand others = dt_chain_slice(c, totals, dim, reverse, pieces - 1 + reverse);
    dt_operand none = margin(c, others, dim, 1, dt_integer(0));
    dt_operand shifted =
        DT_DO_WITH(c, "cat", DT_INTS(dim), reverse ? others : none, reverse ? none : others);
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
    DT_TRY(dt_named_dim(spec, call->attributes, &dim));
    if (spec->dtype == DT_COMPLEX64) {
        return dt_invalid("does not take complex64");
    }
    if (spec->ndim == 0) {
        return as_vector(call, result);
    }
    dt_chain c = {0};
    dt_operand x = call->operands[0];
    bool reverse = call->attributes->flag;
    dt_operand sums = block_length(spec, dim) ? scan_blocks(&c, x, dim, reverse)
                                              : scan_along(&c, x, dim, reverse);
    return dt_chain_end(&c, sums, result);
}

static void cumsum_derivative(dt_backward *b) {
    dt_attributes back = *b->call->attributes;
    back.flag = !back.flag;
    b->grads[0] = DT_DO_WITH(b->chain, "cumsum", &back, b->grad);
}

/* ---- Sorting. The rows give indices, at which the caller gathers the values. flag: descending
 * ---- */

/* The second operand is an outline of the result's dim. */
static dt_status order_signature(const dt_call *call, dt_text *text) {
    int dim = (int)call->attributes->ints[0];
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
    const dt_attributes *given = work->call->attributes;
    return work->device->sort(&work->out, work->inputs, (int)given->ints[0], given->flag);
}

static dt_operand first_along(dt_chain *c, dt_operand x, int dim, int64_t count, bool descending) {
    if (!x.tensor) {
        return x;
    }
    dt_attributes along = {.count = 1, .ints = {dim}, .flag = descending};
    return DT_DO_WITH(c, "order", &along, x, dt_chain_outline(c, x.tensor->spec, -1, count));
}

/* The index at which each block starts, shaped to be added to indices within the blocks. */
static dt_operand block_starts(dt_chain *c, const dt_spec *spec, int dim) {
    dt_spec draft = dt_spec_replicated(spec, ~0U);
    draft.dtype = DT_INT64;
    draft.ndim++;
    for (int d = 0; d < draft.ndim; d++) {
        draft.shape[d] = d == dim ? dt_pieces_along(spec, dim) : 1;
    }
    dt_pattern steps = {
        .kind = DT_PATTERN_ARANGE, .a = dt_integer(0), .b = dt_integer(block_length(spec, dim))};
    const dt_spec *interned = dt_chain_intern(c, &draft);
    dt_tensor *made = NULL;
    return dt_chain_adopt(c, interned ? dt_generate(interned, &steps, &made) : c->status, &made);
}

/* Each block nominates `count` elements, and only those travel. The padding sorts last. */
static dt_operand first_of_blocks(dt_chain *c, dt_operand x, int dim, int64_t count,
                                  bool descending) {
    const dt_spec *spec = x.tensor->spec;
    dt_scalar last = dt_identity(descending ? DT_MAX : DT_MIN, spec->dtype);
    if (!descending && dt_dtype_kind(spec->dtype) == DT_KIND_FLOAT) {
        last = dt_real(NAN);
    }
    dt_operand blocks = into_blocks(c, dt_chain_settle(c, x), dim, last);
    dt_operand places = first_along(c, blocks, dim + 1, count, descending);
    dt_operand nominees = DT_DO_WITH(c, "gather", DT_INTS(dim + 1), blocks, places);
    nominees = out_of_blocks(c, every_block(c, nominees, dim), dim);
    dt_operand indices = DT_DO(c, "add", places, block_starts(c, spec, dim));
    indices = out_of_blocks(c, every_block(c, indices, dim), dim);
    dt_operand winners = first_along(c, nominees, dim, count, descending);
    return DT_DO_WITH(c, "gather", DT_INTS(dim), indices, winners);
}

/* A second int is how many to take. */
static dt_status sorting(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    const dt_attributes *given = call->attributes;
    int dim;
    DT_TRY(dt_named_dim(spec, given, &dim));
    if (spec->dtype == DT_COMPLEX64) {
        return dt_invalid("complex64 values have no order");
    }
    if (spec->ndim == 0) {
        return as_vector(call, result);
    }
    int64_t count = given->count > 1 ? given->ints[1] : spec->shape[dim];
    if (count < 0 || count > spec->shape[dim]) {
        return dt_invalid("cannot take %" PRId64 " of the %" PRId64 " elements along dim %d", count,
                          spec->shape[dim], dim);
    }
    dt_chain c = {0};
    dt_operand x = dt_chain_detach(&c, call->operands[0]);
    dt_operand indices = x.tensor && count > 0 && count < block_length(spec, dim)
                             ? first_of_blocks(&c, x, dim, count, given->flag)
                             : first_along(&c, x, dim, count, given->flag);
    return dt_chain_end(&c, indices, result);
}

static const dt_op rows[] = {
    {.name = "cumsum", .inputs = 1, .compose = cumsum, .derivative = cumsum_derivative},
    {.name = "sort", .inputs = 1, .compose = sorting},
    {.name = "topk", .inputs = 1, .compose = sorting},
    {.name = "scan",
     .internal = true,
     .inputs = 1,
     .signature = scan_signature,
     .typing = scan_typing,
     .kernel = scan,
     .passes = DT_LINEAR,
     .scales = 1},
    {.name = "order",
     .internal = true,
     .inputs = 2,
     .signature = order_signature,
     .typing = order_typing,
     .kernel = order},
};

const dt_family dt_order_ops = {"order", rows, DT_COUNT(rows)};
