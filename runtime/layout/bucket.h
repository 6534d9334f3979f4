/* Buckets: the pieces of several tensors laid end to end, to be moved by one collective.
 *
 * A bucket has the shape [groups, rows, length]. The mesh axes on which its members move treat the
 * rows as they treat the members; the other axes cut the groups, unless they replicate. Each member
 * takes the same room on every rank, that of its largest piece. */
#ifndef DT_LAYOUT_BUCKET_H
#define DT_LAYOUT_BUCKET_H

#include "layout/spec.h"

/* `like` is one member's layout, before or after the move on `axes`. */
dt_status dt_bucket_spec(const dt_spec *like, unsigned axes, int64_t rows, int64_t length,
                         const dt_spec **result);

dt_status dt_largest_piece(const dt_spec *spec, int64_t *numel);

#endif
