/* Selecting slices by a mask, repeating them by counts, and writing to those that a mask selects.
 * Each rank keeps what comes of its own piece, so the ranks exchange only how much that is. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/context.h"
#include "comm/comm.h"
#include "layout/cuts.h"
#include "ops/indexing/ids.h"
#include "ops/indexing/local_lookups.h"
#include "ops/indexing/value_checks.h"
#include "tensor/border.h"
#include "tensor/identity.h"
#include "tensor/transfer.h"

static bool values_are_known(void) {
    return !dt_context.capturing && !dt_context.dry_run;
}

/* ---- Results whose size depends on the data ---- */

/* What a rank tells the others about its counts. */
typedef struct summary {
    int64_t total;
    int64_t negative; /* how many are */
    uint64_t identity;
} summary;

static dt_status check_summary(const dt_mesh *mesh, const summary *all, int position) {
    if (all[position].identity != all->identity) {
        return dt_invalid("ranks %d and %d computed the mask or the counts in different ways; "
                          "values that differ by rank enter through dt.from_local",
                          mesh->ranks[0], mesh->ranks[position]);
    }
    return all[position].negative || all[position].total < 0
               ? dt_invalid("repeats must be 0 or more, and their sum must fit int64")
               : DT_OK;
}

/* Gives `draft`, which lies as the counts do, the lengths that they add up to on each rank. */
static dt_status exchange_totals(const summary *mine, dt_spec *draft) {
    const dt_mesh *mesh = draft->mesh;
    draft->shape[0] = mine->total;
    if (!dt_axes_cutting(draft, 0)) {
        return check_summary(mesh, mine, 0);
    }
    summary *all = malloc((size_t)mesh->size * (sizeof *all + sizeof(int64_t)));
    if (!all) {
        return dt_no_memory();
    }
    int64_t *lengths = (int64_t *)(all + mesh->size);
    dt_status status = dt_comm_all_gather(mesh, "the size of a selection", mine, sizeof *mine, all);
    dt_context.effects++;
    for (int position = 0; status == DT_OK && position < mesh->size; position++) {
        status = check_summary(mesh, all, position);
        lengths[position] = all[position].total;
    }
    status = status == DT_OK ? dt_cut_to_lengths(draft, 0, lengths) : status;
    free(all);
    return status;
}

/* For the plain counts {2, 0, 1} it is {0, 0, 2}: a mark where each run ends, and a running sum. */
static dt_operand repeat_indices(dt_chain *c, dt_operand own, int64_t total, int64_t first) {
    dt_spec draft = dt_vector_like(own.tensor->spec, -1, own.tensor->spec->shape[0]);
    dt_operand marks = DT_DO(c, "scatter_sums", dt_chain_full(c, &draft, dt_integer(1)),
                             DT_DO(c, "cumsum", own, dt_whole(0)),
                             dt_chain_outline(c, &draft, -1, total + 1), dt_whole(0));
    dt_operand indices = DT_DO(c, "cumsum", dt_chain_slice(c, marks, 0, 0, total), dt_whole(0));
    return DT_DO(c, "add", indices, dt_whole(first));
}

static dt_status find_repeated_indices(dt_tensor *counts, dt_tensor **result) {
    DT_TRY(dt_tensor_check_member(counts));
    dt_chain c = {0};
    dt_tensor *made = NULL;
    dt_operand own = dt_chain_adopt(&c, dt_tensor_to_local(counts, &made), &made);
    dt_operand sums = DT_EVALUATE(&c, "stack(none, 0, sum(own), sum(own < 0))", own);
    summary mine = {.identity = dt_tensor_identity(counts)};
    dt_spec draft = dt_vector_like(counts->spec, 0, 0);
    c.status = c.status == DT_OK ? dt_tensor_download(sums.tensor, &mine) : c.status;
    c.status = c.status == DT_OK ? exchange_totals(&mine, &draft) : c.status;
    const dt_spec *spec = dt_chain_intern(&c, &draft);
    if (!spec) {
        return dt_chain_end(&c, own, NULL);
    }
    const dt_piece *piece = dt_tensor_piece(counts);
    dt_operand local = repeat_indices(&c, own, mine.total, piece->numel ? piece->ranges[0]->lo : 0);
    dt_operand indices = dt_chain_adopt(&c, dt_tensor_new(spec, &made), &made);
    if (indices.tensor) {
        dt_tensor_set_identity(indices.tensor,
                               dt_identity_with(counts, dt_facts(spec)->entry.hash));
        c.status = dt_copy_piece(local.tensor, indices.tensor);
    }
    return dt_chain_end(&c, indices, result);
}

