/* What the public convolutions need in order to call the primitives of convolve.c. */
#ifndef DT_OPS_IMAGES_CONVOLVE_H
#define DT_OPS_IMAGES_CONVOLVE_H

#include "dispatch/chain.h"

enum {
    DT_FIRST_IMAGE_DIM = 3 /* of every operand, after its batch, groups or channels */
};

/* A tensor with no elements, which gives a result the last dims of `like`, with their cuts. */
dt_operand dt_chain_image_outline(dt_chain *c, const dt_spec *like);

#endif
