/* The arguments of a recorded call as text, as in " %4, 2.5, dim=[0, 1]". */
#ifndef DT_IR_CALL_TEXT_H
#define DT_IR_CALL_TEXT_H

#include <stdio.h>

#include "dispatch/op.h"

/* `numbers` has each tensor's, and -1 for other arguments. Attributes that have their defaults are
 * left out. A derivative's follow its gradient, and lack the operands that it did not save. */
void dt_print_arguments(FILE *out, const dt_call *call, const int64_t *numbers, bool is_derivative);

#endif
