/* The format of a quantized matrix, and the rounding that every device must do alike.
 *
 * A matrix is cut into tiles of 32 rows and blocks of 32 columns. A row has one float16 scale in
 * each block, and a weight is its code times that scale:
 *
 *   scales  [tile, block, row]
 *   codes   [tile, block, group, row, 4]
 *
 * So four neighbouring codes of a row fill a 32-bit lane, which an integer dot product sums, and
 * the lanes of a vector or a warp are different rows.
 *
 * 8-bit codes are int8, in 8 groups. 4-bit codes are uint8, in 4 groups. A byte's low half is for
 * one of the block's first 16 columns, its high half is for the column 16 later, and each is the
 * code plus 8. */
#ifndef DT_DEVICE_QUANTIZED_H
#define DT_DEVICE_QUANTIZED_H

#include <stdint.h>

enum {
    DT_TILE_ROWS = 32,
    DT_BLOCK_COLUMNS = 32,
    DT_GROUP_COLUMNS = 4,
    DT_BLOCK_GROUPS = DT_BLOCK_COLUMNS / DT_GROUP_COLUMNS,
    DT_GROUP_BYTES = DT_TILE_ROWS * DT_GROUP_COLUMNS,
    DT_INT4_OFFSET = 8
};

/* The parameters of the row "tiled_product". */
enum {
    DT_TILED_X,
    DT_TILED_CODES,
    DT_TILED_SCALES,
    DT_TILED_BIAS
};

/* One block of a product's input. With m as the largest magnitude, a code is x / m * 127 rounded to
 * even, and the scale is m / 127. If m is infinite or NaN, the scale is NaN. */
typedef struct dt_input_block {
    int8_t codes[DT_BLOCK_COLUMNS];
    float scale;
    int32_t excess; /* what the offset of the weights' codes adds to a sum of products */
} dt_input_block;

/* m is at least this, so that a block of zeros can be divided by it. */
#define DT_LEAST_MAGNITUDE 0x1p-100F

/* A block's weight of the largest magnitude gets the code `reach`, or the nearest that there is.
 * Each reach is tried, with the scale that fits its codes best, and the least squared error wins.
 */
typedef struct dt_scale_search {
    float lowest, highest; /* codes */
    float first_reach, step;
    int tries;
} dt_scale_search;

static inline dt_scale_search dt_scale_search_for(int bits) {
    const dt_scale_search narrow = {-8, 7, -7, -0.25F, 9};
    const dt_scale_search wide = {-128, 127, -128, 0, 1};
    return bits == 4 ? narrow : wide;
}

#endif