/* Each index of a vector as often as it says, on the rank that holds it. The vector lies in order.
 */
static dt_operand repeated_indices(dt_chain *c, dt_operand counts) {
    if (c->status == DT_OK && dt_context.capturing) {
        c->status =
            dt_invalid("the result's size depends on the values, so dt.capture cannot replay "
                       "it; use where, masked_fill, nonzero_static, or repeat_interleave "
                       "with output_size");
    }
    if (c->status == DT_OK && dt_context.dry_run) {
        dt_context.observers.assumption("a size depends on values, so masks were taken to be all "
                                        "true, and repeats to be 1");
        return dt_chain_arange(c, counts.tensor->spec, 0, 0, 1);
    }
    dt_tensor *made = NULL;
    return dt_chain_adopt(
        c, c->status == DT_OK ? find_repeated_indices(counts.tensor, &made) : c->status, &made);
}

/* Cuts a dim of x and a vector alike, into one range for each rank. If only the vector is cut, x
 * follows it where that is free. */
static void cut_in_order(dt_chain *c, dt_operand *x, int dim, dt_operand *vector) {
    if (c->status != DT_OK) {
        return;
    }
    const dt_spec *spec = x->tensor->spec;
    const dt_spec *guide = vector->tensor->spec;
    dt_spec draft = dt_spec_reduced(spec);
    if (!dt_axes_cutting(spec, dim) && !(dt_sharded_axes(guide) & dt_sharded_axes(spec))) {
        draft.shape[dim] = guide->shape[0];
        dt_copy_cuts(&draft, dim, guide, 0);
    }
    bool strided = false;
    for (unsigned axes = dt_axes_cutting(&draft, dim); axes; axes &= axes - 1) {
        strided |= draft.placements[__builtin_ctz(axes)].parts > 1;
    }
    for (unsigned axes = strided ? dt_axes_cutting(&draft, dim) : 0; axes; axes &= axes - 1) {
        draft.placements[__builtin_ctz(axes)] = dt_cut(dim, 1);
    }
    dt_spec along = dt_vector_like(&draft, dim, draft.shape[dim]);
    along.dtype = guide->dtype;
    bool is_one = x->tensor == vector->tensor;
    *x = dt_chain_move(c, *x, &draft);
    *vector = is_one ? *x : dt_chain_move(c, *vector, &along);
}

static dt_operand repeat_slices(dt_chain *c, dt_operand x, int dim, dt_operand counts) {
    cut_in_order(c, &x, dim, &counts);
    return dt_chain_take_held(c, x, dim, repeated_indices(c, counts));
}

static dt_operand indices_of(dt_chain *c, dt_operand counts) {
    dt_operand same = counts;
    cut_in_order(c, &same, 0, &counts);
    return repeated_indices(c, counts);
}

static dt_status compress(const dt_call *call, dt_tensor **result) {
    DT_TRY(dt_check_mesh(call));
    dt_chain c = {0};
    int dim = (int)dt_integer_of(call, "dim");
    return dt_chain_end(&c, repeat_slices(&c, call->arguments[0], dim, call->arguments[2]), result);
}

