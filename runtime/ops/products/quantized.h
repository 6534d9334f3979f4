/* Steps that the ops on quantized matrices share. A stack of matrices has one more dim in front. */
#ifndef DT_OPS_PRODUCTS_QUANTIZED_H
#define DT_OPS_PRODUCTS_QUANTIZED_H

#include "device/quantized.h"
#include "dispatch/chain.h"

/* Checks the call's "codes" and "scales". */
dt_status dt_check_quantized(const dt_call *call, bool is_stack);

/* Replaces the last `count` dims of x by those of a list. */
dt_operand dt_chain_reshape_end(dt_chain *c, dt_operand x, int count, dt_operand sizes);

/* The float32 matrix or stack, with the rows that fill the last tile. */
dt_operand dt_chain_dequantize(dt_chain *c, dt_operand codes, dt_operand scales);

/* A product is not done on a GPU's tensor cores, whatever its input's dtype. */
static inline void dt_price_as_float32(const dt_launch *launch, dt_demand *demand) {
    (void)launch;
    demand->dtype = DT_FLOAT32;
}

#endif
