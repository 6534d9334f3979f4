/* Dropout. */
#include "dispatch/factory.h"
#include "dispatch/steps.h"

/* True where an element is kept. The draw is float32 for every dtype, so all have one mask. */
static dt_operand survivors(dt_chain *c, const dt_spec *like, double p, dt_generator *generator) {
    dt_spec draft = dt_spec_replicated(like, dt_axes_of_kind(like, DT_PARTIAL));
    draft.dtype = DT_FLOAT32;
    dt_pattern uniform = {.kind = DT_PATTERN_UNIFORM, .a = dt_real(0), .b = dt_real(1)};
    const dt_spec *spec = dt_chain_intern(c, &draft);
    dt_tensor *made = NULL;
    dt_operand draws =
        dt_chain_adopt(c, spec ? dt_draw(spec, uniform, generator, &made) : c->status, &made);
    dt_operand kept = DT_DO(c, "ge", draws, dt_number(p));
    dt_chain_drop(c, draws);
    return kept;
}

static dt_status dropout(const dt_call *call, dt_tensor **result) {
    double p = dt_real_of(call, "p");
    if (!(p >= 0 && p <= 1)) {
        return dt_invalid("the probability must be from 0 to 1, not %g", p);
    }
    DT_TRY(dt_check_floats(dt_input(call, 0)));
    dt_chain c = {0};
    dt_operand kept = survivors(&c, dt_input(call, 0), p, dt_argument_of(call, "generator")->data);
    dt_operand scaled = DT_DO(&c, "mul", call->arguments[0], dt_number(p < 1 ? 1 / (1 - p) : 0));
    return dt_chain_end(&c, DT_DO(&c, "where", kept, scaled, dt_whole(0)), result);
}

static dt_op rows[] = {
    {.name = "dropout",
     .doc = "Zeros each element with probability p, and scales the others by 1 / (1 - p).",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_REAL("p", .optional = true, .initial = 0.5),
                                 DT_GENERATOR("generator", .keyword = true)),
     .compose = dropout},
};

DT_OPS("network", rows)