static dt_status argwhere(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_chain c = {0};
    dt_operand x = dt_chain_detach(&c, call->arguments[0]);
    dt_operand rest = indices_of(&c, DT_EVALUATE(&c, "flatten(x != 0)", x));
    rest = DT_DO(&c, "unsqueeze", rest, dt_whole(1));
    dt_operand columns[2 + DT_MAX_DIMS] = {dt_none(), dt_whole(1)};
    for (int64_t d = spec->ndim - 1; d > 0; d--) {
        columns[2 + d] = DT_DO(&c, "remainder", rest, dt_whole(dt_max(spec->shape[d], 1)));
        rest = DT_DO(&c, "floor_divide", rest, dt_whole(dt_max(spec->shape[d], 1)));
    }
    columns[2] = spec->ndim ? rest : dt_chain_slice(&c, rest, 1, 0, 0);
    dt_call join = {.count = 2 + (int)dt_max(spec->ndim, 1), .arguments = columns};
    return dt_chain_end(&c, dt_chain_run(&c, "cat", join, NULL), result);
}

/* ---- Repeats ---- */

/* The same as repeated_indices where the total is known, with no need to read a value. */
static dt_operand known_repeats(dt_chain *c, dt_operand counts, int64_t total) {
    if (c->status != DT_OK) {
        return counts;
    }
    const dt_spec *spec = counts.tensor->spec;
    dt_spec draft = dt_vector_like(spec, 0, total);
    dt_cut_evenly(&draft, 0);
    counts = dt_chain_require(c, counts, DT_EVALUATE(c, "counts >= 0", counts), counts,
                              DT_REQUIRE_REPEATS);
    dt_operand sum = dt_chain_reduce_partials(c, DT_DO(c, "sum", counts));
    dt_operand places =
        dt_chain_require(c, dt_chain_arange(c, &draft, 0, 0, 1),
                         DT_DO(c, "eq", sum, dt_whole(total)), sum, DT_REQUIRE_OUTPUT_SIZE);
    return DT_EVALUATE(c, "count_below(cumsum(counts, 0), places, 1)", counts, places);
}

static dt_status check_repeats(const dt_operand *repeats, int64_t size) {
    const dt_spec *spec = repeats->tensor ? repeats->tensor->spec : NULL;
    if (spec ? dt_dtype_kind(spec->dtype) != DT_KIND_INTEGER
             : repeats->scalar.kind != DT_KIND_INTEGER || repeats->scalar.integer < 0) {
        return dt_invalid("repeats must be a whole number of 0 or more, or a tensor of integers");
    }
    if (spec && (spec->ndim > 1 || (dt_facts(spec)->numel != size && dt_facts(spec)->numel != 1))) {
        return dt_invalid("repeats must have the shape [%" PRId64 "] or one element, not %s", size,
                          dt_shape_text_of(spec).chars);
    }
    return DT_OK;
}

/* Without `repeats`, x holds them, and its indices are repeated. */
static dt_status repeat_interleave(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    const dt_operand *total = dt_argument_of(call, "output_size");
    bool has_dim = dt_is_given(dt_argument_of(call, "dim")) && spec->ndim > 0;
    bool has_values = dt_is_given(&call->arguments[1]);
    dt_operand repeats = call->arguments[has_values];
    int dim = 0;
    DT_TRY(dt_check_mesh(call));
    DT_TRY(has_dim ? dt_named_dim(spec, call, &dim) : DT_OK);
    int64_t size = has_dim ? spec->shape[dim] : dt_facts(spec)->numel;
    DT_TRY(check_repeats(&repeats, size));
    dt_chain c = {0};
    dt_operand x = has_dim ? call->arguments[0] : DT_DO(&c, "flatten", call->arguments[0]);
    if (repeats.tensor && repeats.tensor->spec->ndim == 0) {
        repeats = dt_chain_scalar(&c, repeats, spec, DT_INT64);
    }
    dt_operand counts = repeats.tensor ? DT_DO(&c, "expand", repeats, DT_INTS(size)) : repeats;
    if (!repeats.tensor) {
        x = dt_chain_tile(&c, x, dim, repeats.scalar.integer, true);
    } else if (dt_is_given(total) && !(values_are_known() && dt_sharded_axes(spec))) {
        dt_operand indices = known_repeats(&c, counts, total->scalar.integer);
        x = has_values ? DT_DO(&c, "take_slices", x, dt_whole(dim), indices) : indices;
    } else {
        x = has_values ? repeat_slices(&c, x, dim, counts) : indices_of(&c, counts);
    }
    if (x.tensor && dt_is_given(total) && x.tensor->spec->shape[dim] != total->scalar.integer) {
        c.status = dt_invalid("output_size must be the sum of the repeats, which is %" PRId64,
                              x.tensor->spec->shape[dim]);
    }
    return dt_chain_end(&c, x, result);
}

