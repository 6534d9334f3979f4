/* Selective recomputation: the results that a first run keeps, so that a replay need not make them.
 *
 * Only primitives, redistributes and composites whose rows give FLOPs are kept. They draw no random
 * numbers and save nothing for backward themselves, so skipping one changes nothing else. */
#ifndef DT_AUTOGRAD_SELECTION_H
#define DT_AUTOGRAD_SELECTION_H

#include "base/list.h"
#include "dispatch/op.h"

typedef struct dt_kept {
    uint64_t label;  /* of the op, its attributes and its operands' specs */
    uint64_t source; /* names the first operand if it is older than the first run; otherwise 0 */
    dt_tensor *results[DT_MAX_RESULTS]; /* NULL once they have been written to */
    uint64_t versions[DT_MAX_RESULTS];
} dt_kept;

/* It starts as zeros, which select nothing. */
typedef struct dt_selection {
    bool products;
    bool collectives;
    DT_LIST(const dt_op *) ops;
    uint64_t start; /* storage with a lower serial number is older than the first run */
    int64_t next;   /* the entry that a replay comes to next; -1 in the first run */
    int named;      /* how many composites from `ops` are running */
    DT_LIST(dt_kept) kept;
} dt_selection;

/* Applies a selection to the ops that run from now on. NULL applies none. */
void dt_selection_use(dt_selection *selection);

/* Lets go of the results that have been written to. */
void dt_selection_prune(dt_selection *selection);

void dt_selection_clear(dt_selection *selection);

#endif
