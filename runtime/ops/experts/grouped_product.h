/* What the products of groups of rows share, whatever their matrices are made of. */
#ifndef DT_OPS_EXPERTS_GROUPED_PRODUCT_H
#define DT_OPS_EXPERTS_GROUPED_PRODUCT_H

#include "dispatch/chain.h"

/* Of rows [n, k] and their ends, or rows [groups, n, k], which need none. */
dt_status dt_check_groups(const dt_spec *rows, const dt_tensor *ends, int64_t groups,
                          int64_t inner);

/* Gives rows [n, k] where their matrices are, which lie as dim 0 of `matrices` does. `ends` becomes
 * a dense int64 copy that is whole on every rank. */
dt_operand dt_chain_send_to_groups(dt_chain *c, dt_operand rows, const dt_spec *matrices,
                                   dt_operand *ends);

dt_status dt_check_ends(const int64_t *ends, int64_t groups, int64_t rows);

/* Where this rank has the rows of its group number `local`. */
dt_range dt_rows_of_group(const dt_piece *groups, const dt_piece *rows, const int64_t *ends,
                          int64_t local);

#endif
