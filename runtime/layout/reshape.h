/* Finding a layout for another shape in which every rank keeps the elements that it has. */
#ifndef DT_LAYOUT_RESHAPE_H
#define DT_LAYOUT_RESHAPE_H

#include "layout/spec.h"

/* Whether each rank holds the same elements, by row-major index, under both specs. They have one
 * mesh and one number of elements. */
dt_status dt_same_ownership(const dt_spec *a, const dt_spec *b, bool *same);

/* Sets the placements of `to`, which has the new shape. `lost` gets the mesh axes whose cuts cannot
 * be kept: they are replicated in `to`, and must be gathered in `from` first. */
dt_status dt_reshape_layout(const dt_spec *from, dt_spec *to, unsigned *lost);

/* Removes the margins of a dim, changing its cut if ranks can then keep their pieces: a third of
 * StridedShard(0, 3) is Shard(0). */
dt_status dt_drop_margins(dt_spec *spec, int dim);

#endif
