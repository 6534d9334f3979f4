/* The pooling that interpolation uses too. */
#ifndef DT_OPS_IMAGES_POOLING_H
#define DT_OPS_IMAGES_POOLING_H

#include "ops/images/windows.h"

/* Averages the last `dims` dims of x down to the sizes in `counts`. */
dt_operand dt_chain_adaptive_means(dt_chain *c, dt_operand x, int dims, const int64_t *counts);

#endif
