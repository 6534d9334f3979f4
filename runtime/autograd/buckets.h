/* When the leaves' Partial gradients are reduced, in buckets that overlap with backward.
 *
 * A gradient is first reduce-scattered on the axes that cut its leaf, with the others of its unit.
 * It is then all-reduced on the axes that replicate the leaf. So under hybrid sharding only shards
 * cross those axes. */
#ifndef DT_AUTOGRAD_BUCKETS_H
#define DT_AUTOGRAD_BUCKETS_H

#include "autograd/leaves.h"

/* Call before adding a leaf's gradient, and with NULL once the reducer has a whole unit. */
dt_status dt_buckets_start_full(dt_reducer *reducer, const dt_node *next);

/* Takes over the entry's references. The list has room for it. */
void dt_buckets_add(dt_reducer *reducer, dt_pending_grad entry);

dt_status dt_buckets_start_all(dt_reducer *reducer);

#endif
