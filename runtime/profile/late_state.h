/* An optimizer makes its state in its first step, when the activations are gone. Every later step
 * holds both, so a dry run of only one step counts the state from the start of that step. */
#ifndef DT_PROFILE_LATE_STATE_H
#define DT_PROFILE_LATE_STATE_H

#include "ir/graph.h"

typedef struct dt_late_state {
    int64_t start; /* the first op that reads a parameter */
    DT_LIST(int64_t)
    allocations;            /* the state's nodes after that, in order; the caller frees them */
    const dt_ir_site *site; /* of the step */
} dt_late_state;

/* Finds no allocations if some parameter has had two steps. */
dt_status dt_find_late_state(const dt_ir *graph, dt_late_state *found);

#endif
