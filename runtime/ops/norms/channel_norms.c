/* The norms whose weights go with the channels: batch, instance, group and local response norm.
 * Statistics are reductions of the global tensor, so no layout changes them. */
#include <inttypes.h>

#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/images/windows.h"

/* ---- Standardizing ---- */

enum {
    X,
    MEAN,
    FACTOR,
    WEIGHT,
    BIAS,
    DIMS
};

static void rescale(dt_chain *c, const dt_call *call, const dt_launch *launch,
                    dt_operand *results) {
    const dt_operand *in = call->arguments;
    (void)launch;
    results[0] = DT_DO(c, "add", DT_DO(c, "mul", DT_DO(c, "sub", in[0], in[1]), in[2]), in[3]);
}

static dt_operand weighted(dt_chain *c, dt_operand x, dt_operand weight) {
    return weight.tensor ? DT_DO(c, "mul", x, weight) : x;
}

/* (x - mean) * factor * weight + bias, where all but x are in its math dtype. */
static dt_status standardize(const dt_call *call, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    dt_chain c = {0};
    dt_operand bias = in[BIAS].tensor ? in[BIAS] : dt_number(0);
    dt_operand y =
        DT_DO(&c, "rescale", in[X], in[MEAN], weighted(&c, in[FACTOR], in[WEIGHT]), bias);
    return dt_chain_end(&c, y, result);
}

/* Sums those of `dims` along which the weight and the bias are constant. Every gradient needs these
 * sums, so the rest of each one works on small tensors. */
static dt_operand channel_sums(dt_backward *b, dt_operand x, unsigned dims) {
    const dt_spec *vector = b->specs[WEIGHT] ? b->specs[WEIGHT] : b->specs[BIAS];
    for (int d = 0; vector && d < vector->ndim; d++) {
        dims &= ~((unsigned)(vector->shape[d] != 1) << (d + 1));
    }
    int64_t room[DT_MAX_DIMS];
    return dims ? DT_DO(b->chain, "sum", x, dt_dims_list(dims, room), dt_whole(true)) : x;
}

/* The mean over `dims` of terms whose channel sums are given, each times its weight. */
static dt_operand weighted_mean(dt_backward *b, dt_operand sums, unsigned dims) {
    dt_chain *c = b->chain;
    sums = dt_chain_reduce(c, "sum", weighted(c, sums, b->call->arguments[WEIGHT]), dims);
    return DT_DO(c, "div", sums, dt_whole(dt_count_along(b->specs[X], dims)));
}

/* The mean and the factor are those of x over `dims`, or constants if there are no dims. The
 * gradients of the weight and the bias are left to be summed further. */
static void derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_operand *in = b->call->arguments;
    unsigned dims = (unsigned)in[DIMS].scalar.integer;
    bool through_moments = b->wanted[X] && dims;
    dt_operand grad = dt_chain_widen(c, b->grad);
    dt_operand zero = dt_number(0);
    dt_operand y = {0};
    dt_operand along_y = {0};
    if (b->wanted[WEIGHT] || through_moments) {
        y = DT_DO(c, "rescale", dt_chain_widen(c, in[X]), in[MEAN], in[FACTOR], zero);
        dt_operand products = DT_DO(c, "mul", grad, y);
        along_y = channel_sums(b, products, dims);
        dt_chain_drop(c, along_y.tensor == products.tensor ? dt_none() : products);
    }
    dt_operand sums = b->wanted[BIAS] || through_moments ? channel_sums(b, grad, dims) : dt_none();
    b->grads[BIAS] = b->wanted[BIAS] ? sums : dt_of(NULL);
    b->grads[WEIGHT] = b->wanted[WEIGHT] ? along_y : dt_of(NULL);
    if (b->wanted[X]) {
        b->grads[X] = DT_DO(c, "mul", grad, weighted(c, in[FACTOR], in[WEIGHT]));
    }
    if (through_moments) {
        dt_operand shift = DT_DO(c, "mul", weighted_mean(b, sums, dims), in[FACTOR]);
        dt_operand slope = DT_DO(c, "mul", weighted_mean(b, along_y, dims), in[FACTOR]);
        b->grads[X] = DT_DO(c, "sub", b->grads[X], DT_DO(c, "rescale", y, zero, slope, shift));
    }
}