/* ---- Masks ---- */

/* A source that is sharded moves only as far as the ranks' counts differ from its pieces. Gives no
 * tensor if there is nothing to write, or if the source's length does not fit. */
static dt_operand place_held(dt_chain *c, dt_operand x, int dim, dt_operand mask, dt_operand source,
                             bool exact) {
    dt_operand indices = repeated_indices(c, mask);
    int64_t count = indices.tensor ? indices.tensor->spec->shape[0] : 0;
    int64_t length = count ? source.tensor->spec->shape[dim] : 0;
    if (count == 0 || count > length || (exact && count < length)) {
        return dt_none();
    }
    dt_spec layout = *x.tensor->spec;
    layout.shape[dim] = count;
    dt_copy_cuts(&layout, dim, indices.tensor->spec, 0);
    source = dt_chain_move(c, dt_chain_slice(c, source, dim, 0, count), &layout);
    dt_operand places = dt_chain_arange(c, indices.tensor->spec, 0, 0, 1);
    return dt_chain_take_held(c, source, dim,
                              dt_chain_put_held(c, places, 0, indices, mask.tensor->spec));
}

/* The same with no need to read a value. */
static dt_operand place(dt_chain *c, int dim, dt_operand mask, dt_operand source, bool exact) {
    const dt_spec *spec = source.tensor->spec;
    dt_operand count = dt_chain_reduce_partials(c, DT_DO(c, "sum", mask));
    dt_operand places = DT_EVALUATE(c, "where(mask, cumsum(mask, 0) - 1, 0)", mask);
    places = dt_chain_require(c, places,
                              DT_DO(c, exact ? "eq" : "le", count, dt_whole(spec->shape[dim])),
                              count, exact ? DT_REQUIRE_ALL_VALUES : DT_REQUIRE_ENOUGH_VALUES);
    if (spec->shape[dim] == 0) { /* a slice of zeros, which nothing takes */
        source =
            dt_chain_cast(c, DT_DO(c, "sum", source, DT_INTS(dim), dt_whole(true)), spec->dtype);
    }
    return DT_DO(c, "take_slices", source, dt_whole(dim), places);
}

/* x with the source's slices, in their order, where a vector is true. */
static dt_status decompress(const dt_call *call, dt_tensor **result) {
    const dt_mesh *mesh;
    DT_TRY(dt_common_mesh(call, &mesh));
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    dt_operand mask = call->arguments[2];
    dt_operand source = call->arguments[3];
    int dim = (int)dt_integer_of(call, "dim");
    bool exact = dt_integer_of(call, "exact");
    dt_operand placed = dt_none();
    if (values_are_known() && dt_axes_cutting(source.tensor->spec, dim) && mesh->home >= 0) {
        cut_in_order(&c, &x, dim, &mask);
        placed = place_held(&c, x, dim, mask, source, exact);
    }
    placed = placed.tensor ? placed : place(&c, dim, mask, source, exact);
    mask = dt_chain_along(&c, mask, dim, dt_input(call, 0)->ndim);
    return dt_chain_end(&c, DT_DO(&c, "where", mask, placed, x), result);
}

/* The shape to which the call's tensor and mask broadcast. */
static dt_status masked_shape(const dt_call *call, dt_spec *both) {
    const dt_spec *x = dt_input(call, 0);
    const dt_spec *mask = dt_input(call, 1);
    DT_TRY(dt_check_mesh(call));
    if (mask->dtype != DT_BOOL) {
        return dt_invalid("the mask must be bool, not %s; make one with x:ne(0)",
                          dt_dtype_name(mask->dtype));
    }
    *both = (dt_spec){.ndim = dt_max(x->ndim, mask->ndim)};
    for (int64_t back = 1; back <= both->ndim; back++) {
        int64_t a = back <= x->ndim ? x->shape[x->ndim - back] : 1;
        int64_t b = back <= mask->ndim ? mask->shape[mask->ndim - back] : 1;
        if (a != b && a != 1 && b != 1) {
            return dt_invalid("a mask of shape %s does not broadcast with a tensor of shape %s",
                              dt_shape_text_of(mask).chars, dt_shape_text_of(x).chars);
        }
        both->shape[both->ndim - back] = a == 1 ? b : a;
    }
    return DT_OK;
}

