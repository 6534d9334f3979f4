/* What a row's derivative is given, and what it must give back.
 *
 * A derivative is a formula of distributed ops on global values, so the communication of backward
 * comes from the same propagation as that of forward. It is never itself differentiated. */
#ifndef DT_DISPATCH_DERIVATIVE_H
#define DT_DISPATCH_DERIVATIVE_H

#include "dispatch/chain.h"

/* In a row's `saves`, beside the bits of the parameters. */
#define DT_RESULT (1U << DT_MAX_PARAMETERS)

typedef struct dt_backward {
    dt_chain *chain;
    const dt_call *call;         /* as it was made, but without the tensors that were not saved */
    const dt_spec *const *specs; /* of the arguments; NULL for one that is no tensor */
    const bool *wanted;          /* which operands need a gradient; at least one does */
    dt_operand result;           /* if it was saved */

    /* Has the result's shape and dtype, with float32 for float16. It is cut wherever the result
     * was, and replicated wherever that was Partial. Where the result was replicated, it may lie in
     * any way. */
    dt_operand grad;

    /* To be set for the wanted operands, in any layout and float dtype. One may have a shape that
     * its operand was broadcast to, and is then summed. */
    dt_operand *grads;

    /* For a row that `accumulates`: what the first operand's other uses have given it, if that may
     * be written to. A derivative that adds to it leaves grads[0] unset.
     * For a row that `overwrites`: `grad` itself, if that may be written to. */
    dt_tensor *so_far;
} dt_backward;

/* The derivative of a row that changes no value, such as a cast or a copy. */
static inline void dt_pass_gradient(dt_backward *b) {
    b->grads[0] = b->grad;
}

#endif
