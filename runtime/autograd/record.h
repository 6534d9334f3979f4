/* Recording ops on the tape as they run. */
#ifndef DT_AUTOGRAD_RECORD_H
#define DT_AUTOGRAD_RECORD_H

#include "autograd/node.h"

/* Gives the previous setting. Recording is on at the start. */
bool dt_record_enable(bool enabled);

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
