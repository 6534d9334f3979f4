/* Losses. They are formulas of other rows, in float32 for half types, and are differentiated
 * through those. */
#include "dispatch/steps.h"

enum {
    MEAN,
    SUM,
    NONE
};

/* Two Partials of one spec share a collective. */
static void reduce_both(dt_chain *c, dt_operand *a, dt_operand *b) {
    const dt_spec *spec = c->status == DT_OK ? a->tensor->spec : NULL;
    if (!spec || spec != b->tensor->spec || !dt_axes_of_kind(spec, DT_PARTIAL)) {
        *a = dt_chain_reduce_partials(c, *a);
        *b = dt_chain_reduce_partials(c, *b);
        return;
    }
    dt_operand pair =
        dt_chain_reduce_partials(c, DT_DO(c, "stack", dt_none(), dt_whole(0), *a, *b));
    *a = DT_DO(c, "select", pair, dt_whole(0), dt_whole(0));
    *b = DT_DO(c, "select", pair, dt_whole(0), dt_whole(1));
}

/* ---- Classes ---- */

static dt_status check_classes(const dt_call *call) {
    const dt_spec *scores = dt_input(call, 0);
    const dt_spec *ids = dt_input(call, 1);
    const dt_mesh *mesh;
    DT_TRY(dt_common_mesh(call, &mesh));
    DT_TRY(dt_check_floats(scores));
    DT_TRY(dt_check_ids(ids));
    if (scores->ndim != ids->ndim + 1 ||
        memcmp(scores->shape, ids->shape, (size_t)ids->ndim * sizeof *ids->shape) != 0) {
        return dt_invalid("scores of shape %s do not fit ids of shape %s; the scores need the ids' "
                          "dims, and then one for the classes",
                          dt_shape_text((int)scores->ndim, scores->shape).chars,
                          dt_shape_text((int)ids->ndim, ids->shape).chars);
    }
    if (!call->arguments[2].tensor) {
        return DT_OK;
    }
    const dt_spec *weight = dt_input(call, 2);
    if (weight->ndim != 1 || weight->shape[0] != scores->shape[ids->ndim]) {
        return dt_invalid("the weight must have one entry per class, so shape %s, not %s",
                          dt_shape_text(1, scores->shape + ids->ndim).chars,
                          dt_shape_text((int)weight->ndim, weight->shape).chars);
    }
    return dt_check_floats(weight);
}

/* The score of each id, in the math dtype. */
static dt_operand pick(dt_chain *c, dt_operand scores, dt_operand ids) {
    dt_operand column = DT_DO(c, "unsqueeze", ids, dt_whole(-1));
    dt_operand picked = DT_DO(c, "gather", scores, dt_whole(-1), column);
    return dt_chain_widen(c, DT_DO(c, "squeeze", picked, dt_whole(-1)));
}

static dt_operand negated_score(dt_chain *c, dt_operand scores, dt_operand ids) {
    return DT_DO(c, "neg", pick(c, scores, ids));
}

/* Sharded classes take two small collectives, and none in backward, where log_softmax would. */
static dt_operand surprise(dt_chain *c, dt_operand logits, dt_operand ids) {
    int last = (int)logits.tensor->spec->ndim - 1;
    if (dt_pieces_along(logits.tensor->spec, last) == 1) {
        logits = dt_chain_widen(c, logits);
        return negated_score(c, DT_DO(c, "log_softmax", logits, dt_whole(last)), ids);
    }
    logits = dt_chain_widen(c, dt_chain_reduce_partials(c, logits));
    dt_operand top = dt_chain_reduce(c, "max", dt_chain_detach(c, logits), 1U << last);
    dt_operand shifted = DT_DO(c, "sub", logits, top);
    dt_operand total = DT_DO(c, "sum", DT_DO(c, "exp", shifted), DT_INTS(last));
    dt_operand picked = pick(c, shifted, ids);
    reduce_both(c, &total, &picked);
    return DT_DO(c, "sub", DT_DO(c, "log", total), picked);
}

