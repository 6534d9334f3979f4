/* The halo exchange, which convolution, pooling, padding and interpolation share.
 *
 * Each rank that holds a part of a dim asks for a range of it, which may overlap the ranges of
 * others and reach past the ends. A `halo` is those ranges laid end to end, as a tensor of which
 * each rank holds its own. For a kernel of size 3 and 6 rows on two ranks:
 *
 *     x       0 1 2 | 3 4 5
 *     halo    _ 0 1 2 3 | 2 3 4 5 _
 *
 * Only the rows that a rank lacks travel. A halo depends on the layout, so users never get one. A
 * primitive takes it as a local dim: see dt_factor_is_local. */
#ifndef DT_OPS_IMAGES_HALO_H
#define DT_OPS_IMAGES_HALO_H

#include "dispatch/chain.h"

/* A range for each piece of a dim, in their order. A dim that is not cut has one piece. */
typedef struct dt_ranges {
    int count;
    dt_range *of;
} dt_ranges;

/* What each piece holds of a dim that is not strided. Free `of`. There are none after a failure. */
dt_ranges dt_chain_ranges(dt_chain *c, const dt_spec *spec, int dim);

/* The same axes cut the dim, and each piece is as long as its range. */
dt_spec dt_chain_cut_to(dt_chain *c, const dt_spec *like, int dim, dt_ranges ranges);

/* The layout of a result with another size along a dim. The same axes cut it, and evenly, unless
 * the size stays. So results of one size lie alike, and can be added without moving. */
dt_spec dt_resized(const dt_spec *like, int dim, int64_t size);

/* Cuts a dim of x as a dim of `like` is cut, but into one range for each rank. */
dt_operand dt_chain_recut(dt_chain *c, dt_operand x, int dim, const dt_spec *like, int like_dim);

/* The same for x's own cuts, so that only a StridedShard moves. */
dt_operand dt_chain_unstride(dt_chain *c, dt_operand x, int dim);

/* Past the ends it has `fill`, or if that is not given, the other end of the dim. It is x itself if
 * every rank holds just its range already. */
dt_operand dt_chain_halo(dt_chain *c, dt_operand x, int dim, dt_ranges ranges, dt_operand fill);

/* The reverse: adds each element of a halo to its place in a dim that is sized and cut as in
 * `whole`. Those past the ends are dropped. */
dt_operand dt_chain_sum_halo(dt_chain *c, dt_operand halo, int dim, dt_ranges ranges,
                             const dt_spec *whole);

#endif
