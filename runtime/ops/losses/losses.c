/* Losses that compare elements, or vectors along the last dim. class_losses.c and ctc.c have the
 * others. */
#include "ops/expression_rows.h"

static bool broadcasts_to(const dt_spec *from, const dt_spec *to) {
    bool fits = from->ndim <= to->ndim;
    for (int64_t d = 1; fits && d <= from->ndim; d++) {
        int64_t size = from->shape[from->ndim - d];
        fits = size == 1 || size == to->shape[to->ndim - d];
    }
    return fits;
}

static dt_status differ(const dt_spec *a, const dt_spec *b) {
    return dt_invalid("shapes %s and %s differ; reshape one to match the other",
                      dt_shape_text_of(a).chars, dt_shape_text_of(b).chars);
}

/* All dtypes count, also those of 0-d tensors. */
static dt_status floats(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    for (int i = 1; i < call->count; i++) {
        dtype = call->arguments[i].tensor ? dt_promote(dtype, dt_input(call, i)->dtype) : dtype;
    }
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return dt_check_float_dtype(dtype);
}

/* [n, 1] against [n] would compare every pair, which is never what was meant. So one operand must
 * have the shape to which all broadcast. */
static dt_status in_pairs(const dt_call *call, dt_typing *typing) {
    const dt_spec *largest = dt_input(call, 0);
    for (int i = 1; i < call->count; i++) {
        const dt_spec *next = call->arguments[i].tensor ? dt_input(call, i) : largest;
        if (!broadcasts_to(next, largest)) {
            DT_TRY(broadcasts_to(largest, next) ? DT_OK : differ(largest, next));
            largest = next;
        }
    }
    return floats(call, typing);
}

/* A target for each pair of vectors. */
static dt_status by_vector(const dt_call *call, dt_typing *typing) {
    dt_spec pairs = *dt_input(call, broadcasts_to(dt_input(call, 0), dt_input(call, 1)));
    pairs.ndim = dt_max(pairs.ndim - 1, 0);
    if (!broadcasts_to(dt_input(call, 2), &pairs)) {
        return dt_invalid(
            "the target needs an entry for each pair of vectors, so shape %s, not %s",
            dt_shape_text((int)pairs.ndim, pairs.shape).chars,
            dt_shape_text((int)dt_input(call, 2)->ndim, dt_input(call, 2)->shape).chars);
    }
    return floats(call, typing);
}

/* Of the setting that follows the operands. */
static dt_status not_negative(const dt_call *call, const dt_typing *typing) {
    int i = 0;
    while (call->op->parameters[i].type != DT_TYPE_REAL) {
        i++;
    }
    (void)typing;
    double value = dt_scalar_real(call->arguments[i].scalar);
    return value >= 0
               ? DT_OK
               : dt_invalid("%s must be 0 or more, not %g", call->op->parameters[i].name, value);
}

#define OPTION(name, number) DT_REAL(name, .keyword = true, .initial = (number))
#define FLAG(name, text) DT_BOOLEAN(name, .keyword = true, .doc = (text))
#define WEIGHT DT_TENSOR("weight", .keyword = true, .doc = "multiplies each loss")
#define LOSS(row, text, ...) DT_ROW(row, in_pairs, text, __VA_ARGS__, DT_LOSS_REDUCTION)
#define X_TARGET DT_TENSOR("x"), DT_TENSOR("target")

