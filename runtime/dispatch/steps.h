/* Steps and checks that the formulas of several families share. Sets of dims are bit masks. */
#ifndef DT_DISPATCH_STEPS_H
#define DT_DISPATCH_STEPS_H

#include "dispatch/chain.h"
#include "dispatch/factory.h"

dt_status dt_check_floats(const dt_spec *spec);
dt_status dt_check_ids(const dt_spec *spec);

/* All operands are floats, and the result has the first one's dtype. */
dt_status dt_float_typing(const dt_call *call, dt_typing *typing);

/* For a primitive that only moves the values of its first operand, which may have any dtype. */
dt_status dt_moving_typing(const dt_call *call, dt_typing *typing);

/* The dims of `spec` in the call's parameter "dim", or all of them if that list is empty. A 0-d
 * tensor takes the dims 0 and -1. */
dt_status dt_listed_dims(const dt_spec *spec, const dt_call *call, unsigned *dims);

/* The same for a parameter that is one integer. */
dt_status dt_named_dim(const dt_spec *spec, const dt_call *call, int *dim);

/* A set of dims as a list, whose entries go into `room`. */
dt_operand dt_dims_list(unsigned dims, int64_t room[DT_MAX_DIMS]);

/* The parameters that every reduction starts with. */
#define DT_REDUCTION_PARAMETERS                                                                    \
    DT_TENSOR("x"), DT_INTEGERS("dim", .optional = true, .doc = "one, a list, or by default all"), \
        DT_BOOLEAN("keepdim", .keyword = true,                                                     \
                   .doc = "whether the reduced dims stay, with size 1")

/* How many elements each result of a reduction over these dims has. */
int64_t dt_count_along(const dt_spec *spec, unsigned dims);

/* Into how many pieces a dim is cut. It is 1 for a tensor with no elements. */
int64_t dt_pieces_along(const dt_spec *spec, int dim);

/* Cuts a dim of `draft` as one of `like` is cut, on the axes that cut that. */
void dt_copy_cuts(dt_spec *draft, int dim, const dt_spec *like, int like_dim);

/* Appends `count` consecutive letters. */
void dt_add_factors(dt_text *text, char first, int count);

/* Appends a letter for each dim: "abc", but with `letter` at `dim`. */
void dt_add_factors_except(dt_text *text, const dt_spec *spec, int dim, char letter);

/* Like DT_DO, but the op writes to its first argument. */
#define DT_DO_IN_PLACE(chain, name, ...) \
    dt_chain_update(chain, name, (dt_call){DT_ARGUMENTS(__VA_ARGS__)})

void dt_chain_update(dt_chain *chain, const char *name, dt_call call);

/* Casts a half type to float32. */
dt_operand dt_chain_widen(dt_chain *chain, dt_operand x);

dt_operand dt_chain_slice(dt_chain *chain, dt_operand x, int dim, int64_t lo, int64_t hi);

dt_operand dt_chain_transpose(dt_chain *chain, dt_operand x); /* of the last two dims */
dt_operand dt_chain_cat(dt_chain *chain, dt_operand a, dt_operand b, int64_t dim);

/* The int64 values first, first + step, ... along one dim of `like`, and cut as that is. Its other
 * dims have size 1. */
dt_operand dt_chain_arange(dt_chain *chain, const dt_spec *like, int dim, int64_t first,
                           int64_t step);

/* Uniform values in [0, 1) or standard normal ones, from the call's "generator". */
dt_operand dt_chain_draw(dt_chain *chain, const dt_call *call, const dt_spec *draft,
                         dt_pattern_kind kind);

/* Repeats a dim as a whole, as in 1 2 1 2, or else each of its slices, as in 1 1 2 2. */
dt_operand dt_chain_tile(dt_chain *chain, dt_operand x, int dim, int64_t times, bool each_slice);

/* Moves x so that a dim is cut as one of `like` is. */
dt_operand dt_chain_cut_like(dt_chain *chain, dt_operand x, int dim, const dt_spec *like,
                             int like_dim);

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
 * otherwise move them at each use. There is an argument for each parameter. */
void dt_chain_align(dt_chain *chain, const char *name, dt_operand *arguments);

#endif
