/* The shape, layout and dtype that a gradient takes on its way from one node to the next. */
#ifndef DT_AUTOGRAD_GRADIENT_H
#define DT_AUTOGRAD_GRADIENT_H

#include "autograd/node.h"
#include "ops/chain.h"

/* Sums a gradient over the dims along which its operand was broadcast. */
dt_operand dt_gradient_unbroadcast(dt_chain *c, dt_operand grad, const dt_spec *operand);

/* Makes the sum of a node's gradients what derivative.h promises. */
dt_operand dt_gradient_conform(dt_chain *c, dt_operand grad, const dt_node *node);

/* Runs an op's derivative. `grads` has a place for each operand. */
void dt_gradient_derive(dt_chain *c, const dt_node *node, dt_operand grad, dt_tensor *so_far,
                        dt_operand *grads);

#endif
