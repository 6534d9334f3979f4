/* Writing a composite or a derivative as a plain formula.
 *
 *     dt_chain c = {0};
 *     dt_operand twice = DT_DO(&c, "mul", x, dt_number(2));
 *     return dt_chain_end(&c, DT_DO(&c, "exp", twice), result);
 *
 * A chain owns what its steps make, until it ends. After a step fails, later ones do nothing and
 * give an operand with no tensor, so look at `status` before looking inside an operand. */
#ifndef DT_DISPATCH_CHAIN_H
#define DT_DISPATCH_CHAIN_H

#include "base/list.h"
#include "dispatch/op.h"

typedef struct dt_chain {
    dt_status status;
    DT_LIST(dt_tensor *) made;
} dt_chain;

/* Runs an op by name, on arguments in the order of its parameters. The last may be left out. */
#define DT_DO(chain, name, ...) \
    dt_chain_run(chain, name, (dt_call){DT_ARGUMENTS(__VA_ARGS__)}, NULL)

/* The same for an op with several results, which all go into an array. */
#define DT_DO_ALL(chain, results, name, ...) \
    dt_chain_run(chain, name, (dt_call){DT_ARGUMENTS(__VA_ARGS__)}, results)

/* For the last step of a derivative: see `wide` in dt_call. */
#define DT_DO_WIDE(chain, name, ...) \
    dt_chain_run(chain, name, (dt_call){.wide = true, DT_ARGUMENTS(__VA_ARGS__)}, NULL)

/* Gives the first result. `results` may be NULL. */
dt_operand dt_chain_run(dt_chain *chain, const char *name, dt_call call, dt_operand *results);

/* The same op as a call's, with another first operand. */
dt_operand dt_chain_repeat(dt_chain *chain, const dt_call *call, dt_operand first);

/* Takes over what a function outside the table has put in *made, if it succeeded. No gradient
 * passes through such a step. */
dt_operand dt_chain_adopt(dt_chain *chain, dt_status status, dt_tensor *const *made);

/* NULL after a failure. */
const dt_spec *dt_chain_intern(dt_chain *chain, const dt_spec *draft);

/* Each gives x itself if it has that dtype, shape or layout already. */
dt_operand dt_chain_cast(dt_chain *chain, dt_operand x, dt_dtype dtype);
dt_operand dt_chain_reshape(dt_chain *chain, dt_operand x, int64_t ndim, const int64_t *shape);
dt_operand dt_chain_move(dt_chain *chain, dt_operand x, const dt_spec *draft);

/* Reduces the Partial axes, for a formula that would otherwise do so at each use of x. */
dt_operand dt_chain_reduce_partials(dt_chain *chain, dt_operand x);

/* The same value, through which no gradient passes. */
dt_operand dt_chain_detach(dt_chain *chain, dt_operand x);

/* A tensor with no values and no identity yet. */
dt_operand dt_chain_new(dt_chain *chain, const dt_spec *draft);

/* A view of x's memory with another spec, through which no gradient passes. */
dt_operand dt_chain_alias(dt_chain *chain, const dt_tensor *x, const dt_spec *draft);

/* A tensor of one value. */
dt_operand dt_chain_full(dt_chain *chain, const dt_spec *draft, dt_scalar value);

/* Releases x early, if the chain made it, so that a long formula holds few large tensors. */
void dt_chain_drop(dt_chain *chain, dt_operand x);

/* Gives the first failure, or else a reference to `value` unless `result` is NULL. */
dt_status dt_chain_end(dt_chain *chain, dt_operand value, dt_tensor **result);

/* The same for several values. */
dt_status dt_chain_end_all(dt_chain *chain, const dt_operand *values, int count,
                           dt_tensor **results);

#endif
