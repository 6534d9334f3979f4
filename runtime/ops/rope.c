/* Rotary positions. The pair x[..., t, j] and x[..., t, j + d / 2] turns by the angle
 * (offset + t) * (1 / theta^(2j / d)), where t is a global index. The quotient, and then the
 * product, are rounded to the math dtype. */
#include "dispatch/derivative.h"
#include "dispatch/steps.h"

enum {
    X,
    OFFSET,
    THETA,
    INVERSE
};

static dt_status check(const dt_call *call, const dt_typing *typing) {
    const dt_operand *in = call->arguments;
    const dt_spec *x = dt_input(call, X);
    double theta = in[THETA].tensor ? 1 : dt_real_of(call, "theta");
    (void)typing;
    if (x->shape[x->ndim - 1] % 2 != 0) {
        return dt_invalid("turns pairs of elements, so the last dim of shape %s must be even",
                          dt_shape_text((int)x->ndim, x->shape).chars);
    }
    if (!(theta > 0 && isfinite(theta))) {
        return dt_invalid("theta must be positive and finite, not %g", theta);
    }
    return !in[OFFSET].tensor && in[OFFSET].scalar.integer < 0
               ? dt_invalid("the offset is a position, so it cannot be negative")
               : DT_OK;
}

/* The global indices of a piece's rows, which may be several ranges. */
static dt_operand rows_of(dt_chain *c, const dt_spec *x, const dt_piece *piece) {
    int time = (int)x->ndim - 2;
    dt_operand places = dt_chain_arange(c, x, time, 0, 1);
    dt_operand rows = places;
    int64_t at = 0;
    int64_t skipped = 0;
    for (const dt_range *range = piece->ranges[time]; at < x->shape[time]; range++) {
        dt_operand later = DT_DO(c, "ge", places, dt_whole(at));
        rows = DT_DO(c, "add", rows, DT_DO(c, "mul", later, dt_whole(range->lo - at - skipped)));
        skipped = range->lo - at;
        at += range->hi - range->lo;
    }
    return rows;
}

static void turn(dt_chain *c, const dt_call *call, const dt_launch *launch, dt_operand *results) {
    const dt_operand *in = call->arguments;
    dt_spec half = *dt_input(call, X);
    int last = (int)half.ndim - 1;
    int64_t pairs = half.shape[last] /= 2;
    dt_operand j = dt_chain_cast(c, dt_chain_arange(c, &half, last, 0, 1), DT_FLOAT64);
    dt_operand period = DT_DO(c, "pow", in[THETA], DT_DO(c, "div", j, dt_whole(pairs)));
    dt_operand frequency = DT_DO(c, "div", dt_whole(in[INVERSE].scalar.integer ? -1 : 1), period);
    dt_operand position = DT_DO(c, "add", rows_of(c, &half, launch->pieces[X]), in[OFFSET]);
    dt_operand angle = DT_DO(c, "mul", position, dt_chain_cast(c, frequency, launch->math));
    dt_operand cos = DT_DO(c, "cos", angle);
    dt_operand sin = DT_DO(c, "sin", angle);
    dt_operand a = dt_chain_slice(c, in[X], last, 0, pairs);
    dt_operand b = dt_chain_slice(c, in[X], last, pairs, 2 * pairs);
    dt_operand first = DT_DO(c, "sub", DT_DO(c, "mul", a, cos), DT_DO(c, "mul", b, sin));
    dt_operand second = DT_DO(c, "add", DT_DO(c, "mul", b, cos), DT_DO(c, "mul", a, sin));
    results[0] = dt_chain_cat(c, first, second, last);
}

static void derivative(dt_backward *b) {
    const dt_operand *in = b->call->arguments;
    b->grads[X] = DT_DO(b->chain, "rope", b->grad, in[OFFSET], in[THETA],
                        dt_whole(!in[INVERSE].scalar.integer));
}

static dt_op rows[] = {
    {.name = "rope",
     .doc =
         "Rotary positions on [..., time, dim]. Element j is paired with element j + dim / 2, as "
         "in Llama.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("x"),
         DT_INTEGER("offset", .keyword = true, .run_time = true, .doc = "the first row's position"),
         DT_REAL("theta", .keyword = true, .run_time = true, .initial = 10000),
         DT_BOOLEAN("inverse", .hidden = true)),
     .signature = "...tD->...tD",
     .typing = dt_float_typing,
     .check_numbers = check,
     .fallback = turn,
     .derivative = derivative,
     .saves = {1 << OFFSET | 1 << THETA}},
};

DT_OPS("network", rows)
