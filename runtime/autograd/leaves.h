/* Leaves, and bringing their gradients into their layouts. */
#ifndef DT_AUTOGRAD_LEAVES_H
#define DT_AUTOGRAD_LEAVES_H

#include "autograd/node.h"
#include "base/list.h"
#include "tensor/work.h"

dt_status dt_require_grad(dt_tensor *tensor, bool required);

/* NULL if there is none. It stays the same tensor until it is set. */
dt_tensor *dt_grad_of(const dt_tensor *tensor);
dt_status dt_set_grad(dt_tensor *tensor, dt_tensor *grad);

/* Whether the tensor is a leaf that is float16, or that a backward through float16 has reached. */
bool dt_leaf_uses_float16(const dt_tensor *tensor);

/* Whether there has been such a leaf, so that other programs need not ask. */
bool dt_some_leaf_uses_float16(void);

/* Makes `grad`, or NULL, the leaf's gradient. With `in_place`, the present one takes its value. */
dt_status dt_leaf_take(dt_node *leaf, dt_tensor *grad, bool in_place);

/* The leaves that the next ordinary backward must reduce, or round to their dtype. */
int64_t dt_unsynced_count(void);
void dt_unsynced_prune(void);

/* The meshes of the leaves that the latest backward reached, with NULL for plain ones. */
int32_t dt_latest_meshes(const dt_mesh *const **meshes);

typedef struct dt_pending_grad {
    dt_node *leaf;
    dt_tensor *grad;       /* NULL once the leaf has it */
    const dt_spec *shards; /* what it is still to be reduce-scattered into, or NULL */
    dt_tensor *terms;      /* what it is being reduced from, where that is held here */
    unsigned waiting;      /* the axes on which it is to be all-reduced after that */
    bool replaces;         /* it includes the leaf's present gradient */
} dt_pending_grad;

/* The gradients of one backward. If it is atomic, no leaf changes until all are ready, so a failure
 * loses nothing. A function that runs out of memory may be called again. */
typedef struct dt_reducer {
    bool sync;
    bool atomic;
    bool plain_float16; /* the backward passes through such a tensor */
    bool distributed_float16;
    DT_LIST(dt_pending_grad) pending;

    /* The pending gradients pass these three points in order. */
    int64_t scattering; /* how many have started their reduce-scatter, if they have one */
    int64_t scattered;  /* finished it */
    int64_t summing;    /* started their all-reduce */
    int64_t summed;     /* are taken to have finished it, in a dry run */

    /* How many dt_reducer_commit_ready has looked at, after `scattered` and after `summed`. */
    int64_t seen_scattered;
    int64_t seen_summed;

    double scatter_bytes; /* that wait for the next bucket of each kind */
    double sum_bytes;
    uint32_t unit;       /* of the gradients that wait to be reduce-scattered */
    int32_t unit_leaves; /* how many of that unit have come */
    bool has_whole_unit;

    /* For finding the unsynced leaves that this backward has missed. */
    uint64_t mark;                   /* on the pending leaves; 0 until the search starts */
    DT_LIST(const dt_mesh *) meshes; /* theirs */
    int64_t searched;                /* how many unsynced leaves it has passed */
} dt_reducer;

/* Call with each node that the backward passes through. */
static inline void dt_reducer_note(dt_reducer *reducer, const dt_node *node) {
    const dt_spec *spec = node->spec;
    reducer->plain_float16 |= (node->from_float16 & DT_FLOAT16_PLAIN) != 0;
    reducer->distributed_float16 |= (node->from_float16 & DT_FLOAT16_DISTRIBUTED) != 0;
    if (spec && spec->dtype == DT_FLOAT16) {
        *(spec->mesh ? &reducer->distributed_float16 : &reducer->plain_float16) = true;
    }
}

/* `grad` is the sum over all uses, in any layout and float dtype. */
dt_status dt_reducer_add(dt_reducer *reducer, dt_node *leaf, dt_tensor *grad);

/* Unless the reducer is atomic, adds a gradient that is ready to its leaf's, so that the two need
 * not both be kept. Sets *busy if there was one to look at. */
dt_status dt_reducer_commit_ready(dt_reducer *reducer, bool *busy);

/* Does a part of what is left, until it sets *done. */
dt_status dt_reducer_finish(dt_reducer *reducer, bool *done);

void dt_reducer_destroy(dt_reducer *reducer);

#endif
