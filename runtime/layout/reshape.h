/* Finding a layout for another shape in which every rank keeps the elements that it has. */
#ifndef DT_LAYOUT_RESHAPE_H
#define DT_LAYOUT_RESHAPE_H

#include "layout/spec.h"

/* Whether each rank holds the same elements, by row-major index, under both specs. They are
 * interned, and have one mesh and one number of elements. */
dt_status dt_same_ownership(const dt_spec *a, const dt_spec *b, bool *same);

/* The layout of `from` in the shape of `to`; all three are interned. `lost` gets the mesh axes
 * whose cuts cannot be kept: they are replicated in the result, and must be gathered first. */
dt_status dt_reshape_layout(const dt_spec *from, const dt_spec *to, const dt_spec **result,
                            unsigned *lost);

/* The answers of those two are cached. They do not retain their specs, so sweep them with those. */
void dt_reshapes_sweep(void);

/* Removes the margins of a dim, changing its cut if ranks can then keep their pieces: a third of
 * StridedShard(0, 3) is Shard(0). */
dt_status dt_drop_margins(dt_spec *spec, int dim);

#endif
