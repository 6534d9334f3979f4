/* The strict scope, in which an op may not move data between ranks by itself. */
#ifndef DT_DISPATCH_STRICT_H
#define DT_DISPATCH_STRICT_H

#include "dispatch/op.h"

/* Whether moving data is what the op is called for. */
bool dt_op_asks_to_move(const dt_op *op);

/* Dispatches the outermost call in a strict scope. `results` is NULL for a call in place. */
dt_status dt_dispatch_strictly(const dt_call *call, dt_tensor **results);

#endif
