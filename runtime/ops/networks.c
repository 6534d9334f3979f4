/* The fused ops of neural networks. */
#include <math.h>

#include "ops/derivative.h"
#include "ops/factory.h"
#include "ops/steps.h"

/* The result has the first operand's dtype. */
static dt_status all_floats(const dt_call *call, dt_typing *typing) {
    for (int i = 0; i < call->count; i++) {
        DT_TRY(dt_check_floats(dt_input(call, i)));
    }
    dt_dtype dtype = dt_input(call, 0)->dtype;
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

/* ---- Softmax. ints: the dim. The primitive's counts from 0, and its flag takes logarithms ---- */

static dt_status whole_softmax_signature(const dt_call *call, dt_text *text) {
    dt_text dims = {""};
    dt_add_factors_except(&dims, dt_input(call, 0), (int)call->attributes->ints[0], 'N');
    dt_text_add(text, "%s->%s", dims.chars, dims.chars);
    return DT_OK;
}

static dt_status whole_softmax(dt_launch *work) {
    const dt_attributes *given = work->call->attributes;
    if (work->out.ndim == 0) {
        dt_array_insert_dim(&work->out, 0);
        dt_array_insert_dim(work->inputs, 0);
    }
    return work->device->softmax(&work->out, work->inputs, (int)given->ints[0], given->flag);
}

/* Only each row's largest element and its sum travel. */
static dt_operand sharded_softmax(dt_chain *c, dt_operand x, int dim, bool logarithm) {
    x = dt_chain_widen(c, dt_chain_settle(c, x));
    dt_operand shifted = DT_DO(c, "sub", x, dt_chain_reduce(c, "max", x, 1U << dim));
    dt_operand terms = DT_DO(c, "exp", shifted);
    dt_operand total = dt_chain_reduce(c, "sum", terms, 1U << dim);
    dt_chain_drop(c, logarithm ? terms : shifted);
    return logarithm ? DT_DO(c, "sub", shifted, DT_DO(c, "log", total))
                     : DT_DO(c, "div", terms, total);
}

static dt_status any_softmax(const dt_call *call, bool logarithm, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int dim;
    DT_TRY(dt_check_floats(spec));
    DT_TRY(dt_named_dim(spec, call->attributes, &dim));
    if (dt_pieces_along(spec, dim) == 1) {
        dt_attributes along = {.count = 1, .ints = {dim}, .flag = logarithm};
        return dt_run("whole_softmax", call->operands, 1, &along, result);
    }
    dt_chain c = {0};
    dt_operand y = sharded_softmax(&c, call->operands[0], dim, logarithm);
    return dt_chain_end(&c, dt_chain_cast(&c, y, spec->dtype), result);
}

static dt_status softmax(const dt_call *call, dt_tensor **result) {
    return any_softmax(call, false, result);
}

static dt_status log_softmax(const dt_call *call, dt_tensor **result) {
    return any_softmax(call, true, result);
}

static dt_operand sum_of_row(dt_backward *b, dt_operand x) {
    unsigned dims = 0;
    if (b->chain->status == DT_OK) {
        b->chain->status = dt_listed_dims(b->specs[0], b->call->attributes, &dims);
    }
    return dt_chain_reduce(b->chain, "sum", x, dims);
}

static void softmax_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand grad = dt_chain_widen(c, b->grad);
    dt_operand products = DT_DO(c, "mul", grad, b->result);
    dt_operand usual = sum_of_row(b, products);
    dt_chain_drop(c, products);
    b->grads[0] = DT_DO(c, "mul", DT_DO(c, "sub", grad, usual), b->result);
}

static void log_softmax_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand grad = dt_chain_widen(c, b->grad);
    dt_operand total = sum_of_row(b, grad);
    dt_operand weights = DT_DO(c, "exp", dt_chain_widen(c, b->result));
    dt_operand shares = DT_DO(c, "mul", weights, total);
    dt_chain_drop(c, weights);
    b->grads[0] = DT_DO(c, "sub", grad, shares);
}

/* ---- Norms. real: epsilon. flag: the second operand is the bias, and there is no weight ---- */

static dt_status norm_signature(const dt_call *call, dt_text *text) {
    dt_text_add(text, "...D%.*s->...D", 2 * (call->count - 1), ",D,D");
    return DT_OK;
}

static dt_status normalize(dt_launch *work, bool center) {
    int count = work->call->count;
    bool weighted = count > 1 && !work->call->attributes->flag;
    const dt_array *bias = count > 1 + weighted ? &work->inputs[count - 1] : NULL;
    return work->device->normalize(&work->out, work->inputs, weighted ? &work->inputs[1] : NULL,
                                   bias, work->call->attributes->real, center);
}

static dt_status layer_norm(dt_launch *work) {
    return normalize(work, true);
}

static dt_status rms_norm(dt_launch *work) {
    return normalize(work, false);
}

/* The operands are the result's gradient, x and perhaps the weight. flag: it is layer norm. */
static dt_status norm_backward_signature(const dt_call *call, dt_text *text) {
    dt_text_add(text, "...D,...D%s->...D", call->count == 3 ? ",D" : "");
    return DT_OK;
}

static dt_status norm_backward(dt_launch *work) {
    const dt_attributes *given = work->call->attributes;
    const dt_array *weight = work->call->count == 3 ? &work->inputs[2] : NULL;
    return work->device->normalize_backward(&work->out, &work->inputs[0], &work->inputs[1], weight,
                                            given->real, given->flag);
}

