/* Attention on q [b, h, t, d], k [b, g, s, d], v [b, g, s, e] and perhaps a mask.
 * flag: causal. real: the scale, or NaN for 1 / sqrt(d). */
#include <math.h>
#include <string.h>

#include "ops/derivative.h"
#include "ops/steps.h"

enum {
    Q,
    K,
    V,
    MASK
};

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
    if (additive && dt_dtype_kind(dt_input(call, MASK)->dtype) != DT_KIND_FLOAT) {
        return dt_invalid(
            "the mask must be bool, or floats to add to the scores, not %s; if it has "
            "1 where a key may be seen, pass mask:ne(0)",
            dt_dtype_name(dt_input(call, MASK)->dtype));
    }
    for (int i = Q; i <= V; i++) {
        DT_TRY(dt_check_floats(dt_input(call, i)));
    }
    dt_dtype dtype = dt_input(call, 0)->dtype;
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    if (dt_input(call, 1)->dtype != dtype || dt_input(call, 2)->dtype != dtype) {
        return dt_invalid("q, k and v must have one dtype; cast with to()");
    }
    return DT_OK;
}

static double scale_of(const dt_attributes *attributes, int64_t depth) {
    return isnan(attributes->real) ? 1 / sqrt((double)dt_max(depth, 1)) : attributes->real;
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
    return work->device->attention(&work->out, q, k, &work->inputs[2], mask,
                                   scale_of(attributes, q->shape[3]), attributes->flag);
}

/* ---- The derivative as one kernel, which never stores the weights ----
 *
 * Its operands are q, k, v and the result's gradient. For each head it gives the gradients of q, k
 * and v one after another, in the math dtype. */

static dt_status backward_signature(const dt_call *call, dt_text *text) {
    (void)call;
    dt_text_add(text, "bhTD,bhSD,bhSE,bhTE->bhP");
    return DT_OK;
}

static dt_status backward_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, Q)->dtype;
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dt_math_dtype(dtype)};
    return DT_OK;
}

static int64_t head_size(const dt_spec *spec) {
    return spec->shape[2] * spec->shape[3];
}

static int64_t backward_length(const dt_call *call) {
    return head_size(dt_input(call, Q)) + head_size(dt_input(call, K)) +
           head_size(dt_input(call, V));
}

static dt_status attention_backward(dt_launch *work) {
    const dt_attributes *attributes = work->call->attributes;
    const dt_array *in = work->inputs;
    const dt_array *out = &work->out;
    dt_array grads[3];
    char *data = out->data;
    for (int i = Q; i <= V; i++) {
        grads[i] =
            (dt_array){data, out->dtype, 4,
                       .shape = {out->shape[0], out->shape[1], in[i].shape[2], in[i].shape[3]},
                       .stride = {out->stride[0], out->stride[1], in[i].shape[3], 1}};
        data += in[i].shape[2] * in[i].shape[3] * dt_dtype_size(out->dtype);
    }
    return work->device->attention_backward(grads, &in[3], &in[Q], &in[K], &in[V],
                                            scale_of(attributes, in[Q].shape[3]), attributes->flag);
}

/* [b, h, s, x] to the shape of k or v. */
static dt_operand sum_within_groups(dt_backward *b, dt_operand by_head, int operand) {
    const int64_t *shape = b->specs[operand]->shape;
    int64_t heads = b->specs[Q]->shape[1];
    if (shape[1] == heads) {
        return by_head;
    }
    int64_t grouped[] = {shape[0], shape[1], heads / shape[1], shape[2], shape[3]};
    by_head = dt_chain_reshape(b->chain, by_head, DT_COUNT(grouped), grouped);
    return DT_DO_WITH(b->chain, "sum", DT_INTS(2), by_head);
}

/* The kernel takes no mask, and whole heads in which every query sees a key. */
static bool suits_kernel(const dt_backward *b, const dt_operand *in) {
    const dt_spec *const *specs = b->specs;
    return b->call->count == MASK && dt_pieces_along(in[Q].tensor->spec, 2) == 1 &&
           dt_pieces_along(b->grad.tensor->spec, 2) == 1 && head_size(specs[Q]) > 0 &&
           head_size(specs[V]) > 0 &&
           !(b->call->attributes->flag && specs[Q]->shape[2] > specs[K]->shape[2]);
}

