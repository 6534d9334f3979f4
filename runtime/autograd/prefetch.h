/* Gathering fully sharded parameters ahead of the nodes of a backward that need them.
 *
 * The tape says which units are needed, and when. Backward holds the present one and the next. It
 * does so for each mesh apart, since only a mesh's own ranks are sure to have the same nodes. */
#ifndef DT_AUTOGRAD_PREFETCH_H
#define DT_AUTOGRAD_PREFETCH_H

#include "autograd/node.h"
#include "base/list.h"
#include "tensor/unit.h"

/* It starts as zeros. */
typedef struct dt_prefetcher {
    DT_LIST(struct dt_unit_queue) queues;
    struct dt_prefetcher *outer;
    bool ends_keeping; /* units that forward has kept are freed after their use */
} dt_prefetcher;

/* Call with each node, in the order of their turns. */
dt_status dt_prefetcher_add(dt_prefetcher *prefetcher, const dt_node *node, int64_t turn);

/* Call before each turn, and after the last. A call that failed may be repeated. */
dt_status dt_prefetcher_advance(dt_prefetcher *prefetcher, int64_t turn);

void dt_prefetcher_destroy(dt_prefetcher *prefetcher);

/* The unit with these members that a running backward holds, or NULL. A recomputation uses that,
 * instead of gathering them again. */
dt_unit *dt_find_prefetched(const dt_unit_member *members, int count);

#endif