static dt_status classify(dt_operand (*loss_of)(dt_chain *, dt_operand, dt_operand),
                          const dt_call *call, dt_tensor **result) {
    DT_TRY(check_classes(call));
    dt_dtype dtype = dt_input(call, 0)->dtype;
    dt_operand zero = dt_whole(0);
    dt_chain c = {0};
    dt_operand ids = dt_chain_reduce_partials(&c, call->arguments[1]);
    dt_operand counted = DT_DO(&c, "ne", ids, *dt_argument_of(call, "ignore_index"));
    ids = DT_DO(&c, "where", counted, ids, zero);
    dt_operand loss = loss_of(&c, call->arguments[0], ids);
    dt_operand weights = dt_chain_cast(&c, counted, dt_math_dtype(dtype));
    if (call->arguments[2].tensor) {
        dt_operand by_class = dt_chain_cast(&c, call->arguments[2], dt_math_dtype(dtype));
        by_class = DT_DO(&c, "unsqueeze", by_class, dt_whole(-1));
        dt_operand by_id =
            DT_DO(&c, "squeeze", DT_DO(&c, "embedding", ids, by_class), dt_whole(-1));
        weights = DT_DO(&c, "where", counted, dt_chain_reduce_partials(&c, by_id), zero);
        loss = DT_DO(&c, "mul", loss, weights);
    }
    loss = DT_DO(&c, "where", counted, loss, zero);
    if (dt_integer_of(call, "reduction") == SUM) {
        loss = dt_chain_reduce_partials(&c, DT_DO(&c, "sum", loss));
    } else if (dt_integer_of(call, "reduction") == MEAN) {
        dt_operand total = DT_DO(&c, "sum", loss);
        dt_operand count = DT_DO(&c, "sum", weights);
        reduce_both(&c, &total, &count);
        loss = DT_DO(&c, "div", total, count);
    }
    return dt_chain_end(&c, dt_chain_cast(&c, loss, dtype), result);
}

static dt_status cross_entropy(const dt_call *call, dt_tensor **result) {
    return classify(surprise, call, result);
}

static dt_status nll_loss(const dt_call *call, dt_tensor **result) {
    return classify(negated_score, call, result);
}

/* ---- Squared error ---- */

static bool broadcasts_to(const dt_spec *from, const dt_spec *to) {
    bool fits = from->ndim <= to->ndim;
    for (int64_t d = 1; fits && d <= from->ndim; d++) {
        int64_t size = from->shape[from->ndim - d];
        fits = size == 1 || size == to->shape[to->ndim - d];
    }
    return fits;
}

static dt_status mse_loss(const dt_call *call, dt_tensor **result) {
    const dt_spec *a = dt_input(call, 0);
    const dt_spec *b = dt_input(call, 1);
    const dt_mesh *mesh;
    DT_TRY(dt_common_mesh(call, &mesh));
    dt_dtype dtype = dt_promote(a->dtype, b->dtype);
    DT_TRY(dt_check_floats(b->dtype == dtype ? b : a));
    /* [n, 1] against [n] would compare every pair, which is never what was meant. */
    if (!broadcasts_to(a, b) && !broadcasts_to(b, a)) {
        return dt_invalid("shapes %s and %s differ; reshape one to match the other",
                          dt_shape_text((int)a->ndim, a->shape).chars,
                          dt_shape_text((int)b->ndim, b->shape).chars);
    }
    dt_chain c = {0};
    dt_operand left = dt_chain_cast(&c, call->arguments[0], dt_math_dtype(dtype));
    dt_operand right = dt_chain_cast(&c, call->arguments[1], dt_math_dtype(dtype));
    left = dt_chain_reduce_partials(&c, left);
    right = dt_chain_reduce_partials(&c, right);
    dt_operand loss = DT_DO(&c, "pow", DT_DO(&c, "sub", left, right), dt_whole(2));
    if (dt_integer_of(call, "reduction") != NONE) {
        const char *reduction = dt_integer_of(call, "reduction") == SUM ? "sum" : "mean";
        loss = dt_chain_reduce_partials(&c, DT_DO(&c, reduction, loss));
    }
    return dt_chain_end(&c, dt_chain_cast(&c, loss, dtype), result);
}

#define REDUCTION DT_CHOICE("reduction", .keyword = true, .choices = "mean|sum|none")
#define BY_CLASS(scores)                                                                    \
    .domain = "ids",                                                                        \
    .parameters = DT_PARAMETERS(                                                            \
        DT_TENSOR(scores, .doc = "[..., classes]"), DT_TENSOR("ids", .doc = "[...]"),       \
        DT_TENSOR("weight", .keyword = true,                                                \
                  .doc = "one per class; the mean divides by the sum of the ids' weights"), \
        DT_INTEGER("ignore_index", .keyword = true, .initial = -100,                        \
                   .doc = "an id that has no loss and does not count in the mean"),         \
        REDUCTION)

static dt_op rows[] = {
    {.name = "cross_entropy",
     .doc = "-log_softmax(logits) at each id. Classes are the last dim, which may be sharded. A "
            "reduced loss is replicated.",
     BY_CLASS("logits"),
     .compose = cross_entropy},
    {.name = "nll_loss",
     .doc =
         "-log_probabilities at each id. Classes are the last dim. A reduced loss is replicated.",
     BY_CLASS("log_probabilities"),
     .compose = nll_loss},
    {.name = "mse_loss",
     .doc = "The squared differences. One operand may broadcast to the other's shape.",
     .parameters = DT_PARAMETERS(DT_TENSOR("a"), DT_TENSOR("b"), REDUCTION),
     .compose = mse_loss},
};

DT_OPS("loss", rows)