typedef struct moments {
    dt_operand mean;
    dt_operand variance;
} moments;

/* In two passes, since the mean of the squares loses the variance where the mean is large. */
static moments moments_of(dt_chain *c, dt_operand x, unsigned dims) {
    dt_operand wide = dt_chain_widen(c, dt_chain_detach(c, x));
    moments m = {.mean = dt_chain_reduce(c, "mean", wide, dims)};
    dt_operand deviations = DT_DO(c, "sub", wide, m.mean);
    dt_operand squares = DT_DO(c, "mul", deviations, deviations);
    m.variance = dt_chain_reduce(c, "mean", squares, dims);
    dt_chain_drop(c, deviations);
    dt_chain_drop(c, squares);
    return m;
}

/* The call's vector of that name, if it is given, shaped to broadcast against x. The channels are
 * the `count` dims after the batch. */
static dt_operand per_channel(dt_chain *c, const dt_call *call, const char *name, dt_operand x,
                              int count) {
    dt_operand vector = *dt_argument_of(call, name);
    if (!vector.tensor || !x.tensor) {
        return dt_none();
    }
    const dt_spec *spec = x.tensor->spec;
    int64_t shape[DT_MAX_DIMS];
    for (int d = 1; d < spec->ndim; d++) {
        shape[d - 1] = d <= count ? spec->shape[d] : 1;
    }
    return dt_chain_reshape(c, dt_chain_cast(c, vector, dt_math_dtype(spec->dtype)), spec->ndim - 1,
                            shape);
}

static dt_operand normalized(dt_chain *c, const dt_call *call, dt_operand x, moments m,
                             unsigned dims, int channel_dims) {
    dt_operand factor =
        DT_DO(c, "rsqrt", DT_DO(c, "add", m.variance, *dt_argument_of(call, "eps")));
    return DT_DO(c, "standardize", x, m.mean, factor,
                 per_channel(c, call, "weight", x, channel_dims),
                 per_channel(c, call, "bias", x, channel_dims), dt_whole(dims));
}

/* Every tensor after x is a vector, with an entry for each channel. */
static dt_status check_vectors(const dt_call *call, int least_dims) {
    const dt_spec *x = dt_input(call, 0);
    DT_TRY(dt_check_mesh(call));
    DT_TRY(dt_check_floats(x));
    if (x->ndim < least_dims) {
        return dt_invalid("needs [batch, channels%s], not %s", least_dims > 2 ? ", image" : ", ...",
                          dt_shape_text_of(x).chars);
    }
    for (int i = 1; i < call->count; i++) {
        const dt_parameter *parameter = &call->op->parameters[i];
        const dt_spec *given = call->arguments[i].tensor ? dt_input(call, i) : NULL;
        int ndim = dt_is_operand(parameter);
        if (given && (given->ndim != ndim || (ndim && given->shape[0] != x->shape[1]))) {
            return dt_invalid("%s must have the shape %s for an input of %s, not %s",
                              parameter->name, dt_shape_text(ndim, x->shape + 1).chars,
                              dt_shape_text_of(x).chars, dt_shape_text_of(given).chars);
        }
        DT_TRY(given ? dt_check_floats(given) : DT_OK);
    }
    return DT_OK;
}

/* ---- With running statistics ---- */

enum {
    RUNNING_MEAN = 1,
    RUNNING_VAR,
    USES_INPUT = 5
};

static dt_status check_running(const dt_call *call, unsigned dims) {
    const dt_tensor *mean = call->arguments[RUNNING_MEAN].tensor;
    const dt_tensor *variance = call->arguments[RUNNING_VAR].tensor;
    const char *flag = call->op->parameters[USES_INPUT].name;
    const dt_spec *x = dt_input(call, 0);
    if (!mean != !variance || (!mean && !dims)) {
        return dt_invalid("needs both running_mean and running_var, or neither with %s = true",
                          flag);
    }
    if (mean && (mean->history || variance->history)) {
        return dt_invalid("no gradient passes to running statistics; detach() them");
    }
    if (dims && dt_count_along(x, dims) == 1) {
        return dt_invalid("an input of shape %s has only one value to take each variance from; "
                          "give it more, or use the running statistics, as a layer does in eval()",
                          dt_shape_text_of(x).chars);
    }
    return DT_OK;
}