static void derive_by_kernel(dt_backward *b, const dt_operand *in) {
    dt_chain *c = b->chain;
    dt_operand packed =
        DT_DO_WITH(c, "attention_backward", b->call->attributes, in[Q], in[K], in[V], b->grad);
    int64_t start = 0;
    for (int i = Q; i <= V; start += head_size(b->specs[i++])) {
        const int64_t *own = b->specs[i]->shape;
        int64_t shape[] = {own[0], b->specs[Q]->shape[1], own[2], own[3]};
        if (b->wanted[i]) {
            dt_operand part = dt_chain_slice(c, packed, 2, start, start + head_size(b->specs[i]));
            b->grads[i] =
                sum_within_groups(b, dt_chain_reshape(c, part, DT_COUNT(shape), shape), i);
        }
    }
}

/* ---- The derivative as a formula, which computes the weights again, in the math dtype ---- */

static dt_operand transposed(dt_chain *c, dt_operand x) {
    return DT_DO_WITH(c, "transpose", DT_INTS(-2, -1), x);
}

/* [b, g, s, x] to [b, h, s, x] */
static dt_operand repeat_heads(dt_backward *b, dt_operand x, int operand) {
    const int64_t *shape = b->specs[operand]->shape;
    int64_t heads = b->specs[Q]->shape[1];
    x = dt_chain_widen(b->chain, x);
    if (shape[1] == heads) {
        return x;
    }
    x = DT_DO_WITH(b->chain, "unsqueeze", DT_INTS(2), x);
    x = DT_DO_WITH(b->chain, "expand", DT_INTS(-1, -1, heads / shape[1], -1, -1), x);
    return DT_DO_WITH(b->chain, "flatten", DT_INTS(1, 2), x);
}

/* The gradient of k or v: weights [b, h, t, s] times rows [b, h, t, x], summed within groups. */
static dt_operand sum_over_queries(dt_backward *b, dt_operand weights, dt_operand rows,
                                   int operand) {
    dt_operand sums = DT_DO(b->chain, "matmul", transposed(b->chain, weights), rows);
    return sum_within_groups(b, sums, operand);
}

/* What both masks add to the scores. It has no tensor if there is neither. */
static dt_operand bias_of(dt_backward *b, dt_operand mask) {
    dt_chain *c = b->chain;
    dt_spec draft = dt_spec_replicated(b->specs[Q], ~0U);
    dt_operand hidden = dt_number(-INFINITY);
    if (mask.tensor && mask.tensor->spec->dtype == DT_BOOL) {
        mask = DT_DO(c, "where", mask, dt_number(0), hidden);
    }
    mask = dt_chain_cast(c, mask, dt_math_dtype(draft.dtype));
    if (!b->call->attributes->flag) {
        return mask;
    }
    draft.dtype = dt_math_dtype(draft.dtype);
    draft.shape[0] = draft.shape[1] = 1;
    draft.shape[3] = b->specs[K]->shape[2];
    dt_operand future = DT_DO_WITH(c, "triu", DT_INTS(draft.shape[3] - draft.shape[2] + 1),
                                   dt_chain_full(c, &draft, hidden.scalar));
    return mask.tensor ? DT_DO(c, "add", mask, future) : future;
}

/* A query that sees no key gives zeros whatever the inputs are. It gets a gradient of 0, and no
 * mask, so that its weights are not NaN. */
static void leave_out_blind_queries(dt_chain *c, dt_operand *bias, dt_operand *grad) {
    dt_attributes keys = {.count = 1, .ints = {-1}, .flag = 1};
    dt_operand blind = DT_DO(c, "eq", DT_DO_WITH(c, "max", &keys, *bias), dt_number(-INFINITY));
    *bias = DT_DO(c, "where", blind, dt_whole(0), *bias);
    *grad = DT_DO(c, "where", blind, dt_whole(0), *grad);
}

