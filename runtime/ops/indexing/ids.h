/* Steps that the ops on ids and masks share. */
#ifndef DT_OPS_INDEXING_IDS_H
#define DT_OPS_INDEXING_IDS_H

#include "dispatch/expression.h"
#include "dispatch/steps.h"

/* The typing of a primitive that moves its first operand's values by its operand "ids". */
dt_status dt_lookup_typing(const dt_call *call, dt_typing *typing);

/* A source that is written into x must have x's dtype. */
dt_status dt_check_source_dtype(const dt_spec *x, const dt_spec *source);

/* As in PyTorch, ids for single elements may be smaller than x, except along `free_dim` (or -1),
 * where any size will do. */
dt_status dt_check_covers(const dt_spec *x, const dt_spec *ids, int free_dim);

/* The part of x that such ids cover, with at least one dim. */
dt_operand dt_chain_covered(dt_chain *c, dt_operand x, const dt_spec *ids, int free_dim);

/* Gives a 0-d tensor the shape [1]. */
dt_operand dt_chain_with_a_dim(dt_chain *c, dt_operand x);

/* Makes a vector broadcast along the dims after `dim`, of `ndim` in all. */
dt_operand dt_chain_along(dt_chain *c, dt_operand vector, int dim, int64_t ndim);

/* An int64 vector beside `like`, which is cut as that is along `dim`. A dim of -1 leaves it whole.
 */
dt_spec dt_vector_like(const dt_spec *like, int dim, int64_t size);

/* A number or a 0-d tensor, as a 0-d tensor of a dtype beside `like`. */
dt_operand dt_chain_scalar(dt_chain *c, dt_operand value, const dt_spec *like, dt_dtype dtype);

/* Counts negative ids from the end. Those that are out of range stay as they are. */
dt_operand dt_chain_wrap_ids(dt_chain *c, dt_operand ids, int64_t size);

#endif
