/* When a fused map gains by joining a kernel, for the `sides` of rows. */
#ifndef DT_OPS_SIDES_H
#define DT_OPS_SIDES_H

#include "dispatch/op.h"

/* Alone, a map shares its elements among all threads. In a kernel it is cut only into that kernel's
 * parts, so a few long ones would leave threads idle. */
static inline bool dt_has_enough_parts(int64_t elements, int64_t parts) {
    return parts >= 8 || elements <= parts << 14;
}

/* For a kernel whose parts are the rows along an input's last dim. */
static inline unsigned dt_sides_of_rows(const dt_array *x) {
    bool suits = x->ndim > 0 && dt_has_enough_parts(dt_product(x->ndim, x->shape),
                                                    dt_product(x->ndim - 1, x->shape));
    return suits ? DT_PROLOGUE | DT_EPILOGUE : 0;
}

#endif
