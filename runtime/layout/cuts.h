/* Going between the cuts of a dim and the length that they leave each rank.
 *
 * The sizes of a SizedShard are proportions: {2, 1} cuts 3 heads as 2 and 1, and
 * their 192 features as 128 and 64. So code may change a draft's shape or its other placements
 * without a thought for them. Interning makes them the true sizes, and makes even ones a Shard. */
#ifndef DT_LAYOUT_CUTS_H
#define DT_LAYOUT_CUTS_H

#include "base/list.h"
#include "layout/spec.h"

/* The length of a dim at each position of the mesh. The caller frees them. */
dt_status dt_lengths_along(const dt_spec *spec, int dim, int64_t **lengths);

/* Gives sizes to the axes that cut a dim, so that each position has its entry of `lengths`. Of
 * positions that differ only on other axes, the first counts. The dim becomes their total. */
dt_status dt_cut_to_lengths(dt_spec *draft, int dim, const int64_t *lengths);

/* Consecutive indices of a dim, and the first position of the mesh that holds them. */
typedef struct dt_run {
    int64_t start;
    int64_t length;
    int position;
} dt_run;

typedef DT_LIST(dt_run) dt_runs;

/* Adds the runs that make up a dim, in order, to an empty list. */
dt_status dt_runs_of(const dt_spec *spec, int dim, dt_runs *runs);

/* The reverse: gives sizes and parts to the axes that cut a dim, so that each run lies at its
 * position. The runs follow each other, so only their lengths are read. */
dt_status dt_cut_to_runs(dt_spec *draft, int dim, const dt_runs *runs);

/* The cut of an axis as a SizedShard, even if its pieces are even. */
dt_status dt_sized_cut(const dt_spec *spec, int axis, dt_placement *result);

/* Turns proportions and blocks into sizes. */
dt_status dt_resolve_sizes(dt_spec *draft);

/* Drops the sizes of the axes that cut a dim. */
void dt_cut_evenly(dt_spec *draft, int dim);

#endif
