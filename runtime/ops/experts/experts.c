/* moe_dispatch and moe_combine: sending tokens to the experts that they chose, and back. */
#include <inttypes.h>

#include "dispatch/expression.h"
#include "dispatch/steps.h"
#include "ops/experts/routing.h"
#include "ops/indexing/local_lookups.h"
#include "tensor/host_copy.h"
#include "tensor/identity.h"

enum {
    MOST_EXPERTS = 1 << 16
};

/* ---- Steps that both ways share ---- */

/* x with its leading dims cut as those of `like`, and whole otherwise. */
static dt_operand by_token(dt_chain *c, dt_operand x, const dt_spec *like) {
    if (!x.tensor) {
        return x;
    }
    unsigned axes = dt_sharded_axes(like) & ~dt_axes_cutting(like, (int)like->ndim - 1);
    dt_spec draft = *x.tensor->spec;
    memcpy(draft.placements, dt_spec_replicated(like, ~axes).placements, sizeof draft.placements);
    return dt_chain_move(c, x, &draft);
}

/* [..., n] as [tokens, n], cut only by token. */
static dt_operand list_tokens(dt_chain *c, dt_operand x, const dt_spec *like) {
    const dt_spec *spec = x.tensor->spec;
    int last = (int)spec->ndim - 1;
    x = DT_DO(c, "reshape", by_token(c, x, like),
              DT_INTS(dt_product(last, spec->shape), spec->shape[last]));
    return x.tensor ? by_token(c, x, x.tensor->spec) : x;
}

/* The axes on which the experts' matrices are cut, so that all their ranks need the same rows. */
static unsigned axes_within(const dt_tensor *experts) {
    return experts ? dt_sharded_axes(experts->spec) & ~dt_axes_cutting(experts->spec, 0) : 0;
}

/* ---- Without a capacity ---- */

static dt_operand upload_ends(dt_chain *c, const dt_routing *routing, int64_t count) {
    const dt_tensor *tokens = routing->tokens.tensor;
    dt_spec vector = {tokens->spec->mesh, tokens->spec->device, DT_INT64, .ndim = 1,
                      .shape = {count}};
    dt_operand ends = dt_chain_upload(c, &vector, routing->ends, dt_identity_with(tokens, 0));
    if (ends.tensor && c->status == DT_OK && dt_has_values(&vector)) {
        c->status = dt_remember_integers(ends.tensor, routing->ends);
    }
    return ends;
}

static dt_operand count_ends(dt_chain *c, dt_operand ids, int64_t count) {
    ids = DT_DO(c, "flatten", dt_chain_cast(c, dt_chain_replicate(c, ids, ~0U), DT_INT64));
    if (!ids.tensor) {
        return ids;
    }
    dt_operand ones = dt_chain_full(c, ids.tensor->spec, dt_integer(1));
    dt_operand outline = dt_chain_outline(c, ids.tensor->spec, -1, count);
    return DT_EVALUATE(c, "cumsum(scatter_sums(ones, ids, outline, 0), 0)", ones, ids, outline);
}

static void dispatch_all(dt_chain *c, const dt_operand *in, int64_t count, dt_operand *results) {
    const dt_spec *like = in[0].tensor->spec;
    const dt_tensor *experts = in[2].tensor;
    c->status = experts ? dt_check_routing_is_recordable(experts->spec) : DT_OK;
    dt_operand x = list_tokens(c, in[0], like);
    dt_operand ids = list_tokens(c, in[1], like);
    dt_routing routing = dt_route_tokens(c, x.tensor ? by_token(c, ids, x.tensor->spec) : x, count);
    dt_operand rows = dt_chain_take_held(c, x, 0, routing.tokens);
    if (c->status == DT_OK) {
        dt_spec layout = dt_spec_replicated(rows.tensor->spec, axes_within(experts));
        if (experts && routing.ends) {
            c->status = dt_lay_with_experts(&layout, experts->spec, routing.ends);
        }
        const dt_spec *spec = dt_chain_intern(c, &layout);
        results[0] = spec ? dt_chain_move(c, rows, spec) : rows;
        results[1] = routing.ends ? upload_ends(c, &routing, count) : count_ends(c, ids, count);
    }
    free(routing.ends);
}

