/* Units: fully sharded parameters that are gathered together, in one bucket.
 *
 * Each is gathered into an evictable mirror. The mirrors have memory while something holds the
 * unit: a running module, a prefetch, or backward. Views and the tape do not hold it. They only
 * keep it alive, with all of its mirrors, so that every rank gathers the same ones again. */
#ifndef DT_TENSOR_UNIT_H
#define DT_TENSOR_UNIT_H

#include "tensor/tensor.h"

typedef struct dt_unit {
    int64_t holds;
    bool gathered; /* or on its way */
    bool kept;     /* it stays gathered without a hold, until a backward has used it */
    int leaves;    /* how many of its parameters required a gradient when it was made */
    int count;
    dt_tensor *copies[];
} dt_unit;

/* A parameter, and the layout and dtype that it is gathered into. */
typedef struct dt_unit_member {
    dt_tensor *parameter;
    const dt_spec *goal;
} dt_unit_member;

/* Makes a unit that is not gathered yet, and gives a tensor on its first mirror. */
dt_status dt_unit_create(const dt_unit_member *members, int count, dt_tensor **result);

/* The unit of the mirror that a tensor lies on, or NULL. */
dt_unit *dt_unit_of(const dt_tensor *tensor);

bool dt_unit_has_members(const dt_unit *unit, const dt_unit_member *members, int count);

/* Starts gathering the unit, unless it is gathered and its parameters have not changed. */
dt_status dt_unit_hold(dt_unit *unit);

/* A gather that is on its way is waited for. If that fails, later communication says so. */
void dt_unit_release(dt_unit *unit);

/* Call when only the unit refers to one of its mirrors. Frees it if that is true of all. */
void dt_unit_free_if_unused(dt_unit *unit);

#endif
