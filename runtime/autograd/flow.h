/* The gradients that reach a node, and their sum. A half type is never added to twice: 256 + 1 is
 * 256 in bfloat16, so a long sum would stall. */
#ifndef DT_AUTOGRAD_FLOW_H
#define DT_AUTOGRAD_FLOW_H

#include "autograd/local.h"

/* The indices [lo, hi) of one dim. All zeros stands for the whole tensor. */
typedef struct dt_extent {
    int64_t dim;
    int64_t lo;
    int64_t hi;
} dt_extent;

/* A gradient that has reached a node. */
typedef struct dt_flow {
    dt_tensor *grad; /* at an anchor, NULL stands for zeros */
    dt_partial_axes partial;
    int output;       /* of a custom node */
    bool writable;    /* nothing else has its memory */
    dt_extent filled; /* it is zero elsewhere */
} dt_flow;

/* Ends the chain, and makes `value` the flow's gradient. */
dt_status dt_flow_replace(dt_flow *flow, dt_chain *c, dt_operand value);

/* Adds `term` to `sum`, in float32 for half types. `rounds_next` says that the sum is about to be
 * rounded to bfloat16, which the addition may then do itself. */
dt_status dt_flow_add(dt_flow *sum, dt_flow *term, bool rounds_next);

/* What a node whose op `accumulates` takes of its operand. */
dt_extent dt_extent_taken(const dt_node *node);

/* Call these before and after `term` is added in place to a part of `sum`. Half types are widened,
 * unless that part is still zero, as it is for each piece of a split. */
dt_status dt_flow_prepare_part(dt_flow *sum, dt_flow *term, dt_extent part);
void dt_flow_note_part(dt_flow *sum, dt_extent part);

#endif