static dt_operand combine_all(dt_chain *c, dt_operand rows, dt_operand ids, dt_operand weights,
                              int64_t count) {
    const dt_spec *like = weights.tensor->spec;
    weights = list_tokens(c, weights, like);
    ids = list_tokens(c, ids, like);
    if (c->status != DT_OK) {
        return dt_none();
    }
    const dt_spec *tokens = weights.tensor->spec;
    dt_routing routing = dt_route_tokens(c, by_token(c, ids, tokens), count);
    free(routing.ends);
    dt_operand chosen = DT_DO(c, "gather", dt_chain_take_held(c, weights, 0, routing.tokens),
                              dt_whole(1), DT_DO(c, "unsqueeze", routing.choices, dt_whole(1)));
    if (c->status != DT_OK) {
        return dt_none();
    }
    rows = by_token(c, rows, chosen.tensor->spec);
    return dt_chain_put_held(c, DT_DO(c, "mul", rows, chosen), 0, routing.tokens, tokens);
}

/* ---- With one. Each sequence has `capacity` slots at each expert, so no size depends on data ----
 */

typedef struct slots {
    int64_t sequences;
    int64_t time;
    int64_t k;
    dt_operand ids;  /* [sequences, time * k, 1]: the slot of each choice, or 0 if it was dropped */
    dt_operand kept; /* likewise */
} slots;

/* A choice's place in its expert's queue is its place in a stable sort, less that of the first. */
static slots find_slots(dt_chain *c, dt_operand ids, int64_t count, int64_t capacity) {
    const dt_spec *spec = ids.tensor->spec;
    int last = (int)spec->ndim - 1;
    slots s = {dt_product(dt_max(last - 1, 0), spec->shape), last ? spec->shape[last - 1] : 1,
               spec->shape[last], dt_none(), dt_none()};
    ids = DT_DO(c, "reshape", dt_chain_cast(c, ids, DT_INT64), DT_INTS(s.sequences, s.time * s.k));
    ids = ids.tensor ? by_token(c, ids, ids.tensor->spec) : ids;
    if (!ids.tensor) {
        return s;
    }
    dt_operand ones = dt_chain_full(c, ids.tensor->spec, dt_integer(1));
    dt_operand outline = dt_chain_outline(c, ids.tensor->spec, -1, count);
    dt_operand most = dt_whole(capacity);
    dt_operand place =
        DT_EVALUATE(c,
                    "counts = scatter_sums(ones, ids, outline, 1);"
                    "argsort(argsort(ids, 1), 1) - gather(cumsum(counts, 1) - counts, 1, ids)",
                    ones, ids, outline);
    dt_operand kept = DT_DO(c, "lt", place, most);
    s.ids =
        DT_EVALUATE(c, "unsqueeze(where(kept, ids * most + place, 0), -1)", kept, ids, most, place);
    s.kept = DT_DO(c, "unsqueeze", kept, dt_whole(-1));
    return s;
}

/* [sequences, experts, capacity, width], cut by expert where those are. A sequence that was cut has
 * left terms, which are added up into shards of the slots. */
static dt_operand send_slots(dt_chain *c, dt_operand x, const dt_tensor *experts) {
    if (!x.tensor) {
        return x;
    }
    dt_spec draft = dt_spec_replicated(x.tensor->spec, axes_within(experts));
    for (int axis = 0; axis < dt_spec_axes(&draft); axis++) {
        dt_placement cut = experts ? experts->spec->placements[axis] : dt_replicate();
        if (dt_is_sharded(cut) && cut.dim == 0) {
            draft.placements[axis] = dt_cut_like(cut, 1, cut.parts);
        } else if (draft.placements[axis].kind == DT_PARTIAL) {
            draft.placements[axis] = dt_cut(2, 1);
        }
    }
    return dt_chain_move(c, x, &draft);
}