/* clang-format off */
static dt_expression_row of_elements[] = {
    /* ---- Differences ---- */
    {LOSS(mse_loss, "The squared differences. One operand may broadcast to the other's shape.",
          DT_TENSOR("a"), DT_TENSOR("b")),
     .value = "(a - b)^2"},
    {LOSS(l1_loss, "The absolute differences.", X_TARGET),
     .value = "abs(x - target)"},
    {LOSS(huber_loss, "Half the squared difference up to `delta`, and from there a straight line.",
          X_TARGET, OPTION("delta", 1)), .op.check_numbers = not_negative,
     .value = "huber(x - target, delta)"},
    {LOSS(smooth_l1_loss, "`huber_loss` divided by its delta, `beta`. With 0 it is `l1_loss`.",
          X_TARGET, OPTION("beta", 1)), .op.check_numbers = not_negative,
     .value = "beta == 0 ? abs(x - target) : huber(x - target, beta) / beta"},
    {DT_ROW(huber, floats, NULL, DT_TENSOR("x"), DT_REAL("delta")),
     .value = "size = abs(x); near = minimum(size, delta); near * (size - near / 2)",
     .gradients = {"grad * clamp(x, -delta, delta)"}},

    /* ---- Likelihoods ---- */
    {LOSS(binary_cross_entropy,
          "-target * log(x) - (1 - target) * log(1 - x), with neither logarithm below -100.",
          X_TARGET, WEIGHT),
     .value = "loss = binary_surprise(x, target); given(weight) ? loss * weight : loss"},
    {DT_ROW(binary_surprise, floats, NULL, X_TARGET),
     .value = "(target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100)",
     .gradients = {"grad * (x - target) / maximum((1 - x) * x, 1e-12)", "-grad * logit(x)"}},
    {LOSS(binary_cross_entropy_with_logits, "`binary_cross_entropy` of sigmoid(x), without overflow.",
          X_TARGET, WEIGHT,
          DT_TENSOR("pos_weight", .keyword = true, .doc = "multiplies the term of the positives")),
     .value = "positive = given(pos_weight) ? target * pos_weight : target;"
              "loss = (target - 1) * logsigmoid(-x) - positive * logsigmoid(x);"
              "given(weight) ? loss * weight : loss"},
    {DT_ROW(kl_div, in_pairs, "target * (log(target) - x), where x holds log-probabilities.",
            X_TARGET, FLAG("log_target", "whether the target holds logarithms too"),
            DT_CHOICE("reduction", .keyword = true, .choices = "mean|sum|none|batchmean",
                      .doc = "\"batchmean\" divides the sum by the size of dim 0")),
     .value = "log_target ? exp(target) * (target - x) : xlogy(target, target) - target * x"},
    {LOSS(poisson_nll_loss, "rate - target * log(rate), where x is the rate or its logarithm.",
          X_TARGET, DT_BOOLEAN("log_input", .keyword = true, .initial = true),
          FLAG("full", "adds Stirling's log(target!)"), OPTION("eps", 1e-8)),
     .value = "loss = log_input ? exp(x) - target * x : x - target * log(x + eps);"
              "count = full ? where(target > 1, target, 1) : 1;"
              "!full ? loss : loss + where(target > 1,"
              "                            count * log(count) - count + log(2 * pi * count) / 2, 0)"},
    {DT_ROW(gaussian_surprise, in_pairs, NULL, X_TARGET, DT_OPERAND("var"),
            DT_BOOLEAN("full"), DT_REAL("eps"), DT_LOSS_REDUCTION),
     .value = "v = at_least(where(var < 0, nan, var), eps);"
              "(log(full ? 2 * pi * v : v) + (x - target)^2 / v) / 2"},

    /* ---- Margins. A target is 1 or -1 ---- */
    {LOSS(soft_margin_loss, "log(1 + exp(-target * x)), for targets of 1 or -1.", X_TARGET),
     .value = "-logsigmoid(target * x)"},
    {LOSS(hinge_embedding_loss, "x where the target is 1, and relu(margin - x) where it is -1.",
          X_TARGET, OPTION("margin", 1)),
     .value = "where(target != -1, x, 0) + where(target != 1, clamp_min(margin - x, 0), 0)"},
    {LOSS(margin_ranking_loss, "relu(margin - target * (a - b)), for targets of 1 or -1.",
          DT_TENSOR("a"), DT_TENSOR("b"), DT_TENSOR("target"), OPTION("margin", 0)),
     .value = "clamp_min(margin - target * (a - b), 0)"},

    /* ---- Of vectors with one shape ---- */
    {LOSS(multilabel_soft_margin_loss,
          "The mean of `binary_cross_entropy_with_logits` over the last dim.", X_TARGET, WEIGHT),
     .value = "loss = (target - 1) * logsigmoid(-x) - target * logsigmoid(x);"
              "mean(given(weight) ? loss * weight : loss, [-1])"},
    {LOSS(triplet_margin_loss,
          "relu(margin + d(anchor, positive) - d(anchor, negative)), where d is "
          "`pairwise_distance`.",
          DT_TENSOR("anchor"), DT_TENSOR("positive"), DT_TENSOR("negative"), OPTION("margin", 1),
          OPTION("p", 2), OPTION("eps", 1e-6),
          FLAG("swap", "takes d(positive, negative) where that is less")),
     .value = "far = pairwise_distance(anchor, negative, p, eps);"
              "relu(margin + pairwise_distance(anchor, positive, p, eps)"
              "     - (swap ? minimum(far, pairwise_distance(positive, negative, p, eps)) : far))"},
};

static dt_expression_row of_vectors[] = {
    {DT_ROW(cosine_embedding_loss, by_vector,
            "1 - cosine where the target is 1, and relu(cosine - margin) where it is -1.",
            DT_TENSOR("a"), DT_TENSOR("b"), DT_TENSOR("target"), OPTION("margin", 0),
            DT_LOSS_REDUCTION),
     .value = "cosine = sum(a * b, [-1]) / sqrt((sum(a^2, [-1]) + 1e-12) * (sum(b^2, [-1]) + 1e-12));"
              "where(target == 1, 1 - cosine, where(target == -1, relu(cosine - margin), 0))"},
};
/* clang-format on */

DT_ELEMENTWISE_OPS("loss", of_elements)
DT_EXPRESSION_OPS("loss", of_vectors)

/* A variance that lacks the last dim is shared along it, where broadcasting would add the first. */
static dt_status gaussian_nll_loss(const dt_call *call, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    const dt_spec *x = dt_input(call, 0);
    dt_chain c = {0};
    dt_operand var = in[2];
    if (var.tensor && var.tensor->spec->ndim == x->ndim - 1) {
        var = DT_DO(&c, "unsqueeze", var, dt_whole(-1));
    }
    if (!in[2].tensor && !(dt_scalar_real(var.scalar) >= 0)) {
        c.status = dt_invalid("var must be 0 or more, not %g", dt_scalar_real(var.scalar));
    }
    return dt_chain_end(&c, DT_DO(&c, "gaussian_surprise", in[0], in[1], var, in[3], in[4], in[5]),
                        result);
}

static dt_op rows[] = {
    {.name = "gaussian_nll_loss",
     .doc = "(log(var) + (x - target)^2 / var) / 2, with var no less than eps.",
     .parameters =
         DT_PARAMETERS(X_TARGET, DT_OPERAND("var", .doc = "it may lack the last dim of x"),
                       FLAG("full", "adds log(2 pi) / 2"), OPTION("eps", 1e-6), DT_LOSS_REDUCTION),
     .compose = gaussian_nll_loss},
};

DT_OPS("loss", rows)
