/* Checks of the values in a tensor, for which the host does not wait. */
#ifndef DT_OPS_INDEXING_VALUE_CHECKS_H
#define DT_OPS_INDEXING_VALUE_CHECKS_H

#include "dispatch/chain.h"

/* The ids as int64, once they are seen to be from 0 to size - 1. */
dt_operand dt_chain_check_ids(dt_chain *c, dt_operand ids, int64_t size);

typedef enum dt_requirement {
    DT_REQUIRE_PROBABILITY,
    DT_REQUIRE_WEIGHTS,
    DT_REQUIRE_CHOICES,
    DT_REQUIRE_DEVIATION,
    DT_REQUIRE_SORTED,
    DT_REQUIRE_ENOUGH_VALUES,
    DT_REQUIRE_ALL_VALUES,
    DT_REQUIRE_OUTPUT_SIZE,
    DT_REQUIRE_REPEATS,
    DT_REQUIRE_FINITE_RANGE,
    DT_REQUIRE_QUANTILE,
    DT_REQUIRE_OFFSETS
} dt_requirement;

/* Gives x, through which no gradient passes, or an error that shows `found` where `ok` is false.
 * Both broadcast to x. The host does not wait for the answer, so it also works in a replay. */
dt_operand dt_chain_require(dt_chain *c, dt_operand x, dt_operand ok, dt_operand found,
                            dt_requirement requirement);

#endif
