/* What the files of attention share. attention.c has the op, primitives.c the rows that
 * kernels run, and fallback.c their formulas. layout.c and ring.c are
 * context parallelism. */
#ifndef DT_OPS_ATTENTION_ATTENTION_H
#define DT_OPS_ATTENTION_ATTENTION_H

#include "device/attention.h"
#include "dispatch/steps.h"

/* The arguments of the primitives. */
enum {
    Q = DT_ATTENTION_Q,
    K,
    V,
    MASK,
    DOCUMENTS,
    STREAM,
    WINDOW,
    SCALE,
    LENGTH,
    DROPOUT,
    GRAD,
    OUT,
    LSE,
    ACCUMULATE,
    FORWARD_ARGUMENTS = GRAD,
    BACKWARD_ARGUMENTS = ACCUMULATE + 1
};

#define DT_ATTENTION_PARAMETERS                                                          \
    DT_TENSOR("q"), DT_TENSOR("k"), DT_TENSOR("v"), DT_TENSOR("mask", .optional = true), \
        DT_TENSOR("documents", .optional = true), DT_TENSOR("stream", .optional = true), \
        DT_INTEGER("window"), DT_REAL("scale", .run_time = true, .initial = NAN),        \
        DT_INTEGER("length", .run_time = true, .initial = NAN), DT_REAL("dropout_p")
#define DT_ATTENTION_BACKWARD_PARAMETERS                                            \
    DT_ATTENTION_PARAMETERS, DT_TENSOR("grad"), DT_TENSOR("out"), DT_TENSOR("lse"), \
        DT_BOOLEAN("accumulate")

/* A length that is a tensor counts as all the keys. */
static inline dt_sight dt_sight_of(const dt_operand *in, int64_t queries, int64_t keys) {
    bool is_cut = !in[LENGTH].tensor && dt_is_given(&in[LENGTH]);
    return (dt_sight){queries, is_cut ? in[LENGTH].scalar.integer : keys,
                      in[WINDOW].scalar.integer};
}

/* The two parts of an lse, as [b, h, t, 1]. */
static inline dt_operand dt_lse_shift(dt_chain *c, dt_operand lse) {
    return dt_chain_slice(c, lse, 3, 0, 1);
}

static inline dt_operand dt_lse_sum(dt_chain *c, dt_operand lse) {
    return dt_chain_slice(c, lse, 3, 1, 2);
}

/* x / sum, or 0 for a query that sees no key. */
static inline dt_operand dt_divide_by_sum(dt_chain *c, dt_operand x, dt_operand sum) {
    dt_operand blind = DT_DO(c, "eq", sum, dt_whole(0));
    return DT_DO(c, "where", blind, dt_whole(0), DT_DO(c, "div", x, sum));
}

/* ---- Fallbacks ---- */

void dt_attention_fallback(dt_chain *c, const dt_call *call, const dt_launch *launch,
                           dt_operand *results);

/* For both derivatives: that of q, k and v, and that of the mask. */
void dt_attention_backward_fallback(dt_chain *c, const dt_call *call, const dt_launch *launch,
                                    dt_operand *results);

/* ---- Context parallelism ---- */

/* Whether some mesh axis cuts the sequences of both q and k. */
bool dt_attention_is_cut(const dt_operand *in);

/* Moves such arguments to where the work is best shared: by heads, and for the rest by a ring. */
void dt_attention_lay_out(dt_chain *c, dt_operand *in);

/* Run the primitives on arguments that have been spread, and whose sequences are still cut. The
 * second gives `grads` of q, k and v, and of the mask if `of_mask`; it needs
 * ACCUMULATE to be set. */
void dt_ring_forward(dt_chain *c, const dt_operand *in, dt_operand *results);
void dt_ring_backward(dt_chain *c, const dt_operand *in, bool of_mask, dt_operand *grads);

#endif
