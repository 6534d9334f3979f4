/* The inputs of a replay on which ranks must agree.
 *
 * An eager call folds every input into the identity of what it makes. A replay skips that work, so
 * the ranks compare its inputs beforehand: its distributed tensors, the plain tensors and random
 * streams that end up in replicated values, and its optimizers' settings. */
#ifndef DT_IR_INPUTS_H
#define DT_IR_INPUTS_H

#include "ir/program.h"

/* While recording: after `position` instructions, this plain tensor was found to be the same along
 * the mesh axes in a mask. */
typedef struct dt_replica_check {
    dt_view view;
    const dt_mesh *mesh;
    unsigned axes;
    int64_t position;
} dt_replica_check;

/* Follows each check back to the arguments, older tensors and streams that it depends on. */
dt_status dt_find_shared_inputs(dt_program *program, const dt_replica_check *checks, int64_t count);

/* Each gives a word. The words of all ranks that call the program add up to 0 if they agree. */
dt_status dt_balance_inputs(dt_program *program, dt_tensor *const *arguments, uint64_t *balance);
uint64_t dt_balance_updates(const dt_program *program);

#endif
