/* Reducing many Partial gradients in one collective. */
#ifndef DT_AUTOGRAD_BUCKET_H
#define DT_AUTOGRAD_BUCKET_H

#include "autograd/leaves.h"

/* Starts reducing the first gradient, together with the others that wait on the same axes of the
 * same mesh and are replicated and typed like it. Their gradients become views of one buffer. */
dt_status dt_bucket_reduce(dt_pending_grad *pending, int64_t count);

#endif
