/* Covariance and correlation. Each row is a variable, and each column an observation. */
#include "ops/expression_rows.h"

static dt_status check_weights(const dt_spec *x, const dt_operand *weights, const char *name) {
    const dt_spec *spec = weights->tensor ? weights->tensor->spec : NULL;
    int64_t count = x->ndim ? x->shape[x->ndim - 1] : 1;
    if (spec && (spec->ndim > 1 || dt_facts(spec)->numel != count)) {
        return dt_invalid("%s needs an entry for each observation, so shape %s, not %s", name,
                          dt_shape_text(1, &count).chars, dt_shape_text_of(spec).chars);
    }
    return DT_OK;
}

static dt_status of_observations(const dt_call *call, dt_typing *typing) {
    const dt_spec *x = dt_input(call, 0);
    if (x->ndim > 2) {
        return dt_invalid("needs [variables, observations] or fewer dims, not shape %s",
                          dt_shape_text_of(x).chars);
    }
    for (int i = 1; i < call->count; i++) {
        DT_TRY(check_weights(x, &call->arguments[i], call->op->parameters[i].name));
    }
    DT_TRY(dt_floating_typing(call, typing));
    return dt_check_float_dtype(typing->out);
}

static dt_status cov(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_typing typing;
    DT_TRY(of_observations(call, &typing));
    const int64_t shape[] = {spec->ndim == 2 ? spec->shape[0] : 1,
                             spec->ndim ? spec->shape[spec->ndim - 1] : 1};
    dt_chain c = {0};
    dt_operand x = dt_chain_reduce_partials(&c, call->arguments[0]);
    x = dt_chain_reshape(&c, dt_chain_cast(&c, x, typing.math), 2, shape);
    dt_operand often = dt_chain_cast(&c, *dt_argument_of(call, "fweights"), typing.math);
    dt_operand trust = dt_chain_cast(&c, *dt_argument_of(call, "aweights"), typing.math);
    dt_operand correction = *dt_argument_of(call, "correction");
    dt_operand count = dt_whole(shape[1]);
    dt_operand matrix =
        DT_EVALUATE(&c,
                    "w = (given(often) ? often : 1) * (given(trust) ? trust : 1);"
                    "weighted = given(often) | given(trust); total = weighted ? sum(w) : count;"
                    "center = sum(x * w, [1], 1) / total; centered = x - center;"
                    "freedom = total - correction * (given(trust) ? sum(w * trust) / total : 1);"
                    "squeeze(matmul(centered, transpose(centered * w, 0, 1))"
                    "        / (weighted ? relu(freedom) : freedom > 0 ? freedom : 0))",
                    x, often, trust, correction, count);
    return dt_chain_end(&c, dt_chain_cast(&c, matrix, typing.out), result);
}

static dt_status corrcoef(const dt_call *call, dt_tensor **result) {
    dt_typing typing;
    DT_TRY(of_observations(call, &typing));
    dt_chain c = {0};
    dt_operand x = dt_chain_reduce_partials(&c, call->arguments[0]);
    x = dt_chain_cast(&c, x, typing.math);
    dt_operand matrix =
        DT_EVALUATE(&c, "clamp(cov((x - mean(x, [-1], 1)) / std(x, [-1], 1)), -1, 1)", x);
    return dt_chain_end(&c, dt_chain_cast(&c, matrix, typing.out), result);
}

#define OBSERVATIONS DT_TENSOR("x", .doc = "[variables, observations], or one variable")

static dt_op rows[] = {
    {.name = "cov",
     .doc = "The covariance matrix of the rows.",
     .parameters = DT_PARAMETERS(
         OBSERVATIONS,
         DT_REAL("correction", .keyword = true, .initial = 1,
                 .doc = "it divides by the count less this"),
         DT_TENSOR("fweights", .keyword = true, .doc = "how often each observation was made"),
         DT_TENSOR("aweights", .keyword = true, .doc = "how much each observation counts")),
     .compose = cov},
    {.name = "corrcoef",
     .doc = "The matrix of Pearson's correlations between the rows.",
     .parameters = DT_PARAMETERS(OBSERVATIONS),
     .compose = corrcoef},
};

DT_OPS("product", rows)
