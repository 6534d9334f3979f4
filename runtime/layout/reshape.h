/* Finding a layout for another shape in which every rank keeps the elements that it has. */
#ifndef DT_LAYOUT_RESHAPE_H
#define DT_LAYOUT_RESHAPE_H

#include "layout/spec.h"

/* Whether each rank holds the same elements, by row-major index, under both specs. They are
 * interned, and have one mesh and one number of elements. */
dt_status dt_same_ownership(const dt_spec *a, const dt_spec *b, bool *same);

/* The layout of `from` in the shape of `to`; all are interned. `source` is `from`, or else the
 * layout to which that must move first, because some of its cuts cannot be kept. */
dt_status dt_reshape_layout(const dt_spec *from, const dt_spec *to, const dt_spec **result,
                            const dt_spec **source);

/* Removes the margins of a dim, and cuts it so that ranks keep their pieces where they can: a third
 * of StridedShard(0, 3) is Shard(0), and rows 1 to 7 of 8 have the sizes 3 and 4. If `even`, or if
 * a rank's rows would not lie together, it gets no new sizes. */
dt_status dt_drop_margins(dt_spec *spec, int dim, bool even);

/* Those three cache their answers, which do not retain their specs. So sweep them with those. */
void dt_reshapes_sweep(void);

#endif