/* The gradients of the weight and the bias are left with x's shape, to be summed. */
static void norm_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_call *call = b->call;
    bool weighted = call->count > 1 && !call->attributes->flag;
    dt_operand in[] = {b->grad, call->operands[0], call->operands[weighted]};
    if (b->wanted[0]) {
        dt_attributes how = {.flag = call->op->kernel == layer_norm,
                             .real = call->attributes->real};
        dt_chain_align(c, "norm_backward", &how, in, 2 + weighted);
        b->grads[0] =
            dt_chain_run(c, "norm_backward",
                         (dt_call){.attributes = &how, .operands = in, .count = 2 + weighted});
    }
    if (weighted && b->wanted[1]) {
        dt_attributes bare = {.real = call->attributes->real};
        dt_operand normalized = DT_DO_WITH(c, call->op->name, &bare, dt_chain_widen(c, in[1]));
        b->grads[1] = DT_DO(c, "mul", in[0], normalized);
    }
    if (call->count > 1 + weighted && b->wanted[call->count - 1]) {
        b->grads[call->count - 1] = in[0];
    }
}

/* ---- Rotary positions. position: of the first row. real: theta. flag: turn back ---- */

static dt_status rope_signature(const dt_call *call, dt_text *text) {
    const dt_spec *x = dt_input(call, 0);
    if (x->ndim > 0 && x->shape[x->ndim - 1] % 2 != 0) {
        return dt_invalid("turns pairs of elements, so the last dim of shape %s must be even",
                          dt_shape_text((int)x->ndim, x->shape).chars);
    }
    dt_text_add(text, "...tD->...tD");
    return DT_OK;
}

static dt_status rope_numbers(const dt_call *call, const dt_typing *typing) {
    const dt_attributes *given = call->attributes;
    (void)typing;
    if (!(given->real > 0 && isfinite(given->real))) {
        return dt_invalid("theta must be positive and finite, not %g", given->real);
    }
    return given->position < 0 ? dt_invalid("the offset is a position, so it cannot be negative")
                               : DT_OK;
}

static dt_status rope(dt_launch *work) {
    const dt_attributes *given = work->call->attributes;
    return work->device->rotate(&work->out, work->inputs, work->pieces[0], given->position,
                                given->real, given->flag);
}

static void rope_derivative(dt_backward *b) {
    dt_attributes back = *b->call->attributes;
    back.flag = !back.flag;
    b->grads[0] = DT_DO_WITH(b->chain, "rope", &back, b->grad);
}

/* ---- Dropout. real: the probability of a zero ---- */

/* True where an element is kept. The draw is float32 for every dtype, so all have one mask. */
static dt_operand survivors(dt_chain *c, const dt_spec *like, const dt_attributes *given) {
    dt_spec draft = dt_spec_replicated(like, dt_axes_of_kind(like, DT_PARTIAL));
    draft.dtype = DT_FLOAT32;
    dt_pattern uniform = {.kind = DT_PATTERN_UNIFORM, .a = dt_real(0), .b = dt_real(1)};
    const dt_spec *spec = NULL;
    dt_tensor *made = NULL;
    dt_status status = dt_spec_intern(&draft, &spec);
    if (status == DT_OK) {
        status = dt_draw(spec, uniform, given->generator, &made);
    }
    dt_operand draws = dt_chain_adopt(c, status, &made);
    dt_operand kept = DT_DO(c, "ge", draws, dt_number(given->real));
    dt_chain_drop(c, draws);
    return kept;
}

static dt_status dropout(const dt_call *call, dt_tensor **result) {
    double p = call->attributes->real;
    if (!(p >= 0 && p <= 1)) {
        return dt_invalid("the probability must be from 0 to 1, not %g", p);
    }
    DT_TRY(dt_check_floats(dt_input(call, 0)));
    dt_chain c = {0};
    dt_operand kept = survivors(&c, dt_input(call, 0), call->attributes);
    dt_operand scaled = DT_DO(&c, "mul", call->operands[0], dt_number(p < 1 ? 1 / (1 - p) : 0));
    return dt_chain_end(&c, DT_DO(&c, "where", kept, scaled, dt_whole(0)), result);
}

static const dt_op rows[] = {
    {.name = "softmax",
     .inputs = 1,
     .compose = softmax,
     .derivative = softmax_derivative,
     .saves = {DT_RESULT}},
    {.name = "log_softmax",
     .inputs = 1,
     .compose = log_softmax,
     .derivative = log_softmax_derivative,
     .saves = {DT_RESULT}},
    {.name = "whole_softmax",
     .internal = true,
     .inputs = 1,
     .signature = whole_softmax_signature,
     .typing = all_floats,
     .kernel = whole_softmax},
    {.name = "layer_norm",
     .inputs = 3,
     .optional = 2,
     .signature = norm_signature,
     .typing = all_floats,
     .kernel = layer_norm,
     .derivative = norm_derivative,
     .saves = {3, 1}},
    {.name = "rms_norm",
     .inputs = 2,
     .optional = 1,
     .signature = norm_signature,
     .typing = all_floats,
     .kernel = rms_norm,
     .derivative = norm_derivative,
     .saves = {3, 1}},
    {.name = "norm_backward",
     .internal = true,
     .inputs = 3,
     .optional = 1,
     .signature = norm_backward_signature,
     .typing = all_floats,
     .kernel = norm_backward},
    {.name = "rope",
     .inputs = 1,
     .signature = rope_signature,
     .typing = all_floats,
     .check_numbers = rope_numbers,
     .kernel = rope,
     .derivative = rope_derivative},
    {.name = "dropout", .inputs = 1, .compose = dropout},
};

const dt_family dt_network_ops = {"network", rows, DT_COUNT(rows)};
