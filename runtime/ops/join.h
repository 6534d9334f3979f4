/* Joining tensors. ints: the dim. */
#ifndef DT_OPS_JOIN_H
#define DT_OPS_JOIN_H

#include "ops/op.h"

dt_status dt_cat(const dt_call *call, dt_tensor **result);

#endif
