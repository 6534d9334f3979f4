/* Blocks, for ops that follow the order along a sharded dim. That dim becomes two: one that counts
 * the ranks, and one that is whole. */
#ifndef DT_OPS_BLOCKS_H
#define DT_OPS_BLOCKS_H

#include "dispatch/steps.h"

/* The length of a block, or 0 if the dim is whole or there is no room for another. */
int64_t dt_block_length(const dt_spec *spec, int dim);

/* A tensor of one value, to be joined to x along a dim. */
dt_operand dt_chain_margin(dt_chain *c, dt_operand x, int dim, int64_t length, dt_scalar value);

/* The last blocks are filled up with `padding`. Under one Shard, no element changes its rank. */
dt_operand dt_chain_into_blocks(dt_chain *c, dt_operand x, int dim, dt_scalar padding);
dt_operand dt_chain_out_of_blocks(dt_chain *c, dt_operand blocks, int dim);

/* Gives each rank all the blocks. */
dt_operand dt_chain_every_block(dt_chain *c, dt_operand blocks, int dim);

#endif
