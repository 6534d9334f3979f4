/* The inputs of a replay on which ranks must agree.
 *
 * An eager call folds every input into the identity of what it makes. A replay skips that work, so
 * the ranks compare its inputs beforehand: its distributed tensors, its optimizers' settings, and
 * all that ends up in values which must be equal. That is plain tensors, pieces, random streams,
 * and the local work that is done with them. */
#ifndef DT_IR_INPUTS_H
#define DT_IR_INPUTS_H

#include "ir/program.h"
#include "tensor/coherence.h"

/* While recording: after `position` instructions, this piece had to be the same along the mesh
 * axes in a mask. */
typedef struct dt_replica_check {
    dt_view view;
    const dt_mesh *mesh;
    unsigned axes;
    int64_t position;
} dt_replica_check;

/* Follows each check back to the arguments, older tensors and streams that it depends on. */
dt_status dt_find_shared_inputs(dt_program *program, dt_replica_check *checks, int64_t count);

/* Each gives a word. The words of all ranks that call the program add up to 0 if they agree. The
 * inputs must be bound. Without `reading`, only those that have no identity are read. */
dt_status dt_balance_inputs(dt_program *program, bool reading, uint64_t *balance);
uint64_t dt_balance_updates(const dt_program *program);

/* ---- Writes to replicas through other tensors ----
 *
 * Unless the program goes on to read those replicas, the ranks need not meet for such a write. As
 * after an eager one, it shows in their identities. */

/* For a written buffer that is older than the call. */
static inline bool dt_may_reach_replicas(const dt_buffer *buffer) {
    const dt_storage *origin = dt_tensor_origin(buffer->anchor)->storage;
    return origin->exposed || origin->region || (origin->replicated && buffer->written_alone);
}

/* Before a replay: folds in a hash of what it will write, which spares reading that on a GPU. */
dt_status dt_hash_written_inputs(dt_program *program, uint64_t *hash);

/* After the replay, with that hash. */
dt_status dt_count_replayed_writes(const dt_program *program, uint64_t hash);

#endif
