/* Writing steps of a chain as arithmetic.
 *
 *     dt_operand y = DT_EVALUATE(&c, "z = x - shift; where(z > 0, z, expm1(z))", x, shift);
 *
 * Each operator and each call is an op of the table, with its arguments in the order of the row's
 * parameters. They run from left to right, and a value is released once it has been used.
 *
 *   a ? b : c                 runs only one of b and c. The condition is a number, not a tensor.
 *   |   &   == != < <= > >=   in this order from loose to tight, and then
 *   + -   * /   - !   ^       Operators on numbers alone give a number.
 *   name = a; b               names a value, whose Partial axes are reduced once for all its uses
 *   [a]                       a list of one integer
 *   given(a), detach(a)       whether an optional argument is there; a without its gradient
 *   pi, ln2, inf, nan, none   constants; `none` leaves an argument out
 *
 * A number with no point or exponent is an integer. Numbers do not widen a tensor's dtype, so
 * where(x > 0, 1, 0.1) is float32 even if x is float64. */
#ifndef DT_DISPATCH_EXPRESSION_H
#define DT_DISPATCH_EXPRESSION_H

#include "dispatch/chain.h"

/* The values that an expression may name. */
typedef struct dt_names {
    int count;
    struct {
        const char *name; /* it ends at the first character that no name has */
        dt_operand value;
    } entries[DT_MAX_PARAMETERS + 16];
} dt_names;

static inline void dt_names_add(dt_names *names, const char *name, dt_operand value) {
    names->entries[names->count].name = name;
    names->entries[names->count++].value = value;
}

dt_operand dt_chain_evaluate(dt_chain *chain, const char *text, const dt_names *names);

/* The arguments after the text are variables, which it knows by their own names. */
#define DT_EVALUATE(chain, text, ...) \
    dt_chain_evaluate_with(chain, text, #__VA_ARGS__, (const dt_operand[]){__VA_ARGS__})

dt_operand dt_chain_evaluate_with(dt_chain *chain, const char *text, const char *variables,
                                  const dt_operand *values);

bool dt_expression_mentions(const char *text, const char *name);

#endif
