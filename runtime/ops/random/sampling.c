/* Draws from distributions. Each is a function of one draw of float64 values, which no layout or
 * device changes, and nothing here adds floats. */
#include <inttypes.h>

#include "dispatch/derivative.h"
#include "ops/indexing/ids.h"
#include "ops/indexing/value_checks.h"

/* Uniform values in [0, 1) or standard normal ones, which lie as `like` does. */
static dt_operand draw(dt_chain *c, const dt_call *call, const dt_spec *like,
                       dt_pattern_kind kind) {
    dt_spec draft = dt_spec_reduced(like);
    draft.dtype = DT_FLOAT64;
    return dt_chain_draw(c, call, &draft, kind);
}

static dt_operand in_float64(dt_chain *c, dt_operand x) {
    return dt_chain_cast(c, dt_chain_reduce_partials(c, dt_chain_detach(c, x)), DT_FLOAT64);
}

static dt_status bernoulli(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_operand p = call->arguments[dt_is_given(&call->arguments[1])];
    DT_TRY(dt_check_mesh(call));
    DT_TRY(p.tensor ? dt_check_floats(p.tensor->spec) : DT_OK);
    if (!p.tensor && !(dt_scalar_real(p.scalar) >= 0 && dt_scalar_real(p.scalar) <= 1)) {
        return dt_invalid("the probability must be from 0 to 1, not %g", dt_scalar_real(p.scalar));
    }
    dt_chain c = {0};
    if (p.tensor) {
        p = in_float64(&c, p);
        p = dt_chain_require(&c, p, DT_EVALUATE(&c, "p >= 0 & p <= 1", p), p,
                             DT_REQUIRE_PROBABILITY);
    }
    if (p.tensor && p.tensor->spec->ndim > 0) {
        p = DT_DO(&c, "expand", p, dt_list(spec->ndim, spec->shape));
    }
    dt_operand drawn = DT_DO(&c, "lt", draw(&c, call, spec, DT_PATTERN_UNIFORM), p);
    return dt_chain_end(&c, dt_chain_cast(&c, drawn, spec->dtype), result);
}

/* ---- Categories. The weights are float64, and the largest of each row is 1 ---- */

/* Inverts the cumulative distribution. The weights become integers first, whose sums are the same
 * in any order. */
static dt_operand with_replacement(dt_chain *c, const dt_call *call, dt_operand weights,
                                   int64_t count) {
    const dt_spec *spec = weights.tensor->spec;
    int last = (int)spec->ndim - 1;
    double scale = ldexp(1, __builtin_clzll(spec->shape[last]) - 2); /* the total is below 2^62 */
    weights = dt_chain_cast(c, DT_DO(c, "mul", weights, dt_number(scale)), DT_INT64);
    dt_operand total = dt_chain_reduce(c, "sum", weights, 1U << last);
    dt_spec samples = dt_spec_gathered(spec, last);
    samples.shape[last] = count;
    dt_operand points = DT_DO(c, "mul", draw(c, call, &samples, DT_PATTERN_UNIFORM), total);
    points = dt_chain_cast(c, points, DT_INT64);
    return DT_EVALUATE(c, "count_below(cumsum(weights, -1), minimum(points, total - 1), 1)",
                       weights, points, total);
}

/* Each category waits for an exponential time with its weight as the rate, and the first win. */
static dt_operand without_replacement(dt_chain *c, const dt_call *call, dt_operand weights,
                                      int64_t count) {
    const dt_spec *spec = weights.tensor->spec;
    dt_operand choices =
        dt_chain_reduce(c, "sum", DT_EVALUATE(c, "weights > 0", weights), 1U << (spec->ndim - 1));
    weights = dt_chain_require(c, weights, DT_DO(c, "ge", choices, dt_whole(count)), choices,
                               DT_REQUIRE_CHOICES);
    dt_operand units = draw(c, call, spec, DT_PATTERN_UNIFORM);
    dt_operand speeds =
        DT_EVALUATE(c, "where(weights > 0, weights / -log(units), -1)", weights, units);
    dt_operand first[2] = {0};
    DT_DO_ALL(c, first, "topk", speeds, dt_whole(count));
    return first[1];
}

