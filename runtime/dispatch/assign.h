/* Writing values into tensors, in any layout. */
#ifndef DT_DISPATCH_ASSIGN_H
#define DT_DISPATCH_ASSIGN_H

#include "dispatch/op.h"

/* target[selectors] = value, which is cast and broadcast. Selectors have steps of 0 or 1. */
dt_status dt_assign(dt_tensor *target, const dt_selector *selectors, int count,
                    const dt_operand *value);

/* window += value, for floats of one dtype, shape and mesh. The value moves to the window. */
dt_status dt_add_to_window(dt_tensor *window, dt_tensor *value);

/* One rank of a Partial sum or product holds a new value, and the others hold the identity. If this
 * rank is one of the others, gives that identity. */
bool dt_holds_padding(const dt_spec *spec, dt_scalar *identity);

/* Sets every element of the global value. Like dt_transfer, it leaves coherence to the caller. */
dt_status dt_fill(const dt_tensor *tensor, dt_scalar value);

/* Whether an op in place may write its result to its first operand. */
dt_status dt_check_target(const dt_spec *target, const dt_spec *out);

#endif