/* What a running statistic becomes. An instance norm has a value for each sample. */
static dt_operand updated(dt_chain *c, const dt_call *call, int position, dt_operand values,
                          double correction) {
    dt_operand momentum = *dt_argument_of(call, "momentum");
    dt_operand kept = momentum.tensor ? DT_DO(c, "sub", dt_whole(1), momentum)
                                      : dt_number(1 - dt_scalar_real(momentum.scalar));
    dt_operand latest = DT_DO(c, "flatten", dt_chain_reduce(c, "mean", values, 1));
    latest = DT_DO(c, "mul", DT_DO(c, "mul", latest, dt_number(correction)), momentum);
    dt_operand old = dt_chain_widen(c, call->arguments[position]);
    return DT_DO(c, "add", DT_DO(c, "mul", old, kept), latest);
}

static void update_running(dt_chain *c, const dt_call *call, moments m, double count) {
    dt_operand values[] = {updated(c, call, RUNNING_MEAN, m.mean, 1),
                           updated(c, call, RUNNING_VAR, m.variance, count / (count - 1))};
    for (int i = 0; i < 2; i++) {
        DT_DO_IN_PLACE(c, "assign", call->arguments[RUNNING_MEAN + i], values[i]);
    }
}

static dt_status run_tracked(const dt_call *call, bool per_sample, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    if (spec->ndim == 1 && spec->shape[0] == 0) { /* an empty batch need not have channels */
        return dt_dispatch_named("clone", (dt_call){DT_ARGUMENTS(call->arguments[0])}, result);
    }
    DT_TRY(check_vectors(call, 2 + per_sample));
    unsigned dims = ((1U << spec->ndim) - 1) & ~(2U | per_sample);
    dims = call->arguments[USES_INPUT].scalar.integer ? dims : 0;
    DT_TRY(check_running(call, dims));
    dt_chain c = {0};
    dt_operand x = dt_chain_reduce_partials(&c, call->arguments[0]);
    moments m = dims ? moments_of(&c, x, dims)
                     : (moments){per_channel(&c, call, "running_mean", x, 1),
                                 per_channel(&c, call, "running_var", x, 1)};
    dt_operand y = normalized(&c, call, x, m, dims, 1);
    if (dims && call->arguments[RUNNING_MEAN].tensor && dt_facts(spec)->numel > 0) {
        update_running(&c, call, m, (double)dt_count_along(spec, dims));
    }
    return dt_chain_end(&c, y, result);
}

static dt_status batch_norm(const dt_call *call, dt_tensor **result) {
    return run_tracked(call, false, result);
}

static dt_status instance_norm(const dt_call *call, dt_tensor **result) {
    return run_tracked(call, true, result);
}

/* ---- Without ---- */

static dt_status group_norm(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int64_t groups = dt_integer_of(call, "num_groups");
    DT_TRY(check_vectors(call, 2));
    if (groups < 1 || spec->shape[1] % groups != 0) {
        return dt_invalid("num_groups must be positive and divide the %" PRId64
                          " channels, but is %" PRId64,
                          spec->shape[1], groups);
    }
    if (spec->ndim == DT_MAX_DIMS) {
        return dt_invalid("takes at most %d dims; flatten the image", DT_MAX_DIMS - 1);
    }
    int64_t shape[DT_MAX_DIMS] = {spec->shape[0], groups, spec->shape[1] / groups};
    memcpy(shape + 3, spec->shape + 2, (size_t)(spec->ndim - 2) * sizeof *shape);
    unsigned dims = (2U << spec->ndim) - 4;
    dt_chain c = {0};
    dt_operand x = dt_chain_reduce_partials(&c, call->arguments[0]);
    x = dt_chain_reshape(&c, x, spec->ndim + 1, shape);
    dt_operand y = normalized(&c, call, x, moments_of(&c, x, dims), dims, 2);
    return dt_chain_end(&c, dt_chain_reshape(&c, y, spec->ndim, spec->shape), result);
}

