/* Attention on q [b, h, t, d], k [b, g, s, d] and v [b, g, s, e]: see device/attention.h. */
#include "device/attention.h"

#include <inttypes.h>

#include "dispatch/derivative.h"
#include "dispatch/steps.h"

enum {
    Q = DT_ATTENTION_Q,
    K,
    V,
    MASK,
    GRAD = DT_ATTENTION_GRAD,
    CAUSAL,
    SCALE,
    LENGTH
};

static dt_status signature(const dt_call *call, dt_text *text) {
    const dt_spec *k = dt_input(call, K);
    const dt_spec *v = dt_input(call, V);
    const dt_tensor *mask = call->arguments[MASK].tensor;
    if (k->ndim == 4 && v->ndim == 4 && k->shape[1] != v->shape[1]) {
        return dt_invalid(
            "k and v must have the same number of heads, but their shapes are %s and %s",
            dt_shape_text(4, k->shape).chars, dt_shape_text(4, v->shape).chars);
    }
    /* A causal mask depends on a query's global position, so then the queries stay whole. */
    char time = dt_integer_of(call, "causal") ? 'T' : 't';
    char scores[] = {'b', 'h', time, 'S', '\0'};
    dt_text_add(text, "bh%cD,bhSD,bhSE,%s->bh%cE", time,
                scores + 4 - (mask ? dt_min(mask->spec->ndim, 4) : 0), time);
    return DT_OK;
}

