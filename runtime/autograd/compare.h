/* Comparing the ranks' gradients before clipping joins their norms. It sums local pieces, so no
 * transfer carries the gradients' identities. */
#ifndef DT_AUTOGRAD_COMPARE_H
#define DT_AUTOGRAD_COMPARE_H

#include "tensor/tensor.h"

/* The ranks of `group` meet once. They fail unless all give the same two numbers, the ranks of each
 * leaf's mesh have the same gradient for it, and all have the same plain gradients. */
dt_status dt_compare_gradients(const dt_mesh *group, dt_tensor *const *leaves, int count,
                               double max_norm, double norm_type);

#endif