static void dispatch_slots(dt_chain *c, const dt_operand *in, int64_t count, int64_t capacity,
                           dt_operand *results) {
    const dt_spec *like = in[0].tensor->spec;
    int64_t width = like->shape[like->ndim - 1];
    slots s = find_slots(c, in[1], count, capacity);
    dt_operand x =
        DT_DO(c, "reshape", by_token(c, in[0], like), DT_INTS(s.sequences, s.time, 1, width));
    x = DT_DO(c, "where", DT_DO(c, "reshape", s.kept, DT_INTS(s.sequences, s.time, s.k, 1)), x,
              dt_whole(0));
    x = DT_DO(c, "flatten", x, dt_whole(1), dt_whole(2));
    if (c->status != DT_OK) {
        return;
    }
    dt_operand ids = DT_DO(c, "expand", by_token(c, s.ids, x.tensor->spec), DT_INTS(-1, -1, width));
    x = DT_DO_WIDE(c, "scatter_sums", x, ids, dt_chain_outline(c, like, -1, count * capacity),
                   dt_whole(1));
    x = DT_DO(c, "reshape", x, DT_INTS(s.sequences, count, capacity, width));
    x = dt_chain_cast(c, send_slots(c, x, in[2].tensor), like->dtype);
    x = DT_DO(c, "contiguous", DT_DO(c, "transpose", x, dt_whole(0), dt_whole(1)));
    results[0] = DT_DO(c, "flatten", x, dt_whole(1), dt_whole(2));
    dt_spec ends = {like->mesh, like->device, .ndim = 1, .shape = {count}};
    results[1] = dt_chain_arange(c, &ends, 0, s.sequences * capacity, s.sequences * capacity);
}

static dt_operand combine_slots(dt_chain *c, dt_operand rows, dt_operand ids, dt_operand weights) {
    const int64_t *shape = rows.tensor->spec->shape;
    const dt_spec *like = weights.tensor->spec;
    int64_t sequences = dt_product((int)dt_max(like->ndim - 2, 0), like->shape);
    int64_t capacity = sequences ? shape[1] / sequences : 1;
    slots s = find_slots(c, ids, shape[0], capacity);
    weights = DT_DO(c, "reshape", by_token(c, weights, like), DT_INTS(sequences, s.time, s.k, 1));
    rows = DT_DO(c, "reshape", rows, DT_INTS(shape[0], sequences, capacity, shape[2]));
    rows = DT_DO(c, "transpose", rows, dt_whole(0), dt_whole(1));
    if (c->status != DT_OK) {
        return dt_none();
    }
    const dt_spec *tokens = weights.tensor->spec;
    dt_spec by_sequence = dt_spec_replicated(tokens, ~dt_axes_cutting(tokens, 0));
    rows = DT_DO(c, "contiguous", by_token(c, rows, &by_sequence));
    dt_operand chosen = DT_DO(c, "reshape", s.ids, DT_INTS(sequences, s.time, s.k, 1));
    chosen = DT_DO(c, "flatten", by_token(c, chosen, tokens), dt_whole(1), dt_whole(2));
    rows = DT_DO(c, "gather", DT_DO(c, "flatten", rows, dt_whole(1), dt_whole(2)), dt_whole(1),
                 DT_DO(c, "expand", chosen, DT_INTS(-1, -1, shape[2])));
    rows = DT_DO(c, "where", s.kept, rows, dt_whole(0));
    rows = DT_DO(c, "reshape", rows, DT_INTS(sequences, s.time, s.k, shape[2]));
    return DT_DO(c, "sum", DT_DO(c, "mul", rows, weights), DT_INTS(2));
}

/* ---- The ops ---- */

static dt_status check_choices(const dt_spec *x, const char *name, const dt_spec *ids, int dims) {
    DT_TRY(dt_check_floats(x));
    DT_TRY(dt_check_ids(ids));
    if (x->ndim == 0 || ids->ndim != x->ndim || ids->shape[ids->ndim - 1] == 0 ||
        memcmp(x->shape, ids->shape, (size_t)dims * sizeof *x->shape) != 0) {
        return dt_invalid("ids of shape %s do not fit %s of shape %s: each token has k ids, in the "
                          "last dim",
                          dt_shape_text_of(ids).chars, name, dt_shape_text_of(x).chars);
    }
    return DT_OK;
}

static dt_status check_count(const char *what, int64_t count, int64_t most) {
    return count >= 1 && count <= most
               ? DT_OK
               : dt_invalid("%s must be from 1 to %" PRId64 ", not %" PRId64, what, most, count);
}