static dt_status multinomial(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int64_t count = dt_integer_of(call, "num_samples");
    int64_t categories = spec->ndim ? spec->shape[spec->ndim - 1] : 0;
    bool replaces = dt_integer_of(call, "replacement") || count == 1;
    DT_TRY(dt_check_floats(spec));
    if (categories == 0 || count < 1 || (!replaces && count > categories)) {
        return dt_invalid("cannot draw %" PRId64 " samples from %" PRId64 " categories%s", count,
                          categories,
                          count > categories && categories ? " without replacement" : "");
    }
    dt_chain c = {0};
    dt_operand x = in_float64(&c, call->arguments[0]);
    dt_operand largest = dt_chain_reduce(&c, "max", DT_EVALUATE(&c, "where(x >= 0, x, nan)", x),
                                         1U << (spec->ndim - 1));
    largest = dt_chain_require(&c, largest, DT_EVALUATE(&c, "largest > 0 & largest < inf", largest),
                               largest, DT_REQUIRE_WEIGHTS);
    x = DT_DO(&c, "div", x, largest);
    if (c.status == DT_OK) {
        x = (replaces ? with_replacement : without_replacement)(&c, call, x, count);
    }
    return dt_chain_end(&c, dt_chain_reduce_partials(&c, x), result);
}

/* ---- Draws in the shape of x ---- */

/* `formula` is in terms of the draws `u`, and the call's first and second numbers, `a` and `b`. */
static dt_status transform(const dt_call *call, dt_pattern_kind kind, const char *formula,
                           dt_tensor **result) {
    dt_chain c = {0};
    dt_operand u = draw(&c, call, dt_input(call, 0), kind);
    dt_operand a = call->arguments[1];
    dt_operand b = call->arguments[2];
    dt_operand drawn = DT_EVALUATE(&c, formula, u, a, b);
    return dt_chain_end(&c, dt_chain_cast(&c, drawn, dt_input(call, 0)->dtype), result);
}

static dt_status check_scale(const dt_call *call, const char *name) {
    DT_TRY(dt_check_floats(dt_input(call, 0)));
    double scale = dt_real_of(call, name);
    return scale > 0 ? DT_OK : dt_invalid("%s must be positive, not %g", name, scale);
}

static dt_status exponential(const dt_call *call, dt_tensor **result) {
    DT_TRY(check_scale(call, "lambd"));
    return transform(call, DT_PATTERN_UNIFORM, "-log(maximum(u, 1e-17)) / a", result);
}

static dt_status cauchy(const dt_call *call, dt_tensor **result) {
    DT_TRY(check_scale(call, "sigma"));
    return transform(call, DT_PATTERN_UNIFORM, "t = pi * (u - 0.5); a + b * sin(t) / cos(t)",
                     result);
}

static dt_status log_normal(const dt_call *call, dt_tensor **result) {
    DT_TRY(check_scale(call, "std"));
    return transform(call, DT_PATTERN_NORMAL, "exp(a + b * u)", result);
}

static dt_status geometric(const dt_call *call, dt_tensor **result) {
    double p = dt_real_of(call, "p");
    if (!(p > 0 && p <= 1)) {
        return dt_invalid("the probability must be above 0 and at most 1, not %g", p);
    }
    dt_operand arguments[] = {call->arguments[0], dt_number(log1p(-p)), call->arguments[2]};
    return transform(&(dt_call){call->op, call->count, .arguments = arguments}, DT_PATTERN_UNIFORM,
                     "floor(log(maximum(u, 1e-17)) / a) + 1", result);
}

/* A small change of a probability almost never changes what is drawn. */
static void zero_derivative(dt_backward *b) {
    for (int i = 0; i < b->call->count; i++) {
        if (b->wanted[i]) {
            b->grads[i] = dt_chain_full(b->chain, b->specs[i], dt_integer(0));
        }
    }
}

#define DRAW(op, text, ...)                                                     \
    .name = #op, .doc = (text), .compose = (op), .derivative = zero_derivative, \
    .parameters =                                                               \
        DT_PARAMETERS(DT_TENSOR("x"), __VA_ARGS__, DT_GENERATOR("generator", .keyword = true))

static dt_op rows[] = {
    {DRAW(bernoulli, "Draws 1 with probability p, and else 0, in x's shape and dtype.",
          DT_OPERAND("p", DT_EITHER, .doc = "by default x"))},
    {DRAW(multinomial,
          "Draws indices along the last dim, in proportion to x, which need not add up to 1.",
          DT_INTEGER("num_samples"), DT_BOOLEAN("replacement", DT_EITHER))},
    {DRAW(exponential, "Exponential draws with the rate lambd, in x's shape and dtype.",
          DT_SETTING("lambd", 1)),
     .in_place = true},
    {DRAW(cauchy, "Cauchy draws in x's shape and dtype.", DT_SETTING("median", 0),
          DT_SETTING("sigma", 1)),
     .in_place = true},
    {DRAW(log_normal, "e to the power of normal draws, in x's shape and dtype.",
          DT_SETTING("mean", 1), DT_SETTING("std", 2)),
     .in_place = true},
    {DRAW(geometric, "The number of trials up to the first success, in x's shape and dtype.",
          DT_REAL("p")),
     .in_place = true},
};

DT_OPS("random", rows)
