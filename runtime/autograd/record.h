/* Recording ops on the tape as they run. */
#ifndef DT_AUTOGRAD_RECORD_H
#define DT_AUTOGRAD_RECORD_H

#include "autograd/node.h"

/* Gives the previous setting. Recording is on at the start. */
bool dt_record_enable(bool enabled);

bool dt_record_is_enabled(void);

/* While the fence is up, backward may pass only through what has been recorded since. */
void dt_record_fence(bool up);
dt_status dt_record_check_passable(const dt_node *node);

/* Gives a tensor a history that backward refuses to enter. */
dt_status dt_record_seal(dt_tensor *tensor);

/* Until the first tensor requires a gradient, dispatch does not visit the tape at all. */
void dt_record_start(void);

/* Whether a call on these operands needs a node. Fails if one has lost track of its history. */
dt_status dt_record_needed(const dt_operand *operands, int count, bool *needed);

/* The same value and memory, with no history. */
dt_status dt_detach(const dt_tensor *tensor, dt_tensor **result);

/* Makes `results` depend on `inputs` through a function of the script. Each float result is
 * replaced by a new alias, which the caller must release; other entries become NULL. */
dt_status dt_record_custom(int64_t callback, const dt_operand *inputs, int input_count,
                           const dt_operand *saved, int saved_count, dt_operand *results,
                           int result_count);

#endif
