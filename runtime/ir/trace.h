/* Recording a program while its first call runs. One is recorded at a time. */
#ifndef DT_IR_TRACE_H
#define DT_IR_TRACE_H

#include "ir/program.h"

/* Replaces each argument by a new alias, for the function to use. That tells it from the same
 * tensor reached in another way, which later calls must not substitute. */
dt_status dt_trace_begin(dt_tensor **arguments, int count);

/* What is made during a pause is made only once, and is then like any older tensor. */
dt_status dt_trace_pause(void);
void dt_trace_resume(void);

/* Call before a stream is drawn from, or seeded. */
dt_status dt_trace_stream(dt_generator *generator, bool seeding);

/* Replaces each result by a new tensor for the caller, and compiles the program. All its ranks call
 * this together. The trace ends, also after a failure. */
dt_status dt_trace_end(dt_tensor **results, int count, dt_passes passes, dt_program **program);

void dt_trace_abandon(void);

/* 0, 1 for a leaf that requires a gradient, or 2 for a tensor computed from one. */
static inline int dt_tracking_of(const dt_tensor *tensor) {
    const dt_node *node = tensor->history ? dt_node_of(tensor) : NULL;
    return !node ? 0 : node->kind == DT_NODE_LEAF ? 1 : 2;
}

#endif
