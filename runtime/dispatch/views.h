/* Views. Each shares its base's memory if the layout allows, and lies on a mirror otherwise. */
#ifndef DT_DISPATCH_VIEWS_H
#define DT_DISPATCH_VIEWS_H

#include "dispatch/op.h"

/* `order` is a checked permutation. */
dt_status dt_view_permute(dt_tensor *base, const int *order, dt_tensor **result);

/* One size may be -1, to be worked out. */
dt_status dt_view_reshape(dt_tensor *base, int ndim, const int64_t *shape, dt_tensor **result);

/* A size of -1 keeps the dim as it is. */
dt_status dt_view_expand(dt_tensor *base, int ndim, const int64_t *shape, dt_tensor **result);

/* Selectors apply to the first `count` dims. Ranges are clamped; indices are checked. Ranks keep
 * what they have of a range, unless it is to be cut anew so that it is `even`. */
dt_status dt_view_select(dt_tensor *base, const dt_selector *selectors, int count, bool even,
                         dt_tensor **result);

/* The same elements, ignoring steps, with every dim kept and each rank holding what it held before.
 * The spec may have margins, so the result is only for transfers and must not reach the user. */
dt_status dt_view_window(dt_tensor *base, const dt_selector *selectors, int count,
                         dt_tensor **result);

/* What a call of slice, select, index or assign takes of a tensor with `ndim` dims. */
dt_status dt_selectors_of(const dt_call *call, int64_t ndim, dt_selector selectors[DT_MAX_DIMS],
                          int *count);

#endif
