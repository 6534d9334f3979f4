/* The product of a float32 gradient and float16 values.
 *
 * Gradients are often too small for float16, so backward keeps them in float32. But only a product
 * of two half types runs on a GPU's fast units. So each rank multiplies its piece of the gradient
 * by the largest power of two that keeps it finite, rounds it to float16, and divides the float32
 * product by that power. No rank needs another's scale, and the host never reads one. */
#ifndef DT_OPS_PRODUCTS_SCALED_PRODUCT_H
#define DT_OPS_PRODUCTS_SCALED_PRODUCT_H

#include "dispatch/op.h"

static inline bool dt_needs_scaling(dt_dtype a, dt_dtype b) {
    return (a == DT_FLOAT32 && b == DT_FLOAT16) || (a == DT_FLOAT16 && b == DT_FLOAT32);
}

/* Runs `kernel` with float16 in place of the float32 one of its two inputs. */
dt_status dt_scaled_product(dt_launch *work, dt_status (*kernel)(dt_launch *work));

#endif
