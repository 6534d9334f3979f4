/* Losses. They are formulas of other rows, in float32 for half types, and are differentiated
 * through those. flag: a dt_loss_reduction. */
#include <string.h>

#include "ops/steps.h"

/* Two Partials of one spec share a collective. */
static void settle_both(dt_chain *c, dt_operand *a, dt_operand *b) {
    const dt_spec *spec = c->status == DT_OK ? a->tensor->spec : NULL;
    if (!spec || spec != b->tensor->spec || !dt_axes_of_kind(spec, DT_PARTIAL)) {
        *a = dt_chain_settle(c, *a);
        *b = dt_chain_settle(c, *b);
        return;
    }
    dt_operand pair = dt_chain_settle(c, DT_DO_WITH(c, "stack", DT_INTS(0), *a, *b));
    *a = DT_DO_WITH(c, "select", DT_INTS(0, 0), pair);
    *b = DT_DO_WITH(c, "select", DT_INTS(0, 1), pair);
}

/* ---- Classes. The operands are scores, ids and perhaps weights. position: the id to ignore ----
 */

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
    if (call->count < 3) {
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
    dt_operand column = DT_DO_WITH(c, "unsqueeze", DT_INTS(-1), ids);
    dt_operand picked = DT_DO_WITH(c, "gather", DT_INTS(-1), scores, column);
    return dt_chain_widen(c, DT_DO_WITH(c, "squeeze", DT_INTS(-1), picked));
}

static dt_operand negated_score(dt_chain *c, dt_operand scores, dt_operand ids) {
    return DT_DO(c, "neg", pick(c, scores, ids));
}

/* Sharded classes take two small collectives, and none in backward, where log_softmax would. */
static dt_operand surprise(dt_chain *c, dt_operand logits, dt_operand ids) {
    int last = (int)logits.tensor->spec->ndim - 1;
    if (dt_pieces_along(logits.tensor->spec, last) == 1) {
        logits = dt_chain_widen(c, logits);
        return negated_score(c, DT_DO_WITH(c, "log_softmax", DT_INTS(last), logits), ids);
    }
    logits = dt_chain_widen(c, dt_chain_settle(c, logits));
    dt_operand top = dt_chain_reduce(c, "max", dt_chain_detach(c, logits), 1U << last);
    dt_operand shifted = DT_DO(c, "sub", logits, top);
    dt_operand total = DT_DO_WITH(c, "sum", DT_INTS(last), DT_DO(c, "exp", shifted));
    dt_operand picked = pick(c, shifted, ids);
    settle_both(c, &total, &picked);
    return DT_DO(c, "sub", DT_DO(c, "log", total), picked);
}

static dt_status classify(dt_operand (*loss_of)(dt_chain *, dt_operand, dt_operand),
                          const dt_call *call, dt_tensor **result) {
    DT_TRY(check_classes(call));
    dt_dtype dtype = dt_input(call, 0)->dtype;
    dt_operand zero = dt_whole(0);
    dt_chain c = {0};
    dt_operand ids = dt_chain_settle(&c, call->operands[1]);
    dt_operand counted = DT_DO(&c, "ne", ids, dt_whole(call->attributes->position));
    ids = DT_DO(&c, "where", counted, ids, zero);
    dt_operand loss = loss_of(&c, call->operands[0], ids);
    dt_operand weights = dt_chain_cast(&c, counted, dt_math_dtype(dtype));
    if (call->count == 3) {
        dt_operand by_class = dt_chain_cast(&c, call->operands[2], dt_math_dtype(dtype));
        by_class = DT_DO_WITH(&c, "unsqueeze", DT_INTS(-1), by_class);
        dt_operand by_id =
            DT_DO_WITH(&c, "squeeze", DT_INTS(-1), DT_DO(&c, "embedding", ids, by_class));
        weights = DT_DO(&c, "where", counted, dt_chain_settle(&c, by_id), zero);
        loss = DT_DO(&c, "mul", loss, weights);
    }
    loss = DT_DO(&c, "where", counted, loss, zero);
    if (call->attributes->flag == DT_LOSS_SUM) {
        loss = dt_chain_settle(&c, DT_DO(&c, "sum", loss));
    } else if (call->attributes->flag == DT_LOSS_MEAN) {
        dt_operand total = DT_DO(&c, "sum", loss);
        dt_operand count = DT_DO(&c, "sum", weights);
        settle_both(&c, &total, &count);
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
    dt_operand left = dt_chain_cast(&c, call->operands[0], dt_math_dtype(dtype));
    dt_operand right = dt_chain_cast(&c, call->operands[1], dt_math_dtype(dtype));
    left = dt_chain_settle(&c, left);
    right = dt_chain_settle(&c, right);
    dt_operand loss = DT_DO(&c, "pow", DT_DO(&c, "sub", left, right), dt_whole(2));
    if (call->attributes->flag != DT_LOSS_NONE) {
        const char *reduction = call->attributes->flag == DT_LOSS_SUM ? "sum" : "mean";
        loss = dt_chain_settle(&c, DT_DO(&c, reduction, loss));
    }
    return dt_chain_end(&c, dt_chain_cast(&c, loss, dtype), result);
}

static const dt_op rows[] = {
    {.name = "cross_entropy",
     .domain = "ids",
     .inputs = 3,
     .optional = 1,
     .compose = cross_entropy},
    {.name = "nll_loss", .domain = "ids", .inputs = 3, .optional = 1, .compose = nll_loss},
    {.name = "mse_loss", .inputs = 2, .self_contained = true, .compose = mse_loss},
};

const dt_family dt_loss_ops = {"loss", rows, DT_COUNT(rows)};
