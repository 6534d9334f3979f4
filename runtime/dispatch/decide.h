/* The pure half of dispatch: from global metadata to the layouts in which a primitive runs. */
#ifndef DT_DISPATCH_DECIDE_H
#define DT_DISPATCH_DECIDE_H

#include "dispatch/op.h"

typedef struct dt_decision {
    dt_typing typing;
    const dt_spec *inputs[DT_MAX_PARAMETERS]; /* any other argument counts as a 0-d tensor */
    const dt_spec *results[DT_MAX_RESULTS];

    /* Terms rounded to a half type could overflow or cancel, so such a result is made in float32,
     * reduced to this layout at once, and only then rounded. Otherwise NULL. */
    const dt_spec *reduced[DT_MAX_RESULTS];

    bool in_place;  /* the kernel can write to the first operand */
    uint64_t label; /* a hash of all that decided it, for the result's identity */
} dt_decision;

/* If `in_place`, prefers layouts that leave the first operand as it is. */
dt_status dt_propagate(const dt_call *call, bool in_place, dt_decision *decision);

/* The same, cached. The result lasts until dt_trim_caches. */
dt_status dt_decide(const dt_call *call, bool in_place, const dt_decision **result);

#endif