static dt_status masked_select(const dt_call *call, dt_tensor **result) {
    dt_spec both;
    DT_TRY(masked_shape(call, &both));
    dt_chain c = {0};
    dt_operand shape = dt_list(both.ndim, both.shape);
    dt_operand x = DT_DO(&c, "flatten", DT_DO(&c, "expand", call->arguments[0], shape));
    dt_operand mask = DT_DO(&c, "flatten", DT_DO(&c, "expand", call->arguments[1], shape));
    return dt_chain_end(&c, repeat_slices(&c, x, 0, mask), result);
}

/* A mask that is expanded along its last dims, as over the features of a token, selects rows. */
static dt_status masked_scatter(const dt_call *call, dt_tensor **result) {
    const dt_spec *values = dt_input(call, 2);
    dt_spec both;
    DT_TRY(masked_shape(call, &both));
    DT_TRY(dt_check_source_dtype(dt_input(call, 0), values));
    dt_chain c = {0};
    dt_operand shape = dt_list(both.ndim, both.shape);
    dt_operand mask = DT_DO(&c, "expand", call->arguments[1], shape);
    int64_t width = 1;
    for (int64_t d = both.ndim - 1;
         mask.tensor && d >= 0 && mask.tensor->global_stride[d] == 0 && both.shape[d] > 0 &&
         dt_facts(values)->numel % (width * both.shape[d]) == 0;
         d--) {
        width *= both.shape[d];
        mask = DT_DO(&c, "select", mask, dt_whole(d), dt_whole(0));
    }
    int64_t rows[] = {dt_product((int)both.ndim, both.shape) / width, width};
    dt_operand x = dt_chain_reshape(&c, DT_DO(&c, "expand", call->arguments[0], shape), 2, rows);
    rows[0] = dt_facts(values)->numel / width;
    x = DT_DO(&c, "decompress", x, dt_whole(0), DT_DO(&c, "flatten", mask),
              dt_chain_reshape(&c, call->arguments[2], 2, rows));
    return dt_chain_end(&c, dt_chain_reshape(&c, x, both.ndim, both.shape), result);
}

#define X_DIM_MASK DT_TENSOR("x"), DT_INTEGER("dim"), DT_TENSOR("mask")

static dt_op rows[] = {
    {.name = "masked_select",
     .doc =
         "The elements where the mask is true, as a vector in row-major order. The two broadcast.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("mask")),
     .compose = masked_select},
    {.name = "masked_scatter",
     .doc = "A copy of x with the source's first elements, in row-major order, where the mask is "
            "true.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("mask"), DT_TENSOR("source")),
     .in_place = true,
     .compose = masked_scatter},
    {.name = "argwhere",
     .doc = "The indices of the elements that are not 0, as [count, ndim] in row-major order.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x")),
     .compose = argwhere},
    {.name = "repeat_interleave",
     .doc =
         "Repeats each slice of a dim, or each element if there is no dim. With x alone, index i "
         "is repeated x[i] times.",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("x"),
                       DT_OPERAND("repeats", .optional = true, .doc = "one count, or one for each"),
                       DT_INTEGER("dim", DT_EITHER, .initial = NAN),
                       DT_INTEGER("output_size", .keyword = true, .initial = NAN,
                                  .doc = "their sum, with which it can be captured")),
     .compose = repeat_interleave},
    {.name = "compress", .parameters = DT_PARAMETERS(X_DIM_MASK), .compose = compress},
    {.name = "decompress",
     .parameters =
         DT_PARAMETERS(X_DIM_MASK, DT_TENSOR("source"), DT_BOOLEAN("exact", .hidden = true)),
     .compose = decompress},
};

DT_OPS("lookup", rows)
