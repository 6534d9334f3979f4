/* Writing a composite or a derivative as a plain formula.
 *
 *     dt_chain c = {0};
 *     dt_operand twice = DT_DO(&c, "mul", x, dt_number(2));
 *     return dt_chain_end(&c, DT_DO(&c, "exp", twice), result);
 *
 * A chain owns what its steps make, until it ends. After a step fails, later ones do nothing and
 * give an operand with no tensor, so look at `status` before looking inside an operand. */
#ifndef DT_OPS_CHAIN_H
#define DT_OPS_CHAIN_H

#include "base/list.h"
#include "ops/op.h"

typedef struct dt_chain {
    dt_status status;
    DT_LIST(dt_tensor *) made;
} dt_chain;

static inline dt_operand dt_of(dt_tensor *tensor) {
    return (dt_operand){.tensor = tensor};
}

static inline dt_operand dt_number(double value) {
    return (dt_operand){.scalar = dt_real(value)};
}

static inline dt_operand dt_whole(int64_t value) {
    return (dt_operand){.scalar = dt_integer(value)};
}

/* Runs a call whose `op` is still to be found by name, and whose attributes may be NULL. */
dt_operand dt_chain_run(dt_chain *chain, const char *name, dt_call call);

#define DT_OPERANDS(...) \
    .operands = (const dt_operand[]){__VA_ARGS__}, .count = DT_COUNT(((dt_operand[]){__VA_ARGS__}))
#define DT_DO(chain, name, ...) dt_chain_run(chain, name, (dt_call){DT_OPERANDS(__VA_ARGS__)})
#define DT_DO_WITH(chain, name, given, ...) \
    dt_chain_run(chain, name, (dt_call){.attributes = (given), DT_OPERANDS(__VA_ARGS__)})

/* For the last step of a derivative: see `wide` in dt_call. */
#define DT_DO_WIDE(chain, name, given, ...) \
    dt_chain_run(chain, name,               \
                 (dt_call){.attributes = (given), .wide = true, DT_OPERANDS(__VA_ARGS__)})

#define DT_INTS(...) \
    (&(dt_attributes){.count = DT_COUNT(((int64_t[]){__VA_ARGS__})), .ints = {__VA_ARGS__}})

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
dt_operand dt_chain_settle(dt_chain *chain, dt_operand x);

/* The same value, through which no gradient passes. */
dt_operand dt_chain_detach(dt_chain *chain, dt_operand x);

/* A tensor of one value. */
dt_operand dt_chain_full(dt_chain *chain, const dt_spec *draft, dt_scalar value);

/* Releases x early, if the chain made it, so that a long formula holds few large tensors. */
void dt_chain_drop(dt_chain *chain, dt_operand x);

/* Gives the first failure, or else a reference to `value` unless `result` is NULL. */
dt_status dt_chain_end(dt_chain *chain, dt_operand value, dt_tensor **result);

#endif