static dt_status typing(const dt_call *call, dt_typing *result) {
    const dt_tensor *mask = call->arguments[MASK].tensor;
    if (mask && mask->spec->dtype != DT_BOOL && dt_dtype_kind(mask->spec->dtype) != DT_KIND_FLOAT) {
        return dt_invalid("the mask must be bool, or floats to add to the scores, not %s; if it "
                          "has 1 where a key may be seen, pass mask:ne(0)",
                          dt_dtype_name(mask->spec->dtype));
    }
    dt_dtype dtype = dt_input(call, Q)->dtype;
    for (int i = Q; i <= V; i++) {
        DT_TRY(dt_check_floats(dt_input(call, i)));
        if (dt_input(call, i)->dtype != dtype) {
            return dt_invalid("q, k and v must have one dtype; cast with to()");
        }
    }
    *result = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

static dt_status check_length(const dt_call *call, const dt_typing *unused) {
    int64_t length = call->arguments[LENGTH].tensor ? 0 : dt_integer_of(call, "length");
    (void)unused;
    if (length < 0 || length > dt_input(call, K)->shape[2]) {
        return dt_invalid("the length must be from 0 to the %" PRId64 " keys, not %" PRId64,
                          dt_input(call, K)->shape[2], length);
    }
    return DT_OK;
}

/* A product of a query with a key, or of a weight with a value, for each pair that is not hidden.
 */
static double flops_of(const dt_launch *launch, int like_keys, int like_values) {
    const int64_t *q = launch->inputs[Q].shape;
    const dt_operand *length = dt_argument_of(launch->call, "length");
    bool is_cut = length && !length->tensor && dt_is_given(length);
    double keys = (double)(is_cut ? length->scalar.integer : launch->inputs[K].shape[2]);
    double seeing = dt_integer_of(launch->call, "causal") ? fmin((double)q[2], keys) : 0;
    double pairs = seeing ? seeing * keys - seeing * (seeing - 1) / 2 : (double)q[2] * keys;
    return 2 * pairs * (double)(q[0] * q[1]) *
           (double)(like_keys * q[3] + like_values * launch->inputs[V].shape[3]);
}

static double flops(const dt_launch *launch) {
    return flops_of(launch, 1, 1);
}

static double backward_flops(const dt_launch *launch) {
    return flops_of(launch, 3, 2);
}

/* ---- As a formula, in the math dtype. It holds the weights of all queries at once ---- */

typedef struct formula {
    dt_chain *c;
    dt_operand scale;
    dt_operand q; /* scaled */
    dt_operand k; /* these two for each head, and 0 past the length */
    dt_operand v;
    dt_operand weights;
    dt_operand blind; /* which queries see no key; no tensor if all see one */
} formula;

/* [b, g, s, x] to [b, h, s, x]. What lies past the length may be anything, even NaN. */
static dt_operand for_each_head(dt_chain *c, const dt_operand *in, int operand) {
    const dt_spec *spec = in[operand].tensor->spec;
    int64_t heads = in[Q].tensor->spec->shape[1];
    dt_operand x = dt_chain_widen(c, in[operand]);
    if (dt_is_given(&in[LENGTH])) {
        dt_operand filled = DT_DO(c, "lt", dt_chain_arange(c, spec, 2, 0, 1), in[LENGTH]);
        x = DT_DO(c, "where", filled, x, dt_whole(0));
    }
    if (spec->shape[1] == heads) {
        return x;
    }
    x = DT_DO(c, "unsqueeze", x, dt_whole(2));
    x = DT_DO(c, "expand", x, DT_INTS(-1, -1, heads / spec->shape[1], -1, -1));
    return DT_DO(c, "flatten", x, dt_whole(1), dt_whole(2));
}

/* What the mask, causality and the length add to the scores. It has no tensor if there are none. */
static dt_operand bias_of(dt_chain *c, const dt_operand *in) {
    dt_spec scores = dt_spec_replicated(in[Q].tensor->spec, ~0U);
    scores.shape[3] = in[K].tensor->spec->shape[2];
    dt_operand hidden = dt_number(-INFINITY);
    dt_operand bias = in[MASK];
    if (bias.tensor && bias.tensor->spec->dtype == DT_BOOL) {
        bias = DT_DO(c, "where", bias, dt_number(0), hidden);
    }
    if (in[CAUSAL].scalar.integer || dt_is_given(&in[LENGTH])) {
        dt_operand end = dt_is_given(&in[LENGTH]) ? in[LENGTH] : dt_whole(scores.shape[3]);
        if (in[CAUSAL].scalar.integer) {
            end = DT_DO(c, "add", dt_chain_arange(c, &scores, 2, 1 - scores.shape[2], 1), end);
        }
        dt_operand seen = DT_DO(c, "lt", dt_chain_arange(c, &scores, 3, 0, 1), end);
        bias = DT_DO(c, "where", seen, bias.tensor ? bias : dt_number(0), hidden);
    }
    return dt_chain_cast(c, bias, dt_math_dtype(scores.dtype));
}

/* A blind query gets no bias, so that its weights are not NaN. The caller zeros what they give. */
static formula weigh(dt_chain *c, const dt_operand *in) {
    const int64_t *q = in[Q].tensor->spec->shape;
    int64_t keys = in[K].tensor->spec->shape[2];
    formula f = {c, .scale = in[SCALE].tensor
                                 ? in[SCALE]
                                 : dt_number(dt_attention_scale(in[SCALE].scalar, q[3]))};
    f.q = DT_DO(c, "mul", dt_chain_widen(c, in[Q]), f.scale);
    f.k = for_each_head(c, in, K);
    f.v = for_each_head(c, in, V);
    dt_operand scores = DT_DO(c, "matmul", f.q, dt_chain_transpose(c, f.k));
    dt_operand bias = bias_of(c, in);
    if (bias.tensor && keys > 0) {
        if (in[MASK].tensor || dt_is_given(&in[LENGTH]) || q[2] > keys) {
            dt_operand largest = DT_DO(c, "max", bias, DT_INTS(-1), dt_whole(true));
            f.blind = DT_DO(c, "eq", largest, dt_number(-INFINITY));
            bias = DT_DO(c, "where", f.blind, dt_whole(0), bias);
        }
        dt_operand biased = DT_DO(c, "add", scores, bias);
        dt_chain_drop(c, scores);
        scores = biased;
    }
    f.weights = DT_DO(c, "softmax", scores, dt_whole(-1));
    dt_chain_drop(c, scores);
    return f;
}

static dt_operand unless_blind(const formula *f, dt_operand rows) {
    return f->blind.tensor ? DT_DO(f->c, "where", f->blind, dt_whole(0), rows) : rows;
}

static void attend(dt_chain *c, const dt_call *call, const dt_launch *launch, dt_operand *results) {
    formula f = weigh(c, call->arguments);
    (void)launch;
    results[0] = unless_blind(&f, DT_DO(c, "matmul", f.weights, f.v));
}

/* Gives the wanted gradients: of q, of k and v for each head, and of the mask. Softmax's derivative
 * needs each row's sum of weights times their gradients. That equals the sum of the result times
 * its gradient, which has fewer terms. */
static void derive_formula(const formula *f, dt_operand result, dt_operand grad, const bool *wanted,
                           dt_operand *grads) {
    dt_chain *c = f->c;
    grad = unless_blind(f, dt_chain_widen(c, grad));
    if (wanted[V]) {
        grads[V] = DT_DO(c, "matmul", dt_chain_transpose(c, f->weights), grad);
    }
    if (!wanted[Q] && !wanted[K] && !wanted[MASK]) {
        return;
    }
    dt_operand usual = dt_chain_reduce(c, "sum", DT_DO(c, "mul", grad, result), 1U << 3);
    dt_operand of_weights = DT_DO(c, "matmul", grad, dt_chain_transpose(c, f->v));
    dt_operand centered = DT_DO(c, "sub", of_weights, usual);
    dt_chain_drop(c, of_weights);
    dt_operand of_scores = DT_DO(c, "mul", centered, f->weights);
    dt_chain_drop(c, centered);
    dt_chain_drop(c, f->weights);
    if (wanted[Q]) {
        grads[Q] = DT_DO(c, "mul", DT_DO(c, "matmul", of_scores, f->k), f->scale);
    }
    if (wanted[K]) {
        grads[K] = DT_DO(c, "matmul", dt_chain_transpose(c, of_scores), f->q);
    }
    if (wanted[MASK]) {
        grads[MASK] = of_scores;
    }
}

/* ---- The derivative ---- */

static dt_status backward_typing(const dt_call *call, dt_typing *result) {
    dt_dtype dtype = dt_input(call, Q)->dtype;
    *result = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

static void attend_backward(dt_chain *c, const dt_call *call, const dt_launch *launch,
                            dt_operand *results) {
    const dt_operand *in = call->arguments;
    formula f =
        weigh(c, (dt_operand[]){in[Q], in[K], in[V], dt_none(), in[CAUSAL], in[SCALE], dt_none()});
    (void)launch;
    derive_formula(&f, DT_DO(c, "matmul", f.weights, f.v), in[GRAD],
                   (bool[]){true, true, true, false}, results);
}

/* [b, h, s, x] to the shape of k or v. */
static dt_operand sum_within_groups(dt_backward *b, dt_operand by_head, int operand) {
    const int64_t *shape = b->specs[operand]->shape;
    int64_t heads = b->specs[Q]->shape[1];
    if (shape[1] == heads || !by_head.tensor) {
        return by_head;
    }
    int64_t grouped[] = {shape[0], shape[1], heads / shape[1], shape[2], shape[3]};
    by_head = dt_chain_reshape(b->chain, by_head, DT_COUNT(grouped), grouped);
    return DT_DO(b->chain, "sum", by_head, DT_INTS(2));
}

/* The op attention_backward never stores the weights, but takes no mask, and only whole heads. */
static void derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand in[LENGTH + 1];
    memcpy(in, b->call->arguments, sizeof in);
    dt_chain_align(c, "attention", in);
    if (c->status != DT_OK) {
        return;
    }
    if (in[MASK].tensor || dt_is_given(&in[LENGTH]) || dt_pieces_along(in[Q].tensor->spec, 2) > 1 ||
        dt_pieces_along(b->grad.tensor->spec, 2) > 1) {
        formula f = weigh(c, in);
        derive_formula(&f, b->result, b->grad, b->wanted, b->grads);
    } else {
        DT_DO_ALL(c, b->grads, "attention_backward", in[Q], in[K], in[V], b->grad, in[CAUSAL],
                  in[SCALE]);
    }
    for (int i = K; i <= V; i++) {
        b->grads[i] = b->wanted[i] ? sum_within_groups(b, b->grads[i], i) : dt_none();
    }
}

#define EVERYTHING (DT_RESULT | (DT_RESULT - 1))
#define CAUSAL_AND_SCALE                                                                         \
    DT_BOOLEAN("causal", .keyword = true, .doc = "hides later keys; it aligns to the last key"), \
        DT_REAL("scale", .keyword = true, .run_time = true, .initial = NAN,                      \
                .doc = "by default 1 / sqrt(dim)")

static dt_op rows[] = {
    {.name = "attention",
     .doc =
         "Scaled dot-product attention on [batch, heads, time, dim], as flash attention computes "
         "it. k and v may have fewer heads (GQA).",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("q"), DT_TENSOR("k"), DT_TENSOR("v"),
         DT_TENSOR("mask", .keyword = true, .doc = "bools that allow, or floats to add"),
         CAUSAL_AND_SCALE,
         DT_INTEGER("length", .keyword = true, .run_time = true, .initial = NAN,
                    .doc = "only this many keys and values are read, as from a KV cache")),
     .write_signature = signature,
     .grouped = 'h',
     .broadcasts = 1U << MASK,
     .typing = typing,
     .check_numbers = check_length,
     .flops = flops,
     .fallback = attend,
     .derivative = derivative,
     .saves = {EVERYTHING, EVERYTHING, EVERYTHING, EVERYTHING}},
    {.name = "attention_backward",
     .parameters = DT_PARAMETERS(DT_TENSOR("q"), DT_TENSOR("k"), DT_TENSOR("v"), DT_TENSOR("grad"),
                                 CAUSAL_AND_SCALE),
     .results = {{"of_q", .wide = true}, {"of_k", .wide = true}, {"of_v", .wide = true}},
     .signature = "bhTD,bhSD,bhSE,bhTE->bhTD,bhSD,bhSE",
     .grouped = 'h',
     .typing = backward_typing,
     .flops = backward_flops,
     .fallback = attend_backward},
};

DT_OPS("network", rows)
