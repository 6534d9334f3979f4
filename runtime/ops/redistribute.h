/* Changing a tensor's layout, and its dtype on the way. */
#ifndef DT_OPS_REDISTRIBUTE_H
#define DT_OPS_REDISTRIBUTE_H

#include "tensor/tensor.h"

/* A copy with the goal's layout and dtype. Unless `wait`, its data may still be in flight. */
dt_status dt_convert(dt_tensor *tensor, const dt_spec *goal, bool wait, dt_tensor **result);

#endif
