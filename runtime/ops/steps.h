/* Steps and checks that the formulas of several families share. Sets of dims are bit masks. */
#ifndef DT_OPS_STEPS_H
#define DT_OPS_STEPS_H

#include "ops/chain.h"

dt_status dt_check_floats(const dt_spec *spec);
dt_status dt_check_ids(const dt_spec *spec);

/* The dims in `ints`, or all of them if there are none. A 0-d tensor takes the dims 0 and -1. */
dt_status dt_listed_dims(const dt_spec *spec, const dt_attributes *attributes, unsigned *dims);

/* The first of `ints`, likewise. */
dt_status dt_named_dim(const dt_spec *spec, const dt_attributes *attributes, int *dim);

/* The attributes of a reduction that keeps its dims. */
dt_attributes dt_keeping(unsigned dims);

/* How many elements each result of a reduction over these dims has. */
int64_t dt_count_along(const dt_spec *spec, unsigned dims);

/* Into how many pieces a dim is cut. It is 1 for a tensor with no elements. */
int64_t dt_pieces_along(const dt_spec *spec, int dim);

/* Appends a letter for each dim: "abc", but with `letter` at `dim`. */
void dt_add_factors_except(dt_text *text, const dt_spec *spec, int dim, char letter);

/* Casts a half type to float32. */
dt_operand dt_chain_widen(dt_chain *chain, dt_operand x);

dt_operand dt_chain_slice(dt_chain *chain, dt_operand x, int dim, int64_t lo, int64_t hi);

/* Replicates x on the mesh axes in a bit mask. */
dt_operand dt_chain_replicate(dt_chain *chain, dt_operand x, unsigned axes);

/* Runs a reduction that keeps its dims, and finishes it on the axes that cut them. Left Partial
 * there, it would make x a full-sized Partial when they meet, since that moves nothing at first. */
dt_operand dt_chain_reduce(dt_chain *chain, const char *name, dt_operand x, unsigned dims);

/* Reshape the result of reducing `from` over `dims`, to have them with size 1 or to lack them. */
dt_operand dt_chain_keep_dims(dt_chain *chain, dt_operand x, const dt_spec *from, unsigned dims);
dt_operand dt_chain_drop_dims(dt_chain *chain, dt_operand x, const dt_spec *from, unsigned dims);

/* The gradient of x, given that of its `extreme` over `dims`. Both have those dims kept. */
dt_operand dt_chain_share_among_ties(dt_chain *chain, dt_operand x, dt_operand extreme,
                                     dt_operand grad, unsigned dims);

/* A tensor of shape [size, 0], on the mesh of `like`, and cut as that is along `dim` (or whole, for
 * a dim of -1). As an operand it gives a primitive's result a dim that no input has, and costs
 * nothing to hold or move. */
dt_operand dt_chain_outline(dt_chain *chain, const dt_spec *like, int dim, int64_t size);

/* Moves tensors to the layouts in which a primitive would run on them, for a formula that would
 * otherwise move them at each use. */
void dt_chain_align(dt_chain *chain, const char *name, const dt_attributes *attributes,
                    dt_operand *operands, int count);

#endif