static dt_operand weights_of(dt_backward *b, dt_operand q, dt_operand k, dt_operand mask,
                             dt_operand *grad) {
    dt_chain *c = b->chain;
    int64_t keys = b->specs[K]->shape[2];
    dt_operand scores = DT_DO(c, "matmul", q, transposed(c, k));
    dt_operand bias = bias_of(b, mask);
    if (bias.tensor && keys > 0) {
        if (mask.tensor || b->specs[Q]->shape[2] > keys) {
            leave_out_blind_queries(c, &bias, grad);
        }
        dt_operand biased = DT_DO(c, "add", scores, bias);
        dt_chain_drop(c, scores);
        scores = biased;
    }
    dt_operand weights = DT_DO_WITH(c, "softmax", DT_INTS(-1), scores);
    dt_chain_drop(c, scores);
    return weights;
}

/* Softmax's derivative needs each row's sum of weights times their gradients. That equals the sum
 * of the result times its gradient, which has fewer terms. */
static dt_operand gradient_of_scores(dt_backward *b, dt_operand weights, dt_operand v,
                                     dt_operand grad) {
    dt_chain *c = b->chain;
    dt_operand usual = dt_chain_reduce(c, "sum", DT_DO(c, "mul", grad, b->result), 1U << 3);
    dt_operand of_weights = DT_DO(c, "matmul", grad, transposed(c, v));
    dt_operand centered = DT_DO(c, "sub", of_weights, usual);
    dt_chain_drop(c, of_weights);
    dt_operand of_scores = DT_DO(c, "mul", centered, weights);
    dt_chain_drop(c, centered);
    return of_scores;
}

static void derive_by_formula(dt_backward *b, const dt_operand *in) {
    dt_chain *c = b->chain;
    dt_operand scale = dt_number(scale_of(b->call->attributes, b->specs[Q]->shape[3]));
    dt_operand q = DT_DO(c, "mul", dt_chain_widen(c, in[Q]), scale);
    dt_operand k = repeat_heads(b, in[K], K);
    dt_operand grad = dt_chain_widen(c, b->grad);
    dt_operand weights = weights_of(b, q, k, in[MASK], &grad);
    if (b->wanted[V]) {
        b->grads[V] = sum_over_queries(b, weights, grad, V);
    }
    bool mask_wanted = b->call->count > MASK && b->wanted[MASK];
    if (!b->wanted[Q] && !b->wanted[K] && !mask_wanted) {
        return;
    }
    dt_operand of_scores = gradient_of_scores(b, weights, repeat_heads(b, in[V], V), grad);
    dt_chain_drop(c, weights);
    if (b->wanted[Q]) {
        b->grads[Q] = DT_DO(c, "mul", DT_DO(c, "matmul", of_scores, k), scale);
    }
    if (b->wanted[K]) {
        b->grads[K] = sum_over_queries(b, of_scores, q, K);
    }
    if (mask_wanted) {
        b->grads[MASK] = of_scores;
    }
}

static void attention_derivative(dt_backward *b) {
    dt_operand in[DT_MAX_OPERANDS] = {0};
    memcpy(in, b->call->operands, (size_t)b->call->count * sizeof *in);
    dt_chain_align(b->chain, "attention", b->call->attributes, in, b->call->count);
    if (b->chain->status == DT_OK) {
        (suits_kernel(b, in) ? derive_by_kernel : derive_by_formula)(b, in);
    }
}

#define EVERYTHING (DT_RESULT | (DT_RESULT - 1))

static const dt_op rows[] = {
    {.name = "attention",
     .inputs = 4,
     .optional = 1,
     .signature = attention_signature,
     .typing = attention_typing,
     .kernel = attention,
     .grouped = 'h',
     .broadcasts = 1U << MASK,
     .derivative = attention_derivative,
     .saves = {EVERYTHING, EVERYTHING, EVERYTHING, EVERYTHING}},
    {.name = "attention_backward",
     .internal = true,
     .inputs = 4,
     .signature = backward_signature,
     .packed_length = backward_length,
     .typing = backward_typing,
     .kernel = attention_backward,
     .grouped = 'h'},
};

const dt_family dt_attention_ops = {"network", rows, DT_COUNT(rows)};
