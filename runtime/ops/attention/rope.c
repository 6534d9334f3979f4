/* Rotary positions. The pair x[..., t, j] and x[..., t, j + d / 2] turns by the angle
 * (offset + position) * frequency. Unless they are given, the position is the global index t, and
 * the frequency is 1 / theta^(2j / d). Angles are float64, since at position 100,000 float32 would
 * miss one by 0.004. */
#include "dispatch/derivative.h"
#include "dispatch/steps.h"

enum {
    X,
    OFFSET,
    THETA,
    INVERSE,
    IDS,
    FREQUENCIES
};

enum {
    DEFAULT_THETA = 10000
};

static dt_status typing(const dt_call *call, dt_typing *result) {
    const dt_operand *in = call->arguments;
    dt_dtype dtype = dt_input(call, X)->dtype;
    *result = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    DT_TRY(dt_check_floats(dt_input(call, X)));
    DT_TRY(in[IDS].tensor ? dt_check_ids(dt_input(call, IDS)) : DT_OK);
    return in[FREQUENCIES].tensor ? dt_check_floats(dt_input(call, FREQUENCIES)) : DT_OK;
}

static dt_status check_ids(const dt_spec *x, const dt_spec *ids) {
    bool fits = ids->ndim == 1 || (ids->ndim == 2 && x->ndim > 2 &&
                                   (ids->shape[0] == 1 || ids->shape[0] == x->shape[0]));
    return fits && ids->shape[ids->ndim - 1] == x->shape[x->ndim - 2]
               ? DT_OK
               : dt_invalid("position_ids must be [time] or [batch, time] for x of [batch, ..., "
                            "time, dim], but their shapes are %s and %s",
                            dt_shape_text_of(ids).chars, dt_shape_text_of(x).chars);
}

/* "abtD,at,F->abtD", where x has heads and both of the others are given. */
static dt_status signature(const dt_call *call, dt_text *text) {
    const dt_spec *x = dt_input(call, X);
    int leading = (int)x->ndim - 2;
    dt_add_factors(text, 'a', leading);
    dt_text_add(text, "tD");
    if (call->arguments[IDS].tensor) {
        DT_TRY(leading >= 0 ? check_ids(x, dt_input(call, IDS)) : DT_OK);
        dt_text_add(text, dt_input(call, IDS)->ndim == 2 ? ",at" : ",t");
    } else {
        dt_text_add(text, ",");
    }
    dt_text_add(text, ",F->");
    dt_add_factors(text, 'a', leading);
    dt_text_add(text, "tD");
    return DT_OK;
}

static dt_status check_frequencies(const dt_call *call) {
    const dt_spec *x = dt_input(call, X);
    const dt_spec *given = dt_input(call, FREQUENCIES);
    if (2 * given->shape[0] != x->shape[x->ndim - 1]) {
        return dt_invalid("needs a frequency for each pair in the last dim of %s, but the "
                          "frequencies have the shape %s",
                          dt_shape_text_of(x).chars, dt_shape_text(1, given->shape).chars);
    }
    return call->arguments[THETA].tensor || dt_real_of(call, "theta") != DEFAULT_THETA
               ? dt_invalid("the frequencies take the place of theta, so give only one of them")
               : DT_OK;
}

