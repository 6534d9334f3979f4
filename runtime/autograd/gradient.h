/* The shape, layout and dtype that a gradient takes on its way from one node to the next. */
#ifndef DT_AUTOGRAD_GRADIENT_H
#define DT_AUTOGRAD_GRADIENT_H

#include "autograd/node.h"
#include "dispatch/chain.h"

/* Float16 ends at 6e-8, and the gradient of a mean over a large batch is smaller than that. So a
 * float16 tensor's gradient is float32, and only products round it: see
 * ops/products/scaled_product.h. */
static inline dt_dtype dt_gradient_dtype(dt_dtype dtype) {
    return dtype == DT_FLOAT16 ? DT_FLOAT32 : dtype;
}

/* Casts a half type to float32. A Partial stays one. */
dt_operand dt_gradient_widen(dt_chain *c, dt_operand grad);

/* The sum of two gradients of one tensor, in float32 for half types. */
dt_operand dt_gradient_add(dt_chain *c, dt_operand a, dt_operand b);

/* Sums a gradient over the dims along which its operand was broadcast. */
dt_operand dt_gradient_unbroadcast(dt_chain *c, dt_operand grad, const dt_spec *operand);

/* Makes the sum of a node's gradients what derivative.h promises. */
dt_operand dt_gradient_conform(dt_chain *c, dt_operand grad, const dt_node *node);

/* Runs an op's derivative. `grads` has a place for each operand. */
void dt_gradient_derive(dt_chain *c, const dt_node *node, dt_operand grad, dt_tensor *so_far,
                        dt_operand *grads);

#endif