static dt_status local_response_norm(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int64_t size = dt_integer_of(call, "size");
    DT_TRY(check_vectors(call, 3));
    if (size < 1 || size > INT32_MAX) {
        return dt_invalid("the size must be a positive number of channels, not %" PRId64, size);
    }
    dt_sliding s = {1, {size}, {1}, {size / 2}, {1}, {spec->shape[1]}};
    dt_windows channels = dt_sliding_windows(&s, 0, 1, spec->shape[1]);
    dt_chain c = {0};
    dt_operand x = dt_chain_widen(&c, dt_chain_reduce_partials(&c, call->arguments[0]));
    dt_operand sums = dt_chain_window_sums(&c, DT_DO(&c, "mul", x, x), &channels, false);
    dt_operand scaled = DT_DO(&c, "mul", sums, dt_number(dt_real_of(call, "alpha") / (double)size));
    dt_operand divisor = DT_DO(&c, "pow", DT_DO(&c, "add", scaled, *dt_argument_of(call, "k")),
                               *dt_argument_of(call, "beta"));
    return dt_chain_end(&c, dt_chain_cast(&c, DT_DO(&c, "div", x, divisor), spec->dtype), result);
}

#define INPUT DT_TENSOR("x", .doc = "[batch, channels, ...]")
#define AFFINE DT_TENSOR("weight", DT_EITHER), DT_TENSOR("bias", DT_EITHER)
#define EPS DT_REAL("eps", DT_EITHER, .run_time = true, .initial = 1e-5)
#define TRACKED(flag, initially)                                                                  \
    DT_PARAMETERS(                                                                                \
        INPUT, DT_TENSOR("running_mean", DT_EITHER), DT_TENSOR("running_var", DT_EITHER), AFFINE, \
        DT_BOOLEAN(flag, DT_EITHER, .initial = (initially),                                       \
                   .doc = "whether it uses x's statistics, and updates the running ones"),        \
        DT_REAL("momentum", DT_EITHER, .run_time = true, .initial = 0.1,                          \
                .doc = "the share of x's statistics in that update"),                             \
        EPS)

static dt_op rows[] = {
    {.name = "batch_norm",
     .doc =
         "Gives each channel mean 0 and variance 1 over the whole batch, however that is sharded. "
         "Then it multiplies by `weight` and adds `bias`.",
     .parameters = TRACKED("training", 0),
     .compose = batch_norm},
    {.name = "instance_norm",
     .doc = "Like `batch_norm`, but for each sample by itself.",
     .parameters = TRACKED("use_input_stats", 1),
     .compose = instance_norm},
    {.name = "group_norm",
     .doc =
         "Gives each group of a sample's channels mean 0 and variance 1. Then it multiplies each "
         "channel by its `weight` and adds its `bias`.",
     .parameters = DT_PARAMETERS(INPUT, DT_INTEGER("num_groups"), AFFINE, EPS),
     .compose = group_norm},
    {.name = "local_response_norm",
     .doc = "x / (k + alpha * m) ^ beta, where m is the mean square of `size` nearby channels.",
     .parameters = DT_PARAMETERS(
         INPUT, DT_INTEGER("size"), DT_REAL("alpha", DT_EITHER, .initial = 1e-4),
         DT_REAL("beta", DT_EITHER, .initial = 0.75), DT_REAL("k", DT_EITHER, .initial = 1)),
     .compose = local_response_norm},
    {.name = "standardize",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("mean"), DT_TENSOR("factor"),
                                 DT_TENSOR("weight", .optional = true),
                                 DT_TENSOR("bias", .optional = true), DT_INTEGER("dims")),
     .compose = standardize,
     .derivative = derivative,
     .saves = {[X] = 1 << X | 1 << MEAN | 1 << FACTOR | 1 << WEIGHT,
               [WEIGHT] = 1 << X | 1 << MEAN | 1 << FACTOR}},
    {.name = "rescale",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_OPERAND("mean"), DT_OPERAND("scale"),
                                 DT_OPERAND("shift")),
     .signature = "...,...,...,...->...",
     .typing = dt_float_typing,
     .fallback = rescale},
};

DT_OPS("network", rows)
