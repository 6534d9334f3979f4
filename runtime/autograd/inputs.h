/* The memory that a recomputed function uses but did not make.
 *
 * Its second run must find there what the first one found. What the function itself overwrites,
 * such as a running mean, is copied beforehand and put back for that run; any other write is an
 * error. */
#ifndef DT_AUTOGRAD_INPUTS_H
#define DT_AUTOGRAD_INPUTS_H

#include "base/list.h"
#include "tensor/tensor.h"

typedef struct dt_inputs {
    DT_LIST(struct dt_input) storages;
    DT_LIST(struct dt_overwritten) overwritten; /* oldest first */
    bool rewound;
} dt_inputs;

/* Call in the first run, before a tensor that lies on no mirror is read or written. */
dt_status dt_inputs_note(dt_inputs *inputs, const dt_tensor *tensor, bool writing);

/* Call at the end of the first run. */
void dt_inputs_seal(dt_inputs *inputs);

/* Whether gradients pass through one of the writes. */
bool dt_inputs_have_new_history(const dt_inputs *inputs);

/* One whose old values are lost, or NULL. */
const dt_tensor *dt_inputs_find_changed(const dt_inputs *inputs);

/* Call around the second run. The second undoes the first, and the writes between them. */
dt_status dt_inputs_rewind(dt_inputs *inputs);
dt_status dt_inputs_return(dt_inputs *inputs);

void dt_inputs_clear(dt_inputs *inputs);

#endif
