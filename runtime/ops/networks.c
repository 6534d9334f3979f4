/* The fused ops of neural networks. */
#include <math.h>

#include "ops/derivative.h"
#include "ops/factory.h"

/* The first `count` operands are floats, and the result has the first one's dtype. */
static dt_status floats(const dt_call *call, int count, dt_typing *typing) {
    for (int i = 0; i < count; i++) {
        if (dt_dtype_kind(dt_input(call, i)->dtype) != DT_KIND_FLOAT) {
            return dt_invalid("needs floating-point values, not %s; cast with to(\"float32\")",
                              dt_dtype_name(dt_input(call, i)->dtype));
        }
    }
    dt_dtype dtype = dt_input(call, 0)->dtype;
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

static dt_status all_floats(const dt_call *call, dt_typing *typing) {
    return floats(call, call->count, typing);
}

/* ---- Softmax. ints: the dim ---- */

static dt_status softmax_signature(const dt_call *call, dt_text *text) {
    int ndim = (int)dt_input(call, 0)->ndim;
    int dim;
    DT_TRY(dt_check_dim(call->attributes->ints[0], dt_max(ndim, 1), &dim));
    dt_text dims = {""};
    for (int d = 0; d < ndim; d++) {
        dt_add_factors(&dims, (char)((d == dim ? 'A' : 'a') + d), 1);
    }
    dt_text_add(text, "%s->%s", dims.chars, dims.chars);
    return DT_OK;
}

static dt_status run_softmax(dt_launch *work, bool logarithm) {
    if (work->out.ndim == 0) {
        dt_array_insert_dim(&work->out, 0);
        dt_array_insert_dim(work->inputs, 0);
    }
    int dim;
    DT_TRY(dt_check_dim(work->call->attributes->ints[0], work->out.ndim, &dim));
    return work->device->softmax(&work->out, work->inputs, dim, logarithm);
}

static dt_status softmax(dt_launch *work) {
    return run_softmax(work, false);
}

static dt_status log_softmax(dt_launch *work) {
    return run_softmax(work, true);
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

/* ---- Attention. flag: causal. real: the scale, or NaN for 1 / sqrt(dim) ---- */

static dt_status attention_signature(const dt_call *call, dt_text *text) {
    const dt_spec *k = dt_input(call, 1);
    const dt_spec *v = dt_input(call, 2);
    if (k->ndim == 4 && v->ndim == 4 && k->shape[1] != v->shape[1]) {
        return dt_invalid(
            "k and v must have the same number of heads, but their shapes are %s and %s",
            dt_shape_text(4, k->shape).chars, dt_shape_text(4, v->shape).chars);
    }
    /* A causal mask depends on a query's global position, so then the queries stay whole. */
    char time = call->attributes->flag ? 'T' : 't';
    dt_text_add(text, "bh%cD,bhSD,bhSE", time);
    if (call->count == 4) {
        char mask[] = {'b', 'h', time, 'S', '\0'};
        dt_text_add(text, ",%s", mask + 4 - dt_min(dt_input(call, 3)->ndim, 4));
    }
    dt_text_add(text, "->bh%cE", time);
    return DT_OK;
}

static dt_status attention_typing(const dt_call *call, dt_typing *typing) {
    bool additive = call->count == 4 && dt_input(call, 3)->dtype != DT_BOOL;
    DT_TRY(floats(call, 3 + additive, typing));
    if (dt_input(call, 1)->dtype != typing->out || dt_input(call, 2)->dtype != typing->out) {
        return dt_invalid("q, k and v must have one dtype; cast with to()");
    }
    return DT_OK;
}

static dt_status attention(dt_launch *work) {
    const dt_attributes *attributes = work->call->attributes;
    const dt_array *q = &work->inputs[0];
    const dt_array *k = &work->inputs[1];
    dt_array *mask = work->call->count == 4 ? &work->inputs[3] : NULL;
    if (mask) {
        dt_array_broadcast(mask, 4,
                           (int64_t[]){q->shape[0], q->shape[1], q->shape[2], k->shape[2]});
    }
    double scale =
        isnan(attributes->real) ? 1 / sqrt((double)dt_max(q->shape[3], 1)) : attributes->real;
    return work->device->attention(&work->out, q, k, &work->inputs[2], mask, scale,
                                   attributes->flag);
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

static dt_status dropout(const dt_call *call, dt_tensor **result) {
    double p = call->attributes->real;
    if (!(p >= 0 && p <= 1)) {
        return dt_invalid("the probability must be from 0 to 1, not %g", p);
    }
    dt_typing typing;
    DT_TRY(all_floats(call, &typing));
    const dt_spec *spec = dt_input(call, 0);
    dt_spec draft = dt_spec_replicated(spec, dt_axes_of_kind(spec, DT_PARTIAL));
    draft.dtype = DT_FLOAT32;
    DT_TRY(dt_spec_intern(&draft, &spec));

    dt_pattern uniform = {.kind = DT_PATTERN_UNIFORM, .a = dt_real(0), .b = dt_real(1)};
    dt_operand draws[] = {{0}, {.scalar = dt_real(p)}};
    dt_operand scaling[] = {call->operands[0], {.scalar = dt_real(p < 1 ? 1 / (1 - p) : 0)}};
    dt_operand choice[] = {{0}, {0}, {.scalar = dt_integer(0)}};
    DT_TRY(dt_draw(spec, uniform, call->attributes->generator, &draws[0].tensor));
    dt_status status = dt_run("ge", draws, 2, NULL, &choice[0].tensor);
    dt_tensor_release(draws[0].tensor);
    if (status == DT_OK) {
        status = dt_run("mul", scaling, 2, NULL, &choice[1].tensor);
    }
    if (status == DT_OK) {
        status = dt_run("where", choice, 3, NULL, result);
    }
    dt_tensor_release(choice[0].tensor);
    dt_tensor_release(choice[1].tensor);
    return status;
}

static const dt_op rows[] = {
    {.name = "softmax",
     .inputs = 1,
     .signature = softmax_signature,
     .typing = all_floats,
     .kernel = softmax},
    {.name = "log_softmax",
     .inputs = 1,
     .signature = softmax_signature,
     .typing = all_floats,
     .kernel = log_softmax},
    {.name = "layer_norm",
     .inputs = 3,
     .optional = 2,
     .signature = norm_signature,
     .typing = all_floats,
     .kernel = layer_norm},
    {.name = "rms_norm",
     .inputs = 2,
     .optional = 1,
     .signature = norm_signature,
     .typing = all_floats,
     .kernel = rms_norm},
    {.name = "attention",
     .inputs = 4,
     .optional = 1,
     .signature = attention_signature,
     .typing = attention_typing,
     .kernel = attention,
     .grouped = 'h',
     .broadcasts = 8},
    {.name = "rope",
     .inputs = 1,
     .signature = rope_signature,
     .typing = all_floats,
     .check_numbers = rope_numbers,
     .kernel = rope,
     .passes = DT_LINEAR,
     .scales = 1,
     .derivative = rope_derivative},
    {.name = "dropout", .inputs = 1, .compose = dropout},
};

const dt_family dt_network_ops = {"network", rows, DT_COUNT(rows)};
