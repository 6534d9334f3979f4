/* Lookups in which every id lies on the rank that holds its slice, so that nothing moves. The ids
 * are a vector, which is cut on the same axes as that dim, with any sizes. */
#ifndef DT_OPS_INDEXING_LOCAL_LOOKUPS_H
#define DT_OPS_INDEXING_LOCAL_LOOKUPS_H

#include "dispatch/chain.h"

/* Like index_select. The result's dim is cut as the ids are. */
dt_operand dt_chain_take_held(dt_chain *c, dt_operand x, int dim, dt_operand ids);

/* Its reverse, which adds the values into zeros whose dim is sized and cut as that of `like`. */
dt_operand dt_chain_put_held(dt_chain *c, dt_operand values, int dim, dt_operand ids,
                             const dt_spec *like);

#endif
