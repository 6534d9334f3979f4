/* Dropout, and other noise for training. */
#include "ops/expression_rows.h"

/* Uniform values, one for each index of the first `ndim` dims of x. The draw is float32 for every
 * dtype, so all have one mask. */
static dt_operand draw(dt_chain *c, const dt_call *call, int64_t ndim) {
    const dt_spec *like = dt_input(call, 0);
    unsigned whole = dt_axes_of_kind(like, DT_PARTIAL);
    for (int d = (int)ndim; d < like->ndim; d++) {
        whole |= dt_axes_cutting(like, d);
    }
    dt_spec draft = dt_spec_replicated(like, whole);
    draft.dtype = DT_FLOAT32;
    for (int64_t d = ndim; d < like->ndim; d++) {
        draft.shape[d] = 1;
    }
    return dt_chain_draw(c, call, &draft, DT_PATTERN_UNIFORM);
}

/* Gets which elements are kept. */
typedef dt_operand filling(dt_chain *c, dt_operand x, dt_operand kept, dt_operand p);

static dt_operand with_zeros(dt_chain *c, dt_operand x, dt_operand kept, dt_operand p) {
    double share = 1 - dt_scalar_real(p.scalar);
    return DT_DO(c, "where", kept, DT_DO(c, "mul", x, dt_number(share > 0 ? 1 / share : 0)),
                 dt_whole(0));
}

/* With the least value of selu. The mean and the variance are then brought back to 0 and 1. */
static dt_operand with_saturation(dt_chain *c, dt_operand x, dt_operand kept, dt_operand p) {
    x = dt_chain_widen(c, x);
    return DT_EVALUATE(c,
                       "least = -1.758099340847377;"
                       "scale = p < 1 ? ((1 - p) * (1 + p * least^2))^-0.5 : 0;"
                       "(where(kept, x, least) - p * least) * scale",
                       x, kept, p);
}

/* Elements that differ only in the dims after the first `ndim` are dropped together. */
static dt_status drop(const dt_call *call, filling *fill, int64_t ndim, dt_tensor **result) {
    dt_operand x = call->arguments[0];
    double p = dt_real_of(call, "p");
    if (!(p >= 0 && p <= 1)) {
        return dt_invalid("the probability must be from 0 to 1, not %g", p);
    }
    dt_chain c = {0};
    if (!dt_integer_of(call, "training")) {
        return dt_chain_end(&c, x, result);
    }
    DT_TRY(dt_check_floats(x.tensor->spec));
    dt_operand draws = draw(&c, call, ndim);
    dt_operand kept = DT_DO(&c, "ge", draws, dt_number(p));
    dt_chain_drop(&c, draws);
    return dt_chain_end(
        &c, dt_chain_cast(&c, fill(&c, x, kept, dt_number(p)), x.tensor->spec->dtype), result);
}

static dt_status dropout(const dt_call *call, dt_tensor **result) {
    return drop(call, with_zeros, dt_input(call, 0)->ndim, result);
}

static dt_status alpha_dropout(const dt_call *call, dt_tensor **result) {
    return drop(call, with_saturation, dt_input(call, 0)->ndim, result);
}

static dt_status feature_alpha_dropout(const dt_call *call, dt_tensor **result) {
    return drop(call, with_saturation, 2, result);
}

/* The shape is [batch, channels, ...]. `unbatched` is the number of dims that means no batch. */
static dt_status drop_channels(const dt_call *call, int64_t unbatched, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    if (spec->ndim < 2) {
        return dt_invalid("needs channels and more dims, but the shape is %s",
                          dt_shape_text_of(spec).chars);
    }
    return drop(call, with_zeros, spec->ndim == unbatched ? 1 : 2, result);
}

static dt_status dropout1d(const dt_call *call, dt_tensor **result) {
    return drop_channels(call, 2, result);
}

static dt_status dropout2d(const dt_call *call, dt_tensor **result) {
    return drop_channels(call, 0, result);
}

static dt_status dropout3d(const dt_call *call, dt_tensor **result) {
    return drop_channels(call, 4, result);
}

static dt_status rrelu(const dt_call *call, dt_tensor **result) {
    dt_operand x = call->arguments[0];
    double lower = dt_real_of(call, "lower");
    double upper = dt_real_of(call, "upper");
    DT_TRY(dt_check_floats(x.tensor->spec));
    if (!(lower <= upper)) {
        return dt_invalid("lower, %g, is above upper, %g", lower, upper);
    }
    dt_chain c = {0};
    dt_operand slope = dt_number((lower + upper) / 2);
    if (dt_integer_of(call, "training")) {
        dt_operand share = draw(&c, call, x.tensor->spec->ndim);
        slope = DT_DO(&c, "lerp", dt_number(lower), dt_number(upper), share);
    }
    dt_operand y = DT_DO(&c, "sloped_relu", x, slope);
    return dt_chain_end(&c, dt_chain_cast(&c, y, x.tensor->spec->dtype), result);
}

#define TRAINING(by_default) DT_BOOLEAN("training", DT_EITHER, .initial = (by_default))
#define GENERATOR DT_GENERATOR("generator", .keyword = true)
#define DROPOUT(op, by_default, text)                                                            \
    {                                                                                            \
        .name = #op, .doc = (text), .compose = op,                                               \
        .parameters =                                                                            \
            DT_PARAMETERS(DT_TENSOR("x"), DT_SETTING("p", 0.5), TRAINING(by_default), GENERATOR) \
    }

static dt_op rows[] = {
    DROPOUT(dropout, true,
            "Zeros each element with probability p, and scales the others by 1 / (1 - p). Unless "
            "`training`, it gives x itself."),
    DROPOUT(dropout1d, true,
            "`dropout` of whole channels, in [batch, channels, time] or [channels, time]."),
    DROPOUT(dropout2d, true, "`dropout` of whole channels, in [batch, channels, height, width]."),
    DROPOUT(dropout3d, true,
            "`dropout` of whole channels, in [batch, channels, depth, height, width] or the same "
            "without a batch."),
    DROPOUT(alpha_dropout, false,
            "The dropout for `selu`, which keeps a mean of 0 and a variance of 1."),
    DROPOUT(feature_alpha_dropout, false,
            "`alpha_dropout` of whole channels, in [batch, channels, ...]."),
    {.name = "rrelu",
     .doc = "`leaky_relu` with a random slope for each element, or unless `training` their mean.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_SETTING("lower", 1.0 / 8),
                                 DT_SETTING("upper", 1.0 / 3), TRAINING(false), GENERATOR),
     .compose = rrelu},
};

DT_OPS("network", rows)