static dt_status check(const dt_call *call, const dt_typing *typing) {
    const dt_operand *in = call->arguments;
    const dt_spec *x = dt_input(call, X);
    double theta = in[THETA].tensor ? 1 : dt_real_of(call, "theta");
    (void)typing;
    if (x->shape[x->ndim - 1] % 2 != 0) {
        return dt_invalid("turns pairs of elements, so the last dim of shape %s must be even",
                          dt_shape_text_of(x).chars);
    }
    DT_TRY(in[FREQUENCIES].tensor ? check_frequencies(call) : DT_OK);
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

/* Makes the ids broadcast against x. */
static dt_operand align_ids(dt_chain *c, dt_operand ids, int64_t ndim) {
    for (int64_t d = 3; ids.tensor && ids.tensor->spec->ndim > 1 && d < ndim; d++) {
        ids = DT_DO(c, "unsqueeze", ids, dt_whole(1));
    }
    return dt_chain_cast(c, DT_DO(c, "unsqueeze", ids, dt_whole(-1)), DT_INT64);
}

static dt_operand frequencies_of(dt_chain *c, const dt_operand *in, const dt_spec *half) {
    int last = (int)half->ndim - 1;
    if (in[FREQUENCIES].tensor) {
        return dt_chain_cast(c, in[FREQUENCIES], DT_FLOAT64);
    }
    dt_operand j = dt_chain_cast(c, dt_chain_arange(c, half, last, 0, 1), DT_FLOAT64);
    dt_operand period = DT_DO(c, "pow", in[THETA], DT_DO(c, "div", j, dt_whole(half->shape[last])));
    return DT_DO(c, "div", dt_whole(1), period);
}

static void turn(dt_chain *c, const dt_call *call, const dt_launch *launch, dt_operand *results) {
    const dt_operand *in = call->arguments;
    dt_spec half = *dt_input(call, X);
    int last = (int)half.ndim - 1;
    int64_t pairs = half.shape[last] /= 2;
    dt_operand rows =
        in[IDS].tensor ? align_ids(c, in[IDS], half.ndim) : rows_of(c, &half, launch->pieces[X]);
    dt_operand position = DT_DO(c, "add", rows, in[OFFSET]);
    dt_operand angle = DT_DO(c, "mul", position, frequencies_of(c, in, &half));
    angle = in[INVERSE].scalar.integer ? DT_DO(c, "neg", angle) : angle;
    dt_operand cos = dt_chain_cast(c, DT_DO(c, "cos", angle), launch->math);
    dt_operand sin = dt_chain_cast(c, DT_DO(c, "sin", angle), launch->math);
    dt_operand a = dt_chain_slice(c, in[X], last, 0, pairs);
    dt_operand b = dt_chain_slice(c, in[X], last, pairs, 2 * pairs);
    dt_operand first = DT_DO(c, "sub", DT_DO(c, "mul", a, cos), DT_DO(c, "mul", b, sin));
    dt_operand second = DT_DO(c, "add", DT_DO(c, "mul", b, cos), DT_DO(c, "mul", a, sin));
    results[0] = dt_chain_cat(c, first, second, last);
}

/* A result (a, b) moves along (-b, a) as its angle grows. This has x's leading dims, to be summed.
 */
static dt_operand frequency_gradient(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_operand *in = b->call->arguments;
    const dt_spec *spec = b->result.tensor->spec;
    int last = (int)spec->ndim - 1;
    int64_t pairs = spec->shape[last] / 2;
    dt_operand y = dt_chain_widen(c, b->result);
    dt_operand along_second = DT_DO(c, "mul", dt_chain_slice(c, y, last, 0, pairs),
                                    dt_chain_slice(c, b->grad, last, pairs, 2 * pairs));
    dt_operand along_first = DT_DO(c, "mul", dt_chain_slice(c, y, last, pairs, 2 * pairs),
                                   dt_chain_slice(c, b->grad, last, 0, pairs));
    dt_operand rows = in[IDS].tensor ? align_ids(c, in[IDS], spec->ndim)
                                     : dt_chain_arange(c, spec, last - 1, 0, 1);
    return DT_DO(c, "mul", DT_DO(c, "sub", along_second, along_first),
                 DT_DO(c, "add", rows, in[OFFSET]));
}

static void derivative(dt_backward *b) {
    const dt_operand *in = b->call->arguments;
    if (b->wanted[X]) {
        b->grads[X] = DT_DO(b->chain, "rope", b->grad, in[OFFSET], in[THETA],
                            dt_whole(!in[INVERSE].scalar.integer), in[IDS], in[FREQUENCIES]);
    }
    if (b->wanted[FREQUENCIES]) {
        b->grads[FREQUENCIES] = frequency_gradient(b);
    }
}

static dt_op rows[] = {
    {.name = "rope",
     .doc =
         "Rotary positions on [..., time, dim]. Element j is paired with element j + dim / 2, as "
         "in Llama.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("x"),
         DT_INTEGER("offset", .keyword = true, .run_time = true,
                    .doc = "it is added to every position"),
         DT_REAL("theta", .keyword = true, .run_time = true, .initial = DEFAULT_THETA),
         DT_BOOLEAN("inverse", .hidden = true),
         DT_TENSOR("position_ids", .keyword = true,
                   .doc = "integers, [time] or [batch, time]; by default 0, 1, 2, ..."),
         DT_TENSOR("frequencies", .keyword = true,
                   .doc = "[dim / 2], in radians per position; it takes the place of theta")),
     .write_signature = signature,
     .broadcasts = 1 << IDS,
     .typing = typing,
     .check_numbers = check,
     .fallback = turn,
     .derivative = derivative,
     .saves = {[X] = 1 << OFFSET | 1 << THETA | 1 << IDS | 1 << FREQUENCIES,
               [FREQUENCIES] = 1 << OFFSET | 1 << IDS | DT_RESULT}},
};

DT_OPS("network", rows)