static dt_status moe_dispatch(const dt_call *call, dt_tensor **results) {
    const dt_operand *in = call->arguments;
    const dt_tensor *experts = in[2].tensor;
    DT_TRY(dt_check_mesh(call));
    DT_TRY(check_choices(dt_input(call, 0), "tokens", dt_input(call, 1),
                         (int)dt_input(call, 0)->ndim - 1));
    if (experts ? experts->spec->ndim == 0 : in[2].scalar.kind != DT_KIND_INTEGER) {
        return dt_invalid("`experts` is their number, or a tensor whose dim 0 counts them");
    }
    int64_t count = experts ? experts->spec->shape[0] : in[2].scalar.integer;
    DT_TRY(check_count("the number of experts", count, MOST_EXPERTS));
    dt_chain c = {0};
    dt_operand both[2] = {0};
    if (dt_is_given(&in[3])) {
        DT_TRY(check_count("the capacity", in[3].scalar.integer, INT32_MAX));
        dispatch_slots(&c, in, count, in[3].scalar.integer, both);
    } else {
        dispatch_all(&c, in, count, both);
    }
    return dt_chain_end_all(&c, both, 2, results);
}

static dt_status check_rows(const dt_spec *rows, const dt_spec *ends, const dt_spec *ids) {
    DT_TRY(dt_check_floats(rows));
    int64_t sequences = dt_product((int)dt_max(ids->ndim - 2, 0), ids->shape);
    bool fits = rows->ndim == 3 ? rows->shape[0] == ends->shape[0] &&
                                      (sequences ? rows->shape[1] % sequences : rows->shape[1]) == 0
                                : rows->ndim == 2 && rows->shape[0] == dt_facts(ids)->numel;
    if (!fits || ends->ndim != 1) {
        return dt_invalid("rows of shape %s and ends of shape %s are not what ids of shape %s "
                          "dispatch",
                          dt_shape_text_of(rows).chars, dt_shape_text_of(ends).chars,
                          dt_shape_text_of(ids).chars);
    }
    return check_count("the number of experts", ends->shape[0], MOST_EXPERTS);
}

static dt_status moe_combine(const dt_call *call, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    const dt_spec *rows = dt_input(call, 0);
    dt_spec out = *dt_input(call, 3);
    DT_TRY(dt_check_mesh(call));
    DT_TRY(check_choices(dt_input(call, 3), "weights", dt_input(call, 2), (int)out.ndim));
    DT_TRY(check_rows(rows, dt_input(call, 1), dt_input(call, 2)));
    dt_chain c = {0};
    dt_operand weights = dt_chain_cast(&c, in[3], rows->dtype);
    dt_operand sums = !weights.tensor ? weights
                      : rows->ndim == 3
                          ? combine_slots(&c, in[0], in[2], weights)
                          : combine_all(&c, in[0], in[2], weights, dt_input(call, 1)->shape[0]);
    out.shape[out.ndim - 1] = rows->shape[rows->ndim - 1];
    return dt_chain_end(&c, by_token(&c, dt_chain_reshape(&c, sums, out.ndim, out.shape), &out),
                        result);
}

#define IDS DT_TENSOR("ids", .doc = "[..., k]: the experts that each token chose")

static dt_op rows[] = {
    {.name = "moe_dispatch",
     .doc = "Sends a copy of each token to each expert that it chose. The rows are ordered by "
            "expert and then by token, and `ends` has the row after each expert's last.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("x", .doc = "[..., width]"), IDS,
         DT_OPERAND("experts", .layout_only = true,
                    .doc = "their number, or their weights, whose layout the rows follow"),
         DT_INTEGER("capacity", .keyword = true, .initial = NAN,
                    .doc = "the most tokens that an expert takes from one sequence; the rows are "
                           "then [experts, sequences * capacity, width]")),
     .results = {{.name = "rows"}, {.name = "ends"}},
     .compose = moe_dispatch},
    {.name = "moe_combine",
     .doc = "The reverse of moe_dispatch: gives each token the weighted sum of its rows.",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("rows"), DT_TENSOR("ends"), IDS,
                       DT_TENSOR("weights", .doc = "[..., k]; the result lies as they do")),
     .compose = moe_combine},
};

DT_OPS("network", rows)
